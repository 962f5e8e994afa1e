"""A batch's values by field name. Every way in ends here, and a stream's rules take it from here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints
from ebbwatch.events.ids import clean_id
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import LARGEST_EPOCH_SECONDS, LATEST, NO_TIME, SECOND, to_ms

if TYPE_CHECKING:
    import polars as pl


class Fields(ABC):
    """A field that is absent is missing in every event."""

    @abstractmethod
    def times(self, name: str) -> Ints:
        """NO_TIME where there is none."""

    @abstractmethod
    def numbers(self, name: str) -> Floats:
        """NaN where there is none."""

    @abstractmethod
    def ids(self, name: str) -> Texts:
        """`clean_id` of each value."""

    @abstractmethod
    def flags(self, name: str) -> Bools: ...

    def words(self, name: str) -> tuple[list[str], Ints]:
        """For a field with few distinct values: those values, and each event's place among them."""
        texts = self.ids(name)
        if not len(texts.data):
            return [""], np.zeros(len(texts), np.int64)
        firsts, places = texts.distinct()
        return texts[firsts].to_list(), places


class ObjectFields(Fields):
    """Of Python objects. It compiles nothing, so it suits a sender that checks one event at a time."""

    def __init__(self, objects: Sequence[Mapping[str, Any]], timezone: str = "UTC") -> None:
        self.objects, self._timezone = objects, timezone

    def times(self, name: str) -> Ints:
        return np.array([self._time(each.get(name)) for each in self.objects], np.int64)

    def numbers(self, name: str) -> Floats:
        return np.array([each.get(name) for each in self.objects], np.float64)

    def ids(self, name: str) -> Texts:
        return Texts.of([clean_id(each.get(name)) for each in self.objects])

    def flags(self, name: str) -> Bools:
        return np.array([each.get(name) is True for each in self.objects], np.bool_)

    def words(self, name: str) -> tuple[list[str], Ints]:
        return [clean_id(each.get(name)) for each in self.objects], np.arange(len(self.objects))

    def _time(self, value: datetime | float | None) -> int:
        if isinstance(value, datetime):
            return to_ms(value, self._timezone)
        return NO_TIME if value is None else int(from_epoch(np.array([value], np.float64))[0])


class FrameFields(Fields):
    """Of a frame whose columns have their types, and whose ids are clean, as the file reader leaves them."""

    def __init__(self, frame: "pl.DataFrame") -> None:
        self._frame = frame

    def times(self, name: str) -> Ints:
        if name not in self._frame:
            return np.full(len(self._frame), NO_TIME)
        return self._frame[name].dt.epoch("ms").fill_null(NO_TIME).to_numpy(writable=True)

    def numbers(self, name: str) -> Floats:
        if name not in self._frame:
            return np.full(len(self._frame), np.nan)
        return self._frame[name].cast(float).to_numpy(writable=True)

    def ids(self, name: str) -> Texts:
        if name not in self._frame:
            return Texts.packed(b"", np.zeros(len(self._frame), np.int64))
        return Texts.of_series(self._frame[name].cast(str))

    def flags(self, name: str) -> Bools:
        if name not in self._frame:
            return np.zeros(len(self._frame), np.bool_)
        return self._frame[name].fill_null(False).to_numpy(writable=True)


def from_epoch(numbers: Floats) -> Ints:
    """Seconds or milliseconds since 1970, told apart by their size. 0 for a number that is neither."""
    numbers = numbers.clip(0, LATEST)
    times = np.where(numbers < LARGEST_EPOCH_SECONDS, numbers * SECOND, numbers)
    return np.where(times < LATEST, times.round(), 0).astype(np.int64)
