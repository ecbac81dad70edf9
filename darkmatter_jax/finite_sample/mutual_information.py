"""The mutual information M(m) between a feature and m further rows from the posterior predictive distribution.

M(m) is the feature's entropy now, less its mean entropy after the new rows. Two estimates of that meet:

* Reweighting. New rows are counts c over the predictive rows at one draw, and they reweight every draw θ by
  exp(c · ln w(θ)). This is right for any shape, but once m is large too few draws keep any weight.
* Laplace. After many rows the posterior is normal around the draw that made them, with the Fisher information
  of those rows there. Its error falls like 1/(n + m).

So M is Laplace's value, plus the difference between the two where reweighting works, interpolated in 1/(n + m).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import evaluate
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
from darkmatter_jax.finite_sample.predictive import Counts, Drawn, Predictive, predictive_of
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_key, suggests_keywords
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.numerics.linalg import symmetric_spectrum
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.runtime.namespace import namespace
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


def _pooled(values: Array) -> Array:
    """The chains end to end."""
    return lax.collapse(values, 0, 2)


@compiled
def _laplace(predictive: Predictive, drawn: Drawn, feature: Marginal) -> _Laplace:
    spread = normal_approximation(drawn.position)[1]
    chosen = jax.tree.map(lambda leaf: spaced(leaf, _LAPLACE_PER_CHAIN), drawn)
    information = predictive.map(lambda one: predictive.information(one, spread), jax.tree.map(_pooled, chosen))
    information = information.reshape(*chosen.position.shape, -1)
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


@compiled_with_static(4, 5)
def _further_rows(
    predictive: Predictive, drawn: Drawn, laplace: _Laplace, key: Array, rungs: int, per_chain: int
) -> tuple[Drawn, Counts]:
    """Some draws of each chain, and a further sample from each at every rung. The rungs share their random numbers."""
    sources = jax.tree.map(lambda leaf: _pooled(spaced(leaf, per_chain)), drawn)
    weights = predictive.map(predictive.probabilities, sources)
    sizes = _RUNGS[:rungs] * laplace.doubling
    return sources, _poisson(weights * sizes[:, None, None], normals(key, weights.shape))


def _log_likelihoods(shared: tuple[Predictive, Drawn, Counts], block: Drawn) -> Array:
    predictive, sources, counts = shared
    return jnp.nan_to_num(predictive.log_likelihoods(sources, counts, block), nan=-jnp.inf)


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


def _stratified(positions: Array, feature: Marginal) -> tuple[Array, Marginal]:
    """A few evenly ranked draws of each chain. For one parameter they do as well as all, and save most of the tilts."""
    xp = namespace(positions, feature)
    chains, draws = feature.scores.shape
    count = min(draws, _LAPLACE_PER_CHAIN)
    strata = np.random.default_rng(0).permuted(np.tile(np.arange(count), (chains, 1)), axis=1)
    ranks = ((strata + (np.arange(chains)[:, None] + 0.5) / chains) * draws / count).astype(int)
    rows = np.arange(chains)[:, None]
    kept = rows, xp.argsort(xp.asarray(positions)[..., 0], axis=1)[rows, ranks]
    positions, scores, gradients = (xp.asarray(each)[kept] for each in (positions, feature.scores, feature.gradients))
    return positions, feature._replace(scores=scores, gradients=gradients)


def information_curve(posterior: Posterior, feature: Marginal, key: Array) -> Curve:
    """M for every m."""
    predictive = predictive_of(posterior)
    positions = posterior.positions
    if positions.shape[-1] == 1:
        positions, feature = _stratified(positions, feature)
    chains, draws, size = positions.shape
    xp = namespace(positions, predictive)
    drawn = Drawn(xp.asarray(positions), evaluate(predictive.target, positions).eta)
    laplace = _laplace(predictive, drawn, feature)

    row_bytes = 8 * predictive.rows
    rungs = max(int(np.sum((1 + _RUNGS) ** (size / 2) * _FEWEST_EFFECTIVE < chains * draws)), 1)
    per_chain = int(np.clip(min(_MATRIX_BYTES // (row_bytes * rungs * chains), draws // 16), 1, _SAMPLES_PER_CHAIN))
    samples = _further_rows(predictive, drawn, laplace, key, rungs, per_chain)
    block = int(np.clip(_MATRIX_BYTES // (8 * row_bytes), 1, 128))
    members = np.arange(-(-chains * draws // block) * block).reshape(-1, block) % (chains * draws)
    blocks = jax.tree.map(lambda leaf: leaf[np.divmod(members, draws)], drawn)
    log_likelihoods = map_lanes(_log_likelihoods, (predictive, *samples), blocks, predictive.target.lane_bytes)
    return _curve(laplace, feature.scores, log_likelihoods, rungs)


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
        posterior: A result of ``posterior``. One from an exact likelihood must have been given its ``outcomes``.
        m: A number of rows, or an array of them, which costs no more.
        key: A JAX random key.
        feature: A scalar function of the parameters. It can be left out if there is only one.

    Returns:
        The information, with its Monte Carlo standard error.
    """
    target, m = target_of(posterior, "posterior"), as_real(m, "`m`")
    require((m >= 0) & (m < np.inf), "`m` is a number of rows, so it must be finite and not negative.")
    require(feature is not None or len(posterior.names) == 1, "There are several parameters. Give a scalar `feature`.")
    function = trace_scalar(feature or linear_feature(target.signature, {posterior.names[0]: 1.0}), target.signature)
    statuses = posterior.status, require_continuous(target, posterior.flat_draws)
    found = marginal(target, function, posterior.positions)
    curve = information_curve(posterior, found, require_key(key))
    result = _estimate(curve, m, posterior.rows, statuses, found.has_density)
    if has_failed(result):
        raise explain(result, result.status)
    return result
