"""The peak memory of a whole process that measures fragility on a million rows and 16 moments (Linux)."""

import resource

from timing import machine, seconds  # isort: skip

import numpy as np
from numpy.testing import assert_allclose

import darkmatter_jax as dm

data = np.random.default_rng(0).normal(size=(1_000_000, 16))
model = dm.Model(baseline=lambda p, d: d[:, :8] - p, restrictions=lambda p, d: d[:, 8:] - 2 * p)
elapsed, result = seconds(lambda: dm.fragility(model, np.zeros(8), data))
assert_allclose(result.eigenvalues, 5, rtol=0.02)
print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB, {elapsed:.1f} s with compiling")
print(machine())
