"""Long files take short cuts. Each must give what the same cells give in a short file."""

import random
import sys

import polars as pl
import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import read_orders, read_readings, read_table
from ebbwatch.events.files.scans.ids import are_serial
from ebbwatch.events.files.scans.times import UTC, WALL, iso_times
from ebbwatch.events.files.values.dates import parse_dates
from ebbwatch.events.files.values.ids import parse_ids


@pytest.fixture
def both_ways(monkeypatch, caplog):
    """`both_ways(work)` runs it as it is, and then with every input taken for a long one."""

    def outcome(work):
        caplog.clear()
        try:
            return work(), caplog.messages
        except EbbwatchError as error:
            return str(error), []

    def run(work):
        short = outcome(work)
        with monkeypatch.context() as patch:
            for module in [module for name, module in sys.modules.items() if name.startswith("ebbwatch.events.files")]:
                for limit in {"MANY_ROWS", "MANY_BYTES"} & vars(module).keys():
                    patch.setattr(module, limit, 1)
            assert outcome(work) == short
        return short[0]

    return run


def in_chunks(cells, size=7):
    """With a first chunk that starts part of the way into its memory."""
    padded = ["not a part of the column", *cells]
    parts = [pl.Series(padded[at : at + size], dtype=pl.String) for at in range(0, len(padded), size)]
    return pl.concat(parts)[1:]


def test_iso_times_are_read_as_any_others_are(both_ways):
    choose = random.Random(0).choice
    dates = ["2024-02-29", "2023-02-29", "2024-04-31", "2024-12-31", "2024-13-01", "2024-00-10", "2024-01-00"]
    dates += ["1969-12-31", "1970-01-01", "2199-12-31", "2200-01-01", "2024/03/01", "2024-3-1", "2x24-03-01"]
    clocks = ["00:00", "23:59:59", "24:00:00", "10:60", "10:00:61", "7:30", "07:30:15.2", "07:30:15.123999999"]
    clocks += ["07:30:15.", "07:30:1", "07.30"]
    zones = ["", "", "Z", " Z", " UTC", "+01:00", "-0530", " -0500", "+01", "+25:00", "+01:75", "+1", " ", "x"]
    for date in dates:
        cells = ["2024-03-01 10:00:00", None, "", date]
        cells += [date + choose(" T") + choose(clocks) + choose(zones) for _ in range(12)]
        both_ways(lambda cells=cells: parse_dates(in_chunks(cells), None)[0].rows())

    times, kinds = iso_times(in_chunks(["1970-01-02", "1970-01-01T01:00:01.5+01:00", "1970-02-30", None]))
    assert (times.tolist(), kinds.tolist()) == ([86_400_000, 1_500, 0, 0], [WALL, UTC, 0, 0])


ODD_IDS = [None, "", " 7", "7\t", "7\u2003", "7.0", "12345678901234.00", "5.1E+12", "null", "\\N", '="007"', "'=a"]


@pytest.mark.parametrize("odd", [*ODD_IDS, "a;'=b", "a long id with;'=b", "x" * 257, "x" * 2_000, "Zoë", "a.b@c.de"])
def test_one_odd_id_is_found_among_plain_ones(both_ways, odd):
    cells = in_chunks([*(f"c{number}" for number in range(20)), odd, "a customer with a long name"])
    both_ways(lambda: (parse_ids(cells)[0].to_list(), parse_ids(cells)[1]))


def test_only_ids_that_count_one_way_are_serial():
    ids = [f"#{number}" for number in range(90, 110)]
    assert are_serial(in_chunks(ids))
    assert are_serial(in_chunks(ids[::-1]))
    for at in range(1, len(ids)):  # within chunks and between them
        assert not are_serial(in_chunks([*ids[:at], ids[at - 1], *ids[at:]]))
        assert not are_serial(in_chunks(ids[:at] + ids[at - 1 :: -1]))


def orders(ids=True, lines=False, shuffled=False):
    pick = random.Random(1)
    rows = [
        [f"2024-03-{1 + order // 4:02} 10:00:00", f"Zoë {order % 7}", f"{pick.randint(-3, 30)}.50", f"o{order}", "MUG"]
        for order in range(40)
        for _ in range(3 if lines else 1)
    ]
    rows += rows[5:7]
    if shuffled:
        pick.shuffle(rows)
    width = 5 if lines else 4 if ids else 3
    header = ["timestamp", "customer_id", "amount", "order_id", "product"]
    return "".join(",".join(row[:width]) + "\n" for row in [header, *rows])


FILES = {
    "orders": orders(),
    "shuffled": orders(shuffled=True),
    "no ids": orders(ids=False),
    "lines": orders(lines=True),
    "shuffled lines": orders(lines=True, shuffled=True),
    "quoted": orders(lines=True).replace("MUG", '"MUG, BLUE"'),
    "a cell of two lines": orders(lines=True).replace("MUG", '"MUG\nBLUE"', 1),
    "a short row": orders() + "2024-03-20,c1,5\n",
    "byte-order mark": orders().encode("utf-8-sig"),
    "aligned with a byte-order mark": orders().replace(",", "   ").encode("utf-8-sig"),
    "windows": orders().encode("cp1252"),
    "utf-16": orders().encode("utf-16"),
    "binary": random.Random(0).randbytes(5_000),
}


@pytest.mark.parametrize("read", [read_orders, read_table])
@pytest.mark.parametrize("kind", FILES)
def test_a_long_file_is_read_as_a_short_one_is(both_ways, saved, read, kind):
    def everything():
        loaded = read(saved(FILES[kind]))
        return loaded.frame.rows(), loaded.rejects, loaded.duplicates, [*map(loaded.origin, range(len(loaded.frame)))]

    assert isinstance(both_ways(everything), str) == (kind == "binary")


def test_a_first_quote_far_into_a_file(saved):
    content = "timestamp,sensor_id,flow\n" + "2024-03-01 10:00:00,A,1\n" * 50_000 + '2024-03-02 10:00:00,"B",2\n'
    assert read_readings(saved(content)).frame["sensor_id"][-1] == "B"
