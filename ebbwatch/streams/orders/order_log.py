"""A file's orders, ready for the books."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import polars as pl

from ebbwatch.compiled import Ints
from ebbwatch.engine.replay import by_partition
from ebbwatch.engine.timeline import closing_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, Source, read_orders
from ebbwatch.events.times import DAY, Moment, to_datetime, to_ms
from ebbwatch.events.timing import ORDER_TIMING
from ebbwatch.models.customers.money import Money
from ebbwatch.models.site import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OrderLog:
    """Orders that are sorted by time, and all convertible into the site's currency."""

    frame: pl.DataFrame
    site: Site
    end_ms: int  # the cutoff, or just after the last order
    rejected: int = 0
    duplicates: int = 0

    @classmethod
    def read(cls, source: Source, site: Site, options: ReadOptions | None = None) -> Self:
        loaded = read_orders(source, replace(options or ReadOptions(), timezone=site.timezone))
        if loaded.frame.is_empty():
            raise EbbwatchError("There are no orders to read. Check the file, and the reasons for any rows set aside.")
        times = loaded.frame["timestamp"].dt.epoch("ms").to_numpy()
        end_ms = closing_time(times, ORDER_TIMING)
        if strays := len(times) - int(times.searchsorted(end_ms + DAY)):
            log.warning(
                "%s orders, from %s on, lie in the future or far beyond the rest, so their dates are taken to be "
                "wrong. Scores are for %s and leave them out.",
                *(f"{strays:,}", to_datetime(times[-strays]).date(), to_datetime(end_ms).date()),
            )
        return cls(loaded.frame, _with_currency(site, loaded.frame), end_ms, len(loaded.rejects), loaded.duplicates)

    def before(self, cutoff: Moment | int | None) -> Self:
        """What was known before an instant. An order with no version from before it keeps its first."""
        if cutoff is None:
            return self
        cutoff_ms = cutoff if isinstance(cutoff, int) else to_ms(cutoff, self.site.timezone)
        instant = to_datetime(cutoff_ms)
        frame = self.frame.filter(pl.col("timestamp") < instant)
        if "updated_at" in frame:
            known = pl.col("updated_at").fill_null(pl.col("timestamp"))
            refund = pl.coalesce(pl.col("^refund_id$"), (pl.col("amount") < 0).cast(pl.String))
            frame = frame.filter((known < instant) | (known == known.min().over("customer_id", "order_id", refund)))
        if frame.is_empty():
            first = self.frame["timestamp"][0]
            raise EbbwatchError(
                f"No order is before {instant:%Y-%m-%d}. Give a date after the first, {first:%Y-%m-%d}."
            )
        return replace(self, frame=frame, end_ms=cutoff_ms)

    def groups(self, size: int) -> list[Ints]:
        """Row numbers in groups of about `size`, with all of a customer's orders in one. Guests go anywhere."""
        count = -(-len(self.frame) // size)
        customer = pl.col("customer_id")
        group = pl.when(customer != "").then((customer.hash() % count).cast(pl.Int16)).otherwise(-1)
        return [rows for _, rows in by_partition(self.frame.select(group).to_series().to_numpy(), count)]


def _with_currency(site: Site, frame: pl.DataFrame) -> Site:
    """Name the file's one currency, or check that every other has a rate."""
    named = frame.select(pl.coalesce(pl.col("^currency$"), pl.lit("")).unique().str.to_uppercase()).to_series()
    codes = sorted(set(named) - {""})
    money = Money.of(site)
    currency = money.currency or (codes[0] if codes else "")
    if lacking := [code for code in codes if code != currency and code not in money.rates]:
        rates = " ".join(f"--rate {code}=N" for code in lacking[:5])
        raise EbbwatchError(
            f"The orders are in {', '.join(codes[:10])}, and currencies are never added without your rates. "
            f"Add --currency {currency} {rates}, where N is one unit's worth in {currency}."
        )
    return msgspec.structs.replace(site, currency=currency or None)
