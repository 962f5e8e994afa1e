"""`feed.silent` for a stream that has no fixed rhythm: it has been quiet for far longer than it usually is."""

import msgspec

from ebbwatch.consumers.health import Sample
from ebbwatch.consumers.monitor.episodes import FEED_SILENT, Episodes, Finding, Findings

DAY_SECONDS = 86_400
LEAST_SECONDS = 15 * 60
FIRST_DAY_SECONDS = 12 * 3600  # until a night has been seen, a shop that is shut looks like a feed that has stopped
TIMES_THE_USUAL_GAP = 2
KEPT_DAYS = 15  # two weekends


class Quiet(msgspec.Struct):
    events: int = 0
    first_heard_s: float = 0
    heard_s: float = 0
    gaps: dict[int, tuple[int, bool]] = {}  # by day: the longest in seconds, and whether it raised an alert

    def look(self, stream: str, sample: Sample, now_s: float, limit_s: float | None, episodes: Episodes) -> Findings:
        key = FEED_SILENT, stream
        self._listen(sample, now_s, alerted=key in episodes)
        quiet_s, limit_s = now_s - self.heard_s, limit_s or self._learned_limit_s()
        # Lag is not silence: what waits unread may be the very events that seem to be missing.
        if not self.heard_s or quiet_s <= limit_s or (any(sample.lags) and key not in episodes):
            return {}
        span = f"{quiet_s / 60:.0f} minutes" if quiet_s >= 120 else f"{quiet_s:.0f} seconds"
        summary = f"No usable event has come on the {stream} stream for {span}."
        return {key: Finding("critical", quiet_s / limit_s, summary, {"quiet_s": round(quiet_s), "limit_s": limit_s})}

    def _listen(self, sample: Sample, now_s: float, alerted: bool) -> None:
        events = sum(metadata.accepted for metadata in sample.all_metadata)
        if events != self.events:
            if self.heard_s:
                today, gap = int(now_s // DAY_SECONDS), (round(now_s - self.heard_s), alerted)
                self.gaps = {day: kept for day, kept in self.gaps.items() if day > today - KEPT_DAYS}
                self.gaps[today] = max(gap, self.gaps.get(today, gap))
            self.events, self.heard_s, self.first_heard_s = events, now_s, self.first_heard_s or now_s

    def _learned_limit_s(self) -> float:
        """A gap that raised an alert counts as usual only once there has been another as long."""
        but_the_longest = sorted(length for length, _ in self.gaps.values())[:-1]
        usual_s = max([0, *but_the_longest, *(length for length, alerted in self.gaps.values() if not alerted)])
        least_s = FIRST_DAY_SECONDS if self.heard_s - self.first_heard_s < DAY_SECONDS else LEAST_SECONDS
        return max(least_s, TIMES_THE_USUAL_GAP * usual_s)
