"""Fit on the earlier rows, and test the moments on the later ones."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
lazy import pandas

from darkmatter_jax.covariance import Covariance
from darkmatter_jax.estimators.estimator import run
from darkmatter_jax.estimators.fit import Fit
from darkmatter_jax.estimators.gmm import Gmm, gmm_for
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.checks import suggests_keywords
from darkmatter_jax.inputs.labels import Labels
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.measure.fragility import measured
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.model import Model, Moments
from darkmatter_jax.moments.problem import Problem, pose
from darkmatter_jax.moments.roles import Fixed
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.out_of_sample.parts import Divisible, MomentMask, Part, refused_if
from darkmatter_jax.out_of_sample.splits import earlier_rows, span
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.shapes import Code
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed

_Ends = tuple[tuple[int, int], tuple[int, int]]


class Holdout(Printable):
    """How well estimates from the earlier rows fit the later ones. Only a ``Model`` has a baseline and a measure.

    Attributes:
        test: The test that all the moments hold in the later rows, with one degree of freedom for each.
        baseline_test: The same for the baseline, at its own estimate.
        fit, baseline_fit: The estimates from the earlier rows.
        fragility: The measure in the earlier rows, at ``fit``. See its ``holdout_bound``.
        status: ``Status.OK``, or why a test is NaN.
        split: How many rows of the data are earlier.
    """

    main_fields = ("test", "baseline_test", "status")

    test: HypothesisTest
    baseline_test: HypothesisTest | None
    fit: Fit
    baseline_fit: Fit | None
    fragility: Fragility | None
    status: Code
    split: int = eqx.field(static=True)
    _later: Labels = eqx.field(static=True)

    def report(self) -> Report:
        title = "Fit on the holdout sample"
        if self.status != Status.OK:
            return failure(title, self.status)
        tests = {"full model": self.test, "baseline": self.baseline_test} if self.baseline_test else {"": self.test}
        rows = [[name, test.statistic, test.df, test.pvalue] for name, test in tests.items()]
        later = self._later.index
        notes = [
            f"Estimated by {self.fit.title} on the first {self.split:,} rows, and tested on the {len(later):,} rows "
            f"{span(later)}. In a stable economy, a statistic is about its degrees of freedom."
        ]
        if self.fragility is not None and self.fragility.status == Status.OK:
            # The worst case is net of the nuisance parameters, which need not move so as to hide a break.
            more = ", or by more if the nuisance parameters stay still" * bool(self.fit.signature.nuisance)
            notes.append(
                "A break in the parameters that raises the baseline's statistic by 1 can raise the full model's by "
                f"up to {number(self.fragility.worst_case)}, the worst case in the earlier rows{more}."
            )
        if self.fit.j_test is not None and self.fit.j_test.rejects:
            notes.append(f"The moments already fail in the earlier rows. {self.fit.j_test.summary}")
        return Report(title, [Table(["", "statistic", "df", "p-value"], rows), *notes])


@compiled
def _on(part: Part, first: int, stop: int) -> Problem[Rows]:
    return part.on(first, stop)


@compiled
def _test(fit: Fit, earlier: Part, later: Part, ends: _Ends) -> tuple[HypothesisTest, MomentMask, MomentMask]:
    """The later mean has the variance S/n of its own rows, and G V G' from the covariance V of the estimate."""
    assert fit.covariance is not None
    source = later.on(*ends[1]).source.at(fit.values)
    point = source.point
    source = source.near(point)
    estimate = source.covariance(point)
    jacobian = source.jacobian(point)
    # A parameter on a bound is held still, as in the fit's own standard errors.
    inherited = jacobian @ jnp.nan_to_num(fit.cov) @ jacobian.T
    white = whitener(estimate.matrix + source.size * inherited)
    statistic = source.statistic(white @ source.mean(point))
    status = first_failure(
        (fit.status != Status.OK, fit.status),
        (estimate.status_as_weight != Status.OK, estimate.status_as_weight),
        ((fit.unseen & (jacobian != 0)).any(), Status.TOO_FEW_ROWS),
        (~jnp.isfinite(statistic), Status.NOT_FINITE),
    )
    null = "the moments hold in the later rows"
    test = HypothesisTest.of(
        "Holdout", null, statistic, len(white), jnp.minimum(estimate.df, fit.covariance.df), status
    )
    earlier_leaks = earlier.leaks(*ends[0], point)
    later_leaks = later.leaks(*ends[1], point)
    return refused_if(earlier_leaks.any() | later_leaks.any(), test), earlier_leaks, later_leaks


