"""Changing a running stream from outside. Only a partition's owner writes its state, so a command is a record."""

import time
from contextlib import suppress

import msgspec

from ebbwatch.consumers.outbox.retry_queue import erase_refused
from ebbwatch.consumers.worker import Worker
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.stored import partition_of, stored_setup
from ebbwatch.events.controls import ERASE, Control
from ebbwatch.log import open_publisher
from ebbwatch.log.local import AlreadyRunningError, embedded
from ebbwatch.log.port import lags
from ebbwatch.producers.translators.order_book import forget_customer
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.erased import note_erased
from ebbwatch.state.metadata import ALERTS_QUEUE
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import PartitionId

WAIT_SECONDS = 5.0


def submit(
    settings: Settings, stream: str, control: Control, partitions: list[int] | None = None, wait_s: float = WAIT_SECONDS
) -> bool:
    """Send a control to `partitions`, or to its entity's. True once it is committed; False if it is still queued."""
    with open_store(settings, create=False) as store:
        if partitions is None:
            partitions = [partition_of(store, stream, control.entity, stored_setup(store, stream).sensors).partition]
        if control.action == ERASE:
            control = msgspec.structs.replace(control, details={"key": Registry(store).secret()})
            forget_customer(store, control.entity)
            erase_refused(store, stream, control.entity)
        with open_publisher(settings, stream) as publisher:
            publisher.send_control(control, partitions)
            ends = publisher.flush()
        if control.action == ERASE:
            note_erased(store, control.entity)
    committed = wait_for_commit(settings, stream, ends, wait_s)
    if control.action == ERASE and not settings.kafka:  # no consumer may ever come for them
        with open_store(settings) as store:
            for number in partitions:
                embedded(store).drop_messages(PartitionId(stream, number), ALERTS_QUEUE, control.entity)
    return committed


def wait_for_commit(settings: Settings, stream: str, ends: dict[int, int], wait_s: float = WAIT_SECONDS) -> bool:
    """Whether the offsets were reached before `wait_s` passed with no progress.

    When embedded with no consumer running, this process does the work, and leaves any alerts for the next consumer.
    """
    if not settings.kafka:
        with (
            suppress(AlreadyRunningError),
            Worker(settings, stream, Setup(site_choices=settings.site_choices)) as worker,
        ):
            worker.delivery.keeps_alerts = True
            worker.run(drain=True)
    with open_store(settings) as store:
        left_before, deadline = None, 0.0
        while True:
            left = sum(lags(ends, store.checkpoints(Registry(store).partition_ids(stream))))
            if left != left_before:
                left_before, deadline = left, time.monotonic() + wait_s
            if not left or time.monotonic() >= deadline:
                return not left
            time.sleep(0.03)
