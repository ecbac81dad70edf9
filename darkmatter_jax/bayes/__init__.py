"""Posteriors, and the finite-sample measures that the fragility is the limit of."""

from darkmatter_jax.bayes.approximate import ApproximatePosterior, abc_posterior
from darkmatter_jax.bayes.detection import Chernoff, chernoff, chernoff_ratio
from darkmatter_jax.bayes.divergence import kl_divergence
from darkmatter_jax.bayes.effective import EffectiveSample, effective_sample
from darkmatter_jax.bayes.marginal import MonteCarloEstimate
from darkmatter_jax.bayes.overfit import overfitting
from darkmatter_jax.bayes.predictive import mutual_information
from darkmatter_jax.bayes.priors import Jeffreys
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.sampling import posterior

__all__ = [
    "ApproximatePosterior",
    "Chernoff",
    "EffectiveSample",
    "Jeffreys",
    "MonteCarloEstimate",
    "Posterior",
    "abc_posterior",
    "chernoff",
    "chernoff_ratio",
    "effective_sample",
    "kl_divergence",
    "mutual_information",
    "overfitting",
    "posterior",
]
