"""Find the mode that the start leads to, its spread, and the other modes that would matter.

Under a flat prior with no bounds, the first is the ETEL estimate.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from darkmatter_jax.bayes.scouts import Positions, scout, sketch, spread_starts
from darkmatter_jax.bayes.target import Target, evaluate
from darkmatter_jax.covariance.autoregression import Lags, fit_autoregression
from darkmatter_jax.estimators.iterated import run_rounds, standardising_root
from darkmatter_jax.numerics.descent import Local, descend
from darkmatter_jax.numerics.linalg import gram_root, whitener
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.shapes import MomentMatrix, Point
from darkmatter_jax.status import Status, first_failure

_SHARES_OF_START = np.array([0, 1e-6, 1e-3, 0.01, 0.1, 0.3, 0.6, 1])
_SCATTERED = 56
_NEARBY = len(_SHARES_OF_START) + _SCATTERED
# A posterior narrower than this share of its position would be lost in rounding.
_FINEST = 1e-13
_MOST_PEAKS = 4
# A scout that ends this many log points below the first climb's start is not followed up.
_DEEPEST_SCOUT = 30.0
# Two positions are one mode if their moment rows are within this many standard deviations.
_SAME = 0.5
# A mode with less than this share of the mass is left out.
_NEGLIGIBLE = 0.01


class Peak(NamedTuple):
    """The end of a climb."""

    position: Point
    spread: Float[Array, "parameters parameters"]  # F, with F F' the covariance of the normal approximation
    white: Float[Array, "parameters parameters"]  # an inverse of F, up to a rotation
    log_volume: Array
    is_maximum: Array
    sketch: Array


class Mode(NamedTuple):
    """Where sampling begins, and where else it should arrive."""

    point: Point
    position: Point
    spread: Float[Array, "parameters parameters"]
    peaks: Peak  # a stack of them
    shares: Float[Array, " peaks"]  # of the mass, by Laplace's approximation; 0 for this mode and its repeats
    mirrors: Positions  # positions with the same moment rows as this mode, or else the mode itself
    status: Array

    def missed(self, positions: Float[Array, "chains draws parameters"]) -> Float[Array, " peaks"]:
        """The share of each other mode that matters and that these draws visit far too seldom, or else 0."""
        size = len(self.position)
        gaps = positions.reshape(1, -1, 1, size) - self.peaks.position[:, None, None]
        squares = jnp.sum(jnp.sum(gaps * self.peaks.white[:, None], axis=-1) ** 2, axis=-1)
        visits = jnp.mean(squares < size + 3 * np.sqrt(2 * size), axis=1)
        return jnp.where((self.shares > _NEGLIGIBLE) & ~(visits > self.shares / 5), self.shares, 0)


class _Survey(NamedTuple):
    candidates: Positions  # the pilot, its neighbours, and the scouts' ends
    sketches: Float[Array, "scouts sums"]
    white: MomentMatrix
    refusal: Array  # the status, whatever the candidates' heights
    redundant: Array


def _nearby(target: Target, pilot: Point, se: Point) -> Positions:
    """Positions at the pilot, on the way to the start, and around the pilot, in case that one is infeasible."""
    problem = target.problem
    shocks = np.random.default_rng(0).normal(size=(_SCATTERED, len(pilot))) * np.geomspace(0.1, 30, _SCATTERED)[:, None]
    points = [pilot + _SHARES_OF_START[:, None] * (problem.source.point - pilot), pilot + shocks * se]
    return target.unbounded(jnp.clip(jnp.concatenate(points), problem.low, problem.high))


@compiled_with_static(1)
def _survey(target: Target, lags: Lags) -> tuple[Target, _Survey]:
    problem = target.problem
    source, low, high = problem
    start = pilot = source.point
    se = 0.1 * jnp.abs(start) + 0.1
    white = jnp.eye(len(target.signature.moment_names))
    redundant = too_far = jnp.array(False)
    if not target.exact:
        rounds = run_rounds(problem, standardising_root(source, start), start, None)
        # A prior can identify what the moments do not, and then any of their minima will serve.
        usable = rounds.is_estimate | (rounds.outcome.status == Status.NOT_IDENTIFIED)
        pilot = jnp.where(usable, rounds.point, start)
        redundant = rounds.outcome.status == Status.REDUNDANT_MOMENTS
        se = jnp.where(rounds.is_estimate, rounds.outcome.deviation / np.sqrt(source.size), se)
        target = dataclasses.replace(target, filter=fit_autoregression(source.moments(pilot), lags))
        white = whitener(source.covariance(pilot).matrix)
        gaps = jnp.minimum(pilot - low, high - pilot)
        too_far = jnp.any((gaps < jnp.inf) & (_FINEST * gaps > se) & (se > 0))

    scale = jnp.maximum(jnp.maximum(jnp.abs(pilot), jnp.abs(start)), 10 * se)
    ends = target.map(functools.partial(scout, target, white), spread_starts(target, pilot, scale))
    refusal = first_failure(
        (~jnp.all((low <= start) & (start <= high) & (low < high)), Status.INVALID_INPUT),
        (~(target.log_prior(start) > -jnp.inf), Status.INVALID_INPUT),
        (~jnp.isfinite(source.moments(start)).all(), Status.NOT_FINITE),
        (too_far, Status.NO_CONVERGENCE),
    )
    sketches = target.map(functools.partial(sketch, target, white), ends)
    return target, _Survey(jnp.concatenate([_nearby(target, pilot, se), ends]), sketches, white, refusal, redundant)


def _peak(target: Target, white: MomentMatrix, start: Point) -> Peak:
    """Climb from a feasible position."""
    rows = target.signature.rows
    smooth = dataclasses.replace(target, jeffreys=False)

    def local(position: Point) -> Local:
        first_order = jax.value_and_grad(lambda position: -smooth.log_density(position) / rows)
        (value, gradient), (_, hessian) = target.problem.source.moments.derivatives(first_order, position)
        return Local(value, gradient, hessian)

    unlimited = jnp.full(len(start), jnp.inf)
    position, outcome = descend(local, start, -unlimited, unlimited)
    escaped = (outcome.status == Status.RUNAWAY) | ~jnp.isfinite(position).all()
    position = jnp.where(escaped, start, position)
    # Where the curvature says nothing, as for a step function, any scale will do: the sampler corrects it.
    guess = jnp.fmin(outcome.deviation / np.sqrt(rows), 0.1 * jnp.abs(position) + 0.1)
    is_known = ~escaped & ~outcome.culprits.any() & jnp.isfinite(outcome.spread).all()
    spread = jnp.where(is_known, outcome.spread / np.sqrt(rows), jnp.diag(guess))
    root, inverse_root = gram_root(spread.T)
    log_volume = jnp.log(jnp.abs(jnp.diag(root))).sum()
    is_maximum = outcome.status == Status.OK
    return Peak(position, spread, inverse_root.T, log_volume, is_maximum, sketch(target, white, position))


def _alike(first: Array, second: Array) -> Array:
    return jnp.sum((first - second) ** 2, axis=-1) < _SAME**2


def _repeats(sketches: Array, log_masses: Array) -> Bool[Array, " count"]:
    """Which have the moment rows of an earlier one. A prior that all but excludes the earlier one tells them apart."""
    comparable = log_masses[:, None] < log_masses - np.log(_NEGLIGIBLE)
    return jnp.any(_alike(sketches[:, None], sketches) & comparable & np.tri(len(sketches), k=-1, dtype=bool), axis=1)


def _distances(peak: Peak, positions: Positions) -> Array:
    """In the peak's standard deviations."""
    return jnp.linalg.norm((positions - peak.position) @ peak.white.T, axis=1)


