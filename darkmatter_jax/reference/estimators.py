"""GMM, exponential tilting and maximum likelihood on SciPy's optimisers. Functions must accept complex parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from darkmatter_jax.reference.covariance import LongRunCovariance, hac, robust
from darkmatter_jax.reference.measure import Moments, jacobian
from darkmatter_jax.reference.tilting import tilt


class Fit(NamedTuple):
    """Estimates, their standard errors, and the estimator's statistic."""

    params: np.ndarray
    se: np.ndarray
    statistic: float  # J, LR or the log-likelihood


def _whitener(covariance: np.ndarray) -> np.ndarray:
    return linalg.solve_triangular(np.linalg.cholesky(covariance), np.eye(len(covariance)), lower=True)


def _efficient_se(g: np.ndarray, s: np.ndarray, n: int) -> np.ndarray:
    return np.sqrt(np.sum(np.linalg.pinv(_whitener(s) @ g) ** 2, axis=1) / n)


def gmm(
    moments: Moments,
    start: np.ndarray,
    data: Any,
    method: str = "iterated",
    covariance: Callable[[np.ndarray], LongRunCovariance] = hac,
) -> Fit:
    """``"two-step"`` or ``"iterated"`` GMM, from the identity weight."""

    def mean(point: np.ndarray) -> np.ndarray:
        return moments(point, data).mean(axis=0)

    def step(point: np.ndarray, root: np.ndarray) -> np.ndarray:
        options: dict[str, Any] = {
            "jac": lambda x: root @ jacobian(mean, x),
            "xtol": 1e-13,
            "ftol": 1e-15,
            "gtol": 1e-15,
        }
        return optimize.least_squares(lambda x: root @ mean(x), point, method="lm", **options).x

    (n, k), point = moments(start, data).shape, np.asarray(start, float)
    point = step(point, root := np.eye(k))
    for _ in range(1 if method == "two-step" else 1000):
        root = _whitener(covariance(moments(point, data)).matrix)
        previous, point = point, step(point, root)
        if np.allclose(point, previous, rtol=1e-9, atol=0):
            break
    se = _efficient_se(jacobian(mean, point), covariance(moments(point, data)).matrix, n)
    return Fit(point, se, n * np.sum((root @ mean(point)) ** 2))


def exponential_tilting(moments: Moments, start: np.ndarray, data: Any) -> Fit:
    """The ET estimator for uncorrelated rows, from the two-step GMM estimate."""
    pilot = gmm(moments, start, data, "two-step", robust)

    def tilted(point: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray, np.ndarray]:
        g = moments(point, data)
        solution = tilt(g)
        weights = np.exp(g @ solution.eta - solution.log_normalizer) / len(g)
        return g, solution, weights, jacobian(lambda x: weights @ moments(x, data), point)

    def objective(standard: np.ndarray) -> tuple[float, np.ndarray]:
        g, solution, _, slopes = tilted(pilot.params + pilot.se * standard)
        return -len(g) * solution.log_normalizer, -len(g) * pilot.se * (solution.eta @ slopes)

    found = optimize.minimize(objective, np.zeros(len(start)), jac=True, method="BFGS", options={"gtol": 1e-7})
    point = pilot.params + pilot.se * found.x
    g, solution, weights, slopes = tilted(point)
    se = _efficient_se(slopes, (g.T * weights) @ g, len(g))
    return Fit(point, se, -2 * len(g) * np.expm1(solution.log_normalizer))


def mle(log_density: Moments, start: np.ndarray, data: Any) -> Fit:
    """Maximum likelihood with sandwich standard errors."""

    def scores(point: np.ndarray) -> np.ndarray:
        return jacobian(lambda x: log_density(x, data), point)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        return -log_density(point, data).sum(), -scores(point).sum(axis=0)

    found = optimize.minimize(objective, start, jac=True, method="BFGS", options={"gtol": 1e-6})
    rows = scores(found.x)
    steps = np.diag(1e-4 / np.linalg.norm(rows, axis=0))
    hessian = np.array([(scores(found.x + h) - scores(found.x - h)).sum(axis=0) / (2 * h.sum()) for h in steps])
    return Fit(found.x, np.linalg.norm(np.linalg.solve(hessian, rows.T), axis=1), -found.fun)
