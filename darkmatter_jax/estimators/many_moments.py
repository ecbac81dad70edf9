"""What many moments do to GMM in a short sample, beyond what its influences show."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from darkmatter_jax.covariance import HAC
from darkmatter_jax.moments.identification import Projection
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Sampling
from darkmatter_jax.numerics.linalg import gram_spectrum
from darkmatter_jax.shapes import Point


def with_noise_in_jacobian(sampling: Sampling, rows: Rows, point: Point, projection: Projection) -> Sampling:
    """Allow for the sampling noise in G, which biases the estimate and passes for information.

    The bias comes from the correlation of G with ḡ (Newey and Smith 2004). If noise makes a share B of the
    information, it hides that share of the bias and of the standard error.
    """
    remainder = projection.remainder
    pull = jax.grad(lambda point: jnp.sum((remainder @ rows.covariance(point).matrix) * remainder) / 2)(point)
    bias = projection.spread @ (pull @ projection.spread) / rows.size

    # Noise within the span of G only rescales the estimate's error, however large its units make it.
    noise = projection._replace(root=remainder).noise(rows, point) / rows.size
    share = projection.spread @ noise @ projection.standardiser(rows.jacobian(point))
    # The start of the series for (1 − B)⁻¹ stays finite where identification is so weak that B passes 1.
    widen = (jnp.eye(len(point)) + share) @ (jnp.eye(len(point)) + share @ share)
    return sampling._replace(covariance=widen @ (sampling.covariance + jnp.outer(bias, bias)) @ widen.T)


def after_efficient_fit(
    textbook: Sampling, rows: Rows, point: Point, projection: Projection, estimate: Callable[[Rows], Point]
) -> Sampling:
    """The covariance of the influences, when the weight was estimated on the same rows.

    The textbook's term draws on the filter of every moment, which is far steadier than any long-run variance of the
    influences alone. So only what the influences add to it is estimated afresh.
    """
    moments, parameters = projection.images.shape
    both = jnp.concatenate([rows.influences(estimate), projection.sensitivity @ rows.series(point)])
    rough = rows.sampling_of(both, rough=True).covariance
    added = rough[:parameters, :parameters] - rough[parameters:, parameters:]
    # A parameter on a bound has no image, and so absorbs no moment.
    overidentifying = moments - jnp.sum(projection.images.any(axis=0))
    sampling = textbook._replace(covariance=textbook.covariance + added).after_weighting(textbook.df, overidentifying)
    if not isinstance(rows.estimator, HAC):
        return sampling

    # That addition is noisy, so no direction may fall below what a true model with normal moments would have.
    standardise = projection.standardiser(rows.jacobian(point))
    squares, directions = gram_spectrum(rows.size * standardise @ sampling.covariance @ standardise.T)
    variances = jnp.sqrt(jnp.maximum(squares, (textbook.df / sampling.df) ** 4)) / rows.size
    loadings = projection.spread @ directions
    return sampling._replace(covariance=(loadings * variances) @ loadings.T)
