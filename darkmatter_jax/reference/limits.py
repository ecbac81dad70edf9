"""The limit laws, with distribution functions by adaptive quadrature of Imhof's formula."""

from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, optimize


class Law(NamedTuple):
    """The law of ``shift + Σ weights[i] * χ²₁``."""

    shift: float
    weights: np.ndarray

    @property
    def mean(self) -> float:
        """The expected value."""
        return float(self.shift + self.weights.sum())

    @property
    def variance(self) -> float:
        """The variance, 2 Σ weights[i]²."""
        return float(2 * self.weights @ self.weights)

    def cdf(self, x: float) -> float:
        """P(X ≤ x), to about 1e-9."""
        if x <= self.shift or not self.weights.any():
            return float(x >= self.shift and not self.weights.any())
        weights = self.weights / (x - self.shift)

        def transform(t: float) -> complex:
            return complex(np.prod((1 - 2j * weights * t) ** -0.5)) / t

        # The integrand is Im[transform(t) exp(−it)]: smooth in ln t at first, and then a Fourier integral.
        def early(log_t: float) -> float:
            t = np.exp(log_t)
            return (transform(t) * np.exp(-1j * t)).imag * t

        head = integrate.quad(early, -30 - np.log1p(weights.sum()), 0, epsabs=1e-11, limit=200)[0]
        cosine = integrate.quad(lambda t: transform(t).imag, 1, np.inf, weight="cos", wvar=1, epsabs=1e-10)[0]
        sine = integrate.quad(lambda t: transform(t).real, 1, np.inf, weight="sin", wvar=1, epsabs=1e-10)[0]
        return 0.5 - (head + cosine - sine) / np.pi

    def quantile(self, p: float) -> Any:
        """The x with P(X ≤ x) = p."""
        # Cantelli's inequality bounds the quantile from above.
        highest = self.mean + np.sqrt(self.variance * p / (1 - p))
        return optimize.brentq(lambda x: self.cdf(x) - p, self.shift, highest) if self.weights.any() else self.shift

    def sample(self, generator: np.random.Generator, size: int) -> np.ndarray:
        """Independent draws."""
        return self.shift + generator.standard_normal((size, len(self.weights))) ** 2 @ self.weights


def log_sample_ratio(rho: float) -> Law:
    """ln ϱ + (1 − 1/ϱ)(χ²₁ − 1)."""
    return Law(np.log(rho) - 1 + 1 / rho, np.array([1 - 1 / rho]))


def kl_divergence(rho: float) -> Law:
    """Half of ``log_sample_ratio``."""
    shift, weights = log_sample_ratio(rho)
    return Law(shift / 2, weights / 2)


def overfitting(eigenvalues: np.ndarray) -> Law:
    """Σ λᵢ + Σ (λᵢ − 1) χ²₁."""
    return Law(np.sum(eigenvalues), np.asarray(eigenvalues, float) - 1)
