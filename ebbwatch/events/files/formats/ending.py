"""Text that was cut short inside its last cell still has every cell, and only the lack of a line break shows it."""

import logging
import re

from ebbwatch.events.files.formats.sheet import Sheet
from ebbwatch.events.files.loaded import Reject

log = logging.getLogger(__name__)

CUT_SHORT = "The file looks cut short in this row. Export it again or, if the row is whole, end it with a line break."
TELLING_ROWS = 50  # so many cells of one shape were written by a program, which would have finished the last

_TAIL_BYTES = 2**17


def check_ending(sheet: Sheet, text: bytes, separator: str) -> None:
    """Many whole files lack the line break too, so the last row is set aside only if its cell is plainly unfinished."""
    if text.endswith((b"\n", b"\r", b'"')):
        return
    lines = text[-_TAIL_BYTES:].decode(errors="ignore").split("\n")[1:][-len(sheet.frame) :] or [""]
    *above, last = (line.rpartition(separator)[2].strip() for line in lines)
    origin = f"{sheet.place} {sheet.lines[-1]}"
    if last and len(above) >= TELLING_ROWS and _is_unfinished(last, above):
        sheet.broken.append(Reject(origin, CUT_SHORT, lines[-1]))
        sheet.frame, sheet.lines = sheet.frame[:-1], sheet.lines[:-1]
    elif last not in above and len(last) < max(map(len, above), default=0):
        log.warning("%s ends in %r with no line break, so check that the file was not cut short.", origin, last[:60])


def _is_unfinished(last: str, above: list[str]) -> bool:
    """As 12.3 is below prices that all have two decimals, or a date below times."""
    usual, *others = {_shape(cell) for cell in above}
    return (
        not others and re.match(r"#\W0", usual) is not None and usual.startswith(_shape(last)) and usual != _shape(last)
    )


def _shape(cell: str) -> str:
    return re.sub(r"\d", "0", re.sub(r"^-?\d+", "#", cell))