@compiled
def _climb(target: Target, survey: _Survey, heights: Array) -> Peak:
    """The peak above the pilot, and those above the highest scouts that ended elsewhere."""
    first = jnp.where(jnp.isfinite(heights[0]), 0, jnp.argmax(heights))
    promising = (heights[_NEARBY:] > heights[first] - _DEEPEST_SCOUT) & ~_repeats(survey.sketches, heights[_NEARBY:])

    def advance(state: tuple[Peak, Array, Array]) -> tuple[Peak, Array, Array]:
        peaks, waiting, count = state
        index = jnp.where(count == 0, first, jnp.argmax(jnp.where(waiting, heights, -jnp.inf)))
        peak = _peak(target, survey.white, survey.candidates[index])
        # Later slots repeat this peak until they are filled.
        slots = jnp.maximum(np.arange(_MOST_PEAKS), count)
        peaks = jax.tree.map(lambda old, new: old.at[slots].set(new), peaks, peak)
        return peaks, waiting.at[index].set(False) & ~(_distances(peak, survey.candidates) < 1), count + 1

    def unfinished(state: tuple[Peak, Array, Array]) -> Array:
        _, waiting, count = state
        return (count == 0) | (waiting.any() & (count < _MOST_PEAKS))

    number = jnp.zeros(_MOST_PEAKS)
    position = jnp.zeros((_MOST_PEAKS, survey.candidates.shape[1]))
    matrix = position[:, None] * position[..., None]
    unclimbed = Peak(position, matrix, matrix, number, number > 0, survey.sketches[:_MOST_PEAKS])
    return lax.while_loop(unfinished, advance, (unclimbed, jnp.pad(promising, (_NEARBY, 0)), jnp.int32(0)))[0]


