"""What the benchmarks share. Import it before NumPy."""

import os
import platform
import time

# Some machines pin an old BLAS kernel, which would flatter us against NumPy.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import jax
import numpy as np
from numpy.testing import assert_allclose
from tabulate import tabulate


def seconds(run):
    """The wall time of one call, and what it returned."""
    start = time.perf_counter()
    output = jax.block_until_ready(run())
    return time.perf_counter() - start, output


def race(*runs, rounds=5):
    """Each run's first time, which includes compiling; its median time over rounds taken in turn; its output."""
    first, outputs = zip(*map(seconds, runs), strict=True)
    return first, np.median([[seconds(run)[0] for run in runs] for _ in range(rounds)], axis=0), outputs


def contest(work, ours, peers, rounds=5, **tolerance):
    """One row of the table: our time against the fastest of several named peers."""
    first, times, (answer, *expected) = race(ours, *peers.values(), rounds=rounds)
    for other in expected:
        assert_allclose(answer, other, **(tolerance or {"rtol": 1e-7}))
    fastest = int(np.argmin(times[1:]))
    return work, first[0], 1e3 * times[0], list(peers)[fastest], times[1 + fastest] / times[0]


def machine():
    """What the figures were measured on."""
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}"
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {versions}"


def print_table(rows):
    """Print the rows of contests as Markdown, with the machine."""
    headers = ["Work", "First call, s", "Warm, ms", "Against", "Times faster"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", "", ".1f")), machine(), sep="\n\n")
