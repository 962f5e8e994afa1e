"""Proofs that a column of ids needs no cleaning, and that none of them repeats."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from ebbwatch.compiled import Bools, Ints, kernel, subkernel
from ebbwatch.events.files.scans.views import INLINE_BYTES, byte_at, cell_at, scan, word_at
from ebbwatch.events.ids import MAX_ID_BYTES

_ANYWHERE, _FIRST, _LAST, _SIZE = range(4)  # what `_mark` notes; of bytes anywhere, only points and apostrophes
_SPACE, _POINT, _APOSTROPHE, _EQUALS = b" .'="
_EACH_BYTE = 0x0101010101010101


def are_plain(cells: pl.Series, no_ids: Iterable[str]) -> bool:
    """Most columns lack the very bytes that an odd id needs, which is far quicker to see than that none is odd."""
    unmarked = np.zeros((4, MAX_ID_BYTES + 2), np.bool_)
    seen = scan(cells.drop_nulls(), lambda views, buffers, _: _mark(views, buffers, unmarked.copy()))
    anywhere, first, last, sizes = (set(np.flatnonzero(marks)) for marks in np.any([unmarked, *seen], axis=0))
    spaced = not all(_SPACE < byte < 128 for byte in first | last)  # in any script
    guarded = _EQUALS in first or _APOSTROPHE in anywhere
    decimal = _POINT in anywhere and not last.isdisjoint(b"0123456789")
    if spaced or guarded or decimal or MAX_ID_BYTES + 1 in sizes:
        return False
    possible = [word for word in no_ids if len(word) in sizes and (not word or ord(word[0]) in first)]
    return not (possible and cells.is_in(possible).any())


def are_serial(cells: pl.Series) -> bool:
    """Whether each cell counts on from the one before, or each counts back, which proves that no two are equal."""
    if cells.has_nulls():
        return False
    chunks = scan(cells, lambda views, buffers, _: _serial_ends(views, buffers))
    steps = np.diff(np.ravel(chunks))
    return bool((steps > 0).all() or (steps < 0).all())


@kernel
def _mark(views: Ints, buffers: Ints, seen: Bools) -> Bools:
    points = apostrophes = 0
    for row in range(len(views)):
        start, size = cell_at(views, buffers, row)
        seen[_SIZE, min(size, MAX_ID_BYTES + 1)] = True
        if size:
            seen[_FIRST, byte_at(start)] = seen[_LAST, byte_at(start + size - 1)] = True
        at, last = start, start + max(size, INLINE_BYTES) - 8  # a short text is padded with zeros
        while at < last + 8:
            word = word_at(min(at, last))
            points |= _matches(word, _POINT)
            apostrophes |= _matches(word, _APOSTROPHE)
            at += 8
    seen[_ANYWHERE, _POINT], seen[_ANYWHERE, _APOSTROPHE] = points, apostrophes
    return seen


@subkernel
def _matches(word: int, byte: int) -> int:
    """Not zero if any of a word's eight bytes is this one."""
    differences = word ^ byte * _EACH_BYTE
    return (differences - _EACH_BYTE) & ~differences & _EACH_BYTE << 7


@kernel
def _serial_ends(views: Ints, buffers: Ints) -> tuple[int, int]:
    """The first and last cells' ranks, by size and last seven bytes. They are equal unless ranks only rise or fall."""
    first = rank = rises = falls = 0
    for row in range(len(views)):
        start, size = cell_at(views, buffers, row)
        before, rank = rank, min(size, 127)
        for back in range(7, 0, -1):
            rank = rank << 8 | (byte_at(start + size - back) if back <= size else 0)
        if row == 0:
            first = before = rank
        rises += rank > before
        falls += rank < before
        if max(rises, falls) < row:
            return 0, 0
    return first, rank
