"""The S, K and C tests and confidence sets. No package has them, so the yardstick is NumPy on the reference."""

from functools import partial

import numpy as np
import regression
from case import REFERENCE, Case, tenfold
from regression import moments, start, truth
from scipy import optimize

import darkmatter_jax as dm
from cases.covariance import LAGS
from cases.estimators import SIZES
from cases.measure import MODEL
from darkmatter_jax import reference


def numpy_s(p, d):
    g = moments(p, d)
    mean = g.mean(axis=0)
    return len(g) * mean @ np.linalg.solve(reference.hac(g).matrix, mean)


def numpy_k(d):
    g = moments(truth(d), d)
    rows, mean, s = len(g), g.mean(axis=0), reference.robust(g).matrix
    weighted_mean = np.linalg.solve(s, mean)
    # These weights take from the Jacobian its regression on the mean of the moments.
    weights = (1 - (g - mean) @ weighted_mean) / rows
    jacobian = (d["z"].T * weights) @ regression.slopes(truth(d), d)
    score = jacobian.T @ weighted_mean
    return rows * score @ np.linalg.solve(jacobian.T @ np.linalg.solve(s, jacobian), score)


def numpy_c(d):
    fit, split = reference.gmm(moments, start(d), d), regression.baseline_moments(d)
    root = np.linalg.cholesky(reference.hac(moments(fit.params, d)).matrix[:split, :split])
    white = np.linalg.solve(root, d["z"][:, :split].T) / np.sqrt(len(d["y"]))
    baseline = optimize.least_squares(
        lambda p: white @ regression.errors(p, d)[:, 0],
        fit.params,
        lambda p: white @ regression.slopes(p, d),
        method="lm",
    )
    return fit.statistic - 2 * baseline.cost


def numpy_set(problem, chunk):
    """The S statistics with Newey-West covariances, for a few points of the grid at a time."""
    d, axes = problem
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    instruments = np.ascontiguousarray(d["z"].T)
    statistics = []
    for first in range(0, len(points), chunk):
        g = instruments * (d["y"] - np.exp(points[first : first + chunk] @ d["x"].T))[:, None]
        mean = g.mean(axis=-1, keepdims=True)
        g -= mean
        one_side = sum((1 - lag / (LAGS + 1)) * (g[..., lag:] @ g[..., :-lag].mT) for lag in range(1, LAGS + 1))
        statistics.append(mean.mT @ np.linalg.solve(g @ g.mT + one_side + one_side.mT, mean))
    return len(d["y"]) ** 2 * np.concatenate(statistics).ravel()


def with_grid(rng, points, **shape):
    d = regression.sample(rng, **shape)
    lengths = 5, 5, points // 25
    return d, [centre + np.linspace(-0.1, 0.1, length) for centre, length in zip(truth(d), lengths, strict=True)]


CASES = [
    Case(
        "s_test",
        SIZES,
        regression.sample,
        lambda d: dm.s_test(moments, truth(d), d).statistic,
        {REFERENCE: lambda d: numpy_s(truth(d), d)},
    ),
    Case(
        "k_test",
        SIZES,
        regression.sample,
        lambda d: dm.k_test(moments, truth(d), d, dm.Robust()).statistic,
        {REFERENCE: numpy_k},
    ),
    Case(
        "c_test",
        SIZES,
        regression.sample,
        lambda d: dm.c_test(MODEL, start(d), d).statistic,
        {REFERENCE: numpy_c},
        tolerance=1e-5,
        lanes=32,
    ),
    Case(
        "confidence_set",
        tenfold("points", 50, 500, **SIZES["usual"]),
        with_grid,
        lambda problem: dm.confidence_set(moments, problem[1], problem[0], "s", dm.HAC(lags=LAGS)).statistics,
        {f"NumPy, {chunk} at a time": partial(numpy_set, chunk=chunk) for chunk in (8, 32)},
        work=np.size,
        unit="points",
        lanes=2,
    ),
]
