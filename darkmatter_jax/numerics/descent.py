"""Minimise an objective within bounds, and say by name why when there is no minimum to report.

Newton's step is taken whole until one disappoints. From then on it is confined to a trust region. Which valley a
search falls into is partly luck, so one that fails is run once more, with long steps shortened and not turned.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.numerics.newton import ROUNDING, SEARCHING
from darkmatter_jax.numerics.optimality import TOLERANCE, Local, read
from darkmatter_jax.numerics.trials import Search, advance, begin, choose, next_point
from darkmatter_jax.numerics.trust_region import within_bounds
from darkmatter_jax.runtime.stragglers import while_loop
from darkmatter_jax.shapes import Code, Flag, ParameterMask, ParameterMatrix, Point, Scalar
from darkmatter_jax.status import Status, first_failure

__all__ = ["Local", "Outcome", "descend", "easy_steps_only", "stationarity"]

easy_steps_only = jax.make_user_context(False)
"""Within ``easy_steps_only(True)`` a search compiles much sooner. If it fails there, run it again outside."""
_MOST_EASY_STEPS = 12


class Outcome(NamedTuple):
    """How a search ended."""

    status: Code
    on_bound: ParameterMask
    culprits: ParameterMask  # the parameters that are not identified, that run away, or that rounds of GMM leave moving
    deviation: Point  # each parameter's standard deviation in one observation
    evaluations: Array
    spread: ParameterMatrix  # F, with F F' the inverse of the curvature, made positive
    kinked: ParameterMask  # the parameters whose slope jumps at or next to the minimum, which the Hessian leaves out

    @classmethod
    def before(cls, start: Point) -> Outcome:
        """A placeholder for a loop to begin with."""
        zeros = jnp.zeros(len(start))
        return cls(jnp.int32(0), zeros > 0, zeros > 0, zeros, jnp.int32(0), jnp.diag(zeros), zeros > 0)


class _Attempts(NamedTuple):
    point: Point
    outcome: Outcome
    value: Scalar
    again: Flag


def _conclude(search: Search) -> tuple[Point, Outcome]:
    here = search.here
    box = search.box
    solved = search.status == Status.OK
    runaway = ~solved & search.drift.running & (search.noisy | ~search.noisy.any())
    status = first_failure(
        (runaway.any(), Status.RUNAWAY),
        ((search.status == Status.NO_CONVERGENCE) & here.flat.any(), Status.NOT_IDENTIFIED),
        (True, search.status),
    )
    culprits = jnp.where(runaway.any(), runaway, here.flat)
    smooth = here.is_within(TOLERANCE) & ~here.saddle
    last_step = within_bounds(here.step, here.point, box.low, box.high)
    point = jnp.where(solved & smooth, jnp.clip(here.point + last_step, box.low, box.high), here.point)
    # A minimum can lie on a bound with a zero gradient, as a variance written as a square does.
    on_bound = here.held | (solved & smooth & (jnp.abs(box.offset(point)) <= 1e-9 * here.deviation))
    straight = here.linear & (jnp.diag(here.hessian) == 0)
    jumping = ~smooth & search.plan.bundle.kinked(here.scatter)
    kinked = solved & ~on_bound & (straight | jumping)
    return point, Outcome(status, on_bound, culprits, here.deviation, search.evaluations, here.spread, kinked)


class _Stride(NamedTuple):
    point: Point
    outcome: Outcome
    ceiling: Scalar  # the most that the objective may be at the point
    first_scale: Point


def _descend_easily(
    objective: Callable[[Point], Local], start: Point, low: Point, high: Point
) -> tuple[Point, Outcome]:
    """The same steps as ``descend`` while all goes well, in far less code. Anything unusual ends in failure."""
    held = low == high

    def stride(last: _Stride) -> _Stride:
        here = read(objective(last.point), last.point, held)
        count = last.outcome.evaluations + 1
        first_scale = jnp.where(count == 1, here.scale, last.first_scale)
        point = last.point + jnp.where(held, 0, here.step)
        steady = (here.scale < 30 * first_scale) & (first_scale < 30 * here.scale)
        inside = jnp.minimum(point - low, high - point) > 1e-6 * here.deviation
        usual = (here.value <= last.ceiling) & ~here.saddle & jnp.all(held | (steady & inside & ~here.flat))
        at_rest = here.is_within(TOLERANCE) & jnp.all(here.size <= 1e-4 * (jnp.abs(point) + here.deviation))
        status = first_failure((~usual | (count > _MOST_EASY_STEPS), Status.NO_CONVERGENCE), (~at_rest, SEARCHING))

        slope = here.gradient @ here.step
        ceiling = here.value + ROUNDING * jnp.abs(here.value) + slope * jnp.where(here.is_within(1e-3), -100, 1 / 8)
        outcome = last.outcome._replace(
            status=status, on_bound=held, deviation=here.deviation, evaluations=count, spread=here.spread
        )
        return _Stride(point, outcome, ceiling, first_scale)

    outcome = Outcome.before(start)._replace(status=jnp.int32(SEARCHING))
    first = _Stride(start, outcome, jnp.asarray(jnp.inf, float), jnp.zeros(len(start)))
    last = lax.while_loop(lambda last: last.outcome.status == SEARCHING, stride, first)
    return last.point, last.outcome


def descend(objective: Callable[[Point], Local], start: Point, low: Point, high: Point) -> tuple[Point, Outcome]:
    """The local minimum below ``start``, or the last point reached."""
    if easy_steps_only.value:
        return _descend_easily(objective, start, low, high)

    def turn(search: Search) -> Search:
        point = next_point(search)
        return advance(search, point, objective(point))

    def attempt(earlier: _Attempts) -> _Attempts:
        is_first = earlier.outcome.evaluations == 0
        search = while_loop(lambda search: search.status == SEARCHING, turn, begin(start, low, high, is_first))
        point, outcome = _conclude(search)
        evaluations = earlier.outcome.evaluations + outcome.evaluations
        # A minimum is no answer if a lower point is known.
        is_better = is_first | ((outcome.status == Status.OK) & (search.here.value <= earlier.value))
        point, outcome = choose(is_better, (point, outcome), (earlier.point, earlier.outcome))
        is_final = (outcome.status == Status.OK) | ((outcome.status == Status.RUNAWAY) & search.noisy.any())
        again = is_first & ~is_final & (search.region.radius < jnp.inf)
        return _Attempts(point, outcome._replace(evaluations=evaluations), search.here.value, again)

    none = _Attempts(start, Outcome.before(start), jnp.zeros(()), jnp.array(True))
    last = lax.while_loop(lambda attempts: attempts.again, attempt, none)
    return last.point, last.outcome


def stationarity(gradient: Point, point: Point, on_bound: ParameterMask, low: Point, high: Point) -> Point:
    """The equation that a minimum solves: a zero gradient in the free parameters, and the rest on their bounds."""
    bound = jnp.where(point - low < high - point, low, high)
    return jnp.where(on_bound, point - jnp.where(on_bound, bound, 0), gradient)
