"""Counting each column's values in a few bins, so that the monitor can tell when their spread moves."""

import numpy as np

from ebbwatch.compiled import Floats, Ints, Rows, kernel
from ebbwatch.models.tables.encoder import Column

MOST_COLUMNS = 32  # each is a series in the metrics
BINS = 5


class Spread:
    """A number is missing, under its median, at it, over it, or far over it. A category is new, one of the three
    commonest, or another. Dates are left out, as they move by nature.
    """

    def __init__(self, columns: list[Column]) -> None:
        places = [place for place, column in enumerate(columns) if column.kind != "date"][:MOST_COLUMNS]
        self.names = [columns[place].name for place in places]
        self._places = np.array(places, np.int64)
        self._edges = np.array([_edges(columns[place]) for place in places], np.float64).reshape(-1, BINS - 1)

    def count(self, values: Floats, counts: Rows) -> None:
        """Add to `counts`, which has BINS rows for each name."""
        _count(values, self._places, self._edges, counts)


def _edges(column: Column) -> list[float]:
    if column.kind == "category":
        return [0, 1, 2, 3]
    median = column.typical
    over = float(np.nextafter(median, np.inf))
    return [-np.inf, median, over, max(over, median + abs(median))]


@kernel
def _count(values: Floats, places: Ints, edges: Floats, counts: Rows) -> None:
    for row in range(len(values)):
        for column in range(len(places)):
            slot = column * BINS
            for edge in range(BINS - 1):
                slot += values[row, places[column]] >= edges[column, edge]
            counts[slot]["count"] += 1
