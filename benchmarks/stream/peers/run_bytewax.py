"""State in memory, with recovery off."""

import gc

import bytewax.operators as op
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.run import cli_main
from job import JOB, KAFKA_TUNING, PLAN, decode_all, finish


class Fold(op.StatefulBatchLogic):
    def __init__(self, state):
        self.state = state or {}

    def on_batch(self, events):
        get, put = self.state.get, self.state.__setitem__
        return [JOB.fold(event, get, put) for event in events], self.RETAIN

    def snapshot(self):
        return None


def keyed(messages):
    return [(JOB.key(event), event) for event in decode_all([message.value for message in messages])]


def alerts(results):
    return [KafkaSinkMessage(key.encode(), value) for key, value in finish([row for _, row in results])]


flow = Dataflow("peer")
source = KafkaSource([PLAN["kafka"]], [PLAN["topic"]], add_config=KAFKA_TUNING, batch_size=1_000)
events = op.flat_map_batch("decode", op.input("read", flow, source), keyed)
scored = op.flat_map_batch("score", op.stateful_batch("fold", events, Fold), alerts)
op.output("alert", scored, KafkaSink([PLAN["kafka"]], PLAN["alerts"]))
gc.disable()
cli_main(flow)
