"""How a computation ended. Compiled code cannot raise, so every result carries one of these codes."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The outcome of one computation, or of one lane of a batch.

    Results hold it as an integer array: compare with ``result.status == Status.OK``, and read
    ``Status(int(result.status)).explanation`` for the cause and a remedy.
    """

    OK = 0
    INFEASIBLE = 1
    NOT_FINITE = 2
    REDUNDANT_MOMENTS = 3
    NOT_IDENTIFIED = 4
    NO_CONVERGENCE = 5
    BASELINE_USES_NUISANCE = 6
    INVALID_FEATURE = 7
    INVALID_INPUT = 8
    RESAMPLES_FAILED = 9
    RUNAWAY = 10
    NOT_MIXED = 11
    DISJOINT = 12
    TOO_FEW_SIMULATIONS = 13
    JUMPS = 14
    NO_FINITE_PRICE = 15
    COARSE_GRID = 16
    SEVERAL_MODES = 17
    TOO_FEW_ROWS = 18

    @property
    def explanation(self) -> str:
        """The cause, and what to do about it."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Status.OK: "The computation succeeded.",
    Status.INFEASIBLE: "No positive weights on the rows give the moments mean zero. Try other parameter values.",
    Status.NOT_FINITE: "The data, a moment or a derivative is missing or infinite. Check the data and parameters.",
    Status.REDUNDANT_MOMENTS: "A moment is constant or a linear combination of others. Drop it.",
    Status.NOT_IDENTIFIED: "The moments do not identify every parameter. Add moments, or fix a parameter.",
    Status.NO_CONVERGENCE: "The solver ran out of steps. Try another start, or look for outliers and kinks.",
    Status.BASELINE_USES_NUISANCE: "The baseline depends on a nuisance parameter. Remove it from `nuisance`.",
    Status.INVALID_FEATURE: "The feature is constant, redundant or uses a nuisance parameter. Choose another.",
    Status.INVALID_INPUT: "An input is outside its allowed range. Call the function directly to learn which.",
    Status.RUNAWAY: "An estimate runs off to infinity. Try another start, or give bounds.",
    Status.RESAMPLES_FAILED: "Too many bootstrap samples were degenerate. Use more data or fewer moments.",
    Status.NOT_MIXED: "The posterior is improper or too irregular to sample. Give bounds or a proper prior.",
    Status.DISJOINT: "The full posterior lies too far beyond the baseline's to compare. Test the restrictions.",
    Status.TOO_FEW_SIMULATIONS: "The simulations are too few or too short. Call the function directly for advice.",
    Status.JUMPS: "A moment jumps as the parameters move, and this method needs its slope. Smooth it, or use dm.gmm.",
    Status.NO_FINITE_PRICE: "A claim has no finite price at this calibration. Lower its growth or the discount factor.",
    Status.COARSE_GRID: "The grid is too coarse or too narrow for an accurate solution. Add nodes or widen it.",
    Status.SEVERAL_MODES: "The posterior has another mode that matters. Start there, or keep one mode with `bounds`.",
    Status.TOO_FEW_ROWS: "A few rows or clusters carry a moment, so its variance is unknown. Use more data.",
}


class EstimationError(RuntimeError):
    """A solver did not succeed on valid input. ``result`` holds what it had reached."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def first_failure(*checks: tuple[ArrayLike, ArrayLike]) -> Array:
    """The status of the first ``(failed, status)`` pair that failed, or OK."""
    status = jnp.int32(Status.OK)
    for failed, code in reversed(checks):
        status = jnp.where(failed, jnp.int32(code), status)
    return status


def nan_unless(valid: ArrayLike, values: Any) -> Any:
    """Blank the values of a failed lane. A product, so that their derivatives are NaN too and not zero."""
    factor = jnp.where(valid, 1.0, jnp.nan)
    return jax.tree.map(lambda value: value * factor, values)


def is_traced(*trees: Any) -> bool:
    """Whether any value is a placeholder of ``jit``, ``vmap`` or ``grad``, and so cannot be inspected."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def has_failed(result: Any) -> bool:
    """Whether a result failed in a direct call, which should then raise. Under a transformation nothing does."""
    status = result.status
    return not is_traced(status) and np.asarray(status).item() != Status.OK and not is_traced(result)
