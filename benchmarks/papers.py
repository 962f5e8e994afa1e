"""Reruns the comparisons of the four papers behind the table methods: python -m benchmarks.papers DATA [PAPER...]

DATA holds traffic/junctions.csv and tables/; docs/papers.md names their sources and explains the results.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from ebbwatch.cli.output import print_table
from ebbwatch.events.files import read_readings, read_table
from ebbwatch.offline.estimators import Stack, resample
from ebbwatch.offline.estimators.folds import stratified_folds
from ebbwatch.offline.estimators.resampling import standardiser
from ebbwatch.offline.estimators.stack import fit_adaboost
from ebbwatch.offline.tables.columns import fit_encoder
from ebbwatch.offline.tables.compare import compare_table
from ebbwatch.offline.tables.labelled import read_labelled
from ebbwatch.offline.tables.metrics import best_threshold
from ebbwatch.offline.tables.screening import screen
from ebbwatch.offline.tables.summary import results_grid

FOUR_TIERS = (1500, 3000, 5000)
CREDIT = [
    ("german_credit", "Credit amount", 1500),
    ("islr_credit", "Limit", 3000),
    ("bank_churners", "Credit_Limit", 3000),
]


def stacked_anomalies(data: Path) -> None:
    """The file has no labels, so an anomaly is an hour with over twice the junction's mean of the last four weeks."""
    ratio = pl.col("flow") / pl.col("flow").shift().rolling_mean(28 * 24)
    frame = read_readings(data / "traffic/junctions.csv").frame.select(
        *(ratio.shift(hours).over("sensor_id").alias(f"ratio_{hours}") for hours in (0, 1, 24, 168)),
        hour=pl.col("timestamp").dt.hour(),
        weekday=pl.col("timestamp").dt.weekday(),
        junction=pl.col("sensor_id").rank("dense"),
    )
    features = frame.drop_nulls().to_numpy().astype(np.float32)
    labels, rows = (features[:, 0] > 2).astype(int), []

    def judge(protocol, name, fitted, inputs, train, test):
        threshold = best_threshold(labels[train] == 1, fitted.predict_proba(inputs[train])[:, 1])
        scores = fitted.predict_proba(inputs[test])[:, 1]
        auc, f1 = roc_auc_score(labels[test], scores), f1_score(labels[test], scores >= threshold)
        rows.append([protocol, name, f"{auc:.3f}", f"{f1:.3f}"])

    train, test = stratified_folds(labels, 4, 0)[0]
    judge(
        "count as input, random split",
        "stack + smote-tomek",
        Stack().fit(features[train], labels[train]),
        features,
        train,
        test,
    )

    protocol, earlier = "earlier counts only, split by time", features[:, 1:]
    train, test = np.split(np.arange(len(labels)), [len(labels) * 3 // 4])
    earlier = standardiser(earlier[train]).apply(earlier)
    for resampler in ("smote", "smote-enn", "smote-tomek"):
        stack = Stack(resampler, time_ordered=True).fit(earlier[train], labels[train])
        judge(protocol, f"stack + {resampler}", stack, earlier, train, test)
    balanced = resample("smote-tomek", earlier[train], labels[train], max_rows=10_000)
    members = {
        "decision-tree": DecisionTreeClassifier(max_depth=8, min_samples_leaf=5, random_state=0).fit(*balanced),
        "random-forest": RandomForestClassifier(max_depth=8, random_state=0).fit(*balanced),
        "adaboost": fit_adaboost(*balanced, rounds=50, seed=0),
    }
    for name, member in members.items():
        judge(protocol, f"{name} + smote-tomek", member, earlier, train, test)
    print_table(["Protocol", "Model", "AUC", "F1"], rows, f"Paper 1: junctions, {labels.mean():.1%} anomalous")


def resampled_churn(data: Path) -> None:
    path = data / "tables/bank_churn.csv"
    table = read_labelled(path, "churn")
    features = fit_encoder(table, screen(table).columns, {}, 0)[1]
    features, labels = resample("smote-enn", standardiser(features).apply(features), table.labels)
    aucs, accuracies = [], []
    for train, test in stratified_folds(labels, 5, 0):
        scores = XGBClassifier(n_jobs=1).fit(features[train], labels[train]).predict_proba(features[test])[:, 1]
        aucs.append(roc_auc_score(labels[test], scores))
        accuracies.append(np.mean((scores >= 0.5) == labels[test]))
    leaky = [["xgboost", "smote-enn", f"{np.mean(aucs):.3f}", f"{np.mean(accuracies):.3f}"]]
    print_table(["Algorithm", "Resampling", "AUC", "Accuracy"], leaky, "Paper 2: balanced before the split")

    algorithms, resamplers = ["decision-tree", "random-forest", "xgboost"], ["none", "under", "smote", "smote-enn"]
    honest = compare_table(path, "churn", algorithms=algorithms, resamplers=resamplers, threshold=0.5)
    print_table(*results_grid(honest), "Paper 2: balanced inside the folds")
    narrowed = compare_table(
        path, "churn", algorithms=["xgboost"], resamplers=["smote-enn"], select="chi-square", pca=True, threshold=0.5
    )
    print_table(*results_grid(narrowed), "Paper 2: the same with chi-square selection and PCA")


def weighted_forest(data: Path) -> None:
    algorithms = ["naive-bayes", "random-forest", "weighted-forest"]
    result = compare_table(data / "tables/online_shoppers.csv", "Revenue", algorithms=algorithms, resamplers=["none"])
    print_table(*results_grid(result), "Paper 3: online shoppers")
    cells = [[each.algorithm, *np.ravel(each.metrics.confusion)] for each in result.results]
    print_table(["Algorithm", "True negatives", "False positives", "False negatives", "True positives"], cells)


def credit_tiers(data: Path) -> None:
    """Each figure is what `table compare` prints, with the flags that docs/papers.md gives."""
    cases = [(name, target, tiers) for name, target, cut in CREDIT for tiers in (FOUR_TIERS, (cut,))]
    algorithms, rows = ["naive-bayes", "random-forest", "random-tree", "reptree"], []
    for name, target, tiers in [*cases, ("credit_screening", "A16", ())]:
        table = read_table(data / f"tables/{name}.csv").frame
        if name == "bank_churners":  # the paper uses facts about the applicant, not the account's use
            table = table.select(*table.columns[2:9], target)
        compare = partial(compare_table, table, target, tiers=tiers, resamplers=["none"])
        binned = compare(algorithms=algorithms, even_bins=3)
        results = sorted(binned.results, key=lambda result: algorithms.index(result.algorithm))
        results += compare(algorithms=["naive-bayes"]).results
        majority = np.bincount(results[0].held_out.labels).max() / binned.rows
        shares = [majority, *(result.metrics.accuracy for result in results)]
        rows.append([name, len(binned.target.classes), *(f"{100 * share:.1f}" for share in shares)])
    headers = ["Data", "Classes", "Majority", *algorithms, "naive-bayes, no --even-bins"]
    print_table(headers, rows, "Paper 4: accuracy on 3 bins of equal width")


PAPERS = {1: stacked_anomalies, 2: resampled_churn, 3: weighted_forest, 4: credit_tiers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("papers", type=int, nargs="*", metavar="PAPER", help="1 to 4; all if none is given")
    arguments = parser.parse_args()
    for number, rerun in PAPERS.items():
        if number in (arguments.papers or PAPERS):
            rerun(arguments.data)
