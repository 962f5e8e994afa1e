"""The facts about a user's site that shape scores. A model records them."""

from typing import Any

from msgspec import Struct

from ebbwatch.events.times import check_timezone


class Site(Struct, frozen=True):
    timezone: str = "UTC"
    holidays: str | None = None  # a country and optional region, such as DE-BE
    currency: str | None = None
    rates: dict[str, float] = {}  # what one unit of each other currency is worth in `currency`
    false_alerts_per_day: float | None = None  # for each sensor; None is the detector's own budget


def chosen(**choices: Any) -> dict[str, Any]:
    """The fields of a Site that a job's caller has set. None leaves one to the model, or to its default."""
    check_timezone(choices.get("timezone"))
    return {name: value for name, value in choices.items() if value is not None}
