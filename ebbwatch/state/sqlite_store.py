"""The store in one SQLite file, for embedded use."""

import math
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.state.store import Checkpoint, Commit, PartitionId, Queued, Store, ViewChange

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA cache_size = -65536;
PRAGMA journal_size_limit = 67108864;
CREATE TABLE IF NOT EXISTS heads (
    shard TEXT PRIMARY KEY, epoch INTEGER NOT NULL, revision INTEGER NOT NULL DEFAULT 0,
    next_offset INTEGER NOT NULL DEFAULT -1, head BLOB NOT NULL DEFAULT x'');
CREATE TABLE IF NOT EXISTS log (shard TEXT NOT NULL, entry BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS log_by_shard ON log (shard);
CREATE TABLE IF NOT EXISTS outbox (number INTEGER PRIMARY KEY AUTOINCREMENT, lane TEXT NOT NULL, letter BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS outbox_by_lane ON outbox (lane);
CREATE TABLE IF NOT EXISTS views (
    view TEXT, key TEXT, value TEXT NOT NULL, rank REAL, PRIMARY KEY (view, key)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS views_by_rank ON views (view, rank, key) WHERE rank IS NOT NULL;
CREATE TABLE IF NOT EXISTS shared (name TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (name, key));
CREATE TABLE IF NOT EXISTS inbox (
    shard TEXT, next_offset INTEGER, arrived_ms INTEGER NOT NULL, messages BLOB NOT NULL,
    PRIMARY KEY (shard, next_offset));
"""
_RANKED = "FROM views WHERE view = ? AND rank <= ? ORDER BY rank DESC, key DESC"


class SqliteStore(Store):
    def __init__(self, path: Path, namespace: str) -> None:
        self.path, self.namespace = path.resolve(), namespace
        self._local = threading.local()  # a connection for each thread, so that readers never wait for the writer
        try:
            self.query("SELECT 1")
        except UnavailableError as error:
            raise EbbwatchError(str(error)) from None

    def claim(self, partition_id: PartitionId) -> Checkpoint:
        with self.transaction() as db:
            db.execute(
                "INSERT INTO heads (shard, epoch) VALUES (?, 1) ON CONFLICT DO UPDATE SET epoch = epoch + 1",
                [self.name(partition_id)],
            )
            return self._read(partition_id)

    def read(self, partition_id: PartitionId) -> Checkpoint:
        with self.transaction("DEFERRED"):
            return self._read(partition_id)

    def checkpoints(self, partition_ids: Sequence[PartitionId]) -> list[Checkpoint]:
        return [Checkpoint(*self._head(partition_id)) for partition_id in partition_ids]

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        with self.transaction() as db:
            return [self._commit(db, commit) for commit in commits]

    def outbox(self, queue: str, partition_ids: Sequence[PartitionId], limit: int = 1000) -> dict[PartitionId, Queued]:
        sql = "SELECT number, letter FROM outbox WHERE lane = ? ORDER BY number LIMIT ?"
        return {
            partition_id: messages
            for partition_id in partition_ids
            if (messages := self.query(sql, self._view(partition_id, queue), limit))
        }

    def outbox_depths(self, queue: str, partition_ids: Sequence[PartitionId]) -> list[int]:
        sql = "SELECT count(*) FROM outbox WHERE lane = ?"
        return [self.query(sql, self._view(partition_id, queue))[0][0] for partition_id in partition_ids]

    def trim_outbox(self, queue: str, through: Mapping[PartitionId, int]) -> None:
        with self.transaction() as db:
            rows = [(self._view(partition_id, queue), number) for partition_id, number in through.items()]
            db.executemany("DELETE FROM outbox WHERE lane = ? AND number <= ?", rows)

    def drop_messages(self, partition_id: PartitionId, queue: str, key: str) -> None:
        """Those whose `OutboxMessage.key` this is."""
        sql = "DELETE FROM outbox WHERE lane = ? AND json_extract(CAST(letter AS TEXT), '$[1]') = ?"
        self.query(sql, self._view(partition_id, queue), key)

    def lookup(self, partition_id: PartitionId, view: str, key: str) -> str | None:
        rows = self.query("SELECT value FROM views WHERE view = ? AND key = ?", self._view(partition_id, view), key)
        return rows[0][0] if rows else None

    def view(self, partition_id: PartitionId, view: str) -> dict[str, str]:
        return dict(self.query("SELECT key, value FROM views WHERE view = ?", self._view(partition_id, view)))

    def top(
        self, partition_id: PartitionId, view: str, limit: int, at_most: float = math.inf
    ) -> list[tuple[float, str]]:
        return self.query(
            f"SELECT rank, value {_RANKED} LIMIT ?", self._view(partition_id, view), at_most, max(limit, 0)
        )

    def put(self, table: str, key: str, value: bytes) -> None:
        self.query("INSERT OR REPLACE INTO shared VALUES (?, ?, ?)", self._table(table), key, value)

    def put_many(self, table: str, values: dict[str, bytes]) -> None:
        name = self._table(table)
        with self.transaction() as db:
            db.executemany("INSERT OR REPLACE INTO shared VALUES (?, ?, ?)", [(name, *item) for item in values.items()])

    def put_if_absent(self, table: str, key: str, value: bytes) -> bytes:
        if (stored := self.get(table, key)) is None:
            self.query("INSERT OR IGNORE INTO shared VALUES (?, ?, ?)", self._table(table), key, value)
            stored = self.get(table, key)
        return value if stored is None else stored

    def get(self, table: str, key: str) -> bytes | None:
        rows = self.query("SELECT value FROM shared WHERE name = ? AND key = ?", self._table(table), key)
        return rows[0][0] if rows else None

    def items(self, table: str) -> dict[str, bytes]:
        return dict(self.query("SELECT key, value FROM shared WHERE name = ?", self._table(table)))

    def keys(self, table: str) -> list[str]:
        return [key for (key,) in self.query("SELECT key FROM shared WHERE name = ?", self._table(table))]

    def latest_items(self, table: str, most: int) -> dict[str, bytes]:
        sql = "SELECT key, value FROM shared NOT INDEXED WHERE name = ? ORDER BY rowid DESC LIMIT ?"
        return dict(self.query(sql, self._table(table), most))

    def delete(self, table: str, key: str) -> None:
        self.query("DELETE FROM shared WHERE name = ? AND key = ?", self._table(table), key)

    def close(self) -> None:
        """Close this thread's connection. Another thread's closes when that thread ends."""
        if db := vars(self._local).pop("db", None):
            db.close()

    def name(self, partition_id: PartitionId) -> str:
        return f"{self.namespace}:{partition_id.stream}:{partition_id.partition}"

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._connection() as db:
            return db.execute(sql, values).fetchall()

    @contextmanager
    def transaction(self, mode: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._connection() as db, db:
            db.execute(f"BEGIN {mode}")
            yield db

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if not hasattr(self._local, "db"):
                db = sqlite3.connect(self.path, timeout=30, isolation_level=None)
                db.executescript(_SCHEMA)
                self._local.db = db
            yield self._local.db
        except sqlite3.OperationalError as error:
            advice = "Check that its folder exists, can be written and has free space."
            raise UnavailableError(f"Cannot use the state file {self.path}: {error}. {advice}") from None
        except sqlite3.DatabaseError as error:
            advice = "Set EBBWATCH_STATE to a redis:// URL, to ebbwatch's own file or to a new one."
            raise EbbwatchError(f"Cannot use the state file {self.path}: {error}. {advice}") from None

    def _view(self, partition_id: PartitionId, view: str) -> str:
        return f"{self.name(partition_id)}:{view}"

    def _table(self, table: str) -> str:
        return f"{self.namespace}:{table}"

    def _head(self, partition_id: PartitionId) -> tuple[int, int, int, bytes]:
        rows = self.query(
            "SELECT epoch, revision, next_offset, head FROM heads WHERE shard = ?", self.name(partition_id)
        )
        return rows[0] if rows else (0, 0, -1, b"")

    def _read(self, partition_id: PartitionId) -> Checkpoint:
        log = self.query("SELECT entry FROM log WHERE shard = ? ORDER BY rowid", self.name(partition_id))
        return Checkpoint(*self._head(partition_id), [entry for (entry,) in log])

    def _commit(self, db: sqlite3.Connection, commit: Commit) -> bool:
        partition_id = self.name(commit.partition_id)
        updated = db.execute(
            "UPDATE heads SET revision = revision + 1, next_offset = ?, head = ?"
            " WHERE shard = ? AND epoch = ? AND revision = ?",
            [commit.offset, commit.metadata, partition_id, commit.epoch, commit.revision],
        ).rowcount
        if not updated:
            return False
        if commit.snapshot:
            db.execute("DELETE FROM log WHERE shard = ?", [partition_id])
        db.executemany("INSERT INTO log VALUES (?, ?)", zip(repeat(partition_id), commit.changes))
        for queue, messages in commit.outbox.items():
            db.executemany(
                "INSERT INTO outbox VALUES (NULL, ?, ?)", zip(repeat(self._view(commit.partition_id, queue)), messages)
            )
        for change in commit.views:
            _change_view(db, self._view(commit.partition_id, change.view), change)
        return True


def _change_view(db: sqlite3.Connection, view: str, change: ViewChange) -> None:
    rows = zip(repeat(view), change.keys, change.values, change.ranks or repeat(None))  # SQLite stores NaN as NULL
    db.executemany("INSERT OR REPLACE INTO views VALUES (?, ?, ?, ?)", rows)
    db.executemany("DELETE FROM views WHERE view = ? AND key = ?", zip(repeat(view), change.removed))
    if change.keep:
        beyond = f"SELECT key {_RANKED} LIMIT -1 OFFSET ?"
        db.execute(f"DELETE FROM views WHERE view = ? AND key IN ({beyond})", [view, view, math.inf, change.keep])