@compiled
def _weigh(target: Target, survey: _Survey, heights: Array, peaks: Peak, summits: Array) -> Mode:
    """Choose the peak at which to begin, and give the others their shares of the mass."""
    # A pilot that leads to no maximum gives way to a higher peak that is one.
    better = jnp.where(peaks.is_maximum & (summits >= summits[0]), summits, -jnp.inf)
    chosen = jnp.where(peaks.is_maximum[0], 0, jnp.argmax(better))
    order = np.arange(_MOST_PEAKS)
    peaks, summits = jax.tree.map(lambda leaf: leaf[(order + chosen) % _MOST_PEAKS], (peaks, summits))
    peak = jax.tree.map(lambda leaf: leaf[0], peaks)
    # A step or an edge has no curvature to give its volume, so it counts only if it is much higher.
    log_masses = summits + jnp.where(peaks.is_maximum & peak.is_maximum, peaks.log_volume, peak.log_volume)
    counts = (order == 0) | peaks.is_maximum | (summits > summits[0] - np.log(_NEGLIGIBLE))
    log_masses = jnp.where(counts, log_masses, -jnp.inf)
    shares = jax.nn.softmax(jnp.where(_repeats(peaks.sketch, log_masses), -jnp.inf, log_masses))

    ends = survey.candidates[_NEARBY:]
    distances = _distances(peak, ends)
    own = jnp.argmin(jnp.nan_to_num(distances, nan=jnp.inf))
    level = jnp.abs(heights[_NEARBY:] - heights[_NEARBY + own]) < -np.log(_NEGLIGIBLE)
    is_mirror = _alike(survey.sketches, survey.sketches[own]) & level & (distances > distances[own] + 2)
    mirrors = jnp.where((is_mirror & peak.is_maximum)[:, None], ends, peak.position)

    is_bounded = target.problem.high - target.problem.low < jnp.inf
    blurred = jnp.linalg.norm(peak.spread, axis=1) < _FINEST * (jnp.abs(peak.position) + is_bounded)
    is_feasible = jnp.isfinite(heights).any()
    status = first_failure(
        (survey.refusal != Status.OK, survey.refusal),
        (is_feasible & blurred.any(), Status.NO_CONVERGENCE),
        (is_feasible, Status.OK),
        (survey.redundant, Status.REDUNDANT_MOMENTS),
        (True, Status.INFEASIBLE),
    )
    point = target.bounded(peak.position)[0]
    return Mode(point, peak.position, peak.spread, peaks, jnp.where(order > 0, shares, 0), mirrors, status)


def find_mode(target: Target, lags: Lags) -> tuple[Target, Mode]:
    """The target with its filter fitted at the GMM estimate, and its mode."""
    target, survey = _survey(target, lags)
    heights = evaluate(target, survey.candidates).log_density
    peaks = _climb(target, survey, heights)
    return target, _weigh(target, survey, heights, peaks, evaluate(target, peaks.position).log_density)
