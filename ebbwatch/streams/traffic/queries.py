"""Reading a running traffic stream's sensors from the store."""

import msgspec
import polars as pl

from ebbwatch.engine.stored import read_partitions, stored_setup, used_partitions
from ebbwatch.events.files.rows import TIME
from ebbwatch.events.texts import Texts
from ebbwatch.models.traffic.reports import MEASURES
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.queries import whole_view
from ebbwatch.state.store import Store
from ebbwatch.streams.traffic.processor import TrafficProcessor
from ebbwatch.streams.traffic.views import SENSORS, SensorRow

STREAM = TrafficProcessor.stream.name


def sensor_rows(store: Store) -> list[SensorRow]:
    """Every sensor that the stream has seen, along each road in turn."""
    rows = [msgspec.json.decode(row, type=SensorRow) for row in whole_view(store, STREAM, SENSORS).values()]
    return sorted(rows, key=lambda row: (row.road is None, row.road, row.position_m, row.sensor_id))


def recent_readings(store: Store, sensor_ids: list[str]) -> pl.DataFrame:
    """The sensors' last few hours, as the charts take them. It loads each partition that holds one: a road has one."""
    partition_ids = used_partitions(store, STREAM)
    numbers = stored_setup(store, STREAM).sensors.partitions(Texts.of(sensor_ids), len(partition_ids))
    rows = []
    for partition in read_partitions(
        store, TrafficProcessor, [partition_ids[n] for n in set(numbers.tolist())] or partition_ids[:1]
    ):
        assert isinstance(partition.processor, TrafficProcessor)
        rows += [row for sensor_id in sensor_ids for row in partition.processor.views.recent(sensor_id)]
    numbers_of = {f"{prefix}{name}": pl.Float64 for prefix in ("", "expected_") for name in MEASURES}
    return pl.DataFrame(rows, {"timestamp": TIME, "sensor_id": pl.String, **numbers_of}).sort("timestamp", "sensor_id")


def sensors(settings: Settings) -> list[SensorRow]:
    with open_store(settings, create=False) as store:
        used_partitions(store, STREAM)
        return sensor_rows(store)
