"""The embedded source: the inbox in the SQLite file."""

import time

import numpy as np

from ebbwatch.consumers.source import EndOffsets, LogReader
from ebbwatch.errors import EbbwatchError
from ebbwatch.log.local import LocalLog, Run
from ebbwatch.log.port import Messages
from ebbwatch.settings import Settings
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store

BATCH_MESSAGES = 100_000
IDLE_SECONDS = 0.05
# A small batch is nearly all fixed cost. Resting after one leaves the process and the file to those who send.
TRICKLE_MESSAGES, REST_TIMES_WORK = 1_000, 4


class AlreadyRunningError(EbbwatchError):
    """Another process is consuming this embedded stream."""


class LocalReader(LogReader):
    def __init__(self, settings: Settings, store: Store, stream: str) -> None:
        super().__init__()
        self._local_log, self._topic = LocalLog(store, stream), settings.topic(stream)
        if (lock := self._local_log.lock()) is None:
            raise AlreadyRunningError(
                f"Another process is consuming {stream} from {settings.state}. Stop it, or use Kafka to run several."
            )
        self._lock = lock
        self.partitions = Registry(store).fix_partitions(stream, settings.partitions)
        self.assigned = set(range(self.partitions))
        self.joined = True
        self._offsets: dict[int, int] = {}
        self._trickled_at: float | None = None

    def poll(self, timeout_s: float) -> list[Messages]:
        if self._trickled_at is not None:
            time.sleep(min(timeout_s, REST_TIMES_WORK * (time.monotonic() - self._trickled_at)))
        batches, size = [], 0
        waiting = self._local_log.waiting() & self._offsets.keys()
        self.caught_up = self._offsets.keys() - waiting
        for partition in sorted(waiting, key=self._offsets.__getitem__):  # the furthest behind first
            if size >= BATCH_MESSAGES:
                break
            if runs := self._local_log.read(partition, self._offsets[partition]):
                batches.append(self._messages(partition, runs))
                self._offsets[partition] = runs[-1].next_offset
                size += len(batches[-1].values)
            else:
                self.caught_up.add(partition)
        if not batches:
            time.sleep(min(timeout_s, IDLE_SECONDS))
        self._trickled_at = time.monotonic() if 0 < size < TRICKLE_MESSAGES else None
        return batches

    def seek(self, partition: int, offset: int) -> None:
        self._offsets[partition] = offset

    def end_offsets(self) -> EndOffsets:
        return EndOffsets("", {partition: self._local_log.end(partition) for partition in range(self.partitions)})

    def commit_offsets(self, offsets: dict[int, int]) -> None:
        self._local_log.discard(offsets)

    def close(self) -> None:
        self._lock.close()

    def _messages(self, partition: int, runs: list[Run]) -> Messages:
        values = [message for run in runs for message in run.messages]
        end = runs[-1].next_offset
        arrivals_ms = np.repeat([run.arrived_ms for run in runs], [len(run.messages) for run in runs])
        return Messages(self._topic, partition, values, range(end - len(values), end), arrivals_ms, end)
