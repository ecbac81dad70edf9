"""The Hansen-Jagannathan distance: the length of the pricing errors under a given weight, and its test."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from darkmatter_jax.covariance import LongRunCovariance
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.limits.law import Law
from darkmatter_jax.moments.identification import Projection
from darkmatter_jax.numerics.linalg import gram_spectrum, whitener
from darkmatter_jax.shapes import Code, Scalar
from darkmatter_jax.status import first_failure, nan_unless

_NODES, _MASSES = np.polynomial.hermite_e.hermegauss(5)


class DistanceTest(HypothesisTest):
    """The test of n ḡ'Wḡ, which is a weighted sum of χ²₁ variables if the model holds.

    Attributes:
        weights: The nonzero eigenvalues of [W − WG(G'WG)⁻¹G'W]S.
    """

    weights: Float[Array, " df"]

    def _tail(self, statistic: Array) -> Array:
        law = Law(jnp.zeros(self.statistic.shape), jnp.nan_to_num(self.weights), "the distance")
        return nan_unless(jnp.isfinite(statistic), law.sf(jnp.nan_to_num(statistic)))

    @property
    def chi2_pvalue(self) -> Array:
        """The large-sample p-value, as Jagannathan and Wang give it."""
        return self._tail(self.statistic) if self.df else self.statistic * jnp.nan

    @property
    def pvalue(self) -> Array:
        """The p-value that allows for the noise in the sum of the weights, which is nearly a scaled χ²."""
        if not self.df:
            return self.chi2_pvalue
        terms = self.weights.sum(axis=-1) ** 2 / jnp.sum(self.weights**2, axis=-1)
        variance = 2 / (9 * self.covariance_df * terms)
        scales = jnp.maximum(1 - variance + jnp.multiply.outer(jnp.asarray(_NODES), jnp.sqrt(variance)), 0) ** 3
        return jnp.tensordot(_MASSES / _MASSES.sum(), self._tail(self.statistic * scales), 1)


def distance_test(statistic: Scalar, projection: Projection, estimate: LongRunCovariance, status: Code) -> DistanceTest:
    """The test after a fit with the weight of this projection."""
    moments, parameters = projection.images.shape
    status = first_failure((status != 0, status), (True, estimate.status_as_weight))
    root = whitener(estimate.matrix) @ estimate.matrix
    weights = gram_spectrum(root @ projection.remainder.T)[0][parameters:]
    plain = HypothesisTest.of("HJ", "the distance is zero", statistic, moments - parameters, estimate.df, status)
    return DistanceTest(**vars(plain), weights=weights)
