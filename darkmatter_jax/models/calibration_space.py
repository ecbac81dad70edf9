"""The search for a calibration as a constrained problem that has no units.

Each unknown is counted in baseline standard errors, and each target in the change that one such step makes in it.
The terms are the log of the worst case, the baseline test's distance beyond its critical value, the targets' misses,
and the distances beyond any bounds.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, require_choice
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.functions import trace_function
from darkmatter_jax.inputs.model import as_names
from darkmatter_jax.inputs.parameters import flatten
from darkmatter_jax.measure import Fragility
from darkmatter_jax.models.constrained import FEASIBILITY, Goal, Linearised
from darkmatter_jax.models.economy import Economy
from darkmatter_jax.numerics.tracing import Program

# λ₁ has a kink where it meets λ₂, and minima tend to lie there. This norm of the eigenvalues is smooth. It exceeds
# λ₁ by 0.14% at such a tie, and by less than 1e-12 when they are 5% apart.
_NORM = 500
_MEASURE, _TEST, _FIRST_TARGET = 0, 1, 2


def named_prices(economy: Economy) -> dict[str, Any]:
    """An economy's prices as a dict."""
    prices = economy.prices()
    return dict(prices if isinstance(prices, Mapping) else prices._asdict())


@jax.jit
def _forward(program: Program, arguments: list[Array]) -> tuple[list[Array], Any]:
    return jax.vjp(program, arguments)


@jax.jit
def _backward(pull_back: Any, weights: list[Array]) -> Array:
    return pull_back(weights)[0][0]


def _critical_value(level: float, df: int, covariance_df: float) -> float:
    """The statistic at which the test's own p-value is 1 − level."""
    from scipy import stats  # slow to import

    if np.isinf(covariance_df):
        return float(stats.chi2.ppf(level, df))
    left = covariance_df - df + 1
    return float(stats.f.ppf(level, df, left) * covariance_df * df / left)


