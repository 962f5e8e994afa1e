"""Checking a time zone's name, wherever it is given."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ebbwatch.errors import EbbwatchError


def check_timezone(name: str | None) -> None:
    try:
        ZoneInfo(name or "UTC")
    except (ZoneInfoNotFoundError, OSError, ValueError):
        raise EbbwatchError(f"{name!r} is not a time zone. Use a name such as Europe/Berlin.") from None
