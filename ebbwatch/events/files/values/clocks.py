"""The time of day, where it has a column of its own."""

import polars as pl

from ebbwatch.events.files.values.cells import each_distinct
from ebbwatch.events.times import DAY, HOUR, MINUTE, SECOND

_CLOCK = r"(?i)^(?:\S+ )??(\d\d?)(?:[:h](\d\d)(?::(\d\d(?:\.\d+)?))?|\.0+)? ?([ap]m)?(?: ?- ?\d\d?(?::\d\d)?)?$"


def parse_clock(cells: pl.Series) -> pl.Series:
    """Milliseconds since midnight, from 7, 0730, 7:30 PM, the range 07:00-08:00, or a spreadsheet's time."""
    return each_distinct(cells.cast(pl.String), _clock)


def _clock(cells: pl.Series) -> pl.Series:
    text = cells.str.normalize("NFKC").str.strip_chars()
    if text.str.contains(r"^\d{1,4}$").all() and (text.str.len_bytes() > 2).sum() > len(text) / 2:
        padded = text.str.zfill(4)  # beside 730 and 745, 15 is a quarter past midnight
        text = padded.str.head(2) + ":" + padded.str.tail(2) if padded.str.contains(r"[0-5]\d$").all() else text
    parts = text.str.extract_groups(_CLOCK).struct.unnest()
    hour, minute, second = (pl.nth(at).cast(pl.Float64) for at in range(3))
    half = pl.nth(3).str.to_lowercase()
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "pm"))
    clock = hour * HOUR + minute.fill_null(0) * MINUTE + second.fill_null(0) * SECOND
    valid = (clock <= DAY) & (minute.fill_null(0) < 60)
    return parts.select(pl.when(valid).then(clock.round().cast(pl.Int64))).to_series()
