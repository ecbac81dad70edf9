"""Long-run covariance estimators for an (n, k) matrix."""

from typing import Any, NamedTuple

import numpy as np
from scipy import fft

# Each kernel's order, the constant of its optimal bandwidth, the growth rate of Newey and West's pilot lags, and the
# integral of its square.
_CONSTANTS = {
    "bartlett": (1, 1.1447, 2 / 9, 2 / 3),
    "parzen": (2, 2.6614, 4 / 25, 151 / 280),
    "quadratic-spectral": (2, 1.3221, 2 / 25, 1),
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
    order, scale, _, _ = _CONSTANTS[kernel]
    if weights is None:
        v, weights = v / np.linalg.norm(v, axis=0), 1.0
    past, present = v[:-1] - v[:-1].mean(axis=0), v[1:] - v[1:].mean(axis=0)
    rho = (past * present).sum(axis=0) / (past**2).sum(axis=0)
    fourth = weights * ((present - rho * past) ** 2).mean(axis=0) ** 2
    denominator = (1 - rho) ** 8 if order == 2 else (1 - rho) ** 6 * (1 + rho) ** 2
    alpha = np.sum(4 * rho**2 * fourth / denominator) / np.sum(fourth / (1 - rho) ** 4)
    return scale * (alpha * len(v)) ** (1 / (2 * order + 1))


def _newey_west_bandwidth(v: np.ndarray, kernel: str, weights: Any, n: int) -> float:
    order, scale, rate, _ = _CONSTANTS[kernel]
    total = v @ (1 / np.linalg.norm(v, axis=0) if weights is None else weights)
    lags = np.arange(1, int((4 if len(v) == n else 3) * (n / 100) ** rate) + 1)
    products = np.array([total[lag:] @ total[:-lag] for lag in lags])
    alpha = (2 * lags**order @ products / (total @ total + 2 * products.sum())) ** 2
    return scale * (alpha * n) ** (1 / (2 * order + 1))


def _flat_band(x: np.ndarray, u: np.ndarray) -> tuple[int, bool]:
    """For the recoloured residuals x of u: how many low frequencies look flat, or 0, and whether u overlaps."""
    n, k = u.shape
    fewest = 3 * k + 1
    lags = np.arange(max(n // 4, 2) + 1)
    length = fft.next_fast_len(n + len(lags), real=True)
    products = np.fft.irfft(np.abs(np.fft.rfft(x, length, axis=0)) ** 2, length, axis=0)[: len(lags)]
    r = products / products[0]
    squares = x**2
    fourth = np.maximum((squares[1:] * squares[:-1]).sum(axis=0), (squares**2).sum(axis=0) / 9)
    unevenness = np.maximum(n * fourth / products[0] ** 2, 1)

    evidence = ((lags >= 2) & (lags * fewest <= n))[:, None] * n * r**2 / unevenness
    single = evidence.argmax(axis=0) * (evidence.max(axis=0) > 2 * np.log(n * k) + 2)
    overlap = np.max(single * (r[single, np.arange(k)] < 0))
    overlapping = np.max(products[0] / (u**2).sum(axis=0)) < 4 * overlap

    h = 2 ** (np.arange(3, 80) / 2)
    h = h[4 * h <= n + 1e-6, None]
    ratios = (2 * np.clip(1 - lags / h, 0, None) @ r - 1) / (1 - h / n)

    def deviance(ratio: np.ndarray) -> np.ndarray:
        return 1.5 * n / h * (ratio - 1 - np.log(ratio)) / unevenness

    found = (deviance(ratios) > (np.log(n * k**2) - 1) * np.where(ratios > 1, 1, 3)).any(axis=0)
    summed = h[((ratios - 1) ** 2 / h).argmax(axis=0)[found]].max() if found.any() else 0
    contradicted = ((deviance(ratios / ratios[:, None]) > 20) & (h > h[:, None])).any(axis=(1, 2))
    horizon = max(summed, single.max() * (1 if overlapping else 2))
    width = max(horizon**0.8 * n**0.2, 2 * h[contradicted].max(initial=0))
    return max(int(n / width + 1e-6), fewest) if width else 0, overlapping


def var_filter(u: np.ndarray, prewhiten: bool | str) -> np.ndarray | None:
    """A in u_t = A u_{t−1} + v_t, or None for no filter."""
    if not prewhiten:
        return None
    (n, k), scales = u.shape, np.linalg.norm(u, axis=0)
    past, present = u[:-1] / scales, u[1:] / scales
    a = np.linalg.lstsq(past, present)[0].T
    if prewhiten == "bic":
        diagonal = np.diag((past * present).sum(axis=0) / (past**2).sum(axis=0))
        candidates = [(np.zeros((k, k)), 0), (diagonal, k)] + [(a, k * k)] * (k > 1 and n > 2 * k + 2)
        ridge = np.diag(((present - past @ diagonal) ** 2).sum(axis=0)) * k / (n - 1)

        def bic(candidate: tuple[np.ndarray, int]) -> float:
            v = present - past @ candidate[0].T
            return (n - 1) * np.linalg.slogdet(v.T @ v + ridge)[1] + candidate[1] * np.log(n - 1)

        a, count = min(candidates, key=bic)
        if count == 0:
            return None
    return a * min(1, (1 - 1 / n) / np.abs(np.linalg.eigvals(a)).max()) * scales[:, None] / scales


def _weighted_products(v: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The sum over lags from 1, and over as many leads, of each weight times the products of rows that far apart."""
    if len(weights) <= _MOST_DIRECT_LAGS:
        one_side = sum((w * (v[lag:].T @ v[:-lag]) for lag, w in enumerate(weights, 1)), np.zeros((v.shape[1],) * 2))
        return one_side + one_side.T
    length: Any = fft.next_fast_len(len(v) + len(weights), real=True)
    window = 2 * np.fft.rfft(np.append(0, weights), length).real / length
    window[1 : (length + 1) // 2] *= 2  # these stand for their negative frequencies too
    parts = np.fft.rfft(np.ascontiguousarray(v.T), length).view(float)  # real and imaginary, side by side
    products = (parts * np.repeat(window, 2)) @ parts.T
    return (products + products.T) / 2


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
    if a is not None:
        v = np.linalg.solve(np.eye(k) - a, v.T).T
    band, overlapping = _flat_band(v, u) if automatic and prewhiten == "bic" else (0, False)
    width = _CONSTANTS[kernel][3]
    widened = 0 < band * width * bandwidth < n
    if widened:
        bandwidth = n / (width * band)
        v = u if overlapping else v

    weights = np.trim_zeros(_lag_weights(kernel, np.arange(1, n) / bandwidth), "b")
    lost = 1 + 2 * weights.sum() if widened and center else 0
    s = (v.T @ v + _weighted_products(v, weights)) / (n - lost)
    return LongRunCovariance(s, float(bandwidth), n / (1 + 2 * weights @ weights))
