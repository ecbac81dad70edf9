"""Minimise a weighted sum of squared moments, and update the weight: once, twice or to a fixed point."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.source import Source
from darkmatter_jax.numerics.descent import Local, Outcome, descend, stationarity
from darkmatter_jax.numerics.implicit import implicit
from darkmatter_jax.numerics.linalg import eliminate, whitener
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.shapes import MomentMatrix, Point, Scalar
from darkmatter_jax.status import Status, first_failure

_MOST_ROUNDS = 300
_MOST_PLAIN_STEPS = 12
# A covariance's discrete choices can flip for ever between two rounds, so after this many they stand.
_ROUNDS_OF_CHOICE = 25
# A moment that jumps never settles to the last digit. These limit its tangents in a round, and its rounds.
_MOST_TANGENTS = 30
_ROUNDS_WITH_JUMPS = 4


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
    widest: Any = UNDECIDED  # the greatest of the covariance's choices in the last rounds that could make them


def after_pilot(pilot: Rounds, outcome: Outcome) -> Outcome:
    """The outcome of a search that began at a pilot estimate, which is no estimate if the pilot failed."""
    return outcome._replace(
        status=jnp.where(pilot.is_estimate, outcome.status, pilot.outcome.status),
        culprits=jnp.where(pilot.is_estimate, outcome.culprits, pilot.outcome.culprits),
        evaluations=pilot.outcome.evaluations + outcome.evaluations,
    )


def standardising_root(source: Source, point: Point) -> MomentMatrix:
    """The root of a first weight that gives each moment an equal voice, whatever its units."""
    sizes = lax.stop_gradient(source).noise(lax.stop_gradient(point))
    return jnp.diag(1 / jnp.where(sizes > 0, sizes, 1))


def efficient_root(source: Source, point: Point, choices: Any = UNDECIDED) -> MomentMatrix:
    """The root of the efficient weight at a point."""
    return whitener(source.covariance(point, choices).matrix)


def half_square(point: Point, source: Source, root: MomentMatrix) -> Scalar:
    """ḡ'Wḡ / 2, for the weight W = root' root."""
    return jnp.sum((root @ source.mean(point)) ** 2) / 2


def first_order(point: Point, problem: Problem[Any], root: MomentMatrix) -> Point:
    """What is zero at a minimum of ``half_square`` within the bounds."""
    source, low, high = problem
    # A first step may rest on a bound that the second leaves, so read that off the point itself.
    on_bound = (point <= low) | (point >= high)
    return stationarity(jax.grad(half_square)(point, source, root), point, on_bound, low, high)


def _local(point: Point, source: Source, root: MomentMatrix) -> Local:
    def mean_and_gradient(point: Point) -> tuple[Array, Point]:
        mean, pull_back = jax.vjp(source.mean, point)
        # With the multipliers held still, the derivative of this gradient is the Hessian less its Gauss-Newton part.
        return mean, pull_back(lax.stop_gradient(root @ mean) @ root)[0]

    (mean, _), (slopes, curvature) = source.moments.derivatives(mean_and_gradient, point)
    residuals = root @ mean
    design = root @ slopes.T
    return Local(
        residuals @ residuals / 2, residuals @ design, curvature, design, lambda sums: source.noise(point, sums @ root)
    )


def _approach(problem: Problem[Any], root: MomentMatrix, start: Point) -> tuple[Point, Array]:
    """Plain Gauss-Newton steps, which cost a fifth of careful ones, and how many there were.

    Their end is used only if they converge quickly inside the bounds, and ``descend`` still judges it.
    """

    def propose(point: Array, last_gain: Array) -> Proposal:
        mean, slopes = problem.source.moments.derivatives(problem.source.mean, point)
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


def _smooth_search(problem: Problem[Any], root: MomentMatrix, start: Point) -> tuple[Point, Outcome]:
    near, plain = _approach(problem, root, start)
    point, outcome = descend(lambda point: _local(point, problem.source, root), near, problem.low, problem.high)
    return point, outcome._replace(evaluations=plain + outcome.evaluations)


class _Tangents(NamedTuple):
    point: Point
    outcome: Outcome
    jumps: Array
    move: Scalar  # of the last search, in standard errors
    number: Array


def _search(problem: Problem[Any], root: MomentMatrix, start: Point) -> tuple[Point, Outcome, Array]:
    """The minimum for one weight, and whether any moment jumps there. One that does is replaced by its tangent."""
    if not problem.source.may_jump:
        return *_smooth_search(problem.near(start), root, start), jnp.array(False)

    def unfinished(last: _Tangents) -> Array:
        # A search that began where nothing jumped may have ended where something does.
        moving = (last.move > 1e-3) & (last.jumps | (last.number < 2))
        return moving & (last.outcome.status == Status.OK) & (last.number < _MOST_TANGENTS)

    def advance(last: _Tangents) -> _Tangents:
        near = problem.near(last.point)
        jumps = near.source.smoothed.any()
        point, outcome = _smooth_search(near, root, last.point)
        change = point - last.point
        errors = jnp.where(outcome.deviation > 0, outcome.deviation, jnp.inf) / jnp.sqrt(problem.source.size)
        move = jnp.max(jnp.abs(change) / errors)
        # A tangent holds only nearby. Later steps shorten too, or they would hop for ever over the nearest rows.
        share = jnp.minimum(0.3 * jnp.sqrt(problem.source.size) / move, 1 / jnp.maximum(last.number - 14, 1))
        point = point - change * jnp.where(jumps, 1 - share, 0)
        outcome = outcome._replace(evaluations=last.outcome.evaluations + outcome.evaluations)
        return _Tangents(point, outcome, jumps, move, last.number + 1)

    first = _Tangents(start, Outcome.before(start), jnp.array(False), jnp.asarray(jnp.inf, float), jnp.int32(0))
    last = lax.while_loop(unfinished, advance, first)
    unsettled = last.jumps & ((last.outcome.status != Status.OK) | (last.move > 0.5))
    status = jnp.where(unsettled, jnp.int32(Status.JUMPS), last.outcome.status)
    return last.point, last.outcome._replace(status=status), last.jumps


def _extrapolate(state: _State, point: Array, change: Array, deviation: Array, rows: Scalar | float) -> Array:
    """Anderson's secant step towards the fixed point, once plain iteration has shown where it is heading."""
    difference = (change - state.change) / deviation
    share = (change / deviation) @ difference / (difference @ difference)
    near = jnp.max(jnp.abs(change) / deviation) < rows**-0.5
    # A share of 1 or more points to a fixed point that plain iteration would leave.
    useful = (state.last.number >= 3) & (near | (state.last.number >= 10)) & (share < 1)
    return jnp.where(useful, point - jnp.maximum(share, -20) * (point - state.last.point), point)


