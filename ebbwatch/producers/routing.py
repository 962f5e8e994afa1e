"""Where an event belongs, so that every producer sends it to the partition that the consumers expect."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ebbwatch.compiled import Ints
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.replay import spread
from ebbwatch.engine.stored import stored_setup
from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.decoding import MAX_EVENT_BYTES
from ebbwatch.events.schemas import UNMAPPED
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.texts import Texts
from ebbwatch.models.folder import Model
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries

FOLLOW_SECONDS = 5.0
_UNMAPPED_END = b',"%b":true}' % UNMAPPED.encode()

log = logging.getLogger(__name__)


def consumers_setup(
    settings: Settings, stream: str, sensors: SensorMap | None = None, model: Model | None = None
) -> Setup:
    """The sensor map and time zone to send by: those that are given, else those that the stream's consumers use."""
    stored = Setup()
    if model is None and has_store(settings):
        try:
            with open_store(settings) as store:
                stored = stored_setup(store, stream)
        except UnavailableError as error:  # Kafka can take events while the store is away
            log.warning("Sending without the consumers' sensor map and time zone. %s", error)
    return Setup(model or stored.model, stored.site_choices | settings.site_choices, sensors or stored.given_sensors)


def has_store(settings: Settings) -> bool:
    return "://" in settings.state or Path(settings.state).is_file()


class FollowedMap:
    """The sensor map to send a stream by: the one that is given, until the consumers change theirs."""

    def __init__(self, settings: Settings, stream: str, sensors: SensorMap | None = None) -> None:
        self._settings, self._stream, self._sensors = settings, stream, SensorMap()
        self._named: tuple[str | None, str | None] = None, None  # the consumers' map and model, as last seen
        self._theirs = self._sensors.id
        self._looked_at = time.monotonic()
        self._follows = stream == "traffic"
        if self._follows:
            try:
                self._look()
            except UnavailableError as error:  # Kafka can take events while the store is away
                log.warning("Sending without the consumers' sensor map, until it can be read. %s", error)
            self._sensors = sensors or self._sensors

    def __call__(self) -> SensorMap:
        """It never waits for the store. Until it has caught up, the consumers forward what it misplaces."""
        if self._follows and time.monotonic() - self._looked_at > FOLLOW_SECONDS:
            self._looked_at = time.monotonic()
            threading.Thread(target=self._look_quietly, name="ebbwatch-map", daemon=True).start()
        return self._sensors

    def _look(self) -> None:
        if not has_store(self._settings):
            return
        with open_store(self._settings) as store:
            metadata = next(
                (metadata for metadata in queries.read_metadata(store, self._stream) if metadata.counts), None
            )
            if metadata and (metadata.sensors, metadata.model) != self._named:
                theirs, self._named = stored_setup(store, self._stream).sensors, (metadata.sensors, metadata.model)
                if theirs.id != self._theirs:
                    self._sensors, self._theirs = theirs, theirs.id

    def _look_quietly(self) -> None:
        with suppress(EbbwatchError):
            self._look()


def is_unmapped(stream: str, sensors: SensorMap) -> bool:
    """Such readings say so, and consumers that have a map then gather them by road."""
    return stream == "traffic" and not sensors


def as_sent(stream: str, sensors: SensorMap, events: list[bytes]) -> list[bytes]:
    """Well-formed events, marked if they are unmapped."""
    if not is_unmapped(stream, sensors):
        return events
    most = MAX_EVENT_BYTES - len(_UNMAPPED_END)
    return [event.rstrip()[:-1] + _UNMAPPED_END if len(event) <= most else event for event in events]


def partitions_of(entities: Texts, sensors: SensorMap, count: int) -> Ints:
    """Orders and records have an empty map. Events with no key are dealt out as a file run deals them."""
    return spread(sensors.partitions(entities, count), count)


def keys_of(entities: Texts, sensors: SensorMap) -> Sequence[str | None]:
    keys = sensors.keys(entities) if sensors else entities.to_list()
    return keys if entities.sizes.all() else [key or None for key in keys]
