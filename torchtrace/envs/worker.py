"""A ``Runner`` in a process of its own. Every wait for it ends, and it never outlives its parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from torchtrace._nest import leaves
from torchtrace._randomness import global_state, restore_globals, seed_globals
from torchtrace._signals import STOP_SIGNALS
from torchtrace.envs.intake import Intake, blank_timestep
from torchtrace.envs.runner import Episode, Runner
from torchtrace.errors import UsageError
from torchtrace.spaces import Task, TimeStep

_SECONDS_TO_CLOSE = 3.0


class Worker:
    def __init__(
        self, make_runner: Callable[[Intake], Runner], task: Task, timestep: TimeStep, row: int
    ) -> None:
        # Named, since inside joblib's workers the default is joblib's own.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._pipe, far_end = context.Pipe()
        arguments = (far_end, cloudpickle.dumps((make_runner, task)), int(torch.randint(2**31, ())))
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        self._cells = [array[row : row + 1] for array in leaves(timestep)]
        self._row, self._deadline, self.ended = row, 0.0, True

    def reset(self, seed: int) -> None:
        self.call("reset", seed)

    def begin_step(self, action: Any) -> None:
        self._send("step", action)

    def step(self, action: Any) -> Episode | None:
        """Finish the step that was begun."""
        return self._receive()

    def snapshot(self) -> Any:
        return self.call("snapshot")

    def restore(self, snapshot: Any) -> None:
        self.call("restore", snapshot)

    def call(self, name: str, *args: Any) -> Any:
        self._send(name, *args)
        return self._receive()

    def begin_closing(self) -> None:
        self._send("close")
        self._deadline = time.monotonic() + _SECONDS_TO_CLOSE

    def close(self) -> None:
        try:
            self._process.join(max(self._deadline - time.monotonic(), 0))
        finally:
            self._process.kill()
            self._process.join()
            self._pipe.close()

    def _send(self, *message: Any) -> None:
        with suppress(OSError):  # a dead worker is reported when its answer is due
            self._pipe.send(message)

    def _receive(self) -> Any:
        try:
            # A child that the environment started may hold the pipe open after the worker has died.
            while not self._pipe.poll(1):
                if not self._process.is_alive():
                    raise EOFError
            error, result, self.ended, rows = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise ChildProcessError(
                f"environment {self._row}'s process died (exit code {self._process.exitcode})"
            ) from None
        if error is not None:
            raise error
        for cell, data in zip(self._cells, rows, strict=True):
            cell.data.cast("B")[:] = data
        return result


def _serve(pipe: Connection, parts: bytes, seed: int) -> None:
    # Ctrl-C and Slurm signal the workers too, which must live until the run has saved them.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    # Forked workers would all draw the same numbers from the global generators.
    seed_globals(seed)
    torch.set_num_threads(1)
    name, runner = "", None
    with suppress(EOFError, OSError):
        while name != "close":
            name, *args = pipe.recv()
            try:
                if runner is None:
                    make_runner, task = pickle.loads(parts)
                    timestep = blank_timestep(task, 1)
                    runner = make_runner(Intake(task, timestep, 0))
                    arrays = leaves(timestep)
                if name == "generators":
                    result = restore_globals(*args) if args else global_state()  # type: ignore[func-returns-value]
                else:
                    result = getattr(runner, name)(*args)
                answer = (None, result, runner.ended, [array.tobytes() for array in arrays])
            except Exception as error:
                failure = RuntimeError(f"an environment's process raised {error!r}\n{traceback.format_exc()}")
                answer = (error if isinstance(error, UsageError) else failure, None, True, [])  # type: ignore[assignment]
            # By value: multiprocessing would pass tensors through shared memory.
            pipe.send_bytes(pickle.dumps(answer))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
