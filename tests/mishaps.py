"""What real feeds do to a frame of events that is in order of time. Each gives the rows as they would arrive."""

import numpy as np
import polars as pl

_SECONDS = pl.col("timestamp").dt.epoch("s")


def delayed(events, most_s, seed=0):
    delays = pl.Series(np.random.default_rng(seed).uniform(0, most_s, len(events)))
    return events.sort(_SECONDS + delays, maintain_order=True)


def uploaded(readings, every_s):
    """Each sensor in turn uploads what it has gathered since its last turn."""
    turn = (pl.col("sensor_id").rank("dense").cast(int) - 1) * every_s // pl.col("sensor_id").n_unique()
    return readings.sort((_SECONDS - turn) // every_s * every_s + turn, maintain_order=True)


def with_wrong_times(events, bursts):
    """Add copies of some runs of events with wrong dates. A burst is its place from 0 to 1, its size and its shift."""
    parts, start = [], 0
    for place, size, shift_ms in sorted(bursts):
        stop = int(place * len(events))
        wrong = events[stop : stop + size].with_columns(pl.col("timestamp") + pl.duration(milliseconds=shift_ms))
        parts += [events[start:stop], wrong.cast(events.schema)]
        start = stop
    return pl.concat([*parts, events[start:]])
