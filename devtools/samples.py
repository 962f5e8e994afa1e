"""Saves what this release writes, so that tests can show that later releases still read it.

    python -m devtools.samples

Run it once for each new format version, and keep the earlier archives for as long as their format is supported.
"""

import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from devtools.servers import Redis
from ebbwatch.engine.engine import Engine
from ebbwatch.engine.processor import Setup
from ebbwatch.events.stream import STREAMS
from ebbwatch.events.times import DAY, now_ms, to_ms
from ebbwatch.log.port import Messages
from ebbwatch.models import folder
from ebbwatch.models.folder import Model
from ebbwatch.settings import Settings
from ebbwatch.state import metadata, open_store
from ebbwatch.state.store import PartitionId, Store

ARCHIVES = Path(__file__).resolve().parent.parent / "tests/samples"
START_MS = to_ms("2024-03-04")


def go_on(store: Store, stream: str, messages: list[bytes], model: Model | None = None) -> dict[str, Any]:
    """Feed a stream of one partition, and give the results that do not hang on the last digits of a score."""
    engine = Engine(STREAMS[stream].processor(), store, Setup(model), 1)
    offset = max(engine.claim(0), 0)
    end = offset + len(messages)
    arrivals_ms = np.full(len(messages), START_MS + offset if stream == "records" else now_ms())  # a record's time
    alerts = engine.step([Messages(stream, 0, messages, range(offset, end), arrivals_ms, end)]).alerts
    while engine.stale:
        engine.step(flushing=True)
    rows = [
        json.loads(row) for view in ("scores", "sensors") for row in store.view(PartitionId(stream, 0), view).values()
    ]
    exact = ("customer_id", "orders", "net_spend", "segment", "sensor_id", "health", "last_time", "id", "prediction")
    return {
        "model": engine.owned[0].metadata.model,
        "counts": engine.owned[0].metadata.counts,
        "alerts": [[alert.id, alert.status] for alert in alerts],
        "rows": sorted(json.dumps([row[name] for name in exact if name in row]) for row in rows),
    }


def restore_redis(client: Any, saved: bytes) -> None:
    for command in msgspec.msgpack.decode(saved):
        client.execute_command(*command)


def _redis_commands(client: Any) -> Iterator[list[Any]]:
    """Plain commands, because DUMP's format is tied to a version of Redis."""
    for key in sorted(client.keys()):
        kind = client.type(key)
        if kind == b"hash":
            yield from (["HSET", key, *field] for field in client.hgetall(key).items())
        elif kind == b"list":
            yield ["RPUSH", key, *client.lrange(key, 0, -1)]
        elif kind == b"zset":
            yield from (["ZADD", key, rank, member] for member, rank in client.zrange(key, 0, -1, withscores=True))
        else:
            yield from (["XADD", key, number, "letter", fields[b"letter"]] for number, fields in client.xrange(key))


def _streams() -> Iterator[tuple[str, Model, pl.DataFrame]]:
    from ebbwatch.demo.records import simulate_records
    from ebbwatch.demo.roads import simulate_roads
    from ebbwatch.demo.shop import simulate_shop
    from ebbwatch.offline.customers.training import train as train_customers
    from ebbwatch.offline.tables.train import train_table
    from ebbwatch.offline.traffic.train import train as train_traffic

    roads = simulate_roads(START_MS, 8, sensors_per_road=3, interval_s=300)
    readings = roads.readings.filter(pl.col("timestamp").dt.epoch("ms") >= START_MS + 6 * DAY)
    yield "traffic", train_traffic(roads.readings, None, roads.sensors, roads.incidents, quick=True), readings
    orders = simulate_shop(START_MS, 500, customers=150).orders
    yield "orders", train_customers(orders, quick=True), orders
    records = simulate_records(400)
    yield "records", train_table(records, "churned", algorithm="decision-tree"), records.drop("churned")


def save() -> Path:
    ARCHIVES.mkdir(exist_ok=True)
    path = ARCHIVES / f"state-{metadata.FORMAT}-model-{folder.FORMAT}.zip"
    with (
        tempfile.TemporaryDirectory() as scratch,
        Redis(Path(scratch)) as server,
        zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive,
    ):
        file, later = Path(scratch, "state.db"), {}
        with open_store(Settings(state=server.url, namespace="ebbwatch")) as on_redis:
            with open_store(Settings(state=str(file), namespace="ebbwatch")) as on_sqlite:
                for stream, model, frame in _streams():
                    messages = frame.write_ndjson().encode().splitlines()
                    cut = len(messages) * 2 // 3
                    later[stream] = messages[cut - 20 :]  # the first few are repeats
                    for store in (on_redis, on_sqlite):
                        go_on(store, stream, messages[:cut], model)
                    for name, content in model.files.items():
                        archive.writestr(f"models/{stream}/{name}", content)
            archive.write(file, "state.db")
            archive.writestr("redis.msgpack", msgspec.msgpack.encode(list(_redis_commands(on_redis.client))))
            for stream, messages in later.items():
                archive.writestr(f"{stream}.jsonl", b"\n".join(messages))
                archive.writestr(f"{stream}.expected.json", json.dumps(go_on(on_redis, stream, messages)))
    return path


if __name__ == "__main__":
    print(save())
