"""The candidates that predict buying and spend, behind one interface."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ebbwatch.compiled import Floats
from ebbwatch.models.customers.inputs import Features, log_odds
from ebbwatch.models.predictors import Predictor

BTYD, LINEAR, BOOSTED, BLEND = "btyd", "linear", "boosted", "blend"
MULTI_OUTPUT = ("network", "tree", "forest")
CANDIDATES = (BLEND, LINEAR, BOOSTED, *MULTI_OUTPUT, BTYD)
LINEAR_SHARE = 0.6  # of the blend
LARGEST_CORRECTION = 8  # times the buy-till-you-die spend


@dataclass(frozen=True)
class Learners:
    """Fitted predictors by name, such as `linear.buys`; the multi-output ones share a `.both` between two heads."""

    predictors: Mapping[str, Predictor]
    features: list[str]
    scaling: Floats  # rows of each feature's least and greatest value in training, its mean and its spread
    spend_trust: float = 1.0  # how much of the blend's correction to spend is made

    def inputs(self, features: Features) -> Floats:
        """Standardised, and held within what training saw, so that no history can drive a linear model far."""
        least, greatest, mean, spread = self.scaling
        values = features.matrix(self.features).clip(least, greatest)
        values -= mean
        values /= spread
        return np.ascontiguousarray(values, np.float32)

    def log_odds_of_buying(self, candidate: str, features: Features, inputs: Floats, days: int) -> Floats:
        if candidate == BTYD:
            return features.log_odds_of_buying(days)
        if candidate == BLEND:
            return _blend(*(self.log_odds_of_buying(member, features, inputs, days) for member in (LINEAR, BOOSTED)))
        return log_odds(self.predictors[f"{candidate}.buys"].predict(self._seen_by(candidate, inputs))[:, 1])

    def spend(self, candidate: str, inputs: Floats, baseline: Floats) -> Floats:
        """Each candidate corrects the buy-till-you-die spend, `baseline`, by a factor."""
        if candidate == BTYD:
            return baseline
        if candidate == BLEND:
            learned = _blend(*(self.spend(member, inputs, baseline) for member in (LINEAR, BOOSTED)))
            return baseline + self.spend_trust * (learned - baseline)
        factor = self.predictors[f"{candidate}.spend"].predict(self._seen_by(candidate, inputs))[:, 0]
        return baseline * np.clip(factor, 0, LARGEST_CORRECTION)

    def _seen_by(self, candidate: str, inputs: Floats) -> Floats:
        if candidate not in MULTI_OUTPUT:
            return inputs
        return head_inputs(self.predictors[f"{candidate}.both"], inputs)


def _blend(linear: Floats, boosted: Floats) -> Floats:
    return LINEAR_SHARE * linear + (1 - LINEAR_SHARE) * boosted


def head_inputs(both: Predictor, inputs: Floats) -> Floats:
    """What a multi-output model's heads read: the log of its orders, and its spend."""
    orders, spend = both.predict(inputs).T
    return np.column_stack([np.log(np.maximum(orders, 0.01)), np.maximum(spend, 0)]).astype(np.float32)
