"""When a stream's events happened, as a few stretches of time, and which of those stretches have a wrong date.

The verdict depends on the times and hardly on their order, so a file and a stream of the same events end alike.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ebbwatch.compiled import Ints, Rows, kernel, subkernel
from ebbwatch.events.times import DAY, NEVER, NO_TIME, now_ms
from ebbwatch.events.timing import TOLERANCE_MS, Timing
from ebbwatch.state.metadata import Metadata

MOST_STRETCHES = 16  # in a partition. To make room, the two that are closest become one.
LEAST_EVENTS = 20  # before a timeline has a rhythm by which to judge a gap
UNUSUAL_SPACINGS = 10
ROUTINE_GAPS = 3  # a feed that has had so many gaps of about some length may have another
ENOUGH_RETURNS = 100  # to outweigh a tail of any size; a smaller tail needs only as many as it has events
LARGEST_STRAY_SHARE = 0.25  # of the time that came before, gaps aside. A longer tail is real, like a next season.
LONGEST_OUTAGE_MS = 30 * DAY

STRETCH = np.dtype(
    [
        ("first", "<i8"),
        ("last", "<i8"),
        ("events", "<i8"),  # readings of one instant count as one
        ("live", "?"),  # an event of it arrived at about its own time
        ("returns", "<i8"),  # events that have gone on from an earlier time, since it last grew
    ]
)


class StreamTime(NamedTuple):
    now: int  # the time that the stream has reached
    newest_event: int  # leaving out those with a wrong date
    wrong_from: int  # a partition whose watermark has come this far has followed a wrong date
    strays: int = 0  # events with a wrong date


@kernel
def trial_ms(gap_ms: int, timing: Timing) -> int:
    """How long the stream must go on after a gap, for the gap to be real. The longer the gap, the more it takes."""
    return 0 if gap_ms <= timing.gap_ms else min(max(gap_ms // 16, timing.delay_ms), gap_ms, timing.trial_ms)


@subkernel
def note(stretches: Rows, size: int, time: int, timing: Timing) -> tuple[int, int, bool]:
    """Add an event to the first `size` stretches, which are in order and have room for one more.

    Returns the event's stretch, the new size, and whether the event is the latest of its stretch.
    """
    at = size
    while at > 0 and time < stretches[at - 1]["first"] - timing.gap_ms:
        at -= 1
    if at > 0 and time <= stretches[at - 1]["last"] + timing.gap_ms:
        stretch = stretches[at - 1]
        is_latest = time > stretch["last"]
        stretch["first"], stretch["last"] = min(stretch["first"], time), max(stretch["last"], time)
        stretch["events"] += is_latest or timing.is_shared
        stretch["returns"] *= not is_latest
        return at - 1, size, is_latest
    for later in range(size, at, -1):
        stretches[later] = stretches[later - 1]
    stretch = stretches[at]
    stretch["first"], stretch["last"], stretch["events"], stretch["live"], stretch["returns"] = time, time, 1, False, 0
    return at, size + 1, True


@subkernel
def tidy(stretches: Rows, size: int, timing: Timing) -> int:
    """Join the two closest stretches if they have met or there are too many. Returns the new size."""
    closest, least = 0, NEVER
    for at in range(size - 1):
        if stretches[at + 1]["first"] - stretches[at]["last"] < least:
            closest, least = at, stretches[at + 1]["first"] - stretches[at]["last"]
    if size <= MOST_STRETCHES and least > timing.gap_ms:
        return size
    kept, joined = stretches[closest], stretches[closest + 1]
    kept["last"], kept["events"] = max(kept["last"], joined["last"]), kept["events"] + joined["events"]
    kept["live"] |= joined["live"]
    kept["returns"] = min(kept["returns"], joined["returns"])
    for at in range(closest + 1, size):  # the row after the last is blank
        stretches[at] = stretches[at + 1]
    return size - 1


def stretches_of(times: Ints, timing: Timing) -> Rows:
    """The timeline of some sorted times."""
    if not len(times):
        return np.zeros(0, STRETCH)
    steps = np.diff(times)
    ends = np.append(np.flatnonzero(steps > timing.gap_ms), len(times) - 1)
    stretches = np.zeros(len(ends), STRETCH)
    stretches["first"], stretches["last"] = times[np.append(0, ends[:-1] + 1)], times[ends]
    so_far = ends + 1 if timing.is_shared else np.searchsorted(np.flatnonzero(steps), ends) + 1
    stretches["events"] = np.diff(so_far, prepend=0)
    return stretches


def union(parts: Iterable[Sequence[int]], timing: Timing) -> Rows:
    """One timeline from stretches that may overlap."""
    stretches: Rows = np.sort(np.array(list(map(tuple, parts)), STRETCH), order="first")
    if not len(stretches):
        return stretches
    reached = np.maximum.accumulate(stretches["last"])
    starts = np.append(0, np.flatnonzero(stretches["first"][1:] - reached[:-1] > timing.gap_ms) + 1)
    joined: Rows = stretches[starts]
    for name, combine in ("last", np.maximum), ("events", np.add), ("live", np.maximum), ("returns", np.add):
        joined[name] = combine.reduceat(stretches[name], starts)
    return joined


def believed(stretches: Rows, timing: Timing, horizon: int) -> Rows:
    """The stretches without those at the end that have a wrong date. Any that starts after `horizon` has one."""
    stretches = stretches[stretches["first"] <= horizon]
    while len(stretches) > 1 and (cut := _first_stray(stretches, timing)):
        stretches = stretches[:cut]
    return stretches


def _first_stray(stretches: Rows, timing: Timing) -> int:
    """Where a tail begins that is short, and far from all that came before it. 0 if there is none."""
    first, last = stretches["first"], stretches["last"]
    gaps, earlier = first[1:] - last[:-1], stretches["events"].cumsum()[:-1]
    longest_before = np.append(0, np.maximum.accumulate(gaps)[:-1])
    spacing = (last[:-1] - first[0] - longest_before) / earlier
    for at in np.flatnonzero((earlier >= LEAST_EVENTS) & (gaps > UNUSUAL_SPACINGS * spacing)).tolist():
        tail, gap, age = stretches[at + 1 :], gaps[at], abs(now_ms() - last[-1])
        if tail["live"].any() or (gaps[:at] > gap / 2).sum() >= ROUTINE_GAPS:
            continue
        # Scattered wrong dates span a long time with few events, and a burst has many events in a short time.
        events = tail["events"].sum()
        followed = min(last[-1] - first[at + 1], (events - 1) * spacing[at])
        # A tail that ends about now is seldom there by chance.
        was_left = tail["returns"][0] >= min(events, ENOUGH_RETURNS) and followed < gap / 4 and age > timing.gap_ms
        is_small = followed <= LARGEST_STRAY_SHARE * (last - first)[: at + 1].sum()
        if was_left or (is_small and gap > timing.far_ms and followed < trial_ms(gap, timing) <= age):
            return int(at + 1)
    return 0


def closing_time(times: Ints, timing: Timing) -> int:
    """Just after the last of a file's sorted times that is believed. A file may lie wholly in the future."""
    horizon = now_ms() + TOLERANCE_MS
    horizon, stretches = horizon if times[0] <= horizon else NEVER, stretches_of(times, timing)
    real = believed(stretches, timing, horizon)
    end = int(real["last"][-1])
    # No more is to come that could prove a short tail. It is the end of an outage if the feed runs as it did before.
    for first, last, events, *_ in stretches[len(real) :].tolist():
        before, until, since, after = times.searchsorted([end - (last - first), end + 1, first, last + 1])
        if events < 3 or first - end > LONGEST_OUTAGE_MS or last > horizon or 2 * (after - since) < until - before:
            break
        end = last
    return end + 1


def stream_time(all_metadata: Sequence[Metadata], timing: Timing) -> StreamTime:
    """What the partitions' metadata say together. A sparse partition cannot tell a wrong date from a quiet spell."""
    used = [metadata for metadata in all_metadata if metadata.has_events]
    horizon = NEVER if used and all(metadata.simulated for metadata in used) else now_ms() + TOLERANCE_MS
    parts = [metadata.timeline or [(metadata.last_event, metadata.last_event, 1, False, 0)] for metadata in used]
    stretches = union((stretch for part in parts for stretch in part if stretch[0] > NO_TIME), timing)
    real = believed(stretches, timing, horizon)
    newest = NO_TIME if not len(real) else int(real["last"][-1] if real["last"][-1] <= horizon else now_ms())
    wrong_from = min([horizon + 1, *stretches["first"][len(real) :].tolist()])
    reached = [
        metadata.clock for metadata in (all_metadata if timing.is_shared else used) if metadata.clock < wrong_from
    ]
    strays = int(stretches["events"][len(real) :].sum())
    return StreamTime(max([newest + (newest > NO_TIME), *reached]), newest, wrong_from, strays)
