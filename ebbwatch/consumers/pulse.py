"""A worker's view of itself from outside its loop, which therefore sees the loop stall."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ebbwatch.consumers.source import Extent, Source
from ebbwatch.engine.engine import Engine
from ebbwatch.errors import EbbwatchError
from ebbwatch.state.head import Head
from ebbwatch.state.store import Shard

BEAT_SECONDS = 2.0
FRESH_SECONDS = 3 * BEAT_SECONDS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Beat:
    """The whole stream as the store and the log showed it."""

    at: float  # monotonic
    extent: Extent
    heads: list[Head] = field(default_factory=list)
    lags: list[int] = field(default_factory=list)  # in messages
    outbox_depths: dict[str, int] = field(default_factory=dict)  # by lane, of this worker's partitions
    is_current: bool = False  # every partition has read all that its log held a beat ago


class Pulse:
    def __init__(
        self, source: Source, engine: Engine[Any], lanes: Iterable[str], stall_s: float, on_beat: Callable[[Beat], None]
    ) -> None:
        self._source, self._engine, self._lanes = source, engine, list(lanes)
        self._stall_s, self._on_beat = stall_s, on_beat
        self._shards = [Shard(engine.kind.stream.name, number) for number in range(source.partitions)]
        self.beat = Beat(time.monotonic(), source.extent())
        self.fault: str | None = None  # why the last look failed
        self._stuck: dict[int, tuple[int, float]] = {}  # the offset at which a partition has waited, and since when

    @property
    def fresh(self) -> bool:
        return not self.fault and time.monotonic() - self.beat.at < FRESH_SECONDS

    @property
    def stalled(self) -> list[int]:
        """This worker's partitions that have messages waiting and have not moved."""
        return [number for number, (_, since) in self._stuck.items() if self.beat.at - since > self._stall_s]

    def run(self, done: threading.Event) -> None:
        while not done.is_set():
            try:
                self.look()
                self._on_beat(self.beat)
            except EbbwatchError as error:
                if not self.fault and not done.is_set():
                    log.warning("%s", error)
                self.fault = str(error)
            except Exception:
                if not done.is_set():
                    log.exception("The monitor failed. Scoring goes on.")
            done.wait(BEAT_SECONDS)

    def look(self) -> None:
        store, owned = self._engine.store, dict(self._engine.owned)
        checkpoints = store.heads(self._shards)
        for number, partition in owned.items():
            partition.compare_with_store(checkpoints[number])
        mine = [partition.shard for partition in owned.values()]
        depths = {lane: sum(store.outbox_depths(lane, mine)) for lane in self._lanes}
        extent, now = self._source.extent(), time.monotonic()
        offsets = [max(checkpoint.offset, 0) for checkpoint in checkpoints]
        lags = [max(0, extent.ends.get(number, 0) - offset) for number, offset in enumerate(offsets)]
        stuck = {}
        for number in set(self._source.assigned) & set(range(len(lags))):
            if lags[number]:
                before = self._stuck.get(number)
                stuck[number] = before if before and before[0] == offsets[number] else (offsets[number], now)
        heads = [Head.decode(checkpoint.head) for checkpoint in checkpoints]
        is_current = all(offset >= self.beat.extent.ends.get(number, 0) for number, offset in enumerate(offsets))
        self.beat = Beat(now, extent, heads, lags, depths, is_current and all(head.counts for head in heads))
        self._stuck, self.fault = stuck, None
