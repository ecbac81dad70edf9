"""The effective sample size: how many more rows of fundamentals the restrictions are worth."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.mode import Mode
from darkmatter_jax.bayes.outcomes import NO_OUTCOMES, Outcomes, trace_outcomes
from darkmatter_jax.bayes.posterior import draw, likelihood_of, pose_rows, prepare
from darkmatter_jax.bayes.priors import Jeffreys, LogPrior
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target, over_same_rows
from darkmatter_jax.covariance import HAC, Covariance, Robust
from darkmatter_jax.covariance.autoregression import Lags
from darkmatter_jax.estimators.gel import lags_for
from darkmatter_jax.finite_sample.kl_divergence import Divergence, divergence, explain
from darkmatter_jax.finite_sample.marginal import jackknife, linear_feature, marginal, require_continuous, trace_scalar
from darkmatter_jax.finite_sample.mutual_information import Curve, information_curve
from darkmatter_jax.finite_sample.predictive import expected_information
from darkmatter_jax.inputs.checks import require, require_key, suggests_keywords
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import measure
from darkmatter_jax.measure.from_information import fragility_from_information
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.bisection import bisect
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.runtime.tracing import Program
from darkmatter_jax.status import Status, first_failure, has_failed, is_traced, nan_unless

_LARGEST_LOG_RATIO = 600.0


class EffectiveSample(Printable):
    """What the restrictions say about a feature, as an amount of baseline data.

    Attributes:
        kl: K, the divergence of the feature's full posterior from its baseline posterior.
        extra: m*, the whole number of further rows whose mutual information with the feature is K.
        ratio: ϱ_KL = (n + m*)/n.
        kl_se, extra_se, ratio_se: Their Monte Carlo standard errors.
        limit_kl, limit_ratio: What the large-sample theory gives for this sample.
        rows: n, the rows that both likelihoods used.
        fragility: The feature's Fisher fragility at the full posterior's mode.
        baseline, full: The two posteriors. Under a transformation they keep only their draws and diagnostics.
        status: ``Status.OK``, or why the numbers are NaN.
    """

    main_fields = ("kl", "kl_se", "extra", "ratio", "ratio_se", "limit_kl", "limit_ratio", "status")

    kl: Array
    extra: Array
    ratio: Array
    kl_se: Array
    extra_se: Array
    ratio_se: Array
    limit_kl: Array
    limit_ratio: Array
    rows: Array
    status: Array
    fragility: Fragility
    baseline: Posterior
    full: Posterior

    def to_dict(self) -> dict[str, Any]:
        """The estimates, their errors and their limits, as plain numbers."""
        return {name: getattr(self, name).tolist() for name in (*self.main_fields[:-1], "extra_se", "rows")}

    def report(self) -> Report:
        title = "Effective sample size"
        if self.status != Status.OK:
            return failure(title, self.status)
        cells = [
            ["divergence", self.kl, self.kl_se, self.limit_kl],
            ["ratio", self.ratio, self.ratio_se, self.limit_ratio],
            ["further rows", self.extra, self.extra_se, self.rows * (self.limit_ratio - 1)],
        ]
        meaning = (
            f"For {'the feature' if self.fragility.of_feature else 'the worst direction'}, the restrictions are worth "
            f"{number(self.extra)} more rows beside the sample's {int(self.rows):,}. Its fragility is "
            f"{number(self.fragility.worst_case)}. The ratio exceeds that when the restrictions move the estimate far."
        )
        table = Table(["", "estimate", "Monte Carlo s.e.", "large-sample"], cells)
        cautions = [line for part in (self.baseline, self.full, self.fragility) for line in part.cautions()]
        return Report(title, [table, meaning, self.baseline.note, *cautions])


@compiled
def _limit(measured: Fragility, feature: Function, targets: list[Target], modes: tuple[Mode, ...]) -> Array:
    """Theorem 2's value of K. Since direction · move = 1, the feature's slope along the move is √V_P."""
    value, rho = targets[0].apply(feature, modes[0].point), measured.worst_case
    is_theta = targets[1].signature.is_theta
    full_value, slope = jax.value_and_grad(targets[0].apply, 1)(feature, modes[1].point[is_theta])
    return (
        jnp.log(rho) + 1 / rho - 1 + targets[0].rows * ((value - full_value) / (slope @ measured.flat_move)) ** 2
    ) / 2


@compiled
def _prior_factorises(targets: list[Target], points: Array) -> Array:
    """Whether the prior of θ is the same at the nuisance parameters' start as at their draws."""
    is_theta = targets[1].signature.is_theta
    drawn = points[:, 0]
    gaps = jax.vmap(targets[1].log_prior)(drawn) - jax.vmap(targets[0].log_prior)(drawn[:, is_theta])
    swapped = jnp.where(is_theta, drawn[0], drawn)
    others = jax.vmap(targets[1].log_prior)(swapped) - targets[0].log_prior(drawn[0, is_theta])
    return jnp.all(jnp.abs(gaps - others) <= 1e-6 * (1 + jnp.abs(gaps)))


