"""Holds back the signals that end a process, until the run has been saved."""

import signal
import threading
from typing import Any, Self

from torchtrace._signals import STOP_SIGNALS


class Stopped(BaseException):
    """The run was saved, and then stopped, on a signal."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message, number)
        self.message, self.status = message, 128 + number


class HeldSignals:
    """Inside this context, signals gather in ``received``."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._hold) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def release(self, message: str) -> None:
        """Stop, unless a launcher has a handler of its own, which may requeue the job or let it go on."""
        while self.received:
            number = self.received.pop(0)
            handler = self._handlers[number]
            if not callable(handler) or handler is signal.default_int_handler:
                raise Stopped(message, number)
            handler(number, None)

    def _hold(self, number: int, frame: object) -> None:
        # A second Ctrl-C is the way out of an environment that hangs.
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
