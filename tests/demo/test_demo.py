import json
import socket

import polars as pl


def test_the_demo_runs_with_no_network_whatever_the_settings(cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("the demo opened a connection")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    settings = {"EBBWATCH_KAFKA": "127.0.0.1:1", "EBBWATCH_ALERTMANAGER": "http://127.0.0.1:1"}
    ran = cli("demo", "--out", "out", env=settings)

    alerts = [json.loads(line) for line in (tmp_path / "out/alerts.jsonl").read_text().splitlines()]
    seen = {(alert["kind"], alert["status"]) for alert in alerts}
    assert {
        (kind, status) for kind in ("traffic.incident", "customer.churn_risk") for status in ("open", "resolved")
    } <= seen
    assert all(alert["summary"] in ran.stdout for alert in alerts if alert["status"] == "open")
    assert "simulated" in ran.stdout
    assert (tmp_path / "out/report.html").read_text().count('class="chart"') >= 4
    orders = pl.read_csv("out/orders.csv").filter(pl.col("customer_id").is_not_null(), pl.col("amount") > 0)
    assert pl.read_csv("out/customers.csv")["orders"].sum() == len(orders)
