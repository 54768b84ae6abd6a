"""Writes a run's figures as TensorBoard's event files."""

import time
from collections.abc import Iterable
from pathlib import Path

from netrun.extras import extra


class Events:
    """A new file in the folder. TensorBoard shows it in place of the earlier ones there."""

    def __init__(self, folder: Path) -> None:
        self._event = (protos := extra("tensorboard.compat.proto.event_pb2")).Event
        folder.mkdir(exist_ok=True)
        file = (folder / f"events.out.tfevents.{time.time():.6f}.netrun").open("xb", buffering=0)
        self._records = extra("tensorboard.summary.writer.record_writer").RecordWriter(file)
        self._write(wall_time=time.time(), file_version="brain.Event:2")
        self._write(wall_time=time.time(), step=0, session_log={"status": protos.SessionLog.START})

    def add(self, step: int, wall_time: float, scalars: Iterable[tuple[str, float]]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars]
        self._write(wall_time=wall_time, step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: object) -> None:
        self._records.write(self._event(**fields).SerializeToString())
