"""Finding and undoing what a wrong date did to stored state, above all in a release that let such dates in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from ebbwatch.consumers.commands import log_ends, wait_for_commit
from ebbwatch.consumers.rejects import replay_rejects
from ebbwatch.consumers.ticks import correction
from ebbwatch.engine.processors import processor_for
from ebbwatch.engine.stored import read_partitions, used_partitions
from ebbwatch.engine.timeline import stream_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.decoding import ORDERS
from ebbwatch.events.schemas import REWIND, Control
from ebbwatch.events.times import NO_TIME
from ebbwatch.log.cluster import scan_topic
from ebbwatch.models.customers.ledger import identities
from ebbwatch.producers.publisher import open_publisher
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries
from ebbwatch.state.store import PartitionId, Store
from ebbwatch.streams.orders.books import is_too_recent_to_compact
from ebbwatch.streams.orders.processor import TOO_OLD_WORDS, OrdersProcessor

WAIT_SECONDS = 30


@dataclass
class Damage:
    rewinds: dict[int, Control] = field(default_factory=dict)  # by partition
    furthest_ms: int = NO_TIME  # that one of those has come
    customers: int = 0  # whose recent orders were folded into totals, so that their scores miss them


@dataclass(frozen=True)
class Repaired:
    rewound: int  # partitions
    restored: int  # orders that were sent again as history
    replayed: int  # rejects
    customers: int  # whose recent orders are still folded


def compacted_too_early(customers: int) -> str:
    return (
        f"A wrong date has folded the recent orders of {customers:,} customers into totals, so their scores are wrong. "
        "Run `ebbwatch repair orders`, and name your order files after it unless Kafka still has all those orders."
    )


def assess(store: Store, stream: str) -> Damage:
    """It loads every partition, as the heads of formats 1 and 2 do not tell when their events happened."""
    kind, all_metadata, compacted = processor_for(stream), queries.read_metadata(store, stream), []
    for partition_id, metadata in zip(used_partitions(store, stream), all_metadata, strict=True):
        for partition in read_partitions(store, kind, [partition_id]) if metadata.has_events else ():
            metadata.timeline = partition.watermark.timeline.tolist()
            if isinstance(partition.processor, OrdersProcessor):
                compacted.append(partition.processor.books.compacted_through)
    damage, timing = Damage(), kind.stream.timing
    whole = stream_time(all_metadata, timing)
    for number, metadata in enumerate(all_metadata):
        control = correction(metadata, whole if timing.is_shared else stream_time([metadata], timing))
        if control and control.action == REWIND:
            damage.rewinds[number], damage.furthest_ms = control, max(damage.furthest_ms, metadata.clock)
    damage.customers = sum(int(is_too_recent_to_compact(each, whole.now).sum()) for each in compacted)
    return damage


def repair(
    settings: Settings, stream: str, to_ms: int | None = None, load: Callable[[], int] | None = None
) -> Repaired:
    """Rewind the partitions that have followed a wrong date, or all that are beyond `to_ms`, and mend the books.

    `load` sends the shop's history, and says how many orders it sent. Without it they are taken from the topic.
    """
    with open_store(settings, create=False) as store:
        rewinds = assess(store, stream).rewinds
        if to_ms is not None:
            ahead = [
                number for number, metadata in enumerate(queries.read_metadata(store, stream)) if metadata.clock > to_ms
            ]
            rewinds = dict.fromkeys(ahead, Control(REWIND, time=to_ms))
        _send(settings, stream, [(number, msgspec.json.encode(control)) for number, control in rewinds.items()])
        if stream != ORDERS.name:
            return Repaired(len(rewinds), 0, 0, 0)
        if load:
            restored = load()
        else:
            partition_ids = used_partitions(store, stream)
            compacted = [
                (partition_id.partition, order)
                for partition_id in partition_ids
                for order in _compacted(settings, store, partition_id)
            ]
            _send(settings, stream, compacted)
            restored = len(compacted)
        replayed, _ = replay_rejects(settings, stream, TOO_OLD_WORDS)
        if replayed:
            _wait(settings, stream, log_ends(settings, store, stream))
        return Repaired(len(rewinds), restored, replayed, assess(store, stream).customers)


def _send(settings: Settings, stream: str, messages: list[tuple[int, bytes]]) -> None:
    if not messages:
        return
    with open_publisher(settings, stream) as publisher:
        publisher.send([number for number, _ in messages], [None] * len(messages), [value for _, value in messages])
        ends = publisher.flush()
    _wait(settings, stream, ends)


def _wait(settings: Settings, stream: str, ends: dict[int, int]) -> None:
    if not wait_for_commit(settings, stream, ends, WAIT_SECONDS):
        raise EbbwatchError(f"The repair needs a consumer. Start `ebbwatch consume {stream}`, and run this again.")


def _compacted(settings: Settings, store: Store, partition_id: PartitionId) -> Iterator[bytes]:
    """The latest version of each order in the topic that was folded too early, marked as history."""
    for partition in read_partitions(store, OrdersProcessor, [partition_id]) if settings.kafka else ():
        assert isinstance(partition.processor, OrdersProcessor)
        books = partition.processor.books
        through = books.awaiting_history()
        if through.max(initial=NO_TIME) == NO_TIME:
            return
        values = [message.value() for message in scan_topic(settings, ORDERS.name, {partition_id.partition: 0})]
        decoded = ORDERS.decode(values, partition.processor.setup.site.timezone)
        orders, customers = decoded.events, books.customers.find(decoded.events.entity)
        rows = np.flatnonzero((customers >= 0) & (orders.time <= through[customers]))
        identity = identities(orders, orders.entity.fingerprints())
        by_version = rows[np.argsort(orders.updated[rows], kind="stable")].tolist()
        for row in sorted({int(identity[row]) or -row: row for row in by_version}.values()):
            fields: dict[str, Any] = msgspec.json.decode(values[decoded.positions[row]])
            yield msgspec.json.encode(fields | {"history": True})
