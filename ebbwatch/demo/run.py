"""`ebbwatch demo`: simulate, train, stream and report, with no server and no network."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from ebbwatch.demo.report import demo_report
from ebbwatch.demo.world import embedded, send_history, simulate_and_train, stream_days
from ebbwatch.events.alerts import Alert
from ebbwatch.events.files import write_frame
from ebbwatch.state import open_store
from ebbwatch.streams.orders.queries import export

log = logging.getLogger(__name__)


def demo(out: str | Path, on_alerts: Callable[[list[Alert]], None] = lambda _: None) -> Path:
    """Write the data, the models, the alerts, the customers' scores and a report into `out`. Returns the report."""
    out = Path(out)
    world, alerts = simulate_and_train(out), []

    def collect(committed: list[Alert]) -> None:
        alerts.extend(committed)
        on_alerts(sorted(committed, key=lambda alert: alert.time))

    with tempfile.TemporaryDirectory() as scratch:
        settings = embedded(Path(scratch))
        log.info("Streaming the road's next days through the engine.")
        stream_days(settings, "traffic", world.later_readings, world.road_setup, collect)
        log.info("Loading the shop's history, then streaming its next month.")
        send_history(settings, world.earlier_orders)
        stream_days(settings, "orders", world.later_orders, world.shop_setup, collect, days_a_step=5)
        with open_store(settings) as store:
            customers = export(store, reasons=True)

    alerts.sort(key=lambda alert: alert.time)
    (out / "alerts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(alerts))
    write_frame(customers, out / "customers.csv")
    return demo_report(world, alerts, customers).save(out / "report.html")
