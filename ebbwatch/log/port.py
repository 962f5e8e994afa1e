"""A partition's messages as they come from its log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ebbwatch.compiled import Ints


@dataclass(frozen=True)
class Messages:
    """Messages of one partition, in order."""

    topic: str
    partition: int
    values: Sequence[bytes | None]
    offsets: Sequence[int]
    arrivals_ms: Ints  # when the log took each one, by the log's own clock
    next_offset: int

    def origin(self, position: int) -> str:
        return f"{self.topic}[{self.partition}]@{self.offsets[position]}"

    def pick(self, positions: Sequence[int]) -> Self:
        return replace(
            self,
            values=[self.values[at] for at in positions],
            offsets=[self.offsets[at] for at in positions],
            arrivals_ms=self.arrivals_ms[list(positions)],
        )
