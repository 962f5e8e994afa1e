"""The partitions that one worker owns, and the one atomic commit of their state, offsets and outboxes."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic

from ebbwatch.engine.pipeline import CommitPipeline, Committed
from ebbwatch.engine.processor import Processor, Setup
from ebbwatch.engine.stored import Setups, trying_model
from ebbwatch.engine.task import Observer, Task
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Alert
from ebbwatch.events.decoding import Decoded, E
from ebbwatch.log.port import Messages
from ebbwatch.state.metadata import Metadata
from ebbwatch.state.store import Commit, PartitionId, Store

REFRESH_SECONDS = 0.8
BUSY_REFRESH_SECONDS = 0.9  # in a step with events, so that views are mostly refreshed between bursts
REFRESH_BUDGET_SECONDS = 0.01  # in one step, so that views never hold up an alert
FLUSH_BUDGET_SECONDS = 0.8
SMALL_BATCH = 500


class Engine(Generic[E]):
    """After any exception from `step`, memory is ahead of the store: release all, and claim again."""

    def __init__(self, kind: type[Processor[E]], store: Store, setup: Setup, partitions: int) -> None:
        self.kind, self.store, self.partitions = kind, store, partitions
        self.owned: dict[int, Task[E]] = {}
        self.observer: Observer | None = None
        self.address: Callable[[Commit, list[Alert]], None] | None = None  # may add letters to a commit's outbox
        self.lingers = False  # whether a few plain events wait for the commit of their views, within a second
        self._thread = ThreadPoolExecutor(1, "ebbwatch-saving")
        self._launch, self._setups = setup, Setups(store)
        self._refreshed_at: dict[int, float] = {}
        self._register()

    def claim(self, number: int) -> int:
        """Take a partition over and load it. Returns the offset to read from, or -1 for the start."""
        if not self.owned or not self._registered:  # the store may have been lost since the last claim
            self._register()
        partition_id = PartitionId(self.kind.stream.name, number)
        claim = self.store.claim(partition_id)
        metadata = Metadata.decode(claim.metadata)
        # A restart with the same --model must not undo a change of model that was made while running.
        if self._model_id and self._model_id != metadata.launch_model:
            metadata.launch_model = self._model_id
            metadata.use_model(self._model_id)
        metadata.sensors = self._sensors_id or metadata.sensors
        metadata.site_choices = metadata.site_choices | self._launch.site_choices
        with trying_model(self._launch):
            owned = Task(self.kind, self.store, self._setups, self.partitions, partition_id, claim, metadata)
        self.owned[number] = owned
        self._refreshed_at[number] = time.monotonic()
        return claim.offset

    def release(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            self.owned.pop(number, None)

    def step(self, batches: Iterable[Messages] = (), flushing: bool = False) -> Committed:
        """Process a batch for some partitions, refresh the views that are due, and commit.

        When `settling` no events are to come, so every stale view is due and they may take longer.
        """
        messages = {batch.partition: batch for batch in batches}
        due = self.due_for_refresh(0 if flushing else BUSY_REFRESH_SECONDS if messages else REFRESH_SECONDS)
        budget_s = FLUSH_BUDGET_SECONDS if flushing else REFRESH_BUDGET_SECONDS
        decoded, pipeline = self._decode_small(messages), CommitPipeline(self.store, self._thread)
        for place, number in enumerate(dict.fromkeys([*due, *self.owned])):
            owned = self.owned[number]
            if number in messages:
                owned.process(messages[number], self.observer, decoded.get(number))
            if place < len(due) and budget_s > 0:
                started = time.monotonic()
                owned.refresh()
                self._refreshed_at[number] = time.monotonic()
                budget_s -= self._refreshed_at[number] - started
            if owned.unsaved and not (self.lingers and owned.may_wait and place >= len(due)):
                alerts, arrivals_ms, commit = owned.alerts, owned.arrivals_ms, owned.take_commit()
                if self.address:
                    self.address(commit, alerts)
                pipeline.add(commit, alerts, arrivals_ms)
        committed = pipeline.finish()
        if committed.fenced:
            self._registered = False
            self.release(committed.fenced)
        return committed

    def due_for_refresh(self, refresh_seconds: float = REFRESH_SECONDS) -> list[int]:
        """Partitions whose views are out of date, the longest waiting first."""
        long_ago = time.monotonic() - refresh_seconds
        due = (
            number
            for number, owned in self.owned.items()
            if owned.stale and (self._refreshed_at[number] <= long_ago or owned.partition.processor.has_backlog)
        )
        return sorted(due, key=self._refreshed_at.__getitem__)

    @property
    def stale(self) -> bool:
        return any(owned.stale for owned in self.owned.values())

    def reconcile_models(self) -> None:
        """Let go of pruned models, and put back any that was pruned just as a partition here took it up."""
        self._setups.reconcile_models({model_id for owned in self.owned.values() for model_id in owned.metadata.models})

    def _decode_small(self, messages: dict[int, Messages]) -> dict[int, Decoded[E]]:
        """A call costs as much as a few hundred messages, so small batches share one."""
        small: dict[str, list[Messages]] = {}
        for number, batch in messages.items():
            if number in self.owned and len(batch.values) < SMALL_BATCH:
                small.setdefault(self.owned[number].timezone, []).append(batch)
        decoded: dict[int, Decoded[E]] = {}
        for timezone, batches in small.items():
            together = self.kind.stream.decode([value for batch in batches for value in batch.values], timezone)
            parts = together.split([len(batch.values) for batch in batches])
            decoded |= zip([batch.partition for batch in batches], parts, strict=True)
        return decoded

    def _register(self) -> None:
        registry, launch, stream = self._setups.registry, self._launch, self.kind.stream.name
        check_partition_count(stream, self.partitions, registry.fix_partitions(stream, self.partitions))
        registry.restore()
        self._registered = True
        self._model_id = registry.add_model(launch.model) if launch.model else None
        self._sensors_id = registry.add_sensors(launch.given_sensors) if launch.given_sensors else None


def check_partition_count(stream: str, of_topic: int, of_state: int) -> None:
    if of_topic != of_state:
        raise EbbwatchError(
            f"The {stream} topic has {of_topic} partitions, but its state was built on {of_state}, so "
            "histories would split. Start a new EBBWATCH_NAMESPACE and fill it with `bridge` or `customers load`."
        )
