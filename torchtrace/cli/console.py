"""How the commands speak."""

import logging
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchtrace._signals import Stopped
from torchtrace.errors import DivergedError, UsageError
from torchtrace.runtime import CompileError

EXPECTED = (UsageError, DivergedError, CompileError, MemoryError, OSError)


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def prepare() -> None:
    """Show the package's log lines, and find users' environments and networks in the working folder."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchtrace").setLevel(logging.INFO)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def command(name: str) -> str:
    """An installed command, by its path if the virtual environment is not active."""
    beside = Path(sys.executable).with_name(name)
    return name if shutil.which(name) or not beside.exists() else shlex.quote(str(beside))


@contextmanager
def plain_errors(*others: type[Exception]) -> Iterator[None]:
    """End with one line, and no traceback, for a fault that is not the program's."""
    expected: tuple[type[Exception], ...] = (*EXPECTED, *others)
    try:
        yield
    except expected as error:
        sys.exit(f"error: {one_line(error)}")
    except Stopped as stop:
        print(stop.message, file=sys.stderr)
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(130)
