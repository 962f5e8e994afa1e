"""The charts that only the console has."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import plotly.graph_objects as go

from ebbwatch.events.stream import STREAMS
from ebbwatch.models.customers.money import Money
from ebbwatch.reports import COLOURS, chart

MOST_ORDERS = 2_000

_DASHES = ("solid", "dash", "dot", "dashdot")


def ledger(entries: Sequence[Mapping[str, Any]], as_of: datetime, money: Money, timezone: str) -> go.Figure | None:
    """A stem for each order, up to the present, so that a silence shows. Entries are newest first."""
    if not entries:
        return None
    figure = chart(y=f"Amount {money.currency}".strip(), height=280, showlegend=True, yaxis_zeroline=True)
    for name, sign, symbol, colour in ("Purchase", 1, "circle", "blue"), ("Refund", -1, "triangle-down", "red"):
        if own := [entry for entry in entries[:MOST_ORDERS] if entry["amount"] * sign > 0]:
            amounts = [entry["amount"] for entry in own]
            figure.add_scatter(
                x=[_local(entry["timestamp"], timezone) for entry in own],
                y=amounts,
                name=name,
                mode="markers",
                marker={"symbol": symbol, "size": 9, "color": COLOURS[colour]},
                error_y={"array": [0] * len(own), "arrayminus": amounts, "width": 0, "thickness": 1.5},
                cliponaxis=False,
            )
    first, now = _local(entries[:MOST_ORDERS][-1]["timestamp"], timezone), _local(as_of, timezone)
    margin = max((now - first) / 30, timedelta(1))
    today = {"type": "line", "x0": now, "x1": now, "yref": "paper", "y0": 0, "y1": 1, "name": "Now", "showlegend": True}
    figure.add_shape(today, line={"color": COLOURS["grey"], "dash": "dot"})
    return figure.update_layout(xaxis_range=[first - margin, now + margin], xaxis_tickangle=0, yaxis_rangemode="tozero")


def throughput(rates: Mapping[str, Sequence[tuple[datetime, float]]], timezone: str) -> go.Figure:
    figure = chart(y="Events a second", height=240, showlegend=True, yaxis_rangemode="nonnegative")
    for stream, points in rates.items():
        times, values = [_local(time, timezone) for time, _ in points], [round(rate, 1) for _, rate in points]
        figure.add_scatter(
            x=times,
            y=values,
            name=stream.title(),
            mode="lines",
            line_dash=_DASHES[list(STREAMS).index(stream) % len(_DASHES)],
        )
    return figure.update_xaxes(nticks=4, tickangle=0, tickformat="%H:%M:%S")


def by_the_hour(figure: go.Figure, height: int) -> go.Figure:
    """For a report's chart of a few hours: the page gives the date, and a phone has room for level labels."""
    return figure.update_layout(
        height=height, margin_t=36, xaxis={"tickformat": "%H:%M", "hoverformat": "%d %b %H:%M", "tickangle": 0}
    )


def _local(moment: datetime, timezone: str) -> datetime:
    return moment.astimezone(ZoneInfo(timezone)).replace(tzinfo=None)
