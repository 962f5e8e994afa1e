"""Times, numbers and ids, however they are written."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, read_orders, read_readings
from ebbwatch.events.ids import clean_id
from ebbwatch.streams.traffic.spec import TRAFFIC

MOMENT = datetime(2024, 3, 18, 19, 30, tzinfo=UTC)


def times(*cells, **options):
    frame = pl.DataFrame({"timestamp": cells, "sensor_id": "a", "flow": 1})
    return read_readings(frame, ReadOptions(**options)).frame["timestamp"].to_list()


def amounts(saved, *cells, separator=";", **options):
    rows = [["timestamp", "customer_id", "amount"], *(["2024-03-18", "a", f'"{cell}"'] for cell in cells)]
    return read_orders(saved("\n".join(map(separator.join, rows))), ReadOptions(**options)).frame["amount"].to_list()


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-18T19:30:00Z",
        "2024-03-18 19:30",
        "2024-03-18 19:30:00.000000",
        "2024-03-18 19:30:00,000",
        "2024-03-18T20:30:00+01:00",
        "2024-03-18 15:30:00 -0400",
        "2024-03-18 20:30:00+01",
        "2024-03-18 19:30:00 UTC",
        "2024/3/18 19:30",
        "18/03/2024 19:30",
        "3/18/2024 7:30 PM",
        "3/18/24 7:30:00 p.m.",
        "18.03.2024 19:30",
        "18.03.24, 19.30",
        "18-Mar-2024 19:30",
        "18 March 2024 19:30",
        "March 18th, 2024 at 7:30pm",
        "Mon, 18 Mar 2024 19:30:00 GMT",
        "Mon Mar 18 2024 20:30:00 GMT+0100 (Central European Time)",
        "20240318T193000Z",
        "202403181930",
        20240318193000,
        " 2024-03-18 19:30 ",
        "1710790200",
        1710790200.0,
        1710790200000,
        1710790200000000,
        1710790200000000000,
        45369.8125,
    ],
)
def test_spellings_of_a_time(cell):
    assert times(cell) == [MOMENT]


def test_spellings_may_be_mixed():
    assert times("18 Mar 2024 19:30", "2024-03-18T20:30+01:00", "1710790200", "18/3/24 19:30") == [MOMENT] * 4


def test_midnight_as_the_end_of_a_day():
    assert times("2024-03-18 24:00") == times("2024-03-19") == times(20240319)


@pytest.mark.parametrize("hour", ["19:30", "7:30 PM", "19:30:00", "19:30-19:45", "1899-12-31 19:30:00"])
def test_date_and_time_in_two_columns(saved, hour):
    assert read_readings(saved(f"Date,Time,Flow\n18.03.2024,{hour},5\n")).frame["timestamp"][0] == MOMENT


def test_an_hour_column_is_not_added_to_a_full_time(saved):
    assert read_readings(saved("timestamp,hour,flow\n2024-03-18 19:30,19,5\n")).frame["timestamp"][0] == MOMENT


def test_day_or_month_first_is_never_guessed():
    with pytest.raises(EbbwatchError, match=r"row 2: timestamp '01/02/2024' is ambiguous.*--dates"):
        times("01/01/2024", "01/02/2024")
    with pytest.raises(EbbwatchError, match="has the day first, but '01/14/2024' has the month"):
        times("13/01/2024", "01/14/2024")
    assert times("01/02/2024", dates="day-first")[0].month == 2
    assert times("01/02/2024", dates="month-first")[0].month == 1
    assert [time.month for time in times("01/02/2024", "13/02/2024")] == [2, 2]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("lost", [None, 5])
def test_both_passes_of_autumns_repeated_hour_are_kept(step, lost):
    real = [datetime(2023, 11, 5, 4, tzinfo=UTC) + timedelta(minutes=15 * n) for n in range(16) if n != lost]
    walls = [time.astimezone(ZoneInfo("America/Toronto")).replace(tzinfo=None) for time in real]
    rows = [(wall, sensor, n) for n, wall in enumerate(walls) for sensor in "ab"][::step]
    frame = pl.DataFrame(rows, ["timestamp", "sensor_id", "flow"], orient="row")
    read = read_readings(frame, ReadOptions(timezone="America/Toronto")).frame.filter(sensor_id="a")
    assert read.select("timestamp", "flow").rows() == [(time, n) for n, time in enumerate(real)]


def test_hourly_readings_through_the_repeated_hour():
    read = times("2023-10-29 01:00", "2023-10-29 02:00", "2023-10-29 02:00", "2023-10-29 03:00", timezone="CET")
    assert [time.hour for time in read] == [23, 0, 1, 2]


def test_a_time_in_springs_gap_is_placed_as_a_stream_places_it():
    event = json.dumps({"timestamp": "2024-03-10T02:30:00", "sensor_id": "a", "flow": 1}).encode()
    streamed = TRAFFIC.decode([event], "America/Toronto").events.time[0]
    assert times("2024-03-10 02:30", timezone="America/Toronto")[0].timestamp() * 1000 == streamed


def test_a_time_in_the_gap_never_displaces_a_real_reading(saved):
    path = saved("timestamp,flow\n2024-03-10 01:00,1\n2024-03-10 02:00,2\n2024-03-10 03:00,3\n")
    loaded = read_readings(path, ReadOptions(timezone="America/Toronto"))
    assert loaded.frame["flow"].to_list() == [1, 3]
    assert "never happened in America/Toronto" in loaded.rejects[0].reason


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1 234,50 €", 1234.5),
        ("CHF 1'234.50", 1234.5),
        ("₹12,34,567.00", 1234567),
        ("Rs. 100", 100),
        ("R$ 0,125", 0.125),
        ("1.234.567", 1234567),
        ("($12.50)", -12.5),
        ("-£12.50", -12.5),
        ("$-12.50", -12.5),
        ("12,50-", -12.5),
        ("\u221212.5", -12.5),
        ("1.25E+01", 12.5),
    ],
)
def test_spellings_of_money(saved, cell, value):
    assert amounts(saved, cell) == [value]


def test_a_decimal_mark_is_never_guessed(saved):
    with pytest.raises(EbbwatchError, match=r"line 3: amount '1.234' is ambiguous.*--decimal"):
        amounts(saved, "12", "1.234")
    assert amounts(saved, "1.234", decimal="comma") == [1234]
    assert amounts(saved, "1.234", decimal="point") == [1.234]
    assert amounts(saved, "1.234", "2,5") == [1234, 2.5]
    assert amounts(saved, "1,234", separator=",") == [1234]


def test_a_cell_with_the_other_mark_is_rejected(saved):
    assert amounts(saved, "1.5", "2.5", "3,5", "1 2", "1,2,3", rejects="r.jsonl") == [1.5, 2.5]


def test_mixed_currency_signs_are_not_added_up(saved):
    with pytest.raises(EbbwatchError, match=r"mixes \$ and €"):
        amounts(saved, "$1", "€2")


def test_ids_keep_their_identity_whatever_their_type(saved):
    files = [
        saved("timestamp,customer_id,amount\n2024-01-01,17850.0,1\n2024-01-01,1.7850E+04,2\n"),
        saved('{"timestamp":"2024-01-02","customer_id":17850,"amount":1}', "a.jsonl"),
        pl.DataFrame({"timestamp": ["2024-01-03"], "customer_id": [17850.0], "amount": [1]}),
        pl.DataFrame({"timestamp": ["2024-01-04"], "customer_id": [" 17850 "], "amount": [1]}),
    ]
    assert read_orders(files).frame["customer_id"].to_list() == ["17850"] * 5


def test_a_long_id_keeps_its_digits_or_is_rejected(saved):
    lines = (json.dumps({"timestamp": 2e9, "customer_id": one, "amount": 1}) for one in (2**70 + 1, 1.0, "5.1E+12"))
    loaded = read_orders(saved("\n".join(lines)))
    assert loaded.frame["customer_id"].to_list() == [str(2**70 + 1), "1"]
    assert "rounded by a spreadsheet" in loaded.rejects[0].reason


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text("017.- a\t", max_size=6) | st.sampled_from(["None", "nan", "null"]), min_size=1, max_size=20))
def test_ids_follow_the_streams_rules(ids):
    frame = pl.DataFrame({"timestamp": MOMENT, "customer_id": ids, "amount": range(len(ids))})
    assert read_orders(frame).frame["customer_id"].fill_null("").to_list() == list(map(clean_id, ids))
