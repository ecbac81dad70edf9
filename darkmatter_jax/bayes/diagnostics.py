"""R-hat and effective draws, as Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) define them.

They run in NumPy in a direct call: compiling them would take longer than sampling.
"""

import functools
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Float

from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.status import Status

MOST_RHAT = 1.01
Chains = Float[Array, "*series chains draws"]


class Draws(NamedTuple):
    """What a sampler returns."""

    positions: Float[Array, "chains draws parameters"]
    rhat: Float[Array, " parameters"]
    ess: Float[Array, " parameters"]
    infeasible: Array
    thinning: Array
    status: Array


@functools.lru_cache(4)
def _scores_by_half_rank(count: int) -> np.ndarray:
    levels = (np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4)
    return np.fromiter(map(NormalDist().inv_cdf, levels.tolist()), float)


def _normal_scores(values: Float[Array, "series count"]) -> Float[Array, "series count"]:
    """The normal quantile of each value's rank. Equal values, which every rejection makes, share their mean rank."""
    xp = namespace(values)
    count = values.shape[1]
    running_max = functools.partial(np.maximum.accumulate if xp is np else lax.cummax, axis=1)
    order = xp.argsort(values, axis=1)
    rises = xp.diff(xp.take_along_axis(values, order, axis=1), axis=1, prepend=-np.inf, append=np.inf) != 0
    first = running_max(rises[:, :-1] * np.arange(count))
    last = count - 1 - running_max(rises[:, :0:-1] * np.arange(count))[:, ::-1]
    scores = xp.asarray(_scores_by_half_rank(count))[first + last]
    return xp.take_along_axis(scores, xp.argsort(order, axis=1), axis=1)


def _variances(chains: Chains) -> tuple[Array, Array]:
    """The variance within chains, and the estimate that also counts their disagreement."""
    within = chains.var(axis=-1, ddof=1).mean(axis=-1)
    return within, within * (1 - 1 / chains.shape[-1]) + chains.mean(axis=-1).var(axis=-1, ddof=1)


def _effective(chains: Chains) -> Array:
    """By Geyer's initial monotone sequence of the sums of pairs of autocorrelations."""
    xp = namespace(chains)
    length = chains.shape[-1]
    within, pooled = _variances(chains)
    transform = xp.fft.rfft(chains - chains.mean(axis=-1, keepdims=True), 2 * length)
    power = (transform.real**2 + transform.imag**2).mean(axis=-2)
    covariances = xp.fft.irfft(power)[..., : length // 2 * 2] / length
    correlations = xp.where(np.arange(length // 2 * 2) == 0, 1, 1 - (within[:, None] - covariances) / pooled[:, None])
    pairs = correlations[:, ::2] + correlations[:, 1::2]
    falling = np.minimum.accumulate(pairs, axis=1) if xp is np else lax.cummin(pairs, axis=1)
    count = chains.shape[-2] * length
    return count / xp.maximum(2 * xp.maximum(falling, 0).sum(axis=1) - 1, 1 / np.log10(count))


@np.errstate(all="ignore")
def diagnose(positions: Float[Array, "chains draws parameters"]) -> tuple[Array, Array]:
    """Each parameter's rank-normalised split R-hat, and the lesser of its bulk and tail effective draws."""
    xp = namespace(positions)
    chains, draws, size = positions.shape
    halves = (-1, 2 * chains, draws // 2)
    values = xp.moveaxis(xp.asarray(positions)[:, draws % 2 :], 2, 0).reshape(size, -1)
    low, median, high = xp.quantile(values, np.array([0.05, 0.5, 0.95]), axis=1, keepdims=True)
    scores = _normal_scores(xp.concatenate([values, abs(values - median)])).reshape(halves)
    within, pooled = _variances(scores)
    tails = xp.concatenate([values <= low, values <= high]).reshape(halves)
    ess = _effective(xp.concatenate([scores[:size], tails]))
    return xp.sqrt(pooled / within).reshape(2, size).max(axis=0), ess.reshape(3, size).min(axis=0)


def judged(positions: Array, infeasible: Array, thinning: Array, least_share: Array | float) -> Draws:
    """Draws with their diagnostics. They have mixed if the chains agree and this share of them is effective."""
    xp = namespace(positions)
    # Both diagnostics use ranks, so they hold for the parameters too.
    rhat, ess = diagnose(positions)
    mixed = (rhat.max() < MOST_RHAT) & (ess.min() >= least_share * positions.shape[0] * positions.shape[1])
    status = xp.where(mixed, Status.OK.value, Status.NOT_MIXED.value).astype(np.int32)
    return Draws(positions, rhat, ess, infeasible, xp.asarray(thinning, np.int32), status)
