"""Putting rows in the order of their times."""

import numpy as np
import polars as pl

from ebbwatch.events.files.chunks import MANY_ROWS


def by_time(frame: pl.DataFrame, column: str = "timestamp") -> pl.DataFrame:
    """Rows of one time keep their order."""
    if frame[column].is_sorted():
        return frame
    times, row_bits = frame[column].to_physical().to_numpy(), len(frame).bit_length()
    if len(frame) < MANY_ROWS or int(np.ptp(times)).bit_length() + row_bits > 63:
        return frame.sort(column, maintain_order=True)
    # NumPy sorts bare numbers several times faster than anything sorts rows, so each time carries its row.
    keys = times - times.min()
    keys <<= row_bits
    keys |= np.arange(len(frame), dtype=np.uint32)
    keys.sort()
    rows = pl.Series(keys.astype(np.uint32) & np.uint32(2**row_bits - 1))
    return frame.rechunk()[rows]
