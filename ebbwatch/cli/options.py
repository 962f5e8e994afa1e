"""Flags that several commands share, and the way that a command takes a group of them as one argument."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from ebbwatch.errors import EbbwatchError

if TYPE_CHECKING:
    from ebbwatch.settings import Settings

Command = Callable[..., None]


def known_stream(name: str | None) -> str | None:
    from ebbwatch.events.stream import STREAMS

    if name is not None and name not in STREAMS:
        raise BadParameter(f"{name!r} is not one of {', '.join(STREAMS)}.")
    return name


StreamName = Annotated[str, Argument(metavar="traffic|orders|records", callback=known_stream)]
AsJson = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
ModelFolder = Annotated[Path | None, Option("--model", metavar="DIR", help="A folder that `train` wrote.")]
NewModelFolder = Annotated[Path, Option("--model", metavar="DIR", help="The folder to write.")]
Out = Annotated[Path | None, Option(metavar="F.csv", help="Write here: CSV, xlsx, Parquet or JSON Lines.")]
ReportFile = Annotated[Path | None, Option(metavar="F.html", help="Write a report with charts.")]
SensorsFile = Annotated[Path | None, Option("--sensors", metavar="FILE", help="Map: sensor_id, road, position_m.")]


def with_flags(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replace each named parameter by a group's flags; the command receives what the group's function returns.

    @app.command()
    @with_flags(settings=server_flags)
    def doctor(settings: "Settings") -> None: ...
    """
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            built = {name: group(**{flag: given.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
            command(**given, **built)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        shared = [parameter for group in flags.values() for parameter in group.values()]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own + shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def pairs(flag: str, values: list[str] | None, example: str) -> dict[str, str]:
    """Read a repeated NAME=VALUE flag."""
    for value in values or ():
        if "=" not in value:
            raise EbbwatchError(f"{flag} {value} has no '='. Write it like {flag} {example}.")
    return dict(value.split("=", 1) for value in values or ())


def _flag(panel: str, metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


Timezone = Annotated[str | None, _flag("Site", "ZONE", "Places times with no offset, and sets local days. UTC.")]
Holidays = Annotated[str | None, _flag("Site", "CODE", "Public holidays of a country or region, such as DE-BE.")]
Budget = Annotated[float | None, _flag("Site", "N", "False incident alerts to allow for each sensor and day.")]
Currency = Annotated[str | None, _flag("Site", "CODE", "The currency that the books are kept in.")]
Rates = Annotated[list[str] | None, _flag("Site", "CODE=N", "One unit of another currency, in yours.", "--rate")]
Kafka = Annotated[str | None, _flag("Servers", "HOST:PORT", "Bootstrap servers. Without them, ebbwatch is embedded.")]
StateUrl = Annotated[str | None, _flag("Servers", "URL|FILE", "A redis:// URL or a SQLite file. ebbwatch.db.")]
Namespace = Annotated[str | None, _flag("Servers", "NAME", "The prefix of topics, groups and keys. ebbwatch.")]


def _settings(rates: list[str] | None = None, **flags: Any) -> "Settings":
    from ebbwatch.settings import load_settings

    return load_settings(rates=pairs("--rate", rates, "USD=0.79") or None, **flags)


def road_flags(timezone: Timezone = None, holidays: Holidays = None, false_alerts_per_day: Budget = None) -> "Settings":
    return _settings(**locals())


def shop_flags(timezone: Timezone = None, currency: Currency = None, rates: Rates = None) -> "Settings":
    return _settings(**locals())


def server_flags(kafka: Kafka = None, state: StateUrl = None, namespace: Namespace = None) -> "Settings":
    return _settings(**locals())


def stream_flags(
    kafka: Kafka = None,
    state: StateUrl = None,
    namespace: Namespace = None,
    timezone: Timezone = None,
    holidays: Holidays = None,
    false_alerts_per_day: Budget = None,
    currency: Currency = None,
    rates: Rates = None,
) -> "Settings":
    return _settings(**locals())
