"""The mutual information M(m) between a feature and m further rows from the posterior predictive distribution.

M(m) is the feature's entropy now, less its mean entropy after the new rows. Two estimates of that meet:

* Reweighting. New rows are counts c over the tilted sample at one draw, and they reweight every draw θ by
  exp(c · ln w(θ)). This is right for any shape, but once m is large too few draws keep any weight.
* Laplace. After many rows the posterior is normal around the draw that made them, with the Fisher information
  of the tilted sample there. Its error falls like 1/(n + m).

So M is Laplace's value, plus the difference between the two where reweighting works, interpolated in 1/(n + m).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.finite_sample.kl_divergence import explain
from darkmatter_jax.finite_sample.marginal import (
    Marginal,
    MonteCarloEstimate,
    inclusion,
    jackknife,
    linear_feature,
    marginal,
    normal_approximation,
    replicate_means,
    require_continuous,
    spaced,
    target_of,
    trace_scalar,
)
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_key, suggests_keywords
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.numerics.linalg import symmetric_spectrum
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless

# Sizes at which to reweight, as multiples of the size that would double the posterior's precision.
_RUNGS = np.array([1 / 4, 1, 3, 15, 63])
_FEWEST_EFFECTIVE = 25
_LAPLACE_PER_CHAIN, _SAMPLES_PER_CHAIN = 128, 32
_MATRIX_BYTES = 2**28
_MOST_BY_INVERSION = 6.0


class _Laplace(NamedTuple):
    """For each of some draws, the feature's variance after m rows is Σ shares / (1 + m rates)."""

    rates: Array
    shares: Array
    start: Array  # replicates of the value at m = 0

    def __call__(self, m: Array) -> Array:
        return self.start - replicate_means(jnp.log(jnp.sum(self.shares / (1 + m * self.rates), axis=-1))) / 2

    @property
    def doubling(self) -> Array:
        """About how many rows the posterior is worth."""
        return 1 / jnp.mean(self.rates)


class Curve(NamedTuple):
    """M as a function of m."""

    laplace: _Laplace
    nearness: Array  # n/(n + m) at each rung, ascending
    corrections: Array  # replicates of what Laplace's value lacks there

    def replicates(self, m: Array) -> Array:
        nearness = 1 / (1 + m / self.laplace.doubling)
        return self.laplace(m) + jax.vmap(jnp.interp, (None, None, 1))(nearness, self.nearness, self.corrections)

    def __call__(self, m: Array) -> Array:
        replicates = self.replicates(m)
        return replicates[0] - jackknife(replicates)[0]


def _tilted_at(shared: tuple[Target, Array], positions: Array) -> Array:
    """The Fisher information of one row at each position, in units of the posterior's spread."""
    target, spread = shared

    def information(position: Array) -> Array:
        log_weights, scores = target.problem.source.moments.derivatives(
            lambda step: target.log_weights(target.bounded(position + spread @ step)[0]), jnp.zeros(len(position))
        )
        return (scores * target.weights(log_weights)) @ scores.T

    return lax.map(information, positions)


@compiled
def _laplace(information: Array, spread: Array, feature: Marginal) -> _Laplace:
    usable = jnp.isfinite(information).all(axis=(-2, -1), keepdims=True)
    # Quadrature can put a stray draw just outside the hull.
    information = jnp.where(usable, information, jnp.nanmean(information, axis=(0, 1)))
    rates, vectors = jax.vmap(jax.vmap(symmetric_spectrum))(information)
    slopes = feature.gradients @ spread
    squares = jnp.sum(slopes**2, axis=-1, keepdims=True)
    shares = jnp.einsum("cdi,cdij->cdj", spaced(slopes / jnp.sqrt(squares), _LAPLACE_PER_CHAIN), vectors) ** 2
    start = feature.entropy - replicate_means(jnp.log(2 * np.pi * np.e * squares[..., 0])) / 2
    return _Laplace(jnp.maximum(rates, 0), shares, start)


def _poisson(means: Array, normals: Array) -> Array:
    """Counts by inversion, or by a skewed normal where the mean is large.

    Independent counts make the total Poisson and not exactly m, which lowers M by at most 1/(16 n).
    """
    levels, term = jax.scipy.special.ndtr(normals), jnp.exp(-means)
    total, counts = term, jnp.zeros_like(means)
    for count in range(1, 21):
        counts, term = counts + (levels > total), term * means / count
        total = total + term
    return jnp.where(means < _MOST_BY_INVERSION, counts, means + jnp.sqrt(means) * normals + (normals**2 - 1) / 6)


