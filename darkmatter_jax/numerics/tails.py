"""Tail probabilities of the χ², F and noncentral χ² laws."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special
lazy from scipy.special import chdtrc, fdtrc, stdtrit

from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import is_traced, nan_unless


def _unless_traced(in_scipy: Callable[..., Any]) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Give plain numbers to SciPy, since each of JAX's special functions takes half a second to compile."""

    def decorate(in_jax: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(in_jax)
        def either(*arguments: Any) -> Array:
            if is_traced(arguments):
                return in_jax(*arguments)
            with np.errstate(all="ignore"):
                return jax.device_put(in_scipy(*map(np.asarray, arguments)))

        return either

    return decorate


@_unless_traced(lambda statistic, df: chdtrc(df, statistic))
@compiled
def chi2_tail(statistic: Array, df: float) -> Array:
    """P(χ²(df) > statistic)."""
    return special.gammaincc(df / 2, statistic / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _incomplete_beta(a: Array, b: float, x: Array) -> Array:
    return special.betainc(a, b, x)


@_incomplete_beta.defjvp
def _incomplete_beta_jvp(b: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    a, x = primals
    da, dx = tangents
    density = jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))
    # JAX has no derivative in the shape, which moves with a bandwidth chosen from the data.
    step = 1e-5 * a
    by_shape = (_incomplete_beta(a + step, b, x) - _incomplete_beta(a - step, b, x)) / (2 * step)
    return _incomplete_beta(a, b, x), by_shape * da + density * dx


def _f_tail(statistic: np.ndarray, df: np.ndarray, nu: np.ndarray) -> np.ndarray:
    left = nu - df + 1
    return np.where(np.isinf(nu), chdtrc(df, statistic), fdtrc(df, left, statistic * left / (nu * df)))


@_unless_traced(_f_tail)
@compiled_with_static(1)
def hotelling_tail(statistic: Array, df: int, covariance_df: Array) -> Array:
    """The tail of a quadratic form T whose covariance has ν degrees of freedom: T(ν−q+1)/(νq) ~ F(q, ν−q+1)."""
    exact = jnp.isinf(covariance_df)
    nu = jnp.where(exact, df, covariance_df)
    tail = _incomplete_beta((nu - df + 1) / 2, df / 2, nu / (nu + statistic))
    return jnp.where(exact, chi2_tail(statistic, df), jnp.where(nu > df - 1, tail, jnp.nan))


@compiled_with_static(1)
def noncentral_chi2_tail(threshold: Array, df: int, noncentrality: Array) -> Array:
    """P(χ²(df, noncentrality) > threshold), for a threshold in the body of the central law or its 1e-12 tail."""
    # The law is a Poisson mixture of central ones, and later terms lie wholly above such a threshold.
    terms = jnp.arange(df + 200.0)
    rate = jnp.maximum(noncentrality[..., None] / 2, 1e-300)
    weights = jnp.exp(terms * jnp.log(rate) - rate - special.gammaln(terms + 1))
    return 1 - jnp.sum(weights * special.gammainc(df / 2 + terms, threshold[..., None] / 2), axis=-1)


@_unless_traced(lambda level, df: -stdtrit(df, (1 - level) / 2))
@compiled
def student_critical_value(level: Array, df: Array) -> Array:
    """The c with P(|t(df)| ≤ c) = level."""

    def gap(log_square: Array) -> Array:
        return 1 - level - hotelling_tail(jnp.exp(log_square), 1, df)

    def search(gap: Callable[[Array], Array], start: Array) -> Array:
        return bisect(gap, start - 64, start + 64, rounds=53)

    start = jnp.zeros(jnp.broadcast_shapes(jnp.shape(level), jnp.shape(df)))
    log_square = lax.custom_root(gap, start, search, lambda line, y: y / line(jnp.ones_like(y)))
    return nan_unless((df > 0) & ~jnp.isnan(level), jnp.exp(log_square / 2))
