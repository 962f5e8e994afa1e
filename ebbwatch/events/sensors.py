"""The sensor map: which road each sensor is on, and where."""

from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import Struct

from ebbwatch.compiled import Ints
from ebbwatch.events.texts import Texts

if TYPE_CHECKING:
    from ebbwatch.events.index import Index


class Sensor(Struct, frozen=True, omit_defaults=True):
    sensor_id: str
    road: str
    position_m: float  # grows in the direction of travel
    lanes: int | None = None
    latitude: float | None = None
    longitude: float | None = None


class SensorMap:
    """Distinct sensors, by road and then from upstream to downstream. It may be empty."""

    def __init__(self, sensors: Iterable[Sensor] = ()) -> None:
        self.sensors = sorted(sensors, key=lambda sensor: (sensor.road, sensor.position_m, sensor.sensor_id))
        self._partitions: dict[int, Ints] = {}  # of each sensor's road, by the number of partitions

    def __len__(self) -> int:
        return len(self.sensors)

    @cached_property
    def id(self) -> str:
        """A checksum of the content."""
        return sha256(msgspec.json.encode(self.sensors)).hexdigest()[:12]

    def find(self, sensor_ids: Texts) -> Ints:
        """Each sensor's place in `sensors`, or ABSENT."""
        return self._index.find(sensor_ids)

    def partitions(self, sensor_ids: Texts, count: int) -> Ints:
        """Readings are keyed by road, so that neighbours meet; a sensor that is not on the map is its own key."""
        if not self.sensors:
            return sensor_ids.partitions(count)
        if count not in self._partitions:
            self._partitions[count] = Texts.of([sensor.road for sensor in self.sensors]).partitions(count)
        places = self.find(sensor_ids)
        partitions: Ints = self._partitions[count][places]
        if len(unmapped := np.flatnonzero(places < 0)):
            partitions[unmapped] = sensor_ids[unmapped].partitions(count)
        return partitions

    def key(self, sensor_id: str) -> str:
        """The message key that gives the sensor's partition."""
        return self._roads.get(sensor_id, sensor_id)

    @cached_property
    def _roads(self) -> dict[str, str]:
        return {sensor.sensor_id: sensor.road for sensor in self.sensors}

    @cached_property
    def _index(self) -> "Index":
        from ebbwatch.events.index import Index  # it needs Numba, and a sender needs only `key`

        return Index(Texts.of([sensor.sensor_id for sensor in self.sensors]))


def partitions_of(keys: Texts, sensors: SensorMap, count: int) -> Ints:
    """Where to send some events, which is the one rule of routing. Those with no key are dealt out by their row."""
    return spread(sensors.partitions(keys, count), count)


def spread(partitions: Ints, count: int) -> Ints:
    return np.where(partitions < 0, np.arange(len(partitions)) % count, partitions)
