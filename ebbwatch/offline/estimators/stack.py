"""A decision tree, a random forest and AdaBoost, whose out-of-fold probabilities train XGBoost."""

from typing import Any

import numpy as np
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from ebbwatch.compiled import Floats, Ints
from ebbwatch.models.predictors import Predictor, Prepared, Stacked
from ebbwatch.offline.estimators.base import Classifier
from ebbwatch.offline.estimators.folds import Folds, stratified_folds
from ebbwatch.offline.estimators.resampling import resample, standardiser
from ebbwatch.offline.export import to_predictor


class Stack(Classifier):
    """Each fold's training part is imputed, scaled and resampled on its own.

    XGBoost learns from rows that were not resampled, so the probabilities hold at the real class balance. With
    `time_ordered`, rows must be sorted by time, and each fold is predicted only from the rows before it.
    """

    def __init__(
        self,
        resampler: str = "smote-tomek",
        max_resampled_rows: int = 10_000,
        folds: int = 3,
        time_ordered: bool = False,
        n_estimators: int = 100,
        max_depth: int = 8,
        learning_rate: float = 0.1,
        random_state: Any = 0,
    ) -> None:
        self.resampler, self.max_resampled_rows = resampler, max_resampled_rows
        self.folds, self.time_ordered = folds, time_ordered
        self.n_estimators, self.max_depth, self.learning_rate = n_estimators, max_depth, learning_rate
        self.random_state = random_state

    def _fit(self, features: Floats, labels: Ints, seed: int) -> Predictor:
        classes, votes, truths = len(self.classes_), [], []
        for train, test in self._folds(labels, seed):
            if len(test) and len(np.unique(labels[train])) == classes:
                scaler = standardiser(features[train])
                bases = self._fit_bases(scaler.apply(features[train]), labels[train], seed)
                votes.append(Stacked.votes(bases, scaler.apply(features[test])))
                truths.append(labels[test])

        scaler = standardiser(features)
        bases = self._fit_bases(scaler.apply(features), labels, seed)
        if not truths or len(np.unique(np.concatenate(truths))) < classes:  # a class is too rare to hold out
            votes, truths = [Stacked.votes(bases, scaler.apply(features))], [labels]
        meta = XGBClassifier(
            n_estimators=max(10, round(6 / self.learning_rate)),
            learning_rate=self.learning_rate,
            max_depth=3,
            monotone_constraints=(1, 1, 1) if classes == 2 else None,  # a member's higher vote never lowers the result
            random_state=seed,
            n_jobs=1,
        ).fit(np.concatenate(votes), np.concatenate(truths))
        return Prepared.of(scaler, Stacked.of(bases, to_predictor(meta)))

    def _folds(self, labels: Ints, seed: int) -> Folds:
        if not self.time_ordered:
            return stratified_folds(labels, self.folds, seed)
        # Cut where the rarest class divides evenly, so that every block has some of it.
        rare = np.flatnonzero(labels == np.bincount(labels).argmin())
        cuts = [*rare[np.arange(1, self.folds + 1) * len(rare) // (self.folds + 1)], len(labels)]
        return [(np.arange(cuts[fold]), np.arange(cuts[fold], cuts[fold + 1])) for fold in range(self.folds)]

    def _fit_bases(self, features: Floats, labels: Ints, seed: int) -> list[Predictor]:
        rows = resample(self.resampler, features, labels, seed=seed, max_rows=self.max_resampled_rows)
        members = [
            DecisionTreeClassifier(max_depth=self.max_depth, min_samples_leaf=5, random_state=seed).fit(*rows),
            RandomForestClassifier(self.n_estimators, max_depth=self.max_depth, random_state=seed).fit(*rows),
            fit_adaboost(*rows, rounds=max(1, self.n_estimators // 2), seed=seed),
        ]
        return [to_predictor(member) for member in members]


def fit_adaboost(features: Floats, labels: Ints, rounds: int, seed: int, depth: int = 1, rate: float = 1.0) -> Any:
    stump = DecisionTreeClassifier(max_depth=depth)
    try:
        return AdaBoostClassifier(stump, n_estimators=rounds, learning_rate=rate, random_state=seed).fit(
            features, labels
        )
    except ValueError:  # AdaBoost refuses to start from a tree that is no better than chance
        return stump.set_params(random_state=seed).fit(features, labels)
