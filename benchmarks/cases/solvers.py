"""Global solutions, beside NumPy twins whose grids are as accurate as our defaults.

The twins take forward differences, and start each solution from its neighbour's.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from case import REFERENCE, Case

import darkmatter_jax as dm
from darkmatter_jax.reference import solvers as reference

_STEP = 1e-6
_HABIT_NODES = 96


class Solver(NamedTuple):
    name: str
    economy: type
    prices: Callable  # ours, from changes to the defaults
    twin: Callable  # from a list of calibrations to the prices of each
    ranges: dict
    tolerance: float


def long_run_prices(p):
    return jnp.stack(dm.models.LongRunRisk(solution="global", **p).prices())


def habit_prices(p):
    """The bill rate is left out, since it is a parameter."""
    return jnp.stack(dm.models.Habit(**p).prices()[1:])


def numpy_long_run(calibrations):
    start = {}
    for p in calibrations:
        prices, start["guess"] = reference.solve_long_run(p, **start)
        yield prices


def numpy_habit(calibrations):
    return (reference.habit_prices(p, _HABIT_NODES) for p in calibrations)


def by_price(answer):
    """Prices differ in scale, so each is compared by itself."""
    return [list(np.moveaxis(part, -1, 0)) for part in jax.tree.leaves(answer)]


def derivatives(solver):
    """The prices, and their derivatives in the log of each parameter, or in the level of one that is 0."""
    defaults = solver.economy.defaults
    names = [name for name in defaults if name not in solver.economy.settings]
    values = np.array([defaults[name] for name in names])
    scales = np.where(values == 0, 1, values)

    def twice(point):
        prices = solver.prices(dict(zip(names, point, strict=True)))
        return prices, prices

    def ours(point):
        slopes, prices = jax.jacfwd(twice, has_aux=True)(point)
        return prices, (slopes * scales).T

    def differences(point):
        points = [point, *(point + _STEP * np.diag(scales))]
        prices, *moved = solver.twin(defaults | dict(zip(names, row, strict=True)) for row in points)
        return prices, (moved - prices) / _STEP

    return Case(
        f"solvers/{solver.name}/derivatives",
        {"usual": {"parameters": len(names)}},
        lambda rng, parameters: values,
        ours,
        {REFERENCE: differences},
        digest=by_price,
        tolerance=solver.tolerance,
        interfaces=("jit",),
        targets={"usual": 3},
    )


def grid(solver):
    def axes(rng, calibrations):
        return {name: np.linspace(*ends, round(calibrations**0.5)) for name, ends in solver.ranges.items()}

    def study(key, point):
        return solver.prices(point)

    def ours(axes):
        values = dm.sweep(study, axes, key=jax.random.key(0)).values
        return values.reshape(-1, values.shape[-1])

    def one_by_one(axes):
        points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
        return np.array(list(solver.twin(solver.economy.defaults | point for point in points)))

    return Case(
        f"solvers/{solver.name}/grid",
        {"small": {"calibrations": 4}, "usual": {"calibrations": 64}, "large": {"calibrations": 625}},
        axes,
        ours,
        {REFERENCE: one_by_one},
        digest=by_price,
        tolerance=solver.tolerance,
        work=len,
        unit="calibrations",
        interfaces=("direct",),
        targets={"usual": 5},
    )


SOLVERS = [
    Solver(
        "long-run-risk",
        dm.models.LongRunRisk,
        long_run_prices,
        numpy_long_run,
        {"gamma": (6, 10), "psi": (1.3, 2)},
        tolerance=1e-3,
    ),
    Solver("habit", dm.models.Habit, habit_prices, numpy_habit, {"gamma": (1.5, 3), "phi": (0.85, 0.9)}, 1e-3),
]
CASES = [work(solver) for solver in SOLVERS for work in (derivatives, grid)]
