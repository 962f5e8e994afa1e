"""`traffic detect`: the alerts that a stream of these readings would have raised."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl

from ebbwatch.engine.processor import Setup
from ebbwatch.events.alerts import Alert
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.sensors import SensorMap
from ebbwatch.models.folder import Model
from ebbwatch.models.traffic.reports import MEASURES
from ebbwatch.offline.traffic.inputs import load
from ebbwatch.offline.traffic.recording import PARTITIONS, Recorder, ScoreRecorder, run
from ebbwatch.offline.traffic.silences import feed_alerts


@dataclass(frozen=True)
class Detection:
    alerts: list[Alert]  # in order of time
    counts: dict[str, int]  # readings by outcome
    # A row for each reading, in order of time: its measures, `expected_` each, and the two scores. None unless asked.
    scores: pl.DataFrame | None

    @property
    def summary(self) -> dict[str, Any]:
        kinds = [alert.kind for alert in self.alerts if alert.status == "open"]
        return {"counts": self.counts, "alerts": {kind: kinds.count(kind) for kind in sorted(set(kinds))}}


def detect(
    readings: Source,
    model: Model | str | Path | None = None,
    sensors: "SensorMap | Source | None" = None,
    *,
    scores: bool = False,
    timezone: str | None = None,
    holidays: str | None = None,
    false_alerts_per_day: float | None = None,
    options: ReadOptions | None = None,
    partitions: int = PARTITIONS,
) -> Detection:
    """With no model, baselines are learned from the readings as they come, and the built-in rule tells incidents."""
    site = {"timezone": timezone, "holidays": holidays, "false_alerts_per_day": false_alerts_per_day}
    loaded, setup = load(readings, model, sensors, options, site)
    found = detect_in(loaded.frame, setup, scores, partitions)
    found.counts["rejected"] += len(loaded.rejects)
    return found


def detect_in(frame: pl.DataFrame, setup: Setup, scores: bool, partitions: int = PARTITIONS) -> Detection:
    result = run(ScoreRecorder if scores else Recorder, setup, frame, partitions)
    recorders = [cast(ScoreRecorder, partition.processor) for partition in result.partitions]
    alerts = sorted(result.alerts + feed_alerts([*recorders], frame), key=lambda alert: alert.time)
    return Detection(alerts, result.counts, _scores(recorders, frame) if scores else None)


def _scores(recorders: list[ScoreRecorder], frame: pl.DataFrame) -> pl.DataFrame:
    """A reading that was faulty, late or a duplicate says nothing about traffic, and scores 0."""
    anomaly, chance = np.zeros(len(frame)), np.full(len(frame), np.nan)
    expected = np.full((len(frame), len(MEASURES)), np.nan, np.float32)
    for recorder in recorders:
        rows = np.concatenate(recorder.rows)
        for serials, score, usual in recorder.scores:
            anomaly[rows[serials]], expected[rows[serials]] = score, usual
        for serials, chances in recorder.chances:
            chance[rows[serials]] = chances
    present = [measure for measure in MEASURES if measure in frame]
    return frame.select(
        "timestamp",
        "sensor_id",
        pl.Series("anomaly_score", anomaly.round(4)),
        pl.Series("incident_probability", chance.round(6), nan_to_null=True),
        *present,
        *(
            pl.Series(f"expected_{name}", expected[:, MEASURES.index(name)].astype(float).round(2), nan_to_null=True)
            for name in present
        ),
    )
