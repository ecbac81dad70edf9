"""What the spread among independent paths says of their pooled fragility: whether it means anything."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.checks import listing
from darkmatter_jax.moments.noise import lost_in_noise
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.status import Status, first_failure


class Doubts(NamedTuple):
    """Reasons to refuse a simulation whose G and S look sound."""

    repeated: Array  # by moment: whether every path gave it the same values
    too_short: Array
    lost_in_noise: Array  # by free parameter

    @property
    def status(self) -> Array:
        return first_failure(
            (self.repeated.any(), Status.INVALID_INPUT),
            (self.too_short, Status.TOO_FEW_SIMULATIONS),
            (self.lost_in_noise.any(), Status.NOT_IDENTIFIED),
        )

    def explain(self, signature: Signature) -> str:
        """The first reason, in words."""
        if self.repeated.any():
            return (
                f"Moments {listing(np.compress(self.repeated, signature.moment_names).tolist())} are the same on every "
                "path. Draw every shock from the `key` that `simulate` is given, with jax.random and not NumPy."
            )
        if self.too_short:
            return (
                f"The moments' memory is too long for paths of {signature.rows:,} periods to show their long-run "
                "covariance. Raise `periods`, and check that the moments are stationary."
            )
        lost = np.compress(self.lost_in_noise, signature.theta_names + signature.nuisance_names).tolist()
        return (
            f"The moments' slope in {listing(lost)} cannot be told from simulation noise, so the population may not "
            "identify it. Raise `paths` or `periods`, or list it in `fixed`."
        )


def doubts_about(marks: Array, jacobians: Array, covariance: Array, too_short: Array, signature: Signature) -> Doubts:
    """Judge the paths' Jacobians and ``marks``, a few numbers from each moment's values, given the pooled S."""
    repeated = jnp.all((marks - marks[0]) ** 2 < 1e-20 * jnp.diag(covariance), axis=(0, 1))
    return Doubts(repeated, too_short, lost_in_noise(jacobians, covariance, signature))
