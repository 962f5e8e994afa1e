"""From rows to orders: ids for rows that have none, lines summed, and repeats counted once."""

import logging

import numpy as np
import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.chunks import MANY_ROWS, side_by_side, streamed
from ebbwatch.events.files.loaded import FILE, LINE, counted
from ebbwatch.events.files.names import name_and_unit
from ebbwatch.events.files.repeats import may_repeat, occurrence
from ebbwatch.events.files.rows import FEW_ROWS, Rows
from ebbwatch.events.files.sorting import by_time
from ebbwatch.models.customers.money import MICROS

log = logging.getLogger(__name__)

IS_LINE, IS_VOID = "is_line", "is_void"
FIELDS = ("timestamp", "customer_id", "amount", "order_id", "refund_id", "currency", "updated_at")

_ORDER_TOTALS = ("ordertotal", "grandtotal", "orderamount", "ordervalue", "ordertotalamount")
_LINE_TOTALS = ("linetotal", "lineamount")
_SHARES_ID = "shares_id"  # false where a row is known to be the only one of its file with its order id
_AMOUNT = pl.col("amount")


def with_shared_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """Mark the rows whose order id may repeat, so that several steps need to look at no others."""
    if frame["order_id"].has_nulls():  # such rows are yet to get their ids
        return frame
    return side_by_side([*frame, may_repeat(frame.select("order_id")).alias(_SHARES_ID)])


def are_lines(rows: Rows, frame: pl.DataFrame, itemised: bool) -> bool:
    """Whether rows that share an order id are parts of it, rather than each stating its total."""
    name = name_and_unit(rows.columns.used["amount"])[0]
    if name in _ORDER_TOTALS + _LINE_TOTALS:
        return name in _LINE_TOTALS
    if _no_id_is_shared(frame):
        return False
    order = _present(frame, "order_id", "customer_id", "refund_id", "updated_at")
    purchases = frame.filter(_AMOUNT > 0, pl.col("order_id").is_not_null())
    shared = purchases.filter(_suspects(purchases, order))
    orders = shared.group_by(order).agg(differ=_AMOUNT.min() != _AMOUNT.max(), rows=pl.len()).filter(pl.col("rows") > 1)
    differing = int(orders["differ"].sum())
    if itemised:
        return differing > len(orders) / 10 or (len(orders) > 0 and _is_quantity_times_price(rows, frame))
    advice = "Give --rows lines to add them up, or --rows orders to count the largest."
    if differing >= FEW_ROWS and differing > len(frame) / 50:
        raise EbbwatchError(f"{differing:,} orders in {rows.sheet.name} have rows with different amounts. {advice}")
    if differing:
        example = orders.filter("differ")["order_id"].min()
        log.warning(
            "Counted only the largest row of %s with different amounts, such as %r. To add them up, give --rows lines.",
            counted(differing, "order"),
            example,
        )
    return False


def _is_quantity_times_price(rows: Rows, frame: pl.DataFrame) -> bool:
    headers = [rows.columns.candidates(field) for field in ("quantity", "unit_price")]
    if not all(headers):
        return False
    quantity, price = (rows.cells(found[0]).cast(pl.Float64, strict=False) for found in headers)
    return bool(((quantity * price - frame["amount"]).abs() < 0.011).sum() > 0.9 * len(frame))


def with_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """Identify one file's rows that have no id by their content and occurrence, the same way in every release."""
    if not any(frame[name].count() for name in _present(frame, "order_id", "refund_id")):
        frame = side_by_side([*frame.drop("order_id", IS_LINE, strict=False), _content_ids(frame)])
        return frame.with_columns(pl.lit(False).alias(IS_LINE), pl.lit(False).alias(_SHARES_ID))
    if "order_id" not in frame:
        frame = frame.with_columns(order_id=pl.lit(None, pl.String))
    if frame["order_id"].has_nulls():
        nameless = pl.all_horizontal(pl.col(_present(frame, "order_id", "refund_id")).is_null())
        frame = frame.with_columns(
            pl.when(nameless).then(_content_ids(frame)).otherwise("order_id").alias("order_id"),
            (pl.col(IS_LINE) & ~nameless).alias(IS_LINE),
        )
    return _with_refund_ids(frame) if (frame["amount"] < 0).any() else frame


def _content_ids(frame: pl.DataFrame) -> pl.Series:
    """The customer is part of an order's identity already. Sums of 64-bit numbers wrap around."""
    content = frame.select(_present(frame, "timestamp", "customer_id", "amount", "order_id"))
    content = streamed(content, pl.exclude("amount"), (_AMOUNT * MICROS).round().cast(pl.Int64))
    content = side_by_side([*content, occurrence(content, content.columns).alias("nth")])
    parts = pl.col("timestamp").to_physical(), _AMOUNT, pl.col("nth")
    time, amount, nth = (part.reinterpret(signed=False) for part in parts)
    odd = [pl.lit(factor, pl.UInt64) for factor in (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)]
    return streamed(content, (time * odd[0] + amount * odd[1] + nth).cast(pl.String).alias("order_id")).to_series()


def _with_refund_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """An order's second refund is no repeat of its first, even where neither has an id."""
    if "refund_id" not in frame:
        frame = frame.with_columns(refund_id=pl.lit(None, pl.String))
    versioned = pl.col("updated_at").is_not_null() if "updated_at" in frame else pl.lit(False)
    refunds = frame.with_row_index().filter(_AMOUNT < 0, pl.col("refund_id").is_null(), ~versioned, ~pl.col(IS_LINE))
    name = pl.format("{}:{}", pl.col("timestamp").dt.epoch("ms"), (_AMOUNT * -MICROS).round().cast(pl.Int64))
    later = refunds.sort("timestamp", "amount").with_columns(refund_id=name)
    later = later.filter(pl.col("refund_id") != pl.col("refund_id").first().over("customer_id", "order_id"))
    return frame.with_columns(frame["refund_id"].scatter(later["index"], later["refund_id"]))


