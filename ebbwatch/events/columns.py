"""A batch of events as columns: the one form that processors see, whichever way the events came in."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ebbwatch.compiled import Bools, Ints
from ebbwatch.events.texts import Texts


@dataclass(frozen=True)
class Events:
    time: Ints
    entity: Texts  # such as the sensor or the customer

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def key(self) -> Texts:
        """What places each event on a partition. One with no key may go to any."""
        return self.entity

    @property
    def latest_time(self) -> Ints:
        """The latest of the times that each event names."""
        return self.time

    @property
    def is_history(self) -> Bools:
        """History comes in any order, so it says nothing about where the stream is."""
        return np.zeros(len(self), np.bool_)
