"""The limit laws, as values with exact distribution functions and quick draws."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_64_bit, require_count, require_key
from darkmatter_jax.inputs.size import require_entries, require_size
from darkmatter_jax.limits import inversion
from darkmatter_jax.limits.draws import weighted_draws
from darkmatter_jax.report import Printable, Report, Table
from darkmatter_jax.runtime.batching import map_lanes
from darkmatter_jax.runtime.compilation import compiled, compiled_with_static
from darkmatter_jax.status import is_traced, nan_unless

# Each block of draws has its own key, so that how blocks are shared among cores changes nothing.
_BLOCK = 4096
# Eigenvalues computed elsewhere may fall this far short of 1 by rounding.
_ROUNDING = 1e-8


def _cdf(_: None, lane: tuple[Array, Array, Array]) -> Array:
    shift, weights, x = lane
    return inversion.probability(weights, x - shift, above=False)


def _sf(_: None, lane: tuple[Array, Array, Array]) -> Array:
    shift, weights, x = lane
    return inversion.probability(weights, x - shift, above=True)


def _quantile(_: None, lane: tuple[Array, Array, Array]) -> Array:
    shift, weights, level = lane
    return shift + inversion.quantile(weights, level)


def _block(shared: tuple[Array, Array, Array], index: Array) -> Array:
    key, shift, weights = shared
    draws = weighted_draws(jax.random.fold_in(key, index), weights.reshape(-1, weights.shape[-1]), _BLOCK)
    return shift.reshape(-1, 1) + draws


@compiled_with_static(1, 2)
def _join(blocks: Array, batch: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1)[:, : math.prod(shape)].reshape(batch + shape)


class Law(Printable):
    """The law of ``shift + Σ weights[i] * χ²₁``, with independent terms. Leading axes are a batch of laws.

    The arguments of ``cdf``, ``sf`` and ``quantile`` broadcast against the batch.
    """

    shift: Array
    weights: Array
    name: str = eqx.field(static=True)

    @property
    def mean(self) -> Array:
        """The expected value."""
        return self.shift + self.weights.sum(axis=-1)

    @property
    def variance(self) -> Array:
        """The variance, 2 Σ weights[i]²."""
        return 2 * jnp.sum(self.weights**2, axis=-1)

    def cdf(self, x: Any) -> Array:
        """The probability of a value at or below ``x``."""
        return self._map(_cdf, as_real(x, "`x`"))

    def sf(self, x: Any) -> Array:
        """The probability of a value above ``x``. Unlike ``1 - cdf(x)``, it keeps its digits far in the tail."""
        return self._map(_sf, as_real(x, "`x`"))

    def quantile(self, p: Any) -> Array:
        """The value with probability ``p`` at or below it."""
        p = as_real(p, "`p`")
        require((p >= 0) & (p <= 1), "`p` must be a probability between 0 and 1, such as 0.95.")
        return self._map(_quantile, p)

    def sample(self, key: Array, size: int | Sequence[int]) -> Array:
        """Independent draws, of shape batch + size. The laws of a batch share their random numbers.

        A larger sample begins with the draws of a smaller one from the same key.
        """
        require_64_bit()
        shape = tuple(require_count("size", length, 1) for length in (size if isinstance(size, Sequence) else [size]))
        require_entries("The sample", self.shift.shape + shape, "Draw it in parts, each with its own key.")
        blocks = np.arange(-(-math.prod(shape) // _BLOCK), dtype=np.uint32)
        lane_bytes = 8 * _BLOCK * max(self.weights.shape[-1], self.shift.size)
        drawn = map_lanes(_block, (require_key(key), self.shift, self.weights), blocks, lane_bytes)
        return _join(drawn, self.shift.shape, shape)

    def _map(self, function: Callable[[None, Any], Array], points: Any) -> Array:
        require_64_bit()
        xp, terms = jnp if is_traced(self, points) else np, self.weights.shape[-1]
        require(~xp.isnan(points), "The argument has a missing value (NaN). Drop it.")
        shape = np.broadcast_shapes(self.shift.shape, points.shape)
        lanes = (
            xp.broadcast_to(self.shift, shape).reshape(-1),
            xp.broadcast_to(self.weights, (*shape, terms)).reshape(-1, terms),
            xp.broadcast_to(points, shape).reshape(-1),
        )
        return map_lanes(function, None, lanes, 8 * (4 * inversion.NODES + terms)).reshape(shape)

    def _scalar(self) -> Array:
        return self.shift

    def to_dict(self) -> dict[str, Any]:
        """The mean, the standard deviation and three quantiles, as plain numbers."""
        quantiles = {name: self.quantile(p).tolist() for name, p in (("5%", 0.05), ("median", 0.5), ("95%", 0.95))}
        return {"mean": self.mean.tolist(), "sd": np.sqrt(self.variance).tolist()} | quantiles

    def report(self) -> Report:
        summary = self.to_dict()
        return Report(f"Large-sample law of {self.name}", [Table(["", *summary], [["", *summary.values()]])])


def _as_fragility(values: Any, name: str) -> Any:
    require_64_bit()
    values = as_real(values, f"`{name}`")
    require(
        (values >= 1 - _ROUNDING) & (values < np.inf),
        f"`{name}` must be finite and at least 1, as every fragility is. If you have the dark matter, add 1.",
    )
    return values


def _at_least_one(values: Array) -> Array:
    return nan_unless((values >= 1 - _ROUNDING) & (values < np.inf), jnp.where(values < 1, 1.0, values))


@compiled_with_static(1, 2)
def _scalar_law(rho: Array, scale: float, name: str) -> Law:
    rho = _at_least_one(rho)
    weight = (rho - 1) / rho
    return Law(scale * (jnp.log(rho) - weight), scale * weight[..., None], name)


@compiled
def _overfitting_law(eigenvalues: Array) -> Law:
    eigenvalues = _at_least_one(jnp.atleast_1d(eigenvalues))
    return Law(eigenvalues.sum(axis=-1), eigenvalues - 1, "overfitting (the rise in J over the baseline posterior)")


def log_sample_ratio(rho: Any) -> Law:
    """The law of ln ϱ_KL, the log ratio of effective to actual sample size: ln ϱ + (1 − 1/ϱ)(χ²₁ − 1).

    ``rho`` is the fragility of a scalar feature, or an array of them.

    Returns:
        A law with moments, quantiles, a distribution function and draws.
    """
    return _scalar_law(_as_fragility(rho, "rho"), 1.0, "the log ratio of effective to actual sample size")


def kl_divergence(rho: Any) -> Law:
    """The law of the divergence of a feature's full posterior from its baseline one: half of ``log_sample_ratio``.

    Returns:
        A law with moments, quantiles, a distribution function and draws.
    """
    return _scalar_law(_as_fragility(rho, "rho"), 0.5, "the divergence of the full posterior from the baseline's")


def overfitting(eigenvalues: Any) -> Law:
    """The law of the overfitting measure: Σ λᵢ + Σ (λᵢ − 1) χ²₁, with mean 2 Σ λᵢ − D.

    The measure is the rise of the full model's J statistic above its minimum, averaged over the baseline posterior.
    ``eigenvalues`` has shape (..., D), as in a ``Fragility``.

    Returns:
        A law with moments, quantiles, a distribution function and draws.

    Example:
        >>> float(dm.limits.overfitting([5.0, 1.0]).mean)
        10.0
    """
    eigenvalues = _as_fragility(eigenvalues, "eigenvalues")
    require(eigenvalues.size > 0, "`eigenvalues` is empty. Give at least one.")
    require_size(parameters=eigenvalues.shape[-1] if eigenvalues.ndim else 1)
    return _overfitting_law(eigenvalues)
