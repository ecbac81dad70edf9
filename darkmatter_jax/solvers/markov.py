"""An economy's states and shocks, and what happens in one period."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from darkmatter_jax.inputs.checks import listing, require, require_64_bit, require_count, require_key
from darkmatter_jax.numerics.normals import normals
from darkmatter_jax.runtime.afresh import traced_afresh
from darkmatter_jax.runtime.loops import long_scan
from darkmatter_jax.runtime.tracing import trace
from darkmatter_jax.shapes import Scalar
from darkmatter_jax.solvers.grid import Columns, Grid, State
from darkmatter_jax.solvers.shocks import Discrete, Normal

NEXT = "next_"
_MOST_STATES = 3
# The fixed simulation that stands for the stationary distribution. Its first quarter is dropped.
_PATHS = 16
_PERIODS = 2048
_KEPT_EVERY = 192


class Visits(NamedTuple):
    """What a simulation shows of the stationary distribution."""

    states: dict[str, Float[Array, " visits"]]
    outside: Scalar  # the share of periods in which some state is outside its range


class Outcomes(NamedTuple):
    """A period from every node of a grid. Arrays have an axis for each shock, and then one for the nodes."""

    period: dict[str, Array]
    probabilities: Array
    payoffs: Array  # in logs, and corrected for the shift of the shocks


class Markov:
    """The dynamics of an economy with one to three states.

    A *period* is a dict with each state at its start, and all that ``transition`` returns.

    Args:
        states: A ``State`` for each name.
        shocks: A ``Normal`` or ``Discrete`` for each name. They are independent, given the states.
        transition: ``transition(states, shocks)`` takes two dicts of arrays, and works entry by entry. It returns a
            dict with ``"next_x"`` for each state ``"x"``, and any other outcomes, such as log growth rates.

    Example:
        >>> def transition(z, e):
        ...     return {"next_x": 0.9 * z["x"] + 0.002 * e["news"], "growth": z["x"] + 0.02 * e["growth"]}
        >>> Markov({"x": State(-0.03, 0.03)}, {"news": Normal(), "growth": Normal(1)}, transition)  # doctest: +SKIP
    """

    def __init__(
        self,
        states: Mapping[str, State],
        shocks: Mapping[str, Normal | Discrete],
        transition: Callable[[Columns, Columns], Columns],
    ) -> None:
        require_64_bit()
        _require_kinds("states", states, (State,))
        _require_kinds("shocks", shocks, (Normal, Discrete))
        require(len(states) <= _MOST_STATES, f"A product grid suits at most {_MOST_STATES} states, not {len(states)}.")
        for name, state in states.items():
            require_count("nodes", state.nodes, 2)
            require(state.low < state.high, f"The state {name!r} needs `low` below `high`.")
            require((state.focus is None) == (state.scale is None), f"Give {name!r} both `focus` and `scale`, or none.")
            require(state.scale is None or state.scale > 0, f"The `scale` of {name!r} must be positive.")
        self.grid = Grid(tuple(states), tuple(states.values()))
        self.shocks = dict(shocks)
        self.transition = transition

    def period(self, states: Columns, shocks: Columns) -> dict[str, Array]:
        """The states, and all that follows from them and these shocks."""
        outcomes = self.transition(dict(states), dict(shocks))
        missing = [NEXT + name for name in states if not isinstance(outcomes, Mapping) or NEXT + name not in outcomes]
        require(not missing, f"`transition` must return a dict that has {listing(missing)}.")
        require(not set(states) & set(outcomes), "`transition` must not return a column under the name of a state.")
        return {name: jnp.asarray(column, float) for name, column in {**states, **outcomes}.items()}

    def outcomes(
        self, grid: Grid, log_payoff: Callable[[Columns], Any], power: Any = 1.0, checking: bool = False
    ) -> Outcomes:
        """A rule for E[exp(``power`` × ``log_payoff``) × a smooth function of the next state], at each node.

        A discount factor can put its weight many deviations from a shock's mean. So each normal's nodes are moved by
        the exponent's slope a, using E f(ε) = E f(ε + a) exp(−aε − a²/2), which takes out its linear part exactly.
        """
        states = grid.nodes()
        zeros = {name: jnp.zeros(np.prod(grid.shape)) for name in self.shocks}
        slopes = jax.grad(lambda shocks: jnp.sum(log_payoff(self.period(states, shocks)), dtype=float))(zeros)
        shocks = {}
        probabilities = jnp.ones(())
        correction = jnp.zeros(())
        for axis, (name, shock) in enumerate(self.shocks.items()):
            others = [other for other in range(len(self.shocks)) if other != axis]
            points, masses = (jnp.expand_dims(part, others) for part in shock.rule(states, checking))
            probabilities = probabilities * masses
            shocks[name] = points
            if shock.can_shift:
                shocks[name] = points + power * slopes[name]
                correction = correction - slopes[name] * (points + power * slopes[name] / 2)
        period = self.period(states, shocks)
        shape = (1,) * len(self.shocks) + (np.prod(grid.shape),)
        period = {name: column + jnp.zeros(shape) for name, column in period.items()}
        return Outcomes(period, probabilities, log_payoff(period) + correction + jnp.zeros(shape))

    def _centre(self) -> dict[str, Array]:
        pairs = zip(self.grid.names, self.grid.states, strict=True)
        return {name: state.value(0.0) for name, state in pairs}

    def _drawn(self, states: Columns, variates: Columns) -> dict[str, Array]:
        return self.period(states, {name: shock.draw(states, variates[name]) for name, shock in self.shocks.items()})

    def _path(self, start: Columns, variates: Columns) -> dict[str, Array]:
        """The states at the start of each period. Time is the first axis."""
        shape = next(iter(variates.values())).shape[1:]

        names = self.grid.names

        def following(arrays: list[Array], _: Any) -> list[Array]:
            states = dict(zip(names, arrays, strict=False))
            period = self._drawn(states, dict(zip(variates, arrays[len(names) :], strict=True)))
            return [jnp.broadcast_to(period[NEXT + name], shape) for name in names]

        # As a program, the transition takes its numbers from outside the loop, so new values compile nothing.
        step = trace(following, [shape] * (len(names) + len(variates)), differentiable=False)
        step = jax.tree.map(jnp.asarray, step)
        first = [jnp.full(shape, start[name], float) for name in names]
        _, path = long_scan(lambda states, drawn: (step([*states, *drawn]), states), first, list(variates.values()))
        return dict(zip(names, path, strict=True))

    def visits(self) -> Visits:
        """Draws from the stationary distribution, by a simulation whose shocks never change."""
        rng = np.random.default_rng(0)
        variates = {name: rng.standard_normal((_PERIODS, _PATHS)) for name in self.shocks}
        path = {name: column[_PERIODS // 4 :] for name, column in self._path(self._centre(), variates).items()}
        inside = jnp.array(True)
        for name, state in zip(self.grid.names, self.grid.states, strict=True):
            # A state that rests on a bound can miss it by rounding.
            inside &= (path[name] >= state.value(-1 - 1e-9)) & (path[name] <= state.value(1 + 1e-9))
        kept = {name: column[::_KEPT_EVERY].ravel() for name, column in path.items()}
        return lax.stop_gradient(Visits(kept, (~inside).mean(dtype=float)))

    def simulate(self, key: Array, n: int, start: Columns | None = None, burn_in: int = 1200) -> dict[str, Array]:
        """Simulate consecutive periods.

        Args:
            key: A JAX random key. The shocks depend on nothing else.
            n: How many periods to return.
            start: The first value of each state. By default, the middle of its grid.
            burn_in: How many periods to drop first. It must be long beside the states' memory, unless ``start`` is
                a draw from their stationary distribution.

        Returns:
            A dict of columns: the states at the start of each period, and all that ``transition`` returns.
        """
        n = require_count("n", n, 1)
        burn_in = require_count("burn_in", burn_in, 0)
        key = require_key(key)
        require(start is None or set(self.grid.names) <= set(start), f"`start` needs {listing(self.grid.names)}.")

        def compute() -> dict[str, Array]:
            keys = dict(zip(self.shocks, jax.random.split(key, len(self.shocks)), strict=True))
            variates = {name: normals(keys[name], (burn_in + n,)) for name in keys}
            # Only the states need a loop. All else is then worked out for every period at once.
            path = self._path(self._centre() if start is None else start, variates)
            period = self._drawn(*jax.tree.map(lambda column: column[burn_in:], (path, variates)))
            return {name: jnp.broadcast_to(column, n) for name, column in period.items()}

        return traced_afresh(compute)


def _require_kinds(name: str, given: Any, kinds: tuple[type, ...]) -> None:
    if not (isinstance(given, Mapping) and given and all(isinstance(entry, kinds) for entry in given.values())):
        wanted = " or ".join(f"dm.solvers.{kind.__name__}" for kind in kinds)
        raise TypeError(f"`{name}` must be a dict with a {wanted} for each name.")
