"""The search for a calibration as a constrained problem that has no units.

Each unknown is counted in baseline standard errors, and each target in the change that one such step makes in it.
The terms are the log of the worst case, the baseline test's distance beyond its critical value, the targets' misses,
and the distances beyond any bounds.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from darkmatter_jax.estimators.problem import flat_bounds
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, require_choice
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.functions import trace_function
from darkmatter_jax.inputs.model import as_names
from darkmatter_jax.inputs.parameters import flatten
from darkmatter_jax.measure import Fragility
from darkmatter_jax.models.constrained import FEASIBILITY, Goal, Outcome, minimise
from darkmatter_jax.models.economy import Economy
from darkmatter_jax.numerics.compilation import compiled
from darkmatter_jax.numerics.tracing import Program

# λ₁ has a kink where it meets λ₂, and minima tend to lie there. This norm of the eigenvalues is smooth. It exceeds
# λ₁ by 0.14% at such a tie, and by less than 1e-12 when they are 5% apart.
_NORM = 500
_MEASURE, _TEST, _FIRST_TARGET = 0, 1, 2
# In steps of the search: how far to look for the edge of the valid calibrations, and how far to back away from it.
_PROBE, _RETREAT = 0.01, 0.5
_ATTEMPTS_AT_TARGETS, _ATTEMPTS_AT_MINIMUM = 12, 3


def named_prices(economy: Economy) -> dict[str, Any]:
    """An economy's prices as a dict."""
    prices = economy.prices()
    return dict(prices if isinstance(prices, Mapping) else prices._asdict())


@compiled
def _linearise(program: Program, point: Array | np.ndarray) -> tuple[Array, list[Array]]:
    """The Jacobian of a program's first output, and all its outputs."""
    return jax.jacrev(lambda point: ((outputs := program([point]))[0], outputs), has_aux=True)(point)


