"""The one reader behind every command, and the writer of results.

`sources` gives bytes, `formats` makes a sheet of them, `rows` turns a sheet's columns into fields, and a module for
each kind of file says what those fields mean. `values` reads cells, and `scans` spares it work on long columns.
"""

from ebbwatch.events.files.loaded import Loaded, Reject
from ebbwatch.events.files.options import ReadOptions
from ebbwatch.events.files.orders import read_orders
from ebbwatch.events.files.readings import read_readings
from ebbwatch.events.files.roads import read_incidents, read_sensors
from ebbwatch.events.files.sources import Source
from ebbwatch.events.files.tables import read_table
from ebbwatch.events.files.writing import write_frame

__all__ = [
    "Loaded",
    "ReadOptions",
    "Reject",
    "Source",
    "read_incidents",
    "read_orders",
    "read_readings",
    "read_sensors",
    "read_table",
    "write_frame",
]
