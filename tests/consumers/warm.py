"""Imported by the fork server: loads what a consumer needs, and starts no thread."""

import json

import confluent_kafka.admin  # noqa: F401
import redis  # noqa: F401

import ebbwatch.cli
import ebbwatch.consumers.endpoint  # noqa: F401
from ebbwatch.engine.processor import Setup
from ebbwatch.engine.replay import replay
from ebbwatch.events.stream import STREAMS

_EVENT = {"timestamp": "2024-03-04T12:00:00Z", "customer_id": "a", "amount": 1, "sensor_id": "a", "flow": 1}

for kind in (STREAMS[name].processor() for name in ("orders", "traffic")):
    for partition in replay(kind, Setup(), kind.stream.decode([json.dumps(_EVENT).encode()] * 20).events).partitions:
        partition.processor.refresh(partition.watermark.now)
