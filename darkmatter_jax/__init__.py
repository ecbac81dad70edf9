"""How fragile is an asset pricing model? The dark matter measure of Chen, Dou and Kogan, on JAX.

Importing the package turns on JAX's 64-bit mode. It starts no backend and changes nothing else.
"""

import jax

jax.config.update("jax_enable_x64", True)

from darkmatter_jax import limits, models, plots
from darkmatter_jax.bayes import (
    ApproximatePosterior,
    Chernoff,
    EffectiveSample,
    Jeffreys,
    MonteCarloEstimate,
    Posterior,
    abc_posterior,
    chernoff,
    chernoff_ratio,
    effective_sample,
    kl_divergence,
    mutual_information,
    overfitting,
    posterior,
)
from darkmatter_jax.covariance import HAC, Clustered, LongRunCovariance, Robust, long_run_covariance
from darkmatter_jax.estimators import (
    Comparison,
    ConfidenceSet,
    Fit,
    FragilityComparison,
    Minima,
    c_test,
    confidence_set,
    gel,
    gmm,
    k_test,
    mle,
    multistart,
    s_test,
    score,
    side_by_side,
)
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.model import Model
from darkmatter_jax.measure import (
    Fragility,
    FragilityInterval,
    Information,
    fragility,
    fragility_from_information,
    fragility_interval,
    information,
    population_fragility,
    simulated_fragility,
)
from darkmatter_jax.models import least_fragile
from darkmatter_jax.numerics.status import EstimationError, Status
from darkmatter_jax.sweeps import Sweep, load_sweep, sweep
from darkmatter_jax.tilting import Tilt, log_likelihood, tilt

__all__ = [
    "HAC",
    "ApproximatePosterior",
    "Chernoff",
    "Clustered",
    "Comparison",
    "ConfidenceSet",
    "EffectiveSample",
    "EstimationError",
    "Fit",
    "Fragility",
    "FragilityComparison",
    "FragilityInterval",
    "HypothesisTest",
    "Information",
    "Jeffreys",
    "LongRunCovariance",
    "Minima",
    "Model",
    "MonteCarloEstimate",
    "Posterior",
    "Robust",
    "Status",
    "Sweep",
    "Tilt",
    "abc_posterior",
    "c_test",
    "chernoff",
    "chernoff_ratio",
    "confidence_set",
    "effective_sample",
    "fragility",
    "fragility_from_information",
    "fragility_interval",
    "gel",
    "gmm",
    "information",
    "k_test",
    "kl_divergence",
    "least_fragile",
    "limits",
    "load_sweep",
    "log_likelihood",
    "long_run_covariance",
    "mle",
    "models",
    "multistart",
    "mutual_information",
    "overfitting",
    "plots",
    "population_fragility",
    "posterior",
    "s_test",
    "score",
    "side_by_side",
    "simulated_fragility",
    "sweep",
    "tilt",
]
