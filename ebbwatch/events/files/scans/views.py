"""How a kernel reaches a column's text with no copy: through Arrow's string views."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numba import types
from numba.extending import intrinsic

from ebbwatch.compiled import Ints, subkernel
from ebbwatch.events.files.chunks import in_threads

INLINE_BYTES = 12

Result = TypeVar("Result")


def scan(cells: pl.Series, work: Callable[[Ints, Ints, slice], Result]) -> list[Result]:
    """Give `work` each chunk of a column with no nulls: its Arrow string views, its buffers' addresses and its rows."""
    import nanoarrow

    def on_chunk(placed: tuple[Any, int]) -> Result:
        chunk, start = placed
        views = np.frombuffer(chunk.view().buffer(1), np.int32).reshape(-1, 4)[chunk.offset :][: len(chunk)]
        return work(views, np.array(chunk.buffers[2:], np.int64), slice(start, start + len(chunk)))

    stream = nanoarrow.c_array_stream(cells)
    if stream.get_schema().format != "vu":
        raise TypeError(f"Expected string views, and not {stream.get_schema()}.")
    chunks = [chunk for chunk in stream if len(chunk)]
    return in_threads(on_chunk, list(zip(chunks, accumulate(map(len, chunks), initial=0), strict=False)))


def _loader(kind: Any) -> Callable[[int], int]:
    """For kernels, a function that reads a number of this kind at an address."""

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.CPointer(kind)))
        return context.cast(builder, builder.load(pointer, align=1), kind, types.int64)

    return intrinsic(lambda _, address: (types.int64(types.int64), load))  # type: ignore[return-value]


byte_at, word_at = _loader(types.uint8), _loader(types.int64)


@subkernel
def cell_at(views: Ints, buffers: Ints, row: int) -> tuple[int, int]:
    """Its address and size. A view is a size and then the text, or a size, a prefix, a buffer and a place in that."""
    size = views[row, 0]
    if size <= INLINE_BYTES:
        return np.int64(views.ctypes.data) + 16 * row + 4, size  # type: ignore[return-value]
    return buffers[views[row, 2]] + views[row, 3], size
