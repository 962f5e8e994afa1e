"""The work that spans partitions: forwarding events, handing sensors over, and keeping one time for all."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ebbwatch.consumers.ticks import correction
from ebbwatch.engine.engine import Engine
from ebbwatch.engine.forwarding import envelopes
from ebbwatch.engine.task import MOVING
from ebbwatch.engine.timeline import StreamTime, stream_time
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import NEVER, NO_TIME
from ebbwatch.log.port import Publisher
from ebbwatch.state.metadata import FORWARD_QUEUE, Metadata, Parcel
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import PartitionId, Queued

ROUND_PARCELS = 2_000  # from each partition
NEIGHBOURS = 15

_decode = msgspec.json.Decoder(Parcel).decode


class _Queued(NamedTuple):
    turn: float
    partition_id: PartitionId
    number: int  # in the outbox
    parcel: Parcel


class Coordinator:
    def __init__(self, engine: Engine[Any], publisher: Publisher) -> None:
        self._engine, self._store, self._publisher = engine, engine.store, publisher
        self._partition_ids = [PartitionId(engine.kind.stream.name, number) for number in range(engine.partitions)]
        self._stream = engine.kind.stream
        self._adopted: dict[int, list[str]] = {}
        self._time_before: StreamTime | None = None

    def align(self, all_metadata: Sequence[Metadata], caught_up: set[int]) -> None:
        """Bring this worker's partitions to the stream's time, where that is shared. Call it for each sample.

        It goes only by what held at the sample before too, so that a sender has had time to reach every partition.
        """
        before, self._time_before = self._time_before, self._shared_time(all_metadata)
        if before and (latest := self._time_before):
            now = latest.now if before.now == NO_TIME else min(before.now, latest.now)
            agreed = latest._replace(now=now, wrong_from=max(before.wrong_from, latest.wrong_from))
            owned = self._engine.owned.items()
            self._correct({number: task.metadata for number, task in owned if number in caught_up}, agreed)

    def align_all(self, all_metadata: Sequence[Metadata]) -> dict[int, int]:
        """The same for every partition at once. Returns the offset after each record that it appended."""
        if time := self._shared_time(all_metadata):
            self._correct(dict(enumerate(all_metadata)), time)
        return self._publisher.flush()

    def forward(self, all_metadata: Sequence[Metadata]) -> bool:
        """Send some parcels on, merged by time. False if there are none that can go.

        Call it only when every partition has caught up, or a backlog's readings would leave out of order. While
        partitions have different maps, as in a rolling restart, parcels wait: they would only be sent back.
        """
        if not (waiting := self._store.outbox(FORWARD_QUEUE, self._partition_ids, ROUND_PARCELS)):
            return False
        maps = list(map(Registry(self._store).sensors_of, all_metadata))
        if len({sensors.id for sensors in maps}) > 1:
            return False
        queues = [_queue(partition_id, messages) for partition_id, messages in waiting.items()]
        # Where a partition has more parcels than were read, the next of them may be earlier than some that were.
        until = min(
            (max(each.turn for each in queue) for queue in queues if len(queue) == ROUND_PARCELS), default=NEVER
        )
        taken = list(takewhile(lambda each: each.turn <= until, heapq.merge(*queues, key=attrgetter("turn"))))

        entities = Texts.of([each.parcel.entity for each in taken])
        homes = maps[0].partitions(entities, len(self._partition_ids)).tolist()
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
        released, self._adopted = self._store.items(MOVING) if self._stream.uses_sensor_map else {}, {}
        for number, task in self._engine.owned.items():
            task.has_released = False
            if released and (adopted := task.adopt(released)):
                self._adopted[number] = adopted
        return bool(self._adopted)

    def confirm(self) -> None:
        for number in self._adopted.keys() & self._engine.owned.keys():  # one whose commit was refused is not owned
            for entity in self._adopted[number]:
                self._store.delete(MOVING, entity)

    def _shared_time(self, all_metadata: Sequence[Metadata]) -> StreamTime | None:
        """None until every partition has a timeline: judged without one, a sound time can look wrong."""
        if not self._stream.timing.is_shared or any(metadata.lacks_timeline for metadata in all_metadata):
            return None
        return stream_time(all_metadata, self._stream.timing)

    def _correct(self, partitions: dict[int, Metadata], time: StreamTime) -> None:
        for number, metadata in partitions.items():
            if control := correction(metadata, time):
                self._publisher.send_control(control, [number])


def _queue(partition_id: PartitionId, messages: Queued) -> list[_Queued]:
    """A parcel's turn is the median time of those around it, so that a wrong date holds up none behind it."""
    parcels = [_decode(message) for _, message in messages]
    times = np.pad([parcel.time for parcel in parcels], NEIGHBOURS, mode="edge")
    turns = np.median(sliding_window_view(times, 2 * NEIGHBOURS + 1), axis=1).tolist()
    return [
        _Queued(turn, partition_id, number, each)
        for turn, (number, _), each in zip(turns, messages, parcels, strict=True)
    ]
