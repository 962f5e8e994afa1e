"""`customers score`: a row for each customer in a file."""

import logging
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ebbwatch.compiled import Ints
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.replay import replay
from ebbwatch.events.alerts import Alert
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.times import Moment, to_datetime
from ebbwatch.models.customers.money import Money
from ebbwatch.models.customers.scorer import Scorer
from ebbwatch.models.folder import Model
from ebbwatch.models.site import chosen
from ebbwatch.offline.customers.history import History
from ebbwatch.offline.threads import in_threads
from ebbwatch.streams.orders.order_log import OrderLog
from ebbwatch.streams.orders.processor import OrdersProcessor
from ebbwatch.streams.orders.rows import customer_rows, ranked
from ebbwatch.streams.orders.spec import ORDERS

log = logging.getLogger(__name__)

GROUP_ORDERS = 131_072  # booked together, in a ledger of their own on one core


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
    known = OrderLog.read(orders, Setup(model, choices).site, options).before(as_of)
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
        events = ORDERS.of_frame(known.frame)
        raised = replay(OrdersProcessor, Setup(model, choices), events, partitions, known.end_ms).alerts
    return Scored(ranked(table), counts, model, raised)


def _score_all(orders: OrderLog, scorer: Scorer, reasons: bool) -> tuple[pl.DataFrame, dict[str, int]]:
    """A customer's scores depend on their own orders alone, so groups of customers can be scored side by side."""
    frame = orders.frame.rechunk()  # picking rows out of many chunks takes three times as long

    def score_group(rows: Ints) -> tuple[pl.DataFrame, dict[str, int]]:
        history = History(OrderLog(frame[rows], orders.site, orders.end_ms))
        return customer_rows(history.books, scorer, orders.end_ms, reasons), history.counts

    tables, tallies = zip(*in_threads(score_group, orders.groups(GROUP_ORDERS)), strict=True)
    counts = {outcome: sum(tally[outcome] for tally in tallies) for outcome in tallies[0]}
    counts["duplicate"] += orders.duplicates
    counts["rejected"] += orders.rejected
    return pl.concat(tables), counts
