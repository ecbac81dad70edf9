"""Compare the finite-sample measures with their limit laws, at three sample sizes and in two models.

Usage: python tests/studies/theorems.py [REPLICATIONS]
"""

import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import darkmatter_jax as dm

SLOPE, ROOT, LEVELS = 2.0, 0.5, [0.1, 0.5, 0.9]
RHO = 1 + SLOPE**2
MODEL = dm.Model(lambda p, d: {"x": d[:, 0] - p["theta"]}, lambda p, d: {"y": d[:, 1] - SLOPE * p["theta"]})
# Mutual information is for as many further rows as the restrictions are worth in the limit.
LAWS = {
    "log ratio": dm.limits.log_sample_ratio(RHO),
    "divergence": dm.limits.kl_divergence(RHO),
    "mutual information": dm.limits.Law(jnp.log(RHO) / 2, jnp.zeros(1), "mutual information"),
    "overfitting": dm.limits.overfitting([RHO]),
}


def gaussian(key, n):
    return jax.random.normal(key, (n, 2))


def skewed(key, n):
    """Two AR(1) series with centred exponential shocks."""
    shocks = jax.random.exponential(key, (n + 50, 2)) - 1
    return jax.lax.scan(lambda last, shock: (ROOT * last + shock,) * 2, jnp.zeros(2), shocks)[1][50:]


def replication(simulate, n, lags):
    def run(key, _):
        data_key, *keys = jax.random.split(key, 5)
        arguments = MODEL, {"theta": 0.0}, simulate(data_key, n)
        effective = dm.effective_sample(*arguments, key=keys[0], lags=lags)
        baseline = dm.posterior(*arguments, key=keys[1], lags=lags, restrictions=False)
        return {
            "log ratio": jnp.log(effective.ratio),
            "divergence": effective.kl,
            "mutual information": dm.mutual_information(baseline, (RHO - 1) * baseline.rows, key=keys[2]).value,
            "overfitting": dm.overfitting(*arguments, key=keys[3], lags=lags, draws=200).value,
            "gap": effective.kl - effective.limit_kl,
        }

    return run


def summary(values):
    kept = values[np.isfinite(values)]
    return [kept.mean(), kept.std() / np.sqrt(len(kept)), *np.quantile(kept, LEVELS), len(values) - len(kept)]


if __name__ == "__main__":
    began, replications, cells = time.perf_counter(), int(sys.argv[1]) if sys.argv[1:] else 1000, {}
    for simulate, lags in ((gaussian, 0), (skewed, "auto")):
        for n in (100, 400, 1600):
            run = replication(simulate, n, lags)
            cells[simulate.__name__, n] = dm.sweep(
                run, {"n": [n]}, key=jax.random.key(n), replications=replications
            ).values
            # Each cell's program is large, and is not needed again.
            jax.clear_caches()

    rows = []
    for name in (*LAWS, "gap"):
        rows += [[name, *cell, *summary(values[name][0])] for cell, values in cells.items()]
        if name in LAWS:
            rows.append(
                [name, "limit", None, float(LAWS[name].mean), None, *LAWS[name].quantile(LEVELS).tolist(), None]
            )
    print(
        tabulate(
            rows, ["Measure", "Model", "n", "Mean", "S.e.", "10%", "Median", "90%", "Failed"], "github", floatfmt=".3f"
        )
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    seconds = time.perf_counter() - began
    print(f"\n{replications:,} replications a cell in {seconds:.0f} s and {peak:.1f} GB")