def one_row_an_order(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """All the files' rows as orders by time, and how many were left out as repeats."""
    if _SHARES_ID in frame and (frame[_SHARES_ID].has_nulls() or _are_from_several_files(frame)):
        frame = frame.drop(_SHARES_ID)
    lines, whole = (frame.filter(pl.col(IS_LINE) == is_line) for is_line in (True, False))
    duplicates = 0
    if len(lines):
        if _are_from_several_files(lines):
            content = _present(lines, *FIELDS, "product")
            nth = occurrence(lines, [*content, FILE]).alias("occurrence")
            distinct = lines.filter(pl.struct(*content, nth).is_first_distinct())
            duplicates, lines = len(lines) - len(distinct), distinct
        lines, whole = (rows.drop("product", strict=False) for rows in (lines, whole))
        guests = _numbered(lines.filter(pl.col("customer_id").is_null()))
        whole = pl.concat([whole, _summed(lines.filter(pl.col("customer_id").is_not_null()))])
    latest = _latest(whole)
    duplicates += len(whole) - len(latest)
    if duplicates:
        log.info("Left out %s given more than once.", counted(duplicates, "row"))
    if len(lines) or not latest[LINE].is_sorted():
        latest = pl.concat([latest, guests] if len(lines) else [latest]).sort(FILE, LINE, maintain_order=True)
    if IS_VOID in latest:  # with updated_at, a cancellation stays: it may replace an order that was loaded earlier
        dated = pl.col("updated_at").is_not_null() if "updated_at" in latest else pl.lit(False)
        latest = latest.filter(~pl.col(IS_VOID).fill_null(False) | dated)
    fields = [name for name in _present(latest, *FIELDS) if name in FIELDS[:4] or latest[name].count()]
    return by_time(latest.select(*fields, FILE, LINE).with_columns(_AMOUNT.round(6))), duplicates


def _are_from_several_files(frame: pl.DataFrame) -> bool:
    return len(frame) > 0 and frame[FILE][0] != frame[FILE][-1]


def _numbered(lines: pl.DataFrame) -> pl.DataFrame:
    """A guest's lines stay apart. With ids of their own, they are never taken for versions of one order."""
    nth = pl.int_range(1, pl.len() + 1).over("order_id")
    return lines.with_columns(order_id=pl.when(nth > 1).then(pl.format("{}#{}", "order_id", nth)).otherwise("order_id"))


def _summed(lines: pl.DataFrame) -> pl.DataFrame:
    order = _present(lines, "customer_id", "order_id", "refund_id", "currency", "updated_at", "refund")
    rest = pl.exclude(*order, "timestamp", "amount", IS_VOID).first()
    void = [pl.col(IS_VOID).all()] if IS_VOID in lines else []
    sums = _runs_summed(lines, [*order, *_present(lines, "timestamp", IS_VOID)]).group_by(order, maintain_order=True)
    return sums.agg(pl.col("timestamp").min(), _AMOUNT.sum(), rest, *void).select(lines.columns)


def _runs_summed(lines: pl.DataFrame, alike: list[str]) -> pl.DataFrame:
    """An order's lines mostly stand together, and neighbours are far quicker to add up than groups."""
    if len(lines) < MANY_ROWS:
        return lines
    differs = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in alike)
    starts = streamed(lines, differs.alias("starts")).to_series()
    amounts = np.add.reduceat(lines["amount"].to_numpy(), starts.arg_true().to_numpy())
    return lines.filter(starts).with_columns(amount=amounts)


def _latest(orders: pl.DataFrame) -> pl.DataFrame:
    """Of rows for one order, the one that the ledger would keep.

    A customer's versions with different `updated_at` all stay, as a score for an earlier date needs the earlier one.
    """
    if _no_id_is_shared(orders):
        return orders
    orders = orders.with_columns(is_refund=_AMOUNT < 0)
    if "refund_id" in orders:
        orders = orders.with_columns(pl.col("is_refund") & pl.col("refund_id").is_null())
    if "updated_at" in orders:
        orders = orders.with_columns(version=pl.when(pl.col("customer_id").is_not_null()).then("updated_at"))
    identity = _present(orders, "order_id", "customer_id", "refund_id", "is_refund", "version")
    suspects = _suspects(orders, identity)
    if suspects.any():
        rank = [*_present(orders, "updated_at", IS_VOID), _AMOUNT.abs(), -pl.col("timestamp").dt.epoch("ms")]
        ranked = (
            orders.with_row_index().filter(suspects).sort(rank, descending=True, nulls_last=True, maintain_order=True)
        )
        losers = ranked.filter(~pl.struct(identity).is_first_distinct())["index"]
        orders = orders.filter(pl.repeat(True, len(orders), eager=True).scatter(losers, False))
    return orders.drop("is_refund", "version", strict=False)


def _no_id_is_shared(frame: pl.DataFrame) -> bool:
    return _SHARES_ID in frame and not frame[_SHARES_ID].any()


def _suspects(frame: pl.DataFrame, identity: list[str]) -> pl.Series:
    return may_repeat(frame.select(identity), frame.get_column(_SHARES_ID, default=None))


def _present(frame: pl.DataFrame, *names: str) -> list[str]:
    return [name for name in names if name in frame]
