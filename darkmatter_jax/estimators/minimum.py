"""Minimise a general objective of a source, differentiably."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float

from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.numerics.descent import Local, Outcome, descend, stationarity
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.shapes import Point, Scalar

Objective = Callable[[Point, Any, Any], Scalar]
"""``objective(point, source, extras)``."""


def minimum(
    objective: Objective,
    problem: Problem[Any],
    extras: Any,
    start: Point,
    scores: Callable[[Any, Point], Float[Array, "parameters rows"]] | None = None,
) -> tuple[Point, Outcome]:
    """The local minimum below the start, within the problem's bounds.

    The objective is on the scale of a negative log-likelihood per row, or else ``scores`` gives its rows' gradients.
    """

    def solve(inputs: tuple[Problem[Any], Any, Point]) -> tuple[Point, Outcome]:
        (source, low, high), extras, start = inputs

        def local(point: Point) -> Local:
            first_order = jax.value_and_grad(lambda point: objective(point, source, extras))
            (value, gradient), (_, hessian) = source.moments.derivatives(first_order, point)
            rows = None if scores is None else scores(source, point)
            return Local(value, gradient, hessian, dispersion=None if rows is None else rows @ rows.T / source.size)

        return descend(local, start, low, high)

    def residual(point: Point, inputs: tuple[Problem[Any], Any, Point], outcome: Outcome) -> Point:
        (source, low, high), extras, _ = inputs
        gradient = jax.grad(objective)(point, source, extras)
        return stationarity(gradient, point, outcome.on_bound, low, high)

    return implicit(solve, residual, (problem, extras, jax.lax.stop_gradient(start)), lambda end: end.kinked.any())
