"""The region in which a quadratic model is trusted, and the best step inside it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.numerics.linalg import symmetric_spectrum
from darkmatter_jax.numerics.optimality import Reading
from darkmatter_jax.shapes import Flag, ParameterMatrix, Point, Scalar


class Region(NamedTuple):
    """The steps s with ‖scale × s‖ ≤ radius."""

    scale: Point
    radius: Scalar
    bends: Flag  # whether a step that is too long turns towards the gradient, or is only shortened

    def length(self, step: Point) -> Scalar:
        """The size of a step, in the units of the radius."""
        return jnp.linalg.norm(self.scale * step)

    def around(self, here: Reading) -> Region:
        """Moved to a new point. The scale remembers its past, or a parameter that fades would be free to leap."""
        return self._replace(scale=jnp.fmax(self.bends * self.scale, here.scale))

    def after(self, length: Scalar, accepted: Flag, agreement: Scalar) -> Region:
        """Resized after a trial of this length achieved this share of the promised decrease."""
        grown = jnp.where(agreement > 0.75, jnp.maximum(self.radius, 2 * length), self.radius)
        kept = jnp.where(agreement < 0.25, length / 2, grown)
        return self._replace(radius=jnp.where(accepted, kept, length / jnp.where(self.bends, 4, 2)))

    def damped_root(self, here: Reading) -> ParameterMatrix:
        """F, such that −F F' gradient is Levenberg and Marquardt's step to the edge of the region, or Newton's."""
        units = jnp.where(here.held | (self.scale == 0), 0, 1 / self.scale)
        scaled = jnp.where(jnp.outer(units, units) > 0, here.model * jnp.outer(units, units), 0)
        bends, vectors = symmetric_spectrum(scaled)
        directions = units[:, None] * vectors
        bends = jnp.abs(bends)
        slopes = here.gradient @ directions

        def refine(_: Array, damping: Scalar) -> Scalar:
            # Newton's method on the reciprocal of the length, which rises to its root without overshooting.
            squares = (slopes / (bends + damping)) ** 2
            excess = jnp.sqrt(squares.sum()) / self.radius - 1
            return damping + jnp.fmax(excess * squares.sum() / jnp.sum(squares / (bends + damping)), 0)

        least = jnp.maximum(jnp.max(jnp.abs(slopes) / self.radius - bends), 1e-16 * bends.max() + 1e-300)
        damped = bends + lax.fori_loop(0, 4, refine, least)
        # Between kinks the model is the scores' dispersion, which gives the region its shape and no curvature.
        shape = bends + 1e-14 * bends.max()
        stretched = shape * jnp.sqrt(jnp.sum(slopes**2 / shape)) / self.radius
        return directions * jnp.where(here.sliding, stretched, damped) ** -0.5


def within_bounds(step: Point, point: Point, low: Point, high: Point) -> Point:
    """The step without what would leave from a bound, cut short where it first meets another."""
    step = jnp.where(((point <= low) & (step < 0)) | ((point >= high) & (step > 0)), 0, step)
    room = jnp.where(step == 0, jnp.inf, (jnp.where(step > 0, high, low) - point) / step)
    # A slight overshoot, which is clipped, lands on the bound exactly.
    return step * jnp.minimum(1, room.min() * (1 + 1e-9))
