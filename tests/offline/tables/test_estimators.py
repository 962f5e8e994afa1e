import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

from ebbwatch.offline.estimators import (
    RESAMPLERS,
    SELECTORS,
    Binner,
    Calibration,
    REPTree,
    Selector,
    Stack,
    WeightedForest,
    information_gain,
    resample,
    stack,
)
from ebbwatch.offline.estimators.growing import Grower

X, Y = make_classification(
    2000, 8, n_informative=3, n_redundant=0, weights=[0.85], flip_y=0.05, shuffle=False, random_state=1
)
ORDER = np.random.default_rng(0).permutation(len(Y))
X, Y = X[ORDER].astype(np.float32), Y[ORDER]
SMALL_STACK = {"n_estimators": 4, "folds": 2, "learning_rate": 0.6}


@pytest.mark.parametrize(
    "estimator",
    [WeightedForest(10), REPTree(), Stack(**SMALL_STACK), Binner(), Selector()],
    ids=lambda e: type(e).__name__,
)
def test_scikit_learns_checks_pass(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_c45_splits_on_the_best_ratio_among_features_with_at_least_the_mean_gain():
    labels = np.repeat([0, 1], 500)
    balanced = np.repeat([0, 1, 0, 1], [400, 100, 100, 400])  # gain 0.28 bits, ratio 0.28
    lopsided = np.repeat([0, 1], [790, 210])  # gain 0.25, ratio 0.34
    useless = np.repeat([0, 1, 0, 1], [260, 240, 240, 260])
    grower = Grower(np.column_stack([balanced, lopsided, useless]).astype(np.float32), labels, np.ones(2))
    trees = [
        grower.grow(np.ones(1000, int), c45=c45, tries=3, max_depth=1, min_leaf=1, seed=0) for c45 in (False, True)
    ]
    assert [tree.feature[0] for tree in trees] == [0, 1]


def test_the_forests_votes_follow_its_formula_and_weak_trees_are_dropped():
    forest = WeightedForest(20, max_features=1, alphas=[0.25], powers=[3], drops=[0.25]).fit(X, Y)
    risk = 0.25 * abs(forest.out_of_bag_errors_ - forest.in_bag_errors_) + 0.75 * forest.out_of_bag_errors_
    expected = (forest.f_measures_ * (1 - risk)) ** 3
    expected[np.argsort(expected)[:5]] = 0
    np.testing.assert_allclose(forest.tree_weights_, expected / expected.sum(), atol=1e-5)
    assert len(forest.predictor_.arrays["roots"]) == 15


def test_the_search_sharpens_the_votes_when_most_trees_are_useless():
    noise = np.random.default_rng(0).normal(size=(len(Y), 20))
    forest = WeightedForest(60, max_depth=1, max_features=1).fit(np.column_stack([Y + noise[:, 0] / 3, noise]), Y)
    assert forest.p_ == 8


def test_class_weights_find_more_of_the_minority():
    forests = [
        WeightedForest(30, max_depth=4, class_weight=weights).fit(X[:1000], Y[:1000]) for weights in (None, "balanced")
    ]
    plain, weighted = (recall_score(Y[1000:], forest.predict(X[1000:])) for forest in forests)
    assert weighted > plain + 0.05


def test_a_missing_value_takes_the_likeliest_one():
    column = np.repeat([0.0, 1.0, 2.0], [30, 20, 150])[:, None]
    forest = WeightedForest(5).fit(column, column[:, 0].astype(int))
    assert forest.predict([[np.nan]]) == [2]


def test_reptree_prunes_noise_away():
    random = np.random.default_rng(0)
    labels = (X[:, 0] > 0) ^ (random.random(len(X)) < 0.15)
    tree = REPTree().fit(X, labels)
    assert tree.n_leaves_ < 40
    assert np.mean(tree.predict(X) == (X[:, 0] > 0)) > 0.96


def test_the_binner_puts_a_given_grouping_beside_the_fine_one():
    ages = np.arange(20.0, 60.0)[:, None]
    binner = Binner(fine=4, groups={0: [45]}).fit(ages)
    assert binner.transform([[44], [45], [np.nan]]).tolist() == [[0, 0, 1, 0, 1, 0], [0, 0, 1, 0, 0, 1], [0] * 6]
    assert binner.get_feature_names_out(["age"])[1] == "age in [30, 40)"
    assert Binner(fine=4, coarse=2).fit_transform(ages).sum(axis=0).tolist() == [10, 10, 10, 10, 20, 20]
    assert Binner(2, 0, even=True).fit_transform([[0], [1], [2], [10]]).sum(axis=0).tolist() == [3, 1]


@pytest.mark.parametrize("method", SELECTORS)
def test_selectors_find_the_features_that_matter(method):
    labels = X[:600, 4] + X[:600, 6] > 0
    assert Selector(method, keep=2).fit(X[:600], labels).get_support(indices=True).tolist() == [4, 6]


def test_information_gain_is_in_bits():
    assert information_gain(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 1])) == pytest.approx(1)


@pytest.mark.parametrize("name", RESAMPLERS[1:])
def test_resamplers_balance_within_their_cap(name):
    _, labels = resample(name, X, Y, max_rows=1000)
    assert 0.4 < labels.mean() < 0.65
    assert len(labels) <= 1000
    assert set(resample(name, X[:20], np.arange(20) < 1)[1]) == {False, True}


def test_calibration_undoes_balancing():
    random = np.random.default_rng(0)
    truth = random.beta(1, 9, 20_000)
    balanced = 9 * truth / (9 * truth + 1 - truth)
    probabilities = np.column_stack([1 - balanced, balanced])
    calibration = Calibration.fit(probabilities, random.random(len(truth)) < truth)
    assert np.abs(calibration.apply(probabilities)[:, 1] - truth).mean() < 0.005


def test_the_stack_keeps_the_real_class_balance():
    scores = Stack(n_estimators=10).fit(X[:1000], Y[:1000]).predict_proba(X[1000:])[:, 1]
    assert roc_auc_score(Y[1000:], scores) > 0.8
    assert scores.mean() == pytest.approx(Y[1000:].mean(), abs=0.04)


def test_time_ordered_folds_resample_only_earlier_rows(monkeypatch):
    seen = []

    def watch(name, features, labels, **more):
        seen.append(labels)
        return resample(name, features, labels, **more)

    monkeypatch.setattr(stack, "resample", watch)
    Stack(time_ordered=True, **SMALL_STACK).fit(X[:600], Y[:600])
    assert len(seen[0]) < len(seen[1]) < len(seen[2]) == 600
    assert all(np.array_equal(labels, Y[: len(labels)]) for labels in seen)
