"""A seeded run of `ebbwatch consume` processes under faults, and its comparison with an undisturbed run."""

import json
import os
import random
import resource
import signal
import time
from collections import Counter
from contextlib import contextmanager

import msgspec
import numpy as np
import redis

from ebbwatch.consumers.rejects import read_rejects
from ebbwatch.events.sensors import partitions_of
from ebbwatch.events.stream import STREAMS
from ebbwatch.log import open_publisher
from ebbwatch.state import open_store, queries
from ebbwatch.state.changelog import Changelog, digest
from ebbwatch.state.registry import Registry
from tests.consumers import forked
from tests.support import until

SEED = int(os.environ.get("FAULT_SEED", 0))
SLICES = 12  # of the events that are sent around each fault, so that it meets a worker that is busy
POISON = [b"\xff\xfe", b"[]", b'{"timestamp": "2024', b'{"timestamp": 1700000000, "amount": NaN}']


def messy(frame, stream, sensors, partitions):
    """A frame's events as partition and message, with repeats, poison and strays among them."""
    chance = random.Random(SEED)
    homes = partitions_of(STREAMS[stream].of_frame(frame).key, sensors, partitions).tolist()
    messages = []
    for home, message in zip(homes, frame.write_ndjson().encode().splitlines(), strict=True):
        messages.append((home, message))
        if (luck := chance.random()) < 0.02:
            messages.append(chance.choice(messages[-50:]))
        elif luck < 0.024:
            messages.append(((home + 1) % partitions, chance.choice([message, *POISON])))
    return messages


def outcome(settings, stream):
    """All that must not depend on faults, but for the alerts."""
    with open_store(settings) as store:
        rows = map(json.loads, queries.whole_view(store, stream, "scores").values())
        return {
            "state": [
                digest(Changelog(store.read(partition_id).log).state)
                for partition_id in Registry(store).partition_ids(stream)
            ],
            "counts": queries.total_counts(queries.read_metadata(store, stream)),
            "open": [metadata.open_alerts for metadata in queries.read_metadata(store, stream)],
            "books": {row["customer_id"]: (row["orders"], row["net_spend"]) for row in rows},
            "rejects": read_rejects(settings),
        }


def distinct(alerts):
    return [json.loads(each) for each in sorted({json.dumps(json.loads(alert), sort_keys=True) for alert in alerts})]


