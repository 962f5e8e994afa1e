from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from ebbwatch.engine.processor import Setup
from ebbwatch.offline.traffic.detect import detect
from tests.streams.traffic.roads import (
    FAULT,
    INCIDENT,
    ROAD,
    SENSOR,
    TIME,
    Stream,
    at,
    calm,
    change,
    crash,
    during,
    once,
    opened,
    scale,
    simulated,
    story,
)


def test_one_alert_opens_grows_and_resolves():
    alerts = detect(crash(calm(), at(2, 11)), sensors=ROAD).alerts
    assert [alert.status for alert in alerts] == ["open", "update", "update", "resolved"]
    assert {(alert.id, alert.kind, alert.entity) for alert in alerts} == {(alerts[0].id, INCIDENT, "S3")}
    first, *_, grown, last = alerts
    assert at(2, 11) <= first.time <= at(2, 11, 2)
    assert at(2, 11, 40) < last.time < at(2, 12)
    assert "between S3 (A1, km 1.8) and S4" in first.summary
    assert first.evidence["observed"]["speed"] < 30 < 100 < first.evidence["expected"]["speed"]
    assert first.evidence["downstream"]["observed"]["flow"] < first.evidence["downstream"]["expected"]["flow"]
    assert first.evidence["why"]
    assert grown.evidence["extent"] == {"from": "S1", "to": "S3", "length_m": 1200}


@pytest.mark.parametrize("interval_s", [20, 60, 300, 900, 3600])
def test_a_crash_on_the_first_day_at_any_interval(interval_s):
    readings = crash(calm(2, interval_s=interval_s), at(0, 14), 120 if interval_s > 300 else 40)
    assert story(detect(readings, sensors=ROAD).alerts) == once(INCIDENT, "S3")


@pytest.mark.parametrize(
    "measures", [["speed"], ["flow", "speed"], ["flow", "occupancy"], ["flow", "density"], ["travel_time"]], ids=str
)
def test_a_crash_with_some_of_the_measures(measures):
    readings = crash(calm(), at(2, 11)).with_columns(
        density=pl.col("occupancy") * 5, travel_time=9000 / pl.col("speed")
    )
    assert story(detect(readings.select(TIME, SENSOR, *measures), sensors=ROAD).alerts) == once(INCIDENT, "S3")


def test_counts_alone_give_an_anomaly_and_no_probability():
    found = detect(scale(calm(), during(at(2, 11), 40), flow=0.3).select(TIME, SENSOR, "flow"), None, ROAD, scores=True)
    assert [alert.kind for alert in opened(found.alerts)] == ["traffic.anomaly"]
    assert found.scores["incident_probability"].is_null().all()


def test_rush_hours_and_rain_raise_nothing_after_the_first_days():
    road = simulated(14)
    alerts = opened(detect(road.readings, sensors=road.sensors).alerts)
    assert road.readings.filter(TIME.dt.hour() == 8)["speed"].quantile(0.1) < 80
    assert len(opened(alerts, INCIDENT)) == len(road.incidents)
    assert [alert for alert in alerts if alert.kind != INCIDENT and alert.time > at(2)] == []


@pytest.mark.parametrize("dead", [{"flow": 0.0, "speed": 0.0, "occupancy": 0.0}, {"speed": -1.0}])
def test_the_next_healthy_neighbour_stands_in(dead):
    readings = change(crash(calm(), at(2, 11)), during(at(2, 9), 300, "S4"), **dead)
    alerts = opened(detect(readings, sensors=ROAD).alerts)
    assert [(alert.kind, alert.entity) for alert in alerts] == [(FAULT, "S4"), (INCIDENT, "S3")]
    assert alerts[1].evidence["downstream"]["sensor_id"] == "S5"


def test_a_closed_road_is_one_incident_and_no_dead_sensors():
    readings = change(crash(calm(), at(2, 11)), during(at(2, 11), 40, "S4", "S5"), flow=0.0, occupancy=0.0, speed=None)
    readings = change(readings, during(at(2, 11, 2), 38, "S3"), flow=0.0, occupancy=100.0, speed=None)
    assert story(detect(readings, sensors=ROAD).alerts) == once(INCIDENT, "S3")


def test_a_long_incident_stays_open_and_is_not_learned():
    found = detect(crash(calm(5), at(3, 10), 240), sensors=ROAD, scores=True)
    assert story(found.alerts) == once(INCIDENT, "S3")
    assert found.alerts[-1].time > at(3, 14)
    assert found.scores.filter(during(at(4, 10), 240, "S3"))["expected_speed"].min() > 100


def test_two_crashes_on_a_day_are_two_alerts():
    alerts = detect(crash(crash(calm(), at(2, 11)), at(2, 12, 30)), sensors=ROAD).alerts
    assert story(alerts) == once(INCIDENT, "S3") * 2
    assert len({alert.id for alert in alerts}) == 2


def test_a_road_is_scored_once_all_have_reported_or_after_a_grace():
    readings = crash(calm(), at(2, 11))
    moment = detect(readings, sensors=ROAD).alerts[0].time
    whole = Stream(Setup(given_sensors=ROAD)).send(readings.filter(moment >= TIME))
    assert len(whole.alerts) == 1

    short = Stream(Setup(given_sensors=ROAD)).send(readings.filter(moment >= TIME, (moment > TIME) | (SENSOR != "S0")))
    assert short.alerts == []
    due = moment + timedelta(seconds=35)
    assert short.partition.processor.next_timer() == due.timestamp() * 1000
    assert [alert.time for alert in short.tick(due).alerts] == [moment]


def test_sensors_that_report_at_different_seconds():
    offset = pl.duration(seconds=SENSOR.str.tail(1).cast(pl.Int64) * 37 % 60)
    readings = crash(calm(), at(2, 11)).with_columns(TIME + offset)
    assert story(detect(readings, sensors=ROAD).alerts) == once(INCIDENT, "S3")


def test_dropped_readings_do_not_hide_vehicles_that_are_held():
    readings = calm(1).with_columns(pl.col("flow").first().over(TIME))
    held = scale(readings, during(at(0, 14), 20, "S3", "S4", "S5"), flow=0.8)
    dropped = pl.Series(np.random.default_rng(0).random(len(held)) < 0.1)
    assert story(detect(held.filter(~dropped), sensors=ROAD).alerts) == once(INCIDENT, "S2")


def test_a_looser_budget_sends_more():
    road = simulated(14)
    readings = road.readings.drop("speed")  # with every measure the rule is sure of nearly all
    budgets = (0.0001, 0.02, 1.0)
    found = [detect(readings, sensors=road.sensors, false_alerts_per_day=budget) for budget in budgets]
    tight, usual, loose = (len(opened(one.alerts, INCIDENT)) for one in found)
    assert tight < usual < loose
