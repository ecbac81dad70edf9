"""The marginal posterior of a scalar feature, and the jackknife over chains that every estimate here uses.

A statistic has one *replicate* from all chains, and then one without each chain in turn. Chains are independent, so
those give its Monte Carlo error and remove its bias of order 1/draws, whatever the autocorrelation.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.result import Posterior
from darkmatter_jax.bayes.target import Target
from darkmatter_jax.inputs.checks import require
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.moments.diagnosis import explain_jumps
from darkmatter_jax.moments.functions import Function, trace_function
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.linalg import gram_root
from darkmatter_jax.report import Printable, Report, Table, failure, number
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.status import Status, first_failure, is_traced

# The feature is taken to be piecewise linear in its normal score between these knots. That is exact for a normal
# law of any width, so no bandwidth is needed.
_KNOTS = np.linspace(-2.4, 2.4, 17)
_EDGES = np.concatenate([[-np.inf], _KNOTS, [np.inf]])
_normal_cdf = np.vectorize(NormalDist().cdf)  # SciPy's would add a tenth of a second to every import
_normal_quantile = np.vectorize(NormalDist().inv_cdf)
CELL_MASSES = np.diff(_normal_cdf(_EDGES))
_CELL_SCORES = -np.diff(np.exp(-(_EDGES**2) / 2)) / np.sqrt(2 * np.pi) / CELL_MASSES
_DEEPEST_VALLEY = 0.8

NO_DENSITY = (
    "The feature's posterior has no density with one peak: it is constant or not finite over part of the posterior, or "
    "it oscillates or has several modes. Make it a smooth function of the parameters, or keep one mode with `bounds`."
)


class MonteCarloEstimate(Printable):
    """A finite-sample quantity that was estimated from draws.

    Attributes:
        value: The estimate.
        se: Its Monte Carlo standard error.
        limit: What the large-sample theory gives, for comparison, or None.
        status: ``Status.OK``, or why the estimate is NaN.
        name: What was estimated.
    """

    value: Array
    se: Array
    limit: Array | None
    status: Array
    name: str = eqx.field(static=True)

    def report(self) -> Report:
        if self.status != Status.OK:
            return failure(self.name, self.status)
        columns = {"estimate": self.value, "Monte Carlo s.e.": self.se, "large-sample": self.limit}
        columns = {name: np.ravel(column) for name, column in columns.items() if column is not None}
        rows = [["", number(value, se), se, *rest] for value, se, *rest in zip(*columns.values(), strict=True)]
        return Report(self.name, [Table(["", *columns], rows)])


def inclusion(chains: int) -> np.ndarray:
    """Which chains each replicate includes."""
    return np.concatenate([np.ones((1, chains)), 1 - np.eye(chains)])


def replicate_means(values: Array) -> Array:
    """The replicates of the mean of values of shape (chains, draws, ...)."""
    included = inclusion(len(values))
    return jnp.tensordot(included / included.sum(axis=1, keepdims=True), values.mean(axis=1), 1)


def jackknife(replicates: Array) -> tuple[Array, Array]:
    """The bias and the variance of the first replicate."""
    whole, parts = replicates[0], replicates[1:]
    return (len(parts) - 1) * (parts.mean(axis=0) - whole), (len(parts) - 1) * parts.var(axis=0)


def spaced(values: Array, count: int) -> Array:
    """At most ``count`` evenly spaced draws of each chain."""
    return values[:, :: max(values.shape[1] // count, 1)][:, :count]


class Marginal(NamedTuple):
    """A feature under a posterior."""

    scores: Array  # each draw's normal score, of shape (chains, draws)
    gradients: Array  # in the position, for each draw
    nodes: Array  # a typical value in each cell, for each replicate
    entropy: Array  # for each replicate
    has_density: Array


def _extended(inner: Array) -> Array:
    """Values for the cells between knots, extended in a straight line to the two tails."""
    reach = (_CELL_SCORES[1] - _CELL_SCORES[0]) / (_CELL_SCORES[2] - _CELL_SCORES[1])
    ends = [inner[:, [at]] + reach * (inner[:, [at]] - inner[:, [next_in]]) for at, next_in in ((0, 1), (-1, -2))]
    return jnp.concatenate([ends[0], inner, ends[1]], axis=1)


@compiled
def _ranked(values: Array) -> tuple[Array, Array, Array, Array]:
    """The scores, nodes and entropy of a ``Marginal``, and whether the values have a density with one peak."""
    chains, draws = values.shape
    order = jnp.argsort(values.ravel())
    ordered, included = values.ravel()[order], jnp.asarray(inclusion(chains))[:, order // draws]
    counts = jnp.cumsum(included, axis=1)

    def quantiles(counts: Array) -> Array:
        # The k-th included draw stands at level (k - 1/2)/count.
        ranks = _normal_cdf(np.concatenate([_KNOTS, _CELL_SCORES])) * counts[-1] + 0.5
        below, above = (ordered[jnp.searchsorted(counts, jnp.floor(ranks) + step)] for step in (0, 1))
        return below + ranks % 1 * (above - below)

    knots, nodes = jnp.split(jax.vmap(quantiles)(counts), [len(_KNOTS)], axis=1)
    log_slopes = _extended(jnp.log(jnp.diff(knots) / np.diff(_KNOTS)))
    entropy = log_slopes @ CELL_MASSES + np.log(2 * np.pi * np.e) / 2
    scores = jnp.zeros(values.size).at[order].set(_normal_quantile((np.arange(values.size) + 0.5) / values.size))
    distinct = jnp.all(jnp.diff(knots) > 1e-14 * jnp.abs(knots[:, 1:]))
    # The knots cannot follow a deep valley. The outer cells hold too few draws to judge by.
    heights = jnp.log(CELL_MASSES[3:-3] / jnp.diff(knots[0])[2:-2])
    one_peak = jnp.max(jnp.minimum(lax.cummax(heights), lax.cummax(heights, reverse=True)) - heights) < _DEEPEST_VALLEY
    return scores.reshape(values.shape), nodes, entropy, distinct & one_peak & jnp.isfinite(values).all()


def feature_at(target: Target, feature: Function, position: Array) -> Array:
    """The feature's value at a position."""
    return target.apply(feature, target.bounded(position)[0])


