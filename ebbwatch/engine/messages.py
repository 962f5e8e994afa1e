"""A partition's messages as they come from its log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Messages:
    """Consecutive messages of one partition. The functions take a position in `values`."""

    partition: int
    values: Sequence[bytes | None]
    next_offset: int
    origin: Callable[[int], str]
    arrival_ms: Callable[[int], int]  # exact for the first, and for all in a stream that is timed by the log

    def part(self, start: int, stop: int) -> Self:
        return replace(
            self,
            values=self.values[start:stop],
            origin=lambda position: self.origin(start + position),
            arrival_ms=lambda position: self.arrival_ms(start + position),
        )
