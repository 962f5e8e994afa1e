"""Dates and times in their usual spellings. Each spelling found in a column is turned into a format for Polars."""

import re
from typing import Literal

import polars as pl

from ebbwatch.events.files.values.cells import AmbiguousError
from ebbwatch.events.times import DAY, LARGEST_EPOCH_SECONDS, SECOND

DateOrder = Literal["day-first", "month-first", "year-first"]

MAX_SPELLINGS = 24  # in one column
SPREADSHEET_1970 = 25_569  # spreadsheets count days from the end of 1899
SPREADSHEET_2200 = 109_575

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATES = {  # a pattern and its format, in which %1 and %2 are the day and month in an order yet unknown
    r"\d{4}(?P<a>[-/.])\d\d?(?P=a)\d\d?": "%Y{a}%m{a}%d",
    rf"\d\d?(?P<a>[-/.])\d\d?(?P=a){_YEAR}": "%1{a}%2{a}{year}",
    rf"\d\d?(?P<a>[-/ ]|\. |){_MONTH}(?P<b>[-/ ]|[.,] |){_YEAR}": "%d{a}%B{b}{year}",
    rf"{_MONTH}(?P<a>[-/ ]|\. )\d\d?(?P<b>[-/ ]|, ?){_YEAR}": "%B{a}%d{b}{year}",
    rf"\d{{4}}(?P<a>[-/ ]){_MONTH}(?P=a)\d\d?": "%Y{a}%B{a}%d",
    r"\d{8}": "%Y%m%d",
}
_TIME = (
    r"(?:(?P<gap>T|,? +|_|:| at | - )(?:(?P<compact>\d{6}|\d{4})|\d\d?(?P<colon>[:.])\d\d(?P<seconds>[:.]\d\d)?)"
    r"(?P<fraction>\.\d+)?(?P<half> ?[ap]m)?(?P<zone> ?(?:Z|[-+]\d\d(?::?\d\d)?))?)?"
)
_SPELLINGS = {re.compile(date + _TIME, re.IGNORECASE | re.ASCII): form for date, form in _DATES.items()}
_RESPELLINGS = {
    r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +": "",
    r"(?i)(\d)(?:st|nd|rd|th)\b": "$1",
    r"(?i)\bsept\b": "Sep",
    r"(?i) ?(?:UTC|GMT)$": "Z",
    r"(?i)(?:UTC|GMT)([-+]\d\d:?\d\d)(?: \(.*\))?$": "$1",
    r"(?i)([ap])\.m\.": "${1}m",
    r"(:\d\d),(\d)": "$1.$2",
    r"^(\d+)\.0+$": "$1",
}


