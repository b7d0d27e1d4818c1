"""Holds back the signals that end a process, until the run has been saved."""

import signal
import threading
from typing import Any, Self

# Slurm warns of pre-emption with SIGTERM, or with a user signal if the job asks for one.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
PATIENCE = 90
"""The seconds for which a signal waits for the step in hand. Slurm's warning comes 120 before the end."""


class Stopped(BaseException):
    """The run was saved, and then stopped, on a signal."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message, number)
        self.message, self.number = message, number


class HeldSignals:
    """Inside this context, signals gather in ``received``."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._is_overdue = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._hold) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        self.acknowledge()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def acknowledge(self) -> None:
        """The run has noticed the signal, so it does not hang."""
        if self._timer is not None:
            self._timer.cancel()

    def release(self, message: str) -> None:
        """Stop, unless a launcher has a handler of its own, which may requeue the job or let it go on."""
        self.acknowledge()
        while self.received:
            number = self.received.pop(0)
            handler = self._handlers[number]
            if not callable(handler) or handler is signal.default_int_handler:
                raise Stopped(message, number)
            handler(number, None)

    def _hold(self, number: int, frame: object) -> None:
        if self._is_overdue:
            raise TimeoutError(f"a step was still going {PATIENCE} s after {signal.Signals(number).name}")
        # A second Ctrl-C is the quick way out of an environment that hangs.
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        if not self.received:
            self._timer = threading.Timer(PATIENCE, self._lose_patience, [number])
            self._timer.start()
        self.received.append(number)

    def _lose_patience(self, number: int) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)
