"""Run any estimator from one start or many, and turn a failure into an error that names its cause."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from darkmatter_jax.estimators.failures import explain_failure
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.simulated_moments import fit_simulation
from darkmatter_jax.inputs.checks import require
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.simulation import SimulatedTangent, Simulation
from darkmatter_jax.numerics.descent import easy_steps_only
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled, is_direct
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Point, Scalar
from darkmatter_jax.status import Status, has_failed

_OPTIMIZER_STEPS = 2000


ERRORS = {"influence": "Standard errors: from the rows' influences.", "textbook": "Standard errors: textbook."}


class Estimator(abc.ABC):
    """An estimator with its options."""

    is_usually_easy = True  # whether its careful search starts next to the answer

    @abc.abstractmethod
    def fit(self, problem: Problem[Any], launch: Point | None = None) -> Fit:
        """Fit from the problem's start. After a pilot, a ``launch`` takes the place of its estimate as the start."""

    @abc.abstractmethod
    def estimate_near(self, problem: Problem[Any], fit: Fit) -> Callable[[Any], Point]:
        """The estimate as a function of a source near the problem's, which has been posed at this fit."""

    @abc.abstractmethod
    def first_objective(self, point: Point, source: Any) -> Scalar:
        """What the first search minimises."""

    def pilot(self) -> Estimator | None:
        """The estimator whose estimate this one starts from, if any."""
        return None

    def advice(self, source: Any) -> str:
        """What these options may have to do with a failed search."""
        return ""

    def explain_singular(self, source: Any) -> str:
        """Why a covariance at the source's point cannot be inverted."""
        return source.explain_singular()


def _warm_start(optimizer: Any, estimator: Estimator, problem: Problem[Any], start: Array) -> Array:
    """The best point that an optax optimizer visits."""
    optimizer, (estimator, problem, start) = (
        optax.with_extra_args_support(optimizer),
        lax.stop_gradient((estimator, problem, start)),
    )

    def objective(point: Any) -> Array:
        return estimator.first_objective(point, problem.source)

    def advance(_: Array, carry: Any) -> Any:
        point, state, best, lowest = carry
        value, gradient = jax.value_and_grad(objective)(point)
        update, state = optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=objective)
        best, lowest = jnp.where(value < lowest, point, best), jnp.fmin(value, lowest)
        return jnp.clip(point + update, problem.low, problem.high), state, best, lowest

    return lax.fori_loop(0, _OPTIMIZER_STEPS, advance, (start, optimizer.init(start), start, jnp.inf))[2]


@pytree
class _Job:
    estimator: Estimator
    problem: Problem[Any]
    optimizer: Any = static()


def _fit(job: _Job, launch: Array | None) -> Fit:
    estimator, problem = job.estimator, job.problem
    start = problem.source.point if launch is None else launch
    # Traced bounds could not be checked, so a start outside them must fail in its lane.
    valid = jnp.all((problem.low <= start) & (start <= problem.high) & (problem.low < problem.high))
    if job.optimizer is not None:
        start = _warm_start(job.optimizer, estimator, problem, start)
    start = jnp.where(valid, start, jnp.nan)
    piloted = launch is not None and estimator.pilot() is not None
    if not piloted:
        problem = problem.at(problem.source.moments.values_at(start))
    fit = estimator.fit(problem, start if piloted else None)
    return eqx.tree_at(lambda fit: fit.status, fit, jnp.where(valid, fit.status, jnp.int32(Status.INVALID_INPUT)))


_fit_one = compiled(_fit)


def _from_many(estimator: Estimator, problem: Problem[Any], optimizer: Any) -> Fit:
    values, signature = problem.source.moments.values, problem.signature
    starts, shared = values[:, np.array(signature.free)], values[0]
    if (pilot := estimator.pilot()) is not None:
        # All must minimise one objective, so they share the first pilot that succeeds.
        pilots = _from_many(pilot, problem, optimizer)
        shared = pilots.last_values[jnp.argmax(pilots.converged)]
    job = _Job(estimator, problem.at(shared), optimizer)
    return map_lanes(_fit, job, starts, problem.source.lane_bytes * len(signature.free))


def run(estimator: Estimator, problem: Problem[Any], sample: Sample, optimizer: Any) -> Fit:
    """One fit, which raises if it fails in a direct call; or a batch of fits from many starts, which does not."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` must be an optax optimizer, such as optax.adam(0.01), but is {optimizer!r}.")
    require(
        len(problem.signature.free) > 0, "Every parameter is fixed, so there is nothing to estimate. See dm.s_test."
    )
    if isinstance(problem.source, Simulation | SimulatedTangent):
        return fit_simulation(
            estimator, problem, sample, optimizer, lambda at: _fit_one(_Job(estimator, at, None), None)
        )
    if problem.source.moments.values.ndim == 2:
        return _from_many(estimator, problem, optimizer)
    job = _Job(estimator, problem, optimizer)
    if estimator.is_usually_easy and is_direct():
        with easy_steps_only(True):
            fit = _fit_one(job, None)
        if not has_failed(fit) and not (fit.distance_test and has_failed(fit.distance_test)):
            return fit
    fit = _fit_one(job, None)
    if has_failed(fit):
        raise explain_failure(fit, problem.source, sample)
    return fit
