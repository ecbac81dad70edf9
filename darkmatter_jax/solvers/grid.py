"""The range of each state, and smooth functions of the states: Chebyshev series that go on linearly beyond it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.rewriting import stored

Columns = Mapping[str, Any]
"""Arrays by name, whose shapes broadcast together."""
Basis = Float[Array, "terms *points"]

# Beyond its range a series goes on along its chord over this last stretch of positions. The tangent at the end would
# magnify the highest terms by the square of their degree, and make collocation unstable where the state flows out.
_CHORD = 0.06


class State(eqx.Module):
    """The range of one state variable, and how many nodes cover it.

    Args:
        low, high: The ends of the range, which may be traced. Put an end on any bound that the state cannot cross.
        nodes: The number of Chebyshev nodes.
        focus, scale: Give both to crowd the nodes within about ``scale`` of ``focus``. Further away they thin out
            logarithmically, so the range can be vast.

    Example:
        >>> State(0.0, 1e-3, nodes=16, focus=0.0, scale=1e-5)  # doctest: +SKIP
    """

    low: Any
    high: Any
    nodes: int = eqx.field(static=True, default=12)
    focus: Any = None
    scale: Any = None

    def _stretched(self, value: ArrayLike) -> Any:
        if self.focus is None:
            return value
        # This is arsinh. XLA's own is slower, and the shift spares the logarithm a cancellation far below the focus.
        distance = (value - self.focus) / self.scale
        side = jnp.copysign(1.0, lax.stop_gradient(distance))
        return side * jnp.log(side * distance + jnp.sqrt(1 + distance**2))

    def position(self, value: ArrayLike) -> Array:
        """Where a value lies, from −1 at ``low`` to 1 at ``high``."""
        low = self._stretched(self.low)
        return (self._stretched(value) - low) * (2 / (self._stretched(self.high) - low)) - 1

    def value(self, position: ArrayLike) -> Array:
        """The inverse of ``position``."""
        low = self._stretched(self.low)
        stretched = low + (self._stretched(self.high) - low) * (jnp.asarray(position) + 1) / 2
        return stretched if self.focus is None else self.focus + self.scale * jnp.sinh(stretched)


def _roots(count: int) -> np.ndarray:
    return -np.cos(np.pi * (np.arange(count) + 0.5) / count)


def _split(position: Array, terms: int) -> tuple[Array, Array]:
    """A position as the part that the polynomials see, which levels off just past ±1, and the rest.

    Polynomials explode outside their range. The rest goes on in a line, and two derivatives stay continuous.
    """
    beyond = position - jnp.clip(position, -1, 1)
    rest = beyond - beyond / jnp.sqrt(1 + (10 * terms**2 * beyond) ** 2)
    return position - rest, rest


def _end_slopes(terms: int) -> np.ndarray:
    """The slopes of the odd polynomials beyond either end, and of the even ones beyond the upper end."""
    degrees = np.arange(terms)
    return (1 - np.cos(degrees * np.arccos(1 - _CHORD))) / _CHORD * np.stack([degrees % 2, 1 - degrees % 2])


def _chebyshev(x: Array, degrees: np.ndarray) -> Basis:
    """Tₖ(x), by doubling: each binary digit of k takes (Tₙ, Tₙ₊₁) to the pair at 2n or 2n + 1. It needs no loop."""
    current = jnp.ones_like(x)
    following = x
    for digit in reversed(range(int(degrees.max()).bit_length())):
        is_odd = (degrees >> digit) % 2 == 1
        middle = 2 * current * following - x
        doubled = 2 * jnp.where(is_odd, following, current) ** 2 - 1
        current = jnp.where(is_odd, middle, doubled)
        following = jnp.where(is_odd, doubled, middle)
    return current


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _basis(position: Array, terms: int) -> Basis:
    inside, rest = _split(position, terms)
    column = (terms,) + (1,) * position.ndim
    odd, even = _end_slopes(terms).reshape(2, *column)
    # Fused into a derivative, the doubling would be repeated for every direction.
    return stored(_chebyshev(inside, np.arange(terms).reshape(column)) + odd * rest + even * jnp.abs(rest))


@_basis.defjvp
def _basis_jvp(terms: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Basis, Basis]:
    """One slope serves every direction, so neither many parameters nor a backward pass repeats the doubling."""
    slope = jax.jvp(lambda position: _basis.fun(position, terms), primals, (jnp.ones_like(primals[0]),))[1]
    return _basis(*primals, terms), slope * tangents[0]


def sum_of_products(first: Array, second: Array, axis: int) -> Array:
    """Σ first × second over a short axis, written out. XLA's own reduction of a broadcast product is far slower."""
    pairs = zip(jnp.unstack(first, axis=axis), jnp.unstack(second, axis=axis), strict=True)
    return functools.reduce(jnp.add, (left * right for left, right in pairs))


