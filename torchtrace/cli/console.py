"""How the commands speak."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchtrace.compile import CompileError
from torchtrace.errors import DivergedError, UsageError

EXPECTED = (UsageError, DivergedError, CompileError, MemoryError, OSError)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def show_notes() -> None:
    """Send the package's log lines to standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchtrace").setLevel(logging.INFO)


@contextmanager
def plain_errors(*others: type[Exception]) -> Iterator[None]:
    """End with one line, and no traceback, for a fault that is not the program's."""
    expected: tuple[type[Exception], ...] = (*EXPECTED, *others)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {one_line(error)}")
