"""Judge one point of a search: its Newton step, each parameter's deviation, and whether it is a minimum.

A point is stationary when the Newton step is negligible beside each parameter's standard deviation. That does not
depend on units, and nor do the tests for a flat direction and for a saddle.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, singular_factors, symmetric_spectrum
from darkmatter_jax.shapes import Flag, Jacobian, ParameterMask, ParameterMatrix, Point, Scalar

# The last step is still taken, which leaves an error of about the square of this, in standard deviations.
TOLERANCE = 1e-5
LAST_DIGITS = 1e-14
_NULL_SINGULAR_VALUE = 1e-12


class Local(NamedTuple):
    """An objective near a point, per observation.

    For least squares, the Hessian is ``design' design + curvature``, and ``noise(A)`` is the standard deviation of
    each element of A times one observation's residuals. Otherwise ``curvature`` is the whole Hessian. It is taken to
    be on the scale of a negative log-likelihood, unless ``dispersion``, the mean outer product of the scores, is given.
    """

    value: Scalar
    gradient: Point
    curvature: ParameterMatrix
    design: Jacobian | None = None
    noise: Callable[[Array], Array] | None = None
    dispersion: ParameterMatrix | None = None


class Reading(NamedTuple):
    """What the derivatives at a point say."""

    point: Point
    value: Scalar  # NaN if a derivative is not finite
    gradient: Point
    hessian: ParameterMatrix
    model: ParameterMatrix  # the curvature that the step assumes
    step: Point  # Newton's, or the way down from a saddle
    size: Point  # how far each parameter still seems to be from the minimum
    deviation: Point  # each parameter's standard deviation in one observation
    spread: ParameterMatrix  # F, with F F' the inverse of the curvature, made positive
    scale: Point  # the root of each parameter's own curvature
    scatter: Point  # the root mean square of its scores, if they are known
    held: ParameterMask
    flat: ParameterMask
    saddle: Flag
    linear: Flag  # whether the rows' scores vary in a direction with no curvature, as between two kinks
    sliding: Flag  # whether the objective slopes in such a direction

    def is_within(self, share: float) -> Flag:
        """Whether the minimum seems to be within this share of a standard deviation."""
        return jnp.all(self.size <= share * self.deviation + LAST_DIGITS * jnp.abs(self.point))


def hessian_of(local: Local) -> ParameterMatrix:
    """The whole Hessian."""
    if local.design is None:
        return local.curvature
    return local.design.T @ local.design + jnp.where(jnp.isfinite(local.curvature), local.curvature, 0)


def _standard_basis(local: Local, free: ParameterMask) -> tuple[ParameterMatrix, ParameterMatrix, Array]:
    """Directions (columns) in which the free parameters' curvature has no units, that curvature, and their images."""
    curvature = jnp.where(jnp.outer(free, free), local.curvature, 0)
    fallback = (
        1 if local.dispersion is None else jnp.where(jnp.diag(local.dispersion) > 0, jnp.diag(local.dispersion), 1)
    )
    fallback = jnp.where(jnp.diag(curvature) != 0, jnp.abs(jnp.diag(curvature)), fallback)
    if local.design is None:
        basis = jnp.diag(jnp.where(free, fallback**-0.5, 0))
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


def read(local: Local, point: Point, held: ParameterMask) -> Reading:
    """Judge a point at which the parameters ``held`` do not take part."""
    basis, curvature, images = _standard_basis(local, ~held)
    bends, vectors = symmetric_spectrum(curvature)
    directions = basis @ vectors
    slopes = local.gradient @ directions
    is_flat = jnp.abs(bends) < SMALLEST_EIGENVALUE
    magnitudes = jnp.maximum(jnp.abs(bends), SMALLEST_EIGENVALUE)
    model = hessian = hessian_of(local)
    own_curvature = jnp.abs(jnp.diag(hessian))
    scatter = jnp.zeros_like(point)
    is_linear = jnp.zeros_like(is_flat)
    sliding = jnp.array(False)
    units = 1.0
    if local.dispersion is not None:
        scatter = jnp.diag(local.dispersion)
        variances = jnp.sum(directions * (local.dispersion @ directions), axis=0)
        is_linear = is_flat & (variances > 1e-6 * (scatter @ directions**2))
        is_flat &= ~is_linear
        magnitudes = jnp.where(is_linear, variances, magnitudes)
        sliding = jnp.any(is_linear & (slopes**2 > 1e-20 * variances))
        model = jnp.where(sliding, local.dispersion, hessian)
        # How far the scores' variance departs from the curvature, which removes the objective's own units.
        units = jnp.mean(variances / magnitudes)
    step = -directions @ (jnp.where(is_flat & (jnp.abs(slopes) < 1e-10), 0, slopes) / magnitudes)
    spread = directions * magnitudes**-0.5

    if local.design is None or local.noise is None:
        deviation = jnp.sqrt(units * jnp.sum(spread**2, axis=1))
        # Parameters that are nearly collinear have large deviations, so their well-known combinations are judged too.
        decrement = -local.gradient @ step - own_curvature @ (LAST_DIGITS * point) ** 2
        size = jnp.maximum(jnp.abs(step), 0.1 * jnp.sqrt(jnp.maximum(decrement, 0) * jnp.sum(spread**2, axis=1)))
        drop = 0.5
    else:
        plain = -directions @ slopes
        deviation = local.noise(basis @ images.T)
        # Where the Jacobian vanishes, Newton's step does too, though the moments are not met; Gauss-Newton's does not.
        size = jnp.maximum(jnp.abs(step), jnp.abs(plain))
        drop = local.value
        # Gauss-Newton is quicker while much of the residual can still be removed.
        is_far = slopes @ slopes > 0.4 * local.value
        gram = local.design.T @ local.design
        step = jnp.where(is_far, plain, step)
        model = jnp.where(is_far, gram, hessian)
        own_curvature = jnp.diag(gram)

    # The Jacobian has vanished where it has no image, or where the curvature dwarfs its share.
    degenerate = jnp.where(is_flat | (bends > 1e9), directions, 0) ** 2 + jnp.where(images.any(axis=0), 0, basis) ** 2
    finite = jnp.isfinite(local.value) & jnp.isfinite(local.gradient).all() & jnp.isfinite(bends).all()
    reading = Reading(
        point=point,
        value=jnp.where(finite, local.value, jnp.nan),
        gradient=local.gradient,
        hessian=hessian,
        model=model,
        step=step,
        size=size,
        deviation=deviation,
        spread=spread,
        scale=jnp.sqrt(jnp.where(own_curvature > 0, own_curvature, scatter)),
        scatter=jnp.sqrt(scatter),
        held=held,
        flat=degenerate.sum(axis=1) > 1e-12 * jnp.sum(basis**2, axis=1),
        saddle=bends[0] < -1e-8,
        linear=is_linear.any(),
        sliding=sliding,
    )
    saddle = reading.saddle & reading.is_within(TOLERANCE)
    escape = spread[:, 0] * jnp.where(slopes[0] > 0, -1, 1) * jnp.sqrt(2 * drop)
    return reading._replace(saddle=saddle, step=jnp.where(saddle, escape, step))