def parse_dates(cells: pl.Series, order: DateOrder | None) -> tuple[pl.DataFrame, DateOrder | None]:
    """Each cell as `wall` milliseconds if it has no offset, or as `utc` ones; and the order of day and month."""
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        return _columns(cells.dt.epoch("ms"), placed=bool(getattr(cells.dtype, "time_zone", None))), order
    if cells.dtype.is_numeric():
        return _from_numbers(cells.cast(pl.Float64)), order
    cells = cells.cast(pl.String)
    # Most columns have one spelling, which the first cell shows.
    usual = _format(cells[0] or "") or _format(cells[len(cells) // 2] or "")
    if not usual:
        return _from_any(cells, order)
    if "%1" in usual:
        readings, ways = _each_way(cells, [usual]), [order] if order else _DAY_OR_MONTH_FIRST
        fits = any(_instants(readings[way]).count() == cells.count() for way in ways)
        return _chosen(cells, readings, [usual], order) if fits else _from_any(cells, order)
    times = _with_format(cells, usual)
    if times["wall"].count() + times["utc"].count() == cells.count():
        return times, order
    rest = (times["wall"].is_null() & times["utc"].is_null() & cells.is_not_null()).arg_true()
    others, order = _from_any(cells[rest], order)
    return pl.DataFrame([column.scatter(rest, others[column.name]) for column in times]), order


def _from_any(cells: pl.Series, order: DateOrder | None) -> tuple[pl.DataFrame, DateOrder | None]:
    numbers = cells.cast(pl.Float64, strict=False)
    times = _from_numbers(numbers)
    if numbers.count() == cells.count():
        return times, order
    distinct = cells.unique(maintain_order=True).drop_nulls()
    parsed, order = _from_text(distinct, order)
    rows = cells.replace_strict(distinct, pl.int_range(len(distinct), eager=True), default=None)
    return _either(parsed.select(pl.all().gather(rows)), times), order


def _from_text(cells: pl.Series, order: DateOrder | None) -> tuple[pl.DataFrame, DateOrder | None]:
    text = cells.str.normalize("NFKC").str.strip_chars()
    for pattern, respelling in _RESPELLINGS.items():
        text = text.str.replace(pattern, respelling)
    end_of_day = text.str.contains(r"[ T]24:00(:00)?($|[ Z+-])")
    text = text.zip_with(~end_of_day, text.str.replace("24:00", "00:00", literal=True))

    shapes = text.str.replace_many(list("123456789"), ["0"] * 9).alias("shape").value_counts(sort=True)["shape"]
    formats = [form for form in dict.fromkeys(map(_format, shapes.head(5_000))) if form][:MAX_SPELLINGS]
    times = _from_numbers(text.cast(pl.Float64, strict=False))
    for form in formats:
        if "%1" not in form:
            times = _either(times, _with_format(text, form))
    if unordered := [form for form in formats if "%1" in form]:
        chosen, order = _chosen(cells, _each_way(text, unordered), unordered, order)
        times = _either(times, chosen)
    return times.select(pl.all() + end_of_day.cast(pl.Int64) * DAY), order


_DAY_OR_MONTH_FIRST: list[DateOrder] = ["day-first", "month-first"]
_ORDERS: dict[DateOrder, tuple[str, str, str]] = {
    "day-first": ("%d", "%m", "%y"),
    "month-first": ("%m", "%d", "%y"),
    "year-first": ("%y", "%m", "%d"),
}


def _each_way(text: pl.Series, forms: list[str]) -> dict[DateOrder, pl.DataFrame]:
    return {way: _in_order(text, forms, way) for way in _ORDERS}


def _chosen(
    cells: pl.Series, readings: dict[DateOrder, pl.DataFrame], forms: list[str], order: DateOrder | None
) -> tuple[pl.DataFrame, DateOrder | None]:
    """The reading in the order that was given, or else that the cells show."""
    if not order:
        order = _shown_order(cells, readings, dotted=all("%1." in form for form in forms))
        _doubt_the_year(cells, readings[order or "day-first"], readings["year-first"])
    return readings[order or "day-first"], order


def _in_order(text: pl.Series, forms: list[str], order: DateOrder) -> pl.DataFrame:
    first, second, third = _ORDERS[order]
    possible = [form for form in forms if "%y" in form or order != "year-first"]
    ordered = (form.replace("%y", third).replace("%1", first).replace("%2", second) for form in possible)
    nothing = _columns(pl.repeat(None, len(text), dtype=pl.Int64, eager=True), placed=True)
    return _either(nothing, *(_with_format(text, form) for form in ordered))


def _instants(times: pl.DataFrame) -> pl.Series:
    return times.select(pl.coalesce("wall", "utc")).to_series()


def _doubt_the_year(cells: pl.Series, chosen: pl.DataFrame, year_first: pl.DataFrame) -> None:
    """24-01-15 and 24-02-20 are both dates with the day first, but far closer together with the year first."""
    usual, other = _instants(chosen), _instants(year_first)
    if other.count() >= usual.count() > 0 and 3 * _span(other) < _span(usual):
        advice = "Say which comes first: --dates year-first, day-first or month-first."
        raise AmbiguousError(cells.filter(other.is_not_null())[0], advice)


def _span(times: pl.Series) -> int:
    return int(pl.select(pl.lit(times).max() - pl.lit(times).min()).item())


def _shown_order(cells: pl.Series, readings: dict[DateOrder, pl.DataFrame], dotted: bool) -> DateOrder | None:
    by_day, by_month = _instants(readings["day-first"]), _instants(readings["month-first"])
    only_day, only_month = by_day.is_not_null() & by_month.is_null(), by_month.is_not_null() & by_day.is_null()
    advice = "Say which comes first: --dates day-first or month-first."
    if only_day.sum() > 20 * only_month.sum():
        return "day-first"
    if only_month.sum() > 20 * only_day.sum():
        return "month-first"
    if only_day.any():
        other = cells.filter(only_month)[0]
        raise AmbiguousError(cells.filter(only_day)[0], f"It has the day first, but {other!r} has the month. {advice}")
    if dotted:  # no country writes the month first with dots
        return "day-first"
    if (by_day != by_month).any():
        raise AmbiguousError(cells.filter(by_day != by_month)[0], advice)
    return None


def _format(cell: str) -> str | None:
    for spelling, date in _SPELLINGS.items():
        if match := spelling.fullmatch(cell):
            parts = match.groupdict("")
            form = date.format_map(parts | {"year": "%y" if len(parts.get("year", "")) == 2 else "%Y"})
            if not parts["gap"]:
                return form
            clock = ["%I" if parts["half"] else "%H", "%M"]
            clock += ["%S%.f" if parts["fraction"] else "%S"] if parts["seconds"] or len(parts["compact"]) > 4 else []
            half = parts["half"] and parts["half"][:-2] + "%p"
            zone = parts["zone"] and (" %#z" if parts["zone"][0] == " " else "%#z")
            return form + parts["gap"] + parts["colon"].join(clock) + half + zone
    return None


def _with_format(cells: pl.Series, form: str) -> pl.DataFrame:
    times = cells.str.to_datetime(form, time_unit="ms", strict=False).dt.epoch("ms")
    if "%Y" in form and not form.startswith("%Y"):  # Polars would read 1/2/24 as the year 24
        times = times.set((times < -365 * 900 * DAY).fill_null(False), None)
    return _columns(times, placed="%#z" in form)


def _from_numbers(numbers: pl.Series) -> pl.DataFrame:
    """Digits of a date, a spreadsheet's days, or seconds to nanoseconds since 1970."""
    middle = numbers.median()
    if not isinstance(middle, float) or not 0 < middle < 1e20:
        return _columns(pl.repeat(None, len(numbers), dtype=pl.Int64, eager=True), placed=True)
    if SPREADSHEET_1970 < middle < SPREADSHEET_2200:
        seconds = ((numbers - SPREADSHEET_1970) * (DAY / SECOND)).round()
        return _columns((seconds * SECOND).cast(pl.Int64, strict=False), placed=False)
    if re.fullmatch(r"(19[7-9]\d|20\d\d)[01]\d[0-3]\d(\d\d){0,3}", f"{middle:.0f}"):
        digits = numbers.cast(pl.Int64, strict=False).cast(pl.String).str.pad_end(14, "0")
        times = _with_format(digits, "%Y%m%d%H%M%S")
        if times["wall"].count() > 0.9 * numbers.count() or middle < 1e9:
            return times
    number = pl.first()
    milliseconds = (
        pl.when(number < LARGEST_EPOCH_SECONDS).then(number * SECOND)
        .when(number < LARGEST_EPOCH_SECONDS * 1e3).then(number)
        .when(number < LARGEST_EPOCH_SECONDS * 1e6).then(number / 1e3)
        .otherwise(number / 1e6)
    )  # fmt: skip
    return _columns(numbers.to_frame().select(milliseconds.round().cast(pl.Int64, strict=False)).to_series(), True)


def _columns(times: pl.Series, placed: bool) -> pl.DataFrame:
    given, other = ("utc", "wall") if placed else ("wall", "utc")
    return times.to_frame(given).with_columns(pl.lit(None, pl.Int64).alias(other)).select("wall", "utc")


def _either(*readings: pl.DataFrame) -> pl.DataFrame:
    return pl.select(pl.coalesce(times[name] for times in readings).alias(name) for name in ("wall", "utc"))
