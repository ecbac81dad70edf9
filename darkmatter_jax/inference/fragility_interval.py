"""A confidence interval for the worst case, from its influences and the law of its upward bias."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.inference.influence import estimate_near, worst_case_near
from darkmatter_jax.inputs.checks import require_flag, require_level, suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.canonical import angle, without_bias
from darkmatter_jax.measure.feature import Feature, trace_feature
from darkmatter_jax.measure.fragility import checked, measured
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.tails import student_critical_value
from darkmatter_jax.report import Printable, Report, Table, failure
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.shapes import Code, Scalar
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, nan_unless

# No interval is given if so few rows carry a moment, and they are so small a share of the sample.
_FEWEST_CARRYING_ROWS = 12
_LEAST_CARRYING_SHARE = 0.15
# The worst case is convex in the parameters, so a low estimate understates its own error. Simulation set this margin.
_UPPER_MARGIN = 1.15


class FragilityInterval(Printable):
    """A confidence interval for the worst case λ₁. Subtract 1 from each end for the dark matter.

    Attributes:
        low, high: The interval. It corrects an upward bias, so with many moments the estimate can lie above it.
        level: The nominal coverage.
        estimated: Whether it allows for the error in the parameters.
        fragility: The measure in the sample itself.
        status: ``Status.OK``, or why the interval is NaN.
    """

    main_fields = ("low", "estimate", "high", "status")

    low: Scalar
    high: Scalar
    level: Scalar
    fragility: Fragility
    status: Code
    estimated: bool = eqx.field(static=True)

    @property
    def estimate(self) -> Scalar:
        """The worst case in the sample itself."""
        return self.fragility.worst_case

    def to_dict(self) -> dict[str, Any]:
        """The interval and its settings, as plain numbers."""
        return {name: getattr(self, name).tolist() for name in ("low", "high", "level")} | {"estimated": self.estimated}

    def report(self) -> Report:
        title = "Interval for the worst case"
        if self.status != Status.OK:
            return failure(title, self.status)
        level = f"{100 * float(self.level):g}%"
        figures = self.estimate, self.low, self.high
        rows = [["worst case", *figures], ["dark matter", *(figure - 1 for figure in figures)]]
        noise = ", for the Monte Carlo error," if self.fragility.simulated else ""
        parameters = "for the error in the parameters" if self.estimated else "takes the parameters as known"
        method = f"The {level} interval allows for the estimate's upward bias{noise} and {parameters}."
        table = Table(["", "estimate", f"{level} low", f"{level} high"], rows)
        return Report(title, [table, method, *self.fragility.cautions()])


def measure_in(result: Fragility | FragilityInterval) -> Fragility:
    """The measure itself, or the one that an interval is for."""
    return result.fragility if isinstance(result, FragilityInterval) else result


@compiled_with_static(5)
def interval_of(
    problem: Problem[Any],
    fit: Fit | None,
    feature: Function | None,
    fragility: Fragility,
    level: Scalar,
    estimated: bool,
) -> FragilityInterval:
    """The interval around a fragility, which was measured at the problem's point."""
    assert fragility.covariance is not None
    point = problem.source.point
    problem = problem.near(point)
    source, signature = problem.source, problem.signature
    estimate = estimate_near(problem, fit) if estimated else lambda _: point
    worst_case = worst_case_near(source, feature)
    # The Jacobian can be persistent even if the moments are not.
    sampling = source.sampling(lambda other: jnp.log(worst_case(other, estimate(other)))[None], serial=True)
    variance, variance_df = sampling.covariance[0, 0] + 1e-300, sampling.df
    if (replicates := source.replicates()) is not None:
        noise = (fragility.monte_carlo_error / fragility.worst_case) ** 2  # pyright: ignore[reportOptionalOperand]
        share = noise / (variance + noise)
        # Welch's degrees of freedom for a sum of two estimated variances.
        variance_df = 1 / ((1 - share) ** 2 / variance_df + share**2 / (len(replicates.jacobians) - 1))
        variance += noise

    angles = angle(fragility.eigenvalues)
    df = fragility.covariance.df - (signature.baseline_moments - len(signature.theta))
    # The error that normal moments would give is a floor, since heavy tails hide their own variance.
    error = jnp.maximum(jnp.sqrt(variance) / (2 * jnp.tanh(angles[0])), df**-0.5)
    # Samples that only just have enough rows are lucky ones, so the interval closes in gradually.
    spare = _fewest_carrying_rows(source) - _FEWEST_CARRYING_ROWS
    radius = student_critical_value(level, jnp.minimum(variance_df, 1 + jnp.maximum(spare, 0) / 2)) * error
    ends = jnp.zeros(2)
    if (restrictions := len(signature.restriction_names) - len(signature.nuisance)) > 0:
        ends = without_bias(
            angles[0] + radius * jnp.array([-1, _UPPER_MARGIN if estimated else 1]), angles, restrictions, df
        )
        ends = ends.at[1].max(radius)

    status = first_failure(
        (fragility.status != Status.OK, fragility.status),
        (jnp.isnan(level), Status.INVALID_INPUT),
        (spare < 0, Status.TOO_FEW_ROWS),
        (jnp.isnan(ends).any(), Status.NOT_FINITE),
    )
    low, high = nan_unless(status == Status.OK, jnp.cosh(ends) ** 2)
    return FragilityInterval(low, high, jnp.asarray(level, float), fragility, status, estimated)


