"""The built-in economies, beside NumPy with finite-difference Jacobians."""

from functools import partial

import jax
import numpy as np
from case import REFERENCE, Case

import darkmatter_jax as dm
from darkmatter_jax.reference import economies as reference

# NumPy is quickest on paths that stay in the cache.
MONTHS = 2**13
_ERROR_OF_ONE_PATH = 0.16  # relative, so 64 paths have a standard error of 2%
PATHS = {"small": {"paths": 32}, "usual": {"paths": 64}, "large": {"paths": 640}}


def floats(economy):
    return {name: float(value) for name, value in economy.params.items()}


def grid(rng, points):
    return {"p": np.geomspace(0.002, 0.1, points), "xi": np.linspace(3.2, 12, points)}


def disaster_map(axes):
    def worst_case(key, point):
        return dm.models.RareDisaster(**point).fragility().worst_case

    return np.log(dm.sweep(worst_case, axes, key=jax.random.key(0)).values)


def numpy_map(axes, chunk):
    """Broadcast over a few lines of the grid at a time, which then stay in the cache."""
    known = floats(dm.models.RareDisaster()) | {"xi": axes["xi"]}
    parts = np.split(axes["p"][:, None], range(chunk, len(axes["p"]), chunk))
    return np.log(np.concatenate([reference.disaster_worst_case(known | {"p": part}) for part in parts]))


def numpy_long_run(paths):
    known = floats(dm.models.LongRunRisk.bansal_kiku_yaron())
    return reference.long_run_worst_case(known, np.random.default_rng(0), paths, MONTHS)[0]


def long_run(**options):
    return dm.models.LongRunRisk.bansal_kiku_yaron().fragility(**options).worst_case


def allowance(paths, simulations=1):
    """Two and a half standard errors of a difference in which this many of the sides simulate."""
    return 2.5 * _ERROR_OF_ONE_PATH * np.sqrt(simulations / paths)


CASES = [
    Case(
        "disaster_map",
        {"small": {"points": 30}, "usual": {"points": 100}, "large": {"points": 316}},
        grid,
        disaster_map,
        {f"broadcast NumPy, {chunk} lines at a time": partial(numpy_map, chunk=chunk) for chunk in (10, 100)},
        tolerance=1e-6,
        work=np.size,
        unit="calibrations",
        interfaces=("direct",),
    ),
    # The reference has no quadrature for this economy. A simulation checks the answer, but is no fair contender.
    Case(
        "long_run_risk/quadrature",
        {"usual": {}},
        lambda rng: None,
        lambda _: long_run(),
        truth=lambda _: numpy_long_run(256),
        tolerance=allowance(256),
        interfaces=("direct",),
    ),
    Case(
        "long_run_risk/simulation",
        PATHS,
        lambda rng, paths: paths,
        lambda paths: long_run(method="simulation", paths=paths, periods=MONTHS),
        {REFERENCE: numpy_long_run},
        truth=lambda paths: long_run(),
        tolerance=allowance,
        looser={REFERENCE: partial(allowance, simulations=2)},
        interfaces=("direct",),
    ),
]