@compiled
def _solve(
    found: Divergence, curve: Curve, limit_kl: Array, rows: Array, statuses: tuple[Array, ...]
) -> dict[str, Array]:
    """Solve M(m) = K by bisection in the log ratio."""
    kl = found.value

    def information(log_ratio: Array) -> Array:
        return curve(rows * jnp.expm1(log_ratio))

    log_ratio = bisect(lambda log_ratio: information(log_ratio) - kl, 0.0, _LARGEST_LOG_RATIO, rounds=50)
    extra = jnp.floor(rows * jnp.expm1(log_ratio))
    variance = jackknife(found.over_full)[1] + jackknife(found.over_baseline - curve.replicates(extra))[1]
    ratio_se = (1 + extra / rows) * jnp.sqrt(variance) / ((information(log_ratio + 0.1) - information(log_ratio)) / 0.1)
    status = first_failure(
        *((status != Status.OK, status) for status in (*statuses, found.status)),
        (~jnp.isfinite(ratio_se), Status.INVALID_FEATURE),
        (log_ratio > _LARGEST_LOG_RATIO - 1, Status.DISJOINT),
    )
    numbers = {"kl": kl, "extra": extra, "ratio": (rows + extra) / rows, "kl_se": found.se, "ratio_se": ratio_se}
    numbers |= {"extra_se": rows * ratio_se, "limit_kl": limit_kl, "limit_ratio": jnp.exp(2 * limit_kl)}
    return nan_unless(status == Status.OK, numbers) | {"rows": rows, "status": status}


def covariance_with(lags: Lags) -> Covariance:
    """The covariance that goes with a filter of this order."""
    return Robust() if lags == 0 else HAC()


@compiled
def _three_keys(key: Array) -> list[Array]:
    return list(jax.random.split(key, 3))


@compiled
def _values_at(target: Target, point: Array) -> Array:
    return target.problem.source.moments.values_at(point)


def _exact_fragility(targets: list[Target], programs: list[Program], mode: Mode, feature: Feature | None) -> Fragility:
    """From the expected information of each likelihood at the full posterior's mode."""
    signature = targets[1].signature
    layout = signature.layout
    values = _values_at(targets[1], mode.point)
    xp = namespace(values, programs)
    baseline, full = (
        xp.asarray(expected_information(target, program, values))
        for target, program in zip(targets, programs, strict=True)
    )
    theta = np.array(signature.theta)

    def of_theta(params: dict[str, Array]) -> Any:
        point = jnp.stack([params[name] for name in signature.theta_names])
        return feature(layout.structure(layout.leaves(values, point, signature.theta)))  # pyright: ignore

    return fragility_from_information(
        baseline,
        full[np.ix_(signature.theta_first, signature.theta_first)],
        dict(zip(signature.theta_names, xp.asarray(values)[theta], strict=True)),
        feature and of_theta,
        names=signature.theta_names,
    )