def combine(coefficients: Array, bases: Sequence[Basis]) -> Array:
    """A series' values from each state's basis. The states are summed in turn, each over the axes that it has."""
    total = jnp.tensordot(coefficients, bases[-1], 1)
    for basis in reversed(bases[:-1]):
        total = sum_of_products(total, basis, -basis.ndim)
    return stored(total)


def _clenshaw(coefficients: Array, positions: list[Array]) -> Array:
    """A series' values, written out term by term so that a long simulation passes through memory only once."""
    if not positions:
        return coefficients
    inside, rest = _split(positions[0], len(coefficients))

    def advance(pair: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        current, later = pair
        return (_clenshaw(row, positions[1:]) + 2 * inside * current - later, current), None

    zeros = jnp.zeros_like(inside)
    (first, second), _ = lax.scan(advance, (zeros, zeros), coefficients, reverse=True, unroll=True)
    odd, even = (
        _clenshaw(row, positions[1:]) for row in jnp.tensordot(_end_slopes(len(coefficients)), coefficients, 1)
    )
    return first - inside * second + odd * rest + even * jnp.abs(rest)


class Grid(eqx.Module):
    """The product of the states' nodes."""

    names: tuple[str, ...] = eqx.field(static=True)
    states: tuple[State, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes of each state."""
        return tuple(state.nodes for state in self.states)

    def nodes(self) -> dict[str, Float[Array, " nodes"]]:
        """Each state's value at every node."""
        positions = np.meshgrid(*map(_roots, self.shape), indexing="ij")
        return {
            name: state.value(at.ravel()) for name, state, at in zip(self.names, self.states, positions, strict=True)
        }

    def at_nodes(self) -> Float[np.ndarray, "nodes terms"]:
        """The matrix that takes a series' coefficients to its values at the nodes."""
        return functools.reduce(np.kron, [np.polynomial.chebyshev.chebvander(_roots(n), n - 1) for n in self.shape])

    def positions(self, columns: Columns, prefix: str = "") -> list[Array]:
        """Where the columns named after the states lie in their ranges."""
        pairs = zip(self.names, self.states, strict=True)
        return [state.position(jnp.asarray(columns[prefix + name], float)) for name, state in pairs]

    def bases(self, columns: Columns, prefix: str = "") -> list[Basis]:
        """Each state's polynomials at those columns, all with as many axes."""
        positions = self.positions(columns, prefix)
        axes = max(position.ndim for position in positions)
        padded = (lax.broadcast_to_rank(position, axes) for position in positions)
        return list(map(_basis, padded, self.shape, strict=True))

    def through(self, values: Float[Array, " nodes"]) -> StateFunction:
        """The function with these values at the nodes."""
        matrix = self.at_nodes()  # whose columns are orthogonal
        return StateFunction(self, (values @ matrix / (matrix**2).sum(axis=0)).reshape(self.shape))

    def enlarged(self, below: Sequence[Array], above: Sequence[Array]) -> Grid:
        """A grid with a quarter more nodes, and with each range extended by these shares of its half width."""
        states = (
            dataclasses.replace(
                state, low=state.value(-1 - down), high=state.value(1 + up), nodes=state.nodes + state.nodes // 4 + 1
            )
            for state, down, up in zip(self.states, below, above, strict=True)
        )
        return Grid(self.names, tuple(states))


class StateFunction(eqx.Module):
    """A function of the states, with two continuous derivatives. Call it with a dict of their values."""

    grid: Grid
    coefficients: Array

    def __call__(self, columns: Columns, prefix: str = "") -> Array:
        """The values at the columns named after the states. With ``prefix="next_"``, at the end of the period."""
        return _evaluate(self, {name: columns[prefix + name] for name in self.grid.names})

    def at_few(self, columns: Columns, prefix: str = "") -> Array:
        """The same values, by a method that compiles sooner but takes more memory."""
        return combine(self.coefficients, self.grid.bases(columns, prefix))


@compiled
def _evaluate(function: StateFunction, states: Columns) -> Array:
    positions = jnp.broadcast_arrays(*function.grid.positions(states))
    # Fused with the logarithms on either side, the series would not be vectorised.
    values = stored(_clenshaw(function.coefficients, [stored(position.ravel()) for position in positions]))
    return values.reshape(positions[0].shape)
