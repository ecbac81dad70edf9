"""How often the default GMM fit converges, its 95% intervals cover, and its 5% tests reject a true model.

Two designs, each with independent and with AR(1) moments. In "means", moment j is x_j − exp(θ)·(1 + j/k). In
"instruments" it is z_j (y − exp(θ) x), where x is endogenous and strongly identified by the instruments together.
The first half of the moments are the baseline.

Usage: python tests/studies/size_and_coverage.py [SAMPLES]
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal
from tabulate import tabulate

import darkmatter_jax as dm

RNG = np.random.default_rng(2027)
SHAPES = [(200, 3), (200, 10), (200, 25), (1000, 10)]
BURN_IN, MOMENT_ROOT = 50, 0.5


def ar1(shape, root):
    """Series of unit variance along the second axis."""
    shocks = RNG.normal(size=(shape[0], BURN_IN + shape[1], *shape[2:]))
    return signal.lfilter([np.sqrt(1 - root**2)], [1, -root], shocks, axis=1)[:, BURN_IN:]


def means(samples, n, k, root):
    loadings = 1 + np.arange(k) / k
    return {"x": loadings + ar1((samples, n, k), root)}, lambda p, d: d["x"] - jnp.exp(p["theta"]) * loadings


def instruments(samples, n, k, root):
    # The product of two independent AR(1) series has the product of their roots.
    z, error, other = (ar1(shape, root**0.5) for shape in [(samples, n, k), (samples, n), (samples, n)])
    x = 2 * z.sum(axis=2) / np.sqrt(k) + 0.5 * error + other
    return {"z": z, "x": x, "y": x + error}, lambda p, d: d["z"] * (d["y"] - jnp.exp(p["theta"]) * d["x"])[:, None]


def study(design, n, k, root, samples):
    data, moments = design(samples, n, k, root)
    split = (k + 1) // 2
    model = dm.Model(lambda p, d: moments(p, d)[:, :split], lambda p, d: moments(p, d)[:, split:])

    def one(d):
        fit = dm.gmm(model, {"theta": 0.3}, d)
        low, high = fit.confidence_interval()
        tests = fit.j_test, dm.c_test(model, {"theta": 0.3}, d), dm.k_test(model, {"theta": 0.0}, d)
        return fit.converged, (low["theta"] < 0) & (high["theta"] > 0), *(test.pvalue < 0.05 for test in tests)

    converged, *outcomes = map(np.asarray, jax.jit(lambda data: jax.lax.map(one, data))(data))
    return 100 * converged.mean(), *(100 * outcome[converged].mean() for outcome in outcomes)


if __name__ == "__main__":
    samples = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = [
        [design.__name__, f"{n:,} × {k}", root, *study(design, n, k, root, samples)]
        for design, (n, k), root in itertools.product((means, instruments), SHAPES, (0.0, MOMENT_ROOT))
    ]
    headers = ["Design", "Rows × moments", "AR root", "Converges", "Covers", "J rejects", "C rejects", "K rejects"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
