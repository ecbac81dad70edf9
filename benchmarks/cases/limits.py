"""The limit laws."""

import jax
import numpy as np
from case import REFERENCE, USUAL_CALL, Case, tenfold

import darkmatter_jax as dm
from darkmatter_jax import reference


def spectrum(rng, terms):
    return np.linspace(2, 50, terms) * rng.uniform(1, 1.1, terms)


def to_draw(rng, draws, terms):
    return {"eigenvalues": spectrum(rng, terms), "seed": np.array(rng.integers(2**31)), "draws": draws}


def to_invert(rng, points, terms):
    eigenvalues, levels = spectrum(rng, terms), np.linspace(0.01, 0.99, points)
    return {"eigenvalues": eigenvalues, "levels": levels, "values": eigenvalues.sum() * (1.1 + 2 * levels)}


def law(d):
    return dm.limits.overfitting(d["eigenvalues"])


def twin(d):
    return reference.limits.overfitting(d["eigenvalues"])


CASES = [
    Case(
        "limits/draws",
        tenfold("draws", 2**14, 2**21, terms=8),
        to_draw,
        lambda d: law(d).sample(jax.random.key(d["seed"]), d["draws"]),
        # The reference is NumPy's squared normals and nothing more.
        {REFERENCE: lambda d: twin(d).sample(np.random.default_rng(int(d["seed"])), d["draws"])},
        digest=lambda draws: (draws.mean(), *np.quantile(draws, [0.1, 0.5, 0.9])),
        tolerance=lambda d: 4 / np.sqrt(d["draws"]),
        work=len,
        unit="draws",
        lanes=2,
        targets={"usual": 3},
        quick=USUAL_CALL,
    ),
    Case(
        "limits/cdf",
        tenfold("points", 1, 2000, terms=8),
        to_invert,
        lambda d: law(d).cdf(d["values"]),
        {REFERENCE: lambda d: twin(d).cdf(d["values"])},
        tolerance=1e-9,
        work=len,
        unit="points",
        lanes=8,
    ),
    Case(
        "limits/quantile",
        tenfold("points", 1, 2000, terms=8),
        to_invert,
        lambda d: law(d).quantile(d["levels"]),
        {REFERENCE: lambda d: twin(d).quantile(d["levels"])},
        tolerance=1e-9,
        work=len,
        unit="points",
        lanes=4,
    ),
]