def _run(problem: Problem[Any], first_root: MomentMatrix, start: Point, steps: int | None) -> Rounds:
    is_exact = len(first_root) == len(start)

    def weight(at: Point, held: Any) -> tuple[MomentMatrix, Any, Array]:
        estimate = problem.source.near(at).covariance(at, held)
        return whitener(estimate.matrix), estimate.choices, estimate.status_as_weight

    def advance(state: _State) -> _State:
        count = state.last.number
        at = state.next_point
        first = first_root, UNDECIDED, jnp.int32(Status.OK)
        held = jnp.where(count > _ROUNDS_OF_CHOICE, state.widest, UNDECIDED)
        root, choices, weight_status = (
            first if steps == 1 else lax.cond(count == 0, lambda: first, lambda: weight(at, held))
        )
        point, outcome, jumps = _search(problem, root, at)
        status = first_failure((weight_status != Status.OK, weight_status), (True, outcome.status))
        outcome = outcome._replace(status=status, evaluations=state.last.outcome.evaluations + outcome.evaluations)
        # Where every moment is met, no weight could change the answer.
        met = is_exact & ~outcome.on_bound.any()
        if steps is not None:
            # The first ending stands. The count stays a plain number, so that a batch shares the branch above.
            point, outcome = jax.tree.map(
                lambda old, new: jnp.where(state.finished, old, new), (at, state.last.outcome), (point, outcome)
            )
            finished = state.finished | met | (outcome.status != Status.OK)
            return _State(Rounds(point, at, outcome, choices, count + 1), point, state.change, finished)

        change = point - at
        deviation = jnp.where(outcome.deviation > 0, outcome.deviation, jnp.inf)
        # Rounding in a nearly singular weight can keep the last digits moving.
        tolerance = jnp.where(count < 50, 1e-9, 1e-6) * outcome.deviation + 1e-14 * jnp.abs(point)
        still = (count > 0) & jnp.all((jnp.abs(change) <= tolerance) | outcome.on_bound)
        settled = still | met | (jumps & (count + 1 >= _ROUNDS_WITH_JUMPS))
        exhausted = (status == Status.OK) & ~settled & (count + 1 >= _MOST_ROUNDS)
        outcome = outcome._replace(
            status=jnp.where(exhausted, jnp.int32(Status.NO_CONVERGENCE), status),
            culprits=jnp.where(exhausted, jnp.abs(change) > tolerance, outcome.culprits),
        )
        ahead = jnp.clip(_extrapolate(state, point, change, deviation, problem.source.size), problem.low, problem.high)
        last = Rounds(point, jnp.where(met, point, at), outcome, choices, count + 1)
        # The last choice would depend on the parity of the round, and so on the start.
        widest = jnp.where(count > _ROUNDS_OF_CHOICE - 8, jnp.maximum(state.widest, choices), choices)
        return _State(last, ahead, change, settled | (outcome.status != Status.OK), widest)

    def unfinished(state: _State) -> Array:
        return ~state.finished if steps is None else state.last.number < steps

    before = Rounds(start, start, Outcome.before(start), UNDECIDED, jnp.int32(0))
    return lax.while_loop(unfinished, advance, _State(before, start, jnp.zeros_like(start), jnp.array(False))).last


def run_rounds(problem: Problem[Any], first_root: MomentMatrix, start: Point, steps: int | None) -> Rounds:
    """GMM in one or two steps, or iterated if ``steps`` is None, differentiably."""
    size = len(start)

    def solve(inputs: Any) -> tuple[Array, Rounds]:
        rounds = _run(*inputs, steps)  # pyright: ignore[reportCallIssue]
        return jnp.concatenate([rounds.weighted_at, rounds.point]), rounds

    def residual(both: Array, inputs: Any, rounds: Rounds) -> Array:
        problem, first_root, _ = inputs
        weighted_at, point = jnp.split(both, 2)
        problem = problem.near(point)
        root = first_root if steps == 1 else efficient_root(problem.source, weighted_at, rounds.choices)
        earlier = first_order(weighted_at, problem, first_root) if steps == 2 else weighted_at - point
        return jnp.concatenate([earlier, first_order(point, problem, root)])

    both, rounds = implicit(solve, residual, (problem, first_root, lax.stop_gradient(start)))
    return rounds._replace(weighted_at=both[:size], point=both[size:])


def profile(problem: Problem[Any], root: MomentMatrix, point: Point, held: np.ndarray) -> tuple[Point, Array]:
    """The point with all but the ``held`` parameters moved to minimise ḡ'Wḡ, and the status of that search."""
    if held.all():
        return point, jnp.int32(Status.OK)
    rounds = run_rounds(problem.holding(held, point), root, point, 1)
    return rounds.point, rounds.outcome.status
