"""What a user may tell the reader, where a file does not say it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # the header of each field; "" leaves the field out
    timezone: str = "UTC"  # places times that have no offset
    encoding: str | None = None  # UTF-8, if none is given
    sheet: str | None = None
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    decimal: Literal["point", "comma"] | None = None
    wide: str | None = None  # the measure in a file that has one column for each sensor
    speed_unit: Literal["kmh", "mph"] | None = None
    occupancy_unit: Literal["percent", "fraction"] | None = None
    rows: Literal["lines", "orders"] | None = None  # what rows that share an order id are
    rejects: Path | None = None  # where to keep the rejected rows, as JSON Lines; with it, any share of them is allowed


DEFAULTS = ReadOptions()
