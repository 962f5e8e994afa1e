"""Guests have no ledger. Their orders are remembered by id and day, so that one that comes again adds no revenue."""

import numpy as np

from ebbwatch.compiled import Ints
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import DAY
from ebbwatch.models.customers.ledger import NONE, REVENUE_DAYS, Postings
from ebbwatch.state.tables import State

PERIOD_DAYS = 128  # each period has an index, which goes when its days have left the takings
_PREFIX = "guests "
_SHIFTS = np.arange(0, 63, 7)  # an index holds text, so a key is written seven bits to a byte


def repeated_guests(state: State, postings: Postings, watermark: Ints) -> Ints:
    """Remember the guests' live orders that have an id. Returns the rows of those that came before."""
    rows = np.flatnonzero(postings.customer == NONE)
    if not len(rows):
        return rows
    periods, days = np.divmod(postings.time[rows] // DAY, PERIOD_DAYS)
    matters = (postings.identity[rows] != 0) & (postings.amount[rows] != 0) & ~postings.history[rows]
    matters &= periods >= _oldest_period(watermark[rows])
    keys, is_repeat = postings.identity[rows] * PERIOD_DAYS + days, np.zeros(len(rows), np.bool_)
    for period in set(periods[matters].tolist()):
        index, among = state.index(f"{_PREFIX}{period}"), matters & (periods == period)
        text = (keys[among, None] >> _SHIFTS & 127).astype(np.uint8)
        last = len(index) - 1
        places = index.add(Texts.packed(text.tobytes(), np.full(len(text), len(_SHIFTS))))
        is_repeat[among] = places <= np.maximum.accumulate(np.append(last, places[:-1]))  # new ones count upward
    return rows[is_repeat]


def forget_old_guests(state: State, watermark: int) -> None:
    for name in [name for name in state.indexes if name.startswith(_PREFIX)]:
        if int(name.removeprefix(_PREFIX)) < _oldest_period(watermark):
            del state.indexes[name]
            state.must_rewrite = True


def _oldest_period(watermark: Ints | int) -> Ints | int:
    return (watermark // DAY - REVENUE_DAYS) // PERIOD_DAYS
