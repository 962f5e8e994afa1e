"""The HTML report of `table compare`."""

import numpy as np
import plotly.graph_objects as go
from sklearn.metrics import precision_recall_curve, roc_curve

from ebbwatch.models.tables.scorer import Target
from ebbwatch.offline.estimators import RESAMPLERS
from ebbwatch.offline.tables.breakdown import Attribute
from ebbwatch.offline.tables.compare import Comparison, Result
from ebbwatch.offline.tables.metrics import judged_classes, reliability
from ebbwatch.offline.tables.summary import groups_grid, ranking_grid, results_grid
from ebbwatch.reports import COLOURS, Report, chart, plain

CURVES = 4
CURVE_POINTS = 200
CHARTED_ATTRIBUTES = 24
LABEL_LENGTH = 32

_BLUES = [[0, "#f4f8fb"], [1, COLOURS["sky"]]]  # light enough for dark text throughout
_DIAGONAL = {"x": [0, 1], "y": [0, 1], "mode": "lines", "showlegend": False, "hoverinfo": "skip"}


def comparison_report(comparison: Comparison) -> Report:
    target, best = comparison.target, comparison.results[0]
    leaders: dict[str, Result] = {}  # each algorithm with its best resampler
    for result in comparison.results:
        leaders.setdefault(result.algorithm, result)
    shown, two = list(leaders.values())[:CURVES], len(target.classes) == 2
    rates = f"Rates are for {target.classes[target.positive or 0]!r}." if two else "Rates are means over the classes."

    subtitle = f"{comparison.rows:,} rows, cross-validated in {comparison.folds} folds. {rates}"
    report = Report(f"Predicting {target.name}", subtitle).figures(
        {
            "Best": _name(best),
            "AUC": f"{best.metrics.auc:.3f} ± {best.metrics.auc_spread:.3f}",
            "F1": f"{best.metrics.f1:.3f}",
            "Accuracy": f"{best.metrics.accuracy:.1%}",
            "Majority class alone": f"{best.metrics.majority_accuracy:.1%}",
        }
    )
    if comparison.left_out:
        report.table(["Column", "Why"], comparison.left_out.items(), "Columns that no model saw")
    report.section(
        "Algorithms by resamplers",
        "Preparation and resampling were fitted on each fold's training rows, and the models are not tuned. "
        f"AUC varies by {best.metrics.auc_spread:.3f} between folds, so much smaller gaps mean little.",
    )
    report.chart(_auc_grid(comparison.results, list(leaders)), "AUC", half=True)
    report.chart(_calibration(shown, target), "Calibration: true to its word on the diagonal", half=True)
    pooled = "" if two else "Each class against the rest, pooled."
    roc, precision_recall = _curves(shown, target)
    report.chart(roc, "ROC curves", pooled, half=True).chart(
        precision_recall, "Precision and recall", pooled, half=True
    )

    report.section("Confusion matrices", "Each algorithm with its best resampler, on held-out rows.")
    for result in leaders.values():
        report.chart(_confusion(result, target), _name(result), half=True)
    if comparison.groups:
        report.section(
            f"By {comparison.group_column}",
            f"How {_name(best)} treats each group. It never saw this column, but others may stand in for it.",
        ).table(*groups_grid(comparison))

    report.section("What goes with the outcome", "Each column on its own, over all rows. This shows no causes.")
    report.table(*ranking_grid(comparison), "Feature ranking")
    for attribute in comparison.attributes[:CHARTED_ATTRIBUTES]:
        report.chart(_outcome_by(attribute, target), attribute.name, half=True)
    return report.section("Every result").table(*results_grid(comparison))


def _name(result: Result) -> str:
    return result.algorithm + ("" if result.resample == "none" else f" + {result.resample}")


def _auc_grid(results: list[Result], algorithms: list[str]) -> go.Figure:
    aucs = {(result.algorithm, result.resample): result.metrics.auc for result in results}
    resamplers = [name for name in RESAMPLERS if (algorithms[0], name) in aucs]
    grid = [[aucs[algorithm, resampler] for resampler in resamplers] for algorithm in algorithms]
    cells = go.Heatmap(z=grid, x=resamplers, y=algorithms, texttemplate="%{z:.3f}", hoverinfo="skip")
    return chart(cells.update(colorscale=_BLUES, showscale=False, xgap=2, ygap=2), yaxis_autorange="reversed")


def _diagonal() -> go.Scatter:
    return go.Scatter(_DIAGONAL, line={"color": COLOURS["grey"], "dash": "dot", "width": 1})


def _calibration(results: list[Result], target: Target) -> go.Figure:
    lines = []
    for result in results:
        said, happened, rows = reliability(result.held_out, target)
        lines.append(go.Scatter(x=said, y=happened, name=_name(result), hovertext=[f"{n:,} rows" for n in rows]))
    return chart(*lines, _diagonal(), x="Probability given", y="Share that came true")


def _curves(results: list[Result], target: Target) -> tuple[go.Figure, go.Figure]:
    rocs: list[go.Scatter] = []
    precision_recalls: list[go.Scatter] = []
    judged = judged_classes(target)
    for result in results:
        truth = (result.held_out.labels[:, None] == judged).ravel()
        scores = result.held_out.scores.probabilities[:, judged].ravel()
        precision, recall, _ = precision_recall_curve(truth, scores)
        for lines, (x, y) in ((rocs, roc_curve(truth, scores)[:2]), (precision_recalls, (recall[:-1], precision[:-1]))):
            kept = np.unique(np.linspace(0, len(x) - 1, CURVE_POINTS).astype(int))
            lines.append(go.Scatter(x=x[kept], y=y[kept], name=_name(result), mode="lines"))
    return (
        chart(*rocs, _diagonal(), x="False-positive rate", y="Recall"),
        chart(*precision_recalls, x="Recall", y="Precision", yaxis_range=[0, 1.02]),
    )


def _confusion(result: Result, target: Target) -> go.Figure:
    counts, names = np.array(result.metrics.confusion), [plain(label) for label in target.classes]
    shares = counts / counts.sum(axis=1, keepdims=True)
    cells = go.Heatmap(z=shares, x=names, y=names, text=counts.tolist(), texttemplate="%{text:,}", hoverinfo="skip")
    cells.update(colorscale=_BLUES, showscale=False, zmin=0, zmax=1, xgap=2, ygap=2)
    figure = chart(cells, x="Predicted", y="Actual", height=130 + 30 * len(names), yaxis_autorange="reversed")
    return figure.update_layout(xaxis_type="category", yaxis_type="category")


def _outcome_by(attribute: Attribute, target: Target) -> go.Figure:
    counts = np.array(list(attribute.counts.values()))
    sizes, places, judged = counts.sum(axis=1), list(range(len(counts))), judged_classes(target)
    bars = [
        go.Bar(x=places, y=counts[:, label] / sizes, name=plain(target.classes[label]), hoverinfo="y+text").update(
            hovertext=[f"{count:,} of {size:,} rows" for count, size in zip(counts[:, label], sizes, strict=True)]
        )
        for label in judged
    ]
    share = f"Share {target.classes[judged[0]]}"[:LABEL_LENGTH] if len(judged) == 1 else "Share of rows"
    figure = chart(*bars, y=share, height=280, barmode="stack", yaxis_tickformat=".0%")
    return figure.update_xaxes(tickvals=places, ticktext=[plain(name[:LABEL_LENGTH]) for name in attribute.counts])
