"""Finding the few rows that equal another, without grouping all of them."""

import polars as pl

from ebbwatch.events.files.chunks import MANY_ROWS, each_share, streamed
from ebbwatch.events.files.scans.ids import are_serial


def occurrence(frame: pl.DataFrame, content: list[str]) -> pl.Series:
    """How many earlier rows have the same content."""
    suspects = may_repeat(frame.select(content))
    counts = frame.filter(suspects).select(pl.int_range(pl.len()).over(content)).to_series()
    return pl.zeros(len(frame), pl.Int64, eager=True).scatter(suspects.arg_true(), counts)


def may_repeat(frame: pl.DataFrame, suspects: pl.Series | None = None) -> pl.Series:
    """Every row that equals another, and rarely one more. Unless `suspects` do, the first column rules out most."""
    suspects = _repeats(frame.to_series()) if suspects is None else suspects.clone()
    rows = suspects.arg_true()
    if rows.is_empty() or frame.width == 1:
        return suspects
    return suspects.scatter(rows, _repeats(frame.filter(suspects).hash_rows()))


def _repeats(values: pl.Series) -> pl.Series:
    if values.dtype.is_temporal() and not values.has_nulls() and values.is_sorted():
        as_before = streamed(values.to_frame(), pl.first().eq_missing(pl.first().shift())).to_series()
        return as_before | as_before.shift(-1, fill_value=False)
    if values.dtype == pl.String and len(values) >= MANY_ROWS and are_serial(values):
        return pl.repeat(False, len(values), eager=True)
    hashes = each_share(values, pl.Series.hash)
    ordered = hashes.to_numpy(writable=True)
    ordered.sort()
    return hashes.is_in(pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode())
