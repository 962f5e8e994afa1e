"""`customers score`: a row for each customer in a file. `export` builds the same rows from a store."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ebbwatch.compiled import Ints, Rows
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.replay import replay
from ebbwatch.events.alerts import Alert
from ebbwatch.events.columns import Orders
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.files.chunks import in_threads
from ebbwatch.events.times import NO_TIME, Moment, to_datetime
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.profiles import WINDOW_DAYS
from ebbwatch.models.customers.scorer import Scorer, Scores
from ebbwatch.models.customers.segments import ACTIONS, SEGMENTS, silent_days
from ebbwatch.models.folder import Model
from ebbwatch.models.site import chosen
from ebbwatch.offline.customers.history import History, Log
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.processor import OrdersProcessor

log = logging.getLogger(__name__)

GROUP_ORDERS = 131_072  # booked together, in a ledger of their own on one core
CHUNK_CUSTOMERS = 8_192  # scored together, so that their features stay in the processor's cache
_WHOLE_SCORES = ("r_score", "f_score", "m_score", "segment", "cluster")


@dataclass(frozen=True)
class Scored:
    customers: pl.DataFrame  # highest value at risk first
    counts: dict[str, int]  # events by outcome
    model: Model
    alerts: list[Alert]  # empty unless they were asked for


def score(
    orders: Source,
    model: Model | str | Path | None = None,
    *,
    as_of: Moment | None = None,
    reasons: bool = False,
    alerts: bool = False,
    partitions: int = 32,
    timezone: str | None = None,
    currency: str | None = None,
    rates: dict[str, float] | None = None,
    options: ReadOptions | None = None,
) -> Scored:
    """Score every customer on the orders before `as_of`, or just after the last. With no model, fit one on them.

    `alerts` also replays the orders through the stream's processor, on that many `partitions`.
    """
    model = None if model is None else Model.given(model, "orders")
    choices = chosen(timezone=timezone, currency=currency, rates=rates)
    known = Log.read(orders, Setup(model, choices).site, options).before(as_of)
    if model is None:
        from ebbwatch.offline.customers.training import fit  # scikit-learn and XGBoost are slow to import

        model = fit(History(known))
    elif as_of is not None and (span := model.manifest.span) and span[1] > to_datetime(known.end_ms):
        log.warning(
            "The model learned from orders up to %s, after --as-of. To judge the scores, leave --model out.",
            span[1].date(),
        )
    scorer = model.parsed(Scorer.of)
    scorer.check_currency(Money.of(known.site))
    table, counts = _score_all(known, scorer, reasons)
    raised = []
    if alerts:
        events = Orders.of_frame(known.frame)
        raised = replay(OrdersProcessor, Setup(model, choices), events, partitions, known.end_ms).alerts
    return Scored(ranked(table), counts, model, raised)


def _score_all(orders: Log, scorer: Scorer, reasons: bool) -> tuple[pl.DataFrame, dict[str, int]]:
    """A customer's scores depend on their own orders alone, so groups of customers can be scored side by side."""
    frame = orders.frame.rechunk()  # picking rows out of many chunks takes three times as long

    def score_group(rows: Ints) -> tuple[pl.DataFrame, dict[str, int]]:
        history = History(Log(frame[rows], orders.site, orders.end_ms))
        return customer_rows(history.books, scorer, orders.end_ms, reasons), history.counts

    tables, tallies = zip(*in_threads(score_group, orders.groups(GROUP_ORDERS)), strict=True)
    counts = {outcome: sum(tally[outcome] for tally in tallies) for outcome in tallies[0]}
    counts["duplicate"] += orders.duplicates
    counts["rejected"] += orders.rejected
    return pl.concat(tables), counts


def customer_rows(
    books: Books, scorer: Scorer | None, clock: int, reasons: bool = False, customers: Ints | None = None
) -> pl.DataFrame:
    """Some customers, or all. With no scorer the scores are null."""
    everyone = np.arange(len(books.customers)) if customers is None else customers
    parts = []
    for start in range(0, max(len(everyone), 1), CHUNK_CUSTOMERS):
        chunk = everyone[start : start + CHUNK_CUSTOMERS]
        profiles = books.profiles(chunk, clock)
        if not (known := profiles["entries"] > 0).all():
            chunk, profiles = chunk[known], profiles[known]
        columns = {"customer_id": pl.Series(books.customers.ids[chunk].to_list(), dtype=pl.String)}
        parts.append(pl.DataFrame(columns | _columns(profiles, books, scorer, reasons)))
    segment, never = pl.col("segment"), pl.col("orders") == 0
    return (
        pl.concat(parts)
        .with_columns(
            pl.when(pl.col(name) != NO_TIME).then(name).cast(pl.Datetime("ms", "UTC")).alias(name)
            for name in ("last_purchase", "first_purchase", "as_of")
        )
        .with_columns(
            segment=pl.lit(pl.Series(SEGMENTS)).gather(segment),
            action=pl.lit(pl.Series(list(ACTIONS.values()))).gather(segment),
            recency_days=pl.when(~never).then("recency_days"),
            currency=pl.lit(books.money.currency or None, pl.String),
        )
    )


def ranked(customers: pl.DataFrame) -> pl.DataFrame:
    return customers.sort("value_at_risk", "customer_id", descending=[True, False])


def _columns(profiles: Rows, books: Books, scorer: Scorer | None, reasons: bool) -> dict[str, Any]:
    unit, size = books.money.unit, len(profiles)
    scores = scorer.score(profiles, books.money) if scorer else None
    scored = vars(scores) if scores else {name: _nulls(name, size) for name in Scores.__annotations__}
    columns = {
        "orders": profiles["orders"],
        "net_spend": (profiles["spend"] - profiles["refunded"]) / unit,
        "last_purchase": profiles["last_purchase"],
        **{name: scored[name] for name in ("segment", "churn_probability", "clv", "value_at_risk")},
        **scored,
        "recency_days": silent_days(profiles),
        "first_purchase": profiles["first_purchase"],
        "repeat_days": np.maximum(profiles["purchase_days"] - 1, 0),
        "refunds": profiles["refunds"],
        "refunded": profiles["refunded"] / unit,
    }
    for window, days in enumerate(WINDOW_DAYS):
        columns[f"orders_{days}d"] = profiles["recent_orders"][:, window]
        columns[f"spend_{days}d"] = profiles["recent_spend"][:, window] / unit
    columns["as_of"] = profiles["as_of"]
    if reasons:
        texts = scorer.reasons(profiles, books.money, scores.churn_probability) if scorer and scores else [None] * size
        columns["reasons"] = pl.Series(texts, dtype=pl.String)
    return columns


def _nulls(name: str, size: int) -> pl.Series:
    return pl.repeat(None, size, dtype=pl.Int64 if name in _WHOLE_SCORES else pl.Float64, eager=True)
