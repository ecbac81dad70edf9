"""Time each feature beside NumPy and the fastest peer at hand, in one run, with the answers checked.

Usage: python benchmarks/speed.py [GROUP ...]
"""

import sys

from timing import contest, print_table  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
from arch.covariance.kernel import QuadraticSpectral
from statsmodels.stats.sandwich_covariance import S_hac_simple

import darkmatter_jax as dm
from darkmatter_jax import reference

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)


def bare_newton(batch, chunk):
    """The quickest NumPy we could write: no line search, and no check of feasibility or rank."""
    etas = []
    for g in np.array_split(batch, len(batch) // chunk):
        eta = np.zeros((len(g), g.shape[2], 1))
        while True:
            weighted = g * np.exp(g @ eta)
            gradient = (np.ones(g.shape[1]) @ weighted)[..., None]
            step = np.linalg.solve(g.mT @ weighted, gradient)
            eta -= step
            if (gradient * step).sum(axis=1).max() < 1e-10 * g.shape[1]:
                break
        etas.append(eta[..., 0])
    return np.concatenate(etas)


def tilt():
    jitted = jax.jit(lambda g: dm.tilt(g).eta)
    for batch, n, k in [(8192, 200, 4), (2048, 1000, 8), (128, 10_000, 16), (1500, 700, 3), (400, 500, 25)]:
        g = RNG.normal(size=(batch, n, k)) + RNG.normal(size=(batch, 1, k)) * 2 / np.sqrt(n)
        peers = {f"bare NumPy, {chunk} at a time": lambda g=g, chunk=chunk: bare_newton(g, chunk) for chunk in (1, 32)}
        on_device, work = jnp.asarray(g), f"tilt, {batch:,} of {n:,} × {k}"
        yield contest(work, lambda g=on_device: dm.tilt(g).eta, peers, atol=1e-8)
        if k == 8:
            yield contest(f"{work}, from NumPy", lambda g=g: dm.tilt(g).eta, peers, atol=1e-8)
            yield contest(f"{work}, under jit", lambda g=on_device: jitted(g), peers, atol=1e-8)
            mapped = jax.jit(jax.vmap(jitted))
            yield contest(f"{work}, under jit and vmap", lambda g=on_device, f=mapped: f(g), peers, atol=1e-8)


def likelihood():
    def moments(p, x):
        return x - p

    x, points = RNG.normal(size=(500, 5)), 0.1 * RNG.normal(size=(2000, 5))
    yield contest(
        "log_likelihood, 2,000 points, 500 × 5",
        lambda: dm.log_likelihood(moments, points, x, batched=True),
        {"reference": lambda: reference.log_likelihood(moments, points, x)},
    )


def limits():
    eigenvalues, levels = np.linspace(2, 50, 8), np.linspace(0.01, 0.99, 20)
    law, twin = dm.limits.overfitting(eigenvalues), reference.limits.overfitting(eigenvalues)
    yield contest(
        "2,097,152 draws of 8 terms",
        lambda: np.asarray(law.sample(KEY, 2**21)).mean(),
        {"reference": lambda: twin.sample(RNG, 2**21).mean()},
        rtol=2e-3,
    )
    yield contest("20 quantiles", lambda: law.quantile(levels), {"reference": lambda: list(map(twin.quantile, levels))})


def covariance():
    for n, k, rounds in [(200, 5, 51), (5000, 10, 11), (1_000_000, 16, 3)]:
        g, size = RNG.normal(size=(n, k)), f"{n:,} × {k}"
        peers = {"reference": lambda g=g: reference.hac(g).matrix}
        yield contest(f"default HAC, {size}", lambda g=g: dm.long_run_covariance(g).matrix, peers, rounds, atol=1e-9)
        peers = {
            "statsmodels": lambda g=g: S_hac_simple(g - g.mean(axis=0), nlags=6) / len(g),
            "reference": lambda g=g: reference.hac(g, "bartlett", 7).matrix,
        }
        ours = lambda g=g: dm.long_run_covariance(g, dm.HAC(lags=6)).matrix  # noqa: E731
        yield contest(f"Newey-West, 6 lags, {size}", ours, peers, rounds, atol=1e-9)
    g = RNG.normal(size=(5000, 10))
    peers = {"arch": lambda: QuadraticSpectral(g, bandwidth=5).cov.long_run}
    ours = lambda: dm.long_run_covariance(g, dm.HAC(bandwidth=5)).matrix  # noqa: E731
    yield contest("quadratic spectral, 5,000 × 10", ours, peers, atol=1e-9)


def fragility():
    def baseline(p, d):
        return d[:, :4] * (1 + d[:, :1] * p) - p

    def restrictions(p, d):
        return d[:, 4:] - p.sum()

    def ours(data):
        return dm.fragility(dm.Model(baseline, restrictions), np.zeros(4), data).eigenvalues

    def twin(data):
        return reference.fragility(lambda p, d: np.hstack([baseline(p, d), restrictions(p, d)]), np.zeros(4), data, 4)[
            0
        ]

    for n, rounds in [(200, 31), (100_000, 5)]:
        data = RNG.normal(size=(n, 10))
        yield contest(f"fragility, {n:,} × 10", lambda d=data: ours(d), {"reference": lambda d=data: twin(d)}, rounds)
    batch, mapped = RNG.normal(size=(300, 200, 10)), jax.jit(jax.vmap(ours))
    peers = {"reference": lambda: list(map(twin, batch))}
    yield contest("fragility, 300 of 200 × 10, under jit and vmap", lambda: mapped(batch), peers)


GROUPS = {group.__name__: group for group in (tilt, likelihood, limits, covariance, fragility)}

if __name__ == "__main__":
    print_table([row for name in sys.argv[1:] or GROUPS for row in GROUPS[name]()])
