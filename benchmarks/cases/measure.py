"""The information, the fragility and its bootstrap interval."""

import jax
import numpy as np
import regression
from case import REFERENCE, Case, tenfold
from regression import baseline_moments, moments, truth

import darkmatter_jax as dm
from darkmatter_jax import reference
from darkmatter_jax.reference.measure import compare_models

MODEL = dm.Model(regression.baseline, regression.restrictions)
SIZES = tenfold("rows", 200, 1000, moments=10, parameters=4)


def numpy_information(d):
    g = reference.jacobian(lambda p: moments(p, d).mean(axis=0), truth(d))
    return g.T @ np.linalg.solve(reference.hac(moments(truth(d), d)).matrix, g)


def shared_fields(result):
    if isinstance(result, reference.Fragility):
        others = result.by_restriction, result.s_pvalue
    else:
        others = np.array(list(result.by_restriction.values())), result.s_test.pvalue
    return result.eigenvalues, result.direction, result.by_parameter, *others


def to_resample(rng, replications, **shape):
    return regression.sample(rng, **shape), np.array(rng.integers(2**31)), replications


def bootstrap(problem):
    d, seed, replications = problem
    return dm.fragility_interval(MODEL, truth(d), d, key=jax.random.key(seed), replications=replications).draws


def numpy_bootstrap(problem):
    """Circular blocks. The rows are independent, so the library too takes no filter and the shortest blocks."""
    d, seed, replications = problem
    rng, g, slopes = np.random.default_rng(int(seed)), moments(truth(d), d), regression.slopes(truth(d), d)
    rows, length, draws = len(g), int(np.ceil(len(g) ** (1 / 3))), []
    for _ in range(replications):
        picks = (rng.integers(rows, size=(rows // length + 1, 1)) + np.arange(length)).ravel()[:rows] % rows
        jacobian, covariance = d["z"][picks].T @ slopes[picks] / rows, reference.hac(g[picks]).matrix
        draws.append(compare_models(jacobian, covariance, baseline_moments(d), 0).eigenvalues[0])
    return np.array(draws)


CASES = [
    Case(
        "information",
        SIZES,
        regression.sample,
        lambda d: dm.information(moments, truth(d), d).matrix,
        {REFERENCE: numpy_information},
    ),
    FRAGILITY := Case(
        "fragility",
        SIZES
        | {
            "huge": {"rows": 100_000, "moments": 10, "parameters": 4},
            "million": {"rows": 1_000_000, "moments": 16, "parameters": 8},
        },
        regression.sample,
        lambda d: dm.fragility(MODEL, truth(d), d),
        {REFERENCE: lambda d: reference.fragility(moments, truth(d), d, baseline_moments(d))},
        digest=shared_fields,
        lanes=32,
        quick={"usual": ("direct", "sweep")},
    ),
    INTERVAL := Case(
        "fragility_interval",
        tenfold("rows", 200, 500, moments=6, parameters=3, replications=999),
        to_resample,
        bootstrap,
        {REFERENCE: numpy_bootstrap},
        digest=lambda draws: tuple(np.quantile(draws, [0.25, 0.5, 0.75])),
        tolerance=lambda problem: 2 / np.sqrt(problem[2]),
        work=len,
        unit="resamples",
        lanes=2,
    ),
]
