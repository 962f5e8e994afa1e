"""`model.drift`: scores or features are no longer spread as they were in the model's first days."""

from typing import Any

import msgspec
import numpy as np

from ebbwatch.consumers.monitor.episodes import MODEL_DRIFT, Finding, Findings
from ebbwatch.engine.timeline import stream_time
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import HOUR, NO_TIME
from ebbwatch.state.metadata import Metadata
from ebbwatch.state.queries import total_gauges

PREFIX = "histogram_"  # of the processors' gauges that count the present population by bin
RUNNING_TOTALS = ("scores", "column ")  # the prefixes of gauges that count every event so far by bin
LEAST_COUNT = 8  # in a sample, so that a day of them says something
DAY_SAMPLES = 24  # one is taken for each hour of the stream's time
REFERENCE_SAMPLES = 7 * DAY_SAMPLES
STEADY, DRIFTED = 0.1, 0.25  # the customary bounds of the population stability index
LEAST_SHARE = 0.005  # so that an empty bin does not make the index infinite


class _Signal(msgspec.Struct, array_like=True):
    """Shares by bin."""

    reference: list[float]
    recent: list[float]
    samples: int = 0

    @property
    def index(self) -> float:
        reference, recent = np.maximum(self.reference, LEAST_SHARE), np.maximum(self.recent, LEAST_SHARE)
        return round(float(((recent - reference) * np.log(recent / reference)).sum()), 4)

    def add(self, counts: list[float]) -> None:
        def moved(mean: list[float], span: int) -> list[float]:
            return (mean + (np.divide(counts, sum(counts)) - mean) / span).round(5).tolist()  # type: ignore[no-any-return]

        self.samples += 1
        self.recent = moved(self.recent, min(self.samples, DAY_SAMPLES))
        if self.samples <= DAY_SAMPLES or (self.samples <= REFERENCE_SAMPLES and self.index < STEADY):
            self.reference = moved(self.reference, self.samples)


class Drift(msgspec.Struct):
    model: str | None = None
    sampled_ms: int = NO_TIME
    signals: dict[str, _Signal] = {}
    first: list[float] = []  # the largest index at each of the first samples
    latest: list[float] = []  # and at each of the latest
    totals: dict[str, list[float]] = {}  # the running totals at the last sample
    drifted: bool = False

    @property
    def indexes(self) -> dict[str, float]:
        return {name: signal.index for name, signal in self.signals.items()}

    def look(self, stream: str, all_metadata: list[Metadata]) -> Findings:
        models = {metadata.model for metadata in all_metadata}
        if len(models) == 1:  # and not in the middle of a change
            if (model := models.pop()) != self.model:
                self.model, self.drifted = model, False
                self.signals, self.totals, self.first, self.latest = {}, {}, [], []
            newest_ms = stream_time(all_metadata, STREAMS[stream].timing).newest_event
            if model and newest_ms > NO_TIME and abs(newest_ms - self.sampled_ms) >= HOUR:  # time can be rewound
                self._sample(all_metadata, newest_ms)
        if not self.drifted:
            return {}
        name, index = max(self.indexes.items(), key=lambda item: item[1])
        summary = f"The spread of {name} has moved since the {stream} model went live. Train it again on recent data."
        return {(MODEL_DRIFT, stream): Finding("warning", index, summary, {"drift_index": self.indexes}, self.model)}

    def _sample(self, all_metadata: list[Metadata], newest_ms: int) -> None:
        for gauge, bins in total_gauges(all_metadata).items():
            name, counts = gauge.removeprefix(PREFIX), list(bins.values())
            if gauge.startswith(RUNNING_TOTALS):
                totals, counts = counts, np.subtract(counts, self.totals.setdefault(name, counts)).tolist()
                if min(counts) < 0 or sum(counts) >= LEAST_COUNT:  # they fall when the store is rolled back
                    self.totals[name] = totals
            elif not gauge.startswith(PREFIX):
                continue
            if min(counts) >= 0 and sum(counts) >= LEAST_COUNT:
                if name not in self.signals or len(self.signals[name].recent) != len(counts):
                    self.signals[name] = _Signal([0.0] * len(counts), [0.0] * len(counts))
                self.signals[name].add(counts)
                self.sampled_ms = newest_ms
        if self.sampled_ms == newest_ms:
            index = max(self.indexes.values())
            if len(self.first) < 2 * DAY_SAMPLES:
                self.first.append(min(index, STEADY))
            self.latest = [*self.latest, index][-2 * DAY_SAMPLES :]
            self.drifted = index >= STEADY if self.drifted else index >= DRIFTED and self._lasts()

    def _lasts(self) -> bool:
        """ADWIN tells a lasting change from a few odd hours. It starts afresh, so that the notes hold plain numbers."""
        from river.drift import ADWIN

        adwin: Any = ADWIN(clock=1)
        for index in self.first + self.latest:
            adwin.update(min(index, DRIFTED) / STEADY)
            if adwin.drift_detected:
                return True
        return False
