"""Draws of X = Σ wᵢ χ²₁, two terms from each 64-bit random word."""

import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.numerics.normals import chi2_pairs


def weighted_draws(key: Array, weights: Array, count: int) -> Array:
    """``count`` draws for each row of (batch, D) weights, all rows from the same χ² variates."""
    pairs = -(-weights.shape[1] // 2)
    first, second = chi2_pairs(jax.random.bits(key, (pairs, count), jnp.uint64))
    weights = jnp.pad(weights, ((0, 0), (0, 2 * pairs - weights.shape[1])))
    if len(weights) == 1:
        # Two matrix products would each work out the variates again, which only a batch of laws repays.
        return jnp.ones((1, pairs)) @ (weights.T[:pairs] * first + weights.T[pairs:] * second)
    return weights[:, :pairs] @ first + weights[:, pairs:] @ second
