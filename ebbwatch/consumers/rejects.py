"""Listing, replaying and discarding rejected events."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from ebbwatch.engine.stored import stored_setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Reject
from ebbwatch.events.decoding import STREAMS
from ebbwatch.log.cluster import Cluster
from ebbwatch.log.dead_letters import DeadLetters, DeadLetterTable, DeadLetterTopic
from ebbwatch.producers.publisher import open_publisher
from ebbwatch.producers.routing import as_sent, keys_of, partitions_of
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.store import Store


def open_dead_letters(settings: Settings, store: Store) -> DeadLetters:
    return DeadLetterTopic(settings) if settings.kafka else DeadLetterTable(store)


def read_rejects(settings: Settings, stream: str | None = None, reason: str = "") -> list[Reject]:
    with _kept(settings) as kept:
        return list(kept.read(stream, reason).values())


def latest_rejects(settings: Settings, most: int) -> list[Reject]:
    with _kept(settings) as kept:
        return list(kept.read(latest=most).values())


def replay_rejects(settings: Settings, stream: str | None = None, reason: str = "") -> tuple[int, int]:
    """Send again those that are well-formed events. Returns how many were sent, and how many stay."""
    with _kept(settings) as kept, open_store(settings, create=False) as store:
        found = kept.read(stream, reason)
        sent = _send_again(settings, store, found)
        kept.remove({key: found[key] for key in sent})
    return len(sent), len(found) - len(sent)


def discard_rejects(settings: Settings, stream: str | None = None, reason: str = "") -> int:
    with _kept(settings) as kept:
        kept.remove(found := kept.read(stream, reason))
    return len(found)


@contextmanager
def _kept(settings: Settings) -> Iterator[DeadLetters]:
    if settings.kafka:
        if not Cluster(settings).partition_counts().keys() & set(map(settings.topic, [*STREAMS, "rejects"])):
            raise EbbwatchError(
                f"Kafka has no topic of the namespace {settings.namespace}. "
                "Check EBBWATCH_NAMESPACE and EBBWATCH_KAFKA."
            )
        with closing(DeadLetterTopic(settings)) as topic:
            yield topic
    else:
        with open_store(settings, create=False) as store:
            yield DeadLetterTable(store)


def _send_again(settings: Settings, store: Store, rejects: Mapping[str, Reject]) -> list[str]:
    by_stream = defaultdict(list)
    for key, reject in rejects.items():
        if reject.stream in STREAMS:
            by_stream[reject.stream].append((key, reject.payload.encode()))
    sent = []
    for stream, entries in by_stream.items():
        setup = stored_setup(store, stream)
        decoded = STREAMS[stream].decode([payload for _, payload in entries], setup.site.timezone)
        if sound := [entries[position] for position in decoded.positions.tolist()]:
            entities = decoded.events.key
            with open_publisher(settings, stream) as publisher:
                homes = partitions_of(entities, setup.sensors, publisher.partitions)
                values = as_sent(stream, setup.sensors, [payload for _, payload in sound])
                publisher.send(homes.tolist(), keys_of(entities, setup.sensors), values)
            sent += [key for key, _ in sound]
    return sent
