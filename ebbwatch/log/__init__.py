"""The log that events travel in: one port, on Kafka and on SQLite."""

from ebbwatch.log.port import Log, Publisher
from ebbwatch.settings import Settings
from ebbwatch.state.store import Store


def open_log(settings: Settings, store: Store | None = None) -> Log:
    """The embedded log lies in the store. Without `store` it can only be published to."""
    if settings.kafka:
        from ebbwatch.log.kafka import KafkaLog

        return KafkaLog(settings)

    from ebbwatch.log.local import LocalLog

    return LocalLog(settings, store)


def open_publisher(settings: Settings, topic: str) -> Publisher:
    return open_log(settings).publisher(topic)
