"""Maximum likelihood, and the score as a moment function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.covariance.base import require_covariance
from darkmatter_jax.estimators.estimator import Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished
from darkmatter_jax.estimators.minimum import minimum
from darkmatter_jax.inputs.checks import require_choice, suggests_keywords
from darkmatter_jax.inputs.parameters import Bounds, Params, as_names, flatten
from darkmatter_jax.inputs.size import require_size
from darkmatter_jax.moments.influence import linearised, resting_on_one_group
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Sampling, Source
from darkmatter_jax.numerics.descent import stationarity
from darkmatter_jax.numerics.kinks import curvature_of_kinks
from darkmatter_jax.numerics.linalg import is_definite, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.runtime.tracing import arguments_read
from darkmatter_jax.shapes import Flag, ParameterMask, ParameterMatrix, Point, Scalar
from darkmatter_jax.status import Status, first_failure

LogDensity = Callable[[Params, Any], Any]
"""``log_density(params, data)``: the log-density of each row given the rows before it, of shape (n,)."""

_KINDS = {
    "sandwich": "Standard errors: sandwich.",
    "hessian": "Standard errors: from the Hessian.",
    "opg": "Standard errors: from the outer product of the scores.",
}


def _objective(point: Point, rows: Rows, _: None = None) -> Scalar:
    return -rows.mean(point)[0]


def _scores(rows: Rows, point: Point) -> Float[Array, "parameters rows"]:
    return rows.moments.derivatives(lambda point: rows.series(point)[0], point)[1]


def _curvature(rows: Rows, point: Point) -> ParameterMatrix:
    return rows.moments.derivatives(jax.grad(lambda point: _objective(point, rows)), point)[1]


def _hidden_curvature(
    rows: Rows, point: Point, scores: Float[Array, "parameters rows"], kinked: ParameterMask
) -> ParameterMatrix:
    rows, point, scores = jax.lax.stop_gradient((rows, point, scores))
    gradient = jax.grad(lambda point: _objective(point, rows))
    return curvature_of_kinks(gradient, point, kinked, scores @ scores.T / rows.size, jnp.asarray(rows.size))


def _spread_within(matrix: ParameterMatrix, on_bound: ParameterMask) -> tuple[ParameterMatrix, Flag]:
    """F with F F' the inverse of the block of parameters off their bounds, and whether that block is definite."""
    inside = jnp.outer(~on_bound, ~on_bound)
    matrix = jnp.where(inside, matrix, jnp.eye(len(matrix)))
    white = whitener(matrix)
    return jnp.where(inside, white.T, 0), is_definite(matrix, white)