class Chaos:
    def __init__(self, settings, arguments, environment, folder, kafka=None, redis_server=None):
        self.settings, self.stream, self._arguments = settings, arguments[1], arguments
        self._environment, self._folder, self._kafka, self._redis = environment, folder, kafka, redis_server
        self.chance, self.workers, self.sent, self.faults = random.Random(SEED), [], 0, Counter()
        self._started = 0

    def run(self, messages, faults, workers):
        """Send the messages, with each fault at a random moment in its share of them. Ends with a drain."""
        try:
            with open_publisher(self.settings, self.stream) as self._publisher:
                for _ in range(workers):
                    self.join()
                for fault, share in zip(faults, np.array_split(np.arange(len(messages)), len(faults)), strict=True):
                    self._await_work()
                    moment = self.chance.randrange(SLICES)
                    for number, rows in enumerate(np.array_split(share, SLICES)):
                        self._send([messages[row] for row in rows])
                        time.sleep(self.chance.uniform(0, 0.03))
                        if number == moment:
                            getattr(self, fault)()
                            self.faults[fault] += 1
            while self.workers:
                self.leave()
            last = self._start("--drain")
            last.join()
            assert last.exitcode == 0, self.said(".err")
        finally:
            for worker in self.workers:
                worker.kill()
        assert "Traceback" not in self.said(".err")

    def said(self, suffix):
        return "".join(path.read_text() for path in sorted(self._folder.glob(f"worker-*{suffix}")))

    def printed_alerts(self):
        """A kill may cut a line short."""
        return [line for path in self._folder.glob("worker-*.out") for line in path.read_text().split("\n")[:-1]]

    def keep_log(self):
        """The inbox drops what is committed. Keep a copy, ticks and all, for the undisturbed run."""
        with open_store(self.settings) as store:
            store.query("CREATE TABLE kept AS SELECT * FROM inbox")
            copy = "INSERT INTO kept VALUES (new.shard, new.next_offset, new.arrived_ms, new.messages)"
            store.query(f"CREATE TRIGGER keep AFTER INSERT ON inbox BEGIN {copy}; END")

    def copy_log(self, publisher):
        with open_store(self.settings) as store:
            runs = store.query("SELECT shard, messages FROM kept ORDER BY rowid")
        messages = [
            (int(partition_id.rpartition(":")[2]), each)
            for partition_id, run in runs
            for each in msgspec.msgpack.decode(run)
        ]
        publisher.send([home for home, _ in messages], [], [value for _, value in messages])

    def join(self):
        self.workers.append(self._start())

    def leave(self):
        worker = self._pick()
        until(lambda: "Metrics are at" in worker.log.with_suffix(".err").read_text() if worker.is_alive() else True)
        worker.terminate()
        worker.join()
        assert worker.exitcode == 0, self.said(".err")

    def kill(self):
        worker = self._pick()
        assert worker.is_alive(), self.said(".err")
        worker.kill()
        worker.join()
        self.join()

    def pause(self):
        """Every worker sleeps until a new one has taken all the partitions, then wakes believing it owns them."""
        sleepers, before = self.workers[:], self._epochs()
        for worker in sleepers:
            os.kill(worker.pid, signal.SIGSTOP)
        self.join()
        until(lambda: all(now > then for now, then in zip(self._epochs(), before, strict=True)))
        for worker in sleepers:
            os.kill(worker.pid, signal.SIGCONT)

    def restart_kafka(self):
        self._publisher.flush()
        self._kafka.kill()
        time.sleep(self.settings.session_s)
        self._kafka.start()

    def restart_redis(self):
        self._redis.kill()
        self._redis.start()

    def roll_redis_back(self):
        """As after a failover to a replica that lagged: the latest transactions are lost."""
        self._redis.kill()
        appended = max(self._redis.folder.rglob("*.incr.aof"), key=lambda path: path.stat().st_mtime)
        written = appended.read_bytes()
        kept, last, _ = written[: int(len(written) * self.chance.uniform(0.3, 0.9))].rpartition(b"$4\r\nEXEC\r\n")
        appended.write_bytes(kept + last)
        self._redis.start()

    def fill_redis(self):
        client = redis.Redis.from_url(self._redis.url)
        with self._until_a_complaint("maxmemory"):
            client.config_set("maxmemory", 1)
        client.config_set("maxmemory", 0)

    def fill_disk(self):
        """A limit on the size of files refuses writes as a full disk does, and needs no root."""
        (worker,), unlimited = self.workers, resource.RLIM_INFINITY
        room_for_its_log = worker.log.with_suffix(".err").stat().st_size + 2000
        with self._until_a_complaint("free space"):
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (room_for_its_log, unlimited))
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    @contextmanager
    def _until_a_complaint(self, words):
        before = self.said(".err").count(words)
        yield
        until(lambda: self._send([(0, b"poke")]) or self.said(".err").count(words) > before)

    def _await_work(self):
        def caught_up():
            assert all(worker.is_alive() for worker in self.workers), self.said(".err")
            with open_store(self.settings) as store:
                partitions_metadata = queries.read_metadata(store, self.stream)
            return (
                any(metadata.counts for metadata in partitions_metadata)
                and sum(queries.total_counts(partitions_metadata).values()) >= self.sent
            )

        until(caught_up)

    def _send(self, messages):
        self._publisher.send([home for home, _ in messages], [None] * len(messages), [value for _, value in messages])
        self.sent += len(messages)

    def _epochs(self):
        with open_store(self.settings) as store:
            return [metadata.epoch for metadata in store.checkpoints(Registry(store).partition_ids(self.stream))]

    def _pick(self):
        return self.workers.pop(self.chance.randrange(len(self.workers)))

    def _start(self, *more):
        self._started += 1
        log = self._folder / f"worker-{self._started:03}"
        log.with_suffix(".err").touch()
        worker = forked.start([*self._arguments, *more], self._environment, log)
        worker.log = log
        return worker
