"""Whether the Jacobian identifies the parameters: exactly, and beyond its own sampling noise."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.moments.influence import resting_on_one_group
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Source
from darkmatter_jax.numerics.linalg import gram_root, has_full_rank, symmetric_spectrum, whitener
from darkmatter_jax.shapes import Code, Flag, Jacobian, MomentMatrix, ParameterMask, ParameterMatrix, Point, Series

# A parameter is named if the weakest direction makes this share of its variance.
_WEAK_SHARE = 0.25


class Projection(NamedTuple):
    """Weighted least squares on G, with the weight W = root' root and with parameters on a bound held still."""

    root: MomentMatrix
    spread: ParameterMatrix  # F, with F F' = (G'WG)⁻¹
    images: Jacobian  # root G F, whose columns are orthonormal
    identified: Flag

    @property
    def sensitivity(self) -> Float[Array, "parameters moments"]:
        """Λ = −(G'WG)⁻¹G'W."""
        return -self.spread @ self.images.T @ self.root

    @property
    def remainder(self) -> MomentMatrix:
        """The map from a mean to the weighted part of it that no move of the parameters could remove."""
        return self.root - self.images @ (self.images.T @ self.root)

    def standardiser(self, jacobian: Jacobian) -> ParameterMatrix:
        """F⁻¹, if this is the projected G."""
        return self.images.T @ self.root @ jacobian

    def slopes(self, rows: Rows, point: Point, direction: Point) -> Series:
        """Each row's slope along F times a direction, less the mean slope."""

        def centred(point: Point) -> Series:
            return rows.series(point) - rows.moments.mean(point, rows.shares)[:, None]

        return jax.jvp(centred, [point], [self.spread @ direction])[1]

    def noise(self, rows: Rows, point: Point) -> ParameterMatrix:
        """The weighted variance of the rows' Jacobians, in coordinates in which G'WG is the identity."""

        def whitened(direction: Point) -> Array:
            return ((self.slopes(rows, point, direction) * jnp.sqrt(rows.shares)).T @ self.root.T).ravel()

        if rows.moments.directions_at_once >= len(point):
            slopes = jax.vmap(whitened)(jnp.eye(len(point)))
            return slopes @ slopes.T
        # Slower, but it holds only a few directions at a time.
        return rows.moments.derivatives(jax.grad(lambda way: jnp.sum(whitened(way) ** 2) / 2), jnp.zeros_like(point))[1]

    def resting_on_one_group(self, rows: Rows, point: Point) -> ParameterMask:
        """The parameters that could not be estimated without some one row or cluster."""

        def share(moved: Rows) -> ParameterMatrix:
            return self.standardiser(moved.moments.derivatives(moved.mean, point)[1].T) @ self.spread

        return resting_on_one_group(rows, share, self.spread)


def project(
    jacobian: Jacobian, root: MomentMatrix, on_bound: ParameterMask | None = None, *, refine: bool = False
) -> Projection:
    """``refine`` orthogonalises twice, for a weight that leaves the moments on very different scales."""
    held = jnp.zeros(jacobian.shape[1], bool) if on_bound is None else on_bound
    design = jnp.concatenate([jnp.where(held, 0, root @ jacobian), jnp.diag(1.0 * held)])
    _, spread = gram_root(design)
    identified = has_full_rank(design, spread)
    images = design @ spread
    if refine:
        _, correction = gram_root(images)
        spread = spread @ correction
        images = images @ correction
    return Projection(root, jnp.where(held[:, None], 0, spread), images[: len(root)], identified)


def normal_equations(source: Source, point: Point, root: MomentMatrix, on_bound: ParameterMask) -> Callable[..., Point]:
    """G'Wḡ to first order around a point, as a function of a point, a source and the S behind W if that moves too.

    It is written in the projection's orthonormal coordinates, since G'WG can lose every digit.
    """
    projection = project(source.jacobian(point), root, on_bound, refine=True)
    multipliers = projection.remainder @ source.mean(point) @ root

    def equations(point: Point, source: Source, covariance: MomentMatrix | None = None) -> Point:
        mean, pull_back = jax.vjp(source.mean, point)
        residual = mean if covariance is None else mean - covariance @ multipliers
        free = projection.images.T @ (root @ residual) + pull_back(multipliers)[0] @ projection.spread
        return jnp.where(on_bound, point, free)

    return equations


class Strength(NamedTuple):
    """The test of the Jacobian's rank, and the parameters along its weakest direction."""

    test: HypothesisTest
    weakest: ParameterMask


def rank_test(rows: Rows, point: Point, projection: Projection, status: Code) -> Strength:
    """Kleibergen and Paap's test that G lacks full rank, along the direction with the least signal beside its noise."""
    rows, point, projection = lax.stop_gradient((rows, point, projection))
    root, spread, images, _ = projection
    weakest = symmetric_spectrum(projection.noise(rows, point))[1][:, -1]
    signal = images @ weakest
    others = images @ images.T - jnp.outer(signal, signal)
    net = root - others @ root

    noise = rows.sampling_of(projection.slopes(rows, point, weakest), rough=True)
    # A slope that is the same in every row has no noise, and rejects for certain.
    white = whitener(net @ noise.covariance @ net.T + others + 1e-12 * jnp.eye(len(root)))
    df = len(root) - len(point) + 1
    null = "the moments leave some parameter unidentified"
    test = HypothesisTest.of("Rank", null, jnp.sum((white @ signal) ** 2), df, noise.df, status)
    shares = (spread @ weakest) ** 2 / jnp.sum(spread**2, axis=1)
    return Strength(test, shares >= jnp.minimum(_WEAK_SHARE, jnp.nanmax(shares)))
