"""A customer model: from profiles to scores. A customer's scores never depend on who else is in the batch."""

from dataclasses import dataclass, fields
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from ebbwatch.compiled import Floats, Ints, Rows
from ebbwatch.errors import EbbwatchError
from ebbwatch.models.customers import segments
from ebbwatch.models.customers.btyd import Btyd
from ebbwatch.models.customers.inputs import Features, chance
from ebbwatch.models.customers.learners import Learners
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.reasons import NO_PURCHASE, reasons
from ebbwatch.models.customers.season import Season
from ebbwatch.models.folder import Arrays, Model
from ebbwatch.models.predictors import load_predictor

SOON_DAYS = 7
SOON = "weighted_forest.soon"


class Parameters(msgspec.Struct, frozen=True):
    churn_days: int
    clv_days: int
    discount_rate: float  # for a year
    btyd: Btyd
    churn_model: str
    clv_model: str
    predictors: list[str]
    spend_trust: float = 1.0
    usual_churn: float = 0.5  # reasons explain the distance from this
    worth_keeping: float = 0  # net spend in 365 days that earns a churn alert
    worth_listing: float = 0  # value at risk that earns a place in the ranked list


@dataclass(frozen=True)
class Scores:
    """A column each. Money is in major units, and `segment` is a position in SEGMENTS."""

    r_score: Ints
    f_score: Ints
    m_score: Ints
    segment: Ints
    cluster: Ints
    churn_probability: Floats
    purchase_probability_7d: Floats
    clv: Floats
    clv_low: Floats
    clv_high: Floats
    value_at_risk: Floats


# Someone who has only refunds or empty orders is in the books, with nothing to expect of them.
_NEVER_BOUGHT = (1, 1, 1, segments.SEGMENTS.index("hibernating"), 1, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Scorer:
    parameters: Parameters
    money: Money
    season: Season
    learners: Learners
    arrays: Arrays

    @classmethod
    def of(cls, model: Model) -> Self:
        if model.manifest.stream != "orders":
            raise EbbwatchError(f"This model scores {model.manifest.stream}. Give one that `customers train` wrote.")
        parameters = msgspec.convert(model.manifest.parameters, Parameters)
        predictors = {name: load_predictor(model.section(name)) for name in parameters.predictors}
        learners = Learners(predictors, model.manifest.features, model.arrays["scaling"], parameters.spend_trust)
        return cls(parameters, Money.of(model.manifest.site), Season(model.arrays["season"]), learners, model.arrays)

    def check_currency(self, money: Money) -> None:
        if self.money.currency not in ("", money.currency):
            raise EbbwatchError(
                f"The model was trained in {self.money.currency}, but the books are in {money.currency}. "
                f"Give --currency {self.money.currency} and a --rate for each other currency, or train a new model."
            )

    def features(self, profiles: Rows, money: Money) -> tuple[Features, Floats]:
        """Customers who have bought, and their inputs."""
        features = Features(profiles, money.unit, self.parameters.btyd, self.season)
        return features, self.learners.inputs(features)

    def churn(self, features: Features, inputs: Floats) -> Floats:
        model, days = self.parameters.churn_model, self.parameters.churn_days
        return chance(-self.learners.log_odds_of_buying(model, features, inputs, days))

    def spend(self, features: Features, inputs: Floats) -> Floats:
        """Expected net spend over the horizon, not discounted."""
        return self.learners.spend(self.parameters.clv_model, inputs, features.spend(self.parameters.clv_days))

    def score(self, profiles: Rows, money: Money, brief: bool = False) -> Scores:
        """`brief` spares the cluster and the CLV's interval, which then mean nothing."""
        bought = profiles["orders"] > 0
        if bought.all():
            return self._score_buyers(profiles, money, brief)
        buyers, columns = self._score_buyers(profiles[bought], money, brief), []
        for field, blank in zip(fields(Scores), _NEVER_BOUGHT, strict=True):
            column: NDArray[Any] = np.full(len(profiles), blank)
            column[bought] = getattr(buyers, field.name)
            columns.append(column)
        return Scores(*columns)

    def reasons(self, profiles: Rows, money: Money, churn: Floats) -> list[str]:
        bought = profiles["orders"] > 0
        if bought.all():
            return reasons(profiles, money, self.arrays["reason_weights"], churn >= self.parameters.usual_churn)
        found = iter(self.reasons(profiles[bought], money, churn[bought]))
        return [next(found) if has_bought else NO_PURCHASE for has_bought in bought.tolist()]

    def _score_buyers(self, profiles: Rows, money: Money, brief: bool) -> Scores:
        features, inputs = self.features(profiles, money)
        churn, spend = self.churn(features, inputs), self.spend(features, inputs)
        clv = spend * self._discount()
        values = segments.rfm_values(profiles, money.unit)
        rfm = segments.rfm_scores(values, self.arrays["rfm_cuts"])
        cluster: Ints = np.ones(len(profiles), np.int64)
        low: Floats | float = 1.0
        high = low
        if not brief:
            knots, *ratios = self.arrays["interval"]
            low, high = (np.interp(interval_position(spend, features), knots, ratio) for ratio in ratios)
            cluster = segments.nearest_clusters(values, self.arrays["centroids"], self.arrays["cluster_spread"])
        return Scores(
            rfm[0],
            rfm[1],
            rfm[2],
            segments.segment_numbers(rfm, profiles["orders"]),
            cluster,
            churn.round(6),
            self._soon(features, inputs, churn).round(6),
            *(amount.round(money.digits) for amount in (clv, clv * low, clv * high, clv * churn)),
        )

    def _soon(self, features: Features, inputs: Floats, churn: Floats) -> Floats:
        forest = self.learners.predictors.get(SOON)
        soon = forest.predict(inputs)[:, 1] if forest else chance(features.log_odds_of_buying(SOON_DAYS))
        # Two models must not contradict each other: a purchase this week is also one this month.
        return np.minimum(soon, 1 - churn) if self.parameters.churn_days >= SOON_DAYS else np.maximum(soon, 1 - churn)

    def _discount(self) -> float:
        """The present value of one unit that is spent evenly over the horizon."""
        decay = np.log1p(self.parameters.discount_rate) * self.parameters.clv_days / 365
        return float(-np.expm1(-decay) / decay) if decay else 1.0


def interval_position(spend: Floats, features: Features) -> Floats:
    """How uncertain spend is depends on how many purchases it stands for, and not on their price."""
    return np.log(np.maximum(spend, 1e-9) / np.maximum(features.day_value, 1e-9))