def _fit_and_test(
    whole: Divisible, split: int, estimator: Callable[[Problem[Rows]], Gmm], optimizer: Any
) -> tuple[Fit, HypothesisTest, Rows]:
    """The earlier rows' fit, its test on the later ones, and the earlier rows' moments at that fit."""
    # The first later rows take their lags from the last earlier ones, so that no row of moments is lost.
    resumed = split - whole.lags
    earlier = whole.part(split)
    later = whole.part(whole.length - resumed, first=resumed)
    problem = _on(earlier, 0, split)
    fit = run(estimator(problem), problem, whole.sample, optimizer)
    test, earlier_leaks, later_leaks = _test(fit, earlier, later, ((0, split), (resumed, whole.length)))
    earlier.refuse_leaks(earlier_leaks)
    later.refuse_leaks(later_leaks)
    if has_failed(test):
        explanation = Status(int(test.status)).explanation
        raise EstimationError(f"The later rows give no test at the earlier rows' estimate. {explanation}", fit)
    return fit, test, problem.source.at(fit.values)


@suggests_keywords
def holdout(
    model: Moments,
    start: Params,
    data: Any,
    split: Any = 0.5,
    *,
    method: str = "iterated",
    covariance: Covariance | None = None,
    weight: Any = None,
    errors: str = "influence",
    bounds: Bounds = None,
    fixed: Fixed = None,
    optimizer: Any = None,
) -> Holdout:
    """Fit the full model and its baseline, each on its own, on the earlier rows, and test each on the later ones.

    The tests allow for the error in the estimates. So a stable model passes whatever its dark matter, which does harm
    only when the parameters shift.

    Args:
        model: A ``Model``; or a moment function, which has no baseline to test.
        start: Parameters, or an earlier fit.
        data: An array, a pytree of arrays, or a pandas or polars frame, oldest row first.
        split: The number of earlier rows, their share of the sample, or the date on which the later rows begin.
        method, covariance, weight, errors, bounds, fixed, optimizer: As for ``gmm``. The baseline takes its own
            block of ``weight``.

    Returns:
        ``test`` and ``baseline_test``, with the fits behind them.

    Raises:
        EstimationError: In a direct call, if the earlier rows give no fit or the later ones no test.

    Example:
        >>> economy = dm.models.BillRate()
        >>> found = dm.holdout(economy.model, economy.params, economy.data, split=0.6)
        >>> found.test.df, found.baseline_test.df
        (5, 3)
    """
    posed = functools.partial(pose, model, start, bounds=bounds, fixed=fixed)
    whole = Divisible.of(posed, data, covariance, "dm.holdout")
    dates = whole.sample.dates(whole.length)
    split = earlier_rows(split, whole.length, dates)
    later = Labels((pandas.RangeIndex(whole.length) if dates is None else dates)[split:])
    estimator = functools.partial(gmm_for, method=method, weight=weight, errors=errors)
    fit, test, source = _fit_and_test(whole, split, estimator, optimizer)
    if not isinstance(model, Model):
        return Holdout(test, None, fit, None, None, test.status, split, later)

    baseline = Divisible.of(functools.partial(posed, restrictions=False), data, covariance, "dm.holdout")
    count = len(baseline.problem.signature.moment_names)
    block = None if weight is None else fit.estimator.weight[:count, :count]
    # The baseline may read only series that have lost their lags already.
    baseline_split = split - (whole.length - baseline.length)
    alone = functools.partial(estimator, weight=block)
    baseline_fit, baseline_test, _ = _fit_and_test(baseline, baseline_split, alone, optimizer)
    status = first_failure((test.status != Status.OK, test.status), (True, baseline_test.status))
    return Holdout(test, baseline_test, fit, baseline_fit, measured(source, None)[0], status, split, later)
