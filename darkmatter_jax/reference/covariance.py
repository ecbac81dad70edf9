"""Long-run covariance estimators for an (n, k) matrix."""

from typing import Any, NamedTuple

import numpy as np
from scipy import signal

# Each kernel's order, the constant of its optimal bandwidth, and the growth rate of Newey and West's pilot lags.
_CONSTANTS = {
    "bartlett": (1, 1.1447, 2 / 9),
    "parzen": (2, 2.6614, 4 / 25),
    "quadratic-spectral": (2, 1.3221, 2 / 25),
}
_MOST_DIRECT_LAGS = 20


class LongRunCovariance(NamedTuple):
    """S, the kernel's bandwidth, and the estimate's equivalent degrees of freedom."""

    matrix: np.ndarray
    bandwidth: float
    df: float


def robust(g: np.ndarray, center: bool = True) -> LongRunCovariance:
    """For uncorrelated rows."""
    u = g - g.mean(axis=0) if center else g
    return LongRunCovariance(u.T @ u / len(u), 0.0, len(u) - 1)


def clustered(g: np.ndarray, groups: Any, center: bool = True) -> LongRunCovariance:
    """For rows that are correlated within groups."""
    u = g - g.mean(axis=0) if center else g
    codes = np.unique(groups, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(codes, column) for column in u.T])
    return LongRunCovariance(sums.T @ sums / len(u), 0.0, len(sums) - 1)


def _lag_weights(kernel: str, x: np.ndarray) -> np.ndarray:
    if kernel == "bartlett":
        return np.clip(1 - x, 0, None)
    if kernel == "parzen":
        return np.where(x < 0.5, 1 - 6 * x**2 * (1 - x), 2 * np.clip(1 - x, 0, None) ** 3)
    return 25 / (12 * np.pi**2 * x**2) * (np.sinc(1.2 * x) - np.cos(1.2 * np.pi * x))


def andrews_bandwidth(v: np.ndarray, kernel: str, weights: Any = None) -> float:
    """Andrews' plug-in from an AR(1) for each column."""
    order, scale, _ = _CONSTANTS[kernel]
    if weights is None:
        v, weights = v / np.linalg.norm(v, axis=0), 1.0
    past, present = v[:-1] - v[:-1].mean(axis=0), v[1:] - v[1:].mean(axis=0)
    rho = (past * present).sum(axis=0) / (past**2).sum(axis=0)
    fourth = weights * ((present - rho * past) ** 2).mean(axis=0) ** 2
    denominator = (1 - rho) ** 8 if order == 2 else (1 - rho) ** 6 * (1 + rho) ** 2
    alpha = np.sum(4 * rho**2 * fourth / denominator) / np.sum(fourth / (1 - rho) ** 4)
    return scale * (alpha * len(v)) ** (1 / (2 * order + 1))


def _newey_west_bandwidth(v: np.ndarray, kernel: str, weights: Any, n: int) -> float:
    order, scale, rate = _CONSTANTS[kernel]
    total = v @ (1 / np.linalg.norm(v, axis=0) if weights is None else weights)
    lags = np.arange(1, int((4 if len(v) == n else 3) * (n / 100) ** rate) + 1)
    products = np.array([total[lag:] @ total[:-lag] for lag in lags])
    alpha = (2 * lags**order @ products / (total @ total + 2 * products.sum())) ** 2
    return scale * (alpha * n) ** (1 / (2 * order + 1))


def _widened(bandwidth: float, x: np.ndarray, n: int) -> float:
    """A wider bandwidth if the periodogram is not flat over the frequencies that this one spans."""
    power = np.abs(np.fft.rfft(x, 2 * n, axis=0)[1:]) ** 2
    unevenness = np.maximum((x**4).mean(axis=0) / (3 * (x**2).mean(axis=0) ** 2), 1)
    means = {m: power[: 2 * m].mean(axis=0) for m in 2 ** np.arange(2, 40) if m <= min(n / 4, n / (2 * bandwidth))}
    for m in reversed(means):
        ratios = {narrower: means[narrower] / means[m] for narrower in means if narrower < m}
        if all(np.all(2 * size * (r - 1 - np.log(r)) <= 20 * unevenness) for size, r in ratios.items()):
            return bandwidth if m == max(means) else max(bandwidth, n / max(m, 4 * x.shape[1]))
    return bandwidth


def var_filter(u: np.ndarray, prewhiten: bool | str) -> np.ndarray | None:
    """A in u_t = A u_{t−1} + v_t, or None for no filter."""
    if not prewhiten:
        return None
    (n, k), scales = u.shape, np.linalg.norm(u, axis=0)
    past, present = u[:-1] / scales, u[1:] / scales
    a = np.linalg.lstsq(past, present)[0].T
    if prewhiten == "bic":
        diagonal = np.diag((past * present).sum(axis=0) / (past**2).sum(axis=0))
        candidates = [(np.zeros((k, k)), 0), (diagonal, k)] + [(a, k * k)] * (n > 2 * k + 2)

        def bic(candidate: tuple[np.ndarray, int]) -> float:
            v = present - past @ candidate[0].T
            return (n - 1) * np.linalg.slogdet(v.T @ v)[1] + candidate[1] * np.log(n - 1)

        a, count = min(candidates, key=bic)
        if count == 0:
            return None
    return a * min(1, (1 - 1 / n) / np.abs(np.linalg.eigvals(a)).max()) * scales[:, None] / scales


def hac(
    g: np.ndarray,
    kernel: str = "quadratic-spectral",
    bandwidth: str | float = "andrews",
    prewhiten: bool | str | None = None,
    center: bool = True,
    column_weights: Any = None,
) -> LongRunCovariance:
    """For serially correlated rows, with the options of ``darkmatter_jax.HAC``."""
    n, k = g.shape
    u = g - g.mean(axis=0) if center else g
    automatic = isinstance(bandwidth, str)
    prewhiten = ("bic" if automatic else False) if prewhiten is None else prewhiten
    a = var_filter(u, prewhiten)
    v = u if a is None else u[1:] - u[:-1] @ a.T
    if bandwidth == "andrews":
        bandwidth = andrews_bandwidth(v, kernel, None if column_weights is None else np.asarray(column_weights))
    elif isinstance(bandwidth, str):
        bandwidth = _newey_west_bandwidth(v, kernel, column_weights, n)
    if automatic and prewhiten == "bic":
        bandwidth = _widened(bandwidth, v if a is None else np.linalg.solve(np.eye(k) - a, v.T).T, n)

    weights = np.trim_zeros(_lag_weights(kernel, np.arange(1, n) / bandwidth), "b")
    if len(weights) <= _MOST_DIRECT_LAGS:
        one_side = sum((w * v[lag:].T @ v[:-lag] for lag, w in enumerate(weights, 1)), np.zeros((k, k)))
    else:
        one_side = v[1:].T @ signal.fftconvolve(v, weights[:, None], axes=0)[: len(v) - 1]
    s = (v.T @ v + one_side + one_side.T) / n
    if a is not None:
        s = np.linalg.solve(np.eye(k) - a, np.linalg.solve(np.eye(k) - a, s).T)
    return LongRunCovariance(s, bandwidth, n / (1 + 2 * weights @ weights))
