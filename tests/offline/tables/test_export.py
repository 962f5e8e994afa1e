"""Exported models give their library's results, whatever the batch, and damaged ones are refused."""

import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    AdaBoostClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from ebbwatch.errors import EbbwatchError
from ebbwatch.models.folder import Manifest, Model
from ebbwatch.models.predictors import load_predictor
from ebbwatch.offline.export import to_predictor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
FULL = random.normal(size=(1501, 6)).astype(np.float32)
FULL[:, 5] = FULL[:, 5].round()  # values that fall exactly on XGBoost's thresholds
HOLED = np.where(random.random(FULL.shape) < 0.1, np.nan, FULL)
SIGNAL = 2 * FULL[:, 0] + FULL[:, 1] * FULL[:, 5] + np.isnan(HOLED[:, 2]) + random.normal(size=len(FULL))
TARGETS = {
    "two": (SIGNAL > 1).astype(int),
    "three": np.digitize(SIGNAL, [-1, 1]),
    "number": np.exp(SIGNAL / 6),
    "numbers": np.column_stack([SIGNAL / 4, FULL[:, 3]]),
}
CLASSIFIERS = [
    (DecisionTreeClassifier(), HOLED),
    (DecisionTreeClassifier(min_samples_split=10_000), HOLED),
    (RandomForestClassifier(8, max_depth=5), HOLED),
    (RandomForestClassifier(8), HOLED),
    (ExtraTreesClassifier(4), HOLED),
    (AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=10), FULL),
    (XGBClassifier(n_estimators=15, n_jobs=1), HOLED),
    (XGBClassifier(n_estimators=5, max_depth=14, min_child_weight=0, tree_method="exact", gamma=0.3, n_jobs=1), HOLED),
    (GaussianNB(), FULL),
    (MLPClassifier((8, 4), max_iter=5), FULL),
    (make_pipeline(SimpleImputer(), StandardScaler(), SelectKBest(k=5), PCA(4), LogisticRegression()), HOLED),
    (VotingClassifier([("a", GaussianNB()), ("b", DecisionTreeClassifier())], voting="soft", weights=[3, 1]), FULL),
]
REGRESSORS = [
    (DecisionTreeRegressor(), HOLED),
    (RandomForestRegressor(5, max_depth=11), HOLED),
    (XGBRegressor(n_estimators=15, n_jobs=1), HOLED),
    (Ridge(), FULL),
    (MLPRegressor(hidden_layer_sizes=(8, 4), max_iter=5), FULL),
]
CASES = [
    *((*case, target) for case in CLASSIFIERS for target in ("two", "three")),
    *((*case, target) for case in REGRESSORS for target in ("number", "numbers")),
    (XGBRegressor(n_estimators=15, objective="reg:tweedie", n_jobs=1), HOLED, "number"),
    (PoissonRegressor(), FULL, "number"),
]


@pytest.mark.parametrize(("estimator", "features", "target"), CASES, ids=lambda value: type(value).__name__)
def test_a_saved_model_agrees_with_its_library_in_any_batch(estimator, features, target):
    estimator.fit(features[:1000], TARGETS[target][:1000])
    saved = Model(Manifest(stream="records", algorithm="any"), to_predictor(estimator).arrays).files
    predictor = load_predictor(Model.of_files(saved, "memory").arrays)

    expected = estimator.predict_proba(features) if is_classifier(estimator) else estimator.predict(features)
    together = predictor.predict(features)
    np.testing.assert_allclose(together, expected.reshape(len(features), -1), atol=1e-5, rtol=0)
    contributions = predictor.contributions(features, predictor.n_outputs - 1)
    for rows in (slice(0, 0), slice(7, 8), slice(126, 133)):
        assert np.array_equal(predictor.predict(features[rows]), together[rows])
        assert np.array_equal(predictor.contributions(features[rows], predictor.n_outputs - 1), contributions[rows])
    if target != "numbers" and together.std(axis=0).max() > 1e-9 and "MLP" not in repr(estimator):
        assert np.corrcoef(contributions[:, 0], FULL[:, 0])[0, 1] > 0.3


def test_an_offset_is_xgboosts_base_margin():
    margin = FULL[:, 0].astype(np.float64)
    fitted = XGBClassifier(n_estimators=5, n_jobs=1).fit(HOLED, TARGETS["two"], base_margin=margin)
    expected = fitted.predict_proba(HOLED, base_margin=margin)
    np.testing.assert_allclose(to_predictor(fitted).predict(HOLED, offset=margin), expected, atol=1e-5)


def test_early_stopping_is_kept():
    fitted = XGBClassifier(n_estimators=60, learning_rate=1, early_stopping_rounds=5, n_jobs=1)
    fitted.fit(HOLED[:700], TARGETS["two"][:700], eval_set=[(HOLED[700:], TARGETS["two"][700:])], verbose=False)
    np.testing.assert_allclose(to_predictor(fitted).predict(HOLED), fitted.predict_proba(HOLED), atol=1e-5)


def test_a_trees_contributions_add_up_to_its_prediction():
    predictor = to_predictor(DecisionTreeRegressor().fit(HOLED, SIGNAL))
    np.testing.assert_allclose(predictor.contributions(HOLED).sum(axis=1) + SIGNAL.mean(), SIGNAL, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("left", lambda left: np.where(left > 0, left + 10_000, left)),
        ("left", np.zeros_like),
        ("left", lambda left: left[:-1]),
        ("left", lambda left: left + 0.5),
        ("feature", lambda feature: feature + 6),
        ("feature", lambda feature: feature - 6),
        ("roots", lambda roots: roots - 1),
        ("roots", np.zeros_like),
        ("first_output", lambda first: first + 1),
        ("threshold", lambda threshold: threshold[:3]),
        ("value", lambda value: value[:-1]),
        ("value", lambda value: value * np.nan),
        ("base", lambda base: base[:0]),
        ("link", lambda link: link + 9),
        ("kind", lambda kind: np.array("Other")),
    ],
)
def test_damaged_arrays_are_refused(name, damage):
    arrays = to_predictor(RandomForestClassifier(2, max_depth=3).fit(FULL, TARGETS["two"])).arrays
    with pytest.raises(EbbwatchError, match="damaged"):
        load_predictor({**arrays, name: damage(arrays[name])})


def test_rows_of_the_wrong_width_are_refused():
    with pytest.raises(ValueError, match="6 features"):
        to_predictor(DecisionTreeClassifier().fit(FULL, TARGETS["two"])).predict(FULL[:, :5])
