"""The generalised method of moments."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import HAC, Covariance
from darkmatter_jax.covariance.base import UNDECIDED, require_covariance
from darkmatter_jax.estimators.estimator import Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished, weighted_sensitivity
from darkmatter_jax.estimators.iterated import Rounds, half_square, run_rounds, standardising_root, weight_root
from darkmatter_jax.estimators.problem import Bounds, Problem, minimum, pose, require_enough_moments
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, suggests_keywords, with_unit_diagonal
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.information import mean_jacobian
from darkmatter_jax.moments.binding import evaluate
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.numerics.descent import Outcome
from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.status import Status, first_failure, is_traced

OVERIDENTIFICATION = "the overidentifying restrictions hold"
_STEPS = {"iterated": None, "two-step": 2, "one-step": 1, "cue": None}


def _updated_objective(point: Array, problem: Problem, covariance: Covariance) -> Array:
    return half_square(point, problem, whitener(covariance.estimate(problem.moments(point), ()).matrix))


def after_pilot(pilot: Rounds, outcome: Outcome) -> Outcome:
    """The outcome of a search that began at a pilot estimate, which is no estimate if the pilot failed."""
    first, failed = pilot.outcome, ~pilot.is_estimate
    return outcome._replace(
        status=jnp.where(failed, first.status, outcome.status),
        culprits=jnp.where(failed, first.culprits, outcome.culprits),
        evaluations=first.evaluations + outcome.evaluations,
    )


@pytree
class Gmm(Estimator):
    """GMM with its options."""

    covariance: Covariance
    weight: Array | None = None
    method: str = static(default="iterated")

    def first_root(self, problem: Problem) -> Array:
        """The root of the first weight."""
        signature = problem.moments.signature
        size = len(signature.moment_names)
        if self.weight is not None:
            return whitener(self.weight) @ self.weight
        # With no more moments than parameters the weight cannot matter, so take the one that is best conditioned.
        if _STEPS[self.method] is None or size == len(signature.free):
            return standardising_root(problem.moments(problem.moments.point))
        return jnp.eye(size)

    def pilot(self) -> Estimator | None:
        return Gmm(self.covariance, self.weight) if self.method == "cue" else None

    def advice(self, problem: Problem) -> str:
        sizes = np.linalg.norm(self.first_root(problem) @ evaluate(problem.moments), axis=1)
        if sizes.max() < 1e4 * sizes.min() or _STEPS[self.method] is None:
            return ""
        return (
            " The likely cause is that the first weight leaves the moments on very different scales. Rescale them, "
            "give `weight`, or use the iterated method."
        )

    def first_objective(self, point: Array, problem: Problem) -> Array:
        return half_square(point, problem, self.first_root(problem))

    def explain_singular(self, problem: Problem) -> str:
        matrix = np.asarray(evaluate(problem.moments)).T
        return self.covariance.explain_singular(matrix, problem.moments.signature.moment_names)

    def fit(self, problem: Problem, launch: Array | None = None) -> Fit:
        moments, signature, root = problem.moments, problem.moments.signature, self.first_root(problem)
        rounds = run_rounds(problem, self.covariance, root, moments.point, _STEPS[self.method])
        point, outcome = rounds.point, rounds.outcome
        covariance = self.covariance.with_choices(rounds.choices if _STEPS[self.method] is None else UNDECIDED)
        if self.method == "cue":
            # Were the bandwidth free too, the search could lower J by moving it.
            covariance = covariance.held_at(covariance.estimate(moments(point), ()))
            point, outcome = minimum(_updated_objective, problem, covariance, point if launch is None else launch)
            outcome = after_pilot(rounds, outcome)

        series, rows = moments(point), signature.rows
        mean, estimate = series.mean(axis=1), covariance.estimate(series, signature.moment_names)
        jacobian, white = mean_jacobian(moments, jnp.asarray(1 / rows), point), whitener(estimate.matrix)
        efficient = self.method != "one-step"
        # Whether the parameters are identified is no matter of the user's weight.
        neutral = white if efficient else standardising_root(series)
        sensitivity, identified = weighted_sensitivity(jacobian, neutral, outcome.on_bound)
        if not efficient:
            sensitivity, _ = weighted_sensitivity(jacobian, root, outcome.on_bound, refine=True)
        if self.method == "two-step":
            root = weight_root(problem, self.covariance, rounds.weighted_at, rounds.choices)[0]
        objective = statistic = rows * jnp.sum(((root if _STEPS[self.method] else white) @ mean) ** 2)
        if not efficient:
            # What is left of the moments after one efficient Newton step is χ², whichever weight found them.
            left = mean + jacobian @ (weighted_sensitivity(jacobian, white, outcome.on_bound)[0] @ mean)
            statistic = rows * jnp.sum((white @ left) ** 2)

        usable = estimate.status_as_weight
        needed = usable if efficient else estimate.status
        status = finished(outcome, (needed != Status.OK, needed), (~identified, Status.NOT_IDENTIFIED))
        test_status = first_failure((status != Status.OK, status), (True, usable))
        df = len(mean) - len(point)
        return Fit.of(
            problem,
            point,
            outcome,
            status=status,
            cov=sensitivity @ estimate.matrix @ sensitivity.T / rows,
            covariance_df=estimate.df,
            efficient=efficient,
            numbers={"sensitivity": sensitivity, "objective": objective},
            jacobian=jacobian,
            covariance=estimate,
            j_test=HypothesisTest.of("J", OVERIDENTIFICATION, statistic, df, estimate.df, test_status),
            title=f"GMM ({'continuously updated' if self.method == 'cue' else self.method})",
            note=self._note(),
        )

    def _note(self) -> str:
        if _STEPS[self.method] is None:
            return "Any automatic bandwidth is that of the iterated estimate." if self.method == "cue" else ""
        return f"First weight: {'the identity' if self.weight is None else 'given'}."


def _checked_weight(weight: Any, size: int) -> Any:
    weight = as_real(weight, "`weight`")
    require(
        weight.shape == (size, size), f"`weight` has shape {weight.shape}. Give {size} × {size}, one row per moment."
    )
    if not is_traced(weight):
        matrix = np.asarray(weight)
        require(np.isfinite(matrix), "`weight` has a missing or infinite entry.")
        matrix = with_unit_diagonal(matrix)
        require(np.abs(matrix - matrix.T) < 1e-6, "`weight` is not symmetric.")
        require(
            np.linalg.eigvalsh(matrix)[0] > SMALLEST_EIGENVALUE,
            "`weight` is singular or not positive definite. To leave a moment out, drop it from the function.",
        )
    return (weight + weight.T) / 2


@suggests_keywords
def gmm(
    moments: Moments,
    start: Params,
    data: Any,
    method: str = "iterated",
    covariance: Covariance = HAC(),
    *,
    weight: Any = None,
    bounds: Bounds = None,
    fixed: Any = None,
    optimizer: Any = None,
) -> Fit:
    """Estimate by the generalised method of moments.

    Args:
        moments: A moment function, or a ``Model``, whose fixed parameters stay fixed.
        start: A dict of scalars and arrays, or one flat array.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        method: ``"iterated"``, which depends on neither units nor the first weight; ``"two-step"``; ``"one-step"``;
            or ``"cue"``, the continuously updated estimator, which starts from the iterated estimate.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``.
        weight: The first weight matrix, in the order of the moments. One- and two-step fits default to the identity.
        bounds: A dict from names to ``(low, high)``, with None for an open side.
        fixed: The names of parameters to hold at their start, or a dict from names to values.
        optimizer: An optax optimizer to run first, for a hard start.

    Raises:
        EstimationError: If the fit does not succeed in a direct call.
    """
    require_choice("method", method, _STEPS)
    problem, sample = pose(moments, start, data, bounds, fixed)
    require_enough_moments(problem)
    signature = problem.moments.signature
    require_covariance(covariance, signature.rows, len(signature.moment_names), sample.indexes)
    weight = None if weight is None else _checked_weight(weight, len(signature.moment_names))
    return run(Gmm(covariance, weight, method), problem, sample, optimizer)
