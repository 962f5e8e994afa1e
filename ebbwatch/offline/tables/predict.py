"""`table predict`: a prediction for each row of a file."""

import logging
from pathlib import Path

import numpy as np
import polars as pl

from ebbwatch.compiled import Floats
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, Source, read_table
from ebbwatch.events.files.loaded import counted
from ebbwatch.events.files.tables import require_columns
from ebbwatch.models.folder import Model
from ebbwatch.models.tables.encoder import UNSEEN
from ebbwatch.models.tables.scorer import TableScorer
from ebbwatch.offline.threads import in_threads

log = logging.getLogger(__name__)

CHUNK_ROWS = 20_000


def predict_table(
    source: Source, model: Model | str | Path, *, reasons: bool = True, options: ReadOptions | None = None
) -> pl.DataFrame:
    """A row for each input row, in order: its identifiers, `prediction`, `probability` and `reasons`.

    With more than two classes, each also has a column of its own probability.
    """
    scorer = TableScorer.of(Model.given(model, "records"))
    names, identifiers = scorer.encoder.names, list(dict.fromkeys(["id", *scorer.identifiers]))
    categories = [column.name for column in scorer.encoder.columns if column.kind == "category"]
    loaded = read_table(source, options or ReadOptions(), [*names, *identifiers], text=categories, ids=identifiers)
    frame = loaded.frame
    require_columns(frame, names, "The model needs it; if it has another name here, give --column NAME=HEADER")
    if nested := [name for name in names if frame[name].dtype.is_nested()]:
        raise EbbwatchError(f"{nested[0]!r} holds lists or objects. The model needs a number or text in each cell.")
    values = scorer.encoder.read_frame(frame)
    _tell_of_surprises(scorer, frame, values)
    chunks = np.split(values, range(CHUNK_ROWS, len(values), CHUNK_ROWS))
    results = pl.concat(in_threads(lambda chunk: _predict(scorer, chunk, reasons), chunks))
    results = results.select(*(frame[name] for name in identifiers if name in frame and name not in results), pl.all())
    return loaded.with_gaps(results)


def _predict(scorer: TableScorer, values: Floats, reasons: bool) -> pl.DataFrame:
    scores, classes = scorer.score(values), scorer.target.classes
    columns = {"prediction": pl.Series(classes).gather(scores.predicted), "probability": pl.Series(scores.probability)}
    if len(classes) > 2:
        for label, probabilities in zip(classes, scores.probabilities.T, strict=True):
            columns[f"probability_{label}"] = pl.Series(probabilities)
    if reasons:
        columns["reasons"] = pl.Series(list(map("; ".join, scorer.reasons(values, scores.predicted))), dtype=pl.String)
    return pl.DataFrame(columns)


def _tell_of_surprises(scorer: TableScorer, frame: pl.DataFrame, values: Floats) -> None:
    for column, read in zip(scorer.encoder.columns, values.T, strict=True):
        cells = frame[column.name]
        strange = cells.filter(read == UNSEEN if column.kind == "category" else np.isnan(read)).drop_nulls()
        if len(strange):
            taken = "rare or new categories" if column.kind == "category" else f"missing, not being a {column.kind}"
            count = counted(len(strange), "cell")
            log.info("Took %s of %r, such as %r, as %s.", count, column.name, str(strange[0])[:60], taken)
