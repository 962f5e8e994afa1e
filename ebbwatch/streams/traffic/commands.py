"""Instructions to a running traffic stream's sensors."""

from ebbwatch.consumers.commands import submit
from ebbwatch.engine.stored import partition_of, stored_setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.controls import Control
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import LATEST, Moment, to_ms
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.streams.traffic.processor import MUTE, RESET, RETIRE, TrafficProcessor
from ebbwatch.streams.traffic.views import SENSORS

STREAM = TrafficProcessor.stream.name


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
        partition_id = partition_of(store, STREAM, sensor_id, setup.sensors)
        if store.lookup(partition_id, SENSORS, sensor_id) is None and setup.sensors.find(Texts.of([sensor_id]))[0] < 0:
            raise EbbwatchError(f"There is no sensor {sensor_id!r}. `ebbwatch traffic sensors` lists them.")
    return settings.timezone or setup.site.timezone
