from contextlib import closing
from unittest import mock

from ebbwatch.log.kafka import KafkaReader
from tests.support import send, until


def test_the_client_is_given_only_numbered_offsets(live_settings):
    """A seek races with the client's look-up of "the end", and when it loses, events are skipped."""
    send(live_settings, ["a"] * 3)
    given, park = [], KafkaReader._given

    def watched(source, consumer, partitions):
        park(source, spy := mock.Mock(wraps=consumer), partitions)
        given.extend(each.offset for each in spy.incremental_assign.call_args.args[0])

    with mock.patch.object(KafkaReader, "_given", watched), closing(KafkaReader(live_settings, "orders")) as source:
        until(lambda: source.poll(0.1) is not None and source.joined)
        assert sorted(given) == [0, 0, 0, 3]
        for partition in source.assigned:
            source.seek(partition, -1)
        assert len(until(lambda: [value for batch in source.poll(0.1) for value in batch.values])) == 3
