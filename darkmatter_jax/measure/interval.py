"""A bootstrap interval for the worst case.

The sample worst case is biased upward: noise in S and G passes for information, and a maximum picks the luckiest
direction. The bootstrap sees that bias only roughly, and understates it when the top eigenvalues are tied. So
the interval, which is built on a log scale, allows for any bias from half to one and a half times the bootstrap's.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import HAC, Clustered, Covariance
from darkmatter_jax.inputs.checks import require, require_count, require_key, require_level, suggests_keywords
from darkmatter_jax.inputs.parameters import Params
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import Problem, measure, pose
from darkmatter_jax.measure.information import mean_jacobian
from darkmatter_jax.measure.resampling import Blocks, Clusters
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.spectrum import compare, information_roots
from darkmatter_jax.moments.model import Model
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.report import Printable, Report, failure, number
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import EstimationError, Status, first_failure, has_failed, nan_unless

_BIAS_MULTIPLES = np.array([0.5, 1.5])


class FragilityInterval(Printable):
    """A confidence interval for the worst case λ₁. Subtract 1 from each end for the dark matter.

    Attributes:
        low, high: The interval. It corrects an upward bias, so with many moments the estimate can lie above it.
        level: The nominal coverage.
        draws: The worst case in each bootstrap sample, or NaN where that sample was degenerate.
        block_length: The number of rows in a block, or 0 if whole clusters were drawn.
        fragility: The measure in the sample itself.
        status: ``Status.OK``, or why the interval is NaN.
    """

    main_fields = ("low", "estimate", "high", "status")

    low: Array
    high: Array
    level: Array
    draws: Array
    block_length: Array
    fragility: Fragility
    status: Array

    @property
    def estimate(self) -> Array:
        """The worst case in the sample itself."""
        return self.fragility.worst_case

    @property
    def failures(self) -> Array:
        """How many bootstrap samples were degenerate. Each counts as lying outside the interval."""
        return jnp.isnan(self.draws).sum(axis=-1)

    def to_dict(self) -> dict[str, Any]:
        """The interval and its settings, as plain numbers."""
        names = ("low", "high", "level", "block_length", "failures")
        return {name: getattr(self, name).tolist() for name in names} | {"replications": self.draws.shape[-1]}

    def report(self) -> Report:
        title = "Interval for the worst case"
        if self.status != Status.OK:
            return failure(title, self.status)
        units = f"blocks of length {int(self.block_length)}" if int(self.block_length) else "whole clusters"
        failures = f", {int(self.failures)} of them degenerate" if int(self.failures) else ""
        sentence = (
            f"{100 * float(self.level):g}% interval: {number(self.low)} to {number(self.high)}, allowing for the "
            f"upward bias of the estimate, {number(self.estimate)}. From {len(self.draws)} bootstrap samples of "
            f"{units}{failures}, with the parameters held at their given values."
        )
        return Report(title, [sentence, *self.fragility._caution()])


@compiled
def _scheme(problem: Problem, covariance: Covariance, move: Array, block_length: Any) -> Blocks | Clusters:
    point = problem.moments.point
    series, slopes = jax.jvp(problem.moments, [point], [jnp.zeros_like(point).at[: len(move)].set(move)])
    if isinstance(covariance, Clustered):
        return Clusters(covariance, series)
    return Blocks.of(covariance, series, slopes, block_length)


def _replicate(shared: tuple[Problem, Blocks | Clusters, Array], index: Array) -> Array:
    problem, scheme, key = shared
    weights, covariance = scheme.draw(jax.random.fold_in(key, index))
    jacobian = mean_jacobian(problem.moments, weights)
    roots = information_roots(jacobian, whitener(covariance.matrix), problem.moments.signature)
    spectrum = compare(roots, problem.feature_jacobian())
    return nan_unless(covariance.definite & (spectrum.status == Status.OK), spectrum.eigenvalues[0])


@compiled
def _interval(fragility: Fragility, draws: Array, level: Array, block_length: Array) -> FragilityInterval:
    logs, estimate = jnp.log(draws), jnp.log(fragility.worst_case)
    centre = jnp.nanmedian(logs)
    distances = jnp.sort(jnp.where(jnp.isnan(logs), jnp.inf, jnp.abs(logs - centre)))
    rank = jnp.ceil(level * (len(draws) + 1) - 1e-9)
    radius = distances[jnp.int32(rank) - 1]
    corrected = estimate - _BIAS_MULTIPLES * (centre - estimate)
    status = first_failure(
        (fragility.status != Status.OK, fragility.status),
        (~(rank <= len(draws)), Status.INVALID_INPUT),
        (jnp.isinf(radius), Status.RESAMPLES_FAILED),
    )
    ends = jnp.exp(jnp.maximum(jnp.array([corrected.min() - radius, corrected.max() + radius]), 0))
    low, high = nan_unless(status == Status.OK, ends)
    return FragilityInterval(low, high, level, draws, block_length, fragility, status)


@suggests_keywords
def fragility_interval(
    model: Model,
    params: Params,
    data: Any,
    covariance: Covariance = HAC(),
    feature: Feature | None = None,
    *,
    key: Array,
    level: Any = 0.95,
    replications: int = 999,
    block_length: int | None = None,
) -> FragilityInterval:
    """A block-bootstrap confidence interval for the worst case at the given parameters.

    The first five arguments are those of ``fragility``. Rows of the moments are resampled, not rows of the data,
    so lags and recursions inside a moment function stay whole. The parameters are not estimated again.

    Args:
        key: A JAX random key.
        level: The nominal coverage.
        replications: The number of bootstrap samples.
        block_length: The rows in a block. By default it is chosen from the data for ``HAC`` and is 1 for ``Robust``.
            ``Clustered`` draws whole clusters.
    """
    key, level, replications = require_key(key), require_level(level), require_count("replications", replications, 1)
    require(level * (replications + 1) <= replications, f"{replications} replications are too few for this level.")
    problem, sample = pose(model, params, data, feature)
    signature = problem.moments.signature
    if block_length is not None:
        block_length = require_count("block_length", block_length, 1)
        require(2 * block_length <= signature.rows, f"`block_length` can be at most half of the {signature.rows} rows.")
        require(not isinstance(covariance, Clustered), "Whole clusters are resampled, so drop `block_length`.")

    fragility = measure(problem, sample, covariance)
    scheme = _scheme(problem, covariance, fragility._move, block_length)
    draws = map_lanes(_replicate, (problem, scheme, key), np.arange(replications), signature.matrix_bytes)
    result = _interval(fragility, draws, level, scheme.length)
    if has_failed(result):
        raise EstimationError(
            f"{int(result.failures)} of {replications} bootstrap samples had redundant moments or unidentified "
            "parameters, as happens when a moment rests on a few rows. Use more data or fewer moments.",
            result,
        )
    return result
