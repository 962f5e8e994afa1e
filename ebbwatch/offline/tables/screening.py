"""Finding the columns that a model must not see: identifiers, and those that give the target away."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ebbwatch.compiled import Floats, Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.tables import is_id_header, names_rows
from ebbwatch.models.tables.encoder import Column
from ebbwatch.offline.estimators.folds import Folds
from ebbwatch.offline.estimators.selection import binned
from ebbwatch.offline.ranking import auc
from ebbwatch.offline.tables.columns import RATE_FOLDS, held_out_class_rates, type_column
from ebbwatch.offline.tables.labelled import Labelled
from ebbwatch.offline.tables.metrics import mean_auc

IDENTIFIER = "it identifies rows"
SCREENED_ROWS = 20_000
FEWEST_ROWS = 30  # with fewer, a column may fit the target by chance

# A column alone gives the target away at the first AUC, or at the second if no other column reaches the third.
CERTAIN_AUC, LIKELY_AUC, ORDINARY_AUC = 0.995, 0.975, 0.9
SUSPECT_AUC = 0.93
FORMULA_CORRELATION = 0.99


@dataclass
class Screened:
    columns: list[Column] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by name
    suspects: dict[str, float] = field(default_factory=dict)  # kept, though this AUC alone is unusually high


def screen(data: Labelled, drop: Collection[str] = (), keep: Collection[str] = (), seed: int = 0) -> Screened:
    """Type the columns and leave out those unfit to learn from. `keep` overrides that."""
    result = Screened(left_out=dict.fromkeys(drop, "you left it out"))
    distinct = data.frame[np.unique(data.twins, return_index=True)[1]]
    for cells in data.frame.drop(drop):
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object, pl.Duration):
            result.left_out[cells.name] = "it holds neither numbers, dates nor text"
            continue
        if cells.name in data.owners:
            result.left_out[cells.name] = IDENTIFIER
            continue
        column = type_column(cells, is_code=is_id_header(cells.name) and cells.name not in keep)
        if cells.name not in keep and (fault := _unfit(column, distinct[cells.name])):
            result.left_out[cells.name] = fault
        else:
            result.columns.append(column)

    if len(data) >= FEWEST_ROWS:
        sample = data[data.sample(SCREENED_ROWS, seed)]
        leaks, strengths = _leaks(sample, result.columns, seed)
        result.left_out |= {name: why for name, why in leaks.items() if name not in keep}
        result.columns = [column for column in result.columns if column.name not in result.left_out]
        unsettled = strengths.keys() - leaks.keys() - set(keep)
        result.suspects = {
            name: alone for name, alone in strengths.items() if alone >= SUSPECT_AUC and name in unsettled
        }
    if not result.columns:
        why = "; ".join(f"{name}: {fault}" for name, fault in list(result.left_out.items())[:10])
        raise EbbwatchError(f"No column is left to learn from ({why}). Use one anyway with --keep COLUMN.")
    return result


def groups_of(column: Column, values: Floats, bins: int) -> Ints:
    """A number from 0 for each value's category or quantile bin."""
    return values.astype(np.int64) + 1 if column.kind == "category" else binned(values, bins)


