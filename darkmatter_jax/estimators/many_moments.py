"""What many moments do to GMM in a short sample, beyond what its influences show."""

import jax
import jax.numpy as jnp

from darkmatter_jax.moments.identification import Projection
from darkmatter_jax.moments.source import Sampling, Source
from darkmatter_jax.numerics.linalg import gram_spectrum
from darkmatter_jax.shapes import Point, Scalar

_BIAS_ROUNDS = 3


def gmm_bias(source: Source, point: Point, projection: Projection) -> Point:
    """The bias that comes from the correlation of G with ḡ, which grows with the moments (Newey and Smith 2004)."""
    remainder = projection.remainder
    pull = jax.grad(lambda point: jnp.sum((remainder @ source.covariance(point).matrix) * remainder) / 2)

    def improve(_: int, bias: Point) -> Point:
        # The bias hides part of that correlation, so it is measured again at the corrected estimate.
        found = -projection.spread @ (pull(point - bias) @ projection.spread) / source.size
        return jnp.where(jnp.isfinite(found).all(), found, bias)

    return jax.lax.fori_loop(0, _BIAS_ROUNDS, improve, jnp.zeros_like(point))


def at_least_efficient(
    sampling: Sampling, source: Source, point: Point, projection: Projection, df: Scalar
) -> Sampling:
    """Raise the covariance, in any direction that needs it, to that of a true model with normal moments.

    A long-run variance of the influences alone is far noisier than one that draws on the filter of every moment.
    """
    inflation = (df / jnp.maximum(df - (len(projection.root) - len(point)), 1)) ** 2
    standardise = projection.images.T @ projection.root @ source.jacobian(point)
    squares, directions = gram_spectrum(source.size * standardise @ sampling.covariance @ standardise.T)
    shortfall = jnp.maximum(inflation - jnp.sqrt(squares + 1e-300), 0) / source.size
    loadings = projection.spread @ directions
    return sampling._replace(covariance=sampling.covariance + (loadings * shortfall) @ loadings.T)
