"""The autoregressive filter g_t − Σ Φ_j g_{t−j}, which makes serially correlated moments fit for a tilt.

A tilt takes the variance of the rows for their long-run variance. A few lags cannot make that true of a slow component
or a long overlap. The filter then also takes a share of the sample mean from each row, as random-effects GLS does.
That leaves the rows' variance alone, and scales their mean until that variance is the right one for it.
"""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.covariance.base import Robust
from darkmatter_jax.covariance.horizon import flat_band
from darkmatter_jax.covariance.kernels import KERNELS, smoothed
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.inputs.checks import require, require_choice, require_count
from darkmatter_jax.inputs.size import require_entries
from darkmatter_jax.numerics.linalg import gram_spectrum, whitener
from darkmatter_jax.shapes import MomentMatrix, Series

Lags = int | Literal["auto"]
_MOST_AUTOMATIC_LAGS = 6


def _lags(series: Array, count: int) -> Array:
    """Lags 1 to ``count`` of a (k, n) series, stacked as (count × k, n), with zeros before the sample."""
    rows = series.shape[1]
    padded = jnp.pad(series, ((0, 0), (count, 0)))
    lagged = [padded[:, count - lag : count - lag + rows] for lag in range(1, count + 1)]
    return jnp.concatenate(lagged) if lagged else jnp.zeros((0, rows))


