import numpy as np
import pytest

from ebbwatch.engine.timeline import closing_time, stream_time, stretches_of
from ebbwatch.engine.watermark import RUN_OF_ONE, Watermark
from ebbwatch.events.columns import Events
from ebbwatch.events.texts import Texts
from ebbwatch.events.times import DAY, HOUR, MINUTE, NEVER, NO_TIME, now_ms
from ebbwatch.events.timing import ORDER_TIMING, READING_TIMING, Timing
from ebbwatch.state.metadata import Metadata
from ebbwatch.state.tables import State
from tests.support import NOON

SMALL = Timing(step_ms=10, delay_ms=50, gap_ms=20, far_ms=20, trial_ms=30, is_shared=False)


def follow(entities, times, start=100, timing=SMALL, arrival=NEVER):
    watermark = Watermark(State(), timing)
    if start:
        watermark.tick(start)
    marks, back_to = watermark.follow(Events(np.array(times), Texts.of(list(entities))), np.full(len(times), arrival))
    return marks.tolist() if back_to == NEVER else (marks.tolist(), back_to)


def test_it_follows_events_and_does_not_fall_for_a_late_one():
    assert follow("abc", [105, 90, 112]) == [105, 105, 112]


def test_a_burst_with_a_wrong_date_moves_nothing_however_many_events_it_has():
    assert set(follow("xyz" * 100 + "a", [9_000] * 300 + [100])) == {100}


def test_a_jump_counts_once_the_stream_has_gone_on_from_it():
    assert follow("abcabc", [900, 900, 910, 920, 930, 940]) == [100, 100, 100, 100, 930, 940]
    assert follow("abc", [115, 115, 115]) == [100, 100, 115]  # a short one needs only others to agree
    assert follow("a" * RUN_OF_ONE, [115] * RUN_OF_ONE)[-2:] == [100, 115]


def test_a_jump_to_the_present_counts_at_once_but_goes_no_further_than_the_arrival():
    assert follow("a", [9_005], arrival=9_000) == [9_000]


def test_it_goes_back_once_the_stream_has_returned_for_a_while():
    there, back = [9_000, 9_010, 9_020, 9_030], [110, 120, 130, 140, 150]
    assert follow("abcabcabcab", [100, *there, *back, 160]) == ([100] * 4 + [9_030] * 4, 140)


def test_repeats_and_a_slower_feed_do_not_take_it_back():
    assert follow("abcd" + "abc" * 9, [100, *range(9_000, 9_040, 10), *[100] * 26])[-1] == 9_030
    side_by_side = [time for step in range(0, 500, 10) for time in (9_000 + step, 100 + step)]
    assert follow("ab" * 50, side_by_side, start=None)[-1] == 9_490


def test_a_stray_first_order_does_not_start_a_shared_watermark():
    assert follow("xab", [9_000, 100, 101], None, SMALL._replace(is_shared=True)) == [NO_TIME, NO_TIME, 101]


ORDERS = NOON + np.arange(100) * DAY
READINGS = NOON + np.arange(500) * MINUTE


@pytest.mark.parametrize(
    ("body", "tail", "timing", "is_believed"),
    [
        (ORDERS, [now_ms() + 20 * HOUR], ORDER_TIMING, False),
        (ORDERS, [NOON + 465 * DAY] * 500, ORDER_TIMING, False),
        (ORDERS, NOON + np.arange(465, 665, 50) * DAY, ORDER_TIMING, False),
        (ORDERS, [NOON + 200 * DAY], ORDER_TIMING, True),
        (ORDERS, ORDERS + 465 * DAY, ORDER_TIMING, True),  # the next season
        (ORDERS, [now_ms()], ORDER_TIMING, True),
        (ORDERS[:3], [NOON + 700 * DAY], ORDER_TIMING, True),  # too few to have a rhythm
        (READINGS, [READINGS[-1] + HOUR] * 12, READING_TIMING, False),
        (READINGS, READINGS[:40] + DAY, READING_TIMING, True),
        (NOON + np.arange(50).repeat(200) * HOUR, [NOON + 50 * HOUR], READING_TIMING, True),
    ],
)
def test_a_file_closes_after_its_last_time_that_is_believed(body, tail, timing, is_believed):
    assert closing_time(np.append(body, tail), timing) == (tail if is_believed else body)[-1] + 1


def test_a_stream_is_at_the_newest_order_that_all_its_partitions_together_believe():
    wrong = NOON + 500 * DAY
    parts = [np.append(ORDERS[number::20], [wrong] * (number == 3)).astype(int) for number in range(20)]
    all_metadata = [
        Metadata(clock=int(part[-1]), last_event=int(part[-1]), timeline=stretches_of(part, ORDER_TIMING).tolist())
        for part in parts
    ]
    assert stream_time(all_metadata, ORDER_TIMING) == (ORDERS[-1] + 1, ORDERS[-1], wrong, 1)
