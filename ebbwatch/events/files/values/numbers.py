"""Numbers with either decimal mark, grouped digits, currency signs and accountants' negatives."""

from typing import Literal

import polars as pl

from ebbwatch.events.files.values.cells import AmbiguousError, each_distinct

Mark = Literal["point", "comma"]
MARKS: tuple[Mark, ...] = ("point", "comma")

CURRENCY = r"[A-Z]{0,3}\p{Sc}|[A-Z]{3}|(?i:kr|fr|rs)\.?|zł|Kč|Ft|lei|R"
SIGNS = r"\p{Sc}|%"

_GROUPED = r"^(?:[1-9]\d{0,2}(?:[G ]\d{2,3})*[G ]\d{3}|\d*)(?:[D]\d*)?(?:[eE][-+]?\d+)?$"
_WRITTEN_WITH: dict[Mark, str] = {
    "point": _GROUPED.replace("G", ",'\u2019").replace("D", "."),
    "comma": _GROUPED.replace("G", ".'\u2019").replace("D", ","),
}


def parse_numbers(cells: pl.Series, given: Mark | None, likely: Mark | None, units: str = SIGNS) -> pl.Series:
    """The decimal mark is the one given, else the one that these cells show, else the likely one.

    `units` matches what may stand beside the digits.
    """
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    cells = cells.cast(pl.String)
    if (given or likely) == "point" or not cells.str.contains(".", literal=True).any():
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() == cells.null_count():
            return numbers
        rest = (numbers.is_null() & cells.is_not_null()).arg_true()
        if (given or likely) == "point" and _shown_mark(_take_apart(cells[rest].unique(), units)["digits"]) != "comma":
            return numbers.scatter(rest, each_distinct(cells[rest], lambda odd: _parse(odd, given, "point", units)))
    return each_distinct(cells, lambda distinct: _parse(distinct, given, likely, units))


def shown_mark(cells: pl.Series) -> Mark | None:
    """The mark that most cells need, as 1.5 and 1,234.5 need a point. 1.234 shows nothing.

    Nor does 192.168.100.200, as these cells are of any column.
    """
    digits = _take_apart(cells, SIGNS)["digits"]
    return _shown_mark(digits.filter(~digits.str.contains(r"^\d+((\.\d+){2,}|(,\d+){2,})$")))


def _parse(cells: pl.Series, given: Mark | None, likely: Mark | None, units: str) -> pl.Series:
    parts = _take_apart(cells, units)
    digits = parts["digits"]
    mark = given or _shown_mark(digits) or likely
    if mark is None and (unsure := digits.str.contains("[.,]") & digits.str.contains(_WRITTEN_WITH["point"])).any():
        raise AmbiguousError(cells.filter(unsure)[0], "Say which is the decimal mark: --decimal point or comma.")
    bare = digits.str.replace_all(r"[^\deE+\-,]" if mark == "comma" else r"[^\deE+\-.]", "").str.replace(",", ".")
    size = pl.when(digits.str.contains(_WRITTEN_WITH[mark or "point"])).then(bare.cast(pl.Float64, strict=False))
    negative = pl.any_horizontal(pl.col("before", "between", "after") == "-", pl.col("bracket").is_not_null())
    return parts.select(pl.when(negative).then(-size).otherwise(size)).to_series()


def _take_apart(cells: pl.Series, units: str) -> pl.DataFrame:
    text = cells.str.normalize("NFKC").str.strip_chars().str.replace("[\u2212\u2013]", "-")
    return text.str.extract_groups(
        rf"^'?(?<before>[-+])? ?(?:{units})? ?(?<bracket>\()?(?:{units})? ?(?<between>-)?"
        "(?<digits>[.,]?[0-9](?:[0-9.,'\u2019 ]*[0-9])?[.,]?(?:[eE][-+]?[0-9]+)?)"
        rf" ?(?:{units})?(?<after>-)?\)?$"
    ).struct.unnest()


def _shown_mark(digits: pl.Series) -> Mark | None:
    point, comma = (digits.str.contains(pattern) for pattern in _WRITTEN_WITH.values())
    lead = int((point & ~comma).sum()) - int((comma & ~point).sum())
    return "point" if lead > 0 else "comma" if lead < 0 else None
