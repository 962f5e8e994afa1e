"""The store on Redis. A partition's keys share its number as their hash tag, so a commit is one script call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from importlib.resources import files
from itertools import compress
from typing import Any
from urllib.parse import urlsplit

import msgspec
import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.times import now_ms
from ebbwatch.state.store import Checkpoint, Commit, PartitionId, Queued, Store, ViewChange

# Scripts are sent whole, with EVAL: they are short, and no restart or failover can then lose them.
_COMMIT = files(__package__).joinpath("commit.lua").read_bytes()
_CHECKPOINT_FIELDS = ("epoch", "revision", "offset", "head")
# An epoch starts from the time, so that a Redis restored from a backup does not give out one that is still held.
_READ = """
if ARGV[1] then
  local epoch = math.max(tonumber(redis.call('HGET', KEYS[1], 'epoch') or 0) + 1, tonumber(ARGV[1]))
  redis.call('HSET', KEYS[1], 'epoch', string.format('%d', epoch))
end
return {redis.call('HMGET', KEYS[1], 'epoch', 'revision', 'offset', 'head'), redis.call('LRANGE', KEYS[2], 0, -1)}
"""
_TOP = """
local rows = redis.call('ZREVRANGEBYSCORE', KEYS[2], ARGV[2], '-inf', 'WITHSCORES', 'LIMIT', 0, ARGV[1])
for i = 1, #rows, 2 do rows[i] = redis.call('HGET', KEYS[1], rows[i]) end
return rows
"""
_PUT = "return redis.call('HSET', KEYS[1], unpack((cmsgpack.unpack(ARGV[1]))))"
_TRANSIENT = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.OutOfMemoryError,
    redis.ReadOnlyError,
    redis.exceptions.ClusterError,
    redis.exceptions.RedisClusterException,
    redis.exceptions.TryAgainError,
)
# A full disk, a long script, too few replicas, and how Redis 6 reports a script that ran out of memory.
_TRANSIENT_REPLIES = ("MISCONF", "BUSY ", "NOREPLICAS", "OOM command")
GREETING_SECONDS = 10  # a wrong address may take the connection and never answer; a commit may take longer
_MESSAGES_A_MILLISECOND = 1 << 32  # a message's number joins the two parts of its id in the stream


class RedisStore(Store):
    is_server = True

    def __init__(self, url: str, namespace: str) -> None:
        self._namespace = namespace
        # No retries: a commit whose answer was lost is settled by reloading the partition.
        options: dict[str, Any] = {"socket_connect_timeout": 5, "socket_timeout": 60, "protocol": 2}
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.fragment + parts.query.partition("=")[0]:  # the rest of a password
                raise ValueError
            self.address = parts.netloc.rpartition("@")[2] or parts.path
            connect = partial(redis.Redis.from_url, url, retry=Retry(NoBackoff(), 0), **options)
            first: Any = connect(socket_timeout=GREETING_SECONDS)
        except ValueError:
            raise EbbwatchError(
                "EBBWATCH_STATE is not a Redis URL. Write it like redis://127.0.0.1:6379 or "
                "rediss://USER:PASSWORD@HOST:6380, with the password percent-encoded."
            ) from None
        with self._explained(), closing(first):
            try:
                clustered = first.info("cluster").get("cluster_enabled")
            except TypeError:  # the client hands the URL's options to its connection only now
                raise EbbwatchError("EBBWATCH_STATE has an unknown option. Those for TLS need rediss://.") from None
            self.client: Any = redis.RedisCluster.from_url(url, **options) if clustered else connect()

    def claim(self, partition_id: PartitionId) -> Checkpoint:
        return self._read(partition_id, now_ms())

    def read(self, partition_id: PartitionId) -> Checkpoint:
        return self._read(partition_id)

    def checkpoints(self, partition_ids: Sequence[PartitionId]) -> list[Checkpoint]:
        replies = self._pipeline(
            [("HMGET", self._key(partition_id, "head"), *_CHECKPOINT_FIELDS) for partition_id in partition_ids]
        )
        return [_checkpoint(fields, []) for fields in replies]

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        return [bool(reply) for reply in self._pipeline([self._commit_call(commit) for commit in commits])]

    def outbox(self, queue: str, partition_ids: Sequence[PartitionId], limit: int = 1000) -> dict[PartitionId, Queued]:
        replies = self._pipeline(
            [("XRANGE", self._queue(partition_id, queue), "-", "+", "COUNT", limit) for partition_id in partition_ids]
        )
        return {
            partition_id: [(_message_number(entry_id), fields[b"letter"]) for entry_id, fields in entries]
            for partition_id, entries in zip(partition_ids, replies, strict=True)
            if entries
        }

    def outbox_depths(self, queue: str, partition_ids: Sequence[PartitionId]) -> list[int]:
        return self._pipeline([("XLEN", self._queue(partition_id, queue)) for partition_id in partition_ids])

    def trim_outbox(self, queue: str, through: Mapping[PartitionId, int]) -> None:
        kept = {partition_id: divmod(number + 1, _MESSAGES_A_MILLISECOND) for partition_id, number in through.items()}
        self._pipeline(
            [
                ("XTRIM", self._queue(partition_id, queue), "MINID", f"{ms}-{n}")
                for partition_id, (ms, n) in kept.items()
            ]
        )

    def lookup(self, partition_id: PartitionId, view: str, key: str) -> str | None:
        value: bytes | None = self._call("HGET", self._key(partition_id, view), key)
        return None if value is None else value.decode()

    def view(self, partition_id: PartitionId, view: str) -> dict[str, str]:
        with self._explained():
            rows = self.client.hscan_iter(self._key(partition_id, view), count=5000)
            return {key.decode(): value.decode() for key, value in rows}

    def top(
        self, partition_id: PartitionId, view: str, limit: int, at_most: float = math.inf
    ) -> list[tuple[float, str]]:
        rows = self._call("EVAL", _TOP, 2, *self._view_keys(partition_id, view), limit, at_most) if limit > 0 else []
        return [(float(rank), value.decode()) for value, rank in zip(rows[::2], rows[1::2], strict=True)]

    def put(self, table: str, key: str, value: bytes) -> None:
        self._call("HSET", self._table(table), key, value)

    def put_many(self, table: str, values: dict[str, bytes]) -> None:
        if values:
            self._call("HSET", self._table(table), *(part for item in values.items() for part in item))

    def put_if_absent(self, table: str, key: str, value: bytes) -> bytes:
        # Read first, so that a Redis that is full still answers.
        if (stored := self.get(table, key)) is None:
            self._call("HSETNX", self._table(table), key, value)
            stored = self.get(table, key)
        return value if stored is None else stored

    def get(self, table: str, key: str) -> bytes | None:
        value: bytes | None = self._call("HGET", self._table(table), key)
        return value

    def items(self, table: str) -> dict[str, bytes]:
        with self._explained():
            return {key.decode(): value for key, value in self.client.hscan_iter(self._table(table), count=1000)}

    def keys(self, table: str) -> list[str]:
        return [key.decode() for key in self._call("HKEYS", self._table(table))]

    def delete(self, table: str, key: str) -> None:
        self._call("HDEL", self._table(table), key)

    def get_across(self, tables: Mapping[str, list[str]]) -> list[bytes | None]:
        replies = self._pipeline([("HMGET", self._table(table), *keys) for table, keys in tables.items() if keys])
        return [value for values in replies for value in values]

    def put_across(self, tables: Mapping[str, dict[str, str]]) -> None:
        calls = []
        for table, texts in tables.items():
            pairs = _interleaved(list(texts), list(texts.values()))
            for start in range(0, len(pairs), 4000):  # Lua's unpack() fails at 8,000 values
                calls.append(("EVAL", _PUT, 1, self._table(table), msgspec.msgpack.encode(pairs[start : start + 4000])))
        self._pipeline(calls)

    def servers(self) -> dict[str, dict[str, Any]]:
        """What INFO says of each primary, by address. Managed services allow it even where they block CONFIG."""
        with self._explained():
            if isinstance(self.client, redis.RedisCluster):
                return {node.name: self.client.info(target_nodes=node) for node in self.client.get_primaries()}
            return {self.address: self.client.info()}

    def check_keeps_state(self) -> None:
        for address, info in self.servers().items():
            if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
                raise EbbwatchError(
                    f"Redis at {address} has maxmemory-policy {policy}, so it may evict state when it is full. "
                    "Set maxmemory-policy to noeviction."
                )

    def close(self) -> None:
        self.client.close()

    def _key(self, partition_id: PartitionId, name: str) -> str:
        return f"{self._namespace}:{partition_id.stream}:{{{partition_id.partition}}}:{name}"

    def _queue(self, partition_id: PartitionId, queue: str) -> str:
        return self._key(partition_id, f"outbox:{queue}")

    def _view_keys(self, partition_id: PartitionId, view: str) -> tuple[str, str]:
        return self._key(partition_id, view), self._key(partition_id, f"{view}:rank")

    def _table(self, table: str) -> str:
        return f"{self._namespace}:shared:{table}"

    def _read(self, partition_id: PartitionId, *least_epoch: int) -> Checkpoint:
        return _checkpoint(
            *self._call("EVAL", _READ, 2, self._key(partition_id, "head"), self._key(partition_id, "log"), *least_epoch)
        )

    def _commit_call(self, commit: Commit) -> tuple[Any, ...]:
        keys = [self._key(commit.partition_id, name) for name in ("head", "log")]
        keys += [self._queue(commit.partition_id, queue) for queue in commit.outbox]
        keys += [key for change in commit.views for key in self._view_keys(commit.partition_id, change.view)]
        queues = [[message.decode() for message in messages] for messages in commit.outbox.values()]
        # One packed argument is far cheaper for the client than an argument for each value.
        packed = msgspec.msgpack.encode([queues, list(map(_packed, commit.views))])
        position = commit.epoch, commit.revision, commit.offset
        return (
            "EVAL",
            _COMMIT,
            len(keys),
            *keys,
            *position,
            commit.metadata,
            int(commit.snapshot),
            packed,
            *commit.changes,
        )

    def _call(self, *command: Any) -> Any:
        with self._explained():
            return self.client.execute_command(*command)

    def _pipeline(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        with self._explained(), self.client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception):  # raised here, as the client's own message would quote the data
                    raise reply
            return replies

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            raise EbbwatchError(f"Redis at {self.address} refused the password. Check EBBWATCH_STATE.") from None
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            if isinstance(error, _TRANSIENT) or any(reply in str(error) for reply in _TRANSIENT_REPLIES):
                cause = str(error).partition(" script: ")[0].rstrip(".")
                advice = "Check that it is running and has free memory, and check EBBWATCH_STATE."
                raise UnavailableError(f"Cannot use Redis at {self.address}: {cause}. {advice}") from None
            advice = "Check EBBWATCH_STATE, and that nothing else writes to this namespace's keys."
            raise EbbwatchError(f"Redis at {self.address} refused a command: {error}. {advice}") from None


def _checkpoint(fields: list[Any], log: list[bytes]) -> Checkpoint:
    epoch, revision, offset, metadata = fields
    return Checkpoint(int(epoch or 0), int(revision or 0), int(offset or -1), metadata or b"", log)


def _message_number(entry_id: bytes) -> int:
    time_ms, sequence = entry_id.split(b"-")
    return int(time_ms) * _MESSAGES_A_MILLISECOND + int(sequence)


def _packed(change: ViewChange) -> list[Any]:
    """The arguments of HSET, ZADD, ZREM and HDEL, and the number of keys to keep."""
    ranked, unranked = [], []
    if change.ranks is not None:
        missing = np.isnan(change.ranks)
        present = (~missing).tolist()
        ranked = _interleaved(list(compress(change.ranks, present)), list(compress(change.keys, present)))
        unranked = list(compress(change.keys, missing.tolist()))
    return [_interleaved(change.keys, change.values), ranked, unranked, change.removed, change.keep]


def _interleaved(first: list[Any], second: list[Any]) -> list[Any]:
    both = first + second
    both[::2], both[1::2] = first, second
    return both
