"""The fragility from statistics of simulated samples. NumPy filters all samples at once and takes differences."""

import functools

import jax
import numpy as np
from case import Case, tenfold
from scipy import linalg, signal

import darkmatter_jax as dm

PARAMS = np.array([0.9, 0.2, 1.0, 0.0])  # the state's persistence and shock; growth's own shock and mean
_DISCOUNT = 0.96
_LAGS = (0, 1, 2, 6)
_STEP = 1e-7


def observed(p, state, noise):
    return {"growth": state + p[2] * noise + p[3], "price": state / (1 - _DISCOUNT * p[0])}


def simulate(key, p, n):
    news, noise = jax.random.normal(key, (2, n))
    _, state = jax.lax.scan(lambda x, shock: (p[0] * x + p[1] * shock,) * 2, 0.0, news)
    return observed(p, state, noise)


def baseline(d):
    """For one sample, or a batch of them along the leading axis."""
    mean = d["growth"].mean(axis=-1)
    gaps = d["growth"] - mean[..., None]
    rows = gaps.shape[-1]
    xp = gaps.__array_namespace__()
    return {"mean": mean} | {f"lag {j}": xp.vecdot(gaps[..., j:], gaps[..., : rows - j]) / (rows - j) for j in _LAGS}


def restrictions(d):
    return {"price": d["price"].std(axis=-1)}


def numpy_sample(p, news, noise):
    return observed(p, signal.lfilter([p[1]], [1, -p[0]], news), noise)


def problem(rng, samples, rows):
    return numpy_sample(PARAMS, *rng.standard_normal((2, rows))), samples


def ours(problem):
    d, samples = problem
    return dm.fragility(dm.SimulatedModel(simulate, baseline, restrictions, samples=samples), PARAMS, d).worst_case


def in_numpy(problem, chunk):
    d, samples = problem
    rng = np.random.default_rng(0)
    points = [PARAMS, *(PARAMS + _STEP * np.eye(len(PARAMS)))]

    def statistics(shocks):
        simulated = (numpy_sample(p, shocks[:, 0], shocks[:, 1]) for p in points)
        return [list((baseline(sample) | restrictions(sample)).values()) for sample in simulated]

    parts = [statistics(rng.standard_normal((chunk, 2, len(d["price"])))) for _ in range(samples // chunk)]
    centre, *moved = np.concatenate(parts, axis=-1)
    slopes = (moved - centre).mean(axis=-1).T / _STEP
    s = np.cov(centre)
    full, alone = (slopes[:k].T @ np.linalg.solve(s[:k, :k], slopes[:k]) for k in (len(s), len(s) - 1))
    return linalg.eigvalsh(full, alone)[-1]


CASES = [
    Case(
        "simulated_statistics",
        tenfold("samples", 1024, 8192, rows=240),
        problem,
        ours,
        {f"NumPy, {chunk} at a time": functools.partial(in_numpy, chunk=chunk) for chunk in (128, 1024)},
        # A ratio of variances has a relative standard error of at most 2/√n. This is 2.5 of those of a difference.
        tolerance=lambda problem: 2.5 * np.sqrt(8 / problem[1]),
        interfaces=("direct",),
    )
]
