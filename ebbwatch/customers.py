"""The jobs of `ebbwatch customers`."""

from ebbwatch.demo.shop import simulate_shop as simulate
from ebbwatch.offline.customers.backtesting import backtest
from ebbwatch.offline.customers.forecasting import forecast
from ebbwatch.offline.customers.reports import backtest_report, forecast_report
from ebbwatch.offline.customers.scoring import score
from ebbwatch.offline.customers.training import train

__all__ = ["backtest", "backtest_report", "forecast", "forecast_report", "score", "simulate", "train"]
