"""Flags for the commands that read files. Each group gives ReadOptions; the job fills in the time zone."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from ebbwatch.cli.options import pairs

if TYPE_CHECKING:
    from ebbwatch.events.files import ReadOptions


def _flag(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel="Reading files")


Columns = Annotated[
    list[str] | None,
    _flag(
        "Which column holds a field, such as timestamp, or hour for a time of day.", "--column", metavar="FIELD=HEADER"
    ),
]
Encoding = Annotated[str | None, _flag("For text that is not UTF-8, such as cp1252 or utf-16.", metavar="NAME")]
Sheet = Annotated[str | None, _flag("The sheet of a workbook.", metavar="NAME")]
Dates = Annotated[Literal["day-first", "month-first", "year-first"] | None, _flag("How to read 01/02/2024.")]
Decimal = Annotated[Literal["point", "comma"] | None, _flag("The decimal mark: how to read 1.234.")]
Rejects = Annotated[Path | None, _flag("Keep rejected rows here, and go on however many there are.", metavar="F.jsonl")]
SharedIds = Annotated[Literal["lines", "orders"] | None, _flag("What rows with the same order id are.")]
Wide = Annotated[str | None, _flag("The file has a column of this measure for each sensor.", metavar="MEASURE")]
SpeedUnit = Annotated[Literal["kmh", "mph"] | None, _flag("The unit of the file's speeds. kmh.")]
OccupancyUnit = Annotated[Literal["percent", "fraction"] | None, _flag("The unit of the file's occupancy. percent.")]


def _options(columns: list[str] | None, **flags: Any) -> "ReadOptions":
    from ebbwatch.events.files import ReadOptions

    return ReadOptions(columns=pairs("--column", columns, "timestamp=Date"), **flags)


def table_flags(
    columns: Columns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    dates: Dates = None,
    decimal: Decimal = None,
    rejects: Rejects = None,
) -> "ReadOptions":
    return _options(**locals())


def order_flags(
    columns: Columns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    dates: Dates = None,
    decimal: Decimal = None,
    rows: SharedIds = None,
    rejects: Rejects = None,
) -> "ReadOptions":
    return _options(**locals())


def reading_flags(
    columns: Columns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    dates: Dates = None,
    decimal: Decimal = None,
    wide: Wide = None,
    speed_unit: SpeedUnit = None,
    occupancy_unit: OccupancyUnit = None,
    rejects: Rejects = None,
) -> "ReadOptions":
    return _options(**locals())


def any_file_flags(
    columns: Columns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    dates: Dates = None,
    decimal: Decimal = None,
    rows: SharedIds = None,
    wide: Wide = None,
    speed_unit: SpeedUnit = None,
    occupancy_unit: OccupancyUnit = None,
    rejects: Rejects = None,
) -> "ReadOptions":
    return _options(**locals())
