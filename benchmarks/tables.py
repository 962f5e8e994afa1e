"""Quality and speed of the table commands: python -m benchmarks.tables DATA [quality] [shuffled] [speed]

DATA holds tables/; docs/papers.md names the sources. Speeds are the best of five runs in CPU time, on one core.
"""

import argparse
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier, StackingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits
from xgboost import DMatrix, XGBClassifier

from ebbwatch.cli.output import print_table
from ebbwatch.demo.records import simulate_records
from ebbwatch.engine.partition import Partition
from ebbwatch.engine.processor import Setup
from ebbwatch.events.files import read_table, write_frame
from ebbwatch.offline.estimators import Stack, WeightedForest
from ebbwatch.offline.export import to_predictor
from ebbwatch.offline.tables.columns import fit_encoder
from ebbwatch.offline.tables.compare import compare_table
from ebbwatch.offline.tables.labelled import read_labelled
from ebbwatch.offline.tables.predict import predict_table
from ebbwatch.offline.tables.screening import screen
from ebbwatch.offline.tables.train import train_table
from ebbwatch.streams.records.processor import RecordsProcessor
from ebbwatch.streams.records.spec import RECORDS

TARGETS = {
    "bank_churn": "churn",
    "telco_churn": "Churn",
    "bank_churners": "Attrition_Flag",
    "german_credit": "Risk",
    "credit_screening": "A16",
    "online_shoppers": "Revenue",
}
BATCH = 2_000


def quality(data: Path, budget_seconds: float) -> None:
    rows = []
    for name, target in TARGETS.items():
        wall, cpu = time.monotonic(), time.process_time()
        metrics = train_table(data / f"tables/{name}.csv", target, budget_seconds=budget_seconds).manifest.metrics
        figures = [f"{metrics[each]:.4f}" for each in ("auc", "f1", "calibration_error")]
        rows.append([name, *figures, f"{time.monotonic() - wall:.0f}", f"{time.process_time() - cpu:.0f}"])
    print_table(["Table", "AUC", "F1", "Calibration error", "Seconds", "CPU seconds"], rows, "table train")


def shuffled(data: Path) -> None:
    frame = read_table(data / "tables/german_credit.csv").frame.with_columns(pl.col("Risk").shuffle(seed=0))
    aucs = [result.metrics.auc for result in compare_table(frame, "Risk").results]
    print(f"Shuffled labels: {len(aucs)} AUCs from {min(aucs):.3f} to {max(aucs):.3f}, mean {np.mean(aucs):.3f}")


def speed(data: Path) -> None:
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        rows = [
            [job, f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.1f}"]
            for job, ours, theirs in (*_estimators(data), *_serving(Path(folder)))
        ]
    print_table(["Job", "ebbwatch, microseconds a row", "Library", "Times faster"], rows, "Speed")


def _microseconds(rows, job, *arguments, repeats=1):
    def once():
        started = time.process_time()
        for _ in range(repeats):
            job(*arguments)
        return time.process_time() - started

    return min(once() for _ in range(5)) * 1e6 / repeats / rows


def _estimators(data):
    table = read_labelled(data / "tables/online_shoppers.csv", "Revenue")
    features, labels = fit_encoder(table, screen(table).columns, {}, 0)[1], table.labels
    for depth in (8, None):
        forests = WeightedForest(max_depth=depth), RandomForestClassifier(max_depth=depth, random_state=0)
        size = f"100 trees of depth {depth or 'unlimited'}"
        yield f"Fit a forest, {size}", *(_microseconds(len(labels), each.fit, features, labels) for each in forests)
        yield f"Score it, {size}", *(_microseconds(len(labels), each.predict_proba, features) for each in forests)

    members = [
        ("tree", DecisionTreeClassifier(max_depth=8)),
        ("forest", RandomForestClassifier(max_depth=8)),
        ("adaboost", AdaBoostClassifier()),
    ]
    some = features[::6], labels[::6]
    theirs = StackingClassifier(members, XGBClassifier(n_estimators=60, max_depth=3, n_jobs=1), cv=3).fit(*some)
    ours, row = to_predictor(Stack().fit(*some)), features[:1]
    yield (
        "One row through the stack",
        _microseconds(1, ours.predict, row, repeats=1000),
        _microseconds(1, theirs.predict_proba, row, repeats=10),
    )


def _serving(folder):
    """Beside pandas, a one-hot encoder and XGBoost with the same number and depth of trees."""
    known, new = simulate_records(5_000), simulate_records(50_000, seed=1).drop("churned")
    model = train_table(known, "churned", algorithm="xgboost", folds=2)
    settings = model.manifest.metrics["members"][0]["settings"]
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["plan", "region"]), ("drop", ["id"]), remainder="passthrough"
    )
    booster = XGBClassifier(n_estimators=settings["rounds"], max_depth=settings["max_depth"], n_jobs=1)
    pipeline = make_pipeline(encoder, booster).fit(pd.DataFrame(known.drop("churned").to_dicts()), known["churned"])
    source, out = folder / "in.csv", folder / "out.csv"
    new.write_csv(source)

    def our_file(reasons):
        write_frame(predict_table(source, model, reasons=reasons), out)

    def their_file(reasons):
        frame = pd.read_csv(source)
        result = frame[["id"]].assign(probability=pipeline.predict_proba(frame)[:, 1])
        if reasons:
            matrix = DMatrix(encoder.transform(frame), nthread=1)
            pushes = booster.get_booster().predict(matrix, pred_contribs=True, approx_contribs=True)[:, :-1]
            result["reasons"] = list(map("; ".join, encoder.get_feature_names_out()[np.argsort(-pushes)[:, :3]]))
        result.assign(prediction=result["probability"] >= 0.5).to_csv(out, index=False)

    for reasons in (False, True):
        times = (_microseconds(len(new), job, reasons) for job in (our_file, their_file))
        yield f"Predict a file, {'with' if reasons else 'without'} reasons", *times

    messages = [msgspec.json.encode(record) for record in new.head(10 * BATCH).to_dicts()]

    def our_stream(size, count):
        partition = Partition(RecordsProcessor, Setup(model))
        for start in range(0, count, size):
            events = RECORDS.decode(messages[start : start + size]).events
            events.time[:] = time.time_ns() // 1_000_000
            partition.apply(events)

    def their_stream(size, count):
        for start in range(0, count, size):
            pipeline.predict_proba(pd.DataFrame(map(msgspec.json.decode, messages[start : start + size])))

    for size, count in ((5, 250), (BATCH, len(messages))):
        times = (_microseconds(count, job, size, count) for job in (our_stream, their_stream))
        yield f"Records in batches of {size}; the library keeps no state and raises no alerts", *times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help="quality, shuffled or speed; all if none is given")
    parser.add_argument("--budget", type=float, default=50, help="raise it on a busy machine")
    arguments = parser.parse_args()
    parts = {"quality": lambda data: quality(data, arguments.budget), "shuffled": shuffled, "speed": speed}
    for part in arguments.parts or parts:
        parts[part](arguments.data)
