"""Step along kinks, and recognise a minimum on them, by a proximal bundle method.

Each trial that crosses a kink leaves its tangent plane. A step then minimises the highest of these planes plus the
smooth curvature, which is to step against a weighted mean of their gradients. A point is a minimum when that mean
is negligible and the planes touch the objective next to the point.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.numerics.linalg import eliminate, inverse, whitener
from darkmatter_jax.numerics.optimality import Reading
from darkmatter_jax.shapes import Flag, ParameterMask, ParameterMatrix, Point, Scalar

PerPlane = Float[Array, " planes"]
# Unless the objective is convex, a plane from afar can pass through any point. So distance counts against it.
_DISTRUST = 1e-2


class Bundle(NamedTuple):
    """Tangent planes. The first is that at the search's own point, and an empty place has a NaN value."""

    points: Float[Array, "planes parameters"]
    values: PerPlane
    gradients: Float[Array, "planes parameters"]
    weights: PerPlane

    @classmethod
    def empty(cls, size: int) -> Bundle:
        """Room for the size + 1 planes that can meet at a minimum, and as many candidates."""
        planes = 2 * size + 2
        zeros = jnp.zeros((planes, size))
        return cls(zeros, jnp.full(planes, jnp.nan), zeros, jnp.zeros(planes))

    def depths(self) -> PerPlane:
        """How far below the objective each plane passes at the search's point."""
        offsets = self.points[0] - self.points
        depths = jnp.abs(self.values[0] - self.values - jnp.sum(self.gradients * offsets, axis=1))
        depths += _DISTRUST * jnp.abs(jnp.sum((self.gradients - self.gradients[0]) * offsets, axis=1))
        return jnp.where(jnp.isnan(depths), jnp.inf, depths)

    def kinked(self, scatter: Point) -> ParameterMask:
        """In which parameters the slopes of the planes in use differ, beside this scatter of each one's slope."""
        jumps = jnp.where(self.weights[:, None] > 0, jnp.abs(self.gradients - self.gradients[0]), 0).max(axis=0)
        jumps /= jnp.where(scatter > 0, scatter, jnp.inf)
        return jumps > 1e-4 * jumps.max()

    def change(self, step: Point) -> Scalar:
        """The change in the objective that the highest of the planes from other points predicts for a step."""
        return jnp.nanmax((self.gradients @ step - self.depths())[1:])

    def with_planes(self, own: Reading, other: Reading, kinked: Flag) -> Bundle:
        """With the search's ``own`` plane, and the ``other`` in place of the least useful if a kink lies between."""
        places = jnp.arange(len(self.values))
        least_useful = jnp.argmax(jnp.where((self.weights > 0) | (places == 0), -1, self.depths()))
        is_own = places == 0
        is_other = kinked & (places == least_useful) & ~is_own

        def placed(column: Array, first: Array, second: Array) -> Array:
            return jnp.where(is_own, first[..., None], jnp.where(is_other, second[..., None], column.T)).T

        return self._replace(
            points=placed(self.points, own.point, other.point),
            values=placed(self.values, own.value, other.value),
            gradients=placed(self.gradients, own.gradient, other.gradient),
        )

    def balanced(self, root: ParameterMatrix) -> tuple[Bundle, Point, Scalar]:
        """With the best weights when the inverse curvature is root root'; and the planes' mean gradient and depth."""
        depths = self.depths()
        images = jnp.where(depths[:, None] < jnp.inf, self.gradients, 0) @ root
        weights = _on_simplex(images @ images.T, depths)
        used = weights > 0
        gradient = weights @ jnp.where(used[:, None], self.gradients, 0)
        return self._replace(weights=weights), gradient, weights @ jnp.where(used, depths, 0)


def curvature_of_kinks(
    gradient: Callable[[Point], Point], point: Point, kinked: ParameterMask, dispersion: ParameterMatrix, rows: Scalar
) -> ParameterMatrix:
    """The Hessian among the ``kinked`` parameters, by differences wide enough to average many rows' kinks.

    Each difference moves the standardised mean score by a multiple of rows^(−1/3), the rate of Hall and Sheather's
    bandwidth for a quantile. It has no derivative, and costs nothing if no parameter is kinked.
    """
    identity = jnp.eye(len(point))
    white = whitener(jnp.where(jnp.outer(kinked, kinked), dispersion, identity))

    def add_direction(state: tuple[ParameterMask, ParameterMatrix]) -> tuple[ParameterMask, ParameterMatrix]:
        left, changes = state
        index = jnp.argmax(left)
        # A finished lane runs this too, and a user's solver may never return from the wild points tried here.
        direction = left[index] * white[index]

        def change(log_width: Scalar) -> Point:
            ends = point + jnp.array([[1], [-1]]) * jnp.exp(log_width) * direction
            return jnp.array([0.5, -0.5]) @ lax.map(gradient, ends)

        # A NaN, beyond the edge of the density's domain, counts as too wide.
        log_width = bisect(lambda at: 1.0 * ~(white[index] @ change(at) < 1.5 * rows ** (-1 / 3)), -64.0, 64.0, 16)
        return left.at[index].set(False), changes.at[index].set(change(log_width) / jnp.exp(log_width))

    _, changes = lax.while_loop(lambda state: state[0].any(), add_direction, (kinked, 0 * identity))
    standard = changes @ white.T
    root = inverse(white)
    return root @ (standard + standard.T) @ root.T / 2


def _on_simplex(gram: Float[Array, "planes planes"], costs: PerPlane) -> PerPlane:
    """The weights w ≥ 0 with sum 1 that minimise w' gram w / 2 + costs'w, by an active-set method."""
    places = jnp.arange(len(costs))
    # The constant changes nothing on the simplex. With the ridge, it makes every face's system definite.
    gram = gram + gram[0, 0]
    gram = gram + 1e-12 * jnp.diag(jnp.diag(gram))

    def pivot(state: tuple[PerPlane, Array, Array]) -> tuple[PerPlane, Array, Array]:
        weights, active, left = state
        slopes = gram @ weights + costs
        slopes -= weights @ jnp.where(active, slopes, 0)
        downhill, _, inverted = eliminate(jnp.where(jnp.outer(active, active), gram, 0), jnp.where(active, -slopes, 0))
        move = downhill - inverted.sum(axis=1) * downhill.sum() / inverted.sum()
        room = jnp.where(move < 0, weights / -move, jnp.inf)
        blocked = room.min() < 1
        active &= ~(blocked & (places == jnp.argmin(room)))
        weights = jnp.where(active, weights + jnp.minimum(room.min(), 1) * move, 0)

        slopes = gram @ weights + costs
        gains = jnp.where(active, 0, weights @ jnp.where(active, slopes, 0) - slopes)
        enters = ~blocked & (gains.max() > 1e-14 * gram[0, 0])
        return weights, active | (enters & (places == jnp.argmax(gains))), jnp.where(blocked | enters, left - 1, 0)

    most_pivots = jnp.where((costs[1:] < jnp.inf).any() & (gram[0, 0] > 0), 5 * len(costs), 0)
    return lax.while_loop(lambda state: state[2] > 0, pivot, (1.0 * (places == 0), places == 0, most_pivots))[0]
