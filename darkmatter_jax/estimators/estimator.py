"""Run any estimator from one start or many, and turn a failure into an error that names its cause."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.problem import Problem
from darkmatter_jax.inputs.checks import dependent_columns, listing
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.measure.information import explain_derivative, mean_jacobian
from darkmatter_jax.moments.binding import evaluate, require_finite_moments
from darkmatter_jax.numerics.linalg import SMALLEST_SINGULAR_VALUE
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.status import EstimationError, Status, has_failed

_OPTIMIZER_STEPS = 2000


class Estimator(abc.ABC):
    """An estimator with its options."""

    @abc.abstractmethod
    def fit(self, problem: Problem, launch: Array | None = None) -> Fit:
        """Fit from the problem's start. After a pilot, a ``launch`` takes the place of its estimate as the start."""

    def pilot(self) -> "Estimator | None":
        """The estimator whose estimate this one starts from, if any."""
        return None

    def advice(self, problem: Problem) -> str:
        """What these options may have to do with a failed search."""
        return ""

    @abc.abstractmethod
    def first_objective(self, point: Array, problem: Problem) -> Array:
        """What the first search minimises."""

    @abc.abstractmethod
    def explain_singular(self, problem: Problem) -> str:
        """Why a covariance at the problem's point cannot be inverted."""


def _warm_start(optimizer: Any, estimator: Estimator, problem: Problem, start: Array) -> Array:
    """The best point that an optax optimizer visits."""
    import optax  # only needed by those who already use it

    optimizer, (estimator, problem, start) = (
        optax.with_extra_args_support(optimizer),
        lax.stop_gradient((estimator, problem, start)),
    )

    def objective(point: Any) -> Array:
        return estimator.first_objective(point, problem)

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
    problem: Problem
    optimizer: Any = static()


def _fit(job: _Job, launch: Array | None) -> Fit:
    estimator, problem = job.estimator, job.problem
    start = problem.moments.point if launch is None else launch
    # Traced bounds could not be checked, so a start outside them must fail in its lane.
    valid = jnp.all((problem.low <= start) & (start <= problem.high) & (problem.low < problem.high))
    if job.optimizer is not None:
        start = _warm_start(job.optimizer, estimator, problem, start)
    start = jnp.where(valid, start, jnp.nan)
    piloted = launch is not None and estimator.pilot() is not None
    if not piloted:
        values = jnp.asarray(problem.moments.values).at[np.array(problem.moments.signature.free)].set(start)
        problem = problem._replace(moments=problem.moments.at(values))
    fit = estimator.fit(problem, start if piloted else None)
    return eqx.tree_at(lambda fit: fit.status, fit, jnp.where(valid, fit.status, jnp.int32(Status.INVALID_INPUT)))


_fit_one = compiled(_fit)


def _explain(fit: Fit, estimator: Estimator, problem: Problem, sample: Sample) -> Exception:
    status, signature = Status(int(fit.status)), problem.moments.signature
    require_finite_moments(problem.moments, sample, "the start")
    stopped = problem._replace(moments=problem.moments.at(np.asarray(fit._last)))
    if status == Status.NOT_FINITE:
        jacobian = np.asarray(mean_jacobian(stopped.moments, jnp.asarray(1 / signature.rows)))
        if message := explain_derivative(jacobian, signature):
            return ValueError(message)

    reached = dict(zip(fit.names, np.asarray(stopped.moments.point).tolist(), strict=True))
    culprits = [name for name, guilty in zip(fit.names, np.asarray(fit._culprits), strict=True) if guilty]
    if status == Status.RUNAWAY:
        message = (
            f"The estimate of {listing(culprits)} runs off to infinity: the objective keeps improving as it grows. "
            "Try a nearer start (for a score, the estimate of dm.mle), give `bounds`, or check for a regressor that "
            "predicts the outcome perfectly."
        )
    elif status == Status.NOT_IDENTIFIED:
        rows = np.linalg.norm(evaluate(stopped.moments), axis=1)[:, None]
        design = np.nan_to_num(np.asarray(fit.jacobian) / np.where(rows > 0, rows, 1))
        culprits = culprits or dependent_columns(design, fit.names, 1e3 * SMALLEST_SINGULAR_VALUE) or fit.names
        message = (
            f"The parameters {listing(culprits)} are not identified where the search ended: the objective is flat in "
            "them, or in a combination of them. Name one in `fixed`, add moments, or try another start."
        )
    elif status == Status.REDUNDANT_MOMENTS:
        message = f"The weight matrix is singular. {estimator.explain_singular(stopped)}"
    elif status == Status.INFEASIBLE:
        message = (
            "Even at the GMM estimate, no positive weights on the rows satisfy the moments, so the data reject "
            "them outright. Use dm.gmm, or fewer moments."
        )
    else:
        message = f"The fit did not converge. {status.explanation}"
    where = ", ".join(f"{name} = {value:.6g}" for name, value in list(reached.items())[:12])
    return EstimationError(f"{message}{estimator.advice(problem)} The search ended at {where}.", fit)


def _from_many(estimator: Estimator, problem: Problem, optimizer: Any) -> Fit:
    values, signature = problem.moments.values, problem.moments.signature
    starts, shared = values[:, np.array(signature.free)], values[0]
    if (pilot := estimator.pilot()) is not None:
        # All must minimise one objective, so they share the first pilot that succeeds.
        pilots = _from_many(pilot, problem, optimizer)
        shared = pilots._last[jnp.argmax(pilots.converged)]
    job = _Job(estimator, problem._replace(moments=problem.moments.at(shared)), optimizer)
    return map_lanes(_fit, job, starts, signature.matrix_bytes * len(signature.free))


def run(estimator: Estimator, problem: Problem, sample: Sample, optimizer: Any) -> Fit:
    """One fit, which raises if it fails in a direct call; or a batch of fits from many starts, which does not."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"`optimizer` must be an optax optimizer, such as optax.adam(0.01), but is {optimizer!r}.")
    if problem.moments.values.ndim == 2:
        return _from_many(estimator, problem, optimizer)
    fit = _fit_one(_Job(estimator, problem, optimizer), None)
    if has_failed(fit):
        raise _explain(fit, estimator, problem, sample)
    return fit
