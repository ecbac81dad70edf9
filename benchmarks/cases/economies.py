"""The built-in economies, beside NumPy with finite-difference Jacobians."""

import jax
import numpy as np
from case import REFERENCE, USUAL_CALL, Case

import darkmatter_jax as dm
from darkmatter_jax.reference import economies as reference

# 64 such paths give a Monte Carlo error of 2%. NumPy is quickest on paths that stay in the cache.
MONTHS = 2**13
PATHS = {"small": {"paths": 8}, "usual": {"paths": 64}, "large": {"paths": 640}}


def floats(economy):
    return {name: float(value) for name, value in economy.params.items()}


def grid(rng, points):
    return {"p": np.geomspace(0.002, 0.1, points), "xi": np.linspace(3.2, 12, points)}


def disaster_map(axes):
    def worst_case(key, point):
        return dm.models.RareDisaster(**point).fragility().worst_case

    return np.log(dm.sweep(worst_case, axes, key=jax.random.key(0)).values)


def numpy_map(axes):
    known = floats(dm.models.RareDisaster())
    return np.log([[reference.disaster_worst_case(known | {"p": p, "xi": xi}) for xi in axes["xi"]] for p in axes["p"]])


def numpy_long_run(paths):
    known = floats(dm.models.LongRunRisk.bansal_kiku_yaron())
    return reference.long_run_worst_case(known, np.random.default_rng(0), paths, MONTHS)[0]


def long_run(name, options, **more):
    return Case(
        f"long_run_risk/{name}",
        PATHS,
        lambda rng, paths: paths,
        lambda paths: dm.models.LongRunRisk.bansal_kiku_yaron().fragility(**options(paths)).worst_case,
        {REFERENCE: numpy_long_run},
        tolerance=lambda paths: 0.8 / np.sqrt(paths),
        interfaces=("direct",),
        **more,
    )


CASES = [
    Case(
        "disaster_map",
        {"small": {"points": 30}, "usual": {"points": 100}, "large": {"points": 316}},
        grid,
        disaster_map,
        {REFERENCE: numpy_map},
        tolerance=1e-6,
        work=np.size,
        unit="calibrations",
        interfaces=("direct",),
        targets={"usual": 20},
        quick=USUAL_CALL,
    ),
    long_run("quadrature", lambda paths: {}, targets={"usual": 5}, quick=USUAL_CALL),
    long_run("simulation", lambda paths: {"method": "simulation", "paths": paths, "periods": MONTHS}),
]
