"""Writes TensorBoard's event files. Its own writer takes longer over a short episode than training does."""

import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event


class EventFile:
    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}").open("xb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def scalars(self, step: int, values: Iterable[tuple[str, float]]) -> None:
        event = Event(wall_time=time.time(), step=step)
        add = event.summary.value.add
        for tag, value in values:
            add(tag=tag, simple_value=value)
        self._write(event)

    def summary(self, summary: Any) -> None:
        self._write(Event(wall_time=time.time(), summary=summary))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Any) -> None:
        """A TFRecord: the length and then the data, each with its checksum."""
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._file.write(b"".join([length, _checksum(length), data, _checksum(data)]))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
