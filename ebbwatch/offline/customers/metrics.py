"""How good predictions were."""

import numpy as np
from scipy.stats import rankdata

from ebbwatch.compiled import Bools, Floats
from ebbwatch.offline.ranking import auc

INTERVAL = 0.8
TAILS = (0.1, 0.9)

_SHOWN = {
    "auc": ("Churn AUC", ".3f"),
    "log_loss": ("Log loss", ".3f"),
    "calibration_error": ("Calibration", ".3f"),
    "gini": ("CLV Gini", ".3f"),
    "rmse": ("RMSE", ",.1f"),
    "mae": ("MAE", ",.1f"),
    "mape": ("MAPE", ".0%"),
    "bias": ("Bias", "+.0%"),
}


def churn_metrics(churned: Bools, probability: Floats) -> dict[str, float | None]:
    right = np.where(churned, probability, 1 - probability)
    return {
        "auc": auc(churned, probability),
        "log_loss": float(-np.log(np.maximum(right, 1e-6)).mean()),
        "calibration_error": calibration_error(churned, probability),
    }


def clv_metrics(spend: Floats, predicted: Floats) -> dict[str, float | None]:
    """MAPE covers only those who spent: for anyone else it is undefined."""
    errors, spent = predicted - spend, spend > 0
    return {
        "gini": gini(spend, predicted),
        "rmse": float(np.sqrt((errors**2).mean())),
        "mae": float(np.abs(errors).mean()),
        "mape": float(np.abs(errors[spent] / spend[spent]).mean()) if spent.any() else None,
        "bias": float(errors.sum() / spend.sum()) if spend.sum() > 0 else None,
    }


def gini(actual: Floats, predicted: Floats) -> float | None:
    """Normalised: 1 for a perfect ranking by value, 0 for a random one."""
    best, achieved = ((rankdata(by) - (len(by) + 1) / 2) @ actual for by in (actual, predicted))
    return float(achieved / best) if best > 0 else None


def calibration_error(truth: Bools, probability: Floats) -> float:
    """The mean gap between predicted and observed rates, over tenths of the customers by probability."""
    gaps = (probability - truth)[np.argsort(probability, kind="stable")]
    return float(sum(abs(tenth.sum()) for tenth in np.array_split(gaps, 10)) / len(truth))


def interval_metrics(spend: Floats, low: Floats, high: Floats) -> dict[str, float | None]:
    """Coverage, and Winkler's score beside that of the best interval that is the same for everyone."""
    if not len(spend):
        return dict.fromkeys(("coverage", "score", "constant_score"))
    tails = np.quantile(spend, TAILS)

    def score(low: Floats, high: Floats) -> float:
        return float(
            (high - low + 2 / (1 - INTERVAL) * (np.maximum(low - spend, 0) + np.maximum(spend - high, 0))).mean()
        )

    coverage = float(((low <= spend) & (spend <= high)).mean())
    return {"coverage": coverage, "score": score(low, high), "constant_score": score(*tails)}


def metrics_table(models: dict[str, dict[str, float | None]]) -> tuple[list[str], list[list[str | None]]]:
    """Headers, and a row of text for each model."""
    rows = [
        [
            name,
            *(None if (value := metrics.get(key)) is None else f"{value:{form}}" for key, (_, form) in _SHOWN.items()),
        ]
        for name, metrics in models.items()
    ]
    return ["Model", *(header for header, _ in _SHOWN.values())], rows