@suggests_keywords
def effective_sample(
    model: Model,
    start: Params,
    data: Any,
    *,
    key: Array,
    feature: Feature | None = None,
    log_prior: LogPrior = None,
    bounds: Bounds = None,
    fixed: Any = None,
    lags: Lags | None = None,
    likelihood: str = "tilted",
    outcomes: Outcomes | None = None,
    chains: int = 8,
    draws: int = 1000,
) -> EffectiveSample:
    """How many further rows of baseline data would say as much about a feature as the restrictions do.

    It samples both posteriors, so the other arguments are those of ``posterior``.

    Args:
        feature: A scalar function of the baseline's parameters. The default is the worst direction.
        log_prior: The prior of both models, in which θ must be independent of the nuisance parameters.
        likelihood: With ``"exact"``, the model's baseline is the log-density of the fundamentals, and its
            restrictions are the log-density of the prices given them. ``outcomes`` must then cover both.

    Returns:
        The divergence, the further rows and the ratio, with their Monte Carlo errors and both posteriors.
    """
    require_model(model)
    require(not isinstance(log_prior, Jeffreys), "Both models must share one prior, so give `log_prior` as a function.")
    require(likelihood != "exact" or outcomes is not None, NO_OUTCOMES)
    *keys, further_key = _three_keys(require_key(key))
    lags = lags_for(lags, start)
    densities = [likelihood_of(model, likelihood, outcomes, restrictions=each)[1] for each in (False, True)]
    problem, sample = pose_rows(model, start, data, bounds, fixed)
    function = None if feature is None else trace_scalar(feature, problem.signature)
    full, full_mode = prepare(problem, sample, log_prior, lags, densities[1])
    alone = pose_rows(model, start, data, bounds, fixed, restrictions=False)
    baseline, baseline_mode = prepare(*alone, log_prior, lags, densities[0])
    targets = [baseline, full]
    modes = baseline_mode, full_mode

    programs = [trace_outcomes(outcomes, each, full.signature.layout) for each in densities if outcomes and each]
    if programs:
        measured = _exact_fragility(targets, programs, full_mode, feature)
    else:
        moments = problem.source.moments.at(_values_at(full, full_mode.point))
        measured = measure(Rows(moments, covariance_with(lags)), feature, sample)
        filters = over_same_rows(baseline.filter, full.filter)
        targets = [dataclasses.replace(each, filter=filter) for each, filter in zip(targets, filters, strict=True)]
    if function is None:
        weights = dict(zip(measured.names, namespace(measured).asarray(measured.flat_direction), strict=True))
        function = trace_scalar(linear_feature(full.signature, weights), full.signature)

    posteriors = [
        dataclasses.replace(draw(target, mode, key, chains, draws), outcomes=program)
        for target, mode, key, program in zip(targets, modes, keys, programs or [None, None], strict=True)
    ]
    continuity = require_continuous(targets[1], posteriors[1].flat_draws)
    independent = True
    if log_prior is not None and len(full_mode.point) > len(baseline_mode.point):
        independent = _prior_factorises(targets, posteriors[1].flat_draws)
        require(
            independent,
            "The prior ties θ to a nuisance parameter, so the baseline's is unclear. Make them independent.",
        )

    wide, narrow = (marginal(each, function, drawn.positions) for each, drawn in zip(targets, posteriors, strict=True))
    found = divergence(narrow, wide, targets[0], function, posteriors[0].positions)
    curve = information_curve(posteriors[0], wide, further_key)
    statuses = (
        *(each.status for each in (*posteriors[::-1], measured)),
        continuity,
        namespace(independent).where(independent, 0, Status.INVALID_INPUT.value),
    )
    numbers = _solve(found, curve, _limit(measured, function, targets, modes), posteriors[0].rows, statuses)
    if is_traced(numbers):
        # Without their densities, which hold the data, the posteriors are small enough to return from a sweep.
        posteriors = [dataclasses.replace(each, target=None, positions=None, outcomes=None) for each in posteriors]
    result = EffectiveSample(**numbers, fragility=measured, baseline=posteriors[0], full=posteriors[1])
    if has_failed(result):
        raise explain(result, result.status)
    return result
