"""The client that an application embeds, to send events as they happen."""

import atexit
import threading
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Self
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec

from ebbwatch.errors import EbbwatchError, UnavailableError
from ebbwatch.events.sensors import SensorMap
from ebbwatch.events.stream import STREAMS, Stream
from ebbwatch.events.texts import Texts
from ebbwatch.log import open_publisher
from ebbwatch.log.cluster import create_topic, kafka_python_config, unreachable
from ebbwatch.log.port import Publisher
from ebbwatch.producers.routing import FollowedMap, as_sent, publish
from ebbwatch.settings import Settings, load_settings

Id = str | int | UUID
Timestamp = datetime | str | float  # RFC 3339 as text, or seconds or milliseconds since 1970
Number = float | Decimal


class InvalidEventError(EbbwatchError, ValueError):
    """The event was not sent, because it is not well formed."""


class DeliveryError(UnavailableError):
    """Kafka did not confirm some events. `events` holds each as (stream, fields), for `Client.send`."""

    def __init__(self, message: str, events: list[tuple[str, dict[str, Any]]]) -> None:
        super().__init__(message)
        self.events = events


class Client:
    """Validates, keys and sends events. Safe to share between threads.

    Sending does not wait for Kafka. A failed delivery is raised by the next `send`, `flush` or `close`.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        kafka: str | None = None,
        namespace: str | None = None,
        sensors: SensorMap | str | Path | None = None,
        timeout_s: float = 30,
    ) -> None:
        """Settings that are not given come from EBBWATCH_* and ebbwatch.toml. `sensors` is the consumers' map."""
        chosen = settings.model_dump(exclude_unset=True) if settings else {}
        flags = {name: value for name, value in {"kafka": kafka, "namespace": namespace}.items() if value}
        self._settings = load_settings(**chosen | flags) if flags or not settings else settings
        if isinstance(sensors, str | Path):
            from ebbwatch.events.files import read_sensors

            sensors = read_sensors(sensors)
        self._given_sensors = sensors
        self._maps: dict[str, FollowedMap] = {}  # of each stream that is open
        self._publishers: dict[str, Publisher] = {}
        self._failures: deque[tuple[str, bytes, Exception]] = deque()  # the producer's own thread adds to it
        self._lock = threading.Lock()
        self._closed = False
        self._producer: Any = self._connect(timeout_s) if self._settings.kafka else None
        atexit.register(self.close)

    def send_order(
        self,
        customer_id: Id | None,
        amount: Number | str,
        *,
        order_id: Id | None = None,
        timestamp: Timestamp | None = None,
        currency: str | None = None,
        refund_id: Id | None = None,
        updated_at: Timestamp | None = None,
    ) -> None:
        """A negative amount is a refund, and None is a guest. With an `order_id`, a repeat counts once."""
        ids = {"customer_id": customer_id, "order_id": order_id, "refund_id": refund_id}
        times = {"timestamp": _or_now(timestamp), "updated_at": updated_at}
        self.send("orders", {**ids, **times, "amount": amount, "currency": currency})

    def send_reading(
        self,
        sensor_id: Id,
        *,
        timestamp: Timestamp | None = None,
        flow: Number | None = None,
        speed: Number | None = None,
        occupancy: Number | None = None,
        density: Number | None = None,
        travel_time: Number | None = None,
    ) -> None:
        """Vehicles in the interval, km/h, percent, vehicles a kilometre, and seconds."""
        measures = {
            "flow": flow,
            "speed": speed,
            "occupancy": occupancy,
            "density": density,
            "travel_time": travel_time,
        }
        self.send("traffic", {"sensor_id": sensor_id, "timestamp": _or_now(timestamp), **measures})

    def send_record(self, record_id: Id, fields: Mapping[str, Any]) -> None:
        self.send("records", {**fields, "id": record_id})

    def send(self, stream: str, event: Mapping[str, Any]) -> None:
        """Send an event, in the documented format, to a stream such as traffic, orders or records."""
        if self._closed:
            raise EbbwatchError("This client is closed. Make a new one.")
        try:
            spec = STREAMS[stream]
            # With an identity, one that `DeliveryError` hands back counts once even if it did arrive.
            value = self._encode(spec, spec.identify(dict(event), uuid4().hex))
            key = spec.check(value)
        except EbbwatchError as error:
            raise InvalidEventError(str(error)) from None
        sensors = self._open(stream)
        if self._producer is None:
            with self._lock:
                publish(self._publishers[stream], stream, sensors, Texts.of([key]), [value])
        else:
            self._send_to_kafka(stream, sensors.key(key) or None, *as_sent(stream, sensors, [value]))
            self._raise_failures()

    def flush(self) -> None:
        """Wait until Kafka has confirmed every event so far, or raise DeliveryError."""
        if self._producer is not None:
            self._producer.flush()
        self._raise_failures()

    def close(self) -> None:
        """Flush, and release the connections. This also happens when the program exits."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            self.flush()
        finally:
            for connection in filter(None, [self._producer, *self._publishers.values()]):
                connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, timeout_s: float) -> Any:
        from kafka import KafkaProducer
        from kafka.errors import KafkaError

        timeout_ms = round(timeout_s * 1000)
        try:
            return KafkaProducer(
                **kafka_python_config(self._settings),
                enable_idempotence=True,
                allow_auto_create_topics=False,
                linger_ms=5,
                max_block_ms=timeout_ms,
                request_timeout_ms=timeout_ms // 2,
                delivery_timeout_ms=timeout_ms,
            )
        except (KafkaError, ValueError) as error:
            raise unreachable(self._settings, error) from None

    def _open(self, stream: str) -> SensorMap:
        with self._lock:
            if stream not in self._maps:
                if self._producer is None:
                    self._publishers[stream] = open_publisher(self._settings, stream)
                else:
                    create_topic(self._settings, stream)
                self._maps[stream] = FollowedMap(self._settings, stream, self._given_sensors)
            return self._maps[stream]()

    def _encode(self, stream: Stream[Any], event: dict[str, Any]) -> bytes:
        known = stream.schema.__struct_fields__
        fields = {name: value for name, value in event.items() if value is not None or name not in known}
        for name in known:
            moment = fields.get(name)
            if isinstance(moment, datetime) and moment.tzinfo is None:
                if not self._settings.timezone:
                    raise InvalidEventError(
                        f"{name} has no time zone. Use datetime.now(UTC), or set EBBWATCH_TIMEZONE."
                    )
                fields[name] = moment.replace(tzinfo=ZoneInfo(self._settings.timezone))
        try:
            return msgspec.json.encode(fields, enc_hook=_as_builtin)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidEventError(f"The event cannot be written as JSON: {error}.") from None

    def _send_to_kafka(self, stream: str, key: str | None, value: bytes) -> None:
        from kafka.errors import KafkaError

        try:
            sent = self._producer.send(self._settings.topic(stream), value, key and key.encode())
        except KafkaError as error:
            self._failures.append((stream, value, error))
        else:
            sent.add_errback(lambda error: self._failures.append((stream, value, error)))

    def _raise_failures(self) -> None:
        with self._lock:
            failures = [self._failures.popleft() for _ in range(len(self._failures))]
        if failures:
            cause = f"it did not confirm {len(failures):,} of the events ({failures[0][2]})"
            events = [(stream, msgspec.json.decode(value)) for stream, value, _ in failures]
            raise DeliveryError(str(unreachable(self._settings, cause)), events)


def _as_builtin(value: Any) -> Any:
    """NumPy's scalars and pandas' times."""
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "item"):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not text, a number or a time")


def _or_now(moment: Timestamp | None) -> Timestamp:
    return datetime.now(UTC) if moment is None else moment
