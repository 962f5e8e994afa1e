"""The jobs of `ebbwatch traffic`."""

from ebbwatch.demo.roads import simulate_roads as simulate
from ebbwatch.offline.traffic.backtest import backtest
from ebbwatch.offline.traffic.detect import detect
from ebbwatch.offline.traffic.report import backtest_report
from ebbwatch.offline.traffic.train import train

__all__ = ["backtest", "backtest_report", "detect", "simulate", "train"]
