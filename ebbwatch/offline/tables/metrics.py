"""How well held-out rows were predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.metrics import average_precision_score

from ebbwatch.compiled import Bools, Floats, Ints
from ebbwatch.models.tables.scorer import Scores, Target
from ebbwatch.offline.ranking import auc

F1_NOISE = 0.02


@dataclass(frozen=True)
class HeldOut:
    """Predictions for rows that the model which made them never saw."""

    rows: Ints
    folds: Ints
    labels: Ints
    scores: Scores

    @classmethod
    def of(cls, labels: Ints, tests: Sequence[Ints], scores: Sequence[Scores]) -> Self:
        rows, folds = np.concatenate(tests), np.repeat(np.arange(len(tests)), list(map(len, tests)))
        joined = map(np.concatenate, zip(*(vars(fold).values() for fold in scores), strict=True))
        return cls(rows, folds, labels[rows], Scores(*joined))


@dataclass(frozen=True)
class Metrics:
    """Of two classes, the rates are the positive one's. Of more, they are means over each class against the rest."""

    auc: float  # the mean over the folds
    auc_spread: float  # its standard deviation between folds
    average_precision: float
    f1: float
    precision: float
    recall: float
    specificity: float
    fpr: float
    accuracy: float
    majority_accuracy: float  # of always answering the commonest class
    brier: float
    calibration_error: float
    confusion: list[list[int]]  # [actual][predicted]


def measure(held_out: HeldOut, target: Target) -> Metrics:
    labels, scores, classes = held_out.labels, held_out.scores, len(target.classes)
    judged = judged_classes(target)
    folds = [held_out.folds == fold for fold in np.unique(held_out.folds)]
    aucs = np.array([mean_auc(labels[fold], scores.probabilities[fold]) for fold in folds])
    confusion = np.bincount(labels * classes + scores.predicted, minlength=classes**2).reshape(classes, classes)
    hits, actual, called = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)

    def rate(part: Ints, whole: Ints) -> float:
        return float((part / np.maximum(whole, 1))[judged].mean())

    fpr = rate(called - hits, len(labels) - actual)
    said, happened, rows = reliability(held_out, target)
    precisions = [average_precision_score(labels == label, scores.probabilities[:, label]) for label in judged]
    return Metrics(
        auc=float(np.nanmean(aucs)),
        auc_spread=float(np.nanstd(aucs)),
        average_precision=float(np.mean(precisions)),
        f1=rate(2 * hits, actual + called),
        precision=rate(hits, called),
        recall=rate(hits, actual),
        specificity=1 - fpr,
        fpr=fpr,
        accuracy=float(hits.sum() / len(labels)),
        majority_accuracy=float(actual.max() / len(labels)),
        brier=float(((scores.probabilities - np.eye(classes)[labels])[:, judged] ** 2).sum(axis=1).mean()),
        calibration_error=float(np.abs(said - happened) @ rows / len(labels)),
        confusion=confusion.tolist(),
    )


def judged_classes(target: Target) -> list[int]:
    return [target.positive or 0] if len(target.classes) == 2 else list(range(len(target.classes)))


def reliability(held_out: HeldOut, target: Target) -> tuple[Floats, Floats, Ints]:
    """For each tenth of `probability` that occurs: its mean, how often it came true, and the number of rows."""
    scores = held_out.scores
    came_true = held_out.labels == (target.positive if len(target.classes) == 2 else scores.predicted)
    tenth = scores.tenths()
    said, happened, rows = (np.bincount(tenth, weights) for weights in (scores.probability, came_true, None))
    return said[rows > 0] / rows[rows > 0], happened[rows > 0] / rows[rows > 0], rows[rows > 0]


def mean_auc(labels: Ints, probabilities: Floats) -> float:
    """NaN unless two classes occur."""
    present = np.unique(labels)[-1 if probabilities.shape[1] == 2 else 0 :]
    return float(np.array([auc(labels == label, probabilities[:, label]) for label in present], float).mean())


def best_threshold(is_positive: Bools, probability: Floats, weights: Floats | None = None) -> float:
    """The threshold with the best F1 for the rarer side.

    For calibrated probabilities that is half of the best F1, which varies far less than the best cut itself. The
    cut is used only where it does clearly better, as it can for the coarse scores of a single tree.
    """
    weights = np.ones(len(probability)) if weights is None else weights
    if weights[is_positive].sum() > weights[~is_positive].sum():
        return 1 - best_threshold(~is_positive, 1 - probability, weights)
    order = np.argsort(-probability, kind="stable")
    f1 = 2 * (is_positive * weights)[order].cumsum() / (weights[order].cumsum() + weights[is_positive].sum())
    ranked = probability[order]
    f1[:-1][ranked[1:] == ranked[:-1]] = 0  # no threshold parts equal scores
    best = int(f1.argmax())
    if f1[max(np.count_nonzero(ranked >= f1[best] / 2) - 1, 0)] >= f1[best] - F1_NOISE:
        return float(f1[best] / 2)
    return float(ranked[best : best + 2].mean())
