"""Polars holds a long column in chunks. Working with them, and not across them, saves copies and uses every core."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

import polars as pl

MANY_ROWS = 300_000  # with fewer, starting threads and loading kernels costs more than it saves
MANY_BYTES = 2**24

Part = TypeVar("Part")
Result = TypeVar("Result")


def in_threads(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """For work that releases the GIL. Each thread takes an unbroken share of the parts."""
    if len(parts) < 2:
        return [work(part) for part in parts]

    def on_share(share: slice) -> list[Result]:
        return [work(part) for part in parts[share]]

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        done = pool.map(on_share, shares(len(parts)))
        return [result for results in done for result in results]


def shares(count: int, least: int = 1) -> list[slice]:
    """A share of so many things for each core."""
    step = max(least, -(-count // pl.thread_pool_size()))
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def each_share(column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert cells one by one on every core. A method of a Series uses only one."""
    return pl.concat(in_threads(convert, [column[share] for share in shares(len(column), MANY_ROWS)]))


def side_by_side(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """A frame whose columns are cut at the same rows. Polars would copy each of any other frame into one chunk."""
    columns = list(columns)
    sizes = max((column.chunk_lengths() for column in columns), key=len, default=[])
    cuts = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return pl.DataFrame(
        [
            column if column.chunk_lengths() == sizes else pl.concat([column.slice(*cut) for cut in cuts])
            for column in columns
        ]
    )


def streamed(frame: pl.DataFrame, *columns: pl.Expr) -> pl.DataFrame:
    """`select`, a few thousand rows at a time on every core, so that no step's result is ever held whole."""
    return frame.lazy().select(columns).collect(engine="streaming" if len(frame) >= MANY_ROWS else "in-memory")
