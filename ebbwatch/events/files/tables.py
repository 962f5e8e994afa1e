"""Tables of any columns, for training and predicting."""

import logging
import re
from collections.abc import Collection, Sequence

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.controls import AS_WRITTEN
from ebbwatch.events.files.columns import Expected, match_header
from ebbwatch.events.files.formats import open_sheets
from ebbwatch.events.files.loaded import Loaded, counted
from ebbwatch.events.files.options import DEFAULTS, ReadOptions
from ebbwatch.events.files.rows import Rows, load
from ebbwatch.events.files.sources import Source
from ebbwatch.events.files.values.cells import MISSING, as_text, each_distinct, is_missing, unread
from ebbwatch.events.files.values.dates import parse_dates
from ebbwatch.events.files.values.ids import parse_ids
from ebbwatch.events.files.values.numbers import MARKS, parse_numbers
from ebbwatch.events.ids import plain
from ebbwatch.events.times import DAY

SHOWN_NAMES = 25

log = logging.getLogger(__name__)

STRAY_SHARE = 0.02  # of a column of numbers; with more words than this, it is a column of text
VARIED_NUMBERS = 25  # unless it has over this many different numbers for each different word, such as "unknown"

_NO_TEXT = [word for word in MISSING if word not in ("none", "-", "--", ".")]  # "None" is a fair category
_OTHER_DATE = r"^(\d\d?[/-]\d\d?[/-]\d\d|\d\d?\.\d\d?\.\d{4}|\d{4}[/.]\d|\d\d?[ -]\pL{3,9}[ -]\d\d|\pL{3,9} \d\d?, \d)"
_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z]I[Dd]$")


def read_table(
    source: Source,
    options: ReadOptions = DEFAULTS,
    wanted: Sequence[str] = (),
    *,
    text: Collection[str] = (),
    ids: Collection[str] = (),
    as_written: bool = False,
) -> Loaded:
    """Rows in the files' order, with each column as numbers, booleans or text. Dates are respelled as ISO 8601.

    `wanted` columns show where the header is, and come back under those very names whatever their case or spacing
    in the file. `text` columns are never read as numbers, and `ids` keep every digit. `options.columns` renames
    columns. `as_written` adds the column AS_WRITTEN, for a caller who does not know which columns are text.
    """
    named = {plain(header) for header in (*wanted, *options.columns.values())} - {""}
    id_headers = {plain(options.columns.get(name, name)) for name in (*ids, *filter(is_id_header, options.columns))}

    def is_id(header: str) -> bool:
        return is_id_header(header) or plain(header) in id_headers

    files = (Rows(sheet, options, {}, options.columns) for sheet in open_sheets(source, options, Expected(named=named)))
    names = dict.fromkeys(wanted)

    def convert(rows: Rows) -> pl.DataFrame:
        renamed = _renamed(rows, names)
        names.update(dict.fromkeys(renamed.values()))  # later files follow the first
        frame = pl.DataFrame(
            {name: _typed(rows, header, is_id(header), name in text) for header, name in renamed.items()}
        )
        numbers = sum(dtype.is_numeric() for dtype in frame.dtypes)
        rows.notes.append(f"{counted(frame.width, 'column')}, {numbers:,} of them numbers")
        if as_written and (written := _as_written(rows, renamed, frame)):
            frame = frame.with_columns(pl.DataFrame(written).to_struct(AS_WRITTEN))
        return rows.finish(frame)

    return load(files, convert, lambda frame: (frame, 0), options.rejects)


def is_id_header(header: str) -> bool:
    return bool(_ID.search(header))


def names_rows(cells: pl.Series) -> bool:
    """Whether a column is the rows' own id, and not that of a store or a plan that many of them share."""
    return is_id_header(cells.name) and cells.drop_nulls().n_unique() > cells.count() // 5


def _renamed(rows: Rows, wanted: Collection[str]) -> dict[str, str]:
    """The name to give each column that is kept."""
    given, headers = rows.columns.given, rows.sheet.frame.columns
    names = {header: name for name, header in given.items() if rows.columns.find(name)}
    free = [header for header in headers if header not in names and header not in wanted]
    for name in wanted:
        if name not in given and name not in rows.sheet.frame and (header := match_header(name, free)):
            names.setdefault(header, name)
    return {header: names.get(header, header) for header in headers if header in names or header not in given}


def _typed(rows: Rows, header: str, is_id: bool, is_text: bool) -> pl.Series:
    cells = rows.sheet.frame[header]
    if cells.dtype.is_float() or cells.dtype == pl.Decimal:
        return _whole_if_possible(_finite(rows, header, cells.cast(pl.Float64)))
    if cells.dtype != pl.String:
        return cells
    if is_id:
        return _ids(cells)
    if not is_text and (numbers := _numbers(rows, header, cells)) is not None:
        return numbers
    words = each_distinct(cells, _tidy_text)
    sample = words.drop_nulls().head(100)
    if len(sample) and _are_booleans(sample) and _are_booleans(words):
        return words.str.to_lowercase() == "true"
    return _iso_dates(rows, header, words) if len(sample) and sample.str.contains(_OTHER_DATE).all() else words


