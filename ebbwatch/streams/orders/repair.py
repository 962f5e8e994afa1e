"""Putting back the recent orders that a wrong date had compacted into their customers' totals."""

from collections.abc import Iterator

import msgspec
import numpy as np

from ebbwatch.consumers.rejects import replay_rejects
from ebbwatch.consumers.repair import append, wait
from ebbwatch.engine.stored import used_partitions
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.times import NO_TIME
from ebbwatch.log import open_log
from ebbwatch.settings import Settings
from ebbwatch.state.store import PartitionId, Store
from ebbwatch.streams.orders.books import identities, is_too_recent_to_compact
from ebbwatch.streams.orders.commands import load
from ebbwatch.streams.orders.processor import TOO_OLD_WORDS
from ebbwatch.streams.orders.queries import processors, shop_time
from ebbwatch.streams.orders.spec import HISTORY, ORDERS


class Compactions:
    def __init__(self, store: Store) -> None:
        self._store = store

    def damage(self) -> str | None:
        now = shop_time(self._store)
        early = (is_too_recent_to_compact(each.books.compacted_through, now) for each in processors(self._store))
        if not (customers := sum(int(each.sum()) for each in early)):
            return None
        return (
            f"A wrong date has compacted the recent orders of {customers:,} customers into totals, so their scores are "
            "wrong. Run `ebbwatch repair orders`, with your order files unless Kafka still has those orders."
        )

    def mend(self, settings: Settings, files: "Source | None", options: ReadOptions | None) -> int:
        """Load the orders again as history, from the files and the topic, and replay those that were rejected."""
        resent = load(settings, files, options).sent if files else 0
        partition_ids = used_partitions(self._store, ORDERS.name)
        orders = [(each.partition, order) for each in partition_ids for order in self._in_topic(settings, each)]
        append(settings, ORDERS.name, orders)
        resent += len(orders)
        replayed, _ = replay_rejects(settings, ORDERS.name, TOO_OLD_WORDS)
        if replayed or files:
            wait(settings, ORDERS.name, open_log(settings, self._store).end_offsets(ORDERS.name))
        return resent + replayed

    def _in_topic(self, settings: Settings, partition_id: PartitionId) -> Iterator[bytes]:
        """The latest version of each order that was compacted too early, marked as history."""
        for processor in processors(self._store, [partition_id]):
            through = processor.books.awaiting_history()
            if through.max(initial=NO_TIME) == NO_TIME:
                return
            values = list(open_log(settings, self._store).scan(ORDERS.name, partition_id.partition))
            decoded = ORDERS.decode(values, processor.setup.site.timezone)
            orders, customers = decoded.events, processor.books.customers.find(decoded.events.entity)
            rows = np.flatnonzero((customers >= 0) & (orders.time <= through[customers]))
            # A refund with no id is told from the order's other refunds by its time and amount.
            identity, by_content = identities(orders, orders.entity.fingerprints())
            identity = np.where((by_content != 0) & (orders.updated == NO_TIME), by_content, identity)
            by_version = rows[np.lexsort((orders.time[rows], orders.updated[rows]))].tolist()
            for row in sorted({int(identity[row]) or -row: row for row in by_version}.values()):
                # The ledger cannot tell that an order with no id is back already, from an earlier repair.
                if not identity[row] and orders.time[row] in processor.books.orders_of(customers[row])["time"]:
                    continue
                yield msgspec.json.encode(msgspec.json.decode(values[decoded.positions[row]] or b"") | {HISTORY: True})
