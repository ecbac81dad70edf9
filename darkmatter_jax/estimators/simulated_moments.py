"""GMM on a simulation: walk to the minimum, and fit the tangent there."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from darkmatter_jax.estimators.failures import explain_failure
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.walk import Walk, walk
from darkmatter_jax.inputs.checks import require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Values
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.simulation import SimulatedTangent, Simulation
from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.status import EstimationError, Status, has_failed

FitOn = Callable[[Problem[Any]], Fit]
"""The estimator's own fit of a problem."""


@compiled
def _first_root(estimator: Any, tangent: SimulatedTangent) -> jax.Array:
    return estimator.first_root(tangent)


@compiled
def ending(problem: Problem[SimulatedTangent], ended: Walk) -> Problem[SimulatedTangent]:
    """The problem on the walk's last tangent. A walk that failed leaves no start, so its fit is blank."""
    tangent = ended.arrival(problem.source.simulation)
    start = jnp.where(ended.status == Status.OK, tangent.point, jnp.nan)
    return problem._replace(source=tangent.at(tangent.moments.values_at(start)))


def _fit_where(ended: Walk, problem: Problem[SimulatedTangent], fit_on: FitOn) -> Fit:
    fit = fit_on(ending(problem, ended))
    arrived = ended.status == Status.OK
    simulation = problem.source.simulation
    share = f", which is about {(simulation.samples + 1) ** -0.5:.1%} of each" if simulation.given is None else ""
    errors = f"Standard errors: textbook, with the Monte Carlo error{share}."
    return dataclasses.replace(
        fit,
        status=jnp.where(arrived, fit.status, ended.status),
        last_values=jnp.where(arrived, fit.last_values, ended.tangent.moments.values),
        evaluations=ended.simulations,
        note=fit.note.partition("Standard errors")[0] + errors,
    )


def _fit(estimator: Any, problem: Problem[SimulatedTangent], fit_on: FitOn) -> tuple[Fit, Walk]:
    start, low, high = problem
    if estimator.method == "iterated" and estimator.weight is None:
        last = walk(start, None, low, high)
        return _fit_where(last, problem, fit_on), last

    first = walk(start, _first_root(estimator, start), low, high)
    fit = _fit_where(first, problem, fit_on)
    if estimator.method == "one-step":
        return fit, first
    weight = first.tangent.estimate
    last = walk(first.tangent, weight if estimator.method == "two-step" else None, low, high)
    if estimator.method == "two-step":
        distance = jnp.where(first.status == Status.OK, last.distance, jnp.inf)
        last = last._replace(tangent=dataclasses.replace(last.tangent, estimate=weight), distance=distance)
    # What belongs to the first weight must come from its own minimum, and not from a tangent far away.
    kept = {"distance": fit.distance, "distance_test": fit.distance_test}
    kept |= {"first_step": first.tangent.anchor} if estimator.method == "two-step" else {}
    return dataclasses.replace(_fit_where(last, problem, fit_on), **kept), last


def _explain(fit: Fit, ended: Walk, sample: Sample) -> Exception:
    if fit.status != Status.NO_CONVERGENCE:
        return explain_failure(fit, ended.tangent, sample)
    reached = zip(fit.names, np.asarray(ended.tangent.anchor).tolist(), strict=True)
    where = ", ".join(f"{name} = {value:.6g}" for name, value in reached)
    return EstimationError(
        f"The fit did not converge in {int(ended.simulations)} simulations: the statistics still pull the estimates by "
        f"{float(ended.distance):.2g} standard errors. The best fit may lie on the edge of the valid parameters or at "
        "infinity, so give `bounds`, or name weakly identified parameters in `fixed`. If the simulator has discrete "
        f"draws, raise `samples`. The search ended at {where}.",
        fit,
    )


def fit_simulation(estimator: Any, problem: Problem[Any], sample: Sample, optimizer: Any, fit_on: FitOn) -> Fit:
    """One GMM fit of a simulated model, or a batch of them from many starts."""
    require(optimizer is None, "A SimulatedModel takes no `optimizer`. For a hard start, use dm.multistart.")
    require(estimator.method != "cue", "A SimulatedModel has no continuously updated fit. Use the iterated method.")
    source = problem.source
    if not isinstance(source, Simulation):
        fit, ended = _fit(estimator, problem, fit_on)
        if has_failed(fit):
            raise _explain(fit, ended, sample)
        return fit

    starts = source.moments.values
    shared = source.at(starts[0])

    def from_start(values: Values) -> Fit:
        tangent = shared.tangent(shared.moments.values_at(shared.at(values).point))
        return _fit(estimator, problem._replace(source=tangent), fit_on)[0]

    if not is_direct():
        return lax.map(from_start, starts)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(from_start, starts))
