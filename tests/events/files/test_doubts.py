"""Files that could be misread in silence."""

import bz2
from pathlib import Path

import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, read_orders, read_readings, read_table


def times(loaded):
    return loaded.frame["timestamp"].dt.to_string("%F %R").to_list()


def test_a_short_year_may_come_first(saved):
    path = saved("date,customer,amount\n24-01-15,a,1\n24-02-20,a,1\n")
    with pytest.raises(EbbwatchError, match="--dates year-first"):
        read_orders(path)
    assert times(read_orders(path, ReadOptions(dates="year-first"))) == ["2024-01-15 00:00", "2024-02-20 00:00"]
    path = saved("date,customer,amount\n15-01-24,a,1\n20-02-24,a,1\n")
    assert times(read_orders(path)) == ["2024-01-15 00:00", "2024-02-20 00:00"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [("time", ["0015", "0730", "0745"]), ("time", ["15", "730", "745"]), ("hour,minute", ["0,15", "7,30", "7,45"])],
)
def test_times_of_day_in_digits(saved, header, cells):
    path = saved(f"date,{header},flow\n" + "".join(f"2024-01-15,{cell},1\n" for cell in cells))
    assert times(read_readings(path)) == [f"2024-01-15 {time}" for time in ("00:15", "07:30", "07:45")]


def test_minutes_since_midnight_are_no_clock(saved):
    with pytest.raises(EbbwatchError, match="not a time of day"):
        read_readings(saved("date,time,flow\n2024-01-15,450,1\n2024-01-15,465,1\n"))


def test_an_address_does_not_show_the_decimal_mark(saved):
    with pytest.raises(EbbwatchError, match="--decimal"):
        read_orders(saved("date;customer;amount;ip\n2024-01-01;a;1.234;192.168.100.200\n"))


def test_a_first_row_of_dashes_is_no_row_of_units(saved):
    assert read_table(saved("a,b\n-,-\n5,6\n7,8\n")).frame["a"].to_list() == [None, 5, 7]


def test_dashes_above_only_the_numbers_are_their_units(saved):
    assert read_table(saved("a,b\n,-\nx,6\ny,8\n")).frame.rows() == [("x", 6), ("y", 8)]


def test_varied_numbers_stay_numbers_beside_a_common_word(saved):
    rows = [f"1.{n:03},5;x" for n in range(30)] + ["unknown;y"] * 5
    assert read_table(saved("\n".join(["a;b", *rows]))).frame["a"][29:31].to_list() == [1029.5, None]


def test_bzip2_at_any_level():
    Path("a.bz2").write_bytes(bz2.compress(b"a,b\n1,2\n", 1))
    assert read_table("a.bz2").frame.rows() == [(1, 2)]


def priced(count):
    rows = [f"2024-03-01 10:{minute:02}:00,c{minute},{100 + minute}.50" for minute in range(count)]
    return "\n".join(["timestamp,customer_id,amount", *rows])


@pytest.mark.parametrize("lost", range(1, 6))
def test_a_last_cell_that_is_plainly_unfinished_is_rejected(saved, lost):
    loaded = read_orders(saved(priced(60)[:-lost]))
    assert len(loaded.frame) == 59
    assert [(reject.origin, "cut short" in reject.reason) for reject in loaded.rejects] == [("data.csv, line 61", True)]


def test_an_empty_last_cell_is_whole(saved):
    rows = [f"2024-03-01 10:{minute:02}:00,A,7,61.5" for minute in range(60)]
    loaded = read_readings(saved("\n".join(["timestamp,sensor_id,flow,speed", *rows, "2024-03-01 11:00:00,A,0,"])))
    assert (len(loaded.frame), loaded.rejects) == (61, [])


def test_a_last_cell_that_may_be_unfinished_is_named(saved, said):
    assert len(read_orders(saved(priced(5)[:-4])).frame) == 5
    assert "data.csv, line 6 ends in '10' with no line break" in said()


@pytest.mark.parametrize("ending", ["", "\nTotal,,1", "\n2024-03-02 10:00:00,c1,5\n"])
def test_a_whole_file_needs_no_last_line_break(saved, said, ending):
    assert not read_orders(saved(priced(60) + ending)).rejects
    assert "cut short" not in said()
