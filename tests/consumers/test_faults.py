"""Under faults, state, alerts and counts end as they do in an undisturbed run. `make faults` runs the long forms."""

import sys

import msgspec
import polars as pl
import pytest

from devtools.servers import Kafka, Redis
from ebbwatch.demo.roads import simulate_roads
from ebbwatch.engine.processor import Setup
from ebbwatch.events.files import read_sensors
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.times import DAY, HOUR
from ebbwatch.log import open_publisher
from ebbwatch.models.folder import Model
from tests.consumers.chaos import Chaos, distinct, messy, outcome
from tests.consumers.support import SECRET, changed, topic
from tests.mishaps import delayed, uploaded, with_wrong_times
from tests.support import NOON, drain

WORKER_FAULTS = ["join", "kill", "pause", "leave", "kill", "leave"]
SERVER_FAULTS = ["restart_redis", "fill_redis", "roll_redis_back", "restart_kafka"]
LONG = [*["kill"] * 23, *WORKER_FAULTS, *SERVER_FAULTS] * 4  # 100 kills


def long(*values):
    return pytest.param(*values, marks=[pytest.mark.long, pytest.mark.timeout(3600)], id=f"{values[0]}-long")


@pytest.fixture
def job(stream, shop, shop_model, tmp_path):
    """Events, and what they are scored with, as a Setup and as flags."""
    if stream == "orders":
        return shop, Setup(Model.load(shop_model)), ["--model", shop_model]
    roads = simulate_roads(NOON, 4, roads=4, sensors_per_road=4, interval_s=180)
    pl.DataFrame(msgspec.to_builtins(roads.sensors.sensors)).write_csv(tmp_path / "sensors.csv")
    setup = Setup(given_sensors=read_sensors(tmp_path / "sensors.csv"))
    half = len(roads.readings) // 2
    readings = pl.concat([delayed(roads.readings[:half], 400), uploaded(roads.readings[half:], 900)])
    wrong = [(0.1, 16, 365 * DAY), (0.3, 300, 365 * DAY), (0.6, 16, 75 * 365 * DAY), (0.8, 1, 20 * HOUR)]
    return with_wrong_times(readings, wrong), setup, ["--sensors", tmp_path / "sensors.csv"]


@pytest.mark.parametrize(
    ("stream", "faults"),
    [
        pytest.param("orders", WORKER_FAULTS + SERVER_FAULTS, id="orders"),
        pytest.param("traffic", ["kill", "join", "kill"], id="traffic"),
        long("orders", LONG),
        long("traffic", LONG),
    ],
)
def test_on_kafka_and_redis(stream, faults, job, request, start_server, embedded_settings, environment_of, receiver):
    frame, setup, flags = job
    kafka, server = start_server(Kafka) if "restart_kafka" in faults else None, start_server(Redis)
    calm = changed(embedded_settings, kafka=kafka.address if kafka else request.getfixturevalue("kafka_servers"))
    route = {"webhook": receiver.url, "secret": SECRET, "stale_after_s": 1e10}
    settings = changed(calm, state=server.url, session_s=1.5, routes=[route])
    chaos = Chaos(
        settings,
        ["consume", stream, *flags],
        environment_of(settings),
        request.getfixturevalue("tmp_path"),
        kafka,
        server,
    )
    chaos.run(messy(frame, stream, setup.sensors, settings.partitions), faults, workers=2 if len(faults) > 3 else 1)
    disturbed, delivered = outcome(settings, stream), [alert for _, alert in topic(settings, "alerts")]

    alerts = []
    drain(calm, stream, setup, on_alerts=alerts.extend)  # the same log, ticks and all, into an empty store
    expected = distinct(map(msgspec.json.encode, alerts))
    assert disturbed == outcome(calm, stream)
    assert distinct(delivered) == expected
    assert distinct(map(msgspec.json.encode, receiver.accepted)) == expected
    check_and_tell(chaos, disturbed, expected, delivered)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize(
    ("stream", "faults"),
    [
        pytest.param("orders", ["kill", "fill_disk", "kill", "kill"], id="orders"),
        long("orders", [*["kill"] * 20, "fill_disk"] * 5),
    ],
)
def test_embedded(stream, faults, job, embedded_settings, environment_of, tmp_path):
    frame, setup, flags = job
    chaos = Chaos(embedded_settings, ["consume", stream, *flags], environment_of(embedded_settings), tmp_path)
    chaos.keep_log()
    chaos.run(messy(frame, stream, SensorMap(), embedded_settings.partitions), faults, workers=1)

    calm, alerts = changed(embedded_settings, state=str(tmp_path / "calm.db")), []
    with open_publisher(calm, stream) as publisher:
        chaos.copy_log(publisher)
    drain(calm, stream, setup, on_alerts=alerts.extend)
    disturbed, expected = outcome(embedded_settings, stream), distinct(map(msgspec.json.encode, alerts))
    assert disturbed == outcome(calm, stream)
    assert distinct(chaos.printed_alerts()) == expected
    check_and_tell(chaos, disturbed, expected, chaos.printed_alerts())


def check_and_tell(chaos, disturbed, expected, delivered):
    counts = disturbed["counts"]
    assert sum(counts.values()) == chaos.sent
    assert counts["rejected"] == len(disturbed["rejects"])
    assert min(counts["duplicate"] + counts["late"], counts["rejected"], len(expected)) > 0
    print(
        f"\n{dict(chaos.faults)}: {chaos.sent} events, {counts}; {len(expected)} alerts in {len(delivered)} deliveries"
    )
