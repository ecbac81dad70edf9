"""What the benchmarks share. Import it before NumPy."""

import os
import time

# Some machines pin an old BLAS kernel, which would flatter us against NumPy.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import jax
import numpy as np


def seconds(run):
    """The wall time of one call, and what it returned."""
    start = time.perf_counter()
    output = jax.block_until_ready(run())
    return time.perf_counter() - start, output


def race(*runs, rounds=5):
    """Each run's first time, which includes compiling; its median time over rounds taken in turn; its output."""
    first, outputs = zip(*map(seconds, runs), strict=True)
    return first, np.median([[seconds(run)[0] for run in runs] for _ in range(rounds)], axis=0), outputs
