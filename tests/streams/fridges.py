"""A whole stream in one file: fridges report their temperature, and an alert is open while one is too warm.

A package adds it to ebbwatch in its pyproject.toml:

    [project.entry-points."ebbwatch.streams"]
    fridges = "fridges:FRIDGES"
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from msgspec import Struct

from ebbwatch.compiled import Floats, Ints
from ebbwatch.engine.processor import Effects, Outcome, Processor, Setup
from ebbwatch.events.alerts import Alert
from ebbwatch.events.columns import Events
from ebbwatch.events.fields import Fields
from ebbwatch.events.stream import Faults, Gauge, Id, Stream, Time
from ebbwatch.events.timing import READING_TIMING
from ebbwatch.state.tables import State

WARM_CELSIUS = 8
FRIDGE = np.dtype([("warm_since", "<i8")])  # 0 while it is cold


class Temperature(Struct):
    timestamp: Time
    fridge_id: Id
    celsius: float


@dataclass(frozen=True)
class Temperatures(Events):
    celsius: Floats


class FridgesStream(Stream[Temperatures]):
    name = "fridges"
    schema = Temperature
    key_fields = ("fridge_id",)
    timing = READING_TIMING
    alert_kinds = ("fridge.warm",)
    gauges: ClassVar = {"warm_fridges": Gauge("", "Fridges that are too warm.")}

    def normalise(self, fields: Fields) -> tuple[Temperatures, Faults]:
        events = Temperatures(fields.times("timestamp"), fields.ids("fridge_id"), fields.numbers("celsius"))
        return events, {"It names no fridge.": events.entity.sizes == 0, "It is too cold.": events.celsius < -273.15}

    def processor(self) -> "type[FridgesProcessor]":
        return FridgesProcessor


FRIDGES = FridgesStream()


class FridgesProcessor(Processor[Temperatures]):
    stream = FRIDGES

    def __init__(self, state: State, setup: Setup) -> None:
        super().__init__(state, setup)
        self._ids, self._fridges = state.index("ids"), state.table("fridges", FRIDGE)

    def process(self, events: Temperatures, watermark: Ints) -> Effects:
        rows, alerts = self._ids.add(events.entity), []
        self._fridges.reserve(len(self._ids))
        warm_since = self._fridges.rows["warm_since"]
        for at, (row, time, celsius) in enumerate(zip(rows, events.time, events.celsius, strict=True)):
            if (is_warm := celsius > WARM_CELSIUS) != bool(warm_since[row]):
                alert = Alert.of(
                    "fridge.warm",
                    "open" if is_warm else "resolved",
                    events.entity.text(at),
                    time_ms=time,
                    started_ms=warm_since[row] or time,
                    severity="warning",
                    score=celsius,
                    summary=f"It is at {celsius:g} °C.",
                    evidence={},
                )
                alerts.append(alert)
                warm_since[row], self._fridges.dirty[row] = time if is_warm else 0, True
        return Effects(alerts, np.full(len(events), Outcome.APPLIED, np.uint8))

    def gauges(self, watermark: int) -> dict[str, dict[str, float]]:
        return {"warm_fridges": {"total": float(np.count_nonzero(self._fridges.rows["warm_since"]))}}
