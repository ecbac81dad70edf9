"""Which rows drive an estimate or the dark matter."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
lazy import pandas

from darkmatter_jax.covariance import Covariance, Robust
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gel import Gel
from darkmatter_jax.estimators.gmm import Gmm
from darkmatter_jax.estimators.iterated import efficient_root, half_square
from darkmatter_jax.estimators.mle import Mle, as_moments
from darkmatter_jax.inputs.checks import require, require_flag, suggests_keywords
from darkmatter_jax.inputs.labels import Labels
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.feature import Feature, trace_feature
from darkmatter_jax.measure.fragility import checked, measured, worst_case_of
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.influence import linearised
from darkmatter_jax.moments.model import Model, Moments
from darkmatter_jax.moments.problem import Problem, pose, require_rows_of
from darkmatter_jax.moments.source import Source
from darkmatter_jax.report import Printable, Report, Table, failure
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.shapes import Code, Point, Scalar
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless

_ROWS_SHOWN = 3


class Influence(Printable):
    """Each row's effect on some estimates: roughly how much lower each would be without that row.

    Attributes:
        effects: The derivative of each estimate in each row's weight, of shape (rows, estimates).
        names: The free parameters, and then ``"dark matter"`` for a model.
        status: ``Status.OK``, or why the effects are NaN.
    """

    main_fields = ("effects", "status")

    effects: Float[Array, "rows estimates"]
    status: Code
    names: tuple[str, ...] = eqx.field(static=True)
    _dates: Labels = eqx.field(static=True)

    def to_frame(self) -> pandas.DataFrame:
        """The effects, under the data's dates if it has any."""
        return pandas.DataFrame(np.asarray(self.effects), self._dates.index, list(self.names))

    def report(self) -> Report:
        title = "Most influential rows"
        if self.status != Status.OK:
            return failure(title, self.status)
        rows = []
        for name, column in self.to_frame().items():
            for rank, position in enumerate(np.argsort(-column.abs().to_numpy(), stable=True)[:_ROWS_SHOWN]):
                effect = column.iloc[position]
                share = effect**2 / max((column**2).sum(), 1e-300)
                rows.append(["" if rank else name, str(column.index[position]), effect, f"{share:.0%}"])
        note = "Without a row, an estimate would be lower by about its effect. The share is of all squared effects."
        return Report(title, [Table(["estimate", "row", "effect", "share"], rows), note])


def is_fit_of(fit: Params, problem: Problem[Any]) -> bool:
    """Whether this is a fit of the problem's own moments and free parameters."""
    signature = problem.signature
    return isinstance(fit, Fit) and (fit.signature.moment_names, fit.signature.free) == (
        signature.moment_names,
        signature.free,
    )


def _baseline_near(source: Source) -> Callable[[Source], Point]:
    """The estimate in which θ comes from the baseline alone, and the nuisance parameters then from every moment."""
    signature = source.signature
    _, cheap = source.first_order(source.point)

    def condition(point: Point, source: Source) -> Point:
        root = efficient_root(source.estimating_like(cheap), point)
        alone = jax.grad(half_square)(point, source, root[: signature.baseline_moments])
        return jnp.where(signature.is_theta, alone, jax.grad(half_square)(point, source, root))

    return linearised(condition, source.point, source)


def estimate_near(problem: Problem[Any], fit: Fit | None) -> Callable[[Any], Point]:
    """The estimate as a function of the sample. Bare parameters count as an iterated GMM estimate."""
    source = problem.source
    if fit is None:
        return Gmm().linearised(
            problem, source.point, None, jnp.zeros(len(source.point), bool), *source.first_order(source.point)
        )
    if is_fit_of(fit, problem):
        # A bound that binds holds its parameter still.
        low = jnp.where(fit.on_bound, source.point, problem.low)
        return fit.estimator.estimate_near(problem._replace(low=low), fit)
    return _baseline_near(source)


def worst_case_near(source: Source, feature: Function | None) -> Callable[[Source, Point], Scalar]:
    """λ₁ as a smooth function of the sample and the parameters."""
    estimate = source.covariance(source.point)

    def worst_case(other: Source, point: Point) -> Scalar:
        other = other.held_at(estimate).near(point)
        return worst_case_of(other, feature, point, other.jacobian(point), other.covariance(point).matrix)

    return worst_case


@compiled_with_static(3, 4)
def _effects(
    problem: Problem[Any], fit: Fit | None, feature: Function | None, estimated: bool, of_model: bool
) -> Array:
    problem = problem.near(problem.source.point)
    rows = problem.source
    estimate = estimate_near(problem, fit) if estimated else lambda _: rows.point
    worst_case = worst_case_near(rows, feature) if of_model else None

    def statistics(other: Source) -> Array:
        point = estimate(other)
        return jnp.concatenate(
            [point[: len(point) * estimated], *([worst_case(other, point)[None]] if worst_case else [])]
        )

    return rows.influences(statistics).T / rows.size


@suggests_keywords
def influence(
    moments: Moments,
    params: Params,
    data: Any,
    covariance: Covariance | None = None,
    feature: Feature | None = None,
    *,
    estimated: bool = True,
) -> Influence:
    """The effect of each row on a fit's estimates and, for a ``Model``, on its dark matter.

    Args:
        moments: The moment function, ``Model`` or log-density that was fitted.
        params: The fit. Bare parameters count as an iterated GMM estimate.
        data: The sample that was fitted.
        covariance: The default is the fit's, or else ``HAC()``.
        feature: A function of the parameters, whose dark matter takes the place of the whole model's.
        estimated: False for a calibration, which no row can move.

    Returns:
        The effects, which print as the largest few and have ``to_frame()``. ``dm.plots.influence`` draws them.

    Example:
        >>> economy = dm.models.BillRate()
        >>> fit = dm.gmm(economy.model, economy.params, economy.data)
        >>> list(dm.influence(economy.model, fit, economy.data).to_frame())
        ['mu', 'rho', 'sigma', 'a', 'dark matter']
    """
    fit = params if isinstance(params, Fit) else None
    of_model = isinstance(moments, Model)
    if fit is not None and isinstance(fit.estimator, Mle | Gel) and not of_model:
        moments = as_moments(moments) if isinstance(fit.estimator, Mle) else moments
        covariance = Robust()
    problem, sample = pose(moments, params, data, covariance)
    source = require_rows_of(problem, "dm.influence").source
    require(of_model or require_flag("estimated", estimated), "A calibration has no influence. Give a dm.Model.")
    require(of_model or fit is None or is_fit_of(fit, problem), "The fit is of other moments. Give the same function.")

    function = trace_feature(feature, source.signature) if of_model else None
    status = checked(*measured(source, function), source, function, sample).status if of_model else Status.OK
    effects = _effects(problem, fit, function, estimated, of_model)
    status = first_failure((status != Status.OK, status), (~jnp.isfinite(effects).all(), Status.NOT_FINITE))
    names = source.signature.free_names * estimated + ("dark matter",) * of_model
    dates = Labels(sample.dates(source.signature.rows))
    result = Influence(nan_unless(status == Status.OK, effects), status, names, dates)
    if has_failed(result):
        source.require_finite(sample)
        raise ValueError("The estimate has no derivative here. Give a fit of these moments on this data.")
    return result
