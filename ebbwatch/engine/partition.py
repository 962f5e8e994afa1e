"""One partition in memory: its watermark, its processor and its counts. Streams and file runs both go through here."""

from typing import Generic

import numpy as np

from ebbwatch.compiled import Ints
from ebbwatch.engine.processor import Effects, Outcome, Processor, Setup
from ebbwatch.engine.watermark import Watermark
from ebbwatch.events.stream import E
from ebbwatch.events.times import NEVER, NO_TIME
from ebbwatch.state.tables import State

OUTCOMES = [outcome.name.lower() for outcome in Outcome]


class Partition(Generic[E]):
    def __init__(
        self, kind: type[Processor[E]], setup: Setup, state: State | None = None, counts: dict[str, int] | None = None
    ) -> None:
        self.state = state or State()
        lacks_timeline = "clock" in self.state.tables and "timeline" not in self.state.tables  # formats 1 and 2
        self.watermark = Watermark(self.state, kind.stream.timing)
        self.processor = kind(self.state, setup)
        self.counts = np.array([(counts or {}).get(outcome, 0) for outcome in OUTCOMES], np.int64)
        if lacks_timeline:
            timeline = self.processor.timeline()
            # Those formats counted as late all that went on from before a wrong date.
            timeline["returns"][-1:] = self.counts[Outcome.LATE]
            self.watermark.timeline = timeline

    def apply(self, events: E, arrivals_ms: Ints | None = None) -> Effects:
        """A file's events have no time of arrival."""
        arrivals_ms = np.full(len(events), NEVER) if arrivals_ms is None else arrivals_ms
        effects = Effects()
        while len(events):
            marks, back_to = self.watermark.follow(events, arrivals_ms)
            if len(marks):
                effects += self.processor.process(events if back_to == NEVER else events[: len(marks)], marks)
            if back_to == NEVER:
                break
            effects += self.rewind(back_to)
            events, arrivals_ms = events[len(marks) :], arrivals_ms[len(marks) :]
        self.counts += np.bincount(effects.outcomes, minlength=len(Outcome))
        return effects

    def tick(self, time_ms: int, since_ms: int = NO_TIME) -> Effects:
        self.watermark.tick(time_ms, since_ms)
        return self.processor.advance(self.watermark.now)

    def rewind(self, time_ms: int) -> Effects:
        """Go back to a time, as what took the watermark beyond it had a wrong date."""
        if time_ms >= self.watermark.now:
            return Effects()
        self.watermark.rewind(time_ms)
        return self.processor.rewind(time_ms)
