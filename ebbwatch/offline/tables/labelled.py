"""A table with an outcome: reading it, turning the target into classes, and cutting it into folds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from ebbwatch.compiled import Floats, Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, Source, read_table
from ebbwatch.events.files.loaded import counted
from ebbwatch.events.files.tables import require_columns
from ebbwatch.models.tables.cells import category_key
from ebbwatch.models.tables.encoder import Column
from ebbwatch.models.tables.scorer import Label, Target
from ebbwatch.offline.estimators.folds import Folds, stratified_folds
from ebbwatch.offline.tables.related import groups_of_rows, owner_columns, twins_of

log = logging.getLogger(__name__)

MIN_CLASS_ROWS = 5
MAX_CLASSES = 30


@dataclass(frozen=True)
class Labelled:
    frame: pl.DataFrame  # without the target
    target: Target
    labels: Ints  # a place in `target.classes` for each row
    twins: Ints  # the same number for rows that are copies of each other
    groups: Ints  # the same number for rows that must share a fold
    owners: list[str]  # the columns that say whose each row is
    amounts: Floats | None = None  # the number that tiers were cut from

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Ints) -> Self:
        columns = {name: getattr(self, name)[rows] for name in ("frame", "labels", "twins", "groups")}
        return replace(self, amounts=None if self.amounts is None else self.amounts[rows], **columns)

    def folds(self, count: int, seed: int) -> Folds:
        """Stratified training and test rows. A group stays together, even if that leaves fewer folds than `count`."""
        return self.grouped_folds(count, seed) or stratified_folds(self.labels, count, seed)

    def grouped_folds(self, most: int, seed: int) -> Folds:
        """Empty if the groups cannot be dealt so that even two folds each have every class."""
        distinct, group = np.unique(self.groups, return_inverse=True)
        if len(distinct) == len(self):
            return stratified_folds(self.labels, most, seed)
        # A group is dealt as its rarest class: a customer who left is one, for all the months in which they stayed.
        sizes, dealt_as = np.bincount(self.labels), np.zeros(len(distinct), np.int64)
        for label in np.argsort(-sizes, kind="stable"):
            dealt_as[group[self.labels == label]] = label
        for count in range(most, 1, -1):
            tested = [np.isin(group, test) for _, test in stratified_folds(dealt_as, count, seed)]
            if all(np.bincount(self.labels[test], minlength=len(sizes)).all() for test in tested):
                return [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tested]
        return []

    def sample(self, size: int, seed: int) -> Ints:
        """About `size` rows in the table's proportions, but with up to 100 of each rare class."""
        if len(self) <= size:
            return np.arange(len(self))
        random = np.random.default_rng(seed)
        classes = [np.flatnonzero(self.labels == label) for label in range(len(self.target.classes))]
        return np.sort(
            np.concatenate([random.permutation(rows)[: max(100, size * len(rows) // len(self))] for rows in classes])
        )


def read_labelled(
    source: Source,
    target: str,
    *,
    positive: Label | None = None,
    tiers: Sequence[float] = (),
    named: Sequence[str] = (),
    keep: Sequence[str] = (),
    options: ReadOptions | None = None,
) -> Labelled:
    """`named` are the other columns that the user spoke of, which must exist. None in `keep` is taken for an id."""
    frame = read_table(source, options or ReadOptions(), wanted=[target, *named]).frame
    require_columns(frame, [target, *named], "Check the spelling")
    if frame[target].dtype.is_nested():
        raise EbbwatchError(f"{target!r} holds lists or objects. Give a --target with one value in each row.")
    if target in named:
        raise EbbwatchError(f"{target!r} is the target, so it cannot also be dropped, kept, binned or grouped by.")
    amounts = _amounts(frame[target]) if tiers else None
    classes, labels = _classes(frame[target]) if amounts is None else _tiers(amounts, tiers)
    if unlabelled := int((labels < 0).sum()):
        log.warning("Left out %s with no %s.", counted(unlabelled, "row"), target)

    counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    common = np.flatnonzero(counts >= MIN_CLASS_ROWS)
    if len(common) < 2:
        found = ", ".join(f"{count:,} of {label!r}" for label, count in zip(classes, counts, strict=True)) or "none"
        raise EbbwatchError(
            f"{target!r} needs two classes with {MIN_CLASS_ROWS} rows or more each, and has {found}. "
            f"Give more rows, or {'other --tiers' if tiers else 'another --target'}."
        )
    for label, count in zip(classes, counts, strict=True):
        if count < MIN_CLASS_ROWS:
            log.warning("Left out the class %r, which has only %s.", label, counted(int(count), "row"))
    rows, classes = np.flatnonzero(np.isin(labels, common)), [classes[place] for place in common]
    chosen = Target(target, classes, _positive(target, classes, counts[common], positive, bool(tiers)))
    if frame.width == 1:
        raise EbbwatchError(f"The table has no column but {target!r}. Give one with something to predict it from.")
    frame = frame.drop(target)
    twins, owners = twins_of(frame, labels), owner_columns(frame, keep)
    groups = groups_of_rows([frame[name] for name in owners], twins)
    data = Labelled(frame, chosen, np.searchsorted(common, labels), twins, groups, owners, amounts)[rows]
    if not data.grouped_folds(2, 0):
        log.warning("A class has too few unrelated rows to test on new ones, so the figures will be too kind.")
    return data


def _classes(cells: pl.Series) -> tuple[list[Label], Ints]:
    """The classes in their commonest spelling, and each row's place among them or -1."""
    if cells.drop_nulls().n_unique() > MAX_CLASSES:
        advice = "Cut it into classes with --tiers, such as --tiers 1500,3000,5000"
        raise EbbwatchError(
            f"{cells.name!r} has {cells.drop_nulls().n_unique():,} different values, and at most {MAX_CLASSES} can be "
            f"classes. {advice if cells.dtype.is_numeric() else 'Give another --target'}."
        )
    if not (cells.dtype.is_numeric() or cells.dtype == pl.Boolean):
        cells = cells.cast(pl.String)
    spellings: dict[str, Label] = {}
    for cell, _ in cells.drop_nulls().alias("cell").value_counts().sort("count", "cell", descending=True).iter_rows():
        spellings.setdefault(category_key(cell), cell)
    classes = sorted(cell for key, cell in spellings.items() if key)
    return classes, Column("", "category", list(map(str, classes))).read_series(cells).astype(np.int64)


def _amounts(cells: pl.Series) -> Floats:
    amounts = Column("", "number").read_series(cells)
    if np.isnan(amounts).all():
        raise EbbwatchError(f"--tiers cuts a number into classes, but {cells.name!r} holds no numbers. Leave it out.")
    return amounts


def _tiers(amounts: Floats, tiers: Sequence[float]) -> tuple[list[Label], Ints]:
    """A value on a boundary belongs to the tier below it."""
    if not np.isfinite(tiers).all() or (np.diff(tiers) <= 0).any() or len(tiers) >= MAX_CLASSES:
        raise EbbwatchError(f"--tiers must be up to {MAX_CLASSES - 1} rising numbers, such as 1500,3000,5000.")
    bounds = [f"{bound:.12g}" for bound in tiers]
    between = [f"{low} to {high}" for low, high in pairwise(bounds)]
    labels = np.where(np.isnan(amounts), -1, np.searchsorted(tiers, amounts))
    return [f"up to {bounds[0]}", *between, f"over {bounds[-1]}"], labels


def _positive(name: str, classes: list[Label], counts: Ints, given: Label | None, tiered: bool) -> int | None:
    keys = [category_key(label) for label in classes]
    if given is not None:
        if category_key(given) not in keys:
            known = ", ".join(map(repr, classes))
            raise EbbwatchError(f"{name!r} has no class {given!r}. Give --positive one of {known}.")
        return keys.index(category_key(given))
    if len(classes) > 2:
        return None
    if set(keys) == {"0", "1"}:  # also true and false, and yes and no
        return keys.index("1")
    return 1 if tiered or counts[1] <= counts[0] else 0
