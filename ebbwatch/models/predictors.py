"""Fitted models as arrays, scored without the libraries that fitted them. `offline.export` makes them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from ebbwatch.compiled import Floats
from ebbwatch.models.folder import Arrays, damaged, in_section, section_of
from ebbwatch.models.links import Link, apply_link, multiply, scaled_logs
from ebbwatch.models.steps import STEPS, Step
from ebbwatch.models.trees import Ensemble, as_matrix


class Predictor(ABC):
    """A row's result never depends on the batch that it is in."""

    kinds: ClassVar[dict[str, type["Predictor"]]] = {}
    n_features: int
    n_outputs: int

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls

    def __init__(self, arrays: Arrays) -> None:
        self.arrays: Arrays = {**arrays, "kind": np.array(type(self).__name__)}

    @abstractmethod
    def predict(self, features: Floats, offset: Floats | None = None) -> Floats:
        """[rows, outputs]: class probabilities or regression outputs.

        `offset` is XGBoost's base margin: each row's starting point before the link, in place of the fitted one.
        """

    @abstractmethod
    def contributions(self, features: Floats, output: int = 0) -> Floats:
        """[rows, features]: how far each feature pushed one output up, in units that compare within a row."""


def load_predictor(arrays: Arrays) -> Predictor:
    """The inverse of `Predictor.arrays`."""
    try:
        return _load(arrays)
    except (KeyError, IndexError, TypeError, ValueError, RecursionError) as error:
        raise damaged(f"it has no {error}" if isinstance(error, KeyError) else error) from None


class _Summing(Predictor):
    """Works out some sums, adds a base to them, and passes them through a link."""

    def __init__(self, arrays: Arrays, n_features: int, n_sums: int) -> None:
        super().__init__(arrays)
        self._link = int(arrays["link"])
        self._base = np.array(arrays["base"], np.float64).reshape(n_sums)
        self.n_features, self.n_outputs = n_features, Link(self._link).outputs(n_sums)

    @abstractmethod
    def _sums(self, features: Floats) -> Floats: ...

    def predict(self, features: Floats, offset: Floats | None = None) -> Floats:
        sums = self._sums(features)
        if offset is not None and len(sums):
            sums += np.reshape(offset, (len(sums), -1)) - self._base
        return apply_link(sums, self._base, self._link)

    def _mix(self, output: int) -> Floats:
        return Link(self._link).mix(len(self._base), output)


class Trees(_Summing):
    """A tree, a forest or a booster."""

    def __init__(self, arrays: Arrays) -> None:
        self._ensemble = Ensemble(arrays)
        super().__init__(arrays, self._ensemble.n_features, self._ensemble.n_outputs)

    @classmethod
    def of(cls, ensemble: Ensemble, link: Link, base: Floats | float = 0.0) -> Self:
        return cls({**ensemble.arrays, "link": np.array(link), "base": base + np.zeros(ensemble.n_outputs)})

    def _sums(self, features: Floats) -> Floats:
        return self._ensemble.sums(features)

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        return self._ensemble.contributions(features, self._mix(output))


class Network(_Summing):
    """A linear model, or layers with ReLU between them. Contributions are measured from an input of zero."""

    def __init__(self, arrays: Arrays) -> None:
        self._weights = [np.array(arrays[f"weights{n}"], np.float64, order="C") for n in range(int(arrays["layers"]))]
        self._biases = [arrays[f"bias{n}"] for n in range(len(self._weights) - 1)]
        _require(all(weights.ndim == 2 for weights in self._weights), "a layer is not a matrix")
        for before, bias, after in zip(self._weights, self._biases, self._weights[1:], strict=False):
            _require(before.shape[1:] == bias.shape == after.shape[:1], "two layers do not fit together")
        super().__init__(arrays, len(self._weights[0]), self._weights[-1].shape[1])

    @classmethod
    def of(cls, weights: Sequence[Floats], biases: Sequence[Floats], link: Link) -> Self:
        layers = {f"weights{n}": layer for n, layer in enumerate(weights)}
        layers |= {f"bias{n}": bias for n, bias in enumerate(biases[:-1])}
        return cls(layers | {"layers": np.array(len(weights)), "base": biases[-1], "link": np.array(link)})

    def _sums(self, features: Floats) -> Floats:
        sums = multiply(as_matrix(features, self.n_features).astype(np.float64), self._weights[0])
        for bias, weights in zip(self._biases, self._weights[1:], strict=True):
            sums = multiply(np.maximum(sums + bias, 0.0), weights)
        return sums

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        features, mix = as_matrix(features, self.n_features), self._mix(output)
        if not self._biases:
            return features * (self._weights[0] @ mix)
        whole, out = self._sums(features), np.empty(features.shape)
        for column, others in enumerate(~np.eye(self.n_features, dtype=bool)):
            out[:, column] = multiply(whole - self._sums(features * others), mix[:, None].copy())[:, 0]
        return out


