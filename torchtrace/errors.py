"""Errors that the command line shows as one line."""


class UsageError(ValueError):
    """The config, the environment or a file that the user gave cannot be used."""


class DivergedError(FloatingPointError):
    """Learning produced a NaN or an infinity."""
