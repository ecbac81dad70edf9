"""The upward bias of the sample worst case, from the law of sample canonical correlations.

1 − 1/λ is the squared canonical correlation between the errors of the baseline's estimate and the restrictions. So the
angle z, with λ = cosh² z, is Fisher's transform: its variance hardly depends on λ, and it is 0 without dark matter.
Noise in S passes for correlation, and a maximum picks the luckiest direction. A Wishart matrix shows both.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.numerics.linalg import gram_spectrum, inverse
from darkmatter_jax.shapes import Scalar

Angles = Float[Array, " eigenvalues"]

_PAIRS_OF_DRAWS = 16
_ROUNDS = 8


def angle(eigenvalues: Array) -> Array:
    """Fisher's z."""
    return jnp.arcsinh(jnp.sqrt(jnp.maximum(eigenvalues - 1, 1e-30)))


def _bartlett_root(shocks: Array, df: Scalar) -> Array:
    """The triangular root of a standard Wishart matrix."""
    lengths = jnp.sqrt(jnp.maximum(df - np.arange(len(shocks)) - 0.5, 1)) + jnp.diag(shocks) / 2**0.5
    return jnp.triu(shocks, 1) + jnp.diag(jnp.maximum(lengths, 0.5))


def _mean_estimate(angles: Angles, restrictions: int, df: Scalar) -> Scalar:
    """The mean of the largest sample angle, when the true ones are these."""
    size = len(angles)
    rank = min(size, restrictions)
    shocks = np.random.default_rng(0).normal(size=(_PAIRS_OF_DRAWS, restrictions + 2 * size, size))

    def largest(shocks: Array) -> Scalar:
        noise, regressors, residuals = jnp.split(shocks, [restrictions, restrictions + size])
        signal = _bartlett_root(regressors[:rank, :rank], df) * jnp.sinh(angles[:rank])
        explained = noise.at[:rank, :rank].add(signal)
        return angle(1 + gram_spectrum(explained @ inverse(_bartlett_root(residuals, df - restrictions)))[0][-1])

    return jax.vmap(largest)(jnp.concatenate([shocks, -shocks])).mean()


def without_bias(estimates: Float[Array, " 2"], angles: Angles, restrictions: int, df: Scalar) -> Float[Array, " 2"]:
    """The true largest angles under which the sample's would average a low and a high estimate.

    The other angles are unknown. So the low end takes them to be as large as the sample's ``angles`` allow, which
    makes the bias largest, and the high end takes them to be zero.
    """
    others = jnp.stack([angles, jnp.zeros_like(angles)]).at[:, 0].set(jnp.inf)
    dfs = jnp.maximum(df * jnp.array([0.8, 1.5]), restrictions + len(angles) + 2)

    def improve(_: int, truths: Array) -> Array:
        means = jax.vmap(_mean_estimate, (0, None, 0))(jnp.minimum(others, truths[:, None]), restrictions, dfs)
        return jnp.maximum(truths + estimates - means, 0)

    # Each end is approached from outside, so that stopping early only widens the interval.
    return lax.fori_loop(0, _ROUNDS, improve, estimates * jnp.array([0, 1]))
