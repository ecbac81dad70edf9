"""The log density of a posterior, in coordinates that map the bounds to infinity."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from darkmatter_jax.bayes.priors import half_log_determinant
from darkmatter_jax.covariance.autoregression import Autoregression
from darkmatter_jax.moments.functions import Function
from darkmatter_jax.moments.problem import Problem
from darkmatter_jax.moments.roles import Signature
from darkmatter_jax.moments.rows import Rows
from darkmatter_jax.numerics.linalg import whitener
from darkmatter_jax.runtime.batching import chunk_size, map_in_chunks, map_lanes
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.namespace import namespace
from darkmatter_jax.runtime.pytrees import pytree, static
from darkmatter_jax.status import is_traced
from darkmatter_jax.tilting.exponential import solve

# Lanes this heavy go one at a time to each core, and all at once to a GPU.
LONG_LANE_BYTES = 2**18


# A direct call evaluates positions in blocks of one size, each of which is a task for a core.
_BLOCK = 128
_BLOCK_BYTES = 2**24


class Height(NamedTuple):
    """The posterior at a position."""

    log_density: Array  # up to a constant, or −∞ wherever it cannot be computed
    eta: Array  # the tilt's multipliers, of which an exact likelihood has none


def over_same_rows(first: Autoregression, second: Autoregression) -> tuple[Autoregression, Autoregression]:
    """Both filters, dropping the rows that either drops."""
    order = namespace(first, second).maximum(first.order, second.order)
    return eqx.tree_at(lambda pair: (pair[0].order, pair[1].order), (first, second), (order, order))


@pytree
class Target:
    """Prior × likelihood. A ``point`` holds the free parameters, and a ``position`` their unbounded coordinates."""

    problem: Problem[Rows]
    prior: Function | None
    filter: Any = None  # an Autoregression, once it is fitted, unless the likelihood is exact
    exact: bool = static(default=False)
    jeffreys: bool = static(default=False)

    @property
    def signature(self) -> Signature:
        return self.problem.signature

    @property
    def rows(self) -> Any:
        """How many rows the likelihood uses."""
        return self.signature.rows - (0 if self.filter is None else self.filter.order)

    @property
    def lane_bytes(self) -> int:
        return max(self.signature.matrix_bytes, LONG_LANE_BYTES)

    def _sides(self) -> tuple[Array, Array, Array, Array]:
        """Which sides are bounded, and the bounds with finite stand-ins for the rest."""
        below, above = jnp.isfinite(self.problem.low), jnp.isfinite(self.problem.high)
        return below, above, jnp.where(below, self.problem.low, 0), jnp.where(above, self.problem.high, 0)

    def bounded(self, position: Array) -> tuple[Array, Array]:
        """The point at a position, and the log Jacobian of the map up to a constant."""
        below, above, low, high = self._sides()
        both, one = below & above, below ^ above
        # Measured from the nearer bound, so that digits are kept there.
        outward = jnp.where(position > 0, position, -position)
        gap = jnp.exp(jnp.where(both, -outward, jnp.where(one, position, 0)))
        inset = (high - low) * gap / (1 + gap)
        point = jnp.where(both, jnp.where(position > 0, high - inset, low + inset), position)
        point = jnp.where(one, jnp.where(below, low + gap, high - gap), point)
        return point, jnp.where(both, -outward - 2 * jnp.log1p(gap), jnp.where(one, position, 0)).sum(axis=-1)

    def unbounded(self, point: Array) -> Array:
        """The position of a point. One on a bound moves a little inside."""
        below, above, low, high = self._sides()
        left, right = jnp.log(jnp.where(below, point - low, 1)), jnp.log(jnp.where(above, high - point, 1))
        position = jnp.where(below, left - right, jnp.where(above, right, point))
        return jnp.nan_to_num(position, nan=jnp.nan, posinf=8, neginf=-8)

    def apply(self, function: Function, point: Array) -> Array:
        """A scalar function of the parameters, at a point."""
        return jnp.reshape(function.program(self.problem.source.moments.arguments(point))[0], ())

    def series(self, point: Array) -> Array:
        """The filtered moments, of shape (k, n)."""
        series = self.problem.source.moments(point)
        if not self.filter.coefficients.size:
            return series
        return lax.cond(self.filter.order > 0, lambda: self.filter(series), lambda: series)

    def log_weights(self, point: Array, eta: Array | None = None) -> Array:
        """ln(n w_t) for each row of the tilted sample: 0 in rows that the filter drops, and NaN if infeasible."""
        series = self.series(point)
        return self.filter.normalised((solve(series.T).eta if eta is None else eta) @ series)[0]

    def weights(self, log_weights: Array) -> Array:
        """The rows' probabilities."""
        return self.filter.kept(log_weights.shape[-1]) * jnp.exp(log_weights) / self.rows

    def _likelihood(self, point: Array) -> Height:
        if self.exact:
            return Height(self.problem.source.moments(point).sum(), jnp.zeros(0))
        series = self.series(point)
        solution = solve(series.T)
        # The sum of the log weights without another pass over the rows. A dropped row adds 1 to the solver's total.
        whole = self.signature.rows
        log_normalizer = jnp.log1p(jnp.expm1(solution.log_normalizer) * whole / self.rows)
        value = solution.log_likelihood + whole * solution.log_normalizer - self.rows * log_normalizer
        if self.jeffreys:
            weights = self.weights(self.log_weights(point, solution.eta))
            jacobian = self.problem.source.moments.derivatives(lambda point: self.series(point) @ weights, point)[1].T
            value += half_log_determinant(whitener((series * weights) @ series.T) @ jacobian)
        return Height(value, solution.eta)

    def log_prior(self, point: Array) -> Array:
        return jnp.zeros(()) if self.prior is None else self.apply(self.prior, point)

    def height(self, position: Array) -> Height:
        point, log_jacobian = self.bounded(position)
        log_likelihood, eta = self._likelihood(point)
        value = log_likelihood + self.log_prior(point) + log_jacobian
        return Height(jnp.where(jnp.isfinite(value), value, -jnp.inf), eta)

    def log_density(self, position: Array) -> Array:
        return self.height(position).log_density

    def map(self, function: Callable[[Any], Any], lanes: Any) -> Any:
        """A function that reads the whole sample, for each lane, in bounded memory."""
        return map_in_chunks(function, lanes, chunk_size(self.signature.matrix_bytes))


def _heights(target: Target, positions: Array) -> Height:
    return target.map(target.height, positions)


_compiled_heights = compiled(_heights)


def evaluate(target: Target, positions: Array) -> Height:
    """The posterior at positions with any leading axes. Direct calls share one program, whatever their number."""
    *shape, size = positions.shape
    count = int(np.prod(shape))
    if is_traced(target, positions):
        flat = _compiled_heights(target, positions.reshape(count, size))
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), flat)
    # A filler that is not a number fails at its first pass over the rows.
    blocks = np.full((max(-(-count // _BLOCK), 2) * _BLOCK, size), np.nan)
    blocks[:count] = np.asarray(positions).reshape(count, size)
    heights = jax.device_get(map_lanes(_heights, target, blocks.reshape(-1, _BLOCK, size), _BLOCK_BYTES))
    return jax.tree.map(lambda leaf: np.concatenate(leaf)[:count].reshape(*shape, *leaf.shape[2:]), heights)
