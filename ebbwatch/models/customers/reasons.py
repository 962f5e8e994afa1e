"""Why a customer's churn probability is what it is, in facts that a person can check.

Training fits the model's own log-odds to a few such facts. A customer's reasons are those that push furthest.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ebbwatch.compiled import Bools, Floats, Ints, Rows
from ebbwatch.events.times import DAY
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.segments import silent_days

MOST_REASONS = 3
NO_PURCHASE = "Has never made a purchase."


class Facts(NamedTuple):
    """A column each."""

    silent_days: Ints
    age_days: Ints
    gap_days: Floats  # 0 with too few purchases to tell
    orders: Ints
    orders_90d: Ints
    earlier_orders: Floats  # for each 90 days of the rest of the last year
    spend_365d: Floats
    refunded_share: Floats


def risk_factors(profiles: Rows, unit: int) -> Floats:
    """[factors, customers], as `reasons` words them. More of each means more risk; NaN where it says nothing."""
    silence, _, gap, orders, orders_90d, earlier, spend, refunded_share = _facts(profiles, unit)
    has_changed = (earlier >= 1) & (abs(orders_90d - earlier) >= 1)
    return np.array(
        [
            np.log(silence + 7) + np.log(np.maximum(silence / np.where(gap > 0, gap, np.inf), 1)),
            -np.log(orders),
            np.where(has_changed, np.log((earlier + 1) / (orders_90d + 1)), np.nan),
            np.where(spend > 0, -np.log1p(np.abs(spend)), np.nan),
            np.where(refunded_share >= 0.1, refunded_share, np.nan),
        ]
    )


def reasons(profiles: Rows, money: Money, weights: Floats, at_risk: Bools) -> list[str]:
    """Those `at_risk` get what raises the risk, and others what lowers it. `weights` holds centres and weights."""
    pushes = (risk_factors(profiles, money.unit).T - weights[0]) * weights[1] * np.where(at_risk, 1, -1)[:, None]
    pushes = np.nan_to_num(pushes, nan=-np.inf)
    strongest = np.argsort(-pushes, axis=1, kind="stable")[:, :MOST_REASONS]
    is_given = np.arange(MOST_REASONS) < np.maximum((pushes > 0).sum(axis=1), 1)[:, None]
    facts, sentences = _facts(profiles, money.unit), np.full(strongest.shape, "", object)
    wordings: list[tuple[Callable[..., str], tuple[NDArray[Any], ...]]] = [
        (_silence, (facts.silent_days, facts.gap_days, at_risk)),
        (_frequency, (facts.orders, facts.age_days, at_risk)),
        (_trend, (facts.orders_90d, facts.earlier_orders)),
        (lambda spend: f"Spent {money.text(spend)} in the last 365 days.", (facts.spend_365d,)),
        ("{:.0%} of their spend was refunded.".format, (facts.refunded_share,)),
    ]
    for factor, (wording, columns) in enumerate(wordings):
        rows, places = (is_given & (strongest == factor)).nonzero()
        sentences[rows, places] = list(map(wording, *(column[rows].tolist() for column in columns)))
    return list(map(str.rstrip, map(" ".join, sentences.tolist())))


@lru_cache(4096)
def count_of(number: float, thing: str) -> str:
    return f"{round(number):,} {thing}" + "s" * (round(number) != 1)


def _facts(profiles: Rows, unit: int) -> Facts:
    age, gaps = (profiles["as_of"] - profiles["first_purchase"]) // DAY, profiles["gaps"]
    _, orders_90d, orders_365d = profiles["recent_orders"].T
    return Facts(
        silent_days(profiles),
        age,
        profiles["gap_sum"] / np.maximum(gaps, 1) * (gaps >= 2),
        profiles["orders"],
        orders_90d,
        (orders_365d - orders_90d) * 90 / np.clip(age - 90, 90, 275) * (age >= 150),
        profiles["recent_spend"][:, 2] / unit,
        np.minimum(profiles["refunded"] / profiles["spend"], 1),
    )


def _silence(silent_days: int, gap_days: float, at_risk: bool) -> str:
    gap = count_of(round(gap_days), "day")
    if at_risk and silent_days < gap_days:
        return f"Buys only about every {gap}."
    usually = f"; usually buys every {gap}" if gap_days else ""
    if not silent_days:
        return f"Bought within the last day{usually}."
    days = count_of(silent_days, "day")
    return f"No purchase for {days}{usually}." if at_risk else f"Bought {days} ago{usually}."


def _frequency(orders: int, age_days: int, at_risk: bool) -> str:
    if orders == 1:
        return "Has bought only once."
    return f"{'Only ' * at_risk}{count_of(orders, 'order')} in {count_of(age_days or 1, 'day')}."


def _trend(orders_90d: int, earlier_orders: float) -> str:
    way = "down" if orders_90d < earlier_orders else "up"
    return f"{count_of(orders_90d, 'order')} in the last 90 days, {way} from a usual {earlier_orders:.0f}."
