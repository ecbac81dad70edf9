"""Minimise a smooth objective within bounds, and say by name why when there is no minimum to report.

A point is a minimum when the Newton step is negligible beside each parameter's standard deviation, the curvature
is positive, and no direction is flat. None of these depends on units. A parameter that runs off to infinity also
takes steps that are negligible beside its growing deviation, so they must be small beside the parameter too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, singular_factors, symmetric_spectrum
from darkmatter_jax.numerics.newton import SEARCHING, Proposal, minimize
from darkmatter_jax.status import Status, first_failure

# The last step is still taken, which leaves an error of about the square of this, in standard deviations.
_TOLERANCE = 1e-5
_LAST_DIGITS = 1e-14
_NULL_SINGULAR_VALUE = 1e-12
# A bound at which the objective has no derivative can only be approached. This near to it counts as on it.
_LAST_GAP = 1e-30
_MAX_EVALUATIONS = 500


class Local(NamedTuple):
    """An objective near a point, per observation.

    For least squares, the Hessian is ``design' design + curvature``, and ``noise(A)`` is the standard deviation of
    each element of A times one observation's residuals. Otherwise ``curvature`` is the whole Hessian. It is taken to
    be on the scale of a negative log-likelihood, unless ``dispersion``, the mean outer product of the scores, is given.
    """

    value: Array
    gradient: Array
    curvature: Array
    design: Array | None = None
    noise: Callable[[Array], Array] | None = None
    dispersion: Array | None = None


class Outcome(NamedTuple):
    """How a search ended."""

    status: Array
    on_bound: Array
    culprits: Array  # the parameters that are not identified or that run away
    deviation: Array  # each parameter's standard deviation in one observation
    evaluations: Array
    spread: Array  # F, with F F' the inverse of the curvature, made positive


class _History(NamedTuple):
    point: Array
    growth: Array  # for how many steps in a row each parameter has grown
    origin: Array  # its size before that
    farthest: Array  # its greatest distance from its nearer bound
    least_deviation: Array
    deviation: Array
    flat: Array
    on_bound: Array
    was_identified: Array
    spread: Array


def _standard_basis(local: Local, free: Array) -> tuple[Array, Array, Array]:
    """Directions (columns) in which the free parameters' curvature has no units, that curvature, and their images."""
    curvature = jnp.where(jnp.outer(free, free), local.curvature, 0)
    fallback = jnp.where(jnp.diag(curvature) != 0, jnp.abs(jnp.diag(curvature)), 1)
    if local.design is None:
        basis = jnp.diag(free * fallback**-0.5)
        return basis, basis @ curvature @ basis + jnp.diag(1.0 * ~free), basis
    squares = jnp.sum(local.design**2, axis=0)
    scales = free * jnp.where(squares > 0, squares, fallback) ** -0.5
    left, values, right = singular_factors(jnp.concatenate([local.design * scales, jnp.diag(1.0 * ~free)]))
    live = values > _NULL_SINGULAR_VALUE
    basis = scales[:, None] * right.T / jnp.where(live, values, 1)
    # A kink has no second derivative, but Gauss-Newton steps need none.
    curvature = jnp.diag(1.0 * live) + basis.T @ jnp.where(jnp.isfinite(curvature), curvature, 0) @ basis
    # These equal design @ basis, but that product loses the small moments beside the large.
    return basis, curvature, left[: len(local.design)] * live


def _within(step: Array, point: Array, low: Array, high: Array) -> Array:
    """The step without what would leave from a bound, cut short where it first meets another."""
    step = jnp.where(((point <= low) & (step < 0)) | ((point >= high) & (step > 0)), 0, step)
    room = jnp.where(step == 0, jnp.inf, (jnp.where(step > 0, high, low) - point) / step)
    # A slight overshoot, which is clipped, lands on the bound exactly.
    return step * jnp.minimum(1, room.min() * (1 + 1e-9))


