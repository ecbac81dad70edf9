"""The fragility measure, straight from its definitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, stats

from darkmatter_jax.reference.covariance import LongRunCovariance, hac

Moments = Callable[[np.ndarray, Any], np.ndarray]


class Fragility(NamedTuple):
    """The eigenvalues, largest first, and what goes with them. The last three fields need a sample."""

    eigenvalues: np.ndarray
    direction: np.ndarray
    by_parameter: np.ndarray
    by_restriction: np.ndarray = np.empty(0)
    s_statistic: float = np.nan
    s_pvalue: float = np.nan


def jacobian(function: Callable[[np.ndarray], np.ndarray], point: np.ndarray) -> np.ndarray:
    """The derivative by complex steps, on a new last axis. It is exact to rounding if the function is analytic."""
    return np.stack([np.imag(function(point + 1e-30j * step)) / 1e-30 for step in np.eye(len(point))], axis=-1)


def fragility_from_information(baseline: np.ndarray, full: np.ndarray, feature: np.ndarray | None = None) -> Fragility:
    """From I_P, I_Q with any nuisance parameters last, and the Jacobian of a feature in θ."""
    d = len(baseline)
    # Least squares, because leaving a restriction out can leave a nuisance parameter that appears nowhere.
    scales = np.sqrt(np.where(np.diag(full) > 0, np.diag(full), 1))
    baseline, full = baseline / np.outer(scales[:d], scales[:d]), full / np.outer(scales, scales)
    net = full[:d, :d] - full[:d, d:] @ np.linalg.lstsq(full[d:, d:], full[d:, :d], rcond=1e-12)[0]
    baseline_variance, full_variance = linalg.inv(baseline), linalg.inv(net)
    v = np.eye(d) if feature is None else feature / scales[:d]
    eigenvalues, vectors = linalg.eigh(v @ baseline_variance @ v.T, v @ full_variance @ v.T)
    direction = v.T @ vectors[:, -1] / np.sqrt(eigenvalues[-1])
    loadings = direction * np.sqrt(np.diag(baseline_variance))
    direction = direction * np.sign(loadings[np.abs(loadings).argmax()]) * scales[:d]
    return Fragility(eigenvalues[::-1], direction, np.diag(baseline_variance) / np.diag(full_variance))


def compare_models(
    g: np.ndarray, s: np.ndarray, baseline_moments: int, nuisance: int, feature: np.ndarray | None = None
) -> Fragility:
    """From the Jacobian G and the covariance S of all the moments."""

    def information(rows: int, columns: int) -> np.ndarray:
        whitened = linalg.solve_triangular(np.linalg.cholesky(s[:rows, :rows]), g[:rows, :columns], lower=True)
        return whitened.T @ whitened

    return fragility_from_information(
        information(baseline_moments, g.shape[1] - nuisance), information(*g.shape), feature
    )


def fragility(
    moments: Moments,
    params: np.ndarray,
    data: Any,
    baseline_moments: int,
    nuisance: int = 0,
    covariance: Callable[[np.ndarray], LongRunCovariance] = hac,
    feature: np.ndarray | None = None,
) -> Fragility:
    """The fragility of ``moments(params, data)``, which must accept complex parameters.

    The first ``baseline_moments`` columns are the baseline's, and the last ``nuisance`` parameters are nuisance.
    ``feature`` is the Jacobian of a feature in the other parameters.
    """
    rows = moments(params, data)
    (n, k), (s, _, df), mean = rows.shape, covariance(rows), rows.mean(axis=0)
    g = jacobian(lambda point: moments(point, data).mean(axis=0), params)
    by_restriction = [
        compare_models(g[kept], s[kept][:, kept], baseline_moments, nuisance, feature).eigenvalues[0]
        for kept in ~np.eye(k, dtype=bool)[baseline_moments:]
    ]
    statistic = n * mean @ linalg.cho_solve(linalg.cho_factor(s), mean)
    return compare_models(g, s, baseline_moments, nuisance, feature)._replace(
        by_restriction=np.array(by_restriction),
        s_statistic=statistic,
        s_pvalue=stats.f.sf(statistic * (df - k + 1) / (df * k), k, df - k + 1),
    )


def power_bound(worst_case: float, kappa: Any, df: int, level: float = 0.05) -> np.ndarray:
    """The least power of the C test against restrictions that are wrong by κ standard errors."""
    return stats.ncx2.sf(stats.chi2.isf(level, df), df, np.square(kappa) / worst_case)
