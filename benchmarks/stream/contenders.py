"""Starting each contender as a process of its own, on a topic that is already there."""

import hashlib
import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import redis
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks.stream.workloads import Workload
from devtools.programs import CACHE
from ebbwatch.consumers.service import tuned_interpreter
from ebbwatch.log.kafka import CHUNK_MESSAGES, CONSUMER_CONFIG
from ebbwatch.settings import Settings
from ebbwatch.state import open_store, queries
from ebbwatch.state.store import PartitionId

PEERS = ("bytewax", "quix", "pathway")
PEER_FILES = Path(__file__).with_name("peers")
PEER_SECONDS = 15  # a peer is judged on what it has done by then, while its state is still small


@dataclass(frozen=True)
class Run:
    events: int
    seconds: float
    cpu_seconds: float


def start_ebbwatch(settings: Settings, workload: Workload, *flags: str) -> subprocess.Popen[str]:
    servers = ["--kafka", str(settings.kafka), "--state", settings.state, "--namespace", settings.namespace]
    command = [sys.executable, "-m", "ebbwatch", "consume", workload.stream, *workload.flags, *servers, *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=workload.folder, text=True)


def start_peer(name: str, settings: Settings, workload: Workload, **plan: float) -> subprocess.Popen[str]:
    given = {
        "name": f"{name}-{uuid.uuid4().hex[:8]}",
        "stream": workload.stream,
        "kafka": settings.kafka,
        "redis": settings.state,
        "topic": settings.topic(workload.stream),
        "alerts": settings.topic("alerts"),
        "models": str(workload.folder),
    }
    command = [str(peer_python(name)), str(PEER_FILES / f"run_{name}.py"), json.dumps(given | plan)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=workload.folder, text=True)


def peer_python(name: str) -> Path:
    """Each peer has an environment of its own, made once."""
    pins = [PEER_FILES / "common.txt", PEER_FILES / f"{name}.txt"]
    folder = CACHE / f"{name}-{hashlib.sha256(b''.join(map(Path.read_bytes, pins))).hexdigest()[:12]}"
    if not (folder / "installed").exists():
        print(f"Installing {name} into {folder}", file=sys.stderr)
        install = [str(folder / "bin/pip"), "install", "--quiet", "--no-compile", *(f"-r{path}" for path in pins)]
        for command in [sys.executable, "-m", "venv", str(folder)], install:
            subprocess.run(command, stdout=sys.stderr, check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def drain(name: str, settings: Settings, workload: Workload) -> Run:
    """One contender's run over the whole topic, from empty state. Redis's CPU time is counted too."""
    server = redis.Redis.from_url(settings.state)
    server.flushall()
    before = _cpu_seconds(server)
    if name == "limit":
        run = _drain_only(settings, workload)
    elif name == "ebbwatch":
        run = _drain_with_ebbwatch(settings, workload)
    else:
        plan = {"events": len(workload.events), "most_seconds": PEER_SECONDS, "batch_ms": 1_000}
        output, _ = start_peer(name, settings, workload, **plan).communicate(timeout=30 * PEER_SECONDS)
        run = Run(**json.loads(output.splitlines()[-1]))
    return Run(run.events, run.seconds, run.cpu_seconds + _cpu_seconds(server) - before)


def _drain_with_ebbwatch(settings: Settings, workload: Workload) -> Run:
    """From its first claim of a partition until it exits, with every score written and every alert delivered."""
    process = start_ebbwatch(settings, workload, "--drain")
    with open_store(settings) as store:
        while process.poll() is None and not store.checkpoints([PartitionId(workload.stream, 0)])[0].epoch:
            time.sleep(0.005)
        started = time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        counts = queries.total_counts(queries.read_metadata(store, workload.stream))
    if status or counts["rejected"] or sum(counts.values()) != len(workload.events):
        sys.exit(f"ebbwatch did not take all {len(workload.events):,} events: {counts}")
    return Run(len(workload.events), seconds, usage.ru_utime + usage.ru_stime)


@tuned_interpreter()
def _drain_only(settings: Settings, workload: Workload) -> Run:
    config = CONSUMER_CONFIG | {"bootstrap.servers": settings.kafka, "group.id": "limit", "enable.partition.eof": False}
    consumer, topic = Consumer(config), settings.topic(workload.stream)
    consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(settings.partitions)])
    events = len(consumer.consume(1, 60))
    started, cpu_started = time.perf_counter(), time.process_time()
    while events < len(workload.events):
        events += len(consumer.consume(CHUNK_MESSAGES, 0.01))
    run = Run(events, time.perf_counter() - started, time.process_time() - cpu_started)
    consumer.close()
    return run


def _cpu_seconds(server: redis.Redis) -> float:
    return sum(seconds for name, seconds in server.info("cpu").items() if "main_thread" not in name)
