"""Solve a Markov economy without linearising it, with derivatives in its states and parameters."""

from darkmatter_jax.solvers.grid import State, StateFunction
from darkmatter_jax.solvers.markov import Markov
from darkmatter_jax.solvers.ratios import Claim, Solution, Wealth, price_ratio, wealth_ratio
from darkmatter_jax.solvers.shocks import Discrete, Normal

__all__ = [
    "Claim",
    "Discrete",
    "Markov",
    "Normal",
    "Solution",
    "State",
    "StateFunction",
    "Wealth",
    "price_ratio",
    "wealth_ratio",
]
