"""A cheap look for other modes: a few damped Newton steps from starts that are spread far and wide.

A tilt is infeasible almost everywhere, so for moments the scouts descend the GMM objective in its place.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.bayes.target import Target
from darkmatter_jax.numerics.linalg import eliminate
from darkmatter_jax.shapes import MomentMatrix, Point

_SCOUTS = 24
_MOST_STEPS = 20
_NEGLIGIBLE_GAIN = 1e-4
_BUCKETS = 32

Positions = Float[Array, "count parameters"]
Sketch = Float[Array, " sums"]


def sketch(target: Target, white: MomentMatrix, position: Point) -> Sketch:
    """Sums of the whitened rows with random signs. Two sketches are about as far apart as their moment matrices are.

    Near a mode, that distance is in posterior standard deviations. It is zero between σ and −σ in a variance.
    """
    series = target.problem.source.moments(target.bounded(position)[0])
    signs = jnp.where(jnp.sin(jnp.arange(series.shape[1], dtype=float) ** 2) < 0, -1.0, 1.0)
    padded = jnp.pad(series * signs, ((0, 0), (0, -series.shape[1] % _BUCKETS)))
    return (white @ padded.reshape(len(series), -1, _BUCKETS).sum(axis=1)).ravel()


def spread_starts(target: Target, pilot: Point, scale: Point) -> Positions:
    """The pilot; the pilot with some signs changed and with noise of growing size; and even draws between bounds."""
    generator = np.random.default_rng(0)
    shape = _SCOUTS, len(pilot)
    order = np.arange(_SCOUTS)[:, None]
    strata = (generator.permuted(np.broadcast_to(order // 2, shape), axis=0) + 0.5) / (_SCOUTS // 2)
    signs = np.where((order == 1) | ((order > 0) & (strata < 0.5)), -1, 1)
    shocks = generator.normal(size=shape) * np.geomspace(0.03, 10, _SCOUTS)[:, None] * (order > 1)
    low, high = target.problem.low, target.problem.high
    points = pilot * signs + scale * shocks
    outside = (points <= low) | (points >= high)
    strata = (generator.permuted(np.broadcast_to(order, shape), axis=0) + 0.5) / _SCOUTS
    is_even = jnp.isfinite(high - low) & (outside | (order % 2 == 0)) & (order > 0)
    inside = jnp.where(outside, target.unbounded(pilot) + np.clip(shocks, -5, 5), target.unbounded(points))
    return jnp.where(is_even, np.log(strata / (1 - strata)), inside)


class _Quadratic(NamedTuple):
    position: Point
    value: Array
    gradient: Point
    curvature: Float[Array, "parameters parameters"]


def _quadratic(target: Target, white: MomentMatrix, position: Point) -> _Quadratic:
    """The negative log posterior near a position, with J/2 for a tilted likelihood."""
    source = target.problem.source

    def penalty(position: Point) -> Array:
        point, log_jacobian = target.bounded(position)
        return -target.log_density(position) if target.exact else -target.log_prior(point) - log_jacobian

    def residuals(position: Point) -> Array:
        return white @ source.mean(target.bounded(position)[0]) * source.size**0.5

    (value, gradient), (_, curvature) = source.moments.derivatives(jax.value_and_grad(penalty), position)
    if target.exact:
        return _Quadratic(position, value, gradient, curvature)
    errors, slopes = source.moments.derivatives(residuals, position)
    return _Quadratic(position, value + errors @ errors / 2, gradient + slopes @ errors, curvature + slopes @ slopes.T)


def scout(target: Target, white: MomentMatrix, start: Point) -> Point:
    """Where Levenberg-Marquardt steps lead. It need not be a mode: the careful search judges that."""

    def advance(state: tuple[_Quadratic, Point, Array, Array]) -> tuple[_Quadratic, Point, Array, Array]:
        last, step, damping, count = state
        trial = _quadratic(target, white, last.position + step)
        is_better = trial.value < last.value
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, last)
        damping = jnp.where(is_better, damping / 5, jnp.maximum(10 * damping, 0.3))
        diagonal = jnp.diag(best.curvature)
        damped = best.curvature + jnp.diag((1 + damping) * jnp.abs(diagonal) - diagonal)
        return best, eliminate(damped, -best.gradient)[0], damping, count + 1

    def unfinished(state: tuple[_Quadratic, Point, Array, Array]) -> Array:
        best, step, _, count = state
        return (count == 0) | ((count < _MOST_STEPS) & (-best.gradient @ step > _NEGLIGIBLE_GAIN))

    still = jnp.zeros_like(start)
    unseen = _Quadratic(start, jnp.asarray(np.inf, float), still, jnp.diag(still))
    return lax.while_loop(unfinished, advance, (unseen, still, jnp.zeros(()), jnp.int32(0)))[0].position
