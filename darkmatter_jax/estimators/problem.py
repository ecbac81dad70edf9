"""What is to be estimated: moments bound to their data, a start, and bounds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Layout, Params, as_names
from darkmatter_jax.measure.information import directions_at_once
from darkmatter_jax.moments.binding import BoundMoments, bind
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.numerics.descent import Local, Outcome, descend, stationarity
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.runtime.batching import map_in_chunks
from darkmatter_jax.status import is_traced

Bounds = Any
"""A dict from names to ``(low, high)``, or one pair for each element of a flat array. None leaves a side open."""


class Starts(NamedTuple):
    """Many starts in place of one, along the leading axis of each parameter."""

    params: Params


class Problem(NamedTuple):
    """The moments, whose free parameters are in the user's order and at the start, and those parameters' bounds."""

    moments: BoundMoments
    low: Any
    high: Any

    def derivatives(self, function: Callable[[Array], Any], point: Array) -> tuple[Any, Any]:
        """A function's value, and its derivatives with one leading row per parameter, in bounded memory."""
        chunk = directions_at_once(self.moments.signature)
        if chunk >= len(point):
            return jax.vmap(lambda step: jax.jvp(function, [point], [step]), out_axes=(None, 0))(jnp.eye(len(point)))
        slopes = map_in_chunks(lambda step: jax.jvp(function, [point], [step])[1], jnp.eye(len(point)), chunk)
        return function(point), slopes


def minimum(
    objective: Callable[[Array, Problem, Any], Array],
    problem: Problem,
    extras: Any,
    start: Array,
    scores: Callable[[Problem, Array], Array] | None = None,
) -> tuple[Array, Outcome]:
    """Minimise ``objective(point, problem, extras)``, differentiably.

    The objective is on the scale of a negative log-likelihood per row, or else ``scores`` gives its rows' gradients.
    """

    def solve(inputs: tuple[Problem, Any, Array]) -> tuple[Array, Outcome]:
        problem, extras, start = inputs

        def local(point: Array) -> Local:
            first_order = jax.value_and_grad(lambda point: objective(point, problem, extras))
            (value, gradient), (_, hessian) = problem.derivatives(first_order, point)
            rows = None if scores is None else scores(problem, point)
            return Local(value, gradient, hessian, dispersion=None if rows is None else rows @ rows.T / rows.shape[1])

        return descend(local, start, problem.low, problem.high)

    def residual(point: Array, inputs: tuple[Problem, Any, Array], outcome: Outcome) -> Array:
        problem, extras, _ = inputs
        gradient = jax.grad(objective)(point, problem, extras)
        return stationarity(gradient, point, outcome.on_bound, problem.low, problem.high)

    return implicit(solve, residual, (problem, extras, jax.lax.stop_gradient(start)))


def assign(values: Any, layout: Layout, name: Any, value: Any, what: str) -> Any:
    """The flat values with one parameter's elements replaced."""
    positions, value = np.array(layout.positions([name])), as_real(value, what).reshape(-1)
    require(len(value) in (1, len(positions)), f"{what} has {len(value)} values. Give one, or {len(positions)}.")
    require(value == value, f"{what} is missing (NaN).")
    if is_traced(values, value):
        return jnp.asarray(values).at[..., positions].set(value)
    values = np.array(values)
    values[..., positions] = value
    return values


def flat_bounds(bounds: Bounds, layout: Layout) -> list[Any]:
    """The lower and the upper bound of every element."""
    limits = [np.full(len(layout.names), side * np.inf) for side in (-1, 1)]
    if bounds is None:
        return limits
    if not isinstance(bounds, Mapping):
        if layout.keys is not None or len(bounds) != len(layout.names):
            raise TypeError(
                "`bounds` must map names to (low, high), or hold one pair for each element of a flat array."
            )
        bounds = dict(enumerate(bounds))
    for name, pair in bounds.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The bounds of {name!r} must be a pair (low, high), with None for an open side.")
        for side, value in enumerate(pair):
            if value is not None:
                limits[side] = assign(limits[side], layout, name, value, f"A bound of {name!r}")
    return limits


def pose(moments: Moments, start: Params, data: Any, bounds: Bounds, fixed: Any) -> tuple[Problem, Sample]:
    """Trace and check a problem. With ``Starts``, the moments' values have a leading axis."""
    batched, held = isinstance(start, Starts), fixed if isinstance(fixed, Mapping) else {}
    start, names = start.params if batched else start, as_names(() if fixed is None else fixed)
    bound, sample = bind(moments, start, data, batched=batched, fixed=names)
    layout, values = bound.signature.layout, bound.values
    for name, value in held.items():
        values = assign(values, layout, name, value, f"The fixed value of {name!r}")
    signature = bound.signature.with_nuisance(())
    require(len(signature.free) > 0, "Every parameter is fixed, so there is nothing to estimate. See dm.s_test.")

    free = np.array(signature.free)
    low, high = (limit[free] for limit in flat_bounds(bounds, layout))
    if bounds is not None and not is_traced(values, low, high):
        inside = np.atleast_2d((low <= values[..., free]) & (values[..., free] <= high)).all(axis=0)
        for wrong, problem in (
            (low >= high, "The lower bound of {} is not below the upper. Swap them, or use `fixed`."),
            (~inside, "The start of {} is outside its bounds. Start inside them."),
        ):
            require(not wrong.any(), problem.format(listing(np.array(signature.free_names)[wrong].tolist())))
    return Problem(BoundMoments(signature, bound.program, values, bound.data_is_finite), low, high), sample


def require_enough_moments(problem: Problem) -> None:
    """Refuse a problem with more unknowns than equations."""
    signature = problem.moments.signature
    if len(signature.moment_names) < len(signature.free):
        raise ValueError(
            f"{len(signature.moment_names)} moments cannot identify {len(signature.free)} parameters "
            f"({listing(signature.free_names)}). Add moments, or name some parameters in `fixed`."
        )
