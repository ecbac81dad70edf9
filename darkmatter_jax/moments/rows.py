"""Moments from a sample with one row per period, in which each row has a weight."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from darkmatter_jax.covariance import HAC, Clustered, Covariance, LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.inputs.checks import OVERFLOW
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.binding import BoundMoments, evaluate, require_finite_moments
from darkmatter_jax.moments.smoothing import Smoothing, Suspects, hidden_slopes, reach, smooth, steps_for, suspects
from darkmatter_jax.moments.source import Remarks, Sampling, Source
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks
from darkmatter_jax.runtime.pytrees import pytree
from darkmatter_jax.shapes import Jacobian, Mean, Point, RowWeights, Scalar, Series

# In a shorter sample, two rows often make half of a variance by chance.
_FEWEST_ROWS_TO_REMARK = 50


@pytree
class Rows(Source):
    """A moment matrix, the estimator of its S, and the weights of its rows. None weighs all alike, at less cost."""

    moments: BoundMoments  # pyright: ignore[reportIncompatibleVariableOverride]
    estimator: Covariance
    weights: RowWeights | None = None
    smoothing: Smoothing | None = None

    def weighted(self, weights: RowWeights) -> Self:
        """The same rows with other weights."""
        return dataclasses.replace(self, weights=weights)

    @property
    def size(self) -> Scalar | float:
        return self.signature.rows if self.weights is None else self.weights.sum()

    @property
    def given_covariance(self) -> Covariance:
        return self.estimator

    @property
    def counts(self) -> RowWeights:
        """The weights, as an array even if all are 1."""
        return jnp.ones(self.signature.rows) if self.weights is None else self.weights

    @property
    def shares(self) -> RowWeights | float:
        """The weights, scaled to sum to 1."""
        return (1 if self.weights is None else self.weights) / self.size

    def average(self, series: Array) -> Array:
        """The weighted mean over the last axis. XLA runs this product several times as fast as the same sum."""
        return series @ jnp.broadcast_to(self.shares, self.signature.rows)

    def series(self, point: Point) -> Series:
        """The moments in each row, and zero in a row without weight."""
        series = self.moments(point)
        return series if self.weights is None else jnp.where(self.weights > 0, series, 0)

    def _raw_mean(self, point: Point) -> Mean:
        return self.moments.mean(point, self.shares)

    def mean(self, point: Point) -> Mean:
        if self.smoothing is None:
            return self._raw_mean(point)
        anchor = self.smoothing.point
        tangent = self._raw_mean(anchor) + jnp.nan_to_num(self._slopes(anchor)) @ (point - anchor)
        return jnp.where(self.smoothed, tangent, self._raw_mean(point))

    def _slopes(self, point: Point, shares: RowWeights | None = None) -> Jacobian:
        exact = self.moments.jacobian(point, self.shares if shares is None else shares)
        return exact if self.smoothing is None else jnp.where(self.smoothing.replaced, self.smoothing.slopes, exact)

    def jacobian(self, point: Point) -> Jacobian:
        return self._slopes(point) + _hidden_curvature(self, self.moments.values_at(point))

    def independent_jacobian(self, point: Point, multipliers: Mean) -> Jacobian:
        # Each column of G loses its long-run covariance with the scalar series ḡ'S⁻¹g. That is linear in the rows of
        # G, and the weights are half the gradient of the scalar series' own long-run variance.
        scalar = (multipliers @ self.series(point))[None]
        plain = self.estimator.quadratic_for(scalar)
        overlap = jax.grad(lambda scalar: plain.estimate(scalar, (), self.weights).matrix[0, 0] / 2)(scalar)[0]
        return self._slopes(point, self.shares - overlap)

    def covariance(self, point: Point, choices: Any = UNDECIDED) -> LongRunCovariance:
        estimator = self.estimator if choices is UNDECIDED else self.estimator.with_choices(choices)
        return estimator.estimate(self.series(point), self.signature.moment_names, self.weights)

    def first_order(self, point: Point) -> tuple[LongRunCovariance, Self]:
        estimate, estimator = self.estimator.first_order(self.series(point), self.signature.moment_names, self.weights)
        return estimate, dataclasses.replace(self, estimator=estimator)

    def estimating_like(self, other: Rows) -> Self:
        return dataclasses.replace(self, estimator=other.estimator)

    def held_at(self, estimate: LongRunCovariance) -> Self:
        return dataclasses.replace(self, estimator=self.estimator.held_at(estimate))

    def noise(self, point: Point, loadings: Float[Array, "sums moments"] | None = None) -> Array:
        series = self.series(point) if loadings is None else loadings @ self.series(point)
        return jnp.sqrt(self.average(series**2))

    def _jump_suspects(self) -> Suspects | None:
        return suspects(self.moments, self.signature.free, lambda found: found.jumps)

    @property
    def may_jump(self) -> bool:
        return self._jump_suspects() is not None

    def reach(self, point: Point) -> Mean:
        """How far a step of differences should move each moment."""
        deviations = self.series(point) - self._raw_mean(point)[:, None]
        return reach(jnp.sqrt(jnp.sum(deviations**2 * self.shares, axis=1)), self.size)

    def near(self, point: Point) -> Self:
        if (pairs := self._jump_suspects()) is None:
            return self
        still, anchor = lax.stop_gradient((self, point))
        reach = still.reach(anchor)
        steps = steps_for(still._raw_mean, anchor, reach, pairs)
        return dataclasses.replace(self, smoothing=smooth(self._raw_mean, anchor, pairs, steps, reach))

    @property
    def smoothed(self) -> Bool[Array, " moments"]:
        return super().smoothed if self.smoothing is None else self.smoothing.replaced.any(axis=1)

    def remarks(self, point: Point) -> Remarks:
        def dominant_row(column: Array) -> Array:
            squares = (column - self.average(column)) ** 2 * self.shares
            largest = squares.max()
            # Unlike argmax, these reductions are vectorised. Each may round the squares in its own way.
            positions = jnp.arange(len(squares), dtype=float)
            first = jnp.where(squares >= (1 - 1e-9) * largest, positions, len(squares)).min()
            dominated = 2 * (largest + jnp.where(positions == first, 0, squares).max()) > squares.sum()
            return jnp.where(dominated & (self.size >= _FEWEST_ROWS_TO_REMARK), first, -1).astype(jnp.int32)

        series = lax.stop_gradient(self.series(point))
        return Remarks(self.smoothed, map_in_chunks(dominant_row, series, chunk_size(8 * series.shape[1])))

    def carrying_rows(self, point: Point) -> Mean:
        """How many rows carry each moment: (Σ|g|)²/Σg², which is the number of rows if all are equally large."""
        series = jnp.where(self.counts > 0, lax.stop_gradient(self.series(point)), jnp.nan)
        # From the median, or a slight shift of the mean would make every quiet row count.
        sizes = jnp.nan_to_num(jnp.abs(series - jnp.nanmedian(series, axis=1, keepdims=True)))
        return (sizes @ self.counts) ** 2 / (sizes**2 @ self.counts)

    def curvature_unseen(self) -> Float[Array, "moments parameters values"] | None:
        """The part of G's derivative in every parameter that autodiff loses at a kink, or None if there is no kink."""
        values = jnp.asarray(self.moments.values)
        pairs = suspects(self.moments, range(len(values)), lambda found: found.jumps | found.kinks)
        if pairs is None:
            return None

        def mean(values: Values) -> Mean:
            moved = self.at(values)
            return moved._raw_mean(moved.point)

        def slopes(values: Values) -> Float[Array, "parameters moments"]:
            moved = self.at(values)
            return moved.near(moved.point)._slopes(moved.point).T

        steps = steps_for(mean, values, self.reach(self.point), pairs)
        centre, seen = self.moments.derivatives(slopes, values)
        whole, missed = hidden_slopes(slopes, values, pairs, steps, 1e-4 * jnp.abs(centre))
        return jnp.where(missed, whole - jnp.moveaxis(seen, 0, -1), 0).swapaxes(0, 1)

    def influences(self, statistics: Callable[[Self], Array]) -> Float[Array, "statistics rows"]:
        """n times the derivative of each statistic in each row's weight. Their mean is the statistic's error."""
        values, pull_back = jax.vjp(lambda weights: statistics(self.weighted(weights)), self.counts)
        slopes = map_in_chunks(lambda unit: pull_back(unit)[0], jnp.eye(len(values)), self.moments.directions_at_once)
        return self.size * (slopes if self.weights is None else jnp.where(self.weights > 0, slopes, 0))

    def sampling(self, statistics: Callable[[Self], Array], *, serial: bool = False) -> Sampling:
        influences = self.influences(statistics)
        if not serial or isinstance(self.estimator, Clustered):
            return self.sampling_of(influences)
        # So wide a window sees a slow part that no rule would find. Centring takes one of its degrees of freedom.
        df = jnp.maximum(0.4 * self.size ** (2 / 3), 4)
        estimate = HAC(bandwidth=self.size / df, prewhiten="bic").estimate(influences, (), self.weights)
        # Heavy tails make a variance as noisy as fewer degrees of freedom would.
        squares = jnp.sum(influences**2 * self.shares, axis=1) + 1e-100
        kurtosis = jnp.max(jnp.sum(influences**4 * self.shares, axis=1) / squares**2)
        effective = 1 / (1 / df + jnp.maximum(kurtosis - 3, 0) / (2 * self.size))
        return Sampling(estimate.matrix / self.size * df / (df - 1), effective)

    def sampling_of(self, influences: Float[Array, "statistics rows"], *, rough: bool = False) -> Sampling:
        """The sampling covariance that goes with these influences. A ``rough`` one is cheaper."""
        estimator = self.estimator.for_influences()
        estimator = estimator.rough(self.size, len(influences)) if rough else estimator
        estimate = estimator.estimate(influences, (), self.weights)
        return Sampling(estimate.matrix / self.size, estimate.df)

    def require_finite(self, sample: Sample, where: str = "these parameters") -> None:
        require_finite_moments(self.moments, sample, where)

    def explain_singular(self) -> str:
        matrix = np.asarray(evaluate(self.moments)).T
        if np.abs(matrix).max() > 1e140:
            return OVERFLOW
        return self.estimator.explain_singular(matrix, self.signature.moment_names)


@jax.custom_jvp
def _hidden_curvature(rows: Rows, values: Values) -> Jacobian:
    """Zero, with the derivative that G lacks. So the search for kinks runs only if G is differentiated."""
    return jnp.zeros((len(rows.signature.moment_names), len(rows.signature.free)))


def _hidden_curvature_jvp(primals: tuple[Rows, Values], tangents: tuple[Rows, Any]) -> tuple[Jacobian, Jacobian]:
    zero = _hidden_curvature(*primals)
    rows, values = lax.stop_gradient(primals)
    change = tangents[1]
    if isinstance(change, SymbolicZero) or (unseen := rows.at(values).curvature_unseen()) is None:
        return zero, zero
    return zero, unseen @ change


_hidden_curvature.defjvp(_hidden_curvature_jvp, symbolic_zeros=True)
