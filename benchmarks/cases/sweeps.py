"""What a sweep gains from its cores and pays for a checkpoint. Each is timed against a sweep without."""

import functools
import os
import tempfile

import interfaces
import jax
import numpy as np
from case import Absent, Case, Timed
from processes import isolated
from timing import race

import darkmatter_jax as dm
from cases.estimators import SIZES, TWO_STEP

_SIZES = {"usual": SIZES["usual"] | {"fits": TWO_STEP.lanes**2}}


def _shape(rng, fits, **shape):
    return tuple(shape.items())


@functools.cache
def _sweep(shape):
    rng = np.random.default_rng(0)
    return interfaces.sweep(TWO_STEP, lambda: TWO_STEP.data(rng, **dict(shape))).run


def fits(shape):
    return _sweep(shape)()


def saved_fits(shape):
    with tempfile.TemporaryDirectory() as folder:
        return _sweep(shape)(checkpoint=folder)


def _timed_fits(shape):
    _, (warm,), (values,) = race(_sweep(shape), rounds=3)
    return Timed(warm, values)


def on_one_core(shape):
    if not hasattr(os, "sched_setaffinity") or jax.default_backend() != "cpu":
        raise Absent("it needs Linux and the CPU backend")
    cores = os.sched_getaffinity(0)
    # Thread pools are sized when a process starts, so the limit must be inherited.
    os.sched_setaffinity(0, {min(cores)})
    try:
        return isolated(_timed_fits, shape)
    finally:
        os.sched_setaffinity(0, cores)


def _mean_of_twenty(key, point):
    return jax.random.normal(key, (20,)).mean()


_SHARED = {"work": lambda values: values[0][..., 0].size, "unit": "fits", "interfaces": ("direct",)}
CASES = [
    Case("sweep/cores", _SIZES, _shape, fits, {"one core": on_one_core}, targets={"usual": None}, **_SHARED),
    Case("sweep/checkpoint", _SIZES, _shape, saved_fits, {"no checkpoint": fits}, targets={"usual": None}, **_SHARED),
    SCALAR := Case(
        "sweep/scalar",
        {"base": {"replications": 10**4}, "huge": {"replications": 10**7}},
        lambda rng, replications: replications,
        lambda count: dm.sweep(_mean_of_twenty, {"unused": [0]}, key=jax.random.key(0), replications=count).values,
        truth=lambda count: 1 / 20,
        digest=np.var,
        tolerance=lambda count: 3 * np.sqrt(2 / count),
        **_SHARED | {"work": np.size, "unit": "runs"},
    ),
]
