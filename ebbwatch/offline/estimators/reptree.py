"""REPTree: an information-gain tree, cut back by reduced-error pruning."""

from typing import Any

import numpy as np

from ebbwatch.compiled import Floats, Ints
from ebbwatch.models.predictors import Predictor
from ebbwatch.models.trees import LEAF, Tree
from ebbwatch.offline.estimators.base import Classifier
from ebbwatch.offline.estimators.folds import stratified_folds
from ebbwatch.offline.estimators.growing import Grower, leaves
from ebbwatch.offline.export import forest


class REPTree(Classifier):
    """Grows on all but one of `folds` parts, and drops each split that does not lower the errors on that part.

    The held-out rows are then added to the leaves' counts, as in Weka.
    """

    def __init__(
        self, folds: int = 3, max_depth: int | None = None, min_samples_leaf: int = 2, random_state: Any = 0
    ) -> None:
        self.folds, self.max_depth, self.min_samples_leaf = folds, max_depth, min_samples_leaf
        self.random_state = random_state

    def _fit(self, features: Floats, labels: Ints, seed: int) -> Predictor:
        growing, held_out = stratified_folds(labels, self.folds, seed)[-1]
        tree = Grower(features, labels, np.ones(len(self.classes_))).grow(
            np.bincount(growing, minlength=len(labels)),
            c45=False,
            tries=features.shape[1],
            max_depth=self.max_depth,
            min_leaf=self.min_samples_leaf,
            seed=seed,
        )
        held = np.zeros(tree.value.shape)
        np.add.at(held, (leaves([tree], features[held_out])[:, 0], labels[held_out]), 1)
        left = _pruned(tree, held)
        counts = tree.value + held
        shares = counts / counts.sum(axis=1, keepdims=True)
        pruned = Tree.linked(left, left + 1, tree.feature, tree.threshold, tree.missing_right, shares)
        self.n_leaves_ = int((pruned.left == LEAF).sum())
        return forest([pruned], np.ones(1), features.shape[1])


def _pruned(tree: Tree, held: Floats) -> Ints:
    """The tree's links after pruning. `held` has the held-out class counts at the leaves, and gains the others'."""
    left, guess, inner = tree.left.copy(), tree.value.argmax(axis=1), np.flatnonzero(tree.left != LEAF)
    errors = held.sum(axis=1) - held[np.arange(len(held)), guess]
    for node in inner[::-1]:
        children = slice(left[node], left[node] + 2)
        held[node] = held[children].sum(axis=0)
        as_leaf, as_split = held[node].sum() - held[node, guess[node]], errors[children].sum()
        errors[node] = min(as_leaf, as_split)
        if as_leaf <= as_split:
            left[node] = LEAF
    for node in inner:  # parents come first, so a cut reaches everything below it
        if left[node] == LEAF:
            left[tree.left[node] : tree.left[node] + 2] = LEAF
    return left
