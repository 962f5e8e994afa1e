"""Moving watermarks that events do not move. Processors never see the wall clock: a partition's owner appends ticks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ebbwatch.engine.engine import Engine
from ebbwatch.engine.timeline import StreamTime
from ebbwatch.events.controls import REWIND, TICK, Control
from ebbwatch.events.times import EARLIEST, MINUTE, NEVER, NO_TIME, SECOND, now_ms
from ebbwatch.state.metadata import Metadata

SHORTEST_GAP_SECONDS = 1
LONGEST_GAP_SECONDS = 60  # so that a restart loses little of the time that has passed
SHARED_SLACK_MS = MINUTE  # by which a partition may be behind a time that is shared


@dataclass
class _Anchor:
    watermark: int
    since: float  # when the partition was first seen caught up at that watermark
    ticked_to: int
    ticked_at: float


class Ticker:
    """Moves a quiet partition on by the wall time that has passed."""

    def __init__(self) -> None:
        self._anchors: dict[int, _Anchor] = {}

    def forget(self) -> None:
        """Count quiet time afresh."""
        self._anchors = {}

    def due(self, engine: Engine[Any], caught_up: set[int]) -> Iterator[tuple[int, Control]]:
        """The ticks to append now, by partition. One that lags gets none, so lag is not silence."""
        now = time.monotonic()
        self._anchors = {number: anchor for number, anchor in self._anchors.items() if number in engine.owned}
        for number in caught_up & engine.owned.keys():
            task = engine.owned[number]
            if (watermark := task.partition.watermark.now) == NO_TIME:
                continue
            anchor = self._anchors.get(number)
            if anchor is None or not anchor.watermark <= watermark <= anchor.ticked_to:
                anchor = self._anchors[number] = _Anchor(watermark, now, watermark, now)
            quiet_s = now - anchor.ticked_at
            if quiet_s >= SHORTEST_GAP_SECONDS and (timer := task.partition.processor.next_timer()) < NEVER:
                target = min(anchor.watermark + int((now - anchor.since) * SECOND), _latest_tick(task.metadata))
                if target > watermark and (target >= timer or quiet_s >= LONGEST_GAP_SECONDS):
                    anchor.ticked_to, anchor.ticked_at = target, now
                    # `since` voids the tick if the watermark is rewound before the tick is read.
                    yield number, Control(TICK, time=target, details={"since": watermark})


def correction(metadata: Metadata, stream: StreamTime) -> Control | None:
    """What brings a partition to its stream's time, if it has followed a wrong date or has fallen behind."""
    if metadata.clock >= stream.wrong_from:
        return Control(REWIND, time=max(stream.now, EARLIEST))
    # With no watermark yet, its results are for the times of its events.
    reached = metadata.timeline[0][0] if metadata.timeline and metadata.clock == NO_TIME else metadata.clock
    target = min(stream.now, _latest_tick(metadata))
    return Control(TICK, time=target) if metadata.has_events and reached < target - SHARED_SLACK_MS else None


def _latest_tick(metadata: Metadata) -> int:
    return NEVER if metadata.simulated else now_ms()
