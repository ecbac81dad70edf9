"""The rows that count, and how many times each."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.shapes import RowWeights, Scalar, Series


@dataclasses.dataclass(frozen=True)
class Rows:
    """So many rows with their weights. Without weights each counts once, and the methods cost nothing."""

    length: int
    weights: RowWeights | None = None

    @property
    def count(self) -> Scalar | int:
        """n, the sum of the weights."""
        return self.length if self.weights is None else self.weights.sum()

    @property
    def first(self) -> Array | int:
        """The position of the first row that counts."""
        return 0 if self.weights is None else jnp.argmax(self.weights > 0)

    @property
    def last(self) -> Array | int:
        """The position of the last row that counts."""
        return self.length - 1 - (0 if self.weights is None else jnp.argmax(self.weights[::-1] > 0))

    @property
    def span(self) -> Array | int:
        """The rows from the first to the last. Discrete choices read this, which a small change of weights leaves."""
        return self.last - self.first + 1

    @property
    def has_past(self) -> Array:
        """Which rows follow a row that counts."""
        return jnp.arange(self.length) > 0 if self.weights is None else jnp.pad(self.weights[:-1] > 0, (1, 0))

    def masked(self, series: Array) -> Array:
        """The series with zeros in the rows that do not count."""
        return series if self.weights is None else jnp.where(self.weights > 0, series, 0)

    def weighted(self, series: Series) -> Series:
        """Each row times its weight."""
        return series if self.weights is None else series * self.weights

    def scaled(self, series: Series) -> Series:
        """Each row times the root of its weight, so that a product of two rows has their geometric mean weight."""
        if self.weights is None:
            return series
        return series * self.masked(jnp.sqrt(jnp.where(self.weights > 0, self.weights, 1)))

    def mean(self, series: Series) -> Array:
        """The weighted mean of each column."""
        return series.mean(axis=1) if self.weights is None else series @ self.weights / self.count
