"""Rows that must share a fold, or a model would be tested on what it has all but seen: copies, and one owner's rows."""

import logging
import re
from collections.abc import Collection

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ebbwatch.compiled import Ints
from ebbwatch.events.files.tables import is_id_header, names_rows
from ebbwatch.events.ids import plain

log = logging.getLogger(__name__)

FEWEST_PEOPLE = 10
# An id with fewer values than this, or more rows to each, is more like a store's: new rows will bring the same ones.
FEWEST_OWNERS, MOST_ROWS_EACH = 100, 25
LARGEST_GROUP = 0.5  # of the table

_PERSON = "(cust|customer|client|user|member|subscriber|account|buyer|visitor|patient|employee|student|person)"
_PERSON_ID = re.compile(rf"{_PERSON}(id|uuid|guid|key|no|num|number)$")
_PERSON_TEXT = re.compile(rf"^{_PERSON}(name|code)?$|email(address)?$")


def twins_of(frame: pl.DataFrame, labels: Ints) -> Ints:
    """Each row's first copy.

    Rows that are equal but for an id are copies, unless few distinct rows are possible or their outcomes differ.
    """
    named = [cells.name for cells in frame if not cells.dtype.is_float() and cells.hash().is_unique().all()]
    frame = frame.drop(named) if len(named) < frame.width else frame
    twins = _first_alike(frame.hash_rows())
    distinct = int((twins == np.arange(len(frame))).sum())
    outcomes_agree = (labels != labels[twins]).sum() <= (len(frame) - distinct) / 20
    return twins if outcomes_agree and distinct >= max(100, len(frame) // 10) else np.arange(len(frame))


def owner_columns(frame: pl.DataFrame, keep: Collection[str]) -> list[str]:
    """Columns such as a customer's id, which say whose each row is. Those that name people come first."""
    columns = [cells for cells in frame if cells.name not in keep and _names_owners(cells)]
    return [cells.name for cells in sorted(columns, key=lambda cells: not _names_people(cells))]


def groups_of_rows(owners: list[pl.Series], twins: Ints) -> Ints:
    """The same number for rows that are copies or have an owner in common, directly or through other rows."""
    rows, groups = np.arange(len(twins)), twins
    for cells in owners:
        first = _first_of_owner(cells)
        if (first == rows).all():
            continue
        links = np.tile(rows, 2), np.concatenate([_first_alike(pl.Series(groups)), first])
        joined = connected_components(coo_array((np.ones(2 * len(rows)), links), (len(rows), len(rows))))[1]
        if np.bincount(joined).max() <= LARGEST_GROUP * len(rows):
            log.info("Rows with the same %r stay in one fold, so the figures hold for new ones.", cells.name)
            groups = joined
        else:
            log.warning("%r links too many rows to keep them in one fold, so the figures may be too kind.", cells.name)
    return groups


def _names_people(cells: pl.Series) -> bool:
    header = plain(cells.name)
    return bool(_PERSON_ID.search(header) or (not cells.dtype.is_numeric() and _PERSON_TEXT.search(header)))


def _names_owners(cells: pl.Series) -> bool:
    if cells.dtype.is_nested() or cells.dtype == pl.Object or not (is_id_header(cells.name) or _names_people(cells)):
        return False
    distinct = cells.drop_nulls().n_unique()
    if _names_people(cells) or names_rows(cells) or cells.name == "id":
        return distinct >= FEWEST_PEOPLE
    return distinct >= max(FEWEST_OWNERS, cells.count() / MOST_ROWS_EACH)


def _first_of_owner(cells: pl.Series) -> Ints:
    """A row stands alone if it has no id, or one as common as "guest" or 0, which is no one's."""
    first, known = _first_alike(cells.hash()), cells.is_not_null().to_numpy()
    sizes = np.bincount(first[known], minlength=len(first))
    is_real = sizes[first] <= max(len(first) / 20, 10 * np.median(sizes[sizes > 0]))
    return np.where(known & is_real, first, np.arange(len(first)))


def _first_alike(hashes: pl.Series) -> Ints:
    first = hashes.to_frame("hash").with_row_index().select(pl.col("index").min().over("hash"))
    return first.to_series().to_numpy().astype(np.int64)
