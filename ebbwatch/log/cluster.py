"""Reaching Kafka: one block of settings for both clients, and the topics."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.stream import STREAMS
from ebbwatch.settings import Settings

CONNECT_SECONDS = 6

# Compaction keeps the latest value of each key. The lag bounds how long an erased one stays on the brokers' disks.
COMPACTED = {"cleanup.policy": "compact", "max.compaction.lag.ms": str(24 * 3600 * 1000)}
# An event may not be dated later than its arrival, and only the broker can be trusted to say when that was.
STAMP_SETTING, BROKERS_STAMP = "message.timestamp.type", "LogAppendTime"
TOPIC_CONFIGS = {"rejects": COMPACTED, "scores": COMPACTED}
ONE_PARTITION = ("alerts", "rejects")

Answer = TypeVar("Answer")

# The clients report every retry. What matters reaches the user as an error of ours.
_client_log = logging.getLogger("kafka")
_client_log.addHandler(logging.NullHandler())


def confluent_config(settings: Settings) -> dict[str, Any]:
    common: dict[str, Any] = {"bootstrap.servers": settings.kafka, "client.id": "ebbwatch", "logger": _client_log}
    common["reconnect.backoff.ms"] = 20  # a new client waits half of this before it connects; it doubles at each retry
    return common | {name: value for name, _, value in _security(settings)}


def kafka_python_config(settings: Settings) -> dict[str, Any]:
    servers = (settings.kafka or "").split(",")
    common = {"bootstrap_servers": servers, "client_id": "ebbwatch", "bootstrap_timeout_ms": CONNECT_SECONDS * 1000}
    return common | {name: value for _, name, value in _security(settings)}


def _security(settings: Settings) -> list[tuple[str, str, str]]:
    """Each option's name in confluent-kafka, its name in kafka-python, and its value."""
    files = settings.kafka_ca_file, settings.kafka_cert_file, settings.kafka_key_file
    for file in filter(None, files):
        if not Path(file).is_file():
            raise EbbwatchError(f"There is no file {file}. Check EBBWATCH_KAFKA_CA_FILE, _CERT_FILE and _KEY_FILE.")
    sasl = settings.kafka_username
    tls = any([sasl, *files]) if settings.kafka_tls is None else settings.kafka_tls
    options = [
        ("security.protocol", "security_protocol", ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT")),
        ("ssl.ca.location", "ssl_cafile", settings.kafka_ca_file),
        ("ssl.certificate.location", "ssl_certfile", settings.kafka_cert_file),
        ("ssl.key.location", "ssl_keyfile", settings.kafka_key_file),
        ("ssl.key.password", "ssl_password", settings.kafka_key_password),
        ("sasl.mechanism", "sasl_mechanism", sasl and settings.kafka_sasl_mechanism),
        ("sasl.username", "sasl_plain_username", sasl),
        ("sasl.password", "sasl_plain_password", settings.kafka_password),
    ]
    return [(confluent, python, value) for confluent, python, value in options if value]


def unreachable(settings: Settings, cause: object) -> UnavailableError:
    return UnavailableError(
        f"Cannot use Kafka at {settings.kafka}: {cause}. Check that it is running, and check EBBWATCH_KAFKA."
    )


class Cluster:
    """Questions to the brokers. Safe to share between threads."""

    def __init__(self, settings: Settings) -> None:
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AdminClient

        self._settings = settings
        self._complaints: dict[str, str] = {}  # by the client's name for the error
        complaints = self._complaints  # the callback must not hold `self`, or the client's threads would outlive it
        on_error: dict[str, Any] = {"error_cb": lambda error: complaints.update({error.name(): error.str()})}
        try:
            self._admin = AdminClient(confluent_config(settings) | on_error)
        except KafkaException as error:
            raise EbbwatchError(f"Correct the EBBWATCH_KAFKA_* settings: {error.args[0].str()}") from None

    def partition_counts(self) -> dict[str, int]:
        """Of all topics: asking for one by name would let the broker create it with its own number of partitions."""
        topics = self._ask(lambda: self._admin.list_topics(timeout=CONNECT_SECONDS / 2).topics)
        return {name: len(topic.partitions) for name, topic in topics.items()}

    def describe(self, topic: str) -> tuple[str, int]:
        """The topic's id and its number of partitions."""
        from confluent_kafka import TopicCollection

        found = self._ask(lambda: self._admin.describe_topics(TopicCollection([topic]), **_PATIENCE)[topic].result())
        return str(found.topic_id), len(found.partitions)

    def offsets(self, topic: str, partitions: int, at_end: bool) -> dict[int, int]:
        """Where each partition starts, or where it ends for a reader that skips unfinished transactions."""
        from confluent_kafka import IsolationLevel, TopicPartition
        from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

        spec = OffsetSpec.latest() if at_end else OffsetSpec.earliest()  # type: ignore[no-untyped-call]
        wanted = {TopicPartition(topic, number): spec for number in range(partitions)}

        def question() -> dict[int, int]:
            answers = self._admin.list_offsets(wanted, isolation_level=IsolationLevel.READ_COMMITTED, **_PATIENCE)
            return {place.partition: answer.result().offset for place, answer in answers.items()}

        return self._ask(question)

    def topic_config(self, topic: str) -> dict[str, str]:
        from confluent_kafka.admin import ConfigResource  # type: ignore[attr-defined]

        resource = ConfigResource("topic", topic)
        entries = self._ask(lambda: self._admin.describe_configs([resource], **_PATIENCE)[resource].result())
        return {name: entry.value for name, entry in entries.items()}

    def stamp_on_arrival(self, topic: str) -> str | None:
        """Have the broker stamp the topic's messages from now on. Returns what to tell the user if it will not."""
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource  # type: ignore[attr-defined]

        entry = ConfigEntry(STAMP_SETTING, BROKERS_STAMP, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        try:
            config = self._admin.describe_configs([resource], **_PATIENCE)[resource].result()
            if config[STAMP_SETTING].value != BROKERS_STAMP:
                self._admin.incremental_alter_configs([resource], **_PATIENCE)[resource].result()
        except KafkaException as error:
            return f"{senders_stamp(topic)} Kafka would not let ebbwatch do it: {error.args[0].str()}"
        return None

    def replication(self, topic: str) -> tuple[int, int]:
        """The fewest copies of any partition, and the number of brokers."""
        cluster = self._ask(lambda: self._admin.list_topics(timeout=CONNECT_SECONDS / 2))
        return min(len(each.replicas) for each in cluster.topics[topic].partitions.values()), len(cluster.brokers)

    def _ask(self, question: Callable[[], Answer]) -> Answer:
        """Tries again for a few seconds, as a new topic or a restarted broker has no leaders at first."""
        from confluent_kafka import KafkaException

        deadline = time.monotonic() + CONNECT_SECONDS
        while True:
            try:
                answer = question()
            except KafkaException as error:
                self._admin.poll(0)
                if self._complaints.pop("_AUTHENTICATION", None):
                    raise EbbwatchError(
                        f"Kafka at {self._settings.kafka} refused the login. Check EBBWATCH_KAFKA_USERNAME, "
                        "_PASSWORD and _SASL_MECHANISM."
                    ) from None
                if time.monotonic() >= deadline:
                    cause = self._complaints.get("_SSL") or self._complaints.get("_TRANSPORT") or error.args[0].str()
                    raise unreachable(self._settings, cause.partition(" (after ")[0]) from None
                time.sleep(0.1)
            else:
                self._admin.poll(0)
                self._complaints.clear()
                return answer


_PATIENCE: dict[str, Any] = {"request_timeout": CONNECT_SECONDS}


def senders_stamp(topic: str) -> str:
    return (
        f"While senders stamp the messages of {topic}, a rebuild may take in an event that was rejected as dated "
        f"ahead. Set {STAMP_SETTING}={BROKERS_STAMP} on it."
    )


def scan_topic(settings: Settings, name: str, offsets: Mapping[int, int]) -> Iterator[Any]:
    """The messages of NAMESPACE.name, from an offset in some partitions to their ends."""
    from confluent_kafka import Consumer, KafkaError, TopicPartition

    topic, unread = settings.topic(name), set(offsets)
    options = {"group.id": topic, "enable.auto.commit": False, "enable.partition.eof": True}
    options |= {"fetch.wait.max.ms": 10, "auto.offset.reset": "earliest"}
    with closing(Consumer(confluent_config(settings) | options)) as consumer:
        consumer.assign([TopicPartition(topic, *position) for position in offsets.items()])
        heard_at = time.monotonic()
        while unread:
            for message in consumer.consume(10_000, 0.02):
                if not (error := message.error()):
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
                else:
                    raise unreachable(settings, error.str())
                heard_at = time.monotonic()
            if time.monotonic() - heard_at > 5 * CONNECT_SECONDS:
                raise unreachable(settings, f"{topic} cannot be read")


def topic_partitions(settings: Settings, name: str) -> int:
    """Of NAMESPACE.name; 0 if there is no such topic."""
    return Cluster(settings).partition_counts().get(settings.topic(name), 0)


def ensure_topic(settings: Settings, name: str, partitions: int | None = None, **topic_config: str) -> int:
    """Create NAMESPACE.name unless it exists. Returns its number of partitions."""
    return topic_partitions(settings, name) or create_topic(settings, name, partitions, **topic_config)


def create_topic(settings: Settings, name: str, partitions: int | None = None, **topic_config: str) -> int:
    """As `ensure_topic`, but slower, and in pure Python: an application that sends events needs no other client."""
    from kafka import KafkaAdminClient
    from kafka.errors import KafkaError, KafkaTimeoutError, TopicAlreadyExistsError

    topic, partitions = settings.topic(name), partitions or (1 if name in ONE_PARTITION else settings.partitions)
    config = ({STAMP_SETTING: BROKERS_STAMP} if name in STREAMS else TOPIC_CONFIGS.get(name, {})) | topic_config
    try:
        with KafkaAdminClient(**kafka_python_config(settings)) as admin:
            try:
                layout = {"num_partitions": partitions, "replication_factor": -1, "configs": config}
                if topic not in admin.list_topics():  # a user may have no right to create one that exists
                    admin.create_topics({topic: layout}, wait_for_metadata=True)
            except TopicAlreadyExistsError:  # another process was quicker
                admin.wait_for_topics([topic])
            return len(admin.describe_topics([topic])[0]["partitions"])
    except KafkaTimeoutError as error:
        raise unreachable(settings, error) from None
    except KafkaError as error:
        raise EbbwatchError(
            f"Kafka would not create {topic}: {error}. Create it with {partitions} partitions."
        ) from None
