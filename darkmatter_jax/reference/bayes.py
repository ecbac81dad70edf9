"""A sampler with independent proposals, and the divergence and mutual information of one parameter on a grid."""

import contextlib
from collections.abc import Callable

import numpy as np
from scipy import special

from darkmatter_jax.reference.tilting import tilt

_FREEDOM = 16
_BATCH = 16


def _log_likelihoods(g: np.ndarray) -> np.ndarray:
    """For a batch of moment matrices, by full Newton steps. Any that those do not settle is tilted with safeguards."""
    transposed = g.swapaxes(1, 2)
    eta = np.zeros((len(g), g.shape[2], 1))
    settled = np.zeros(len(g), bool)
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        for _ in range(12):
            weights = np.exp(g @ eta)
            gradient = transposed @ weights
            step = np.linalg.solve(transposed @ (g * weights), gradient)
            eta -= step
            settled = (gradient * step).sum(axis=(1, 2)) < 1e-10 * weights.sum(axis=(1, 2))
            if settled.all():
                break
    exponents = (g @ np.where(settled[:, None, None], eta, 0))[..., 0]
    values = exponents.sum(axis=1) - g.shape[1] * np.log(np.exp(exponents).mean(axis=1))
    for index in np.flatnonzero(~settled):
        values[index] = tilt(g[index]).log_likelihood
    return values


def independent_draws(
    moments: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    covariance: np.ndarray,
    rng: np.random.Generator,
    draws: int = 8000,
) -> np.ndarray:
    """One Metropolis-Hastings chain under a flat prior, of shape (1, draws, parameters), from Student t proposals.

    ``moments`` maps a batch of parameter vectors to their (n, k) moment matrices. No draw is discarded.
    """
    shocks = rng.standard_normal((draws, len(centre))) / np.sqrt(rng.chisquare(_FREEDOM, (draws, 1)) / _FREEDOM)
    points = centre + shocks @ np.linalg.cholesky(covariance).T
    heights = np.concatenate([_log_likelihoods(moments(points[at : at + _BATCH])) for at in range(0, draws, _BATCH)])
    log_weights = (heights + (_FREEDOM + len(centre)) / 2 * np.log1p((shocks**2).sum(axis=1) / _FREEDOM)).tolist()
    kept = [int(np.argmax(np.isfinite(heights)))]
    for index, allowance in enumerate(rng.standard_exponential(draws).tolist()):
        kept.append(index if log_weights[index] + allowance > log_weights[kept[-1]] else kept[-1])
    return points[kept[1:]][None]


def kl_divergence(full: np.ndarray, baseline: np.ndarray) -> float:
    """From two log densities, each up to a constant, on one evenly spaced grid."""
    return special.rel_entr(special.softmax(full), special.softmax(baseline)).sum()


def mutual_information(
    log_posterior: np.ndarray, weights: np.ndarray, m: int, rng: np.random.Generator, samples: int = 2000
) -> float:
    """From a log posterior on a grid and the rows' tilted probabilities at each node, by multinomial samples.

    The grid must be fine beside the posterior after ``m`` further rows.
    """
    before = special.softmax(log_posterior)
    counts = rng.multinomial(m, weights[rng.choice(len(before), samples, p=before)])
    after = special.softmax(log_posterior + counts @ np.log(weights).T, axis=1)
    return special.entr(before).sum() - special.entr(after).sum(axis=1).mean()


def chernoff(first: np.ndarray, second: np.ndarray) -> float:
    """The Chernoff information between two sets of probabilities on the same rows."""
    shares = np.linspace(0, 1, 2001)[:, None]
    return -np.log((first**shares * second ** (1 - shares)).sum(axis=1).min())
