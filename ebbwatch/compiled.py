"""The one way to compile a hot loop, and short names for the arrays that loops take."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Rows = NDArray[Any]  # a structured array

Function = TypeVar("Function", bound=Callable[..., Any])


class _QuickCache(FunctionCache):
    """Numba's own cache spends most of a second importing its compiler and SciPy. Cached code needs neither."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]


def kernel(function: Function) -> Function:
    """Compile with Numba, cached on disk. Division by zero gives inf or NaN, as in NumPy."""
    return _cached(function)


def inplace_kernel(function: Function) -> Function:
    """A kernel that allocates nothing. Numba then counts no references, which can halve a loop over many arrays."""
    return _cached(function, _nrt=False)


def subkernel(function: Function) -> Function:
    """Compile a part of a kernel. It allocates nothing, and Python must not call it: it is built with no way in.

    Leaving out the wrapper and the reference counts makes a part quick to compile and free to call.
    """
    options: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "forceinline": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _cached(function: Function, **options: Any) -> Function:
    compiled: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    compiled._cache = _QuickCache(function)  # type: ignore[no-untyped-call]
    return cast(Function, compiled)