def _as_written(rows: Rows, renamed: dict[str, str], frame: pl.DataFrame) -> dict[str, pl.Series]:
    """The text of each column that says more than its numbers do, as 5% and a stray 3+ do."""
    written = {}
    for header, name in renamed.items():
        if rows.sheet.frame[header].dtype == pl.String and frame[name].dtype.is_numeric():
            words = each_distinct(rows.sheet.frame[header], _tidy_text)
            if (words.is_not_null() & (words.cast(pl.Float64, strict=False) != frame[name]).fill_null(True)).any():
                written[name] = words
    return written


def _ids(cells: pl.Series) -> pl.Series:
    """Numbers, unless that would lose something."""
    if (numbers := _integers(cells)) is None:
        cells = parse_ids(cells)
        if (numbers := _integers(cells)) is None:
            return cells
    return cells if (numbers.filter(cells.str.starts_with("0")) != 0).any() else numbers


def _integers(cells: pl.Series) -> pl.Series | None:
    """If every cell casts to one."""
    whole = cells.cast(pl.Int64, strict=False)
    return whole if whole.count() == cells.count() else None


def _iso_dates(rows: Rows, header: str, words: pl.Series) -> pl.Series:
    with rows.settling(header):
        times = parse_dates(words, rows.options.dates)[0].select(pl.coalesce("wall", "utc")).to_series()
    if times.count() < (1 - STRAY_SHARE) * words.count():
        return words
    form = "%Y-%m-%d" if (times % DAY == 0).all() else "%Y-%m-%d %H:%M:%S"
    return times.cast(pl.Datetime("ms")).dt.to_string(form).fill_null(words)


def _are_booleans(words: pl.Series) -> bool:
    return words.str.to_lowercase().is_in(["true", "false"]).all()


def _numbers(rows: Rows, header: str, cells: pl.Series) -> pl.Series | None:
    sample = cells.drop_nulls().gather_every(1 + cells.count() // 1_000)
    sample = sample.filter(~is_missing(sample))
    if sample.str.contains(r"\d").sum() <= len(sample) / 2 and len(sample):
        return None
    if cells.count() and (whole := _integers(cells)) is not None:
        return whole
    if len(sample) and not any(parse_numbers(sample, mark, mark).count() for mark in MARKS):
        return None
    with rows.settling(header):
        numbers = parse_numbers(cells, rows.options.decimal, rows.sheet.mark)
    if numbers.count() < cells.count():
        strays = unread(cells, numbers)
        are_few = strays.sum() <= max(STRAY_SHARE * len(cells), numbers.count() >= 4)
        if not are_few and numbers.n_unique() <= VARIED_NUMBERS * cells.filter(strays).n_unique():
            return None
        _report(rows, header, strays)
    return _whole_if_possible(_finite(rows, header, numbers)) if numbers.count() else None


def _finite(rows: Rows, header: str, numbers: pl.Series) -> pl.Series:
    if numbers.is_finite().all():
        return numbers
    _report(rows, header, numbers.is_infinite())
    return pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series()


def _report(rows: Rows, header: str, strays: pl.Series) -> None:
    """The rows stay, as a prediction is owed for each."""
    if strays.any():
        first = strays.arg_true()[0]
        where, cell = f"{rows.sheet.place} {rows.sheet.lines[first]}", str(rows.sheet.frame[first, header])[:60]
        count = counted(int(strays.sum()), "cell")
        log.warning("Took %s of %r as missing, such as %r at %s, which is not a number.", count, header, cell, where)


def _whole_if_possible(numbers: pl.Series) -> pl.Series:
    """So that a class is 1 whether a program wrote 1 or 1.0."""
    whole = numbers.cast(pl.Int64, strict=False)
    return whole if whole.count() == numbers.count() > 0 and (whole == numbers).all() else numbers


def _tidy_text(cells: pl.Series) -> pl.Series:
    text = as_text(cells).str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
    return pl.select(pl.when(~text.str.to_lowercase().is_in(_NO_TEXT)).then(text)).to_series()


def require_columns(frame: pl.DataFrame, names: Sequence[str], advice: str) -> None:
    if absent := [name for name in names if name not in frame]:
        shown = ", ".join(frame.columns[:SHOWN_NAMES]) + (", ..." if frame.width > SHOWN_NAMES else "")
        raise EbbwatchError(f"The table has no column {', '.join(map(repr, absent))}. {advice}. It has: {shown}.")
