"""`customers backtest`: train before a date, score at it, and compare with what then happened."""

import logging
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.times import DAY, Moment, to_datetime
from ebbwatch.models.customers.days import midnights
from ebbwatch.models.customers.inputs import chance
from ebbwatch.models.customers.scorer import SOON_DAYS, Scorer
from ebbwatch.models.folder import Model
from ebbwatch.models.site import Site, chosen
from ebbwatch.offline.customers import metrics
from ebbwatch.offline.customers.history import History
from ebbwatch.offline.customers.training import check_choices, fit
from ebbwatch.offline.ranking import auc
from ebbwatch.streams.orders.order_log import OrderLog
from ebbwatch.streams.orders.rows import customer_rows

log = logging.getLogger(__name__)

MODEL, BASELINE, RECENCY = "ebbwatch", "btyd", "recency"


@dataclass(frozen=True)
class Backtest:
    summary: dict[str, Any]
    # The rows of `score` at the split, with `btyd_churn`, `btyd_clv`, and what happened: `churned` and `spent`.
    customers: pl.DataFrame
    model: Model
    sales: pl.DataFrame  # every order on both sides of the split: `time`, `day`, `customer` and `amount`

    @property
    def headline(self) -> str:
        summary = self.summary
        split = summary["split"].astimezone(ZoneInfo(self.model.manifest.site.timezone))
        return (
            f"{summary['customers']:,} customers at {split:%Y-%m-%d}: "
            f"churn over {summary['churn_days']} days, spend over {summary['clv_days']}"
        )

    @property
    def interval_line(self) -> str:
        interval = self.summary["interval"]
        if interval["coverage"] is None:
            return "Nobody had bought in the 90 days before the split, so the 80% interval was not judged."
        return (
            f"The 80% interval covered {interval['coverage']:.0%} of those who had bought in the last 90 days. Its "
            f"interval score was {interval['score']:,.1f}, against {interval['constant_score']:,.1f} for the best "
            "interval that is the same for everyone; lower is better."
        )


def backtest(
    orders: Source,
    *,
    split: Moment | None = None,
    churn_days: int = 30,
    clv_days: int = 90,
    algorithm: str = "auto",
    timezone: str | None = None,
    currency: str | None = None,
    rates: dict[str, float] | None = None,
    options: ReadOptions | None = None,
) -> Backtest:
    """With no `split`, the latest midnight that leaves both horizons whole."""
    horizons = check_choices(churn_days, clv_days, 0, algorithm)
    site = Site(**chosen(timezone=timezone, currency=currency, rates=rates))
    orders_log = OrderLog.read(orders, site, options)
    whole, longest, starts = History(orders_log), max(churn_days, clv_days), midnights(orders_log.site.timezone)
    end_ms = int(starts[np.searchsorted(starts, whole.end_ms)])  # the last day counts
    latest = int(starts[max(int(np.searchsorted(starts, end_ms)) - longest, 0)])
    if split is None and latest <= whole.start_ms:
        raise EbbwatchError(f"The orders must span over {longest} days. Give a shorter --clv-days and --churn-days.")
    known = History(orders_log.before(latest if split is None else split))
    cutoff = known.end_ms
    if (left := round((end_ms - cutoff) / DAY)) < churn_days:
        raise EbbwatchError(f"Under {churn_days} days of orders follow the split. Give an earlier --split.")
    if left < clv_days:
        log.info("Only %d days follow the split, so CLV is predicted and judged over those.", left)
        horizons = check_choices(churn_days, left, 0, algorithm)

    model = fit(known, horizons, algorithm=algorithm)
    scorer, buyers = model.parsed(Scorer.of), known.buyers(cutoff)
    features, _ = scorer.features(known.profiles(buyers, cutoff), known.money)
    later = whole.books.customers.find(known.books.customers.ids[buyers])
    customers = customer_rows(known.books, scorer, cutoff, customers=buyers).with_columns(
        btyd_churn=chance(-features.log_odds_of_buying(churn_days)),
        btyd_clv=features.spend(horizons.clv_days),
        churned=whole.between(later, cutoff, cutoff + churn_days * DAY)[0] == 0,
        bought_soon=whole.between(later, cutoff, cutoff + SOON_DAYS * DAY)[0] > 0,
        spent=whole.between(later, cutoff, cutoff + horizons.clv_days * DAY)[1] / whole.money.unit,
    )
    summary = {
        "split": to_datetime(cutoff),
        "customers": len(customers),
        "churn_days": churn_days,
        "clv_days": horizons.clv_days,
        "algorithm": model.manifest.algorithm,
    }
    return Backtest(summary | _judge(customers), customers, model, whole.sales())


def _judge(customers: pl.DataFrame) -> dict[str, Any]:
    def column(name: str) -> Any:
        return customers[name].to_numpy()

    churned, spent, recent = column("churned"), column("spent"), column("orders_90d") > 0
    models = {
        name: metrics.churn_metrics(churned, column(churn)) | metrics.clv_metrics(spent, column(clv))
        for name, churn, clv in ((MODEL, "churn_probability", "clv"), (BASELINE, "btyd_churn", "btyd_clv"))
    }
    silence = -customers["last_purchase"].dt.epoch("ms").to_numpy()
    return {
        "churn_rate": float(churned.mean()),
        "models": models | {RECENCY: {"auc": auc(churned, silence), "gini": metrics.gini(spent, -silence)}},
        "interval": metrics.interval_metrics(spent[recent], column("clv_low")[recent], column("clv_high")[recent]),
        "purchase_7d_auc": auc(column("bought_soon"), column("purchase_probability_7d")),
    }
