"""Errors and warnings that are shown as one line."""

import functools
import logging


class UsageError(ValueError):
    """The config, the environment or a file that the user gave cannot be used."""


class DivergedError(FloatingPointError):
    """Learning produced a NaN or an infinity."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def warn_once(what: str, cause: Exception) -> None:
    _warn(f"{what}: {first_line(cause)}")


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("torchtrace").warning(message)
