"""The VAR(1) filter of Andrews and Monahan (1992), with its form chosen by BIC."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from darkmatter_jax.covariance.bandwidth import lag, ratio_or_zero
from darkmatter_jax.covariance.rows import Rows
from darkmatter_jax.numerics.linalg import inverse, is_definite, whitener

NONE, DIAGONAL, FULL = range(3)
# The norm of A to the power 2^48 gives the spectral radius to about 1e-13.
_SQUARINGS = 48


class Filter(NamedTuple):
    """A fitted filter u_t = A u_{t−1} + v_t."""

    matrix: Array
    series: Array  # u, with each row scaled for its weight as the residuals are
    residuals: Array  # (k, n); the first row in time is zero unless the form is NONE
    form: Array
    capped: Array
    definite: Array  # whether the series' columns are linearly independent

    def recoloured(self) -> Array:
        """Residuals with the series' long-run covariance. Recolouring rows keeps the digits of collinear columns."""
        return inverse(jnp.eye(len(self.matrix)) - self.matrix) @ self.residuals


def _square(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    """Advance the bound ‖A^N‖^(1/N) on the spectral radius from N = 2^(count − 1) to 2^count, in logs."""
    power, log_bound = state
    norm = jnp.sqrt(jnp.maximum(jnp.sum(power**2), 1e-300))
    return (power / norm) @ (power / norm), log_bound + jnp.log(norm) * 0.5**count


@jax.custom_jvp
def _log_radius_above(matrix: Array, log_cap: Array) -> Array:
    """How far the log spectral radius exceeds the cap, or 0. Squaring stands in for ``eigvals``, which GPUs lack."""

    def undecided(search: tuple[Array, tuple[Array, Array]]) -> Array:
        count, (_, log_bound) = search
        return (count == 0) | ((count < _SQUARINGS) & (log_bound > log_cap))

    start = jnp.int32(0), (matrix, jnp.zeros(()))
    _, (_, log_bound) = lax.while_loop(undecided, lambda search: (search[0] + 1, _square(*search)), start)
    return jnp.maximum(log_bound - log_cap, 0)


def _smooth_log_radius(matrix: Array) -> Array:
    """The same limit, in a form whose derivative is right: the loop has a fixed length, and it ends on invariants.

    For a complex pair of roots the norm of a power oscillates with their angle, but their product does not.
    """
    power, log_bound = lax.fori_loop(0, _SQUARINGS, _square, (matrix, jnp.zeros(())))
    root_squared = jnp.trace(power) ** 2
    pair = jnp.abs(root_squared - jnp.sum(power * power.T))
    return log_bound + jnp.log(jnp.where(pair > 1e-12, pair, root_squared)) / 2 * 0.5**_SQUARINGS


@_log_radius_above.defjvp
def _log_radius_above_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    excess = _log_radius_above(*primals)
    matrix = jnp.where(excess > 0, primals[0], jnp.eye(len(primals[0])))
    _, change = jax.jvp(_smooth_log_radius, [matrix], [tangents[0]])
    return excess, jnp.where(excess > 0, change, 0)


def _form_by_bic(residual_products: Array, whole: Array, sample: Rows, can_be_full: Array) -> tuple[Array, Array]:
    """The best of NONE, DIAGONAL and FULL, given the products of their residuals, and whether ``whole`` is definite."""
    size = len(whole)
    pairs = sample.count - 1
    variances = jnp.diag(residual_products[DIAGONAL])
    # A determinant counts every direction alike. Without the ridge, the tiny remainder of a near identity would buy a
    # full filter, whose noise then spoils all the other directions of a short sample.
    ridge = jnp.diag(jnp.where(variances > 0, variances * size / pairs, 1))
    whiteners = jax.vmap(whitener)(jnp.concatenate([residual_products + ridge, whole[None]]))
    log_determinants = -2 * jnp.log(jnp.diagonal(whiteners[:-1], axis1=1, axis2=2)).sum(axis=1)
    criteria = pairs * log_determinants + jnp.log(pairs) * jnp.array([0, size, size**2])
    # With too few rows the full filter's residuals are singular by construction.
    full = can_be_full & (size > 1) & (sample.span > 2 * size + 2) & (criteria[FULL] < criteria[:FULL].min())
    form = jnp.where(full, FULL, jnp.where(criteria[DIAGONAL] < criteria[NONE], DIAGONAL, NONE))
    return form.astype(jnp.int32), is_definite(whole, whiteners[-1])


def _products(series: Array, sample: Rows) -> tuple[Array, Array]:
    """Σ w_t u_{t−1} u_{t−1}' and Σ w_t u_t u_{t−1}', for a series that is zero in the rows that do not count."""
    weighted = sample.weighted(lag(series))
    return lag(series) @ weighted.T, series @ weighted.T


def filter_residuals(series: Array, sample: Rows, matrix: Array, form: Array) -> Array:
    return sample.scaled(jnp.where(sample.has_past | (form == NONE), series - matrix @ lag(series), 0))


def fit_filter(series: Array, sample: Rows, *, choose: bool, chosen: Array | None = None) -> Filter:
    """Fit the filter to a standardised (k, n) series by least squares: the full one, or the one that BIC prefers."""
    past, cross = _products(series, sample)
    white = whitener(past)
    definite = is_definite(past, white)
    explained = cross @ white.T
    matrix = explained @ white
    form = jnp.int32(FULL)

    if choose:
        if sample.weights is None:
            whole = past + jnp.outer(series[:, -1], series[:, -1])
        else:
            whole = sample.weighted(series) @ series.T
        present = whole - jnp.outer(sample.weighted(series)[:, sample.first], series[:, sample.first])
        roots = ratio_or_zero(jnp.diag(cross), jnp.diag(past))
        after_diagonal = present - cross * roots - (cross * roots).T + past * jnp.outer(roots, roots)
        products = jnp.stack([present, after_diagonal, present - explained @ explained.T])
        # Columns that differ only in the last row are independent, though no full filter can be fitted to them.
        form, definite = _form_by_bic(*lax.stop_gradient((products, whole)), sample, definite)
        form = form if chosen is None else jnp.where(chosen < 0, form, chosen)
        matrix = jnp.where(form == FULL, matrix, jnp.diag(jnp.where(form == DIAGONAL, roots, 0)))

    # The customary cap of 0.97 would understate the covariance of interest rates and price ratios many times over.
    excess = _log_radius_above(matrix, jnp.log1p(jnp.asarray(-1 / sample.span, float)))
    matrix = matrix * jnp.exp(-excess)
    return Filter(
        matrix, sample.scaled(series), filter_residuals(series, sample, matrix, form), form, excess > 0, definite
    )


def refit_filter(series: Array, sample: Rows, earlier: Array, form: Array, capped: Array, definite: Array) -> Filter:
    """Fit a filter of an earlier one's form. If that one was capped its matrix is kept, since no data set its root."""
    past, cross = _products(series, sample)
    identity = jnp.eye(len(series))
    free = (form == FULL) | (identity > 0)
    white = whitener(jnp.where(free, past, 0) + identity * (past == 0))
    matrix = jnp.where(free & (form != NONE), cross, 0) @ white.T @ white
    matrix = jnp.where(capped, earlier, matrix)
    return Filter(matrix, sample.scaled(series), filter_residuals(series, sample, matrix, form), form, capped, definite)


def no_filter(series: Array, sample: Rows) -> Filter:
    """The filter that leaves a series as it is."""
    scaled = sample.scaled(series)
    return Filter(jnp.zeros((len(series),) * 2), scaled, scaled, jnp.int32(NONE), jnp.array(False), jnp.array(True))