def _unfit(column: Column, cells: pl.Series) -> str | None:
    if cells.n_unique() < 2:
        return "it never varies"
    known = cells.drop_nulls()
    rows, distinct = len(known), known.n_unique()
    if column.name == "id" or (names_rows(cells) and distinct > 5):
        return IDENTIFIER
    if column.kind == "category":
        return IDENTIFIER if distinct > max(rows * 2 // 3, 5) else None
    if cells.dtype.is_integer() and distinct >= 0.999 * rows and rows >= FEWEST_ROWS // 2:
        low, high = float(known.min()), float(known.max())  # type: ignore[arg-type]
        too_dense_for_chance = rows**2 / (2 * (high - low + 1)) > 7  # the repeats that measurements would show
        long_codes = low >= 1e6 and len(f"{low:.0f}") == len(f"{high:.0f}")
        return IDENTIFIER if too_dense_for_chance or long_codes else None
    return None


def _leaks(data: Labelled, columns: list[Column], seed: int) -> tuple[dict[str, str], dict[str, float]]:
    """Why each leaking column leaks, and the AUC of every column alone. Names play no part."""
    values = {column.name: column.read_series(data.frame[column.name]) for column in columns}
    folds = data.folds(RATE_FOLDS, seed)
    strengths = {column.name: _auc_alone(column, values[column.name], data.labels, folds) for column in columns}
    runner_up = max((alone for alone in strengths.values() if alone < LIKELY_AUC), default=1.0)
    limit = LIKELY_AUC if runner_up < ORDINARY_AUC else CERTAIN_AUC
    leaks = {}
    for name, alone in strengths.items():
        if alone >= limit:
            leaks[name] = f"it gives the target away: AUC {alone:.3f} on its own"
        elif (label := _only_filled_for(data.frame[name], data.labels)) is not None:
            leaks[name] = f"it gives the target away: it is filled in only for {data.target.classes[label]!r}"
    numbers = {column.name: values[column.name] for column in columns if column.kind == "number"}
    if data.amounts is not None and numbers:
        leaks |= _formulas(numbers, data.amounts, known_leaks=leaks)
    return leaks, strengths


def _auc_alone(column: Column, values: Floats, labels: Ints, folds: Folds) -> float:
    groups = groups_of(column, values, bins=int(np.clip(len(values) // 10, 2, 64)))
    by_group = mean_auc(labels, held_out_class_rates(groups, labels, int(groups.max()) + 1, folds))
    if column.kind == "category" or labels.max() > 1:
        return by_group
    by_order = auc(labels == 1, np.where(np.isnan(values), column.typical, values))  # sharper where a class is rare
    return by_group if by_order is None else max(by_group, by_order, 1 - by_order)


def _only_filled_for(cells: pl.Series, labels: Ints) -> int | None:
    """The minority class that a column such as a reason for leaving is recorded for, if there is one."""
    filled, totals = np.bincount(labels[cells.is_not_null().to_numpy()], minlength=1), np.bincount(labels)
    label = int(filled.argmax())
    is_telling = filled[label] >= max(FEWEST_ROWS, totals[label] / 5, 0.995 * filled.sum())
    return label if is_telling and totals[label] <= len(labels) / 2 else None


def _formulas(numbers: dict[str, Floats], amounts: Floats, known_leaks: Collection[str]) -> dict[str, str]:
    """Columns from which the tiers' number follows, alone or by a sum, product or ratio with another."""
    names, matrix, leaks = list(numbers), np.column_stack(list(numbers.values())), {}
    with np.errstate(all="ignore"):
        for inputs, output in ((matrix, amounts), (np.log(matrix), np.log(amounts))):
            alone, paired = _correlations(inputs[np.isfinite(output)], output[np.isfinite(output)])
            for place in np.flatnonzero(alone.diagonal() >= FORMULA_CORRELATION):
                leaks[names[place]] = f"it gives the target away: their correlation is {alone[place, place]:.3f}"
            for first, second in np.argwhere((paired >= 0.999) & (alone > alone.T)):
                if not {names[first], names[second]} & {*leaks, *known_leaks}:
                    leaks[names[first]] = f"it gives the target away, together with {names[second]}"
    return leaks


def _correlations(inputs: Floats, output: Floats) -> tuple[Floats, Floats]:
    """Over the rows where inputs i and j are both finite: how well i, and i with j, fit the output in a line."""
    known = np.isfinite(inputs).astype(np.float64)
    x, y = np.where(known, inputs, 0.0), known * output[:, None]
    rows = known.T @ known
    mean_x, mean_y = x.T @ known / rows, y.T @ known / rows
    spread_x, spread_y = np.sqrt((x**2).T @ known / rows - mean_x**2), np.sqrt((y**2).T @ known / rows - mean_y**2)
    with_y = (x.T @ y / rows - mean_x * mean_y) / (spread_x * spread_y)
    between = (x.T @ x / rows - mean_x * mean_x.T) / (spread_x * spread_x.T)
    paired = np.sqrt((with_y**2 + with_y.T**2 - 2 * with_y * with_y.T * between) / (1 - between**2))
    enough = (rows >= max(FEWEST_ROWS, len(output) / 4)) & np.isfinite(with_y)
    return np.where(enough, np.abs(with_y), 0.0), np.where(enough & (np.abs(between) < 0.9999), paired, 0.0)
