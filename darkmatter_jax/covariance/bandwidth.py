"""Bandwidths chosen from the data.

A prewhitened series has lost its first row. Shapes cannot depend on that choice under ``jit``, so the row stays
as zeros and ``skipped`` is 1.
"""

import math

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.covariance.kernels import Kernel, autocovariances
from darkmatter_jax.covariance.rows import Rows


def ratio_or_zero(numerator: Array | int, denominator: Array) -> Array:
    """A ratio in which a constant column, with its 0/0, counts for nothing."""
    usable = denominator != 0
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), 0)


def lag(series: Array) -> Array:
    """A (k, n) series one period earlier, starting from zero."""
    return jnp.pad(series[:, :-1], ((0, 0), (1, 0)))


def _from_alpha(alpha: Array, rows: Array | int, kernel: Kernel) -> Array:
    return kernel.scale * jnp.maximum(alpha * rows, 1e-100) ** (1 / (2 * kernel.order + 1))


def andrews(
    series: Array, column_weights: Array | None, skipped: Array | int, kernel: Kernel, sample: Rows | None = None
) -> Array:
    """Andrews' (1991) plug-in, from an AR(1) with an intercept for each row of a (k, n) series."""
    sample = sample or Rows(series.shape[1])
    pairs = sample.count - 1 - skipped
    first = jnp.where(skipped, series[:, sample.first + 1], series[:, sample.first])
    last = series[:, sample.last]
    total, squares = series.sum(axis=1), jnp.sum(series**2, axis=1)
    past, present = total - last, total - first
    past_squares = squares - last**2 - past**2 / pairs
    present_squares = squares - first**2 - present**2 / pairs
    cross = jnp.sum(series * lag(series), axis=1) - past * present / pairs

    root = ratio_or_zero(cross, past_squares)
    variance = present_squares - root * cross
    if column_weights is None:
        importance = ratio_or_zero(variance, squares) ** 2
    else:
        importance = column_weights * ratio_or_zero(variance, jnp.max(squares)) ** 2
    level = ratio_or_zero(importance, (1 - root) ** 4)
    curvature = ratio_or_zero(4 * root**2, (1 - root) ** 4 if kernel.order == 2 else (1 - root**2) ** 2)
    return _from_alpha(ratio_or_zero(level @ curvature, level.sum()), pairs + 1, kernel)


def newey_west(
    series: Array, column_weights: Array | None, skipped: Array | int, kernel: Kernel, sample: Rows
) -> Array:
    """Newey and West's (1994) plug-in, from the first autocovariances of a weighted sum of the series."""
    rows = series.shape[1]
    if column_weights is None:
        squares = jnp.sum(series**2, axis=1)
        column_weights = jnp.where(squares > 0, squares, 1) ** -0.5
    most = math.floor(4 * (rows / 100) ** kernel.pilot_rate)
    pilot = jnp.where(skipped, 3, 4) * (sample.span / 100) ** kernel.pilot_rate
    lags = jnp.arange(most + 1)
    products = jnp.where(lags <= pilot, autocovariances(column_weights[None] @ series, most + 1)[0], 0)
    level = 2 * products.sum() - products[0]
    return _from_alpha(ratio_or_zero(2 * lags**kernel.order @ products, level) ** 2, sample.count, kernel)


RULES = {"andrews": andrews, "newey-west": newey_west}
