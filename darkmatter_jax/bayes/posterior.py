"""Sample the posterior of a moment function or of an exact likelihood."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.bayes.diagnostics import MOST_RHAT, Draws
from darkmatter_jax.bayes.mcmc import SEGMENT, run_chains
from darkmatter_jax.bayes.mode import Mode, find_mode
from darkmatter_jax.bayes.outcomes import Outcomes, trace_outcomes
from darkmatter_jax.bayes.priors import Jeffreys, LogPrior, trace_prior
from darkmatter_jax.bayes.quadrature import integrate
from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.covariance import Robust
from darkmatter_jax.covariance.autoregression import Lags, require_lags
from darkmatter_jax.estimators.gel import lags_for
from darkmatter_jax.estimators.mle import LogDensity, as_moments, one_per_row
from darkmatter_jax.inputs.checks import (
    listing,
    require,
    require_choice,
    require_count,
    require_flag,
    require_key,
    suggests_keywords,
)
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import Bounds, Params
from darkmatter_jax.moments.binding import require_finite_moments
from darkmatter_jax.moments.model import Model, Moments
from darkmatter_jax.moments.problem import Problem, pose, require_rows_of
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.report import number
from darkmatter_jax.runtime.compilation import compiled_with_static
from darkmatter_jax.runtime.loops import without_derivative
from darkmatter_jax.runtime.tracing import arguments_read
from darkmatter_jax.status import EstimationError, Status, has_failed, is_traced, nan_unless

_MOST_NUMBERS = 10**8


def pose_rows(
    moments: Moments, start: Params, data: Any, bounds: Bounds = None, fixed: Any = None, *, restrictions: bool = True
) -> tuple[Problem[Rows], Sample]:
    """The problem behind a likelihood, whose rows count as uncorrelated once they are filtered."""
    problem, sample = pose(moments, start, data, Robust(), bounds=bounds, fixed=fixed, restrictions=restrictions)
    require(
        len(problem.signature.free) > 0, "Every parameter is fixed, so there is nothing to estimate. See dm.s_test."
    )
    return require_rows_of(problem, "A likelihood"), sample


def likelihood_of(
    moments: Moments, likelihood: str, outcomes: Outcomes | None, *, restrictions: bool = True
) -> tuple[Moments, LogDensity | None]:
    """The function to pose, and the log-density of a row if the likelihood is exact."""
    require_choice("likelihood", likelihood, ("tilted", "exact"))
    if likelihood == "tilted":
        require(outcomes is None, '`outcomes` is for likelihood="exact" only. Drop it, or give that.')
        return moments, None
    if not isinstance(moments, Model):
        return as_moments(moments), one_per_row(moments)
    parts = [one_per_row(part) for part in (moments.baseline, moments.restrictions)[: 1 + restrictions]]
    return moments, lambda params, data: sum(part(params, data) for part in parts)


def _require_proper(target: Target) -> None:
    """Refuse the flat priors that are plainly improper, which sampling would be slow to show."""
    problem, signature = target.problem, target.signature
    widths = problem.high - problem.low
    if target.prior is not None or is_traced(widths) or np.isfinite(np.asarray(widths)).all():
        return
    layout = signature.layout
    keys, is_read = layout.keys or ["params"], arguments_read(problem.source.moments.program, layout.shapes)
    unread = layout.positions(key for key, read in zip(keys, is_read, strict=True) if not read)
    idle = [
        layout.names[at] for at, width in zip(signature.free, widths, strict=True) if at in unread and width == np.inf
    ]
    require(not idle, f"The likelihood does not depend on {listing(idle)}. Name it in `fixed`, or give it a prior.")
    if not target.exact:
        signature.require_enough_moments()


def prepare(
    problem: Problem[Rows], sample: Sample, log_prior: LogPrior, lags: Any, density: LogDensity | None = None
) -> tuple[Target, Mode]:
    """Trace and check the prior, fit the filter and find the mode. A ``density`` marks the likelihood as exact."""
    exact = density is not None
    prior = trace_prior(log_prior, problem, density)
    target = Target(problem, prior, exact=exact, jeffreys=isinstance(log_prior, Jeffreys) and not exact)
    _require_proper(target)
    target, mode = find_mode(without_derivative(target), 0 if exact else require_lags(lags, *target.signature.shape))
    if not has_failed(mode):
        return target, mode

    require(
        int(mode.status) != Status.INVALID_INPUT,
        "The prior excludes the start: `log_prior` is -inf or NaN there. Start inside it.",
    )
    require(
        mode.status != Status.NO_CONVERGENCE,
        "A posterior is so narrow beside its bounds or its value that rounding would blur it. Give None in place of a "
        "huge bound, or measure the parameter from a nearer origin.",
    )
    matrix = require_finite_moments(problem.source.moments, sample, "the start")
    if mode.status == Status.REDUNDANT_MOMENTS:
        explanation = Robust().explain_singular(matrix, target.signature.moment_names)
        raise ValueError(f"No feasible parameter was found. {explanation}")
    raise EstimationError(
        "No feasible parameter was found: at the GMM estimate, around it and at the start, no positive weights on the "
        "rows satisfy the moments within the bounds and the prior. Drop moments, widen the bounds, or use an exact "
        "likelihood or dm.abc_posterior."
    )


@compiled_with_static(3)
def _assemble(target: Target, mode: Mode, draws: Draws, note: str) -> Posterior:
    misses = (mode.status == Status.OK) & mode.missed(draws.positions).any()
    status = jnp.where(misses, jnp.int32(Status.SEVERAL_MODES), draws.status)
    positions = nan_unless(status == Status.OK, draws.positions)
    return Posterior(
        flat_draws=target.bounded(positions)[0],
        status=status,
        signature=target.signature,
        note=note,
        infeasible=draws.infeasible,
        thinning=draws.thinning,
        rows=jnp.asarray(target.rows),
        flat_mode=mode.point,
        flat_rhat=draws.rhat,
        flat_ess=draws.ess,
        positions=positions,
        target=None,
    )


def _explain_mixing(result: Posterior) -> str:
    if len(result.names) == 1:
        found = f"The posterior of {result.names[0]!r} has mass without end in a tail, or peaks too far apart."
    else:
        rhat, ess = np.nan_to_num(result.flat_rhat, nan=np.inf), np.nan_to_num(result.flat_ess)
        slow = [name for name, bad in zip(result.names, (rhat >= MOST_RHAT) | (ess == ess.min()), strict=True) if bad]
        figures = f"R-hat is {rhat.max():.3f}, with {ess.min():.0f} effective draws"
        found = f"The chains did not mix in {listing(slow)}: {figures}."
    return f"{found} It may be improper, weakly identified or have several modes. Give `bounds` or a proper prior."


def _explain_modes(target: Target, mode: Mode, draws: Draws) -> str:
    def describe(point: Array) -> str:
        pairs = zip(target.signature.free_names, point, strict=True)
        return ", ".join(f"{name} = {number(value)}" for name, value in pairs)

    shares = np.asarray(mode.missed(draws.positions))
    other = target.bounded(mode.peaks.position[shares.argmax()])[0]
    return (
        f"The posterior has several modes. The start leads to {describe(mode.point)}, but about {shares.max():.0%} of "
        f"the mass lies near {describe(other)}. If that holds nearly all and is plausible, start there. Otherwise keep "
        "one mode with `bounds` or a prior."
    )


def draw(target: Target, mode: Mode, key: Array, chains: Any, draws: Any) -> Posterior:
    """Sample a prepared posterior. In a direct call, raise if that fails."""
    size = len(target.signature.free)
    chains, draws = require_count("chains", chains, 4), require_count("draws", draws, SEGMENT)
    require(
        chains * draws * size <= _MOST_NUMBERS,
        f"A posterior holds at most {_MOST_NUMBERS:,} numbers. Ask for fewer `draws`.",
    )
    found = (integrate if size == 1 else run_chains)(target, mode, require_key(key), chains, draws)
    prior = "Jeffreys'" if target.jeffreys else "flat" if target.prior is None else "given"
    note = f"Likelihood: {'exact' if target.exact else 'limited-information'}. Prior: {prior}."
    result = dataclasses.replace(_assemble(target, mode, found, note), target=target)
    if has_failed(result):
        several = int(result.status) == Status.SEVERAL_MODES
        raise EstimationError(_explain_modes(target, mode, found) if several else _explain_mixing(result), result)
    return result


@suggests_keywords
def posterior(
    moments: Moments,
    start: Params,
    data: Any,
    *,
    key: Array,
    log_prior: LogPrior = None,
    bounds: Bounds = None,
    fixed: Any = None,
    lags: Lags | None = None,
    likelihood: str = "tilted",
    outcomes: Outcomes | None = None,
    restrictions: bool = True,
    chains: int = 8,
    draws: int = 1000,
) -> Posterior:
    """Sample prior × limited-information likelihood. Nothing needs tuning.

    ``start``, ``data``, ``bounds``, ``fixed`` and ``lags`` are as for ``gel``.

    Args:
        moments: A moment function or a ``Model``; or, if the likelihood is exact, a log-density as for ``mle`` or
            a ``Model`` of two: that of the fundamentals, and that of the prices given them.
        key: A JAX random key.
        log_prior: A JAX function of the parameters, or ``Jeffreys()``. The default is flat within the bounds.
        likelihood: ``"tilted"`` or ``"exact"``.
        outcomes: For an exact likelihood, as for ``Jeffreys``. ``mutual_information`` draws further rows from them.
        restrictions: False for the posterior of a model's baseline alone.
        chains: How many chains to run.
        draws: How many draws to keep from each.

    Returns:
        The draws, with their means, credible intervals and diagnostics.

    Raises:
        EstimationError: In a direct call, if no parameter is feasible, the chains do not mix, or they miss a mode.

    Example:
        >>> flips = 1.0 * (np.arange(40) < 9)
        >>> found = dm.posterior(lambda p, x: x - p, 0.5, flips, key=jax.random.key(0), bounds=[(0, 1)], lags=0)
        >>> round(float(found.mean), 2)
        0.24
    """
    require_key(key)
    require_flag("restrictions", restrictions)
    function, density = likelihood_of(moments, likelihood, outcomes, restrictions=restrictions)
    posed = pose_rows(function, start, data, bounds, fixed, restrictions=restrictions)
    target, mode = prepare(*posed, log_prior, lags_for(lags, start), density)
    outcomes = log_prior.outcomes if outcomes is None and isinstance(log_prior, Jeffreys) else outcomes
    program = trace_outcomes(outcomes, density, target.signature.layout) if outcomes and density else None
    return dataclasses.replace(draw(target, mode, key, chains, draws), outcomes=program)
