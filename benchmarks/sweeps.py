"""Time a sweep of GMM fits beside statsmodels, on one core and with a checkpoint, and measure memory (Linux).

Usage: python benchmarks/sweeps.py
"""

import os
import resource
import subprocess
import sys
import tempfile

from timing import machine, race  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
from estimators import in_statsmodels, sample, two_step
from numpy.testing import assert_allclose

import darkmatter_jax as dm

KEY, SAMPLES, REPLICATIONS = jax.random.key(0), [sample(1000) for _ in range(64)], 128
STACKED = jax.tree.map(lambda *leaves: jnp.stack(leaves), *SAMPLES)


def fits(**options):
    def fit(key, point):
        return two_step(jax.tree.map(lambda leaf: leaf[point["sample"].astype(int)], STACKED))

    return dm.sweep(fit, {"sample": np.arange(len(SAMPLES))}, key=KEY, replications=REPLICATIONS, **options).values


def saved_fits():
    with tempfile.TemporaryDirectory() as folder:
        return fits(checkpoint=folder)


def spare_megabytes(replications):
    """The peak memory of the process, less the results."""
    values = dm.sweep(
        lambda key, _: jax.random.normal(key, (20,)).mean(), {"a": [0]}, key=KEY, replications=replications
    )
    assert abs(values.values[0, :10_000].var() * 20 - 1) < 0.1
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - values.values.nbytes) / 1e6


def in_new_process(expression, cores):
    source = f"import os; os.sched_setaffinity(0, {cores}); from sweeps import *; print({expression})"
    folder = os.path.dirname(os.path.abspath(__file__))
    return float(subprocess.run([sys.executable, "-c", source], capture_output=True, check=True, cwd=folder).stdout)


if __name__ == "__main__":
    cores = os.sched_getaffinity(0)
    for replications in (10**4, 10**7):
        megabytes = in_new_process(f"spare_megabytes({replications})", cores)
        print(f"memory beside the results, {replications:,} runs: {megabytes:.0f} MB")
    first, (plain, saved, peer), (found, _, expected) = race(
        fits, saved_fits, lambda: list(map(in_statsmodels, SAMPLES))
    )
    assert_allclose(found[:, -1], expected, rtol=1e-3)
    print(
        f"{found[..., 0].size:,} fits: {first[0]:.1f} s at first, then {1e6 * plain / found[..., 0].size:.0f} µs a fit"
    )
    print(f"against statsmodels: {peer * REPLICATIONS / plain:.1f} times as fast")
    print(f"cost of a checkpoint: {saved / plain - 1:.1%}")
    print(
        f"{len(cores)} cores against one: {in_new_process('race(fits)[1][0]', {min(cores)}) / plain:.2f} times as fast"
    )
    print(machine())
