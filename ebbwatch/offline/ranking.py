"""How well scores put one class above the other."""

from scipy.stats import rankdata

from ebbwatch.compiled import Bools, Floats


def auc(is_positive: Bools, scores: Floats) -> float | None:
    """None unless both kinds of row occur."""
    positives = int(is_positive.sum())
    if positives in (0, len(is_positive)):
        return None
    return float((rankdata(scores)[is_positive].mean() - (positives + 1) / 2) / (len(is_positive) - positives))
