"""Wall-clock times: a time of day in its own column, and their place in a zone that has summer time."""

from typing import Literal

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


def to_utc(wall: pl.Series, timezone: str, sensors: pl.Series | None = None) -> tuple[pl.Series, pl.Series]:
    """Milliseconds in UTC, and which of them fall on another reading only because their time never existed.

    As in a stream, a skipped time keeps the offset from before the change, and a repeated time is its first pass.
    Given each row's sensor, the order of that sensor's rows tells the second pass from the first.
    """
    clashes = pl.repeat(False, len(wall), eager=True)
    if timezone == "UTC" or not wall.count():
        return wall, clashes
    utc = each_distinct(wall, lambda times: _place(times, timezone, "null"))
    odd = (utc.is_null() & wall.is_not_null()).arg_true()
    if odd.is_empty():
        return utc, clashes

    times = wall.gather(odd)
    first = _place(times, timezone, "earliest")
    skipped = first.is_null()
    placed = first.fill_null(_place(times - DAY, timezone, "earliest") + DAY)
    if sensors is None:
        return utc.scatter(odd, placed), clashes

    rows = pl.DataFrame({"sensor": sensors.gather(odd), "time": times})
    backwards = (wall.diff() < 0).sum() > (wall.diff() > 0).sum()
    second = _second_pass(rows.reverse()).reverse() if backwards else _second_pass(rows)
    placed = _place(times, timezone, "latest").zip_with(second & ~skipped, placed)
    real = pl.DataFrame({"sensor": sensors, "time": utc})
    moved = rows.with_columns(time=placed, row=odd).filter(skipped)
    clashing = moved.join(real.filter(utc.is_in(moved["time"].implode())), on=["sensor", "time"], how="semi")
    return utc.scatter(odd, placed), clashes.scatter(clashing["row"], True)


def _place(wall: pl.Series, timezone: str, repeated: Literal["null", "earliest", "latest"]) -> pl.Series:
    local = wall.cast(pl.Datetime("ms")).dt.replace_time_zone(timezone, ambiguous=repeated, non_existent="null")
    return local.dt.epoch("ms")


def _second_pass(rows: pl.DataFrame) -> pl.Series:
    """After the one place where a sensor's times step back; where there is no such place, a time's later rows."""
    time = pl.col("time")
    steps_back = (time.diff() < 0).fill_null(False)
    in_order = (steps_back.sum() == 1).over("sensor", time // DAY)
    after_step = (steps_back.cum_sum() > 0).over("sensor", time // DAY)
    return rows.select(
        pl.when(in_order).then(after_step).otherwise(~pl.struct("sensor", "time").is_first_distinct())
    ).to_series()