def _log_weights(target: Target, positions: Array) -> Array:
    return target.map(lambda position: target.log_weights(target.bounded(position)[0]), positions)


@compiled_with_static(4)
def _further_rows(target: Target, positions: Array, sizes: Array | np.ndarray, key: Array, per_chain: int) -> Array:
    """Counts of shape (sizes × chains × per_chain, rows). The sizes share their random numbers."""
    weights = target.weights(
        jnp.nan_to_num(_log_weights(target, spaced(positions, per_chain).reshape(-1, positions.shape[-1])))
    )
    counts = _poisson(weights * sizes[:, None, None], jax.random.normal(key, weights.shape))
    return counts.reshape(-1, weights.shape[1])


def _log_likelihoods(shared: tuple[Target, Array], positions: Array) -> Array:
    target, counts = shared
    return jnp.nan_to_num(_log_weights(target, positions) @ counts.T, nan=-jnp.inf)


def _entropies(scores: Array, log_likelihoods: Array) -> tuple[Array, Array]:
    """Replicates of the entropy of the reweighted normal scores, up to a constant, and the effective draws."""
    weights = jax.nn.softmax(log_likelihoods, axis=None)
    mean = jnp.sum(weights * scores)
    variance = jnp.sum(weights * (scores - mean) ** 2) + 1e-300
    standard = (scores - mean) / jnp.sqrt(variance)
    bell = jnp.exp(-(standard**2) / 2)
    # Hyvärinen's two contrasts measure how far the entropy falls short of a normal law's with this variance.
    odd, even = standard * (bell - 8**-0.5), bell - 0.5**0.5 + (standard**2 - 1) * 32**-0.5
    sums = jnp.stack([jnp.sum(weights * term, axis=1) for term in (1, standard, standard**2, odd, even)])
    total, *totals = sums @ inclusion(len(scores)).T
    first, second, odd, even = (each / total for each in totals)
    shortfall = 36 / (8 * 3**0.5 - 9) * odd**2 + 24 / (16 * 3**0.5 - 27) * even**2
    # A sample from far in a tail can leave most of the weight on one chain's few draws, which measure nothing.
    is_spread = total.min() > 0.4
    entropies = jnp.where(is_spread, jnp.log(variance * (second - first**2)) / 2 - shortfall, jnp.nan)
    return entropies, is_spread / jnp.sum(weights**2)


@compiled_with_static(3)
def _curve(laplace: _Laplace, scores: Array, log_likelihoods: Array, count: int) -> Curve:
    chains, rungs = len(scores), _RUNGS[:count]
    columns = log_likelihoods.reshape(-1, log_likelihoods.shape[-1])[: scores.size].T.reshape(-1, *scores.shape)
    entropies, effective = lax.map(
        lambda column: _entropies(scores, column), jnp.concatenate([columns, 0 * scores[None]])
    )
    # A replicate also leaves out the new samples that its missing chain made.
    included = inclusion(chains).T[:, None] > 0
    after = jnp.nanmean(
        jnp.where(included, entropies[:-1].reshape(count, chains, -1, chains + 1), jnp.nan), axis=(1, 2)
    )
    corrections = entropies[-1] - after - jax.vmap(laplace)(laplace.doubling * rungs)
    works = (jnp.mean(effective[:-1].reshape(count, -1) >= _FEWEST_EFFECTIVE, axis=1) >= 0.85) & jnp.isfinite(
        corrections
    ).all(axis=1)

    # A rung that fails joins m = ∞, where Laplace's value is exact. At m = 0 there is no information.
    nearness = jnp.concatenate([jnp.zeros(1), jnp.where(works, 1 / (1 + rungs), 0), jnp.ones(1)])
    corrections = jnp.vstack([jnp.zeros(chains + 1), jnp.where(works[:, None], corrections, 0), -laplace.start])
    order = jnp.argsort(nearness)
    return Curve(laplace, nearness[order], corrections[order])


