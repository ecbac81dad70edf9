"""Find a posterior's mode and its spread there. Under a flat prior with no bounds, that is the ETEL estimate."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.target import Target
from darkmatter_jax.covariance.autoregression import Lags, fit_autoregression
from darkmatter_jax.estimators.iterated import run_rounds, standardising_root
from darkmatter_jax.numerics.descent import Local, Outcome, descend
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.status import Status, first_failure

_SHARES_OF_START = np.array([0, 1e-6, 1e-3, 0.01, 0.1, 0.3, 0.6, 1])
_SCATTERED = 56
# A posterior narrower than this share of its position would be lost in rounding.
_FINEST = 1e-13


class Mode(NamedTuple):
    """Where sampling begins."""

    point: Array
    position: Array
    spread: Array  # F, with F F' the covariance of the normal approximation at the position
    status: Array


def _candidates(target: Target, pilot: Array, se: Array) -> Array:
    """Positions at the pilot, on the way to the start, and around the pilot, in case that one is infeasible."""
    problem = target.problem
    shocks = np.random.default_rng(0).normal(size=(_SCATTERED, len(pilot))) * np.geomspace(0.1, 30, _SCATTERED)[:, None]
    points = [pilot + _SHARES_OF_START[:, None] * (problem.source.moments.point - pilot), pilot + shocks * se]
    return target.unbounded(jnp.clip(jnp.concatenate(points), problem.low, problem.high))


def _spread(outcome: Outcome, position: Array, rows: int) -> Array:
    """Where the curvature says nothing, as for a step function, any scale will do: the sampler corrects it."""
    spread, guess = outcome.spread / np.sqrt(rows), 0.1 * jnp.abs(position) + 0.1
    is_known = (outcome.status != Status.RUNAWAY) & ~outcome.culprits.any() & jnp.isfinite(spread).all()
    return jnp.where(is_known, spread, jnp.diag(jnp.fmin(outcome.deviation / np.sqrt(rows), guess)))


@compiled_with_static(1)
def find_mode(target: Target, lags: Lags) -> tuple[Target, Mode]:
    """The target with its filter fitted at the GMM estimate, and its mode."""
    problem, rows = target.problem, target.signature.rows
    start = pilot = problem.source.moments.point
    series, redundant, se = problem.source.moments(start), False, 0.1 * jnp.abs(start)
    if not target.exact:
        rounds = run_rounds(problem, standardising_root(problem.source, start), start, None)
        # A prior can identify what the moments do not, and then any of their minima will serve.
        usable = rounds.is_estimate | (rounds.outcome.status == Status.NOT_IDENTIFIED)
        pilot, redundant = jnp.where(usable, rounds.point, start), rounds.outcome.status == Status.REDUNDANT_MOMENTS
        se = jnp.where(rounds.is_estimate, rounds.outcome.deviation / np.sqrt(rows), se + 0.1)
        target = dataclasses.replace(target, filter=fit_autoregression(problem.source.moments(pilot), lags))

    smooth = dataclasses.replace(target, jeffreys=False)

    def local(position: Array) -> Local:
        first_order = jax.value_and_grad(lambda position: -smooth.log_density(position) / rows)
        (value, gradient), (_, hessian) = problem.source.moments.derivatives(first_order, position)
        return Local(value, gradient, hessian)

    candidates = _candidates(target, pilot, se)
    heights = smooth.log_densities(candidates)
    # The pilot is preferred to a higher point, which might lie under another mode.
    first = jnp.where(jnp.isfinite(heights[0]), candidates[0], candidates[jnp.argmax(heights)])
    unlimited = jnp.full(len(start), jnp.inf)
    position, outcome = descend(local, first, -unlimited, unlimited)
    position = jnp.where((outcome.status == Status.RUNAWAY) | ~jnp.isfinite(position).all(), first, position)
    spread = _spread(outcome, position, rows)
    blurred = jnp.linalg.norm(spread, axis=1) < _FINEST * (jnp.abs(position) + (problem.high - problem.low < jnp.inf))
    gaps = jnp.minimum(pilot - problem.low, problem.high - pilot)
    too_far = (gaps < jnp.inf) & (_FINEST * gaps > se) & (se > 0)
    status = first_failure(
        (
            ~jnp.all((problem.low <= start) & (start <= problem.high) & (problem.low < problem.high)),
            Status.INVALID_INPUT,
        ),
        (~(target.log_prior(start) > -jnp.inf), Status.INVALID_INPUT),
        (~jnp.isfinite(series).all(), Status.NOT_FINITE),
        ((jnp.isfinite(heights).any() & blurred.any()) | (too_far.any() & (not target.exact)), Status.NO_CONVERGENCE),
        (jnp.isfinite(heights).any(), Status.OK),
        (redundant, Status.REDUNDANT_MOMENTS),
        (True, Status.INFEASIBLE),
    )
    return target, Mode(target.bounded(position)[0], position, spread, status)
