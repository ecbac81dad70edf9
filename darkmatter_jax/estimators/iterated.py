"""Minimise a weighted sum of squared moments, and update the weight: once, twice or to a fixed point."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.estimators.problem import Problem
from darkmatter_jax.numerics.descent import Local, Outcome, descend, stationarity
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.numerics.linalg import eliminate, whitener
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.status import Status, first_failure

_MOST_ROUNDS = 300
_MOST_PLAIN_STEPS = 12
# A covariance's discrete choices can flip for ever between two rounds, so after this many they stand.
_ROUNDS_OF_CHOICE = 25


class Rounds(NamedTuple):
    """The end of the last round."""

    point: Array
    weighted_at: Array  # where the last weight was estimated
    outcome: Outcome
    choices: Any  # those of the last weight's covariance
    number: Array  # of rounds so far

    @property
    def is_estimate(self) -> Array:
        """Whether the last round found a minimum, even if the rounds never settled."""
        return (self.outcome.status == Status.OK) | (self.number >= _MOST_ROUNDS)


class _State(NamedTuple):
    last: Rounds
    next_point: Array
    change: Array
    finished: Array


def standardising_root(series: Array) -> Array:
    """The root of a first weight that gives each moment an equal voice, whatever its units."""
    squares = lax.stop_gradient(jnp.mean(series**2, axis=1))
    return jnp.diag(jnp.where(squares > 0, squares, 1) ** -0.5)


def half_square(point: Array, problem: Problem, root: Array) -> Array:
    """ḡ'Wḡ / 2, for the weight W = root' root."""
    return jnp.sum((root @ problem.moments.mean(point)) ** 2) / 2


def _local(point: Array, problem: Problem, root: Array) -> Local:
    def first_order(point: Array) -> tuple[Array, Array]:
        mean, pull_back = jax.vjp(problem.moments.mean, point)
        # With the multipliers held still, the derivative of this gradient is the Hessian less its Gauss-Newton part.
        return mean, pull_back(lax.stop_gradient(root @ mean) @ root)[0]

    def noise(loadings: Array) -> Array:
        return jnp.sqrt(jnp.mean(((loadings @ root) @ problem.moments(point)) ** 2, axis=1))

    (mean, _), (slopes, curvature) = problem.derivatives(first_order, point)
    residuals, design = root @ mean, root @ slopes.T
    return Local(residuals @ residuals / 2, residuals @ design, curvature, design, noise)


def _approach(problem: Problem, root: Array, start: Array) -> tuple[Array, Array]:
    """Plain Gauss-Newton steps, which cost a fifth of careful ones, and how many there were.

    Their end is used only if they converge quickly inside the bounds, and ``descend`` still judges it.
    """

    def propose(point: Array, last_gain: Array) -> Proposal:
        mean, slopes = problem.derivatives(problem.moments.mean, point)
        residuals, design = root @ mean, slopes @ root.T
        gradient, value = design @ residuals, residuals @ residuals
        step, singular, _ = eliminate(design @ design.T, -gradient)
        gain, ahead = -gradient @ step, point + step
        status = first_failure(
            (singular | ~jnp.all((problem.low < ahead) & (ahead < problem.high)), Status.NO_CONVERGENCE),
            ((gain < 1e-5 * value) & (gain**2 <= 1e-9 * value * jnp.maximum(gain, last_gain)), Status.OK),
            (jnp.all(jnp.abs(step) <= 1e-6 * jnp.abs(point)), Status.OK),
            ((gain < 0.4 * value) & (gain > 0.1 * last_gain) & (last_gain > 0), Status.NO_CONVERGENCE),
            (True, SEARCHING),
        )
        return Proposal(value / 2, step, -gain, status, gain, 1e-3 * gain)

    point, last, evaluations = minimize(propose, start, jnp.zeros(()), _MOST_PLAIN_STEPS)
    return jnp.where(last.status == Status.OK, point + last.step, start), evaluations


def weight_root(problem: Problem, covariance: Covariance, point: Array, choices: Any) -> tuple[Array, Array, Array]:
    """The root of the efficient weight at a point, the choices of its covariance, and its status."""
    estimate = covariance.with_choices(choices).estimate(problem.moments(point), ())
    return whitener(estimate.matrix), estimate.choices, estimate.status_as_weight


def _extrapolate(state: _State, point: Array, change: Array, deviation: Array, rows: int) -> Array:
    """Anderson's secant step towards the fixed point, once plain iteration has shown where it is heading."""
    difference = (change - state.change) / deviation
    share = (change / deviation) @ difference / (difference @ difference)
    near = jnp.max(jnp.abs(change) / deviation) < rows**-0.5
    # A share of 1 or more points to a fixed point that plain iteration would leave.
    useful = (state.last.number >= 3) & (near | (state.last.number >= 10)) & (share < 1)
    return jnp.where(useful, point - jnp.maximum(share, -20) * (point - state.last.point), point)


