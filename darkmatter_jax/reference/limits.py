"""The limit laws, with distribution functions by Talbot's inversion and by quadrature of Imhof's formula."""

from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, optimize, special

# The upper half of Talbot's contour, with the shape of Trefethen, Weideman and Schmelzer (2006).
_NODES = 32
_ANGLES = (np.arange(_NODES // 2) + 0.5) * 2 * np.pi / _NODES
_CONTOUR = _NODES * (0.5017 * _ANGLES / np.tan(0.6407 * _ANGLES) - 0.6122 + 0.2645j * _ANGLES)
_TANGENTS = 0.5017 * (1 / np.tan(0.6407 * _ANGLES) - 0.6407 * _ANGLES / np.sin(0.6407 * _ANGLES) ** 2) + 0.2645j
_FACTORS = 2 * np.exp(_CONTOUR) * _TANGENTS
# With more terms, a fixed contour loses digits.
_MOST_TALBOT_TERMS = 10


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

    def _talbot(self, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distribution function at ``shift + excess``, and its derivative in ln excess."""
        s = _CONTOUR / excess[..., None]
        transform = 1 / np.sqrt(1 + 2 * self.weights.reshape(-1, *[1] * s.ndim) * s).prod(axis=0)
        return (transform @ (_FACTORS / _CONTOUR)).imag, (transform @ _FACTORS).imag

    def _suits_talbot(self) -> bool:
        return len(self.weights) <= _MOST_TALBOT_TERMS and bool(self.weights.any())

    def cdf(self, x: Any) -> Any:
        """P(X ≤ x), to about 1e-9, for a number or an array."""
        if not self._suits_talbot():
            return np.vectorize(self.cdf_by_quadrature)(x)[()]
        excess = np.asarray(x, float) - self.shift
        return np.where(excess > 0, self._talbot(np.where(excess > 0, np.minimum(excess, 1e300), 1))[0], 0)[()]

    def cdf_by_quadrature(self, x: float) -> float:
        """The same for one number, slowly, however many terms there are."""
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

    def quantile(self, p: Any) -> Any:
        """The x with P(X ≤ x) = p, for a number or an array."""
        p = np.asarray(p, float)
        if not (self._suits_talbot() and np.all((p > 1e-6) & (p < 1 - 1e-6))):
            return np.vectorize(self._bracketed_quantile)(p)[()]
        # Newton's steps, from the gamma law with the same mean and variance.
        scale = self.variance / self.weights.sum()
        excess = scale * special.gammaincinv(self.weights.sum() / scale, p)
        for _ in range(100):
            level, slope = self._talbot(excess)
            step = np.clip((p - level) / np.maximum(slope, 1e-12), -1, 1)
            excess = excess * np.exp(step)
            if np.abs(step).max() < 1e-5:
                break
        return self.shift + excess

    def _bracketed_quantile(self, p: float) -> Any:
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
