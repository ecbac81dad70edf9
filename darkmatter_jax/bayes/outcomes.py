"""What an exact likelihood expects of one more period, from a user's list of its outcomes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from darkmatter_jax.estimators.mle import LogDensity
from darkmatter_jax.inputs.advice import call_with_advice
from darkmatter_jax.inputs.checks import require
from darkmatter_jax.inputs.parameters import Layout, Params
from darkmatter_jax.runtime.tracing import Program, trace

Outcomes = Callable[[Params], tuple[Any, Any]]
"""``outcomes(params)``: one period's outcomes at those parameters, laid out like data, and their probabilities."""

NO_OUTCOMES = (
    "An exact likelihood does not say how to draw further rows. Give `outcomes`, a function from parameters to one "
    "period's outcomes and their probabilities, such as quadrature nodes and weights."
)


def trace_outcomes(outcomes: Outcomes, log_density: LogDensity, layout: Layout) -> Program:
    """A program from two sets of parameters to the outcomes' probabilities at one and log-densities at the other."""
    if not callable(outcomes):
        raise TypeError(NO_OUTCOMES)
    count = len(layout.shapes)

    def both(leaves: list[Array], _: list[Array]) -> list[Array]:
        nodes, probabilities = outcomes(layout.structure(leaves[:count]))
        probabilities = jnp.asarray(probabilities, float)
        log_densities = log_density(layout.structure(leaves[count:]), nodes)
        require(
            probabilities.shape == log_densities.shape,
            "`outcomes` must return (nodes, probabilities), with one probability for each row of the nodes.",
        )
        return [probabilities, log_densities]

    return call_with_advice(lambda: trace(both, [*layout.shapes, *layout.shapes]), layout)
