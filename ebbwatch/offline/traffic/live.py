"""Reading a running traffic stream's sensors from the store, and sending them instructions."""

import msgspec
import polars as pl

from ebbwatch.consumers.commands import submit
from ebbwatch.engine.stored import read_partitions, shard_of, stored_setup, used_shards
from ebbwatch.engine.traffic import MUTE, RESET, RETIRE, TrafficProcessor
from ebbwatch.engine.traffic.views import SENSORS, SensorRow
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.columns import MEASURES
from ebbwatch.events.schemas import Control
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import LATEST, Moment, to_ms
from ebbwatch.offline.traffic.inputs import TIME
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.queries import whole_view
from ebbwatch.state.store import Store

STREAM = TrafficProcessor.stream.name


def sensor_rows(store: Store) -> list[SensorRow]:
    """Every sensor that the stream has seen, along each road in turn."""
    rows = [msgspec.json.decode(row, type=SensorRow) for row in whole_view(store, STREAM, SENSORS).values()]
    return sorted(rows, key=lambda row: (row.road is None, row.road, row.position_m, row.sensor_id))


def recent_readings(store: Store, sensor_ids: list[str]) -> pl.DataFrame:
    """The sensors' last few hours, as the charts take them. It loads each partition that holds one: a road has one."""
    shards = used_shards(store, STREAM)
    numbers = TrafficProcessor.partitions(Texts.of(sensor_ids), stored_setup(store, STREAM), len(shards))
    rows = []
    for partition in read_partitions(store, TrafficProcessor, [shards[n] for n in set(numbers.tolist())] or shards[:1]):
        assert isinstance(partition.processor, TrafficProcessor)
        rows += [row for sensor_id in sensor_ids for row in partition.processor.views.recent(sensor_id)]
    numbers_of = {f"{prefix}{name}": pl.Float64 for prefix in ("", "expected_") for name in MEASURES}
    return pl.DataFrame(rows, {"timestamp": TIME, "sensor_id": pl.String, **numbers_of}).sort("timestamp", "sensor_id")


def sensors(settings: Settings) -> list[SensorRow]:
    with open_store(settings, create=False) as store:
        used_shards(store, STREAM)
        return sensor_rows(store)


def mute(settings: Settings, sensor_id: str, start: Moment | None = None, until: Moment | None = None) -> bool:
    """No alerts from the sensor, and no learning, for readings from `start` to `until`. It replaces an earlier mute.

    Like the other instructions, returns True once it is committed, and False if it is still queued.
    """
    timezone = _timezone_for(settings, sensor_id)
    span = to_ms(start, timezone) if start else 0, to_ms(until, timezone) if until else LATEST
    if not 0 <= span[0] < span[1] <= LATEST:
        raise EbbwatchError("Give an --until that is later than --from, both between 1970 and 2199.")
    return submit(settings, STREAM, Control(MUTE, sensor_id, details={"from": span[0], "until": span[1]}))


def unmute(settings: Settings, sensor_id: str) -> bool:
    return _instruct(settings, MUTE, sensor_id)


def reset(settings: Settings, sensor_id: str) -> bool:
    """Forget the sensor's baselines and close its alerts. It also brings a retired sensor back."""
    return _instruct(settings, RESET, sensor_id)


def retire(settings: Settings, sensor_id: str) -> bool:
    """Close the sensor's alerts, and neither expect nor use its readings any more."""
    return _instruct(settings, RETIRE, sensor_id)


def _instruct(settings: Settings, action: str, sensor_id: str) -> bool:
    _timezone_for(settings, sensor_id)
    return submit(settings, STREAM, Control(action, sensor_id))


def _timezone_for(settings: Settings, sensor_id: str) -> str:
    """The stream's time zone. Refuses a sensor that the stream does not know, so that a typing error shows at once."""
    with open_store(settings, create=False) as store:
        setup = stored_setup(store, STREAM)
        shard = shard_of(store, TrafficProcessor, sensor_id, setup)
        if store.lookup(shard, SENSORS, sensor_id) is None and setup.sensors.find(Texts.of([sensor_id]))[0] < 0:
            raise EbbwatchError(f"There is no sensor {sensor_id!r}. `ebbwatch traffic sensors` lists them.")
    return settings.timezone or setup.site.timezone
