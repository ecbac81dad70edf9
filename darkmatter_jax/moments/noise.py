"""Whether the slopes of simulated moments stand out from the noise of the simulation."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.numerics.linalg import gram_root, gram_spectrum, whitener
from darkmatter_jax.shapes import MomentMatrix, ParameterMask

# A slope that is within this many Monte Carlo errors of zero may be noise alone.
_SIGNAL_TO_NOISE = 4


def lost_in_noise(
    jacobians: Float[Array, "groups moments parameters"], covariance: MomentMatrix, signature: Signature
) -> ParameterMask:
    """The parameters of any combination whose slope is mostly noise: θ in the baseline, or ψ in the restrictions.

    The Jacobians are those of independent groups of simulations. In the result, θ comes first.
    """
    count = len(jacobians)
    size = len(signature.theta)
    split = signature.baseline_moments
    whitened = whitener(covariance) @ jacobians[..., signature.theta_first]
    own = block_diag(jnp.ones((split, size)), jnp.ones((len(covariance) - split, len(signature.free) - size)))
    signal = (own * whitened).mean(axis=0)
    _, spread = gram_root(signal)
    noise = (own * whitened - signal).reshape(-1, len(spread)) @ spread / np.sqrt(count * (count - 1))
    variances, vectors = gram_spectrum(jnp.nan_to_num(noise, posinf=0, neginf=0))
    loadings = jnp.abs(spread @ vectors[:, -1]) * jnp.linalg.norm(signal, axis=0)
    return (variances[-1] > _SIGNAL_TO_NOISE**-2) & (loadings > 0.1 * loadings.max())
