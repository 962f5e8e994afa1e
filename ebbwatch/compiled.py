"""The one way to compile a hot loop, and short names for the arrays that loops take."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Rows = NDArray[Any]  # a structured array

Function = TypeVar("Function", bound=Callable[..., Any])

KEPT_CACHES = 3  # so that two releases can run side by side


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


def _compile(function: Function, cache: bool = False, **options: Any) -> Function:
    import numba  # only here, as senders use this module's names for arrays

    # Numba reads the setting as it decorates. It is put back, so that an application's own kernels do not move.
    config: Any = numba.config
    previous, folder = config.CACHE_DIR, _cache_folder(config.CACHE_DIR)
    config.CACHE_DIR = folder
    try:
        return cast(Function, numba.njit(error_model="numpy", cache=cache and bool(folder), **options)(function))
    finally:
        config.CACHE_DIR = previous


@cache
def _cache_folder(chosen: str) -> str:
    """One for this very source, or "" if none can be written.

    Numba notices only an edit to a kernel's own file, so it would keep running an old rule that another file holds.
    """
    package = Path(__file__).parent
    source = sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:16]
    # Path.expanduser would raise for a user with no home folder, as in some containers.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in filter(None, (chosen, str(package / "__pycache__"), user_cache)):
        with suppress(OSError):
            folder = Path(root, "ebbwatch-kernels", source)
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            folder.touch()
            for unused in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-KEPT_CACHES]:
                shutil.rmtree(unused, ignore_errors=True)
            return str(folder)
    return ""
