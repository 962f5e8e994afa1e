"""Squaring a stored offset with what the topic holds. Nothing is ever skipped in silence."""

import logging
import time
from typing import Any

from ebbwatch.consumers.source import Extent
from ebbwatch.engine.owned import OwnedPartition
from ebbwatch.errors import EbbwatchError

log = logging.getLogger(__name__)


def disagreement(topic_id: str, offset: int, partition: int, extent: Extent) -> str | None:
    """Why a stored position cannot belong to this topic."""
    if topic_id not in ("", extent.topic_id):
        return "the topic was recreated, or this is another Kafka cluster"
    if offset > extent.ends.get(partition, 0):
        return f"the stored offset, {offset:,}, is past the topic's end, so Kafka has lost events"
    return None


def mismatch(topic: str, partition: int, cause: str) -> str:
    return (
        f"The state does not match {topic}[{partition}]: {cause}. Check EBBWATCH_KAFKA and EBBWATCH_STATE. "
        "If they are right, run `consume --resync` once to keep the state and go on with the topic as it is."
    )


def resume(owned: OwnedPartition[Any], topic: str, extent: Extent, start: int, resync: bool) -> None:
    """Set the offset to go on from. A gap is noted in the head, which is committed together with the offset."""
    head, number = owned.head, owned.shard.partition
    if cause := disagreement(head.topic_id, owned.offset, number, extent):
        if not resync:
            raise EbbwatchError(mismatch(topic, number, cause))
        owned.offset = extent.ends[number] if head.topic_id == extent.topic_id else 0
        head.gap_at_s, head.forwarded = time.time(), {}  # the serials of forwarded events come from offsets
        log.error("Gap in %s[%d]: %s. Going on from offset %d.", topic, number, cause, owned.offset)
    head.topic_id = extent.topic_id
    if (missed := start - max(owned.offset, 0)) > 0:
        log.error(
            "Gap in %s[%d]: retention deleted offsets %d to %d, which this state has not seen. Going on from %d. "
            "Restore missing orders with `ebbwatch customers load`.",
            *(topic, number, start - missed, start - 1, start),
        )
        owned.offset, head.missed, head.gap_at_s = start, head.missed + missed, time.time()
