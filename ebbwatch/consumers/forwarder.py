"""Carrying readings and sensors to the partitions where the sensor map wants them."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ebbwatch.engine.engine import Engine
from ebbwatch.engine.forwarding import Parcel, envelopes
from ebbwatch.engine.stored import Setups
from ebbwatch.engine.task import MOVING
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import NEVER
from ebbwatch.producers.publisher import Publisher
from ebbwatch.state.metadata import FORWARD_QUEUE, Metadata
from ebbwatch.state.store import PartitionId, Queued

ROUND_PARCELS = 2_000  # from each partition
NEIGHBOURS = 15

_decode = msgspec.json.Decoder(Parcel).decode


class _Queued(NamedTuple):
    turn: float
    partition_id: PartitionId
    number: int  # in the outbox
    parcel: Parcel


class Forwarder:
    def __init__(self, engine: Engine[Any], publisher: Publisher) -> None:
        self._engine, self._store, self._publisher = engine, engine.store, publisher
        self._partition_ids = [PartitionId(engine.kind.stream.name, number) for number in range(engine.partitions)]
        self._adopted: dict[int, list[str]] = {}

    def forward(self, all_metadata: Sequence[Metadata]) -> bool:
        """Send some parcels on, merged by time. False if there are none that can go.

        Call it only when every partition has caught up, or a backlog's readings would leave out of order. While
        partitions have different maps, as in a rolling restart, parcels wait: they would only be sent back.
        """
        if not (waiting := self._store.outbox(FORWARD_QUEUE, self._partition_ids, ROUND_PARCELS)):
            return False
        setups = list(map(Setups(self._store).of, all_metadata))
        if len({setup.sensors.id for setup in setups}) > 1:
            return False
        queues = [_queue(partition_id, messages) for partition_id, messages in waiting.items()]
        # Where a partition has more parcels than were read, the next of them may be earlier than some that were.
        until = min(
            (max(each.turn for each in queue) for queue in queues if len(queue) == ROUND_PARCELS), default=NEVER
        )
        taken = list(takewhile(lambda each: each.turn <= until, heapq.merge(*queues, key=attrgetter("turn"))))

        entities = Texts.of([each.parcel.entity for each in taken])
        homes = self._engine.kind.partitions(entities, setups[0], len(self._partition_ids)).tolist()
        by_home = defaultdict(list)
        for home, (_, partition_id, _, parcel) in zip(homes, taken, strict=True):
            by_home[home if parcel.entity else partition_id.partition].append((partition_id.partition, parcel))
        for home, parcels in by_home.items():
            self._publisher.send(repeat(home), repeat(None), list(envelopes(parcels)))
        self._publisher.flush()
        self._store.trim_outbox(FORWARD_QUEUE, {each.partition_id: each.number for each in taken})
        return True

    def adopt(self) -> bool:
        """Give this worker's partitions the sensors that others have released. Call `confirm` after their commit."""
        released, self._adopted = self._store.items(MOVING), {}
        for number, owned in self._engine.owned.items():
            owned.has_released = False
            if released and (adopted := owned.adopt(released)):
                self._adopted[number] = adopted
        return bool(self._adopted)

    def confirm(self) -> None:
        for number in self._adopted.keys() & self._engine.owned.keys():  # one whose commit was refused is not owned
            for entity in self._adopted[number]:
                self._store.delete(MOVING, entity)


def _queue(partition_id: PartitionId, messages: Queued) -> list[_Queued]:
    """A parcel's turn is the median time of those around it, so that a wrong date holds up none behind it."""
    parcels = [_decode(message) for _, message in messages]
    times = np.pad([parcel.time for parcel in parcels], NEIGHBOURS, mode="edge")
    turns = np.median(sliding_window_view(times, 2 * NEIGHBOURS + 1), axis=1).tolist()
    return [
        _Queued(turn, partition_id, number, each)
        for turn, (number, _), each in zip(turns, messages, parcels, strict=True)
    ]
