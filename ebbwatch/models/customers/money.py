"""Money is whole minor units of one currency."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from ebbwatch.compiled import Bools, Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.texts import Texts
from ebbwatch.models.site import Site

MICROS = 1_000_000
MAX_AMOUNT = 1e12

# ISO 4217 currencies whose minor unit is not a hundredth.
_DIGITS = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
_DIGITS_OF = {code: digits for digits, codes in _DIGITS.items() for code in codes.split()}


@dataclass(frozen=True)
class Money:
    """The books' currency, which is empty until an order or a setting names it, and the rates into it."""

    currency: str = ""
    rates: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, site: Site, recorded: str = "") -> Self:
        """`recorded` is the currency that the books are already in."""
        currency = (site.currency or recorded).upper()
        if recorded and currency != recorded:
            raise EbbwatchError(
                f"The books are in {recorded}, but the settings or the model name {currency}. "
                f"Use --currency {recorded} and a model trained in it, or start a new EBBWATCH_NAMESPACE."
            )
        if site.rates and not currency:
            raise EbbwatchError("Rates need a currency to convert into. Add --currency, such as --currency EUR.")
        return cls(currency, {code.upper(): rate for code, rate in site.rates.items()})

    @cached_property
    def digits(self) -> int:
        return _DIGITS_OF.get(self.currency, 2)

    @property
    def unit(self) -> int:
        """Minor units in one major unit."""
        return int(10**self.digits)

    def text(self, amount: float) -> str:
        """An amount in major units, for a person."""
        return f"{amount:,.{self.digits}f} {self.currency}".rstrip()

    def to_minor(self, micros: Ints, currencies: Texts) -> tuple[Ints, Bools]:
        """Amounts in the books' minor units, rounded half away from zero, and which of them could not be converted."""
        lacking = np.zeros(len(micros), np.bool_)
        if len(currencies.data):
            _, firsts, kinds = np.unique(currencies.fingerprints(), return_index=True, return_inverse=True)
            rate = np.array([self._rate(currency_code(currencies, row)) for row in firsts.tolist()])[kinds]
            lacking = ~(np.abs(micros * rate) <= MAX_AMOUNT * MICROS)
            micros = np.where(rate == 1, micros, np.rint(np.where(lacking, 0, micros * rate)).astype(np.int64))
        step = MICROS // self.unit
        return np.sign(micros) * ((np.abs(micros) + step // 2) // step), lacking

    def _rate(self, code: str) -> float:
        return 1.0 if code in ("", self.currency) else self.rates.get(code, np.nan)


def currency_code(currencies: Texts, row: int) -> str:
    return currencies.text(row).upper()
