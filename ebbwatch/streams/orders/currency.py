"""How a namespace or a file comes to have one currency, and why an order in another is rejected."""

import msgspec
import numpy as np
import polars as pl

from ebbwatch.compiled import Bools
from ebbwatch.engine.processor import Agree
from ebbwatch.errors import EbbwatchError
from ebbwatch.models.customers.money import CODES, MICROS, Money, currency_code, digits_of
from ebbwatch.models.site import Site
from ebbwatch.streams.orders.books import Books
from ebbwatch.streams.orders.spec import Orders

CURRENCY = "currency"  # what the partitions agree on, and the control that corrects it
_FRACTIONS = "fractions"  # whether an order with no currency had cents, before one came in a currency that has none
REJECTED_WORDS = "The order is in"


def first_uses(orders: Orders) -> list[tuple[int, str]]:
    """Each currency that could become the books', with the row that first names it, in order."""
    if not len(orders.currency.data):
        return []
    rows = np.sort(orders.currency.distinct()[0]).tolist()
    return [(row, code) for row in rows if (code := currency_code(orders.currency.text(row))) in CODES]


def propose(agree: Agree, books: Books, code: str) -> str:
    """The namespace's currency: the first that any partition proposed. Empty if earlier amounts rule this one out."""
    if not digits_of(code) and agree(_FRACTIONS, "yes" if books.holds_fractions() else "no") == "yes":
        return ""
    return agree(CURRENCY, code)


def share(agree: Agree, books: Books) -> bool:
    """Tell the other partitions what these books show of the currency. False if there is nothing to tell yet."""
    if books.money.currency:
        return bool(agree(CURRENCY, books.money.currency))
    return books.holds_fractions() and bool(agree(_FRACTIONS, "yes"))


def has_cents(orders: Orders) -> Bools:
    """Orders that name no currency, and that one with no minor unit would round."""
    return np.asarray((orders.currency.sizes == 0) & (orders.amount_micros % MICROS != 0))


def why_rejected(money: Money, named: str) -> str:
    if not (code := currency_code(named)):
        return (
            f"{REJECTED_WORDS} no named currency and has cents, but another put the books in {money.currency}, "
            f"which has none. If that is right, start the consumer with --currency {money.currency} and run "
            "`ebbwatch rejects replay`. If not, run `ebbwatch customers currency CODE`."
        )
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


def with_currency(site: Site, orders: pl.DataFrame) -> Site:
    """Name a file's one currency, and check that every other has a rate."""
    named = orders.select(pl.coalesce(pl.col("^currency$"), pl.lit(""))).to_series()
    codes = list(dict.fromkeys(map(currency_code, named.unique(maintain_order=True))))
    money = Money.of(site)
    if not money.currency:
        money = Money(next((code for code in codes if code in CODES), ""))
        if not digits_of(money.currency) and (orders["amount"].filter(named == "") % 1 != 0).any():
            raise EbbwatchError(
                f"Some orders are in {money.currency}, and others have cents and no currency. "
                f"Add --currency YOURS --rate {money.currency}=N, where N is one unit's worth in yours."
            )
    if lacking := [code for code in codes if np.isnan(money.rate(code))]:
        currency, rates = money.currency or "YOURS", " ".join(f"--rate {code}=N" for code in lacking[:5])
        raise EbbwatchError(
            f"The orders are in {', '.join(sorted(filter(None, codes))[:10])}, and currencies are never added without "
            f"your rates. Add --currency {currency} {rates}, where N is one unit's worth in {currency}."
        )
    return msgspec.structs.replace(site, currency=money.currency or None)
