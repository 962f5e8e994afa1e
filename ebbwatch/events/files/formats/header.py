"""Finding the header among a file's first rows."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ebbwatch.events.files.names import name_and_unit
from ebbwatch.events.ids import plain

HEAD_ROWS = 50  # the header is among these

Cells = Sequence[str]
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\d[\d.,:/ T-]*\s*")


@dataclass(frozen=True)
class Expected:
    """The headers that a reader hopes for, in their `plain` form."""

    known: Collection[str] = ()
    named: Collection[str] = ()  # by the user
    is_number: Callable[[str], bool] = lambda _: False  # whether a header's column may be read straight into floats

    def matches(self, cells: Cells) -> int:
        """One known word alone is as likely to be a title or a value, so it counts for nothing."""
        words = {cell for cell in cells if len(cell) < 200}
        named = sum(plain(cell) in self.named for cell in words)
        known = sum(name_and_unit(cell)[0] in self.known for cell in words if plain(cell) not in self.named)
        return named + known if named or known > 1 else 0


def find_header(rows: Sequence[Cells], expected: Expected) -> tuple[int, int]:
    """The header's row, and how many expected names it has."""
    filled = [0 if row and row[0].startswith("# ") else sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = sorted(count for count in filled if count)
    width = usual[len(usual) * 3 // 4] if usual else 0
    candidates = [at for at in range(min(len(rows), HEAD_ROWS)) if filled[at] > min(1, width - 1)]
    matches = {at: expected.matches(rows[at]) for at in candidates}
    if any(matches.values()):
        best = max(matches, key=lambda at: (matches[at], filled[at]))
        return best, matches[best]
    at = next((at for at in candidates if filled[at] > width / 2), 0)
    # Names of groups of columns stand above a fuller row of words.
    while at + 1 < len(rows) and filled[at + 1] > filled[at] and not any(map(_NUMBER_OR_DATE.fullmatch, rows[at + 1])):
        at += 1
    return at, 0
