"""The one way to compile a hot loop, and short names for the arrays that loops take."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Rows = NDArray[Any]  # a structured array

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile with Numba, cached on disk. Division by zero gives inf or NaN, as in NumPy."""
    return _compile(function, nogil=True, cache=True)


def inplace_kernel(function: Function) -> Function:
    """A kernel that allocates nothing. Numba then counts no references, which can halve a loop over many arrays."""
    return _compile(function, nogil=True, cache=True, _nrt=False)


def subkernel(function: Function) -> Function:
    """Compile a part of a kernel. It allocates nothing, and Python must not call it: it is built with no way in.

    Leaving out the wrapper and the reference counts makes a part quick to compile and free to call.
    """
    return _compile(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True)


def _compile(function: Function, **options: Any) -> Function:
    import numba  # only here, as senders use this module's names for arrays

    return cast(Function, numba.njit(error_model="numpy", **options)(function))
