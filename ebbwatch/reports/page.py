"""A report is one HTML file that needs no network."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

STATIC = files(__package__) / "static"
TEMPLATES = jinja2.PackageLoader(__package__)


class Report:
    """Blocks appear in the order in which they are added. All text is shown as text."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self._title, self._subtitle = title, subtitle
        self._blocks: list[dict[str, Any]] = []

    def section(self, heading: str, text: str = "") -> Self:
        return self._add("section", heading=heading, text=text)

    def text(self, text: str) -> Self:
        return self._add("text", text=text)

    def figures(self, figures: Mapping[str, object]) -> Self:
        """Headline values by label, already formatted."""
        return self._add("figures", figures=figures)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> Self:
        return self._add("table", headers=headers, rows=list(rows), title=title)

    def chart(self, figure: go.Figure, title: str, caption: str = "", half: bool = False) -> Self:
        """Two `half` charts in a row stand side by side on a wide screen."""
        return self._add("chart", figure=figure, title=title, caption=caption, half=half)

    def html(self) -> str:
        templates = jinja2.Environment(loader=TEMPLATES, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return templates.get_template("report.html").render(
            title=self._title,
            subtitle=self._subtitle,
            blocks=self._blocks,
            style=(STATIC / "style.css").read_text("utf-8"),
            scripts=[get_plotlyjs(), (STATIC / "charts.js").read_text("utf-8")],
        )

    def save(self, path: str | Path) -> Path:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.html(), "utf-8")
        return path

    def _add(self, kind: str, **block: Any) -> Self:
        self._blocks.append({"kind": kind, **block})
        return self
