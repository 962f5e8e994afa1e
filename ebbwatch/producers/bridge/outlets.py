"""Where a bridge's events and rejects go. Nothing is sent before `publish`, or durable before `flush`."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ebbwatch.events.alerts import Reject
from ebbwatch.events.ids import clean_id
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.stream import MAX_EVENT_BYTES, STREAMS
from ebbwatch.log.kafka import BY_KEY, KafkaPublisher
from ebbwatch.producers.routing import FollowedMap, publish
from ebbwatch.producers.translators.base import SourceMessage
from ebbwatch.settings import Settings

SHOWN_REJECTS = 3

log = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode


class Outlets:
    def __init__(self, settings: Settings, sensors: SensorMap | None, on_only_guests: Callable[[int], None]) -> None:
        """`on_only_guests` hears how many orders are about to be sent, if none of them names a customer."""
        self._settings, self._given_sensors, self._on_only_guests = settings, sensors, on_only_guests
        self._open: dict[str, tuple[KafkaPublisher, FollowedMap]] = {}
        self._queued: dict[str, tuple[list[bytes], list[SourceMessage]]] = defaultdict(lambda: ([], []))
        self._rejects_to_show = SHOWN_REJECTS
        self.rejects: dict[str, Reject] = {}  # not yet published, by origin

    def queue(self, stream: str, event: dict[str, Any], source: SourceMessage) -> None:
        values, sources = self._queued[stream]
        event.setdefault("origin", source.origin)
        values.append(_encode(event))
        sources.append(source)

    def reject(self, source: SourceMessage, reason: str, customer: str = "") -> None:
        """Filed under no stream, because `rejects replay` must not send it on untranslated."""
        payload = source.value[:MAX_EVENT_BYTES].decode(errors="backslashreplace")
        self.rejects[source.origin] = Reject("bridge", reason, source.origin, payload, customer)

    def publish(self) -> None:
        """Those that a consumer would take. In order of time, as the source's partitions are read in no order."""
        for stream, (values, sources) in self._queued.items():
            decoded = STREAMS[stream].decode(values)
            for position, reason in (decoded.rejected | dict.fromkeys(decoded.controls, "It is no event.")).items():
                customer = clean_id(msgspec.json.decode(values[position]).get("customer_id"))
                self.reject(sources[position], reason, customer)
            if len(decoded.events):
                if stream == "orders" and not decoded.events.entity.sizes.any():
                    self._on_only_guests(len(decoded.events))
                publisher, sensors = self._outlet(stream)
                order = np.argsort(decoded.events.time, kind="stable")
                in_order = [values[at] for at in decoded.positions[order].tolist()]
                publish(publisher, stream, sensors, decoded.events.key[order], in_order)
        self._queued.clear()

    def publish_rejects(self) -> None:
        if rejects := list(self.rejects.values()):
            for reject in rejects[: self._rejects_to_show]:
                log.warning("Set aside %s: %s", reject.origin, reject.reason)
                self._rejects_to_show -= 1
            self._outlet("rejects")[0].send([BY_KEY] * len(rejects), self.rejects, list(map(_encode, rejects)))
        self.rejects = {}

    def flush(self) -> None:
        for publisher, _ in self._open.values():
            publisher.flush()

    def close(self) -> None:
        for publisher, _ in self._open.values():
            publisher.close()

    def _outlet(self, name: str) -> tuple[KafkaPublisher, SensorMap]:
        if name not in self._open:
            sensors = FollowedMap(self._settings, name, self._given_sensors)
            self._open[name] = KafkaPublisher(self._settings, name, offsets_wanted=False), sensors
        publisher, sensors = self._open[name]
        return publisher, sensors()
