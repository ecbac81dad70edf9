"""How near the default long-run covariance comes to the truth, and how often the 95% interval for a mean covers.

The first moment is the series named, and any others are white noise.

Usage: python tests/studies/long_run_covariance.py [SAMPLES]
"""

import sys

import jax
import numpy as np
from scipy import signal, stats
from tabulate import tabulate

import darkmatter_jax as dm

RNG = np.random.default_rng(2027)
BURN_IN = 600


def autoregression(shape, root):
    """Samples of a series, and its long-run variance."""
    shocks = RNG.normal(size=(shape[0], BURN_IN + shape[1]))
    return signal.lfilter([1], [1, -root], shocks)[:, BURN_IN:], (1 - root) ** -2


def slow_component(shape, root, loading):
    slow, variance = autoregression(shape, root)
    return RNG.normal(size=shape) + loading * slow, 1 + loading**2 * variance


def overlapping_sums(shape, horizon):
    totals = RNG.normal(size=(shape[0], shape[1] + horizon)).cumsum(axis=1)
    return totals[:, horizon:] - totals[:, :-horizon], horizon**2


DESIGNS = [
    ("White noise", 200, 1, autoregression, 0.0),
    ("AR(1), root 0.9", 200, 1, autoregression, 0.9),
    ("AR(1), root 0.9", 1000, 1, autoregression, 0.9),
    ("Sums of 12 periods", 300, 1, overlapping_sums, 12),
    ("Sums of 12 periods", 1000, 6, overlapping_sums, 12),
    ("Sums of 60 periods", 1000, 1, overlapping_sums, 60),
    ("Monthly long-run risk", 300, 1, slow_component, 0.979, 0.044),
    ("Monthly long-run risk", 960, 1, slow_component, 0.979, 0.044),
    ("Monthly long-run risk", 960, 5, slow_component, 0.979, 0.044),
    ("Monthly long-run risk", 960, 10, slow_component, 0.979, 0.044),
    ("Monthly long-run risk", 3000, 5, slow_component, 0.979, 0.044),
]


def study(samples, name, rows, size, draw, *arguments):
    first, truth = draw((samples, rows), *arguments)
    series = np.concatenate([first[..., None], RNG.normal(size=(samples, rows, size - 1))], axis=2)
    found = jax.lax.map(dm.long_run_covariance, series)
    variances = np.asarray(found.matrix[:, 0, 0])
    covers = np.abs(first.mean(axis=1)) < stats.t.ppf(0.975, found.df) * np.sqrt(variances / rows)
    return name, f"{rows:,} × {size}", np.median(variances) / truth, f"{covers.mean():.0%}"


if __name__ == "__main__":
    samples = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    table = [study(samples, *design) for design in DESIGNS]
    print(tabulate(table, ["First moment", "Rows × moments", "Estimate over S", "Covers"], "github", floatfmt=".2f"))