def _fewest_carrying_rows(source: Any) -> Scalar | float:
    """The fewest rows behind any moment that most rows leave untouched, or infinity if there is none."""
    if not isinstance(source, Rows):
        return np.inf
    counts = source.carrying_rows(source.point)
    return jnp.where(counts < _LEAST_CARRYING_SHARE * source.size, counts, jnp.inf).min()


def _explain(result: FragilityInterval, source: Any) -> str:
    if result.fragility.monte_carlo_error == np.inf:
        return "The Monte Carlo error is too large for an interval. Raise the model's `samples`."
    if result.status != Status.TOO_FEW_ROWS:
        return "The worst case has no derivative here. If the parameters are a calibration, give estimated=False."
    counts = np.asarray(source.carrying_rows(source.point))
    return (
        f"Moment {source.signature.moment_names[counts.argmin()]!r} rests on too few rows for an interval: about "
        f"{counts.min():.0f} of the {source.signature.rows:,} carry it, where {_FEWEST_CARRYING_ROWS} are needed. Use "
        "a longer sample, or a moment with thinner tails, such as one in logs. dm.influence shows those rows."
    )


@suggests_keywords
def fragility_interval(
    model: Model,
    params: Params,
    data: Any,
    covariance: Covariance | None = None,
    feature: Feature | None = None,
    *,
    estimated: bool = True,
    level: Any = 0.95,
    key: Any = None,
    replications: Any = None,
    block_length: Any = None,
) -> FragilityInterval:
    """A confidence interval for the worst case. The first five arguments are those of ``fragility``.

    Args:
        estimated: Whether the parameters were estimated on this data. A fit says how; bare parameters count as an
            iterated GMM estimate. Give False for a calibration.
        level: The nominal coverage.
        key, replications, block_length: These have no effect, since nothing is resampled.

    Returns:
        ``low`` and ``high``, with the measure itself.

    Raises:
        EstimationError: In a direct call, if a moment rests on too few rows.

    Example:
        >>> economy = dm.models.BillRate()
        >>> fit = dm.gmm(economy.model, economy.params, economy.data)
        >>> interval = dm.fragility_interval(economy.model, fit, economy.data)
        >>> bool(1 <= interval.low < interval.high)
        True
    """
    level = require_level(level)
    problem, sample = pose(require_model(model), params, data, covariance)
    function = trace_feature(feature, problem.signature)
    fragility = checked(*measured(problem.source, function), problem.source, function, sample)
    fit = params if isinstance(params, Fit) else None
    result = interval_of(problem, fit, function, fragility, level, require_flag("estimated", estimated))
    if has_failed(result):
        raise EstimationError(_explain(result, problem.source), result)
    return result
