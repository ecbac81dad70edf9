"""The exponential tilt and its likelihood."""

from functools import partial

import numpy as np
from case import REFERENCE, Case, tenfold

import darkmatter_jax as dm
from darkmatter_jax import reference

# Problems, rows and moments.
_BATCHES = {
    "small": (8192, 200, 4),
    "usual": (2048, 1000, 8),
    "large": (128, 10_000, 16),
    "narrow": (1500, 700, 3),
    "wide": (400, 500, 25),
    "widest": (256, 1000, 30),
}


def matrices(rng, rows, moments, problems=None):
    batch = () if problems is None else (problems,)
    return rng.normal(size=(*batch, rows, moments)) + rng.normal(size=(*batch, 1, moments)) * 2 / np.sqrt(rows)


def bare_newton(g):
    """The quickest NumPy we could write: no line search, and no check of feasibility or rank."""
    eta, weights, weighted = 0.0, np.ones((*g.shape[:-1], 1)), g
    while True:
        gradient = g.mT @ weights
        step = np.linalg.solve(g.mT @ weighted, gradient)
        eta -= step
        if not (gradient.mT @ step).max() > 1e-10 * g.shape[-2]:
            return eta[..., 0]
        weights = np.exp(g @ eta)
        weighted = g * weights


def in_chunks(batch, chunk):
    return np.concatenate([bare_newton(batch[first : first + chunk]) for first in range(0, len(batch), chunk)])


def location(p, x):
    return x - p


def profile(rng, rows, moments, points=None):
    return 0.1 * rng.normal(size=moments if points is None else (points, moments)), rng.normal(size=(rows, moments))


def bare_likelihood(points, x):
    g = location(points[..., None, :], x)
    exponents = (g @ bare_newton(g)[..., None])[..., 0]
    return exponents.sum(axis=-1) - len(x) * np.log(np.exp(exponents).mean(axis=-1))


def likelihoods_in_chunks(d, chunk):
    points, x = d
    return np.concatenate([bare_likelihood(points[first : first + chunk], x) for first in range(0, len(points), chunk)])


LIKELIHOOD_PEERS = {REFERENCE: lambda d: reference.log_likelihood(location, *d)}
BATCH = Case(
    "tilt/batch",
    {size: dict(zip(("problems", "rows", "moments"), shape, strict=True)) for size, shape in _BATCHES.items()},
    matrices,
    lambda g: dm.tilt(g).eta,
    {f"bare NumPy, {chunk} at a time": partial(in_chunks, chunk=chunk) for chunk in (1, 8, 32)}
    | {REFERENCE: lambda g: reference.tilt(g).eta},
    work=len,
    unit="tilts",
    interfaces=("device", "direct", "jit", "vmap", "sweep"),
    batched=True,
    targets=dict.fromkeys(_BATCHES, 2) | {("small", "device"): 3, ("usual", "device"): 2.5, ("large", "device"): 3},
)
CASES = [
    Case(
        "tilt/single",
        tenfold("rows", 200, 1000, moments=8),
        matrices,
        BATCH.ours,
        {"bare NumPy": bare_newton, REFERENCE: BATCH.peers[REFERENCE]},
        interfaces=("direct", "jit"),
    ),
    BATCH,
    Case(
        "log_likelihood/single",
        tenfold("rows", 100, 500, moments=5),
        profile,
        lambda d: dm.log_likelihood(location, *d),
        LIKELIHOOD_PEERS | {"bare NumPy": lambda d: bare_likelihood(*d)},
    ),
    Case(
        "log_likelihood/batch",
        tenfold("points", 100, 2000, rows=500, moments=5),
        profile,
        lambda d: dm.log_likelihood(location, *d, batched=True),
        LIKELIHOOD_PEERS
        | {f"bare NumPy, {chunk} at a time": partial(likelihoods_in_chunks, chunk=chunk) for chunk in (8, 32)},
        work=len,
        unit="points",
        interfaces=("direct", "jit"),
    ),
]
