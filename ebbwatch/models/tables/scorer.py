"""Scoring rows with a table model. Files, streams and HTTP all come through here."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from ebbwatch.compiled import Bools, Floats, Ints
from ebbwatch.errors import EbbwatchError
from ebbwatch.models.folder import Manifest, Model, damaged, in_section
from ebbwatch.models.predictors import Predictor, load_predictor
from ebbwatch.models.steps import sum_by_source
from ebbwatch.models.tables.encoder import Column, Encoder

REASONS = 3
LEAST_REASON = 0.1  # as a share of the strongest
NO_REASON = "no column stands out"
SCORE_BINS = 10

Label = bool | int | float | str


class Target(msgspec.Struct, frozen=True):
    name: str
    classes: list[Label]
    positive: int | None  # the class that is flagged; there is always one of two classes


class _Parameters(msgspec.Struct):
    target: Target
    columns: list[Column]
    identifiers: list[str]


@dataclass(frozen=True)
class Scores:
    probabilities: Floats  # [rows, classes]
    predicted: Ints
    probability: Floats  # of the positive class; of the predicted class where there are more than two
    flagged: Bools

    @classmethod
    def of(cls, probabilities: Floats, positive: int | None, threshold: float) -> Self:
        if positive is None:
            flagged = np.zeros(len(probabilities), np.bool_)
        else:
            flagged = probabilities[:, positive] >= threshold
            if probabilities.shape[1] == 2:
                return cls(
                    probabilities, np.where(flagged, positive, 1 - positive), probabilities[:, positive], flagged
                )
        return cls(probabilities, probabilities.argmax(axis=1), probabilities.max(axis=1), flagged)

    def tenths(self) -> Ints:
        """The tenth of the range from 0 to 1 in which each `probability` lies."""
        return np.minimum(self.probability * SCORE_BINS, SCORE_BINS - 1).astype(int)

    def histogram(self) -> Ints:
        return np.bincount(self.tenths(), minlength=SCORE_BINS)


@dataclass(frozen=True)
class TableScorer:
    target: Target
    encoder: Encoder
    predictor: Predictor
    threshold: float
    identifiers: list[str]  # the columns that name a row, which predictions repeat

    @classmethod
    def of(cls, model: Model) -> "TableScorer":
        return model.parsed(_parse)

    def to_model(self, algorithm: str, metrics: dict[str, Any]) -> Model:
        manifest = Manifest(
            stream="records",
            algorithm=algorithm,
            features=self.encoder.names,
            thresholds={"flag": self.threshold},
            metrics=metrics,
            parameters=msgspec.to_builtins(_Parameters(self.target, self.encoder.columns, self.identifiers)),
        )
        return Model(manifest, in_section("lookup", self.encoder.lookups) | in_section("model", self.predictor.arrays))

    def read(self, records: Sequence[Mapping[str, Any]]) -> tuple[Floats, dict[int, str]]:
        """The values of the records that can be scored, and what is wrong with each of the others, by position."""
        try:
            return self.encoder.read_records(records), {}
        except (KeyError, TypeError):
            faults = {position: fault for position, fault in enumerate(map(self._fault, records)) if fault}
            sound = [record for position, record in enumerate(records) if position not in faults]
            return self.encoder.read_records(sound), faults

    def score(self, values: Floats) -> Scores:
        return Scores.of(self.predictor.predict(self.encoder.features(values)), self.target.positive, self.threshold)

    def strongest(self, values: Floats, towards: Ints) -> Ints:
        """[rows, up to REASONS]: the columns that did most to make each row's class in `towards` likely, or -1."""
        features = self.encoder.features(values)
        pushes: Floats = np.empty(features.shape)
        for label in set(towards.tolist()):
            pushes[towards == label] = self.predictor.contributions(features[towards == label], label)
        pushes = sum_by_source(pushes, self.encoder.sources, len(self.encoder.columns))
        places = np.argsort(-pushes, axis=1, kind="stable")[:, :REASONS]
        pushes = np.take_along_axis(pushes, places, axis=1)
        return np.where(pushes > np.maximum(LEAST_REASON * pushes[:, :1], 1e-9), places, -1)

    def reasons(self, values: Floats, towards: Ints) -> list[list[str]]:
        """For each row, its `strongest` columns in words."""
        places = self.strongest(values, towards)
        texts = np.full(places.shape, "", object)
        for place in set(places.ravel().tolist()) - {-1}:
            rows, ranks = np.nonzero(places == place)
            distinct, which = np.unique(values[rows, place], return_inverse=True)
            described = list(map(self.encoder.columns[place].describe, distinct.tolist()))
            texts[rows, ranks] = np.array(described, object)[which]
        return [[text for text in row if text] or [NO_REASON] for row in texts.tolist()]

    def _fault(self, record: Mapping[str, Any]) -> str | None:
        if absent := ", ".join(repr(name) for name in self.encoder.names if name not in record):
            return f"The record lacks {absent}, which the model needs. Send null for an unknown value."
        if nested := ", ".join(repr(name) for name in self.encoder.names if not isinstance(record[name], Hashable)):
            return f"{nested} holds a list or an object. Send a number, text, a boolean or null."
        return None


def score_records(model: Model, records: Sequence[Mapping[str, Any]], reasons: bool = True) -> list[dict[str, Any]]:
    """A result for each record, in order: `prediction`, `probability`, `flagged` and `reasons`, or else `error`.

    A result repeats its record's `id`, and has `probabilities` by class where there are more than two.
    """
    scorer = TableScorer.of(model)
    values, faults = scorer.read(records)
    scores, classes = scorer.score(values), scorer.target.classes
    fields: dict[str, list[Any]] = {
        "prediction": [classes[label] for label in scores.predicted.tolist()],
        "probability": scores.probability.tolist(),
        "flagged": scores.flagged.tolist(),
    }
    if len(classes) > 2:
        fields["probabilities"] = [
            dict(zip(map(str, classes), row, strict=True)) for row in scores.probabilities.tolist()
        ]
    if reasons:
        fields["reasons"] = scorer.reasons(values, scores.predicted)
    scored = (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True))
    return [
        ({"id": record["id"]} if "id" in record else {})
        | ({"error": faults[position]} if position in faults else next(scored))
        for position, record in enumerate(records)
    ]


def _parse(model: Model) -> TableScorer:
    if model.manifest.stream != "records":
        raise EbbwatchError(f"That model scores {model.manifest.stream}. Give one that `table train` wrote.")
    predictor = load_predictor(model.section("model"))
    try:
        parameters = msgspec.convert(model.manifest.parameters, _Parameters)
        target, encoder = parameters.target, Encoder(parameters.columns, model.section("lookup"))
        shape = (len(encoder.sources), len(target.classes))
        if shape != (predictor.n_features, predictor.n_outputs) or target.positive not in (None, *range(shape[1])):
            raise ValueError("its columns and classes do not fit its arrays")
        return TableScorer(target, encoder, predictor, model.manifest.thresholds["flag"], parameters.identifiers)
    except (KeyError, ValueError, msgspec.ValidationError) as error:
        raise damaged(error) from None
