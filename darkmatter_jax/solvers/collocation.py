"""Solve the one recursion that prices every claim, differentiate its solution, and estimate its error.

With the log ratio of price to payout written as logit κ + χr, for a constant κ,

    r(z) = offset + (1/α) ln E[exp(α (payoff′ + h(r(z′)))) | z]        h(r) = ln(1 − κ + κ exp(χr))/χ

A claim has α = χ = 1, and its payoff is the log of the discount factor times the growth of its cash flow. Epstein-Zin
wealth has α = 1 − γ and χ = 1 − 1/ψ, and its payoff is consumption growth. Both have limits at 0, so γ = 1 and ψ = 1
are ordinary points. Solving for the log keeps the price positive, and takes few nodes because it is nearly linear.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from darkmatter_jax.numerics.linalg import inverse
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.rewriting import stored
from darkmatter_jax.shapes import Code, Flag, Scalar
from darkmatter_jax.solvers.grid import Basis, Columns, Grid, StateFunction, combine, sum_of_products
from darkmatter_jax.solvers.markov import NEXT, Markov, Outcomes, Visits
from darkmatter_jax.status import Status, first_failure

AtNodes = Float[Array, " nodes"]

# Below this, three terms of a series in α or χ are more accurate than a division by it.
_NEAR_ZERO = 1e-3
_MOST_STEPS = 60
_LONGEST_STEP = 3.0
# Newton's method squares the error, so a step this short leaves only rounding.
_LAST_STEP = 1e-5
# A search that passes the first of these log ratios and never settles has run away. At the second it is stopped.
_HUGE_RATIO = 15.0
_ENDLESS_RATIO = 40.0
_WIDENING = 0.25


class Recursion(NamedTuple):
    """The constants of the recursion."""

    alpha: Any
    chi: Any
    kappa: Any
    offset: Any

    def log_ratio(self, r: Array) -> Array:
        """The log of the price over the payout."""
        return jnp.log(self.kappa / (1 - self.kappa)) + self.chi * r

    def continuation(self, r: Array) -> Array:
        """h(r)."""
        kappa = self.kappa
        small = jnp.abs(self.chi) < _NEAR_ZERO
        chi = jnp.where(small, 1, self.chi)
        series = kappa * r * (1 + (1 - kappa) * self.chi * r * (1 / 2 + (1 - 2 * kappa) * self.chi * r / 6))
        return jnp.where(small, series, jnp.log(1 - kappa + kappa * jnp.exp(chi * jnp.where(small, 0, r))) / chi)


def certainty_equivalent(values: Array, probabilities: Array, alpha: Any = 1.0) -> AtNodes:
    """(1/α) ln E[exp(α × values)], over every axis but the last."""

    def mean(of: Array) -> AtNodes:
        weighted = probabilities * of
        outcomes = weighted.reshape(-1, weighted.shape[-1])
        return jnp.ones(len(outcomes)) @ outcomes

    centre = mean(values)
    spread = values - centre
    small = jnp.abs(alpha) < _NEAR_ZERO
    safe = jnp.where(small, 1, alpha)
    total = mean(jnp.where(small, alpha * spread**2 * (1 / 2 + alpha * spread / 6), jnp.exp(safe * spread)))
    return centre + jnp.where(small, total, jnp.log(jnp.where(small, 1, total)) / safe)


class _Equations(NamedTuple):
    """The recursion at the nodes of a grid."""

    recursion: Recursion
    payoffs: Array
    probabilities: Array
    bases: list[Basis]  # at the next states
    at_nodes: Float[Array, "nodes terms"]

    @classmethod
    def of(cls, recursion: Recursion, grid: Grid, outcomes: Outcomes) -> _Equations:
        bases = grid.bases(outcomes.period, NEXT)
        return cls(recursion, outcomes.payoffs, outcomes.probabilities, bases, jnp.asarray(grid.at_nodes()))

    def following(self, coefficients: Array) -> Array:
        return combine(coefficients.reshape([len(basis) for basis in self.bases]), self.bases)

    def implied(self, following: Array) -> AtNodes:
        values = self.payoffs + self.recursion.continuation(following)
        return self.recursion.offset + certainty_equivalent(values, self.probabilities, self.recursion.alpha)

    def residual(self, coefficients: Array) -> AtNodes:
        return self.at_nodes @ coefficients - self.implied(self.following(coefficients))

    def linearised(self, following: Array) -> tuple[AtNodes, Float[Array, "nodes terms"]]:
        """The right-hand side, and the residual's Jacobian.

        A node's equation reads only its own next states, so one backward pass gives the weights of them all.
        """
        implied, pull_back = jax.vjp(self.implied, following)
        (total,) = pull_back(jnp.ones_like(implied))
        axes = total.ndim
        for index, basis in reversed(list(enumerate(self.bases))):
            spread = jnp.expand_dims(basis, range(1, 1 + total.ndim - axes))
            # A shock is summed out as soon as no state that is left depends on it.
            spent = [
                axis
                for axis in range(-axes, -1)
                if basis.shape[axis] > 1 and all(left.shape[axis] == 1 for left in self.bases[:index])
            ]
            total = jnp.expand_dims(sum_of_products(spread, total, spent[0]), spent[0]) if spent else spread * total
            total = total.sum(axis=spent[1:], keepdims=True)
        return implied, self.at_nodes - stored(total).reshape(-1, len(implied)).T


def _lane_by_lane(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU a lane then stays in the cache, waits for no other, and makes no batched call to LAPACK."""
    return functools.partial(lax.platform_dependent, cpu=sequential_vmap(function), default=function)