class Autoregression(eqx.Module):
    """Fitted coefficients [Φ₁ … Φ_L], of which those beyond ``order`` are zero.

    If correlation outlasts the lags, ``flat_band`` is the number of low frequencies that measured it, and each row
    loses ``mean_share`` times the mean. Otherwise both are zero, or None if no such correlation was looked for.
    """

    coefficients: Array
    order: Array
    diagonal: Array
    flat_band: Array | None = None
    mean_share: MomentMatrix | None = None

    def df(self, rows: int) -> Array:
        """The degrees of freedom of the filtered rows' variance, as an estimate of the long-run one."""
        plain = rows - self.order - 1.0
        return plain if self.flat_band is None else jnp.where(self.flat_band > 0, self.flat_band, plain)

    def kept(self, rows: int) -> Array:
        """Which rows have all their lags."""
        return jnp.arange(rows) >= self.order

    def __call__(self, series: Array) -> Array:
        """The filtered series. A row that lacks a lag becomes zero, which leaves a tilt's η as it is."""
        if not self.coefficients.size:
            return series
        residuals = series - self.coefficients @ _lags(series, self.coefficients.shape[1] // len(series))
        kept = self.kept(series.shape[1])
        if self.mean_share is not None:
            residuals -= (self.mean_share @ (residuals @ (kept / kept.sum())))[:, None]
        return jnp.where(kept, residuals, 0)

    def normalised(self, exponents: Array) -> tuple[Array, Array]:
        """From η'g: ln(n w) in the kept rows and 0 in the rest, and the kept rows' mean of exp(η'g) less 1."""
        kept = self.kept(len(exponents))
        excess = jnp.expm1(exponents).sum() / kept.sum()
        return jnp.where(kept, exponents - jnp.log1p(excess), 0), excess

    @property
    def gain(self) -> Array:
        """The filter's effect on a mean: I − Σ Φ_j, less any share of it."""
        size = len(self.coefficients)
        if not self.coefficients.size:
            return jnp.eye(size)
        gain = jnp.eye(size) - self.coefficients.reshape(size, -1, size).sum(axis=1)
        return gain if self.mean_share is None else gain - self.mean_share @ gain


def fewest_rows(size: int, order: int) -> int:
    """The rows that a full filter needs, to leave its residuals clear of singular."""
    return (2 * size + 1) * order + size + 1


def require_lags(lags: Any, rows: int, size: int) -> Lags:
    """The order of a filter that the sample is long enough for, or "auto"."""
    if isinstance(lags, str):
        require_choice("lags option", lags, ["auto"])
        return "auto"
    lags = require_count("lags", lags, 0)
    least = fewest_rows(size, lags)
    require(rows >= least, f"A filter with {lags} lags needs {least} rows. Use fewer lags.")
    return lags


def _nested_fits(past: Array, cross: Array, counts: np.ndarray) -> Array:
    """The least-squares coefficients on the first ``count`` regressors, for each count, from one factorisation."""
    white = whitener(past)
    return ((cross @ white.T) * (np.arange(len(past)) < counts[:, None, None])) @ white


def _with_mean_share(lagged: Autoregression, deviations: Series) -> Autoregression:
    """The filter with the share of the mean that the correlation left in its residuals calls for."""
    rows = deviations.shape[1]
    residuals = lagged(deviations)
    band = flat_band(residuals, Rows(rows)).frequencies
    band = jnp.where(band < rows, band, 0)
    window = KERNELS["quadratic-spectral"].weight(jnp.arange(rows) * jnp.where(band > 0, band, rows) / rows)
    variance = residuals @ residuals.T
    long_run = smoothed(residuals, window) @ residuals.T / (1 - (2 * window.sum() - 1) / rows)
    # Of the M with M S M' = variance, this one alone is unaffected by the order and the mixing of the columns.
    white = whitener(variance)
    root = variance @ white.T
    ratios, directions = gram_spectrum(whitener(long_run) @ root)
    share = root @ (directions * (1 - jnp.sqrt(ratios))) @ directions.T @ white
    # Callers skip a filter of order 0.
    order = jnp.maximum(lagged.order, band > 0)
    return Autoregression(lagged.coefficients, order, lagged.diagonal, band, jnp.where(band > 0, share, 0))


def fit_autoregression(series: Array, lags: Lags) -> Autoregression:
    """A full filter of a given order, or the order and form, diagonal or full, that BIC prefers."""
    size, rows = series.shape
    most = min(_MOST_AUTOMATIC_LAGS, int(rows ** (1 / 3)), (rows - size - 1) // 3) if lags == "auto" else lags
    if most == 0:
        return Autoregression(jnp.zeros((size, 0)), jnp.int32(0), jnp.array(False))
    stack = size * (most + 1)
    require_entries("The lagged moments or their products", (max(rows, stack), stack), "Give a smaller `lags`.")
    deviations = Robust().deviations(series)
    stacked = jnp.concatenate([deviations, _lags(deviations, most)])[:, most:]
    products = stacked @ stacked.T
    past, cross = products[size:, size:], products[:size, size:]
    if lags != "auto":
        return Autoregression(_nested_fits(past, cross, np.array([size * most]))[0], jnp.int32(most), jnp.array(False))

    own = np.arange(size)[:, None] + size * np.arange(most)
    each = jax.vmap(_nested_fits, (0, 0, None))(
        past[own[:, :, None], own[:, None]], cross[np.arange(size)[:, None], own][:, None], np.arange(most + 1)
    )
    candidates = jnp.einsum("iol,ij->oilj", each[:, :, 0], jnp.eye(size)).reshape(most + 1, size, -1)
    orders = np.arange(most + 1)
    counts = size * orders
    has_rows = [size > 1 and rows - most >= fewest_rows(size, order) for order in range(1, most + 1)]
    full = np.compress(has_rows, orders[1:])
    if len(full):
        width = size * int(full[-1])
        fits = _nested_fits(past[:width, :width], cross[:, :width], size * full)
        candidates = jnp.concatenate([candidates, jnp.pad(fits, ((0, 0), (0, 0), (0, size * most - width)))])
        orders, counts = np.append(orders, full), np.append(counts, size**2 * full)

    def log_determinant(coefficients: Array) -> Array:
        residual = jnp.concatenate([jnp.eye(size), -coefficients], axis=1)
        return -2 * jnp.log(jnp.diag(whitener(residual @ lax.stop_gradient(products) @ residual.T))).sum()

    criteria = (rows - most) * jax.vmap(log_determinant)(lax.stop_gradient(candidates)) + np.log(rows - most) * counts
    best = jnp.argmin(jnp.where(jnp.isfinite(criteria), criteria, jnp.inf))
    lagged = Autoregression(candidates[best], jnp.asarray(orders, jnp.int32)[best], best <= most)
    return _with_mean_share(lagged, deviations)
