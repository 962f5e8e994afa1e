"""What a read gives: the rows that could be used, and those that were set aside."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import polars as pl

log = logging.getLogger(__name__)

FILE, LINE = "ebbwatch:file", "ebbwatch:line"  # columns that carry each row's origin while it is being read
SHOWN_REJECTS = 3


@dataclass(frozen=True)
class Reject:
    origin: str  # the file and line
    reason: str
    row: str

    @property
    def line(self) -> int:
        return int(self.origin.rpartition(" ")[2])


@dataclass(frozen=True)
class Loaded:
    frame: pl.DataFrame
    rejects: list[Reject] = field(default_factory=list)
    duplicates: int = 0  # rows left out because they repeat another
    _places: Sequence[str] = ()
    _origins: pl.DataFrame | None = None

    def origin(self, row: int) -> str:
        """The file and line of a row of `frame`; for an order, of its first line."""
        if self._origins is None:
            return f"row {row + 1}"
        file, line = self._origins.row(row)
        return f"{self._places[file]} {line}"

    def with_gaps(self, results: pl.DataFrame) -> pl.DataFrame:
        """A result for each row of a table, with an empty row wherever the file had one that was set aside."""
        if not self.rejects or self._origins is None:
            return results
        gaps = [(self._places.index(reject.origin.rpartition(" ")[0]), reject.line) for reject in self.rejects]
        rows = [results.hstack(self._origins), pl.DataFrame(gaps, self._origins.schema, orient="row")]
        return pl.concat(rows, how="diagonal").sort(FILE, LINE).drop(FILE, LINE)


def report(rejects: Sequence[Reject], path: Path | None) -> None:
    """Say how many rows were set aside and show the first few. Keep them all if there is a path."""
    if path:
        Path(path).write_bytes(msgspec.json.Encoder().encode_lines(rejects))
    if rejects:
        kept = f"They are in {path}." if path else "--rejects F.jsonl keeps them all."
        shown = "".join(f"\n  {reject.origin}: {reject.reason}" for reject in rejects[:SHOWN_REJECTS])
        log.warning("Set aside %s. %s%s", counted(len(rejects), "row"), kept, shown)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
