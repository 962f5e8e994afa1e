"""Where an event belongs, so that every producer sends it to the partition that the consumers expect."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.controls import UNMAPPED
from ebbwatch.events.sensors import SensorMap, partitions_of
from ebbwatch.events.stream import MAX_EVENT_BYTES, STREAMS
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import MINUTE, now_ms
from ebbwatch.log.port import Publisher
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries
from ebbwatch.state.metadata import FORWARD_QUEUE, Parcel
from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store

FOLLOW_SECONDS = 5.0
_UNMAPPED_END = b',"%b":true}' % UNMAPPED.encode()

log = logging.getLogger(__name__)


def has_store(settings: Settings) -> bool:
    return "://" in settings.state or Path(settings.state).is_file()


class FollowedMap:
    """The sensor map to send a stream by: the one that is given, until the consumers change theirs."""

    def __init__(self, settings: Settings, stream: str, sensors: SensorMap | None = None) -> None:
        self._settings, self._stream, self._sensors = settings, stream, SensorMap()
        self._named: set[tuple[str | None, str | None]] = set()  # the consumers' map and model, as last seen
        self._theirs = self._sensors.id
        self._looked_at = time.monotonic()
        self._follows = STREAMS[stream].uses_sensor_map
        if self._follows:
            try:
                self._look(is_first=True)
            except UnavailableError as error:  # Kafka can take events while the store is away
                log.warning("Sending without the consumers' sensor map, until it can be read. %s", error)
            self._sensors = sensors or self._sensors

    def __call__(self) -> SensorMap:
        """It never waits for the store. Until it has caught up, the consumers forward what it misplaces."""
        if self._follows and time.monotonic() - self._looked_at > FOLLOW_SECONDS:
            self._looked_at = time.monotonic()
            threading.Thread(target=self._look_quietly, name="ebbwatch-map", daemon=True).start()
        return self._sensors

    def _look(self, is_first: bool = False) -> None:
        if not has_store(self._settings):
            return
        with open_store(self._settings) as store:
            used = [each for each in queries.read_metadata(store, self._stream) if each.counts]
            named = {(each.sensors, each.model) for each in used}
            if not used or named == self._named:
                return
            maps = [Registry(store).sensors_of(each) for each in used]
            if is_first or (len({each.id for each in maps}) == 1 and not self._has_backlog(store)):
                self._named = named
                if maps[0].id != self._theirs:
                    self._sensors, self._theirs = maps[0], maps[0].id

    def _has_backlog(self, store: Store) -> bool:
        """Whether old events wait to be forwarded. Ones that went straight to their partition would make those late."""
        waiting = store.outbox(FORWARD_QUEUE, Registry(store).partition_ids(self._stream), limit=1).values()
        return any(msgspec.json.decode(parcel, type=Parcel).time < now_ms() - MINUTE for ((_, parcel),) in waiting)

    def _look_quietly(self) -> None:
        with suppress(EbbwatchError):
            self._look()


def is_unmapped(stream: str, sensors: SensorMap) -> bool:
    """Such events say so, and consumers that have a map then gather them by road."""
    return STREAMS[stream].uses_sensor_map and not sensors


def as_sent(stream: str, sensors: SensorMap, events: list[bytes]) -> list[bytes]:
    """Well-formed events, marked if they are unmapped."""
    if not is_unmapped(stream, sensors):
        return events
    most = MAX_EVENT_BYTES - len(_UNMAPPED_END)
    return [event.rstrip()[:-1] + _UNMAPPED_END if len(event) <= most else event for event in events]


def publish(publisher: Publisher, stream: str, sensors: SensorMap, keys: Texts, events: list[bytes]) -> None:
    """Queue well-formed events, each on the partition of its key."""
    message_keys = [sensors.key(key) or None for key in keys.to_list()]
    partitions = partitions_of(keys, sensors, publisher.partitions).tolist()
    publisher.send(partitions, message_keys, as_sent(stream, sensors, events))
