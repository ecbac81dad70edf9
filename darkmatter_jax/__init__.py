"""How fragile is an asset pricing model? The dark matter measure of Chen, Dou and Kogan, on JAX.

Importing the package turns on JAX's 64-bit mode. It starts no backend and changes nothing else.
"""

import jax

jax.config.update("jax_enable_x64", True)

from darkmatter_jax import limits, models, plots, solvers
from darkmatter_jax.bayes.abc import ApproximatePosterior, abc_posterior
from darkmatter_jax.bayes.posterior import posterior
from darkmatter_jax.bayes.priors import Jeffreys
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.calibration.least_fragile import least_fragile
from darkmatter_jax.covariance import HAC, Clustered, LongRunCovariance, Robust, long_run_covariance
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gel import gel
from darkmatter_jax.estimators.gmm import gmm
from darkmatter_jax.estimators.log_likelihood import log_likelihood
from darkmatter_jax.estimators.mle import mle, score
from darkmatter_jax.estimators.multistart import Minima, multistart
from darkmatter_jax.finite_sample.chernoff import Chernoff, chernoff, chernoff_ratio
from darkmatter_jax.finite_sample.effective_sample import EffectiveSample, effective_sample
from darkmatter_jax.finite_sample.kl_divergence import kl_divergence
from darkmatter_jax.finite_sample.marginal import MonteCarloEstimate
from darkmatter_jax.finite_sample.mutual_information import mutual_information
from darkmatter_jax.finite_sample.overfitting import overfitting
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.confidence_sets import ConfidenceSet, confidence_set
from darkmatter_jax.inference.fragility_interval import FragilityInterval, fragility_interval
from darkmatter_jax.inference.influence import Influence, influence
from darkmatter_jax.inference.moment_tests import c_test, k_test, s_test
from darkmatter_jax.inference.statistics_table import StatisticsTable, statistics_table
from darkmatter_jax.measure.fragility import fragility, population_fragility
from darkmatter_jax.measure.from_information import fragility_from_information
from darkmatter_jax.measure.information import Information, information
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.simulated import simulated_fragility
from darkmatter_jax.moments.model import Model
from darkmatter_jax.moments.simulated import SimulatedModel
from darkmatter_jax.moments.targets import Targets
from darkmatter_jax.out_of_sample.holdout import Holdout, holdout
from darkmatter_jax.out_of_sample.windows import Windows, windows
from darkmatter_jax.status import EstimationError, Status
from darkmatter_jax.sweeps.result import Sweep
from darkmatter_jax.sweeps.sweep import load_sweep, sweep
from darkmatter_jax.tables import Comparison, FragilityComparison, side_by_side
from darkmatter_jax.tilting.exponential import Tilt
from darkmatter_jax.tilting.tilt import tilt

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
    "Holdout",
    "HypothesisTest",
    "Influence",
    "Information",
    "Jeffreys",
    "LongRunCovariance",
    "Minima",
    "Model",
    "MonteCarloEstimate",
    "Posterior",
    "Robust",
    "SimulatedModel",
    "StatisticsTable",
    "Status",
    "Sweep",
    "Targets",
    "Tilt",
    "Windows",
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
    "holdout",
    "influence",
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
    "solvers",
    "statistics_table",
    "sweep",
    "tilt",
    "windows",
]
