"""Formatting the loop's notices as alerts."""

from dataclasses import dataclass
from typing import Any

from ebbwatch.compiled import Ints, Rows
from ebbwatch.events.alerts import Alert, AlertStatus
from ebbwatch.events.times import DAY, to_datetime
from ebbwatch.models.customers.ledger import LEDGER_DAYS
from ebbwatch.models.customers.reasons import count_of
from ebbwatch.models.customers.rules import AMOUNT, BURST, REFUND_RUN
from ebbwatch.models.customers.scorer import Scorer
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.loop import GONE, MORE_UNUSUAL, OVERDUE, RETURNED, SETTLED, UNUSUAL
from ebbwatch.streams.orders.spec import Orders

CHURN_RISK, UNUSUAL_ORDER = "customer.churn_risk", "customer.unusual_order"

_KINDS: dict[int, tuple[str, AlertStatus]] = {
    OVERDUE: (CHURN_RISK, "open"),
    RETURNED: (CHURN_RISK, "resolved"),
    GONE: (CHURN_RISK, "resolved"),
    UNUSUAL: (UNUSUAL_ORDER, "open"),
    MORE_UNUSUAL: (UNUSUAL_ORDER, "update"),
    SETTLED: (UNUSUAL_ORDER, "resolved"),
}
_CAUSES = {AMOUNT: "amount", BURST: "burst", REFUND_RUN: "refunds"}

Words = tuple[float, str, dict[str, Any]]  # score, what follows the customer's name in the summary, and evidence


@dataclass(frozen=True)
class Formatter:
    books: Books
    scorer: Scorer | None
    model_id: str | None

    def alerts(self, notices: Rows, profiles: Rows, orders: Orders | None) -> list[Alert]:
        overdue = notices["what"] == OVERDUE
        overdue_words = iter(self._overdue(profiles[overdue]) if overdue.any() else ())
        ids, alerts = self.books.customers.ids, []
        for what, customer, time, started, cause, row, seen, usual in notices.tolist():
            if what == OVERDUE:
                score, text, evidence = next(overdue_words)
            elif what == RETURNED:
                score, text, evidence = 0.0, "has bought again.", {"outcome": "returned"}
            elif what == GONE:
                score, text, evidence = 1.0, f"has not returned in {LEDGER_DAYS} days.", {"outcome": "gone"}
            elif what == SETTLED:
                score, text, evidence = 0.0, "was flagged a day ago; the alert has expired.", {"cause": _CAUSES[cause]}
            else:
                assert orders is not None
                score, text, evidence = self._unusual(cause, seen, usual)
                evidence |= {"cause": _CAUSES[cause], "order_id": orders.order_id.text(row) or None}
            (kind, status), entity = _KINDS[what], ids.text(customer)
            alert = Alert.of(
                kind,
                status,
                entity,
                time_ms=time,
                started_ms=started,
                severity="warning",
                score=score,
                summary=f"Customer {entity} {text}",
                evidence=evidence,
                model=self.model_id,
            )
            alerts.append(alert)
        return alerts

    def withdrawn(self, kind: str, customers: Ints, started: Ints) -> list[Alert]:
        return [
            Alert.of(
                kind,
                "resolved",
                entity,
                time_ms=started_ms,
                started_ms=started_ms,
                severity="warning",
                score=0,
                summary=f"The alert about customer {entity} is withdrawn: the stream had followed a wrong date.",
                evidence={"outcome": "wrong_time"},
                model=self.model_id,
            )
            for entity, started_ms in zip(self.books.customers.ids[customers].to_list(), started.tolist(), strict=True)
        ]

    def _overdue(self, profiles: Rows) -> list[Words]:
        assert self.scorer is not None  # with no model nobody is overdue
        money, words = self.books.money, []
        churn = self.scorer.churn(*self.scorer.features(profiles, money)).round(4)
        columns = (
            churn,
            (profiles["as_of"] - profiles["last_purchase"]) // DAY,
            (profiles["gap_sum"] / profiles["gaps"]).round(1),
            profiles["last_purchase"],
            profiles["recent_orders"][:, 2],
            profiles["recent_spend"][:, 2] / money.unit,
        )
        for probability, silence, gap, last, orders, spend in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            text = (
                f"has not bought for {count_of(silence, 'day')}, but usually buys every {count_of(gap, 'day')} "
                f"and spent {money.text(spend)} in the last year."
            )
            evidence = {
                "churn_probability": probability,
                "days_since_purchase": silence,
                "usual_gap_days": gap,
                "last_purchase": to_datetime(last).isoformat().replace("+00:00", "Z"),
                "orders_365d": orders,
                "spend_365d": spend,
            }
            words.append((probability, text, evidence))
        return words

    def _unusual(self, cause: int, seen: float, usual: float) -> Words:
        """The score is how many times the usual was seen."""
        money, times = self.books.money, seen / max(usual, 1)
        if cause == AMOUNT:
            amount, typical = seen / money.unit, round(usual) / money.unit
            text = f"spent {money.text(amount)} on one order, {times:,.0f} times their usual {money.text(typical)}."
            return times, text, {"amount": amount, "usual_amount": typical}
        did = f"placed {seen:.0f} orders within an hour" if cause == BURST else f"had {seen:.0f} refunds within a week"
        before = f", against at most {usual:.0f} before." if usual else "."
        return times, did + before, {"count": int(seen), "most_before": int(usual)}