def _critical_value(level: float, df: int, covariance_df: float) -> float:
    """The statistic at which the test's own p-value is 1 − level."""
    from scipy import special  # slow to import

    if np.isinf(covariance_df):
        return float(special.chdtri(df, 1 - level))
    left = covariance_df - df + 1
    return float(special.fdtri(df, left, level) * covariance_df * df / left)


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
        self._df = test.df

        def size(varied: Array) -> Array:
            return logsumexp(_NORM * jnp.log(measure(self.economy_at(varied)).eigenvalues)) / _NORM

        def conditions(varied: Array) -> dict[str, Array]:
            moved = self.economy_at(varied)
            test, prices = moved.baseline_test(data), named_prices(moved)
            terms = jnp.stack([jnp.sqrt(1 + test.statistic), *(prices[name] for name in self.targets)])
            return {"terms": terms, "covariance_df": test.covariance_df}

        # Apart, the costly measure is compiled once for all targets and data, and only if those can be met.
        layout = flatten(self._origin)[0]
        self._size, self._conditions = (trace_function(each, layout).program for each in (size, conditions))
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
        for name in bounds:
            is_varied = set(self.layout.positions([name])) <= set(self.positions)
            require(is_varied, f"{name!r} has bounds but is not varied. Add it to `vary`.")
        low, high = (side[list(self.positions)] for side in flat_bounds(bounds, self.layout))
        swapped = listing(np.array(self.names)[low >= high].tolist())
        require(not swapped, f"The lower bound of {swapped} must be below its upper bound.")
        return low, high

    def _scale(self, rows: int) -> None:
        jacobian, (terms, _) = jax.device_get(_linearise(self._conditions, self._origin))
        if not (finite := np.isfinite(jacobian).all(axis=0)).all():
            broken = [name for name, fine in zip(self.names, finite, strict=True) if not fine]
            raise ValueError(f"The derivative in {listing(broken)} is not finite here. Start from another value.")
        errors = dict(zip(self.start.names, (rows * np.diag(self.start.baseline_information)) ** -0.5, strict=True))
        # The baseline gives other parameters no standard error. A step in one moves it or some term by a tenth.
        sizes = np.maximum(np.abs(terms), np.abs([0, *self.targets.values()]))
        sizes = np.where(sizes > 0, sizes, 1)
        with np.errstate(divide="ignore"):
            steps = np.maximum(np.abs(jacobian / sizes[:, None]).max(axis=0), np.where(self._origin, 0, 1)) ** -1
        steps = 0.1 * np.minimum(steps, np.where(self._origin, np.abs(self._origin), np.inf))
        self._steps = np.array([errors.get(name, step) for name, step in zip(self.names, steps, strict=True)])
        slopes = np.linalg.norm(jacobian * self._steps, axis=1)
        self._units = np.concatenate([np.ones(_FIRST_TARGET), np.where(slopes > 1e-9 * sizes, slopes, sizes)[1:]])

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

    def _terms(self, point: np.ndarray, *, measured: bool, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The terms at a point of the search, and their Jacobian. The measure's is 0 unless it is wanted."""
        values = self.values_at(point)
        jacobian, (raw, covariance_df) = jax.device_get(_linearise(self._conditions, values))
        slope, size = np.zeros_like(values), 0.0
        if measured and np.isfinite(raw).all():
            slope, (size,) = jax.device_get(_linearise(self._size, values))
        # The margin keeps a point that is feasible to within tolerance on the accepted side.
        edge = np.sqrt(1 + _critical_value(level, self._df, float(covariance_df))) - 2 * FEASIBILITY
        main = (np.append(size, raw) - [0.0, edge, *self.targets.values()]) / self._units
        beyond = np.maximum(np.stack([self.low - values, values - self.high]) / self._steps, -1e9)
        slopes, identity = np.vstack([slope, jacobian]) * self._steps / self._units[:, None], np.eye(len(values))
        return np.append(main, beyond), np.vstack([slopes, -identity, identity])

    def _refusal(self, point: np.ndarray) -> str | None:
        try:
            self.economy_at(self.values_at(point))
        except ValueError as refusal:
            return str(refusal)
        return None

    def obstacles(self, point: np.ndarray) -> list[tuple[np.ndarray, str]]:
        """The moves of one parameter that at once leave the valid calibrations, each with its refusal."""
        moves = np.concatenate([np.eye(len(point)), -np.eye(len(point))])
        return [(move, refusal) for move in moves if (refusal := self._refusal(point + _PROBE * move))]

    def _backed_away(self, point: np.ndarray) -> np.ndarray | None:
        if not (moves := [move for move, _ in self.obstacles(point)]):
            return None
        trials = (point - _RETREAT / 2**halvings * np.sum(moves, axis=0) for halvings in range(6))
        return next((trial for trial in trials if self._refusal(trial) is None), None)

    def search(self, start: np.ndarray, nearest: list[str] | None = None, level: float | None = None) -> Outcome:
        """Look for the least fragile calibration or, given some targets' names, the one that is nearest to those."""
        index = np.arange(_FIRST_TARGET + len(self.targets) + 2 * len(self.names))
        at_most = (index == _TEST) | (index >= _FIRST_TARGET + len(self.targets))
        named = np.isin(index, [self.slot(name) for name in (self.targets if nearest is None else nearest)])
        if nearest is None:
            goal = Goal(linear=1.0 * (index == _MEASURE), quadratic=0.0 * index, equal=named, at_most=at_most)
        else:
            goal = Goal(linear=0.0 * index, quadratic=1.0 * named, equal=index < 0, at_most=at_most)
        terms = functools.partial(self._terms, measured=nearest is None, level=level or self.level)
        outcome = minimise(terms, start, goal)
        # The terms do not see the edge of the valid calibrations coming, so a search can stall on it with a way round.
        for _ in range(1, _ATTEMPTS_AT_MINIMUM if nearest is None else _ATTEMPTS_AT_TARGETS):
            if outcome.converged or (further := self._backed_away(outcome.point)) is None:
                break
            outcome = minimise(terms, further, goal)
        return outcome
