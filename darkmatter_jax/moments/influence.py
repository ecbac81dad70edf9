"""An estimate as a function of the sample. Its derivative in a row's weight is that row's influence.

The variance of the influences assumes neither that the model is true nor that G and S are known.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.covariance import Clustered
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Source
from darkmatter_jax.numerics.linalg import inverse, singular_factors
from darkmatter_jax.shapes import ParameterMask, ParameterMatrix

Root = Float[Array, " unknowns"]

_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


def linearised[S: Source](equations: Callable[[Root, S], Root], root: Root, source: S) -> Callable[[S], Root]:
    """The root of some equations in any source near this one, by one Newton step."""
    value, slopes = source.moments.derivatives(lambda root: equations(root, source), root)
    sizes = lax.stop_gradient(jnp.abs(slopes).max(axis=0))
    step = inverse(slopes.T / sizes[:, None]) / sizes
    return lambda other: root - step @ (equations(root, other) - value)


def resting_on_one_group(
    rows: Rows, share: Callable[[Rows], ParameterMatrix], spread: ParameterMatrix
) -> ParameterMask:
    """The parameters that could not be estimated without some one row or cluster.

    Such a group is fitted exactly, so its noise never shows and a sandwich would call it zero. Turn each group's weight
    through an angle of its own: only a direction that a single group carries keeps its length.

    Args:
        share: The slope of the estimating equations in reweighted rows, in coordinates in which it is now the identity.
        spread: The map from those coordinates to the parameters.
    """
    groups = rows.estimator.codes if isinstance(rows.estimator, Clustered) else np.arange(rows.signature.rows)
    angles = _GOLDEN_ANGLE * groups

    def squared(turned: Array) -> ParameterMatrix:
        # Added to the weights, so that they stay positive.
        weights = rows.counts * (2 + turned)
        part = share(rows.weighted(weights)) * weights.sum() / rows.size - 2 * jnp.eye(len(spread))
        return part @ part

    lengths = jax.vmap(squared)(jnp.stack([jnp.cos(angles), jnp.sin(angles)])).sum(axis=0)
    _, gaps, directions = singular_factors(jnp.nan_to_num(lax.stop_gradient(lengths)) - jnp.eye(len(spread)))
    loadings = (spread @ directions.T) ** 2
    return loadings @ (gaps < 1e-9) > 1e-10 * loadings.sum(axis=1)
