"""The orders processor: keeps the books, raises customer alerts, and keeps the scores view up to date."""

import math
from dataclasses import replace

import numpy as np

from ebbwatch.compiled import Bytes, Ints, Rows
from ebbwatch.engine.processor import Effects, Outcome, Processor, Setup
from ebbwatch.engine.timeline import stretches_of
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.controls import ERASE, Control
from ebbwatch.events.ids import clean_id
from ebbwatch.events.index import ABSENT
from ebbwatch.events.times import EARLIEST, LATEST, NEVER, NO_TIME
from ebbwatch.models.customers.ledger import LEDGER_DAYS, NONE, TOO_OLD, Postings
from ebbwatch.models.customers.money import Money, currency_code
from ebbwatch.models.customers.profiles import PROFILE
from ebbwatch.models.customers.rules import BLANK_RULE_STATE, RULE_STATE, USUAL
from ebbwatch.models.customers.scorer import Scorer
from ebbwatch.state.store import ViewChange
from ebbwatch.state.tables import State
from ebbwatch.streams.orders import loop
from ebbwatch.streams.orders.books import Books, blanked
from ebbwatch.streams.orders.erasures import Erasures
from ebbwatch.streams.orders.formatter import CHURN_RISK, UNUSUAL_ORDER, Formatter
from ebbwatch.streams.orders.guests import forget_old_guests, repeated_guests
from ebbwatch.streams.orders.spec import ORDERS, Orders
from ebbwatch.streams.orders.view import ScoresView

LOAD = "load"  # a control that precedes history; `time` is where it ends, and `details` may name its currency
NOTICES = 128
TOO_OLD_WORDS = f"over {LEDGER_DAYS} days old"
TOO_OLD_REASON = (
    f"The order is {TOO_OLD_WORDS}, and no newer than those that were folded into its customer's totals, "
    "so it cannot be checked for a repeat."
)

# By what the loop returns: added, changed, repeated, too old, guest.
_OUTCOMES = np.array([Outcome.APPLIED, Outcome.APPLIED, Outcome.DUPLICATE, Outcome.REJECTED, Outcome.GUEST], np.uint8)
_NOTHING = np.zeros(0, np.int64)
_NO_POSTINGS = Postings(_NOTHING, _NOTHING, _NOTHING, _NOTHING, _NOTHING, np.zeros(0, np.bool_))


