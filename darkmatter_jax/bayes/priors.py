"""A user's prior, traced and checked, and Jeffreys' prior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.outcomes import Outcomes
from darkmatter_jax.estimators.mle import LogDensity, score
from darkmatter_jax.inputs.checks import listing, require
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.moments.functions import Function, trace_function
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.linalg import gram_root
from darkmatter_jax.status import is_traced


class Jeffreys(NamedTuple):
    """Jeffreys' prior, the root of the determinant of the information, cut off at the bounds.

    For moments, the information is G'S⁻¹G under the tilted weights at each parameter value.

    Args:
        outcomes: For an exact likelihood, a function from parameters to ``(nodes, weights)``: the outcomes of one
            period at those parameters, laid out like data, and their probabilities.
    """

    outcomes: Outcomes | None = None


LogPrior = Callable[[Params], Any] | Jeffreys | None
"""``log_prior(params)``, up to a constant; ``Jeffreys()``; or None for a flat prior."""


def half_log_determinant(design: Array) -> Array:
    """ln √det(Z'Z)."""
    return jnp.log(jnp.abs(jnp.diag(gram_root(design)[0]))).sum()


def _exact_jeffreys(outcomes: Outcomes, log_density: LogDensity, names: tuple[str, ...]) -> Callable[[Params], Array]:
    def log_prior(params: Params) -> Array:
        nodes, weights = outcomes(params)
        scores = jnp.stack(list(score(log_density, names)(params, nodes).values()), axis=1)
        return half_log_determinant(scores * jnp.sqrt(jnp.asarray(weights))[:, None])

    return log_prior


def trace_prior(log_prior: LogPrior, problem: Problem[Rows], log_density: LogDensity | None) -> Function | None:
    """The prior as a traced function. It is None if it is flat, or is Jeffreys' for moments."""
    names = problem.signature.free_names
    if isinstance(log_prior, Jeffreys):
        if not is_traced(widths := problem.high - problem.low):
            open_ended = listing(np.array(names)[~np.isfinite(np.asarray(widths))].tolist())
            require(not open_ended, f"Jeffreys' prior is seldom proper. Give {open_ended} both `bounds`.")
        require(
            (log_prior.outcomes is None) == (log_density is None),
            "An exact likelihood's information is an expectation, so it needs dm.Jeffreys(outcomes). Moments take "
            "dm.Jeffreys() alone.",
        )
        outcomes = log_prior.outcomes
        log_prior = _exact_jeffreys(outcomes, log_density, names) if outcomes and log_density else None
    if log_prior is None:
        return None
    if not callable(log_prior):
        raise TypeError(f"`log_prior` must be a function of the parameters, or dm.Jeffreys(), but is {log_prior!r}.")
    prior = trace_function(log_prior, problem.signature.layout)
    require(len(prior.names) == 1, f"`log_prior` returned {len(prior.names)} values. Return their sum.")
    return prior
