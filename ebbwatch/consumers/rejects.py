"""Listing, replaying and discarding rejected events."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from hashlib import blake2b
from typing import Any

import msgspec

from ebbwatch.engine.stored import stored_setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.alerts import Reject
from ebbwatch.events.stream import MAX_EVENT_BYTES, STREAMS, Stream
from ebbwatch.log import open_log, open_publisher
from ebbwatch.log.dead_letters import DeadLetters
from ebbwatch.producers.routing import publish
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.store import Store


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
    with ExitStack() as opened:
        # On Kafka they can be read while the store is away.
        log = open_log(settings, None if settings.kafka else opened.enter_context(open_store(settings, create=False)))
        if log.is_shared and not any(map(log.end_offsets, [*STREAMS, "rejects"])):
            raise EbbwatchError(
                f"Kafka has no topic of the namespace {settings.namespace}. "
                "Check EBBWATCH_NAMESPACE and EBBWATCH_KAFKA."
            )
        yield opened.enter_context(closing(log.dead_letters()))


def _send_again(settings: Settings, store: Store, rejects: Mapping[str, Reject]) -> list[str]:
    sent = []
    for name, stream in STREAMS.items():
        if not (own := [(key, reject) for key, reject in rejects.items() if reject.stream == name]):
            continue
        setup = stored_setup(store, name)
        sound = stream.decode([reject.payload.encode() for _, reject in own], setup.site.timezone).positions
        own = [own[position] for position in sound.tolist()]
        events = [_identified(stream, reject) for _, reject in own]
        if events:
            with open_publisher(settings, name) as publisher:
                publish(publisher, name, setup.sensors, stream.decode(events, setup.site.timezone).events.key, events)
        sent += [key for key, _ in own]
    return sent


def _identified(stream: Stream[Any], reject: Reject) -> bytes:
    """Its identity is the same each time, so a replay that is cut short and run again counts it once."""
    event, payload = msgspec.json.decode(reject.payload), reject.payload.encode()
    identified = stream.identify(event, blake2b(reject.origin.encode() + payload, digest_size=12).hexdigest())
    if identified is event:
        return payload
    whole = msgspec.json.encode(identified)
    if len(whole) <= MAX_EVENT_BYTES:
        return whole
    return msgspec.json.encode(
        {name: identified[name] for name in stream.schema.__struct_fields__ if name in identified}
    )