@compiled
def _values(target: Target, feature: Function, positions: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.vmap(jax.value_and_grad(lambda position: feature_at(target, feature, position))))(positions)


def marginal(target: Target, feature: Function, positions: Array) -> Marginal:
    """The feature's distribution over these draws."""
    values, gradients = _values(target, feature, positions)
    scores, nodes, entropy, is_regular = _ranked(values)
    xp = namespace(gradients)
    has_slope = xp.isfinite(xp.asarray(gradients)).all() & xp.asarray(gradients).any()
    return Marginal(scores, gradients, nodes, entropy, xp.asarray(is_regular) & has_slope)


@compiled
def _jumping(rows: Rows, draws: Array) -> tuple[Array, Array]:
    smoothed = rows.near(draws[0, 0]).smoothed
    return smoothed, first_failure((smoothed.any(), Status.JUMPS))


def require_continuous(target: Target, draws: Array) -> Array:
    """The status of moments whose derivative is to stand for their change. A direct call raises if it cannot."""
    rows = target.problem.source
    if not rows.may_jump:
        return np.int32(Status.OK)  # pyright: ignore[reportReturnType]
    smoothed, status = _jumping(rows, draws)
    if not is_traced(smoothed) and np.asarray(smoothed).any():
        raise ValueError(explain_jumps(smoothed, rows.signature))
    return status


def trace_scalar(feature: Feature, signature: Signature) -> Function:
    """Trace a feature that must have one value."""
    function = trace_function(feature, signature.layout)
    require(
        len(function.names) == 1, f"The feature must be a scalar, but has {len(function.names)} values. Return one."
    )
    return function


def linear_feature(signature: Signature, weights: dict[str, Any]) -> Feature:
    """The sum of the named elements times their weights."""

    def feature(params: Any) -> Array:
        leaves = params.values() if isinstance(params, dict) else [params]
        flat = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
        return flat[np.array([signature.layout.names.index(name) for name in weights])] @ jnp.stack([*weights.values()])

    return feature


def target_of(posterior: Any, name: str) -> Target:
    """The density behind one posterior."""
    if not isinstance(posterior, Posterior) or posterior.target is None:
        raise TypeError(f"`{name}` lacks the density behind its draws. Give a result of dm.posterior.")
    require(posterior.status.ndim == 0, f"`{name}` is a batch of posteriors. Make the call inside the sweep or vmap.")
    return posterior.target


def normal_approximation(positions: Array) -> tuple[Array, Array]:
    """The mean of draws of shape (chains, draws, parameters), and an F with F F' their covariance."""
    flat = positions.reshape(-1, positions.shape[-1])
    centre = flat.mean(axis=0)
    return centre, gram_root((flat - centre) / np.sqrt(len(flat)))[0].T