class _Search(NamedTuple):
    coefficients: Array
    length: Scalar  # of the last step
    steps: Array
    ran_away: Flag


def _newton(equations: _Equations) -> tuple[Array, Code]:
    """Steps are capped and never rejected. As in policy iteration, a good one can raise the residual."""
    at_nodes = equations.at_nodes
    recursion = equations.recursion

    def is_running_away(coefficients: Array) -> Flag:
        """Whether the highest price is huge and would rise with no help from other states. If not, blame the grid."""
        values = at_nodes @ coefficients
        top = jnp.argmax(recursion.chi * values)
        falls = recursion.chi * (equations.implied(values) - values)[top] < 0
        return ~(recursion.log_ratio(values[top]) < _HUGE_RATIO) & ~falls

    def unfinished(search: _Search) -> Flag:
        highest = recursion.log_ratio(at_nodes @ search.coefficients).max()
        return (search.length > _LAST_STEP) & (search.steps < _MOST_STEPS) & (highest < _ENDLESS_RATIO)

    def advance(search: _Search) -> _Search:
        coefficients = search.coefficients
        implied, jacobian = equations.linearised(equations.following(coefficients))
        step = jnp.linalg.solve(jacobian, implied - at_nodes @ coefficients)
        length = jnp.abs(at_nodes @ step).max()
        # The level is capped apart from the shape. Risk shows only in the shape, so a search that a long step in
        # the level held back there would go on ignoring risk, and run away.
        is_level = np.arange(len(step)) == 0
        lengths = jnp.where(is_level, jnp.abs(step), jnp.abs(at_nodes @ step - step[0]).max())
        moved = coefficients + step / jnp.maximum(jnp.abs(recursion.chi) * lengths / _LONGEST_STEP, 1)
        moved = jnp.where(jnp.isfinite(length), moved, coefficients)
        return _Search(moved, length, search.steps + 1, search.ran_away | is_running_away(moved))

    start = _Search(jnp.zeros(len(at_nodes)), jnp.ones(()), jnp.zeros((), int), jnp.asarray(recursion.kappa >= 1))
    coefficients, length, _, ran_away = lax.while_loop(unfinished, advance, start)
    given = (equations.payoffs, equations.probabilities, *equations.bases)
    unsolved = ~(length <= _LAST_STEP)
    return coefficients, first_failure(
        (~jnp.isfinite(sum(part.sum() for part in given)), Status.NOT_FINITE),
        (unsolved & ran_away, Status.NO_FINITE_PRICE),
        (unsolved, Status.NO_CONVERGENCE),
    )


