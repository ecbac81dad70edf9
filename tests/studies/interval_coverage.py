"""How often the 95% interval holds the true worst case.

In the first table each moment is noise less a known loading times θ, and the noises share one long-run variance. So the
true eigenvalues are those of L'L, where L holds the loadings and starts with an identity matrix for the baseline. In
the second, the worst case depends on the parameters, which are estimated or known.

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


def summary(intervals, truth):
    """The share of all samples that cover, the median ratio of the ends, and the median estimate over the truth."""
    low, high, estimate = np.array([[found.low, found.high, found.estimate] for found in intervals]).T
    return 100 * np.mean((low <= truth) & (truth <= high)), np.nanmedian(high / low), np.nanmedian(estimate) / truth


def linear(k, strength, tied, noise, slopes, samples):
    size = 2 if k == 4 else 5
    loadings = np.eye(k, size)
    if tied:
        loadings[size : 2 * size] = strength * np.eye(size)
    else:
        loadings[size:, 0] = strength / np.sqrt(k - size)

    def errors(p, d):
        return d["noise"] - d["slopes"] * (loadings @ p)

    model = dm.Model(lambda p, d: errors(p, d)[:, :size], lambda p, d: errors(p, d)[:, size:])
    data = ({"noise": noise(k), "slopes": slopes(k) if slopes else np.ones((ROWS, k))} for _ in range(samples))
    intervals = [dm.fragility_interval(model, np.zeros(size), sample) for sample in data]
    return summary(intervals, np.linalg.eigvalsh(loadings.T @ loadings)[-1])


def premium(root, rows, covariance, estimated, samples):
    """Growth is an AR(1), and the premium is steep in its root."""

    def growth(p, d):
        error = d["x"] - p["rho"] * d["lag"]
        return {"persistence": error * d["lag"], "variance": error**2 - p["s"] ** 2}

    def priced(p, d):
        return {"premium": d["r"] - 0.02 * (p["s"] * (1 - 0.97 * root) / (1 - 0.97 * p["rho"])) ** 2}

    @jax.jit
    def interval(x, noise):
        model = dm.Model(growth, priced)
        data = {"x": x[1:], "lag": x[:-1], "r": 0.02 + 0.08 * noise}
        params = {"rho": root, "s": 1.0}
        params = dm.gmm(model, params, data, covariance=covariance) if estimated else params
        return dm.fragility_interval(model, params, data, covariance, estimated=estimated)

    paths = signal.lfilter([1], [1, -root], RNG.normal(size=(samples, BURN_IN + rows + 1)))[:, BURN_IN:]
    truth = 1 + ((1.94 / (1 - 0.97 * root)) ** 2 * (1 - root**2) + 2) / 16
    return summary([interval(x, RNG.normal(size=rows)) for x in paths], truth)


def disasters(years, samples):
    """The summary of the intervals that are given, and the share that are refused."""
    economy = dm.models.RareDisaster()

    @jax.jit
    def interval(key):
        data = economy.simulate(key, years)
        fit = dm.gmm(economy.model, economy.params, data, covariance=dm.Robust())
        return dm.fragility_interval(economy.model, fit, data)

    given = [found for found in map(interval, jax.random.split(jax.random.key(0), samples)) if not found.status]
    figures = summary(given, float(economy.fragility().worst_case)) if given else [None] * 3
    return *figures, 100 - 100 * len(given) / samples


def main(samples):
    columns = ["Covers, %", "High / low", "Estimate / truth"]
    rows = [[name, *linear(4, *design, samples), *linear(25, *design, samples)] for name, design in DESIGNS.items()]
    headers = [f"{k}: {column.lower()}" for k in (4, 25) for column in columns]
    print(tabulate(rows, ["Design", *headers], "github", floatfmt=("", *(".1f", ".1f", ".2f") * 2)), flush=True)

    settings = {
        "estimated, root 0.5, 200 rows": (0.5, 200, dm.HAC(), True),
        "estimated, root 0.9, 1,000 rows": (0.9, 1000, dm.HAC(), True),
        "known, root 0.9, 1,000 rows, `Robust()`": (0.9, 1000, dm.Robust(), False),
    }
    rows = [[f"Premium: {name}", *premium(*setting, samples), 0] for name, setting in settings.items()]
    rows += [[f"Rare disasters: {years:,} years", *disasters(years, samples)] for years in (200, 800, 2000)]
    print(tabulate(rows, ["Design", *columns, "Refused, %"], "github", floatfmt=("", ".1f", ".1f", ".2f", ".0f")))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
