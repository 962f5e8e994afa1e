"""Dealing rows into folds."""

import numpy as np

from ebbwatch.compiled import Ints

Folds = list[tuple[Ints, Ints]]  # each one's training rows and test rows


def stratified_folds(labels: Ints, count: int, seed: int) -> Folds:
    """Unlike scikit-learn's, it takes classes with fewer rows than folds."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    fold = np.empty(len(labels), np.int64)
    fold[shuffled[np.argsort(labels[shuffled], kind="stable")]] = np.arange(len(labels)) % count
    return [(np.flatnonzero(fold != number), np.flatnonzero(fold == number)) for number in range(count)]
