"""The built-in economies from their textbook formulas, with finite-difference Jacobians.

Parameters are dicts with the names that the engine uses.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, signal

Values = Mapping[str, Any]

LONG_RUN_THETA = ("mu_c", "rho", "phi_x", "sigma", "nu", "sigma_w", "mu_d", "phi_d", "phi_dc", "phi_dd")


def central_jacobian(mean: Callable[[Values], np.ndarray], p: Values, free: Sequence[str]) -> np.ndarray:
    """The derivative of the mean moments by central differences."""
    steps = {name: 1e-6 * np.where(p[name] == 0, 1, np.abs(p[name])) for name in free}
    return np.stack(
        [(mean({**p, name: p[name] + h}) - mean({**p, name: p[name] - h})) / (2 * h) for name, h in steps.items()], -1
    )


def worst_case(g: np.ndarray, s: np.ndarray, size: int) -> Any:
    """λ₁ when the first ``size`` moments and parameters are the baseline's, and any other parameters are nuisance.

    Leading axes are a batch.
    """
    scales = np.sqrt(np.diagonal(s, axis1=-2, axis2=-1))[..., None]
    s = s / scales / scales.mT
    g = g / scales
    g = g / np.linalg.norm(g, axis=-2, keepdims=True)
    block = np.s_[..., :size, :size]
    baseline = g[block].mT @ np.linalg.solve(s[block], g[block])
    full_variance = np.linalg.inv(g.mT @ np.linalg.solve(s, g))[block]
    return 1 / np.linalg.eigvals(full_variance @ baseline).real.min(axis=-1)


def _normal_excess_return(p: Values) -> Any:
    gamma, xi, b, v0 = p["gamma"], p["xi"], p["b"], p["v0"]
    delta = xi * (np.exp(gamma * v0) / (xi - gamma) - np.exp(p["nu"] ** 2 / 2 + (gamma - b) * v0) / (xi + b - gamma))
    odds = np.exp(gamma * p["mu"] - (gamma * p["sigma"]) ** 2 / 2) * p["p"] / (1 - p["p"])
    return gamma * p["c"] * p["sigma"] * p["tau"] - p["tau"] ** 2 / 2 + np.log1p(odds * delta)


_NORMAL, _EXPONENTIAL = np.polynomial.hermite_e.hermegauss(3), np.polynomial.laguerre.laggauss(3)
_Z, _FIRST, _SECOND = np.array(list(itertools.product(range(2), range(3), range(3)))).T
_MASSES = np.where(_Z, _EXPONENTIAL[1][_FIRST], _NORMAL[1][_FIRST] / _NORMAL[1].sum()) * _NORMAL[1][_SECOND]


def disaster_worst_case(p: Values) -> Any:
    """λ₁ of the rare-disaster economy for θ = (p, ξ), by quadrature. Arrays of those two broadcast to a map."""
    probability, xi = np.broadcast_arrays(p["p"], p["xi"])
    p = {**p, "p": probability[..., None], "xi": xi[..., None]}
    weights = _MASSES / _NORMAL[1].sum() * np.where(_Z, p["p"], 1 - p["p"])
    size = _EXPONENTIAL[0][_FIRST] / p["xi"]
    hedged_return = _normal_excess_return(p) + p["tau"] * np.sqrt(1 - p["c"] ** 2) * _NORMAL[0][_SECOND]

    def moments(p: Values) -> np.ndarray:
        columns = [_Z - p["p"], _Z * (size - 1 / p["xi"]), (1 - _Z) * (hedged_return - _normal_excess_return(p))]
        return np.stack(columns, axis=-2)

    rows = moments(p)
    g = central_jacobian(lambda p: (moments(p) @ weights[..., None])[..., 0], p, ("p", "xi"))
    return worst_case(g, (rows * weights[..., None, :]) @ rows.mT, 2)


class LongRunSolution(NamedTuple):
    risk_free_rate: float
    equity_premium: float
    log_price_dividend: float
    mean_excess_return: float
    excess_return_slope: float
    x_loading: float
    variance_loading: float


def _linearisation(z: float) -> tuple[float, float]:
    slope = np.exp(z) / (1 + np.exp(z))
    return np.log1p(np.exp(z)) - slope * z, slope


def _fixed_point(implied: Callable[[float], float]) -> float:
    high = next(z for z in np.arange(0.5, 15, 0.5) if implied(z) < z)
    return float(optimize.brentq(lambda z: implied(z) - z, high - 0.5, high, xtol=1e-14))  # pyright: ignore


def long_run_solution(p: Values) -> LongRunSolution:
    """The solution in terms of θ = (1 − γ)/(1 − 1/ψ), so that neither γ nor ψ can be 1."""
    gamma, psi, rho, nu, phi_x, sigma_w = (p[name] for name in ("gamma", "psi", "rho", "nu", "phi_x", "sigma_w"))
    theta, variance = (1 - gamma) / (1 - 1 / psi), p["sigma"] ** 2

    def wealth(z: float) -> tuple[float, float, float]:
        k0, k1 = _linearisation(z)
        a1 = (1 - 1 / psi) / (1 - k1 * rho)
        a2 = theta * ((1 - 1 / psi) ** 2 + (k1 * a1 * phi_x) ** 2) / (2 * (1 - k1 * nu))
        risk = k1 * a2 * (1 - nu) * variance + theta * (k1 * a2 * sigma_w) ** 2 / 2
        return (np.log(p["delta"]) + k0 + (1 - 1 / psi) * p["mu_c"] + risk) / (1 - k1), a1, a2

    z = _fixed_point(lambda z: wealth(z)[0] + wealth(z)[2] * variance)
    (k0, k1), (a0, a1, a2) = _linearisation(z), wealth(z)
    price_x, price_w = (1 - theta) * k1 * a1 * phi_x, (1 - theta) * k1 * a2
    m0 = theta * np.log(p["delta"]) - gamma * p["mu_c"]
    m0 += (theta - 1) * (k0 + (k1 - 1) * a0 + k1 * a2 * (1 - nu) * variance)
    m2 = (theta - 1) * a2 * (k1 * nu - 1)

    def equity(z: float) -> tuple[float, float, float]:
        k0, k1 = _linearisation(z)
        b1 = (p["phi_d"] - 1 / psi) / (1 - k1 * rho)
        squares = (p["phi_dc"] - gamma) ** 2 + (k1 * b1 * phi_x - price_x) ** 2 + p["phi_dd"] ** 2
        b2 = (m2 + squares / 2) / (1 - k1 * nu)
        b0 = m0 + k0 + p["mu_d"] + k1 * b2 * (1 - nu) * variance + ((k1 * b2 - price_w) * sigma_w) ** 2 / 2
        return b0 / (1 - k1) + b2 * variance, k1 * b1, k1 * b2

    z, loading_x, loading_w = equity(_fixed_point(lambda z: equity(z)[0]))
    rate = -m0 - (m2 + (gamma**2 + price_x**2) / 2) * variance - (price_w * sigma_w) ** 2 / 2
    premium_slope = gamma * p["phi_dc"] + price_x * loading_x * phi_x
    premium = premium_slope * variance + price_w * loading_w * sigma_w**2
    convexity = (p["phi_dc"] ** 2 + (loading_x * phi_x) ** 2 + p["phi_dd"] ** 2) / 2
    mean = premium - convexity * variance - (loading_w * sigma_w) ** 2 / 2
    return LongRunSolution(rate, premium, z, mean, premium_slope - convexity, loading_x, loading_w)


def _long_run_return(p: Values, gap: np.ndarray, innovations: Sequence[np.ndarray]) -> np.ndarray:
    (c, x, w, d), solution = innovations, long_run_solution(p)
    news = p["phi_dc"] * c + solution.x_loading * x + solution.variance_loading * w + d
    return solution.mean_excess_return + solution.excess_return_slope * gap + news


def long_run_path(p: Values, rng: np.random.Generator, months: int) -> dict[str, np.ndarray]:
    """One path, with the columns that the moments read. A burn-in brings x to its stationary law."""
    burn = int(10 / (1 - abs(p["rho"])))
    shocks = rng.standard_normal((5, burn + months))
    start = rng.standard_normal() / np.sqrt(1 - p["nu"] ** 2)
    gap = p["sigma_w"] * np.asarray(signal.lfilter([1], [1, -p["nu"]], np.append(start, shocks[2])))
    scale = np.sqrt(np.maximum(p["sigma"] ** 2 + gap[:-1], p["variance_floor"]))
    c, e, d = scale * shocks[0], p["phi_x"] * scale * shocks[1], p["phi_dd"] * scale * shocks[3]
    x = np.asarray(signal.lfilter([1], [1, -p["rho"]], np.append(0, e)))
    priced = _long_run_return(p, gap[:-1], (c, e, p["sigma_w"] * shocks[2], d))
    columns = {
        "x": x[:-1],
        "next_x": x[1:],
        "variance": p["sigma"] ** 2 + gap[:-1],
        "next_variance": p["sigma"] ** 2 + gap[1:],
        "consumption_growth": p["mu_c"] + x[:-1] + c,
        "dividend_growth": p["mu_d"] + p["phi_d"] * x[:-1] + p["phi_dc"] * c + d,
        "excess_return": priced + p["phi_r"] * scale * shocks[4],
    }
    return {name: column[burn:] for name, column in columns.items()}


def long_run_moments(p: Values, data: Values) -> list[np.ndarray]:
    """Ten baseline moments and six restrictions, one array each."""
    x, gap, scale = data["x"], data["variance"] - p["sigma"] ** 2, np.maximum(data["variance"], p["variance_floor"])
    c, e = data["consumption_growth"] - p["mu_c"] - x, data["next_x"] - p["rho"] * x
    w = data["next_variance"] - p["sigma"] ** 2 - p["nu"] * gap
    d = data["dividend_growth"] - p["mu_d"] - p["phi_d"] * x - p["phi_dc"] * c
    u = data["excess_return"] - _long_run_return(p, gap, (c, e, w, d))
    states = [c, e * x, e**2 - p["phi_x"] ** 2 * scale, w, w * gap, w**2 - p["sigma_w"] ** 2]
    return [*states, d, d * x, d * c, d**2 - p["phi_dd"] ** 2 * scale, u, u * gap, u * c, u * e, u * w, u * d]


def long_run_worst_case(
    p: Values, rng: np.random.Generator, paths: int, months: int, nuisance: Sequence[str] = ("gamma", "psi")
) -> tuple[float, float]:
    """λ₁ of the long-run risk economy by simulation, and its jackknife standard error."""

    def summary(data: Values) -> tuple[np.ndarray, np.ndarray]:
        def mean(p: Values) -> np.ndarray:
            return np.array([column.mean() for column in long_run_moments(p, data)])

        return central_jacobian(mean, p, (*LONG_RUN_THETA, *nuisance)), np.cov(long_run_moments(p, data))

    g, s = map(np.array, zip(*(summary(long_run_path(p, rng, months)) for _ in range(paths)), strict=True))
    others = [worst_case(g[kept].mean(0), s[kept].mean(0), 10) for kept in ~np.eye(paths, dtype=bool)]
    return worst_case(g.mean(0), s.mean(0), 10), float(np.sqrt((paths - 1) * np.var(others)))


def time_varying_price_dividend(p: Values, intensities: np.ndarray, years: int = 20_000) -> np.ndarray:
    """The price-dividend ratio with time-varying disasters, by iterating on utility and then on each strip."""
    rho, beta, gamma, phi = np.exp(-p["kappa"]), np.exp(-p["discount_rate"]), p["gamma"], p["phi"]
    scale = p["sigma_lambda"] ** 2 * (1 - rho) / (2 * p["kappa"])
    shape = 2 * p["kappa"] * p["lambda_bar"] / p["sigma_lambda"] ** 2

    def log_transform(power: float, u: float) -> np.ndarray:
        """The constant and the slope in λ of ln E[exp(power Δc' + uλ')]."""
        jump = np.exp(-power * p["v0"]) * p["xi"] / (p["xi"] + power) - 1
        normal = power * p["mu"] + (power * p["sigma"]) ** 2 / 2
        return np.array([normal - shape * np.log1p(-scale * u), jump + rho * u / (1 - scale * u)])

    q, strips = 0.0, [np.zeros(2)]
    for _ in range(years):
        q = beta * log_transform(1 - gamma, q)[1]
    normaliser = log_transform(1 - gamma, q)
    for _ in range(years):
        level, slope = strips[-1]
        strips.append(log_transform(phi - gamma, q + slope) - normaliser + [level + np.log(beta), 0])
    return np.exp(np.array(strips[1:]) @ np.stack([np.ones_like(intensities), intensities])).sum(axis=0)
