"""Estimators and their tests. All share one solver, one result type, and the options ``bounds`` and ``fixed``."""

from darkmatter_jax.estimators.comparison import Comparison, FragilityComparison, side_by_side
from darkmatter_jax.estimators.confidence_sets import ConfidenceSet, confidence_set
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.likelihood import mle, score
from darkmatter_jax.estimators.minima import Minima, multistart
from darkmatter_jax.estimators.moment_tests import c_test, k_test, s_test
from darkmatter_jax.estimators.tilted import gel
from darkmatter_jax.estimators.weighted import gmm

__all__ = [
    "Comparison",
    "ConfidenceSet",
    "Fit",
    "FragilityComparison",
    "Minima",
    "c_test",
    "confidence_set",
    "gel",
    "gmm",
    "k_test",
    "mle",
    "multistart",
    "s_test",
    "score",
    "side_by_side",
]
