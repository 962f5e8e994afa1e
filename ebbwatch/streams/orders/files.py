"""Files of orders: what each row says."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.chunks import side_by_side
from ebbwatch.events.files.columns import checked_fields, expect
from ebbwatch.events.files.formats import open_sheets
from ebbwatch.events.files.loaded import Loaded, counted
from ebbwatch.events.files.names import name_and_unit
from ebbwatch.events.files.options import DEFAULTS, ReadOptions
from ebbwatch.events.files.repeats import occurrence
from ebbwatch.events.files.rows import Rows, load
from ebbwatch.events.files.sources import Source
from ebbwatch.events.files.values.cells import outside
from ebbwatch.events.files.values.numbers import CURRENCY
from ebbwatch.models.customers.money import MAX_AMOUNT
from ebbwatch.streams.orders.exports import SIGNS, Export, recognise
from ebbwatch.streams.orders.order_lines import IS_LINE, IS_VOID, are_lines, one_row_an_order, with_ids, with_shared_ids
from ebbwatch.streams.orders.spec import BAD_AMOUNT, CANCELLED, PURCHASES, REFUNDS, UNPAID, WHOLE_REFUND
from ebbwatch.streams.orders.spec import COLUMN_NAMES as ORDER_NAMES

log = logging.getLogger(__name__)


class _OrderRows(Rows):
    export: Export | None = None


def read_orders(source: Source, options: ReadOptions = DEFAULTS) -> Loaded:
    """Orders by time: `timestamp`, `customer_id`, a signed `amount`, `order_id`, and the optional fields in the files.

    A row is a purchase or a refund, a later version of one, or one line of a guest's order.
    """
    options = replace(options, columns=checked_fields(options.columns, list(ORDER_NAMES)))
    return load(_open(source, options), _convert, one_row_an_order, options)


def _open(source: Source, options: ReadOptions) -> Iterator[_OrderRows]:
    expected = expect(ORDER_NAMES, options.columns, ("amount", "quantity", "unit_price"))
    for sheet in open_sheets(source, options, replace(expected, known={*expected.known, *SIGNS})):
        export = recognise(sheet)
        usual = export.columns(sheet).items() if export else ()
        given = {field: header for field, header in usual if header not in options.columns.values()}
        own = replace(options, timezone=export.timezone) if export and export.timezone else options
        rows = _OrderRows(sheet, own, ORDER_NAMES, {**given, **options.columns})
        rows.export = export
        rows.notes += [f"a {export.name} export"] if export else []
        yield rows


def _convert(rows: _OrderRows) -> pl.DataFrame:
    columns = rows.columns
    frame = side_by_side([rows.event_times().alias("timestamp"), _customers(rows).alias("customer_id")])
    amounts, priced_lines = _amounts(rows)
    frame = frame.with_columns(amount=amounts)
    for field in ("order_id", "refund_id", "currency"):
        if header := columns.find(field):
            frame = frame.with_columns(rows.ids(header).alias(field))
    if header := columns.find("updated_at"):
        frame = frame.with_columns(updated_at=rows.times(header))
    frame = _with_types(rows, frame)
    frame = _with_statuses(rows, frame)

    itemised = any(columns.candidates(field) for field in ("product", "quantity"))
    if "order_id" in frame and amounts.has_nulls():  # an order's total may stand on its first line only
        order = frame["order_id"]
        rows.ignore(amounts.is_null() & order.is_in(order.filter(amounts.is_not_null()).implode()) & itemised)
    rows.require(frame["amount"], "amount")
    rows.reject(outside(amounts, -MAX_AMOUNT, MAX_AMOUNT), BAD_AMOUNT)
    if product := next(iter(columns.candidates("product")), None):
        cells = rows.sheet.frame[product]
        frame = frame.with_columns(product=cells if cells.dtype == pl.String else cells.hash())

    if rows.options.rows or priced_lines or rows.export or "order_id" not in frame:
        lines = rows.options.rows == "lines" if rows.options.rows else priced_lines
    else:
        frame = frame if itemised else with_shared_ids(frame)
        lines = are_lines(rows, frame, itemised)
    if "order_id" in frame and (lines or itemised):
        if not lines:
            rows.ignore(
                frame["order_id"].is_not_null() & (occurrence(frame, frame.drop("product", strict=False).columns) > 0)
            )
        rows.notes.append("lines summed by order" if lines else "each order's total taken once")
    frame = with_ids(rows.finish(frame).with_columns(pl.lit(lines).alias(IS_LINE)))
    return _with_refunds(frame.with_columns(pl.col("^currency$").str.to_uppercase()))


def _customers(rows: _OrderRows) -> pl.Series:
    if rows.columns.given.get("customer_id") == "":
        return pl.repeat(None, len(rows.sheet.frame), dtype=pl.String, eager=True)
    header = rows.columns.need("customer_id")
    ids = rows.ids(header)
    if rows.export and "email" in header.lower():
        return ids.str.to_lowercase()
    return ids.replace(rows.export.guest_id, None) if rows.export and rows.export.guest_id else ids


def _amounts(rows: Rows) -> tuple[pl.Series, bool]:
    """Each row's amount, and whether it is a quantity times a price."""
    columns = rows.columns
    priced = "amount" not in columns.given and {"quantity", "unit_price"} <= columns.given.keys()
    if not priced and (header := columns.find("amount")):
        amounts = _money(rows, header, "amount")
        if not (amounts.has_nulls() and amounts.null_count() == len(amounts) and columns.candidates("unit_price")):
            return amounts, False
    if not (price := columns.find("unit_price")):
        raise columns.lacks("amount", "Name it with --column amount=HEADER, or name quantity and unit_price.")
    if quantity := columns.find("quantity"):
        return rows.numbers(quantity, "quantity") * _money(rows, price, "unit_price"), True
    if name_and_unit(price)[0] != "price":
        raise columns.lacks("quantity", "Name it with --column quantity=HEADER, or name the amount.")
    columns.used["amount"] = columns.used.pop("unit_price")
    return _money(rows, price, "amount"), False