@compiled_with_static(1)
def _arrange(positions: Array, block: int) -> tuple[Array, Array, Array]:
    """The posterior's spread, the draws for Laplace's value, and all draws in blocks."""
    flat = positions.reshape(-1, positions.shape[-1])
    blocks = jnp.resize(flat, (-(-len(flat) // block), block, flat.shape[1]))
    return normal_approximation(positions)[1], spaced(positions, _LAPLACE_PER_CHAIN), blocks


@compiled
def _stratified(positions: Array, feature: Marginal) -> tuple[Array, Marginal]:
    """A few evenly ranked draws of each chain. For one parameter they do as well as all, and save most of the tilts."""
    (chains, draws), count = feature.scores.shape, min(feature.scores.shape[1], _LAPLACE_PER_CHAIN)
    strata = np.random.default_rng(0).permuted(np.tile(np.arange(count), (chains, 1)), axis=1)
    ranks = ((strata + (np.arange(chains)[:, None] + 0.5) / chains) * draws / count).astype(int)
    rows = np.arange(chains)[:, None]
    kept = rows, jnp.argsort(positions[..., 0], axis=1)[rows, ranks]
    return positions[kept], feature._replace(scores=feature.scores[kept], gradients=feature.gradients[kept])


def information_curve(target: Target, positions: Array, feature: Marginal, key: Array) -> Curve:
    """M for every m, from a limited-information posterior's draws."""
    if positions.shape[-1] == 1:
        positions, feature = _stratified(positions, feature)
    (chains, draws, size), row_bytes = positions.shape, 8 * target.signature.rows
    spread, chosen, blocks = _arrange(positions, int(np.clip(_MATRIX_BYTES // (8 * row_bytes), 1, 128)))
    laplace = _laplace(map_lanes(_tilted_at, (target, spread), chosen, target.lane_bytes), spread, feature)

    count = max(int(np.sum((1 + _RUNGS) ** (size / 2) * _FEWEST_EFFECTIVE < chains * draws)), 1)
    per_chain = int(np.clip(min(_MATRIX_BYTES // (row_bytes * count * chains), draws // 16), 1, _SAMPLES_PER_CHAIN))
    counts = _further_rows(target, positions, _RUNGS[:count] * laplace.doubling, key, per_chain)
    return _curve(
        laplace, feature.scores, map_lanes(_log_likelihoods, (target, counts), blocks, target.lane_bytes), count
    )


@compiled
def _estimate(
    curve: Curve, m: Array, rows: Array, statuses: tuple[Array, ...], has_density: Array
) -> MonteCarloEstimate:
    replicates = jnp.moveaxis(jax.vmap(curve.replicates)(m.ravel()), 1, 0).reshape(-1, *m.shape)
    bias, variance = jackknife(replicates)
    status = first_failure(
        *((status != Status.OK, status) for status in statuses),
        (~jnp.all((m >= 0) & (m < jnp.inf)), Status.INVALID_INPUT),
        (~has_density | ~jnp.isfinite(replicates).all(), Status.INVALID_FEATURE),
    )
    value, se = nan_unless(status == Status.OK, (jnp.maximum(replicates[0] - bias, 0), jnp.sqrt(variance)))
    return MonteCarloEstimate(value, se, jnp.log1p(m / rows) / 2, status, "Mutual information")


@suggests_keywords
def mutual_information(
    posterior: Posterior, m: Any, *, key: Array, feature: Feature | None = None
) -> MonteCarloEstimate:
    """What ``m`` further rows from the posterior predictive distribution would say about a feature, in nats.

    The result's ``limit`` is ½ ln((n + m)/n).

    Args:
        posterior: A limited-information posterior.
        m: A number of rows, or an array of them, which costs no more.
        key: A JAX random key.
        feature: A scalar function of the parameters. It can be left out if there is only one.
    """
    target, m = target_of(posterior, "posterior"), as_real(m, "`m`")
    require(
        not target.exact,
        "Further rows are drawn from the tilted sample, so give a posterior of moments, such as dm.score.",
    )
    require((m >= 0) & (m < np.inf), "`m` is a number of rows, so it must be finite and not negative.")
    require(feature is not None or len(posterior.names) == 1, "There are several parameters. Give a scalar `feature`.")
    function = trace_scalar(feature or linear_feature(target.signature, {posterior.names[0]: 1.0}), target.signature)
    statuses = posterior.status, require_continuous(target, posterior.flat_draws)
    found = marginal(target, function, posterior.positions)
    curve = information_curve(target, posterior.positions, found, require_key(key))
    result = _estimate(curve, m, posterior.rows, statuses, found.has_density)
    if has_failed(result):
        raise explain(result, result.status)
    return result
