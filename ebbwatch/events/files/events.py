"""Files of any stream's events, by its schema alone. A stream whose files need more has a reader of its own."""

from typing import Any

import msgspec
import polars as pl

from ebbwatch.events.files.columns import checked_fields, expect
from ebbwatch.events.files.formats import open_sheets
from ebbwatch.events.files.loaded import Loaded
from ebbwatch.events.files.options import ReadOptions
from ebbwatch.events.files.rows import Rows, in_time_order, load
from ebbwatch.events.files.sources import Source
from ebbwatch.events.stream import Stream, Time


def read_events(stream: Stream[Any], source: Source, options: ReadOptions) -> Loaded:
    fields = msgspec.structs.fields(stream.schema)
    vocabulary = stream.vocabulary(field.name for field in fields)
    given = checked_fields(options.columns, list(vocabulary))

    def convert(rows: Rows) -> pl.DataFrame:
        columns = {}
        for field in fields:
            if header := (rows.columns.need if field.required else rows.columns.find)(field.name):
                if field.type in (Time, Time | None):
                    columns[field.name] = rows.times(header)
                elif field.type in (float, float | None):
                    columns[field.name] = rows.numbers(header, field.name)
                else:
                    columns[field.name] = rows.ids(header)
                if field.required:
                    rows.require(columns[field.name], field.name)
        frame = pl.DataFrame(columns)
        rows.validate(stream, frame)
        return rows.finish(frame)

    files = (
        Rows(sheet, options, vocabulary, given) for sheet in open_sheets(source, options, expect(vocabulary, given))
    )
    return load(files, convert, in_time_order, options.rejects)
