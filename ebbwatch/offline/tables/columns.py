"""Typing a table's columns, and fitting their encoder."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from ebbwatch.compiled import Floats, Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.models.tables.cells import category_key, to_days
from ebbwatch.models.tables.encoder import Column, Encoder
from ebbwatch.offline.estimators import Binner
from ebbwatch.offline.estimators.folds import Folds
from ebbwatch.offline.tables.labelled import Labelled

MAX_CATEGORIES = 20_000
MAX_INDICATORS = 24  # categories of a column that get a feature each; a column with more gets outcome rates too
PRIOR_ROWS = 10  # pulls a small category's rate towards the overall one
SAMPLED_CELLS = 500
RATE_FOLDS = 5

Groupings = Mapping[str, Sequence[Sequence[str]]]  # by column: edges, categories that belong together, or ["auto"]


def type_column(cells: pl.Series, is_code: bool = False) -> Column:
    """`is_code` says that numbers here are only names, as a store's id is."""
    if cells.dtype.is_numeric() and not is_code:
        return _measured(Column(cells.name, "number"), cells)
    texts = cells.cast(pl.String).fill_null("").alias("text")
    sample = texts.filter(texts != "").unique(maintain_order=True).head(SAMPLED_CELLS)
    if len(sample) > 2 and not is_code:
        if np.mean([text[4:5] == "-" and not np.isnan(to_days(text)) for text in sample]) > 0.9:
            return _measured(Column(cells.name, "date"), cells)
        if len(sample) > MAX_INDICATORS and sample.cast(pl.Float64, strict=False).count() > 0.9 * len(sample):
            return _measured(Column(cells.name, "number"), cells)  # with a word or two, such as "unknown"
    counts = texts.value_counts().sort("count", "text", descending=[True, False]).head(MAX_CATEGORIES)
    spellings: dict[str, str] = {}
    for text, count in counts.iter_rows():
        if count > 1 or len(counts) <= MAX_INDICATORS:
            key = category_key(text)
            spellings.setdefault(key, text if key else "")
    return Column(cells.name, "category", list(spellings.values()))


def fit_encoder(data: Labelled, columns: list[Column], groupings: Groupings, seed: int) -> tuple[Encoder, Floats]:
    """The encoder, and the training rows' features. No row's own label goes into its features."""
    lookups, held_out_rates = {}, {}
    classes = len(data.target.classes)
    for place, column in enumerate(columns):
        values, groups = column.read_series(data.frame[column.name]), groupings.get(column.name, ())
        if column.kind != "category":
            column.bins = [bounds for group in groups for bounds in _bins(column, values, group)]
            continue
        size, codes = len(column.categories), values.astype(np.int64)
        # Of two categories, one feature says it all, and an unseen value lies half-way.
        parts = [np.array([[0], [1], [0.5]]) if size == 2 else np.eye(size + 1, min(max(size, 1), MAX_INDICATORS))]
        parts += [np.isin(np.arange(size + 1), _members(column, group))[:, None] for group in groups]
        if size > MAX_INDICATORS:
            parts.append(class_rates(codes, data.labels, size, classes)[:, int(classes == 2) :])
            folds = data.folds(RATE_FOLDS, seed)
            held_out_rates[place] = held_out_class_rates(codes, data.labels, size, folds)[:, int(classes == 2) :]
        lookups[str(place)] = np.hstack(parts, dtype=np.float32)

    encoder = Encoder(columns, lookups)
    features = encoder.features(encoder.read_frame(data.frame))
    for place, rates in held_out_rates.items():
        features[:, np.flatnonzero(encoder.sources == place)[-rates.shape[1] :]] = rates
    return encoder, features


def class_rates(codes: Ints, labels: Ints, size: int, classes: int) -> Floats:
    """[size + 1, classes]: each class's share of the rows with each code. The last row is that of code -1."""
    cells = codes % (size + 1) * classes + labels
    counts = np.bincount(cells, minlength=(size + 1) * classes).reshape(-1, classes)
    smoothed = counts + PRIOR_ROWS * counts.sum(axis=0) / len(labels)
    return np.asarray(smoothed / smoothed.sum(axis=1, keepdims=True))


def held_out_class_rates(codes: Ints, labels: Ints, size: int, folds: Folds) -> Floats:
    """[rows, classes]: the rates of each row's code, among rows in other folds."""
    rates = np.empty((len(codes), labels.max() + 1))
    for train, test in folds:
        rates[test] = class_rates(codes[train], labels[train], size, rates.shape[1])[codes[test]]
    return rates


def _measured(column: Column, cells: pl.Series) -> Column:
    values = column.read_series(cells)
    known = np.sort(values[~np.isnan(values)])
    column.typical, column.has_gaps = float(known[len(known) // 2]) if len(known) else 0.0, len(known) < len(values)
    return column


def _bins(column: Column, values: Floats, group: Sequence[str]) -> list[tuple[float | None, float | None]]:
    if list(group) == ["auto"]:
        step = Binner().fit(values[:, None]).step_.arrays
        # Back through text, so that a float32 bound is again the number that the file gave.
        spans = [(float(str(low)), float(str(high))) for low, high in zip(step["low"], step["high"], strict=True)]
    else:
        edges = np.unique(column.read(group)).tolist()
        if not np.isfinite(edges).all():
            raise EbbwatchError(f"{column.name!r} is a {column.kind}. Give --bin its edges, such as 25,40,60, or auto.")
        spans = list(zip([-np.inf, *edges], [*edges, np.inf], strict=True))
    return [(None if np.isinf(low) else low, None if np.isinf(high) else high) for low, high in spans]


def _members(column: Column, group: Sequence[str]) -> Ints:
    codes = column.read(group).astype(np.int64)
    if (codes < 0).all():
        known = ", ".join(column.categories[:MAX_INDICATORS])
        raise EbbwatchError(f"{column.name!r} has none of {', '.join(group)}. Give --bin some of: {known}.")
    return codes
