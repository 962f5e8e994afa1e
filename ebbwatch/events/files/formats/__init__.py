"""Each form that a table comes in, opened as a sheet. The content says which form it is, not the extension."""

import os
import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.columns import Expected
from ebbwatch.events.files.formats.delimited import read_delimited
from ebbwatch.events.files.formats.objects import is_json, read_objects
from ebbwatch.events.files.formats.sheet import FRAME, Sheet
from ebbwatch.events.files.formats.workbook import read_workbook
from ebbwatch.events.files.options import ReadOptions
from ebbwatch.events.files.sources import ZIP, Source, damaged, read_files

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")


def open_sheets(source: Source, options: ReadOptions, expected: Expected) -> Iterator[Sheet]:
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources:
        raise EbbwatchError("Name a file to read, or - for standard input.")
    for one in sources:
        if isinstance(one, str | os.PathLike):
            for name, data in read_files(one):
                yield _open(name, data, options, expected)
        else:
            yield Sheet.of_frame(FRAME, _as_polars(one))


def _as_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    if not hasattr(frame, "reset_index"):
        raise EbbwatchError(f"Give a path, or a Polars or pandas frame, and not a {type(frame).__name__}.")
    if frame.index.dtype.kind == "M":
        frame = frame.reset_index(names=frame.index.name or "timestamp", allow_duplicates=True)
    elif all(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return Sheet.named([_from_pandas(column) for _, column in frame.items()], [str(name) for name in frame.columns])


def _from_pandas(column: Any) -> pl.Series:
    """Polars' own conversion needs pyarrow, and refuses a column of mixed types."""
    if column.dtype.kind == "M":
        times = pl.Series(column.to_numpy("datetime64[us]"))
        return times.dt.replace_time_zone("UTC") if column.dt.tz else times
    if column.dtype.kind in "biuf" and (values := column.to_numpy()).dtype.kind != "O":
        return pl.Series(values, nan_to_null=True)
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return pl.Series([None if missing else str(cell) for cell, missing in cells], dtype=pl.String)


def _open(name: str, data: bytes, options: ReadOptions, expected: Expected) -> Sheet:
    if data.startswith((ZIP, _OLD_EXCEL)):
        return read_workbook(name, data, options.sheet, expected)
    if data.startswith(b"PAR1"):
        try:
            return Sheet.of_frame(name, pl.read_parquet(data))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            raise damaged(name) from None
    text = _as_utf8(name, data, options.encoding or "UTF-8")
    if not text or text.isspace():
        raise EbbwatchError(f"{name} is empty, so check the export that made it.")
    if len(_CONTROL_CHARACTER.findall(text, 0, 1024)) > 2:
        raise EbbwatchError(f"{name} is not text, Excel or Parquet, so export it as CSV or give its --encoding.")
    return read_objects(name, text) if is_json(text) else read_delimited(name, text, options.decimal, expected)


def _as_utf8(name: str, data: bytes, encoding: str) -> bytes:
    """The encoding is never guessed: a wrong guess would change ids, and split one customer in two."""
    try:
        return data.decode(encoding).removeprefix("\ufeff").encode()
    except LookupError:
        raise EbbwatchError(f"--encoding {encoding} names no encoding. Give one such as cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EbbwatchError(
            f"{name}, line {line}: the byte 0x{error.object[error.start]:02X} is not {encoding}, so save the file as "
            "UTF-8 or, if the command has --encoding, give cp1252 for Excel's CSV or utf-16 for its Unicode text."
        ) from None