class OrdersProcessor(Processor[Orders]):
    stream = ORDERS

    def __init__(self, state: State, setup: Setup) -> None:
        super().__init__(state, setup)
        self.scorer = setup.model.parsed(Scorer.of) if setup.model else None
        if self.scorer:
            self.scorer.check_currency(Money.of(setup.site, state.facts.get("currency", "")))
        self.books = Books(state, setup.site)
        model_id = setup.model.id if setup.model else None
        self._formatter = Formatter(self.books, self.scorer, model_id)
        self._view = ScoresView(state, self.books, self.scorer, model_id, setup.site.timezone)
        self._erasures = Erasures(state)
        self._rule_states = state.table("watches", RULE_STATE, **BLANK_RULE_STATE)
        self._links = state.table("links", loop.LINK, next=NONE, due=loop.NOT_DUE)
        self._slots = state.table("slots", loop.SLOT, first=NONE)
        self._sweep = state.table("sweep", loop.SWEEP, **loop.BLANK_SWEEP)
        self._guests = state.table("guests", loop.GUEST_ORDER)
        self._guests.reserve(loop.GUEST_ORDERS)
        self._slots.reserve(loop.SLOTS)
        self._sweep.reserve(1)
        self._reserve()
        self._notices, self._profiles = np.zeros(NOTICES, loop.NOTICE), np.zeros(NOTICES, PROFILE)
        self._noticed = np.zeros(1, np.int64)
        if self.scorer and state.facts.get("watched_with") != model_id:  # another model finds others overdue
            listed = np.flatnonzero(self._rule_states.rows["listed"])
            self._links.rows["due"][listed], self._links.dirty[listed] = 0, True
            if "watched_with" not in state.facts:  # whoever lapsed before there was a model is history
                self._rule_states.rows["loaded"][listed] = self._rule_states.dirty[listed] = True
            state.facts["watched_with"] = model_id

    def process(self, events: Orders, watermark: Ints) -> Effects:
        if self._erasures and (erased := self._erasures.among(events.entity, self.books.customers)).any():
            # A guest with no amount: a replay of their orders must not add to the takings again.
            amounts, currencies = np.where(erased, 0, events.amount_micros), blanked(events.currency, erased)
            events = replace(events, entity=blanked(events.entity, erased), amount_micros=amounts, currency=currencies)
        if first := self.books.first_currency(events):
            row, currency = first
            before = self._process(events[:row], watermark[:row])
            self._adopt(currency)
            return before + self._process(events[row:], watermark[row:])
        return self._process(events, watermark)

    def advance(self, watermark: int) -> Effects:
        return Effects(self._run(None, _NO_POSTINGS, _NOTHING, np.array([watermark]), np.zeros(0, np.uint8)))

    def rewind(self, watermark: int) -> Effects:
        rule_states, sweep = self._rule_states.rows, self._sweep.rows[0]
        early = (rule_states["overdue_at"] > watermark) & rule_states["listed"]
        churn = np.flatnonzero(early & rule_states["churn_open"])
        unusual = np.flatnonzero((rule_states["unusual_at"] > watermark) & (rule_states["unusual_cause"] != USUAL))
        alerts = self._formatter.withdrawn(CHURN_RISK, churn, rule_states["overdue_at"][churn])
        alerts += self._formatter.withdrawn(UNUSUAL_ORDER, unusual, rule_states["unusual_at"][unusual])
        rule_states["churn_open"][churn], rule_states["unusual_cause"][unusual] = False, USUAL
        rule_states["silent_since"][early], rule_states["overdue_at"][early] = NO_TIME, 0
        listed = np.flatnonzero(rule_states["listed"])
        self._links.rows["due"][listed] = 0
        self._rule_states.dirty[listed] = self._links.dirty[listed] = self._sweep.dirty[0] = True
        loop.rewind(sweep, watermark)
        self.books.distrust_compacted(watermark)
        return Effects(alerts)

    def timeline(self) -> Rows:
        return stretches_of(self.books.times(), ORDERS.timing)

    @property
    def loaded_until(self) -> int:
        return int(self._sweep.rows["quiet_until"][0])

    def next_timer(self) -> int:
        sweep = self._sweep.rows[0]
        return int(sweep["next"]) if sweep["customers"] else NEVER

    def control(self, control: Control, watermark: int) -> Effects:
        if control.action == ERASE:
            self._erase(clean_id(control.entity), control.details.get("key"))
        elif control.action == LOAD:
            if not EARLIEST <= control.time <= LATEST:
                raise EbbwatchError("A load's time must be in milliseconds, between 1971 and 2199.")
            sweep, self._sweep.dirty[0] = self._sweep.rows[0], True
            sweep["quiet_until"] = max(sweep["quiet_until"], control.time)
            sweep["guests_loaded_before"] = sweep["guests_loaded"]
            if not self.books.money.currency and isinstance(currency := control.details.get("currency"), str):
                self._adopt(currency.upper())  # on every partition, whether or not the history has an order for it
        else:
            return super().control(control, watermark)
        return Effects()

    def refresh(self, watermark: int) -> list[ViewChange]:
        return self._view.refresh(watermark)

    @property
    def has_backlog(self) -> bool:
        return self._view.has_backlog

    def gauges(self, watermark: int) -> dict[str, dict[str, float]]:
        return {"customers": {"total": float(self._sweep.rows["customers"][0])}} | self._view.gauges(watermark)

    def _process(self, events: Orders, watermark: Ints) -> Effects:
        hashes = events.entity.fingerprints()
        postings, lacking = self.books.post(events, hashes)
        postings.amount[repeated_guests(self.state, postings, watermark)] = 0
        results = np.empty(len(events), np.uint8)
        effects = Effects(self._run(events, postings, hashes, watermark, results), _OUTCOMES[results])
        if (refused := lacking | (results == TOO_OLD)).any():
            effects.outcomes[refused] = Outcome.REJECTED
            for row in np.flatnonzero(refused).tolist():
                effects.reasons[row] = self._no_rate(events, row) if lacking[row] else TOO_OLD_REASON
        return effects

    def _run(
        self, events: Orders | None, postings: Postings, hashes: Ints, watermarks: Ints, results: Bytes
    ) -> list[Alert]:
        rule_states, links, slots, marks, alerts = self._rule_states, self._links, self._slots, self._view.marks, []
        self._reserve()
        self._sweep.dirty[0] = True
        parameters = self.scorer.parameters if self.scorer else None
        rules = loop.Rules(
            *(rule_states.rows, rule_states.dirty, links.rows, links.dirty, slots.rows, slots.dirty),
            *(marks.rows.view(np.bool_), marks.dirty, self._guests.rows.view(np.int64), self._guests.dirty),
            *(self._sweep.rows, self._notices, self._profiles, self._noticed),
            least_silence_days=parameters.churn_days / 2 if parameters else math.inf,
            worth_keeping=float(parameters.worth_keeping * self.books.money.unit) if parameters else math.inf,
        )

        def step(start: int) -> int:
            reached = loop.run(self.books.ledger, rules, postings, hashes, watermarks, results, start)
            if count := int(self._noticed[0]):
                self._noticed[0] = 0
                alerts.extend(self._formatter.alerts(self._notices[:count], self._profiles[:count], events))
            return reached

        self.books.work(step, len(watermarks))
        if len(watermarks):
            forget_old_guests(self.state, int(watermarks[-1]))
        return alerts

    def _reserve(self) -> None:
        for table in self._rule_states, self._links, self._view.marks:
            table.reserve(len(self.books.customers))

    def _adopt(self, currency: str) -> None:
        unit = self.books.money.unit
        self.books.adopt(currency)
        if shift := math.log(self.books.money.unit / unit):
            known = self._rule_states.rows["orders"] > 0
            self._rule_states.dirty |= known
            for name in "mean", "largest":
                self._rule_states.rows[name][known] += shift

    def _no_rate(self, events: Orders, row: int) -> str:
        code, books = currency_code(events.currency, row)[:10], self.books.money
        if code in books.rates:
            return f"The amount is too large once it is converted into {books.currency}. Check the rate for {code}."
        return (
            f"The order is in {code} and the books are in {books.currency}. Start the consumer with "
            f"--currency {books.currency} --rate {code}=N, then run `ebbwatch rejects replay`."
        )

    def _erase(self, customer_id: str, key: object) -> None:
        if not customer_id or not isinstance(key, str) or not key:
            raise EbbwatchError("To erase a customer, run `ebbwatch customers erase ID`.")
        self._erasures.add(customer_id, key)
        customer = self.books.customers.row(customer_id)
        if customer != ABSENT:
            self.books.erase(customer)
            self._sweep.rows["customers"] -= self._rule_states.rows["listed"][customer]
            self._rule_states.rows[customer] = self._rule_states.blank[0]
            self._links.rows["due"][customer] = loop.NOT_DUE  # the link stays, as others hang on it
            self._rule_states.dirty[customer] = self._links.dirty[customer] = self._sweep.dirty[0] = True
            self._view.remove(customer, customer_id)
