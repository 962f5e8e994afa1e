"""Self-contained HTML reports, and the look that they share with the console."""

from ebbwatch.reports.look import COLOURS, chart, plain
from ebbwatch.reports.page import Report

__all__ = ["COLOURS", "Report", "chart", "plain"]