def _run(problem: Problem, covariance: Covariance, first_root: Array, start: Array, steps: int | None) -> Rounds:
    def advance(state: _State) -> _State:
        count, at = state.last.number, state.next_point
        first = first_root, UNDECIDED, jnp.int32(Status.OK)
        held = jnp.where(count > _ROUNDS_OF_CHOICE, state.last.choices, UNDECIDED)
        root, choices, weight_status = (
            first
            if steps == 1
            else lax.cond(count == 0, lambda: first, lambda: weight_root(problem, covariance, at, held))
        )
        near, plain = _approach(problem, root, at)
        point, outcome = descend(lambda point: _local(point, problem, root), near, problem.low, problem.high)
        evaluations = state.last.outcome.evaluations + plain + outcome.evaluations
        status = first_failure((weight_status != Status.OK, weight_status), (True, outcome.status))
        outcome = outcome._replace(status=status, evaluations=evaluations)
        if steps is not None:
            # The first failure stands. The count stays a plain number, so that a batch shares the branch above.
            point, outcome = jax.tree.map(
                lambda old, new: jnp.where(state.finished, old, new), (at, state.last.outcome), (point, outcome)
            )
            return _State(
                Rounds(point, at, outcome, choices, count + 1), point, state.change, outcome.status != Status.OK
            )

        change, deviation = point - at, jnp.where(outcome.deviation > 0, outcome.deviation, jnp.inf)
        # Rounding in a nearly singular weight can keep the last digits moving.
        tolerance = jnp.where(count < 50, 1e-9, 1e-6) * outcome.deviation + 1e-14 * jnp.abs(point)
        settled = (count > 0) & jnp.all((jnp.abs(change) <= tolerance) | outcome.on_bound)
        exhausted = (status == Status.OK) & ~settled & (count + 1 >= _MOST_ROUNDS)
        outcome = outcome._replace(status=jnp.where(exhausted, jnp.int32(Status.NO_CONVERGENCE), status))
        ahead = _extrapolate(state, point, change, deviation, problem.moments.signature.rows)
        finished = settled | (outcome.status != Status.OK)
        return _State(
            Rounds(point, at, outcome, choices, count + 1), jnp.clip(ahead, problem.low, problem.high), change, finished
        )

    zero, none = jnp.int32(0), jnp.zeros(len(start), bool)
    before = Rounds(
        start, start, Outcome(zero, none, none, jnp.zeros_like(start), zero, jnp.diag(start)), UNDECIDED, zero
    )
    state = _State(before, start, jnp.zeros_like(start), jnp.array(False))
    return lax.while_loop(
        lambda state: ~state.finished if steps is None else state.last.number < steps, advance, state
    ).last


def run_rounds(problem: Problem, covariance: Covariance, first_root: Array, start: Array, steps: int | None) -> Rounds:
    """GMM in one or two steps, or iterated if ``steps`` is None, differentiably."""
    size = len(start)

    def solve(inputs: Any) -> tuple[Array, Rounds]:
        problem, covariance, first_root, start = inputs
        rounds = _run(problem, covariance, first_root, start, steps)
        return jnp.concatenate([rounds.weighted_at, rounds.point]), rounds

    def residual(both: Array, inputs: Any, rounds: Rounds) -> Array:
        (problem, covariance, first_root, _), weighted_at, point = inputs, both[:size], both[size:]

        def condition(point: Array, root: Array) -> Array:
            # A first step may rest on a bound that the second leaves, so read that off the point itself.
            on_bound = (point <= problem.low) | (point >= problem.high)
            return stationarity(jax.grad(half_square)(point, problem, root), point, on_bound, problem.low, problem.high)

        root = first_root if steps == 1 else weight_root(problem, covariance, weighted_at, rounds.choices)[0]
        earlier = condition(weighted_at, first_root) if steps == 2 else weighted_at - point
        return jnp.concatenate([earlier, condition(point, root)])

    both, rounds = implicit(solve, residual, (problem, covariance, first_root, lax.stop_gradient(start)))
    return rounds._replace(weighted_at=both[:size], point=both[size:])
