"""Squaring a stored offset with what the topic holds. Nothing is ever skipped in silence."""

import logging
import time
from typing import Any

from ebbwatch.engine.task import Task
from ebbwatch.errors import EbbwatchError
from ebbwatch.log.port import EndOffsets

log = logging.getLogger(__name__)


def disagreement(topic_id: str, offset: int, partition: int, end_offsets: EndOffsets) -> str | None:
    """Why a stored position cannot belong to this topic."""
    if topic_id not in ("", end_offsets.topic_id):
        return "the topic was recreated, or this is another Kafka cluster"
    if offset > end_offsets.ends.get(partition, 0):
        return f"the stored offset, {offset:,}, is past the topic's end, so Kafka has lost events"
    return None


def mismatch(topic: str, partition: int, cause: str) -> str:
    return (
        f"The state does not match {topic}[{partition}]: {cause}. Check EBBWATCH_KAFKA and EBBWATCH_STATE. "
        "If they are right, run `consume --resync` once to keep the state and go on with the topic as it is."
    )


def resume(task: Task[Any], topic: str, end_offsets: EndOffsets, start: int, resync: bool) -> None:
    """Set the offset to go on from. A gap is noted in the metadata, which is committed together with the offset."""
    metadata, number = task.metadata, task.partition_id.partition
    if cause := disagreement(metadata.topic_id, task.offset, number, end_offsets):
        if not resync:
            raise EbbwatchError(mismatch(topic, number, cause))
        task.offset = end_offsets.ends[number] if metadata.topic_id == end_offsets.topic_id else 0
        metadata.gap_at_s, metadata.forwarded = time.time(), {}  # the serials of forwarded events come from offsets
        log.error("Gap in %s[%d]: %s. Going on from offset %d.", topic, number, cause, task.offset)
    metadata.topic_id = end_offsets.topic_id
    if (missed := start - max(task.offset, 0)) > 0:
        log.error(
            "Gap in %s[%d]: retention deleted offsets %d to %d, which this state has not seen. Going on from %d. "
            "Restore missing orders with `ebbwatch customers load`.",
            topic,
            number,
            start - missed,
            start - 1,
            start,
        )
        task.offset, metadata.missed, metadata.gap_at_s = start, metadata.missed + missed, time.time()
