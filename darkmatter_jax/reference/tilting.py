"""Exponential tilting by Newton's method, with feasibility decided by linear programming."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize


class Tilt(NamedTuple):
    """The multipliers η, the log normalizer A and the log-likelihood ℓ."""

    eta: np.ndarray
    log_normalizer: Any
    log_likelihood: Any


def is_feasible(g: np.ndarray) -> bool:
    """Whether strictly positive weights give the rows mean zero: scaled up, whether weights of 1 or more do."""
    basis = np.linalg.qr(g)[0]
    return optimize.linprog(np.zeros(len(g)), A_eq=basis.T, b_eq=np.zeros(g.shape[1]), bounds=(1, None)).status == 0


def _newton(g: np.ndarray) -> np.ndarray | None:
    eta, exponents, weights = np.zeros(g.shape[1]), np.zeros(len(g)), np.ones(len(g))
    for _ in range(100):
        gradient = weights @ g
        try:
            step = -np.linalg.solve(g.T @ (g * weights[:, None]), gradient)
        except np.linalg.LinAlgError:
            return None
        change, total, length = g @ step, weights.sum(), 1.0
        if np.abs(change).max() < 1e-6:
            return eta + step
        if total < 1 or not np.isfinite(change).all():
            return None
        with np.errstate(over="ignore"):
            while (weights := np.exp(exponents + length * change)).sum() > total * (1 + 1e-12):
                length /= 2
        eta, exponents = eta + length * step, exponents + length * change
    return None


def tilt(g: np.ndarray) -> Tilt:
    """Tilt moments of shape (..., n, k). An infeasible matrix gets a log-likelihood of −∞."""
    if g.ndim > 2:
        return Tilt(*map(np.array, zip(*map(tilt, g), strict=True)))
    eta = _newton(g)
    # Newton's method can also come to rest at the edge of the hull, with some weights lost in rounding.
    if eta is None or (np.ptp(exponents := g @ eta) > 25 and not is_feasible(g)):
        failed = np.nan if is_feasible(g) else -np.inf
        return Tilt(np.full(g.shape[1], np.nan), failed, failed)
    log_normalizer = np.log(np.exp(exponents).mean())
    return Tilt(eta, log_normalizer, exponents.sum() - len(g) * log_normalizer)


def log_likelihood(moments: Callable[[np.ndarray, Any], np.ndarray], params: np.ndarray, data: Any) -> np.ndarray:
    """The limited-information log-likelihood at a parameter vector, or at each row of a matrix of them."""
    return np.apply_along_axis(lambda point: tilt(moments(point, data)).log_likelihood, -1, params)
