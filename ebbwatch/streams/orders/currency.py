"""How a namespace comes to have one currency, and why an order in another is rejected."""

import numpy as np

from ebbwatch.engine.processor import Agree
from ebbwatch.models.customers.money import CODES, MICROS, Money, currency_code, digits_of
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.spec import Orders

CURRENCY = "currency"  # what the partitions agree on, and the control that corrects it
_FRACTIONS = "fractions"  # whether an order with no currency had cents, before one came in a currency that has none
REJECTED_WORDS = "The order is in"


def first_uses(orders: Orders) -> list[tuple[int, str]]:
    """Each currency that could become the books', with the row that first names it, in order."""
    if not len(orders.currency.data):
        return []
    rows = np.sort(np.unique(orders.currency.fingerprints(), return_index=True)[1]).tolist()
    return [(row, code) for row in rows if (code := currency_code(orders.currency.text(row))) in CODES]


def propose(agree: Agree, books: Books, code: str) -> str:
    """The namespace's currency: the first that any partition proposed. Empty if earlier amounts rule this one out."""
    if not digits_of(code) and agree(_FRACTIONS, "yes" if books.holds_fractions() else "no") == "yes":
        return ""
    return agree(CURRENCY, code)


def share(agree: Agree, money: Money, orders: Orders) -> bool:
    """Tell the other partitions what these books show of the currency. False if there is nothing to tell yet."""
    if money.currency:
        return bool(agree(CURRENCY, money.currency))
    has_fractions = (orders.amount_micros[orders.currency.sizes == 0] % MICROS).any()
    return bool(has_fractions and agree(_FRACTIONS, "yes"))


def why_rejected(money: Money, named: str) -> str:
    code = currency_code(named)
    if code in money.rates:
        return f"The amount is too large once it is converted into {money.currency}. Check the rate for {code}."
    code = code[:10]
    flags = f"--currency {money.currency or 'YOURS'} --rate {code}=N"
    advice = f"start the consumer with {flags}, then run `ebbwatch rejects replay`."
    if code not in CODES:
        return f"{REJECTED_WORDS} {code}, which is no ISO 4217 code. Send one such as EUR, or {advice}"
    if not money.currency:
        return f"{REJECTED_WORDS} {code}, but earlier orders had cents and no currency. To add them up, {advice}"
    return (
        f"{REJECTED_WORDS} {code} and the books are in {money.currency}. To convert it, {advice} "
        f"If the books should be in {code}, run `ebbwatch customers currency {code}`."
    )
