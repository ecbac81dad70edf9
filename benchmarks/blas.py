"""Hold the OpenBLAS of NumPy and SciPy to one thread. On small matrices or a busy machine, that is far faster."""

import contextlib
import ctypes
import functools
from pathlib import Path

import numpy as np
import scipy.linalg  # noqa: F401  loads its copy


@functools.cache
def _controls():
    """The getter and setter of each copy that their wheels bundle. Any other BLAS is left alone."""
    site = Path(np.__file__).parents[1]
    libraries = [ctypes.CDLL(str(path)) for path in site.glob("*py.libs/libscipy_openblas*")]
    return [
        [getattr(library, f"scipy_openblas_{verb}_num_threads{suffix}") for verb in ("get", "set")]
        for library in libraries
        for suffix in ("", "64_")
        if hasattr(library, f"scipy_openblas_set_num_threads{suffix}")
    ]


@contextlib.contextmanager
def one_thread():
    with contextlib.ExitStack() as restore:
        for get_threads, set_threads in _controls():
            restore.callback(set_threads, get_threads())
            set_threads(1)
        yield