def _money(rows: Rows, header: str, field: str) -> pl.Series:
    amounts, cells = rows.numbers(header, field, CURRENCY), rows.cells(header)
    if cells.dtype == pl.String and not rows.columns.candidates("currency"):
        signs = cells.filter(amounts.is_not_null()).unique().str.extract(f"({CURRENCY})").drop_nulls().unique().sort()
        if len(signs) > 1:
            raise EbbwatchError(
                f"Column {header!r} of {rows.sheet.name} mixes {' and '.join(signs[:5])}. "
                "Add a currency column with codes such as EUR, and give each a --rate."
            )
    return amounts


def _with_types(rows: Rows, frame: pl.DataFrame) -> pl.DataFrame:
    header = next(iter(rows.columns.candidates("type")), None)
    if not header:
        return frame
    kinds = rows.words(header)
    known = kinds.is_in(PURCHASES + REFUNDS)
    if known.sum() * 2 >= known.count() > 0 or "type" in rows.columns.given:  # else it is the type of something else
        rows.reject(~known, "is neither purchase nor refund.", header)
    elif not kinds.is_in(REFUNDS).any():
        return frame
    rows.columns.used["type"] = header
    refund = kinds.is_in(REFUNDS).fill_null(False)
    return frame.with_columns(amount=pl.when(refund).then(-pl.col("amount").abs()).otherwise("amount"), refund=refund)


def _with_statuses(rows: _OrderRows, frame: pl.DataFrame) -> pl.DataFrame:
    """Leave out what was never paid, mark what was cancelled, and add how much was `refunded`."""
    columns = rows.columns
    refunded = void = None
    if header := columns.find("refunded"):
        refunded = rows.numbers(header, "amount", CURRENCY).abs()
        if header := columns.find("refunded_at"):
            frame = frame.with_columns(refunded_at=rows.times(header))
    if header := columns.find("cancelled_at"):
        cancelled = rows.times(header)
        void = cancelled.is_not_null()
        frame = frame.with_columns(
            updated_at=pl.max_horizontal(cancelled, frame.get_column("updated_at", default=None))
        )
    if header := columns.find("status"):
        status = rows.words(header).str.strip_prefix("wc").fill_null("")
        unpaid = status.is_in((rows.export.unpaid if rows.export else UNPAID).split())
        void = status.is_in(CANCELLED.split()) | (False if void is None else void)
        rows.ignore(unpaid)
        if left_out := int((unpaid | void).sum()):
            rows.notes.append(f"{counted(left_out, 'row')} unpaid or cancelled, so no purchase")
        if (status == "refunded").any() and not (frame["amount"] < 0).any():  # else refunds have their own rows
            whole = pl.when(status == "refunded").then(frame["amount"])
            refunded = pl.select(whole if refunded is None else pl.coalesce(refunded.replace(0, None), whole))[:, 0]
    if refunded is not None:
        frame = frame.with_columns(refunded=refunded)
    if void is None or not void.any():
        return frame
    return frame.with_columns(void.alias(IS_VOID), amount=pl.col("amount").fill_null(pl.when(void).then(0.0)))


def _with_refunds(frame: pl.DataFrame) -> pl.DataFrame:
    """A refund with no date of its own takes its order's. A cancelled order and its refund are worth nothing."""
    if "refunded" in frame:
        refunds = frame.filter(pl.col("refunded") > 0, pl.col("amount") > 0).with_columns(
            amount=-pl.col("refunded"),
            refund_id=pl.lit(WHOLE_REFUND),
            timestamp=pl.coalesce("^refunded_at$", "timestamp"),
        )
        frame = pl.concat([frame, refunds], how="diagonal").drop("refunded", "refunded_at", strict=False)
    if IS_VOID in frame:
        frame = frame.with_columns(amount=pl.when(IS_VOID).then(0.0).otherwise("amount"))
    return frame
