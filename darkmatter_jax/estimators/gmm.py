"""The generalised method of moments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import Covariance, LongRunCovariance
from darkmatter_jax.covariance.base import UNDECIDED
from darkmatter_jax.estimators.estimator import ERRORS, Estimator, run
from darkmatter_jax.estimators.fit import Fit, finished
from darkmatter_jax.estimators.hansen_jagannathan import distance_test
from darkmatter_jax.estimators.iterated import (
    Rounds,
    after_pilot,
    efficient_root,
    half_square,
    run_rounds,
    standardising_root,
)
from darkmatter_jax.estimators.many_moments import after_efficient_fit, with_noise_in_jacobian
from darkmatter_jax.estimators.minimum import minimum
from darkmatter_jax.hypothesis import OVERIDENTIFICATION, HypothesisTest
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_choice, suggests_keywords, with_unit_diagonal
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.moments.identification import normal_equations, project, rank_test
from darkmatter_jax.moments.influence import linearised
from darkmatter_jax.moments.model import Moments
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.roles import Fixed
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.moments.source import Sampling, Source
from darkmatter_jax.numerics.descent import stationarity
from darkmatter_jax.numerics.linalg import SMALLEST_EIGENVALUE, whitener
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.shapes import Jacobian, MomentMatrix, ParameterMask, Point, Scalar
from darkmatter_jax.status import Status, first_failure, is_traced, nan_unless

_STEPS = {"iterated": None, "two-step": 2, "one-step": 1, "cue": None}


def _updated_objective(point: Point, source: Source, _: None = None) -> Scalar:
    return half_square(point, source, efficient_root(source, point))


def _plain_root(source: Source, point: Point, jacobian: Jacobian) -> MomentMatrix:
    """The root of a weight that removes units, even from a moment that is fitted exactly and so has no size."""
    sizes, terms = jax.lax.stop_gradient((source.noise(point), jnp.abs(jacobian) @ jnp.abs(point)))
    sizes = jnp.where(sizes > 1e-13 * terms, sizes, terms)
    return jnp.diag(1 / jnp.where(sizes > 0, sizes, 1))


@pytree
class Gmm(Estimator):
    """GMM with its options."""

    weight: MomentMatrix | None = None
    method: str = static(default="iterated")
    errors: str = static(default="textbook")

    def first_root(self, source: Source) -> MomentMatrix:
        """The root of the first weight."""
        size = len(source.signature.moment_names)
        if self.weight is not None:
            return whitener(self.weight) @ self.weight
        # With no more moments than parameters the weight cannot matter, so take the one that is best conditioned.
        if _STEPS[self.method] is None or size == len(source.signature.free):
            return standardising_root(source, source.point)
        return jnp.eye(size)

    def pilot(self) -> Estimator | None:
        return Gmm(self.weight) if self.method == "cue" else None

    def advice(self, source: Source) -> str:
        sizes = np.asarray(source.noise(source.point, self.first_root(source)))
        if sizes.max() < 1e4 * sizes.min() or _STEPS[self.method] is None:
            return ""
        return (
            " The likely cause is that the first weight leaves the moments on very different scales. Rescale them, "
            "give `weight`, or use the iterated method."
        )

    def first_objective(self, point: Point, source: Source) -> Scalar:
        return half_square(point, source, self.first_root(source))

    def estimate_near(self, problem: Problem[Any], fit: Fit) -> Callable[[Any], Point]:
        point = problem.source.point
        return self.linearised(problem, point, fit.first_step, fit.on_bound, *problem.source.first_order(point))

    def linearised(
        self,
        problem: Problem[Any],
        point: Point,
        first: Any,
        on_bound: ParameterMask,
        estimate: LongRunCovariance,
        cheap: Source,
    ) -> Callable[[Any], Point]:
        """The estimate in sources near the problem's, from the conditions that this method solves.

        Args:
            first: Where the last weight was estimated.
            estimate, cheap: What the source's ``first_order`` gives at the point.
        """
        source = problem.source
        if self.method == "one-step":
            return linearised(normal_equations(source, point, self.first_root(source), on_bound), point, source)
        if len(estimate.matrix) == len(point):
            root = jnp.where(
                on_bound.any(), whitener(estimate.matrix), _plain_root(source, point, source.jacobian(point))
            )
            return linearised(normal_equations(source, point, root, on_bound), point, source)

        def updated(point: Point, source: Source) -> Point:
            gradient = jax.grad(_updated_objective)(point, source.held_at(estimate))
            return stationarity(gradient, point, on_bound, problem.low, problem.high)

        if self.method == "cue":
            return linearised(updated, point, source)
        weight, cheap = source.first_order(first) if self.method == "two-step" else (estimate, cheap)
        last = normal_equations(source, point, whitener(weight.matrix), on_bound)

        def weighted_at(at: Point, point: Point, source: Source) -> Point:
            return last(point, source, source.estimating_like(cheap).covariance(at).matrix)

        if self.method == "iterated":
            return linearised(lambda point, source: weighted_at(point, point, source), point, source)
        stuck = (first <= problem.low) | (first >= problem.high)
        earlier = normal_equations(source, first, self.first_root(source), stuck)

        def both_steps(both: Array, source: Source) -> Array:
            first, second = jnp.split(both, 2)
            return jnp.concatenate([earlier(first, source), weighted_at(first, second, source)])

        stacked = linearised(both_steps, jnp.concatenate([first, point]), source)
        return lambda other: stacked(other)[len(point) :]

    def _distance(self, problem: Problem[Any], rounds: Rounds, status: Array) -> dict[str, Any]:
        """The distance under the first weight, which is that of the one-step fit."""
        root = self.first_root(problem.source)
        if self.method != "one-step":
            rounds = run_rounds(problem, root, problem.source.point, 1)
        point = rounds.point
        source = problem.source.near(point)
        status = finished(rounds.outcome, (True, status))
        squared = 2 * half_square(point, source, root)
        projection = project(source.jacobian(point), root, refine=True)
        return {
            "distance": nan_unless(status == Status.OK, jnp.sqrt(squared)),
            "distance_test": distance_test(source.size * squared, projection, source.covariance(point), status),
        }

    def fit(self, problem: Problem[Any], launch: Point | None = None) -> Fit:
        start, steps = problem.source.point, _STEPS[self.method]
        root = self.first_root(problem.source)
        rounds = run_rounds(problem, root, start, steps)
        point, outcome = rounds.point, rounds.outcome
        choices = rounds.choices if steps is None else UNDECIDED
        source = problem.source.near(point)
        if self.method == "cue":
            # Were the bandwidth free too, the search could lower J by moving it.
            source = source.held_at(source.covariance(point, choices))
            launch = point if launch is None else launch
            point, outcome = minimum(_updated_objective, problem._replace(source=source), None, launch)
            outcome = after_pilot(rounds, outcome)

        mean = source.mean(point)
        jacobian = source.jacobian(point)
        estimate, cheap = source.first_order(point)
        white = whitener(estimate.matrix)
        is_exact = len(mean) == len(point)
        efficient = self.method != "one-step"
        # Whether the parameters are identified is no matter of the user's weight, and S may be singular if unused.
        plain = _plain_root(source, point, jacobian)
        neutral = jnp.where(outcome.on_bound.any() | (not is_exact), white, plain) if efficient else plain
        projection = judged = project(jacobian, neutral, outcome.on_bound)
        if not efficient:
            projection = project(jacobian, root, outcome.on_bound, refine=True)
        if self.method == "two-step" and not is_exact:
            root = efficient_root(source, rounds.weighted_at, rounds.choices)
        else:
            root = projection.root
        objective = statistic = source.statistic(root @ mean)
        if self.method in ("one-step", "iterated"):
            # What is left of the moments after one efficient Newton step is χ², whichever weight found them.
            best = judged if efficient else project(jacobian, white, outcome.on_bound)
            statistic = source.statistic(best.remainder @ mean)

        unseen = jnp.zeros(len(point), bool)
        if isinstance(source, Rows) and (is_exact or not efficient):
            unseen = projection.resting_on_one_group(source, point)
        usable = estimate.status_as_weight
        needed = jnp.where(efficient & ~unseen.any(), usable, estimate.status)
        status = finished(
            outcome,
            (needed != Status.OK, needed),
            (~jnp.isfinite(jacobian).all() & source.smoothed.any(), Status.JUMPS),
            (source.smoothed.any() & (self.method == "cue"), Status.JUMPS),
            (~judged.identified, Status.NOT_IDENTIFIED),
            (unseen.all(), Status.TOO_FEW_ROWS),
        )

        sensitivity = projection.sensitivity
        sampling = Sampling(sensitivity @ estimate.matrix @ sensitivity.T / source.size, estimate.df)
        # With every moment met, the rows' influences are just the textbook's.
        if self.errors == "influence" and not (is_exact and isinstance(source, Rows)):
            near = problem._replace(source=source)
            estimate_near = self.linearised(near, point, rounds.weighted_at, outcome.on_bound, estimate, cheap)
            if efficient and isinstance(source, Rows):
                sampling = after_efficient_fit(sampling, source, point, projection, estimate_near)
            else:
                sampling = source.sampling(estimate_near)
            if self.method != "cue" and isinstance(cheap, Rows):
                sampling = with_noise_in_jacobian(sampling, cheap, point, projection)

        test_status = first_failure((status != Status.OK, status), (True, usable))
        df = len(mean) - len(point)
        return Fit.of(
            source,
            point,
            outcome,
            status=status,
            sampling=sampling,
            unseen=unseen,
            numbers={"sensitivity": sensitivity, "objective": objective, "first_step": rounds.weighted_at},
            estimator=self,
            remarks=source.remarks(point),
            covariance_estimator=problem.source.given_covariance,
            jacobian=jacobian,
            covariance=estimate,
            weight_differs=jnp.any((rounds.choices >= 0) & (rounds.choices != estimate.choices)) & (steps is None),
            j_test=HypothesisTest.of("J", OVERIDENTIFICATION, statistic, df, estimate.df, test_status),
            strength=rank_test(source, point, judged, status) if isinstance(source, Rows) else None,
            title=f"GMM ({'continuously updated' if self.method == 'cue' else self.method})",
            note=f"{self._note()} {ERRORS[self.errors]}".strip(),
            **({} if self.weight is None else self._distance(problem, rounds, status)),
        )

    def _note(self) -> str:
        if _STEPS[self.method] is None:
            return "Any automatic bandwidth is that of the iterated estimate." if self.method == "cue" else ""
        return f"First weight: {'the identity' if self.weight is None else 'given'}."


def _checked_weight(weight: Any, size: int) -> MomentMatrix:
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


def gmm_for(problem: Problem[Any], method: str = "iterated", weight: Any = None, errors: str = "influence") -> Gmm:
    """The estimator with these options, checked against the problem."""
    require_choice("method", method, _STEPS)
    require_choice("errors option", errors, ERRORS)
    problem.signature.require_enough_moments()
    size = len(problem.signature.moment_names)
    return Gmm(None if weight is None else _checked_weight(weight, size), method, errors)


@suggests_keywords
def gmm(
    moments: Moments,
    start: Params,
    data: Any,
    method: str = "iterated",
    covariance: Covariance | None = None,
    *,
    weight: Any = None,
    errors: str = "influence",
    bounds: Bounds = None,
    fixed: Fixed = None,
    optimizer: Any = None,
) -> Fit:
    """Estimate by the generalised method of moments.

    Args:
        moments: A moment function, or a ``Model``, whose fixed parameters stay fixed.
        start: A dict of scalars and arrays, one flat array, or an earlier fit.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        method: ``"iterated"``, which depends on neither units nor the first weight; ``"two-step"``; ``"one-step"``;
            or ``"cue"``, the continuously updated estimator, which starts from the iterated estimate.
        covariance: ``HAC()``, ``Robust()`` or ``Clustered(groups)``. The default is the first, or an earlier fit's.
        weight: The first weight matrix, in the order of the moments. One- and two-step fits default to the identity.
            With it, the fit has the Hansen-Jagannathan ``distance``.
        errors: ``"influence"``, for standard errors that hold when the model is a little wrong and the weight is
            estimated; or ``"textbook"``, for those of other packages.
        bounds: A dict from names to ``(low, high)``, with None for an open side.
        fixed: The names of parameters to hold at their start, or a dict from names to values.
        optimizer: An optax optimizer to run first, for a hard start.

    Returns:
        The estimates, with their standard errors and tests.

    Raises:
        EstimationError: If the fit does not succeed in a direct call.

    Example:
        >>> data = dm.models.us_quarterly()
        >>> fit = dm.gmm(lambda p, d: {"mean": d["dc"] - p["mu"]}, {"mu": 0.0}, data)
        >>> round(float(fit.params["mu"]), 4)
        0.0056
    """
    problem, sample = pose(moments, start, data, covariance, bounds=bounds, fixed=fixed)
    return run(gmm_for(problem, method, weight, errors), problem, sample, optimizer)
