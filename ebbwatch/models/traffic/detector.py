"""What scores a traffic stream: an incident predictor, its budget curve, and the baselines to start from."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from ebbwatch.compiled import Floats, Ints, Rows
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.index import Index
from ebbwatch.events.texts import Texts
from ebbwatch.models.folder import Arrays, Model, in_section
from ebbwatch.models.predictors import Predictor, load_predictor
from ebbwatch.models.traffic.baseline import SLOTS
from ebbwatch.models.traffic.features import FEATURES
from ebbwatch.models.traffic.reports import WIDTH
from ebbwatch.models.traffic.rule import BUDGET_CURVE, built_in_rule
from ebbwatch.models.traffic.seasonal import CELL, CHANNEL

# For each sensor and day, when the operator sets no budget.
FALSE_INCIDENTS_PER_DAY = 0.01
RULE_FALSE_INCIDENTS_PER_DAY = 0.02
ANOMALIES_PER_DAY = 0.1
ANOMALY_BAR = 4.4  # the score that opens an anomaly at that budget


@dataclass(frozen=True)
class Baselines:
    """What was learned of some sensors. Place 0 is blank, and stands for any other sensor."""

    index: Index
    channels: Rows
    cells: Rows

    @classmethod
    def of(cls, sensor_ids: list[str], channels: list[Rows], cells: list[Rows]) -> Self:
        blank_channels, blank_cells = np.zeros(WIDTH, CHANNEL), np.zeros(SLOTS, CELL)
        index = Index(Texts.of(sensor_ids))
        return cls(index, np.concatenate([blank_channels, *channels]), np.concatenate([blank_cells, *cells]))

    def places(self, sensor_ids: Texts) -> Ints:
        return self.index.find(sensor_ids) + 1


@dataclass(frozen=True)
class Detector:
    predictor: Predictor
    budget_curve: Floats  # rows of false alerts for each sensor and day, rising, and the threshold that gives them
    baselines: Baselines
    default_budget: float = FALSE_INCIDENTS_PER_DAY

    def chances(self, features: Floats) -> Floats:
        return self.predictor.predict(features)[:, 1]

    def threshold(self, budget: float | None) -> float:
        rates, thresholds = self.budget_curve.T
        return float(np.interp(np.log(budget or self.default_budget), np.log(rates), thresholds))

    @property
    def arrays(self) -> Arrays:
        ids = self.baselines.index.ids
        return in_section("incidents", self.predictor.arrays) | {
            "budget_curve": self.budget_curve,
            "default_budget": np.array(self.default_budget),
            "sensor_ids": np.frombuffer(ids.to_bytes(), np.uint8),
            "sensor_id_sizes": ids.sizes,
            "channels": self.baselines.channels,
            "cells": self.baselines.cells,
        }


def detector_of(model: Model | None) -> Detector:
    return model.parsed(_parse) if model else _built_in()


def anomaly_budget(budget: float | None) -> tuple[float, float]:
    """The score that opens an anomaly, and the openings a day beyond which a sensor's own bar rises."""
    per_day = budget or ANOMALIES_PER_DAY
    return ANOMALY_BAR * min(max((ANOMALIES_PER_DAY / per_day) ** 0.15, 0.6), 2.0), per_day


@cache
def _built_in() -> Detector:
    return Detector(built_in_rule(), BUDGET_CURVE, Baselines.of([], [], []), RULE_FALSE_INCIDENTS_PER_DAY)


def _parse(model: Model) -> Detector:
    unusable = EbbwatchError("This model's features are not those that this release computes. Train it again.")
    try:
        ids = Texts.packed(model.arrays["sensor_ids"].tobytes(), model.arrays["sensor_id_sizes"])
        channels, cells, curve = (model.arrays[name] for name in ("channels", "cells", "budget_curve"))
        budget = float(model.arrays["default_budget"])
    except KeyError:
        raise unusable from None
    layout = channels.dtype, channels.shape, cells.dtype, cells.shape
    size = len(ids) + 1
    if model.manifest.features != FEATURES or layout != (CHANNEL, (size * WIDTH,), CELL, (size * SLOTS,)):
        raise unusable
    return Detector(load_predictor(model.section("incidents")), curve, Baselines(Index(ids), channels, cells), budget)
