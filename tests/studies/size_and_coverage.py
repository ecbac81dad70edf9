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
from linearmodels.datasets import french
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


def instruments(samples, n, k, root, strength=2):
    # The product of two independent AR(1) series has the product of their roots.
    z, error, other = (ar1(shape, root**0.5) for shape in [(samples, n, k), (samples, n), (samples, n)])
    x = strength * z.sum(axis=2) / np.sqrt(k) + 0.5 * error + other
    return {"z": z, "x": x, "y": x + error}, lambda p, d: d["z"] * (d["y"] - jnp.exp(p["theta"]) * d["x"])[:, None]


def weak_instruments(samples, n, k, root):
    return instruments(samples, n, k, root, strength=0.6)


def noise_factor(samples):
    """The share of fits that converge, and of all samples in which noise looks priced on nine real portfolios."""
    frame = french.load()
    returns = frame[[f"S{size}V{value}" for size in (1, 3, 5) for value in (1, 3, 5)]].sub(frame["RF"], axis=0)

    def moments(p, factors):
        shocks = factors - p["mu"]
        return {"price": returns.to_numpy() * (1 - shocks @ p["b"])[:, None], "mean": shocks}

    @jax.jit
    def looks_priced(factors):
        fit = dm.gmm(moments, {"b": np.zeros(2), "mu": np.zeros(2)}, factors)
        return fit.converged, fit.wald_test(lambda p: p["b"][1]).rejects

    draws = (np.column_stack([frame["MktRF"], 0.04 * RNG.normal(size=len(frame))]) for _ in range(samples))
    return 100 * np.mean([looks_priced(factors) for factors in draws], axis=0)


def near_identity(samples, covariance, n=78, root=0.941):
    """How often the interval covers the return's slope on the dividend yield, which an identity nearly ties."""

    def moments(p, d):
        errors = jnp.stack(
            [d["r"] - p["a"] - p["b"] * d["x"], d["next"] - p["c"] - p["phi"] * d["x"], d["dd"] - p["mu"]], 1
        )
        return jnp.concatenate([errors, errors * d["x"][:, None]], axis=1)

    def columns(x, dd):
        x = -3.28 + 0.153 / np.sqrt(1 - root**2) * x
        return {"x": x[:-1], "next": x[1:], "dd": dd, "r": jnp.logaddexp(0, -x[1:]) + x[:-1] + dd}

    population = columns(ar1((1, 2_000_001), root)[0], 0)
    truth = np.polyfit(population["x"], population["r"], 1)[0]

    @jax.jit
    def covers(x, dd):
        start = {"a": 0.4, "b": 0.1, "c": -0.2, "phi": root, "mu": 0.0}
        low, high = dm.gmm(moments, start, columns(x, dd), covariance=covariance).confidence_interval()
        return (low["b"] < truth) & (truth < high["b"])

    return 100 * np.mean([covers(x, RNG.normal(0.014, 0.14, n)) for x in ar1((samples, n + 1), root)])


def study(design, n, k, root, samples):
    data, moments = design(samples, n, k, root)
    split = (k + 1) // 2
    model = dm.Model(lambda p, d: moments(p, d)[:, :split], lambda p, d: moments(p, d)[:, split:])

    def one(d):
        try:
            fit = dm.gmm(model, {"theta": 0.3}, d)
            tests = fit.j_test, dm.c_test(model, fit, d), dm.k_test(model, {"theta": 0.0}, d)
        except dm.EstimationError:
            return [False] * 5
        low, high = fit.confidence_interval()
        return fit.converged, (low["theta"] < 0) & (high["theta"] > 0), *(test.pvalue < 0.05 for test in tests)

    # Direct calls share their compiled code among the cells of one shape.
    converged, *outcomes = np.array([one(jax.tree.map(lambda leaf, at=at: leaf[at], data)) for at in range(samples)]).T
    return 100 * converged.mean(), *(100 * outcome[converged].mean() for outcome in outcomes)


def main(samples):
    cells = [*itertools.product((means, instruments), SHAPES), (weak_instruments, (200, 25))]
    rows = [
        [design.__name__.replace("_", " "), f"{n:,} × {k}", root, *study(design, n, k, root, samples)]
        for (design, (n, k)), root in itertools.product(cells, (0.0, MOMENT_ROOT))
    ]
    headers = ["Design", "Rows × moments", "AR root", "Converges", "Covers", "J rejects", "C rejects", "K rejects"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"), flush=True)
    print("A noise factor: {:.1f}% of fits converge, and it looks priced in {:.1f}%.".format(*noise_factor(samples)))
    for covariance in (dm.HAC(), dm.Robust()):
        print(f"A near identity, {type(covariance).__name__}: covers {near_identity(samples, covariance):.1f}%.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
