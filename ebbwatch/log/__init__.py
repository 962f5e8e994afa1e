"""The log that events travel in: one port, on Kafka and on SQLite."""
