"""Finding and undoing what a wrong date did to stored state, above all in a release that let such dates in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from ebbwatch.consumers.commands import wait_for_commit
from ebbwatch.consumers.ticks import correction
from ebbwatch.engine.stored import read_partitions, used_partitions
from ebbwatch.engine.timeline import stream_time
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.controls import REWIND, Control
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import to_datetime
from ebbwatch.log import open_publisher
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries
from ebbwatch.state.store import Store

if TYPE_CHECKING:
    from ebbwatch.events.files import ReadOptions, Source

WAIT_SECONDS = 30


class Mender(Protocol):
    """For a stream in which a wrong date does harm that a rewind cannot undo. It is made with the store."""

    def damage(self) -> str | None: ...

    def mend(self, settings: Settings, files: "Source | None", options: "ReadOptions | None") -> int:
        """Returns how many events it sent again."""


class Repaired(msgspec.Struct):
    rewound: int  # partitions
    resent: int  # events
    left: str | None  # what is still wrong


def damage(store: Store, stream: str) -> str | None:
    """What is wrong, and what to do about it."""
    if not (rewinds := _rewinds(store, stream)):
        return mender.damage() if (mender := _mender(store, stream)) else None
    all_metadata = queries.read_metadata(store, stream)
    furthest = to_datetime(max(all_metadata[number].clock for number in rewinds))
    return (
        f"A wrong date has taken {len(rewinds)} of {len(all_metadata)} partitions as far as {furthest:%Y-%m-%d %H:%M} "
        f"UTC, which spoils their results. Run `ebbwatch repair {stream}`."
    )


def strays(store: Store, stream: str) -> str | None:
    """What to tell the user of events that are kept, but that results leave out for their dates."""
    timing = STREAMS[stream].timing
    time = stream_time(queries.read_metadata(store, stream), timing)
    if not timing.is_shared or not time.strays:
        return None
    return (
        f"Scores leave out {time.strays:,} of the {stream}, whose dates lie so far beyond the rest that they are taken "
        "to be wrong. They count once the stream reaches their day, or goes on from it."
    )


def repair(
    settings: Settings,
    stream: str,
    to_ms: int | None = None,
    files: "Source | None" = None,
    options: "ReadOptions | None" = None,
) -> Repaired:
    """Rewind the partitions that have followed a wrong date, or all that are beyond `to_ms`, and mend what is left."""
    with open_store(settings, create=False) as store:
        rewinds, mender = _rewinds(store, stream), _mender(store, stream)
        if files and not mender:
            raise EbbwatchError(f"A repair of {stream} needs no files. Leave them out.")
        if to_ms is not None:
            watermarks = enumerate(metadata.clock for metadata in queries.read_metadata(store, stream))
            rewinds = {number: Control(REWIND, time=to_ms) for number, watermark in watermarks if watermark > to_ms}
        append(settings, stream, [(number, msgspec.json.encode(control)) for number, control in rewinds.items()])
        resent = mender.mend(settings, files, options) if mender else 0
        return Repaired(len(rewinds), resent, damage(store, stream))


def append(settings: Settings, stream: str, messages: Sequence[tuple[int, bytes]]) -> None:
    """Send messages to their partitions, and wait for their commit."""
    if messages:
        with open_publisher(settings, stream) as publisher:
            partitions, values = zip(*messages, strict=True)
            publisher.send(partitions, [None] * len(values), values)
            ends = publisher.flush()
        wait(settings, stream, ends)


def wait(settings: Settings, stream: str, ends: dict[int, int]) -> None:
    if not wait_for_commit(settings, stream, ends, WAIT_SECONDS):
        raise EbbwatchError(f"The repair needs a consumer. Start `ebbwatch consume {stream}`, and run this again.")


def _mender(store: Store, stream: str) -> Mender | None:
    kind = STREAMS[stream].part(STREAMS[stream].mender)
    return kind(store) if kind else None


def _rewinds(store: Store, stream: str) -> dict[int, Control]:
    spec, all_metadata = STREAMS[stream], queries.read_metadata(store, stream)
    for partition_id, metadata in zip(used_partitions(store, stream), all_metadata, strict=True):
        if metadata.lacks_timeline:
            for partition in read_partitions(store, spec.processor(), [partition_id]):
                metadata.timeline = partition.watermark.timeline.tolist()
    whole = stream_time(all_metadata, spec.timing)
    corrections = (
        correction(metadata, whole if spec.timing.is_shared else stream_time([metadata], spec.timing))
        for metadata in all_metadata
    )
    return {number: control for number, control in enumerate(corrections) if control and control.action == REWIND}
