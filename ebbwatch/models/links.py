"""The arithmetic between a model's sums and its outputs. Scalar loops, so a row's result ignores its batch."""

import math
from enum import IntEnum

import numpy as np

from ebbwatch.compiled import Floats, kernel

SMALLEST_PROBABILITY = 1e-4  # added before a logarithm, since trees give exact zeros


class Link(IntEnum):
    IDENTITY = 0
    EXP = 1
    SOFTMAX = 2
    LOGISTIC = 3  # one sum, the log-odds of the second of two classes
    SHARE = 4  # one sum, the probability of the second of two classes

    def outputs(self, sums: int) -> int:
        if self >= Link.LOGISTIC and sums != 1:
            raise ValueError("a two-class model has more than one sum")
        return 2 if self >= Link.LOGISTIC else sums

    def mix(self, sums: int, output: int) -> Floats:
        """The weights on the sums whose total raises one output."""
        if self >= Link.LOGISTIC:
            return np.array([1.0 if output else -1.0])
        chosen = np.arange(sums) == output
        return np.where(chosen, 1.0, -1 / max(sums - 1, 1) if self == Link.SOFTMAX else 0.0)


@kernel
def apply_link(sums: Floats, base: Floats, link: int) -> Floats:
    """`link` is a plain int, which Numba dispatches far faster than an enum."""
    rows, width = sums.shape
    out = np.empty((rows, 2 if link >= Link.LOGISTIC else width))
    for row in range(rows):
        top, total = -np.inf, 0.0
        for column in range(width):
            out[row, column] = sums[row, column] + base[column]
            top = max(top, out[row, column])
        if link >= Link.LOGISTIC:
            out[row, 1] = 1 / (1 + math.exp(-top)) if link == Link.LOGISTIC else min(max(top, 0.0), 1.0)
            out[row, 0] = 1 - out[row, 1]
        elif link != Link.IDENTITY:
            for column in range(width):
                out[row, column] = math.exp(out[row, column] - (top if link == Link.SOFTMAX else 0.0))
                total += out[row, column]
            for column in range(width if link == Link.SOFTMAX else 0):
                out[row, column] /= total
    return out


@kernel
def multiply(inputs: Floats, weights: Floats) -> Floats:
    """`inputs @ weights`, for float64. BLAS would add in an order that depends on the number of rows."""
    out = np.zeros((len(inputs), weights.shape[1]))
    for row in range(len(inputs)):
        if weights.shape[1] == 1:  # the same sum, kept in a register
            total = 0.0
            for inner in range(len(weights)):
                total += inputs[row, inner] * weights[inner, 0] if inputs[row, inner] != 0 else 0.0
            out[row, 0] = total
            continue
        for inner in range(len(weights)):
            number = inputs[row, inner]
            for column in range(weights.shape[1] if number != 0 else 0):
                out[row, column] += number * weights[inner, column]
    return out


@kernel
def scaled_logs(probabilities: Floats, scale: float) -> Floats:
    rows, width = probabilities.shape
    out = np.empty((rows, width))
    for row in range(rows):
        for column in range(width):
            out[row, column] = scale * math.log(probabilities[row, column] + SMALLEST_PROBABILITY)
    return out