class CalibrationSpace:
    """The calibrations that differ from an economy's in the varied parameters, and the terms at each."""

    def __init__(
        self,
        economy: Economy,
        targets: Mapping[str, Any],
        data: Any,
        vary: Any,
        bounds: Mapping[str, Any],
        level: float,
        measure: Callable[[Economy], Fragility],
    ) -> None:
        self.economy, self.level, self.start = economy, level, measure(economy)
        self.layout, self._values = flatten(economy.params)
        self.positions = self.layout.positions(self.start.names if vary is None else as_names(vary))
        require(len(self.positions) > 0, "`vary` names no parameter. Name at least one, or leave it unset.")
        self.names = tuple(self.layout.names[position] for position in self.positions)
        self._origin = self._values[list(self.positions)]
        self.targets = self._checked_targets(targets)
        self.low, self.high = self._checked_bounds(bounds)
        test = economy.baseline_test(data)
        require(np.isfinite(test.pvalue), "The sample is too short for the baseline test to have a p-value.")
        self._df, self._critical = test.df, (np.nan, np.nan)

        def outputs(varied: Array) -> dict[str, Array]:
            moved = self.economy_at(varied)
            test, prices = moved.baseline_test(data), named_prices(moved)
            size = logsumexp(_NORM * jnp.log(measure(moved).eigenvalues)) / _NORM
            terms = [size, jnp.sqrt(1 + test.statistic), *(prices[name] for name in self.targets)]
            return {"terms": jnp.stack(terms), "covariance_df": jax.lax.stop_gradient(test.covariance_df)}

        self._program = trace_function(outputs, flatten(self._origin)[0]).program
        self._scale(Sample(data).rows)

    def _checked_targets(self, targets: Mapping[str, Any]) -> dict[str, float]:
        if not isinstance(targets, Mapping):
            raise TypeError('`targets` must be a dict, such as {"equity_premium": 0.06}.')
        prices, checked = named_prices(self.economy), {}
        require(bool(prices) or not targets, f"Give {type(self.economy).__name__} a method `prices` to target.")
        for name, given in targets.items():
            require_choice("target", name, prices)
            value = as_real(given, f"Target {name!r}")
            holds = value.ndim == np.ndim(prices[name]) == 0 and np.isfinite(value)
            require(holds, f"Target {name!r} and its price must each be one finite number.")
            checked[name] = float(value)
        return checked

    def _checked_bounds(self, bounds: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.full((2, len(self.names)), [[-np.inf], [np.inf]])
        for name, pair in bounds.items():
            positions = self.layout.positions([name])
            require(set(positions) <= set(self.positions), f"{name!r} has bounds but is not varied. Add it to `vary`.")
            require(np.shape(pair) == (2,), f"The bounds of {name!r} must be a pair (low, high).")
            slots = [self.positions.index(position) for position in positions]
            low[slots], high[slots] = (-np.inf if pair[0] is None else pair[0]), np.inf if pair[1] is None else pair[1]
            require(low[slots] < high[slots], f"The lower bound of {name!r} must be below its upper bound.")
        return low, high

    def _scale(self, rows: int) -> None:
        (terms, _), pull_back = _forward(self._program, [self._origin])
        jacobian = np.stack([_backward(pull_back, [row, np.zeros(())]) for row in np.eye(len(terms))])
        if not (finite := np.isfinite(jacobian).all(axis=0)).all():
            broken = [name for name, fine in zip(self.names, finite, strict=True) if not fine]
            raise ValueError(f"The derivative in {listing(broken)} is not finite here. Start from another value.")
        errors = dict(zip(self.start.names, (rows * np.diag(self.start.baseline_information)) ** -0.5, strict=True))
        # The baseline gives other parameters no standard error. A step in one moves it or some term by a tenth.
        sizes = np.maximum(np.abs(terms[_FIRST_TARGET:]), np.abs(list(self.targets.values())))
        sizes = np.concatenate([[1.0, 1.0], np.where(sizes > 0, sizes, 1)])
        with np.errstate(divide="ignore"):
            steps = np.maximum(np.abs(jacobian / sizes[:, None]).max(axis=0), np.where(self._origin, 0, 1)) ** -1
        steps = 0.1 * np.minimum(steps, np.where(self._origin, np.abs(self._origin), np.inf))
        self._steps = np.array([errors.get(name, step) for name, step in zip(self.names, steps, strict=True)])
        slopes = np.linalg.norm(jacobian * self._steps, axis=1)
        self._units = np.where(slopes > 1e-9 * sizes, slopes, sizes)
        self._units[:_FIRST_TARGET] = 1

    def economy_at(self, varied: Any) -> Economy:
        """The economy with these values of the varied parameters."""
        leaves = self.layout.leaves(self._values, varied, self.positions)
        return self.economy.replace(**self.layout.structure(leaves))

    def values_at(self, point: np.ndarray) -> np.ndarray:
        """The varied parameters at a point of the search."""
        return self._origin + self._steps * point

    def price_at(self, terms: np.ndarray, name: str) -> float:
        """The price that goes with these terms."""
        slot = self.slot(name)
        return self.targets[name] + terms[slot] * self._units[slot]

    def slot(self, name: str) -> int:
        """Which term is the miss of this target."""
        return _FIRST_TARGET + list(self.targets).index(name)

    def linearise(self, point: np.ndarray) -> Linearised:
        """The terms at a point of the search, and their derivative."""
        values = self.values_at(point)
        (raw, covariance_df), pull_back = _forward(self._program, [values])
        if (covariance_df := float(covariance_df)) != self._critical[0]:
            self._critical = covariance_df, _critical_value(self.level, self._df, covariance_df)
        # The margin keeps a point that is feasible to within tolerance on the accepted side.
        goals = [0.0, np.sqrt(1 + self._critical[1]) - 2 * FEASIBILITY, *self.targets.values()]
        beyond = np.maximum(np.stack([self.low - values, values - self.high]) / self._steps, -1e9)

        def gradient(weights: np.ndarray) -> np.ndarray:
            main, (below, above) = weights[: len(goals)], weights[len(goals) :].reshape(2, -1)
            return np.asarray(_backward(pull_back, [main / self._units, np.zeros(())])) * self._steps + above - below

        return np.concatenate([(np.asarray(raw) - goals) / self._units, beyond.ravel()]), gradient

    def goal(self, nearest: list[str] | None = None) -> Goal:
        """The least fragile calibration or, given some targets' names, the one that comes nearest to those."""
        index = np.arange(_FIRST_TARGET + len(self.targets) + 2 * len(self.names))
        is_target = np.isin(index, [self.slot(name) for name in self.targets])
        at_most = (index == _TEST) | (index >= _FIRST_TARGET + len(self.targets))
        if nearest is None:
            return Goal(1.0 * (index == _MEASURE), 0.0 * index, is_target, at_most)
        return Goal(0.0 * index, 1.0 * np.isin(index, [self.slot(name) for name in nearest]), index < 0, at_most)
