"""The price of a claim and the Epstein-Zin wealth ratio, as functions of the states."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from darkmatter_jax.inputs.checks import require, require_choice, suggests_keywords
from darkmatter_jax.report import Printable, Report, Table, number
from darkmatter_jax.runtime.afresh import traced_afresh
from darkmatter_jax.shapes import Code, Scalar
from darkmatter_jax.solvers.collocation import Recursion, certainty_equivalent, collocate
from darkmatter_jax.solvers.grid import Columns, StateFunction
from darkmatter_jax.solvers.markov import NEXT, Markov
from darkmatter_jax.status import Status, first_failure, has_failed, nan_unless

TOLERANCE = 2e-3
_MOST_OUTSIDE = 0.01
# The search for a price starts from κ/(1 − κ) periods' payout.
_FIRST_KAPPA = 0.995


class Solution(Printable):
    """A ratio of price to payout, and its accuracy. Call it with a dict of the states for the ratio itself.

    Attributes:
        log_ratio: The log of the price, after the payout, over the period's payout. It is NaN after a failure.
        status: ``OK``, ``NO_FINITE_PRICE``, ``COARSE_GRID``, ``NOT_FINITE`` or ``NO_CONVERGENCE``.
        euler_error: The largest error in one period's Euler equation, in logs, at states between the nodes.
        error: An estimate of what those errors add up to in ``log_ratio``, or for wealth in log utility.
        outside: The share of the stationary distribution that lies outside the grid, by simulation.
    """

    main_fields = ("euler_error", "error", "outside")

    log_ratio: StateFunction
    status: Code
    euler_error: Scalar
    error: Scalar
    outside: Scalar
    growth: str = eqx.field(static=True)

    def __call__(self, states: Columns) -> Array:
        """The ratio of the price to the payout."""
        return jnp.exp(self.log_ratio(states))

    def log_return(self, period: Columns) -> Array:
        """The log return over each period, from its states, its next states and the growth of the payout."""
        names = self.log_ratio.grid.names
        shape = jnp.broadcast_shapes(*(jnp.shape(period[prefix + name]) for name in names for prefix in ("", NEXT)))
        ends = {name: jnp.stack([jnp.broadcast_to(period[at], shape) for at in (name, NEXT + name)]) for name in names}
        return _log_return(period[self.growth], *self.log_ratio(ends))

    def explanation(self) -> str:
        """Why there is no solution, and what to do about it."""
        claim = f"The claim to {self.growth!r}"
        if self.status == Status.NO_FINITE_PRICE:
            return f"{claim} has no finite price. Lower its growth or the discount factor."
        if self.status == Status.NOT_FINITE:
            return (
                f"{claim} meets a missing or infinite value, on its grid or just beyond. Check the parameters and any "
                "probabilities, and end each state's range on any bound that it has."
            )
        if self.status == Status.NO_CONVERGENCE:
            return f"{claim} has no solution on this grid. Either it has no finite price, or it needs more `nodes`."
        if self.outside > _MOST_OUTSIDE:
            return f"{claim} has too narrow a grid: the states are outside it {self.outside:.0%} of the time. Widen it."
        return (
            f"{claim} has too coarse or too narrow a grid: its log price is off by about {number(self.error)}. Raise "
            "the number of `nodes`, or widen the grid."
        )

    def report(self) -> Report:
        title = f"The price of the claim to {self.growth!r}"
        if self.status != Status.OK:
            return Report(title, [f"No result ({Status(int(self.status)).name}). {self.explanation()}"])
        grid = self.log_ratio.grid
        ranges = [
            [name, state.low, state.high, state.nodes] for name, state in zip(grid.names, grid.states, strict=True)
        ]
        accuracy = [
            ["largest Euler error off the grid", self.euler_error],
            ["estimated error, in logs", self.error],
            ["share of periods outside the grid", self.outside],
        ]
        return Report(title, [Table(["state", "low", "high", "nodes"], ranges), Table(["accuracy", ""], accuracy)])


class Claim(Solution):
    """The solution for a claim, with the rates that go with it. Each is a function of a dict of the states.

    Attributes:
        risk_free_rate: The log return on a one-period bill.
        premium: The log of the claim's expected gross return, less the risk-free rate.
    """

    risk_free_rate: StateFunction
    premium: StateFunction

    def along(self, path: Columns) -> dict[str, Array]:
        """``market_return``, ``risk_free_rate`` and the closing ``log_price_dividend`` in consecutive periods."""
        names = self.log_ratio.grid.names
        ratios = self.log_ratio({name: jnp.append(path[name][0], path[NEXT + name]) for name in names})
        return {
            "market_return": _log_return(path[self.growth], ratios[:-1], ratios[1:]),
            "risk_free_rate": self.risk_free_rate(path),
            "log_price_dividend": ratios[1:],
        }


class Wealth(Solution):
    """The solution for the claim to consumption under Epstein-Zin utility, which gives the discount factor."""

    _r: StateFunction  # the log certainty equivalent of next period's utility over consumption, up to a constant
    _recursion: Recursion

    def log_discount_factor(self, period: Columns) -> Array:
        """ln M′ = ln δ − Δc′/ψ + (1/ψ − γ)(the log of next period's utility over its certainty equivalent)."""
        alpha, chi, kappa, offset = self._recursion
        growth = period[self.growth]
        surprise = offset + growth + self._recursion.continuation(self._r.at_few(period, NEXT)) - self._r.at_few(period)
        return jnp.log(kappa) + chi * offset + (chi - 1) * growth + (alpha - chi) * surprise


def _log_return(growth: Array | float, before: Array, after: Array) -> Array:
    return growth + jnp.log(1 + jnp.exp(after)) - before


def _column(period: Columns, name: str) -> Array:
    require_choice("outcome", name, period)
    return period[name]


def _solved(
    chain: Markov, recursion: Recursion, log_payoff: Callable[[Columns], Any], tolerance: Any
) -> tuple[StateFunction, dict[str, Any]]:
    """r, and the fields that every solution has."""
    visits = chain.visits()
    r, status, euler_error, error = collocate(chain, recursion, log_payoff, visits)
    status = first_failure(
        (status != Status.OK, status),
        (~jnp.isfinite(error), Status.NOT_FINITE),
        (~(error <= tolerance) | (visits.outside > _MOST_OUTSIDE), Status.COARSE_GRID),
    )
    r = StateFunction(r.grid, nan_unless(status == Status.OK, r.coefficients))
    log_ratio = r.grid.through(recursion.log_ratio(jnp.dot(r.grid.at_nodes(), r.coefficients.ravel())))
    fields = {"status": status, "euler_error": euler_error, "error": error, "outside": visits.outside}
    return r, fields | {"log_ratio": log_ratio}


def _checked[S: "Solution"](chain: Markov, compute: Callable[[], S]) -> S:
    if not isinstance(chain, Markov):
        raise TypeError("`chain` must be a dm.solvers.Markov.")
    solution = traced_afresh(compute)
    if has_failed(solution):
        raise ValueError(jax.device_get(solution).explanation())
    return solution


@suggests_keywords
def price_ratio(
    chain: Markov, log_discount_factor: Callable[[Columns], Any], growth: str, *, tolerance: float = TOLERANCE
) -> Claim:
    """Solve F(z) = E[M′ exp(Δd′)(1 + F(z′)) | z] for the ratio F of a claim's price to its payout.

    Args:
        chain: The economy's dynamics.
        log_discount_factor: ln M′, as a function of a period: a dict of the states and all that follows from them.
        growth: The name of the outcome that is Δd′, the log growth of the payout.
        tolerance: The largest estimated error in ln F to accept.

    Returns:
        A ``Claim``. With no finite price or too coarse a grid, a direct call raises a ``ValueError``, and a traced
        one gives NaN and a ``status``.

    Example:
        >>> claim = price_ratio(chain, lambda d: -0.02 - 2 * d["growth"], "growth")  # doctest: +SKIP
        >>> claim({"x": 0.0}), claim.premium({"x": 0.0})  # doctest: +SKIP
    """

    def log_mean(log_payoff: Callable[[Columns], Any], weight: Callable[[Columns], Any] = lambda _: 0.0) -> Array:
        period, probabilities, payoffs = chain.outcomes(chain.grid, log_payoff)
        return certainty_equivalent(payoffs + weight(period), probabilities)

    def compute() -> Claim:
        recursion = Recursion(alpha=1.0, chi=1.0, kappa=_FIRST_KAPPA, offset=-jnp.log(_FIRST_KAPPA))
        _, fields = _solved(chain, recursion, lambda d: log_discount_factor(d) + _column(d, growth), tolerance)
        ratio = fields["log_ratio"].at_few
        rate = nan_unless(fields["status"] == Status.OK, -log_mean(log_discount_factor))
        expected = log_mean(lambda d: d[growth], lambda d: _log_return(0.0, ratio(d), ratio(d, NEXT)))
        through = chain.grid.through
        return Claim(**fields, growth=growth, risk_free_rate=through(rate), premium=through(expected - rate))

    return _checked(chain, compute)


@suggests_keywords
def wealth_ratio(
    chain: Markov, growth: str, *, delta: Any, gamma: Any, psi: Any, tolerance: float = TOLERANCE
) -> Wealth:
    """Solve for the ratio of wealth to consumption under Epstein-Zin utility.

    Args:
        chain: The economy's dynamics.
        growth: The name of the outcome that is the log growth of consumption.
        delta, gamma, psi: The discount factor, risk aversion and the elasticity of substitution. The last two may be 1.
        tolerance: The largest estimated error in log utility to accept.

    Returns:
        A ``Wealth``, whose ``log_discount_factor`` is what ``price_ratio`` takes. It fails as ``price_ratio`` does.

    Example:
        >>> wealth = wealth_ratio(chain, "growth", delta=0.98, gamma=5, psi=1.5)  # doctest: +SKIP
        >>> price_ratio(chain, wealth.log_discount_factor, "dividend_growth")  # doctest: +SKIP
    """
    require((delta > 0) & (psi > 0), "`delta` and `psi` must be positive.")

    def compute() -> Wealth:
        chi = 1 - 1 / jnp.asarray(psi, float)
        # Any κ below 1 serves if κ exp(χ offset) = δ. Only κ = δ has a limit at χ = 0, where δ must be below 1.
        usual = (delta < 1) | (chi == 0)
        kappa = jnp.where(usual, delta, _FIRST_KAPPA)
        offset = jnp.log(delta / kappa) / jnp.where(usual, 1, chi)
        recursion = Recursion(1 - jnp.asarray(gamma, float), chi, kappa, offset)
        r, fields = _solved(chain, recursion, lambda d: _column(d, growth), tolerance)
        return Wealth(**fields, growth=growth, _r=r, _recursion=recursion)

    return _checked(chain, compute)
