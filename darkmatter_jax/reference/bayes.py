"""A tuned random-walk sampler, and the divergence and mutual information of one parameter on a grid."""

from collections.abc import Callable

import numpy as np
from scipy import special


def random_walk(
    log_density: Callable[[np.ndarray], float],
    start: np.ndarray,
    covariance: np.ndarray,
    rng: np.random.Generator,
    chains: int = 4,
    draws: int = 2000,
) -> np.ndarray:
    """Metropolis draws of shape (chains, draws, parameters), with normal steps scaled by 2.38/√d.

    That scale is the best for a normal posterior with this ``covariance``. No draw is discarded.
    """
    root, visited = np.linalg.cholesky(covariance) * 2.38 / np.sqrt(len(start)), np.empty((chains, draws, len(start)))
    for chain in visited:
        point, height = start, log_density(start)
        steps, thresholds = rng.standard_normal(chain.shape) @ root.T, -rng.standard_exponential(draws)
        for index in range(draws):
            proposed = log_density(point + steps[index])
            if proposed - height > thresholds[index]:
                point, height = point + steps[index], proposed
            chain[index] = point
    return visited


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
