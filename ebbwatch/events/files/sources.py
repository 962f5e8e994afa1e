"""Paths, standard input and archives, as named bytes."""

import bz2
import gzip
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

import polars as pl

from ebbwatch.errors import EbbwatchError

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | Sequence[str | Path] | pl.DataFrame | pl.LazyFrame | pd.DataFrame"

MAX_BYTES = 4 * 2**30  # of one file, unpacked
MAX_EXPANSION = 250  # real data packs to a tenth or so, and a bomb to a thousandth
ANY_EXPANSION_BYTES = 64 * 2**20
STANDARD_INPUT = "stdin"
ZIP = b"PK\x03\x04"

_CHUNK_BYTES = 16 * 2**20
_DATA_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls")
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_UNPACKERS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}


def read_files(path: str | os.PathLike[str]) -> Iterator[tuple[str, bytes]]:
    """The name and unpacked content of a file, or of each data file in a zip archive."""
    name = STANDARD_INPUT if os.fspath(path) == "-" else os.fspath(path)
    try:
        data = _read_all(sys.stdin.buffer, name, MAX_BYTES) if os.fspath(path) == "-" else _read_path(Path(path))
    except OSError as error:
        raise EbbwatchError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    limit = min(MAX_BYTES, max(ANY_EXPANSION_BYTES, MAX_EXPANSION * len(data)))
    try:
        if data.startswith(ZIP):
            yield from _unzip(name, data, limit)
        elif unpack := next((unpack for magic, unpack in _UNPACKERS.items() if data.startswith(magic)), None):
            yield name, _read_all(unpack(io.BytesIO(data)), name, limit)
        else:
            yield name, data
    except (EOFError, OSError, ValueError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise damaged(name) from None


def damaged(name: str) -> EbbwatchError:
    return EbbwatchError(f"{name} is cut short or damaged, so download or export it again.")


def stem(name: str) -> str:
    """A file's name without its folder and extensions: loop.7 for data/loop.7.csv.gz."""
    path = Path(name)
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz") else path).stem


def _read_path(path: Path) -> bytes:
    with path.open("rb") as file:
        if not path.is_file():  # a pipe, whose size is unknown
            return _read_all(file, str(path), MAX_BYTES)
        _check_size(str(path), path.stat().st_size, MAX_BYTES)
        return file.read()


def _read_all(file: Any, name: str, limit: int) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(_CHUNK_BYTES):
        content.write(chunk)
        _check_size(name, content.tell(), limit)
    return content.getvalue()


def _check_size(name: str, size: int, limit: int) -> None:
    if size > MAX_BYTES:
        raise EbbwatchError(f"{name} holds over {MAX_BYTES // 2**30} GiB, so split it into several files.")
    if size > limit:
        raise EbbwatchError(f"{name} unpacks to over {MAX_EXPANSION} times its size; if you trust it, unpack it first.")


def _unzip(name: str, data: bytes, limit: int) -> Iterator[tuple[str, bytes]]:
    archive = _open_zip(name, data, limit)
    if _WORKBOOK_PARTS.intersection(archive.namelist()):
        yield name, data
        return
    members = [member for member in archive.infolist() if _holds_data(PurePosixPath(member.filename.lower()))]
    if not members:
        raise EbbwatchError(f"{name} holds no CSV, Excel, Parquet or JSON Lines file, so unpack it and name the file.")
    for member in members:
        try:
            with archive.open(member) as file:
                content = _read_all(file, name, limit)
        except RuntimeError:  # a password, or a method that Python lacks
            raise EbbwatchError(f"{name} is encrypted or packed in an unusual way, so unpack it first.") from None
        if content.startswith(ZIP):  # a workbook
            _open_zip(name, content, limit)
        yield f"{name}/{member.filename}", content


def _open_zip(name: str, data: bytes, limit: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    _check_size(name, sum(member.file_size for member in archive.infolist()), limit)
    return archive


def _holds_data(member: PurePosixPath) -> bool:
    return member.suffix in _DATA_SUFFIXES and not member.name.startswith((".", "readme", "license", "licence"))