@jax.custom_jvp
def _implicit(root: Array, equations: _Equations) -> Array:
    """``root``, with the derivatives of every order that it has as the solution of the equations."""
    return root


@_implicit.defjvp
def _implicit_jvp(primals: tuple[Array, _Equations], tangents: tuple[Array, _Equations]) -> tuple[Array, Array]:
    root = _implicit(*primals)
    equations = primals[1]
    fixed = lax.stop_gradient(equations)
    inverted = inverse(fixed.linearised(fixed.following(lax.stop_gradient(root)))[1])
    moving = tangents[1]._replace(at_nodes=jnp.zeros_like(equations.at_nodes))
    _, shift = jax.jvp(lambda equations: equations.residual(root), (equations,), (moving,))
    change = lax.custom_linear_solve(
        jax.linearize(equations.residual, root)[1],
        -shift,
        solve=lambda _, vector: inverted @ vector,
        transpose_solve=lambda _, vector: vector @ inverted,
    )
    return root, change


@compiled
def _solve(recursion: Recursion, grid: Grid, outcomes: Outcomes) -> tuple[StateFunction, Code, Grid]:
    """The solution, and the grid on which to check it: a finer one, and wider wherever a period can leave this."""
    equations = _Equations.of(recursion, grid, outcomes)
    root, status = _lane_by_lane(_newton)(lax.stop_gradient(equations))
    positions = grid.positions(outcomes.period, NEXT)
    below = [_WIDENING * (position.min() < -1 - 1e-9) for position in positions]
    above = [_WIDENING * (position.max() > 1 + 1e-9) for position in positions]
    return StateFunction(grid, _implicit(root, equations).reshape(grid.shape)), status, grid.enlarged(below, above)


@compiled
def _errors(recursion: Recursion, r: StateFunction, grid: Grid, outcomes: Outcomes, visits: Visits) -> Array:
    """The largest Euler error in the visited states, and how far a Newton step on the larger grid moves r there.

    Small errors add up over a claim's long life, and most of all in states that are rare but dear. The step sums them.
    """
    equations = _Equations.of(recursion, grid, outcomes)
    values = r.at_few(grid.nodes())
    start = grid.through(values).coefficients
    implied, jacobian = equations.linearised(equations.following(start))
    better = start + _lane_by_lane(jnp.linalg.solve)(jacobian, implied - values).reshape(grid.shape)
    euler_errors = grid.through(equations.implied(r.at_few(outcomes.period, NEXT)) - values).coefficients
    bases = grid.bases(visits.states)
    moves = combine(better, bases) - r.at_few(visits.states)
    return jnp.stack([jnp.abs(combine(euler_errors, bases)).max(), jnp.sqrt(jnp.mean(moves**2))])


class Collocation(NamedTuple):
    """r, how the search for it ended, and how accurate it is."""

    r: StateFunction
    status: Code
    euler_error: Scalar
    error: Scalar


def collocate(chain: Markov, recursion: Recursion, log_payoff: Callable[[Columns], Any], visits: Visits) -> Collocation:
    """Solve the recursion on the chain's grid."""
    r, status, larger = _solve(recursion, chain.grid, chain.outcomes(chain.grid, log_payoff, recursion.alpha))
    outcomes = chain.outcomes(lax.stop_gradient(larger), log_payoff, recursion.alpha, checking=True)
    return Collocation(r, status, *_errors(*lax.stop_gradient((recursion, r, larger, outcomes)), visits))
