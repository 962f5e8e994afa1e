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

# ISO 4217, with the codes that were withdrawn lately enough to be in a shop's history.
CODES = frozenset(
    """AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BOV BRL BSD BTN BWP BYN BYR BZD CAD
    CDF CHE CHF CHW CLF CLP CNY COP COU CRC CUC CUP CVE CZK DJF DKK DOP DZD EEK EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP
    GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP
    LKR LRD LSL LTL LVL LYD MAD MDL MGA MKD MMK MNT MOP MRO MRU MUR MVR MWK MXN MXV MYR MZN NAD NGN NIO NOK NPR NZD OMR
    PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SLL SOS SRD SSP STD STN SVC SYP SZL
    THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD USN UYI UYU UYW UZS VED VEF VES VND VUV WST XAF XCD XCG XOF XPF YER
    ZAR ZMW ZWG ZWL""".split()  # noqa: SIM905
)
# Those whose minor unit is not a hundredth.
_DIGITS = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
_DIGITS_OF = {code: digits for digits, codes in _DIGITS.items() for code in codes.split()}

_SIGNS = {"€": "EUR", "EURO": "EUR", "£": "GBP", "₹": "INR", "₩": "KRW", "₺": "TRY", "US$": "USD", "R$": "BRL"}
# A sign that several currencies share names none of them. It is taken for the books' own, if that can be.
_SHARED_SIGNS = {"$": "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP", "¥": "JPY CNY", "KR": "DKK ISK NOK SEK"}


def currency_code(text: str) -> str:
    return _SIGNS.get(text.upper(), text.upper())


def digits_of(currency: str) -> int:
    return _DIGITS_OF.get(currency, 2)


@dataclass(frozen=True)
class Money:
    """The books' currency, which is empty until an order or a setting names it, and the rates into it."""

    currency: str = ""
    rates: dict[str, float] = field(default_factory=dict)
    least_digits: int = 0  # of books that held fractions before their currency was named

    @classmethod
    def of(cls, site: Site, recorded: str = "") -> Self:
        """`recorded` is the currency that the books are already in."""
        currency = (site.currency or recorded).upper()
        if recorded and currency != recorded:
            raise EbbwatchError(
                f"The books are in {recorded}, but the settings or the model name {currency}. "
                f"Use --currency {recorded} and a model trained in it. If the books are wrong, start with neither and "
                f"run `ebbwatch customers currency {currency}`."
            )
        if site.rates and not currency:
            raise EbbwatchError("Rates need a currency to convert into. Add --currency, such as --currency EUR.")
        return cls(currency, {currency_code(code): rate for code, rate in site.rates.items()})

    @cached_property
    def digits(self) -> int:
        return max(digits_of(self.currency), self.least_digits)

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
            firsts, kinds = currencies.distinct()
            rate = np.array([self.rate(currency_code(currencies.text(row))) for row in firsts.tolist()])[kinds]
            lacking = ~(np.abs(micros * rate) <= MAX_AMOUNT * MICROS)
            micros = np.where(rate == 1, micros, np.rint(np.where(lacking, 0, micros * rate)).astype(np.int64))
        step = MICROS // self.unit
        return np.sign(micros) * ((np.abs(micros) + step // 2) // step), lacking

    def rate(self, code: str) -> float:
        """NaN if there is none."""
        if code in ("", self.currency):
            return 1.0
        may_be_own = code in _SHARED_SIGNS and self.currency in ("", *_SHARED_SIGNS[code].split())
        return self.rates.get(code, 1.0 if may_be_own else np.nan)