class Gaussians(_Summing):
    """Naive Bayes: each class has a mean and a variance for each feature."""

    def __init__(self, arrays: Arrays) -> None:
        self._means, self._variances = arrays["means"], arrays["variances"]
        _require(self._means.ndim == 2 and self._means.shape == self._variances.shape, "means and variances differ")
        super().__init__(arrays, self._means.shape[1], len(self._means))

    @classmethod
    def of(cls, means: Floats, variances: Floats, priors: Floats) -> Self:
        return cls({"means": means, "variances": variances, "base": np.log(priors), "link": np.array(Link.SOFTMAX)})

    def _log_densities(self, features: Floats, label: int) -> Floats:
        distances = as_matrix(features, self.n_features).astype(np.float64) - self._means[label]
        return np.asarray(-0.5 * (distances**2 / self._variances[label] + np.log(self._variances[label])))

    def _sums(self, features: Floats) -> Floats:
        ones = np.ones((self.n_features, 1))
        return np.hstack([multiply(self._log_densities(features, label), ones) for label in range(self.n_outputs)])

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        parts = (weight * self._log_densities(features, label) for label, weight in enumerate(self._mix(output)))
        return np.asarray(sum(parts))


class Stacked(Predictor):
    """Classifiers whose probabilities feed another. Of two classes, only the second's probability is passed on."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._bases = [_load(section_of(f"base{n}", arrays)) for n in range(int(arrays["bases"]))]
        self._meta = _load(section_of("meta", arrays))
        self.n_features, self.n_outputs = self._bases[0].n_features, self._meta.n_outputs
        shapes = {(base.n_features, base.n_outputs) for base in self._bases}
        votes = len(self._bases) * (1 if self.n_outputs == 2 else self.n_outputs)
        fits = shapes == {(self.n_features, self.n_outputs)} and self._meta.n_features == votes
        _require(fits, "the stack's members do not fit together")

    @classmethod
    def of(cls, bases: Sequence[Predictor], meta: Predictor) -> Self:
        arrays = in_section("meta", meta.arrays) | {"bases": np.array(len(bases))}
        for number, base in enumerate(bases):
            arrays |= in_section(f"base{number}", base.arrays)
        return cls(arrays)

    @staticmethod
    def votes(bases: Sequence[Predictor], features: Floats) -> Floats:
        first = int(bases[0].n_outputs == 2)
        return np.concatenate([base.predict(features)[:, first:] for base in bases], axis=1, dtype=np.float32)

    def predict(self, features: Floats, offset: Floats | None = None) -> Floats:
        return self._meta.predict(self.votes(self._bases, features), offset)

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        """The members' own contributions, each scaled to how much that member moved the result."""
        moves = np.abs(self._meta.contributions(self.votes(self._bases, features), output))
        out = np.zeros(np.shape(features))
        for base, move in zip(self._bases, np.hsplit(moves, len(self._bases)), strict=True):
            own = base.contributions(features, output)
            out += own * (move.sum(axis=1) / (np.abs(own).sum(axis=1) + 1e-12))[:, None]
        return out


class Calibrated(Predictor):
    """softmax(scale * log p + shift). With two classes this is Platt's scaling, and keeps the order of the scores."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._inner = _load(section_of("inner", arrays))
        self.n_features, self.n_outputs = self._inner.n_features, self._inner.n_outputs
        self._scale, self._shift = float(arrays["scale"]), np.array(arrays["shift"], np.float64).reshape(self.n_outputs)

    @classmethod
    def of(cls, inner: Predictor, scale: float, shift: Floats) -> Self:
        return cls(in_section("inner", inner.arrays) | {"scale": np.array(scale), "shift": shift})

    def predict(self, features: Floats, offset: Floats | None = None) -> Floats:
        return apply_link(scaled_logs(self._inner.predict(features, offset), self._scale), self._shift, _SOFTMAX)

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        return self._inner.contributions(features, output)


class Prepared(Predictor):
    """A predictor behind one step of preparation."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._inner = _load(section_of("inner", arrays))
        self._step = STEPS[str(arrays["step"])](section_of("step", arrays))
        self.n_features, self.n_outputs = self._step.n_features, self._inner.n_outputs
        _require(self._step.n_outputs == self._inner.n_features, "a step does not fit the model behind it")

    @classmethod
    def of(cls, step: Step, inner: Predictor) -> Self:
        name = {"step": np.array(type(step).__name__)}
        return cls(name | in_section("step", step.arrays) | in_section("inner", inner.arrays))

    def predict(self, features: Floats, offset: Floats | None = None) -> Floats:
        return self._inner.predict(self._step.apply(as_matrix(features, self.n_features)), offset)

    def contributions(self, features: Floats, output: int = 0) -> Floats:
        features = as_matrix(features, self.n_features)
        return self._step.credit(features, self._inner.contributions(self._step.apply(features), output))


_SOFTMAX = int(Link.SOFTMAX)


def _load(arrays: Arrays) -> Predictor:
    return Predictor.kinds[str(arrays["kind"])](arrays)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
