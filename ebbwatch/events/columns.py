"""Batches of events as columns: the one form that processors see, whether events came from a stream or a file."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ebbwatch.compiled import Bools, Floats, Ints
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import NO_TIME

if TYPE_CHECKING:
    import polars as pl

MEASURES = ("flow", "speed", "occupancy", "density", "travel_time")
MICROS = 1_000_000
MAX_AMOUNT = 1e12


@dataclass(frozen=True)
class Events:
    time: Ints
    entity: Texts  # the sensor, customer or record id

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def key(self) -> Texts:
        """What a sender places each event by."""
        return self.entity

    @property
    def latest_time(self) -> Ints:
        """The latest of the times that each event names."""
        return self.time

    @property
    def is_history(self) -> Bools:
        """History comes in any order, so it says nothing about where the stream is."""
        return np.zeros(len(self), np.bool_)


@dataclass(frozen=True)
class Readings(Events):
    values: Floats  # a column for each of MEASURES; NaN where it was not reported

    @classmethod
    def of_frame(cls, frame: "pl.DataFrame") -> Self:
        """From `timestamp`, `sensor_id` and any of MEASURES."""
        values = np.full((len(frame), len(MEASURES)), np.nan)
        for column, measure in enumerate(MEASURES):
            if measure in frame:
                values[:, column] = frame[measure].to_numpy()
        return cls(_times(frame, "timestamp"), _texts(frame, "sensor_id"), values)


@dataclass(frozen=True)
class Orders(Events):
    """A guest's `entity` is empty."""

    amount_micros: Ints  # millionths of `currency`, negative for a refund; the ledger rounds to minor units
    order_id: Texts
    refund_id: Texts
    currency: Texts
    updated: Ints  # NO_TIME where it was not given
    history: Bools  # sent by `customers load`: fills the books and raises no alert

    @property
    def key(self) -> Texts:
        """A guest's order may go to any partition. Placed by its id, it meets its repeats."""
        return self.entity.or_else(self.order_id)

    @property
    def latest_time(self) -> Ints:
        return np.maximum(self.time, self.updated)

    @property
    def is_history(self) -> Bools:
        return self.history

    @classmethod
    def of_frame(cls, frame: "pl.DataFrame") -> Self:
        """From `timestamp`, `customer_id`, a signed `amount` and any of an order's optional fields."""
        return cls(
            _times(frame, "timestamp"),
            _texts(frame, "customer_id"),
            to_micros(frame["amount"].to_numpy()),
            _texts(frame, "order_id"),
            _texts(frame, "refund_id"),
            _texts(frame, "currency"),
            _times(frame, "updated_at"),
            frame["history"].to_numpy(writable=True) if "history" in frame else np.zeros(len(frame), np.bool_),
        )


@dataclass(frozen=True)
class Records(Events):
    fields: NDArray[Any]  # each record's JSON object, as a dict; the model says which keys matter


def to_micros(amounts: Floats) -> Ints:
    return np.asarray(np.rint(amounts * MICROS), np.int64)


def _times(frame: "pl.DataFrame", name: str) -> Ints:
    if name not in frame:
        return np.full(len(frame), NO_TIME)
    return frame[name].dt.epoch("ms").fill_null(NO_TIME).to_numpy(writable=True)


def _texts(frame: "pl.DataFrame", name: str) -> Texts:
    return Texts.of_series(frame[name]) if name in frame else Texts.packed(b"", np.zeros(len(frame), np.int64))
