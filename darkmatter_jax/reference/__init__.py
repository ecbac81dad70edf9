"""A NumPy and SciPy twin of the numerical core, for checking results and as a yardstick for speed.

It shares no code with the JAX engine, and where there is a choice it uses another algorithm. It takes plain
float arrays and checks nothing.
"""

from darkmatter_jax.reference import bayes, limits
from darkmatter_jax.reference.covariance import LongRunCovariance, clustered, hac, robust
from darkmatter_jax.reference.estimators import Fit, exponential_tilting, gmm, mle
from darkmatter_jax.reference.measure import Fragility, fragility, fragility_from_information, jacobian, power_bound
from darkmatter_jax.reference.tilting import Tilt, log_likelihood, tilt

__all__ = [
    "Fit",
    "Fragility",
    "LongRunCovariance",
    "Tilt",
    "bayes",
    "clustered",
    "exponential_tilting",
    "fragility",
    "fragility_from_information",
    "gmm",
    "hac",
    "jacobian",
    "limits",
    "log_likelihood",
    "mle",
    "power_bound",
    "robust",
    "tilt",
]
