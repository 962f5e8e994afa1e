"""The log that stands in for a Kafka topic when ebbwatch is embedded. A row holds a run of one partition's messages."""

import sqlite3
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from ebbwatch.errors import EbbwatchError
from ebbwatch.state.sqlite_store import SqliteStore
from ebbwatch.state.store import PartitionId, Store

RUN_MESSAGES = 20_000

_END = """
SELECT max(0, coalesce((SELECT max(next_offset) FROM inbox WHERE shard = ?1), 0),
              coalesce((SELECT next_offset FROM heads WHERE shard = ?1), 0))
"""


class Run(NamedTuple):
    next_offset: int
    arrived_ms: int
    messages: list[bytes]


def embedded(store: Store) -> SqliteStore:
    if not isinstance(store, SqliteStore):
        raise EbbwatchError("State in Redis needs Kafka too. Set EBBWATCH_KAFKA, or unset EBBWATCH_STATE.")
    return store


class LocalLog:
    def __init__(self, store: Store, stream: str) -> None:
        self._store, self._stream = embedded(store), stream

    def append(self, messages: Mapping[int, list[bytes]]) -> dict[int, int]:
        """Add messages, by partition, durably and all or none. Returns the offset after each partition's last."""
        ends, now_ms = {}, time.time_ns() // 1_000_000
        with self._store.transaction() as db:
            for partition, values in messages.items():
                ends[partition] = self.end(partition)
                for start in range(0, len(values), RUN_MESSAGES):
                    run = values[start : start + RUN_MESSAGES]
                    ends[partition] += len(run)
                    row = self._name(partition), ends[partition], now_ms, msgspec.msgpack.encode(run)
                    db.execute("INSERT INTO inbox VALUES (?, ?, ?, ?)", row)
        return ends

    def end(self, partition: int) -> int:
        return int(self._store.query(_END, self._name(partition))[0][0])

    def waiting(self) -> set[int]:
        """The partitions that hold messages."""
        prefix = self._name(0).removesuffix("0")
        rows = self._store.query("SELECT DISTINCT shard FROM inbox WHERE shard GLOB ?", f"{prefix}*")
        return {int(partition_id.removeprefix(prefix)) for (partition_id,) in rows}

    def read(self, partition: int, offset: int) -> list[Run]:
        """The runs from `offset` on, up to RUN_MESSAGES in all."""
        rows = self._store.query(
            "SELECT next_offset, arrived_ms, messages FROM inbox"
            " WHERE shard = ?1 AND next_offset > ?2 AND next_offset <= ?2 + ?3 ORDER BY next_offset",
            self._name(partition),
            max(offset, 0),
            RUN_MESSAGES,
        )
        return [Run(end, arrived_ms, msgspec.msgpack.decode(packed)) for end, arrived_ms, packed in rows]

    def discard(self, offsets: Mapping[int, int]) -> None:
        """Drop what has been committed."""
        with self._store.transaction() as db:
            rows = [(self._name(partition), offset) for partition, offset in offsets.items()]
            db.executemany("DELETE FROM inbox WHERE shard = ? AND next_offset <= ?", rows)

    def lock(self) -> sqlite3.Connection | None:
        """Become this stream's one reader until the result is closed or the process ends. None if there is one."""
        path = f"{self._store.path}-{self._store.namespace}-{self._stream}.lock"
        lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            lock.close()
            return None
        return lock

    def _name(self, partition: int) -> str:
        return self._store.name(PartitionId(self._stream, partition))
