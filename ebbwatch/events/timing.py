"""How a stream's event time behaves, and the rule that nothing happens later than it arrived."""

import re
from typing import NamedTuple

from ebbwatch.events.times import DAY, HOUR, MINUTE

TOLERANCE_MS = 10 * MINUTE  # by which an event may be ahead of its arrival in the log
_WIDEST_ZONE_MS = 15 * HOUR

SIMULATED = b'"simulated":true'
_SIMULATED = re.compile(rb'"simulated"\s*:\s*true')


class Timing(NamedTuple):
    """A jump is a step of over `step_ms`. It is believed once the stream has followed it for long enough."""

    step_ms: int
    delay_ms: int  # an event that is no older than this when it arrives is live
    gap_ms: int  # a longer time with no event ends a stretch of the timeline
    far_ms: int  # a few events that come this long after all the rest have a wrong date
    trial_ms: int  # the longest that a jump must be followed
    is_shared: bool  # all partitions keep one time, as their results are added up and compared


READING_TIMING = Timing(
    step_ms=5 * MINUTE,
    delay_ms=30 * MINUTE,
    gap_ms=10 * MINUTE,
    far_ms=10 * MINUTE,
    trial_ms=30 * MINUTE,
    is_shared=False,
)
ORDER_TIMING = Timing(
    step_ms=12 * HOUR, delay_ms=12 * HOUR, gap_ms=4 * DAY, far_ms=300 * DAY, trial_ms=30 * DAY, is_shared=True
)
ARRIVAL_TIMING = Timing(DAY, DAY, DAY, DAY, DAY, is_shared=False)  # of events that take their time from the log


def why_ahead(ahead_ms: int) -> str:
    """The reason for rejecting what is dated so long after its arrival."""
    fault = f"It is dated over {TOLERANCE_MS // MINUTE} minutes after it arrived"
    if ahead_ms <= _WIDEST_ZONE_MS:
        return (
            f"{fault}, by up to some hours. If it is a local time with no offset, set `timezone` and run "
            "`ebbwatch rejects replay`. Otherwise correct the sender's clock."
        )
    return f"{fault}, by more than a `timezone` can explain. Correct the sender's clock, or the date."


def is_simulated(message: bytes | None) -> bool:
    return bool(_SIMULATED.search(message or b""))
