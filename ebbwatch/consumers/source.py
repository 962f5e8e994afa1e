"""Where a worker's messages come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ebbwatch.log.port import Messages


@dataclass(frozen=True)
class EndOffsets:
    """What the log holds, by partition."""

    topic_id: str  # changes when the topic is recreated
    ends: dict[int, int]


class LogReader(ABC):
    partitions: int

    def __init__(self) -> None:
        self.joined = False  # whether the partitions have been shared out since the start, even if none came here
        self.assigned: set[int] = set()
        self.revoked: set[int] = set()  # to be dropped, and claimed afresh if assigned; the worker clears this
        self.caught_up: set[int] = set()

    @abstractmethod
    def poll(self, timeout_s: float) -> list[Messages]:
        """What has come. Messages of a partition mean nothing until the worker has called `seek` on it."""

    @abstractmethod
    def seek(self, partition: int, offset: int) -> None:
        """Read from `offset`, which retention has not passed; -1 is 0."""

    @abstractmethod
    def end_offsets(self) -> EndOffsets:
        """Asks the log itself. Any thread may call it."""

    def starts(self) -> dict[int, int]:
        """The first offset that retention has left in each partition."""
        return {}

    @abstractmethod
    def commit_offsets(self, offsets: dict[int, int]) -> None:
        """Note offsets that the store has committed."""

    @abstractmethod
    def close(self) -> None: ...