def _propose(local: Local, point: Array, history: _History, low: Array, high: Array) -> Proposal:
    value, gradient = local.value, local.gradient
    gap, outward = jnp.minimum(point - low, high - point), jnp.where(point - low < high - point, gradient, -gradient)
    farthest = jnp.maximum(history.farthest, jnp.where(jnp.isfinite(gap), gap, 0))
    held = (outward > 0) | ((outward == 0) & (jnp.diag(local.curvature) > 0))
    on_bound = ((gap <= _LAST_GAP * farthest + _LAST_DIGITS * jnp.abs(point)) & held) | (low == high)
    basis, curvature, images = _standard_basis(local, ~on_bound)
    bends, vectors = symmetric_spectrum(curvature)
    directions = basis @ vectors
    slopes, is_flat = gradient @ directions, jnp.abs(bends) < SMALLEST_EIGENVALUE
    magnitudes = jnp.maximum(jnp.abs(bends), SMALLEST_EIGENVALUE)
    step = -directions @ (jnp.where(is_flat & (jnp.abs(slopes) < 1e-10), 0, slopes) / magnitudes)

    if local.design is None or local.noise is None:
        weights, size, drop = 1 / magnitudes, jnp.abs(step), 0.5
        if local.dispersion is not None:
            # How far the scores' variance departs from the curvature, which removes the objective's own units.
            weights *= jnp.mean(jnp.sum(directions * (local.dispersion @ directions), axis=0) * weights)
        deviation = jnp.sqrt(directions**2 @ weights)
    else:
        plain = -directions @ slopes
        deviation = local.noise(basis @ images.T)
        # Where the Jacobian vanishes, Newton's step does too, though the moments are not met; Gauss-Newton's does not.
        size, drop = jnp.maximum(jnp.abs(step), jnp.abs(plain)), value
        # Gauss-Newton is quicker while much of the residual can still be removed.
        step = jnp.where(slopes @ slopes > 0.4 * value, plain, step)

    # The Jacobian has vanished where it has no image, or where the curvature dwarfs its share.
    degenerate = jnp.where(is_flat | (bends > 1e9), directions, 0) ** 2 + jnp.where(images.any(axis=0), 0, basis) ** 2
    flat = degenerate.sum(axis=1) > 1e-12 * jnp.sum(basis**2, axis=1)
    least = jnp.where(flat | ~(deviation > 0), history.least_deviation, jnp.minimum(history.least_deviation, deviation))
    floor = _LAST_DIGITS * jnp.abs(point)
    stationary = jnp.all(size <= _TOLERANCE * deviation + floor)
    at_rest = jnp.all(size <= 1e-4 * (jnp.abs(point) + least))
    shrank = jnp.abs(point) < (1 - 1e-3) * jnp.abs(history.point)
    growth = jnp.where(shrank, 0, history.growth + (jnp.abs(point) > (1 + 1e-3) * jnp.abs(history.point)))
    origin = jnp.where(shrank, jnp.abs(point), history.origin)

    # From a saddle or a maximum, leave along the most negative curvature, on the side that bounds allow.
    saddle = stationary & (bends[0] < -1e-8)
    escape = directions[:, 0] * jnp.where(slopes[0] > 0, -1, 1) * jnp.sqrt(2 * drop / magnitudes[0])
    forward, backward = (_within(sign * escape, point, low, high) for sign in (1, -1))
    blocked = jnp.sum(forward != 0) < jnp.sum(backward != 0)
    step = jnp.where(saddle, jnp.where(blocked, backward, forward), _within(step, point, low, high))

    finite = jnp.isfinite(value) & jnp.isfinite(gradient).all() & jnp.isfinite(bends).all()
    status = first_failure(
        (~finite, Status.NOT_FINITE),
        (~stationary | saddle, SEARCHING),
        (flat.any(), Status.NOT_IDENTIFIED),
        (at_rest, Status.OK),
        (growth.max() >= 15, Status.NO_CONVERGENCE),
        (True, SEARCHING),
    )
    identified, spread = history.was_identified | ~flat.any(), directions * magnitudes**-0.5
    history = _History(point, growth, origin, farthest, least, deviation, flat, on_bound, identified, spread)
    slope = gradient @ step
    # So close to a minimum, rounding error in the objective can outweigh the decrease.
    slack = jnp.where(jnp.all(size <= 1e-3 * deviation + floor) & ~saddle, 100 * jnp.abs(slope), 0)
    return Proposal(jnp.where(finite, value, jnp.nan), step, slope, status, history, slack)


def descend(objective: Callable[[Array], Local], start: Array, low: Array, high: Array) -> tuple[Array, Outcome]:
    """The local minimum below ``start``, or the last point reached."""

    def clip(point: Array) -> Array:
        return jnp.clip(point, low, high)

    def propose(point: Array, history: _History) -> Proposal:
        return _propose(objective(point), point, history, low, high)

    none, unknown = jnp.zeros(len(start), bool), jnp.full(len(start), jnp.inf)
    never = jnp.zeros(len(start), jnp.int32)
    history = _History(
        start, never, jnp.abs(start), 0.0 * never, unknown, unknown, none, none, jnp.array(False), jnp.diag(unknown)
    )
    point, last, evaluations = minimize(propose, start, history, _MAX_EVALUATIONS, clip)

    history, solved = last.notes, last.status == Status.OK
    lost = history.flat | (history.deviation > 1e3 * history.least_deviation)
    grown = (jnp.abs(point) > 3 * history.origin) & ((lost & (history.growth >= 2)) | (history.growth >= 15))
    runaway = ~solved & history.was_identified & grown
    status = first_failure(
        (runaway.any(), Status.RUNAWAY),
        ((last.status == Status.NO_CONVERGENCE) & history.flat.any(), Status.NOT_IDENTIFIED),
        (True, last.status),
    )
    culprits = jnp.where(runaway.any(), runaway, history.flat)
    point = jnp.where(solved, clip(point + last.step), point)
    # A minimum can lie on a bound with a zero gradient, as a variance written as a square does.
    on_bound = history.on_bound | (solved & (jnp.minimum(point - low, high - point) <= 1e-9 * history.deviation))
    return point, Outcome(status, on_bound, culprits, history.deviation, evaluations, history.spread)


def stationarity(gradient: Array, point: Array, on_bound: Array, low: Array, high: Array) -> Array:
    """The equation that a minimum solves: a zero gradient in the free parameters, and the rest on their bounds."""
    bound = jnp.where(point - low < high - point, low, high)
    return jnp.where(on_bound, point - jnp.where(on_bound, bound, 0), gradient)
