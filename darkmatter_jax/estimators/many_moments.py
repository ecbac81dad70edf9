"""What many moments do to GMM in a short sample, beyond what its influences show."""

import jax
import jax.numpy as jnp

from darkmatter_jax.moments.identification import Projection
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Sampling, Source
from darkmatter_jax.numerics.linalg import gram_spectrum
from darkmatter_jax.shapes import Point, Scalar


def with_noise_in_jacobian(sampling: Sampling, rows: Rows, point: Point, projection: Projection) -> Sampling:
    """Allow for the sampling noise in G, which biases the estimate and passes for information.

    The bias comes from the correlation of G with ḡ (Newey and Smith 2004). If noise makes a share B of the
    information, it hides that share of the bias and of the standard error.
    """
    remainder = projection.remainder
    pull = jax.grad(lambda point: jnp.sum((remainder @ rows.covariance(point).matrix) * remainder) / 2)(point)
    bias = projection.spread @ (pull @ projection.spread) / rows.size

    moments, parameters = projection.images.shape
    noise = projection.noise(rows, point) * (1 - parameters / moments) / rows.size
    share = projection.spread @ noise @ projection.standardiser(rows.jacobian(point))
    # The start of the series for (1 − B)⁻¹ stays finite where identification is so weak that B passes 1.
    widen = (jnp.eye(parameters) + share) @ (jnp.eye(parameters) + share @ share)
    return sampling._replace(covariance=widen @ (sampling.covariance + jnp.outer(bias, bias)) @ widen.T)


def at_least_efficient(
    sampling: Sampling, source: Source, point: Point, projection: Projection, df: Scalar
) -> Sampling:
    """Raise the covariance, in any direction that needs it, to that of a true model with normal moments.

    A long-run variance of the influences alone is far noisier than one that draws on the filter of every moment.
    """
    inflation = (df / jnp.maximum(df - (len(projection.root) - len(point)), 1)) ** 2
    standardise = projection.standardiser(source.jacobian(point))
    squares, directions = gram_spectrum(source.size * standardise @ sampling.covariance @ standardise.T)
    shortfall = jnp.maximum(inflation - jnp.sqrt(squares + 1e-300), 0) / source.size
    loadings = projection.spread @ directions
    return sampling._replace(covariance=sampling.covariance + (loadings * shortfall) @ loadings.T)
