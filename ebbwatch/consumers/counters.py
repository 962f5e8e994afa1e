"""What one worker has committed since it started."""

import time
from bisect import bisect_left
from collections import Counter
from typing import Any

from ebbwatch.engine.engine import Committed
from ebbwatch.engine.partition import OUTCOMES
from ebbwatch.engine.task import Task

LATENCY_BOUNDS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0)


class Counters:
    def __init__(self) -> None:
        self.events = Counter(dict.fromkeys(OUTCOMES, 0))
        self.alerts: Counter[tuple[str, str]] = Counter()  # by kind and status
        self.latency_buckets = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1)
        self.latency_sum_s = 0.0
        self.commits_refused = 0
        self._counted: dict[int, dict[str, int]] = {}
        self._in_doubt: dict[int, dict[str, int]] = {}

    def claimed(self, number: int, counts: dict[str, int]) -> None:
        if self._in_doubt.pop(number, None) == counts:  # the commit went through, and its answer was lost
            self._count(number, counts)
        self._counted[number] = counts

    def interrupted(self, owned: dict[int, Task[Any]]) -> None:
        self._in_doubt |= {number: each.metadata.counts for number, each in owned.items() if number in self._counted}

    def committed(self, committed: Committed, owned: dict[int, Task[Any]]) -> None:
        self.commits_refused += len(committed.fenced)
        for commit in committed.commits:
            self._count(commit.partition_id.partition, owned[commit.partition_id.partition].metadata.counts)
        self.alerts.update((alert.kind, alert.status) for alert in committed.alerts)
        for arrived_ms in committed.arrivals_ms:
            latency_s = max(0.0, time.time() - arrived_ms / 1000)
            self.latency_buckets[bisect_left(LATENCY_BOUNDS_SECONDS, latency_s)] += 1
            self.latency_sum_s += latency_s

    def _count(self, number: int, counts: dict[str, int]) -> None:
        before, self._counted[number] = self._counted[number], counts
        for outcome, count in counts.items():
            self.events[outcome] += count - before.get(outcome, 0)
