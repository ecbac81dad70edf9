"""Maximum likelihood, and the score as a moment function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.covariance.base import require_covariance
from darkmatter_jax.estimators.estimator import Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished
from darkmatter_jax.estimators.problem import Bounds, Problem, minimum, pose
from darkmatter_jax.inputs.checks import require_choice, suggests_keywords
from darkmatter_jax.inputs.parameters import Params, as_names, flatten
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.tracing import arguments_read
from darkmatter_jax.status import Status

LogDensity = Callable[[Params, Any], Any]
"""``log_density(params, data)``: the log-density of each row given the rows before it, of shape (n,)."""

_KINDS = {
    "sandwich": "Standard errors: sandwich.",
    "hessian": "Standard errors: from the Hessian.",
    "opg": "Standard errors: from the outer product of the scores.",
}


def _objective(point: Array, problem: Problem, _: None = None) -> Array:
    return -problem.moments(point).mean()


def _scores(problem: Problem, point: Array) -> Array:
    return problem.derivatives(lambda point: problem.moments(point)[0], point)[1]


def _inverse_within(matrix: Array, on_bound: Array) -> tuple[Array, Array]:
    """The inverse of the block of parameters that are not on a bound, and whether that block is positive definite."""
    inside = jnp.outer(~on_bound, ~on_bound)
    matrix = jnp.where(inside, matrix, jnp.eye(len(matrix)))
    white = whitener(matrix)
    return jnp.where(inside, white.T @ white, 0), is_definite(matrix, white)


@pytree
class Mle(Estimator):
    """Maximum likelihood with its options."""

    covariance: Covariance | None
    kind: str = static()

    def first_objective(self, point: Array, problem: Problem) -> Array:
        return _objective(point, problem)

    def explain_singular(self, problem: Problem) -> str:
        scores = np.asarray(_scores(problem, problem.moments.point)).T
        names = [f"score of {name}" for name in problem.moments.signature.free_names]
        return (self.covariance or Robust()).explain_singular(scores, names) + ' Or use covariance="hessian".'

    def fit(self, problem: Problem, launch: Array | None = None) -> Fit:
        signature, rows = problem.moments.signature, problem.moments.signature.rows
        point, outcome = minimum(_objective, problem, None, problem.moments.point, _scores)
        (value, _), (_, curvature) = problem.derivatives(jax.value_and_grad(lambda x: _objective(x, problem)), point)
        sensitivity, identified = _inverse_within(curvature, outcome.on_bound)
        estimate = (self.covariance or Robust(center=False)).estimate(_scores(problem, point), signature.free_names)

        if self.kind == "hessian":
            cov, usable = sensitivity, jnp.int32(Status.OK)
        elif self.kind == "opg":
            cov, definite = _inverse_within(estimate.matrix, outcome.on_bound)
            usable = jnp.where(definite, Status.OK, Status.REDUNDANT_MOMENTS)
        else:
            cov, usable = sensitivity @ estimate.matrix @ sensitivity, estimate.status
        return Fit.of(
            problem,
            point,
            outcome,
            status=finished(outcome, (~identified, Status.NOT_IDENTIFIED), (True, usable)),
            cov=cov / rows,
            covariance_df=estimate.df,
            efficient=False,
            numbers={"sensitivity": sensitivity, "objective": rows * value, "log_likelihood": -rows * value},
            jacobian=-curvature,
            covariance=None if self.covariance is None else estimate,
            title="Maximum likelihood",
            note=_KINDS[self.kind],
        )


def one_per_row(log_density: LogDensity) -> Callable[[Params, Any], Array]:
    """The log-density, checked to give one value for each row."""
    if not callable(log_density):
        raise TypeError(f"`log_density` must be a function of (params, data), but is a {type(log_density).__name__}.")

    def checked(params: Params, data: Any) -> Array:
        values = log_density(params, data)
        shape = getattr(values, "shape", None)
        if shape is None or len(shape) == 0 or shape[1:] not in ((), (1,)):
            raise ValueError(
                f"`log_density` must return one log-density per row, of shape (n,), but returned "
                f"{f'a {type(values).__name__}' if shape is None else f'shape {shape}'}. Do not sum over the rows."
            )
        return values.reshape(-1)

    return checked


@suggests_keywords
def mle(
    log_density: LogDensity,
    start: Params,
    data: Any,
    covariance: str | Covariance = "sandwich",
    *,
    bounds: Bounds = None,
    fixed: Any = None,
    optimizer: Any = None,
) -> Fit:
    """Estimate by maximum likelihood.

    The other arguments are those of ``gmm``.

    Args:
        log_density: A function of (params, data) that gives the log-density of each row given the rows before it.
        covariance: ``"sandwich"``, which holds even if the density is wrong; ``"hessian"``; ``"opg"``; or a
            covariance object such as ``HAC()``, for a sandwich with correlated scores.
    """
    density = one_per_row(log_density)
    problem, sample = pose(lambda p, d: {"log_density": density(p, d)}, start, data, bounds, fixed)
    if isinstance(covariance, str):
        require_choice("covariance", covariance, _KINDS)
        return run(Mle(None, covariance), problem, sample, optimizer)
    require_covariance(covariance, problem.moments.signature.rows, len(problem.low), sample.indexes)
    return run(Mle(covariance, "sandwich"), problem, sample, optimizer)


@suggests_keywords
def score(log_density: LogDensity, parameters: Any = None) -> Moments:
    """The moment function of a likelihood: each row's derivative of its log-density. It can serve as a baseline.

    Args:
        log_density: As for ``mle``.
        parameters: The names of those to differentiate by. The default is every one that ``log_density`` reads.
    """
    density = one_per_row(log_density)

    def moments(params: Params, data: Any) -> dict[str, Array]:
        layout, values = flatten(params)
        names = None if parameters is None else as_names(parameters)
        if names is None:
            read = arguments_read(lambda leaves: density(layout.structure(leaves), data), layout.shapes)
            names = [key for key, is_read in zip(layout.keys or ["params"], read, strict=True) if is_read]
        positions, values = layout.positions(names), jnp.asarray(values)
        require_size(moments=len(positions))
        scores = jax.jacfwd(lambda free: density(layout.structure(layout.leaves(values, free, positions)), data))(
            values[np.array(positions, dtype=int)]
        )
        return {f"score of {layout.names[position]}": scores[:, slot] for slot, position in enumerate(positions)}

    return moments
