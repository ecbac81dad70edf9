"""How often the 95% bootstrap interval holds the true worst case, at 200 rows with 4 and with 25 moments.

Each moment is noise less a known loading times θ, and the noises share one long-run variance. So the true
eigenvalues are those of L'L, where L holds the loadings and starts with an identity matrix for the baseline.

Usage: python tests/studies/interval_coverage.py [SAMPLES]
"""

import sys

import jax
import numpy as np
from scipy import signal
from tabulate import tabulate

import darkmatter_jax as dm

ROWS, BURN_IN = 200, 200
RNG = np.random.default_rng(2027)


def arma(k, ar=0.0, ma=0.0):
    return signal.lfilter([1, ma], [1, -ar], RNG.normal(size=(BURN_IN + ROWS, k)), axis=0)[BURN_IN:]


# The strength of the restrictions, whether every parameter is equally fragile, the noise, and a random Jacobian.
DESIGNS = {
    "independent normal": (3, False, arma, None),
    "AR(1), root 0.5": (3, False, lambda k: arma(k, ar=0.5), None),
    "AR(1), root 0.9": (3, False, lambda k: arma(k, ar=0.9), None),
    "MA(1), 0.6": (3, False, lambda k: arma(k, ma=0.6), None),
    "exponential": (3, False, lambda k: RNG.exponential(size=(ROWS, k)) - 1, None),
    "tied eigenvalues": (2, True, arma, None),
    "little dark matter": (0.5, False, arma, None),
    "no dark matter": (0, False, arma, None),
    "very much dark matter": (300, False, arma, None),
    "persistent Jacobian": (3, False, lambda k: arma(k, ar=0.3), lambda k: 1 + 0.3 * arma(k, ar=0.8)),
}


def study(k, strength, tied, noise, slopes, samples):
    """The share of intervals that cover, the median ratio of their ends, and the median estimate over the truth."""
    size = 2 if k == 4 else 5
    loadings = np.eye(k, size)
    if tied:
        loadings[size : 2 * size] = strength * np.eye(size)
    else:
        loadings[size:, 0] = strength / np.sqrt(k - size)
    truth = np.linalg.eigvalsh(loadings.T @ loadings)[-1]

    def errors(p, d):
        return d["noise"] - d["slopes"] * (loadings @ p)

    model = dm.Model(lambda p, d: errors(p, d)[:, :size], lambda p, d: errors(p, d)[:, size:])
    found = []
    for key in jax.random.split(jax.random.key(0), samples):
        data = {"noise": noise(k), "slopes": slopes(k) if slopes else np.ones((ROWS, k))}
        result = dm.fragility_interval(model, np.zeros(size), data, key=key, replications=199)
        found.append([result.low, result.high, result.estimate])
    low, high, estimate = np.array(found).T
    return 100 * np.mean((low <= truth) & (truth <= high)), np.median(high / low), np.median(estimate) / truth


if __name__ == "__main__":
    samples = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = [[name, *study(4, *design, samples), *study(25, *design, samples)] for name, design in DESIGNS.items()]
    headers = [f"{k}: {column}" for k in (4, 25) for column in ("covers, %", "high / low", "estimate / truth")]
    print(tabulate(rows, ["Design", *headers], "github", floatfmt=("", *(".1f", ".1f", ".2f") * 2)))
