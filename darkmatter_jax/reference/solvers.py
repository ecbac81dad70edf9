"""Long-run risk and habit, solved by Chebyshev collocation with dense matrices.

Prices are found in levels by one linear solve, and wealth by Newton's method in terms of Epstein and Zin's θ, so
neither γ nor ψ can be 1. Parameters are dicts with the names that the engine uses.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite_e, legendre
from scipy import special

Values = Mapping[str, Any]
Expectation = Callable[[np.ndarray], np.ndarray]
"""From weights on each node's outcomes, the matrix that takes a function's values to those weighted sums."""

_NODES = (9, 24)
_REACH = (8, 12)
_LEGENDRE = legendre.leggauss(18)


def _points(count: int) -> np.ndarray:
    return np.cos(np.pi * (np.arange(count) + 0.5) / count)


@functools.cache
def _to_coefficients(count: int) -> np.ndarray:
    return np.linalg.inv(chebyshev.chebvander(_points(count), count - 1))


def _interpolation(position: np.ndarray, count: int) -> np.ndarray:
    """The weights on the values at ``count`` Chebyshev points, along a new last axis. The ends go on linearly."""
    inside = np.clip(position, -1, 1)
    basis = chebyshev.chebvander(inside, count - 1)
    return basis * (1 + np.multiply.outer(np.abs(position - inside), np.arange(count) ** 2)) @ _to_coefficients(count)


@functools.cache
def _hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    points, masses = hermite_e.hermegauss(count)
    return points, masses / masses.sum()


def price_ratio(matrix: np.ndarray) -> np.ndarray:
    """F = K(1 + F), where K takes a function's values to the price of that payoff per unit of today's payout."""
    return np.linalg.solve(np.eye(len(matrix)) - matrix, matrix.sum(axis=1))


def wealth_ratio(
    following: Callable[[np.ndarray], np.ndarray],
    expectation: Expectation,
    probabilities: np.ndarray,
    drift: np.ndarray,
    theta: float,
    guess: np.ndarray | float,
) -> np.ndarray:
    """The log ratio w of wealth to consumption, which solves θw = θ ``drift`` + ln E (1 + exp w′)^θ.

    ``following`` interpolates values at the nodes to each node's outcomes. Nodes are on the first axis.
    """
    w = np.full(len(drift), guess)
    for _ in range(100):
        payoff = np.logaddexp(0, following(w))
        terms = np.exp(theta * (payoff - w[:, None, None]))
        mean = (probabilities * terms).sum(axis=(1, 2))
        slopes = expectation(terms * -np.expm1(-payoff)) / mean[:, None]
        step = np.linalg.solve(np.eye(len(w)) - slopes, drift + np.log(mean) / theta)
        if np.abs(step).max() < 1e-6:
            return w + step
        w += step / max(np.abs(step).max() / 2, 1)
    raise ArithmeticError("Wealth has no finite price.")


def long_run_prices(p: Values, nodes: tuple[int, int] = _NODES, reach: tuple[float, float] = _REACH) -> np.ndarray:
    """The risk-free rate, premium and ln(P/D) at x = 0 and σ̄², with the variance state floored.

    ``reach`` is how many stationary deviations of each state the grid spans, from its mean.
    """
    return solve_long_run(p, nodes, reach)[0]


def solve_long_run(
    p: Values, nodes: tuple[int, int] = _NODES, reach: tuple[float, float] = _REACH, guess: np.ndarray | float = 6.0
) -> tuple[np.ndarray, np.ndarray]:
    """``long_run_prices``, and the log wealth ratio at the nodes, which is a good ``guess`` for a nearby economy."""
    mean, floor, gamma, psi = p["sigma"] ** 2, p["variance_floor"], p["gamma"], p["psi"]
    theta = (1 - gamma) / (1 - 1 / psi)
    deviation = p["sigma_w"] / np.sqrt(1 - p["nu"] ** 2)
    x_end = reach[0] * p["phi_x"] * np.sqrt((mean + 2 * deviation) / (1 - p["rho"] ** 2))
    span = mean + reach[1] * deviation - floor
    variances = floor + span * (_points(nodes[1]) + 1) / 2
    x, variance = (axis.ravel() for axis in np.meshgrid(x_end * _points(nodes[0]), variances, indexing="ij"))

    x_shocks, x_masses = _hermite(5)
    next_x = p["rho"] * x[:, None] + p["phi_x"] * np.sqrt(variance)[:, None] * x_shocks
    to_x = _interpolation(next_x / x_end, nodes[0])
    # The variance's shock has a mass on the floor, and Gauss-Legendre nodes above it.
    centre = mean + p["nu"] * (variances[:, None] - mean)
    lowest = np.clip((floor - centre) / p["sigma_w"], -6, 5)
    points, masses = _LEGENDRE
    shocks = lowest + (6 - lowest) * (points + 1) / 2
    masses = masses * (6 - lowest) * np.exp(-(shocks**2) / 2)
    masses = np.hstack([special.ndtr(lowest), masses * special.ndtr(-lowest) / masses.sum(axis=1, keepdims=True)])
    next_variance = centre + p["sigma_w"] * np.hstack([lowest, shocks])
    to_variance = np.tile(_interpolation(2 * (next_variance - floor) / span - 1, nodes[1]), (nodes[0], 1, 1))
    probabilities = x_masses[:, None] * np.tile(masses, (nodes[0], 1))[:, None]

    def following(values: np.ndarray) -> np.ndarray:
        return to_x @ values.reshape(nodes) @ to_variance.transpose(0, 2, 1)

    def expectation(weights: np.ndarray) -> np.ndarray:
        return (to_x.transpose(0, 2, 1) @ (probabilities * weights) @ to_variance).reshape(len(x), -1)

    def log_mean(of_consumption: float, of_dividends: float) -> np.ndarray:
        """ln E exp of a combination of the two growth rates, whose shocks move no state."""
        level = of_consumption * (p["mu_c"] + x) + of_dividends * (p["mu_d"] + p["phi_d"] * x)
        loading = of_consumption + of_dividends * p["phi_dc"]
        return level + (loading**2 + (of_dividends * p["phi_dd"]) ** 2) * variance / 2

    drift = np.log(p["delta"]) + log_mean(1 - gamma, 0) / theta
    w = wealth_ratio(following, expectation, probabilities, drift, theta, guess)
    discount = p["delta"] ** theta * np.exp((theta - 1) * (np.logaddexp(0, following(w)) - w[:, None, None]))
    bill = expectation(discount)
    ratio = price_ratio(np.exp(log_mean(-gamma, 1))[:, None] * bill)
    rate = -np.log(bill.sum(axis=1)) - log_mean(-gamma, 0)
    premium = log_mean(0, 1) + np.log((probabilities * (1 + following(ratio))).sum(axis=(1, 2)) / ratio) - rate
    at_mean = np.kron(_interpolation(np.zeros(1), nodes[0]), _interpolation(2 * (mean - floor) / span - 1, nodes[1]))[0]
    return np.array([at_mean @ rate, at_mean @ premium, np.log(at_mean @ ratio)]), w


def habit_prices(p: Values, nodes: int = 48, end: float = 400.0) -> np.ndarray:
    """The monthly premium and ln(P/D) in the steady state, on a grid in the log of 1 + u² from s_max to u = ``end``."""
    g, sigma, sigma_d, phi = p["g"] / 12, p["sigma"] / 12**0.5, p["sigma_d"] / 12**0.5, p["phi"] ** (1 / 12)
    gamma, loading = p["gamma"], p["correlation"] * sigma_d
    surplus = sigma * np.sqrt(gamma / (1 - phi))
    low, high = np.log(1 - 8 * (1 - phi) / gamma), np.log1p(end**2)
    gap = np.append(1 - np.exp(low + (high - low) * (_points(nodes) + 1) / 2) / 2, 0)[:, None]  # s − s̄, and then 0
    sensitivity = np.sqrt(np.maximum(1 - 2 * gap, surplus**2)) / surplus - 1
    shocks, masses = _hermite(9)

    def interpolation(gap: np.ndarray) -> np.ndarray:
        position = 2 * (np.log(np.maximum(2 - 2 * gap, 1e-9)) - low) / (high - low) - 1
        return _interpolation(position, nodes)

    def expectation(shift: np.ndarray | float) -> np.ndarray:
        return masses @ interpolation(phi * gap + sensitivity * sigma * (shocks + shift))

    # The shock's weight in the price is exp(shift × shock), which moves its mean and leaves a constant.
    shift = loading - gamma * sigma * (1 + sensitivity)
    log_price = g - p["risk_free"] / 12 + gamma * (1 - phi) * (gap - 1 / 2) + (shift**2 + sigma_d**2 - loading**2) / 2
    ratio = price_ratio((np.exp(log_price) * expectation(shift))[:-1])
    steady = (interpolation(np.zeros(1)) @ ratio)[0]
    expected = g + sigma_d**2 / 2 + np.log((1 + expectation(loading)[-1] @ ratio) / steady)
    return np.array([expected - p["risk_free"] / 12, np.log(steady)])