@pytree
class Mle(Estimator):
    """Maximum likelihood with its options. Its source has one moment, the log-density."""

    is_usually_easy = False

    kind: str = static()
    given: bool = static()  # whether the user gave the covariance of the scores

    def first_objective(self, point: Point, source: Rows) -> Scalar:
        return _objective(point, source)

    def explain_singular(self, source: Rows) -> str:
        scores = np.asarray(_scores(source, source.point)).T
        names = [f"score of {name}" for name in source.signature.free_names]
        return source.estimator.explain_singular(scores, names) + ' Or use covariance="hessian".'

    def estimate_near(self, problem: Problem[Rows], fit: Fit) -> Callable[[Rows], Point]:
        def condition(point: Point, rows: Rows) -> Point:
            return stationarity(jax.grad(_objective)(point, rows), point, fit.on_bound, problem.low, problem.high)

        return linearised(condition, problem.source.point, problem.source)

    def fit(self, problem: Problem[Rows], launch: Point | None = None) -> Fit:
        rows = problem.source
        point, outcome = minimum(_objective, problem, None, rows.point, _scores)
        value = _objective(point, rows)
        scores = _scores(rows, point)
        hidden = _hidden_curvature(rows, point, scores, outcome.kinked)
        curvature = jnp.where(jnp.outer(outcome.kinked, outcome.kinked), hidden, _curvature(rows, point))
        spread, identified = _spread_within(curvature, outcome.on_bound)
        sensitivity = spread @ spread.T
        estimate = rows.estimator.estimate(scores, rows.signature.free_names, rows.weights)

        unseen = jnp.zeros(len(point), bool)
        if self.kind == "hessian":
            cov = sensitivity
            usable = jnp.int32(Status.OK)
        else:
            unseen = resting_on_one_group(rows, lambda moved: spread.T @ _curvature(moved, point) @ spread, spread)
            cov = sensitivity @ estimate.matrix @ sensitivity
            usable = estimate.status
        if self.kind == "opg":
            outer, definite = _spread_within(estimate.matrix, outcome.on_bound)
            cov = outer @ outer.T
            usable = jnp.where(definite & ~unseen.any(), Status.OK, Status.REDUNDANT_MOMENTS)

        near = rows.near(point)
        status = finished(
            outcome, (~identified, Status.NOT_IDENTIFIED), (unseen.all(), Status.TOO_FEW_ROWS), (True, usable)
        )
        return Fit.of(
            near,
            point,
            outcome,
            status=first_failure((near.smoothed.any(), Status.JUMPS), (True, status)),
            sampling=Sampling(cov / rows.size, estimate.df),
            unseen=unseen,
            numbers={"sensitivity": sensitivity, "objective": rows.size * value, "log_likelihood": -rows.size * value},
            estimator=self,
            remarks=Source.remarks(near, point),  # the log-density's variance is unused
            covariance_estimator=rows.estimator if self.given else None,
            jacobian=-curvature,
            covariance=estimate if self.given else None,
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


def as_moments(log_density: LogDensity) -> Moments:
    """The log-density as the one moment of a source."""
    density = one_per_row(log_density)
    return lambda params, data: {"log_density": density(params, data)}


@suggests_keywords
def mle(
    log_density: LogDensity,
    start: Params,
    data: Any,
    covariance: str | Covariance | None = None,
    *,
    bounds: Bounds = None,
    fixed: Any = None,
    optimizer: Any = None,
) -> Fit:
    """Estimate by maximum likelihood.

    The other arguments are those of ``gmm``.

    Args:
        log_density: A function of (params, data) that gives the log-density of each row given the rows before it.
        covariance: ``"sandwich"``, the default, which holds even if the density is wrong; ``"hessian"``; ``"opg"``;
            or a covariance object such as ``HAC()``, for a sandwich with correlated scores.

    Returns:
        The estimates, with their standard errors and the log-likelihood.

    Example:
        >>> fit = dm.mle(lambda p, x: jnp.log(p["rate"]) - p["rate"] * x, {"rate": 1.0}, np.array([1.0, 2.0, 4.0, 5.0]))
        >>> round(float(fit.params["rate"]), 4)
        0.3333
    """
    inherited = start.covariance_estimator if isinstance(start, Fit) else None
    covariance = (inherited or "sandwich") if covariance is None else covariance
    problem, sample = pose(as_moments(log_density), start, data, Robust(center=False), bounds=bounds, fixed=fixed)
    if isinstance(covariance, str):
        require_choice("covariance", covariance, _KINDS)
        return run(Mle(covariance, given=False), problem, sample, optimizer)
    require_covariance(covariance, problem.signature.rows, len(problem.low), sample.indexes)
    problem = problem._replace(source=Rows(problem.source.moments, covariance))
    return run(Mle("sandwich", given=True), problem, sample, optimizer)


@suggests_keywords
def score(log_density: LogDensity, parameters: Any = None) -> Moments:
    """The moment function of a likelihood: each row's derivative of its log-density. It can serve as a baseline.

    Args:
        log_density: As for ``mle``.
        parameters: The names of those to differentiate by. The default is every one that ``log_density`` reads.

    Returns:
        A moment function with one moment for each parameter.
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
