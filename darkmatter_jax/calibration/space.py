"""The search for a calibration as a constrained problem that has no units.

Each unknown is counted in baseline standard errors, and each target in the change that one such step makes in it.
Both can change by orders of magnitude on the way, so they are found afresh wherever a search stops.
The terms are the log of the worst case, the baseline test's distance beyond its critical value, the targets' misses,
and the distances beyond any bounds.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
lazy from scipy import special

from darkmatter_jax.calibration.constrained import FEASIBILITY
from darkmatter_jax.economies.economy import Economy
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import listing, require, require_choice
from darkmatter_jax.inputs.data import Sample
from darkmatter_jax.inputs.parameters import as_names, flat_bounds, flatten
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.functions import trace_function
from darkmatter_jax.moments.targets import Targets
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.tracing import Program

# λ₁ has a kink where it meets λ₂, and minima tend to lie there. This norm of the eigenvalues is smooth. It exceeds
# λ₁ by 0.14% at such a tie, and by less than 1e-12 when they are 5% apart.
_NORM = 500
MEASURE = 0
TEST = 1
FIRST_TARGET = 2
# A verdict holds only if it was reached in units within this factor of those at its own point.
_LARGEST_DRIFT = 30
# Next to an infinite price one step moves it without limit, so no target is counted in more than this many of itself.
_LARGEST_UNIT = 100


class Frame(NamedTuple):
    """Values of the varied parameters, and the units of a search that starts there."""

    origin: np.ndarray
    steps: np.ndarray
    units: np.ndarray
    fragility: Fragility | None  # at the origin, unless the model is too degenerate to measure there

    def values_at(self, point: np.ndarray) -> np.ndarray:
        """The varied parameters, so many steps from the origin."""
        return self.origin + self.steps * point

    def resembles(self, other: Frame) -> bool:
        """Whether the two count in similar units."""
        ratios = np.append(self.steps / other.steps, self.units / other.units)
        return bool(np.all(np.abs(np.log(ratios)) < np.log(_LARGEST_DRIFT)))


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
        baseline_test: Callable[[Economy], HypothesisTest],
    ) -> None:
        self.economy = economy
        self.level = level
        self.start = measure(economy)
        self.layout, self._values = flatten(economy.params)
        self.positions = self.layout.positions(self.start.names if vary is None else as_names(vary))
        require(len(self.positions) > 0, "`vary` names no parameter. Name at least one, or leave it unset.")
        self.names = tuple(self.layout.names[position] for position in self.positions)
        self._measure = measure
        self._baseline_test = baseline_test
        self._rows = data.rows if isinstance(data, Targets) else Sample(data).rows
        origin = self._values[list(self.positions)]
        self.targets = self._checked_targets(targets)
        self.low, self.high = self._checked_bounds(bounds)
        test = baseline_test(economy)
        require(math.isfinite(test.pvalue), "The sample is too short for the baseline test to have a p-value.")
        self._df = test.df

        def size(varied: Array) -> Array:
            return logsumexp(_NORM * jnp.log(measure(self.economy_at(varied)).eigenvalues)) / _NORM

        def conditions(varied: Array) -> dict[str, Array]:
            moved = self.economy_at(varied)
            test, prices = baseline_test(moved), named_prices(moved)
            terms = jnp.stack([jnp.sqrt(1 + test.statistic), *(prices[name] for name in self.targets)])
            return {"terms": terms, "covariance_df": test.covariance_df}

        # Apart, the costly measure is compiled once for all targets and data, and only if those can be met.
        layout = flatten(origin)[0]
        self._size, self._conditions = (trace_function(each, layout).program for each in (size, conditions))
        self.first_frame = self._frame(origin, self.start)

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

    def _frame(self, origin: np.ndarray, measured: Fragility) -> Frame:
        jacobian, (terms, _) = jax.device_get(_linearise(self._conditions, origin))
        if not (finite := np.isfinite(jacobian).all(axis=0)).all():
            broken = [name for name, fine in zip(self.names, finite, strict=True) if not fine]
            raise ValueError(f"The derivative in {listing(broken)} is not finite here. Start from another value.")
        errors = dict(zip(measured.names, (self._rows * np.diag(measured.baseline_information)) ** -0.5, strict=True))
        # The baseline gives other parameters no standard error. A step in one moves it or some term by a tenth.
        wanted = np.abs([0, *self.targets.values()])
        sizes = np.maximum(np.abs(terms), wanted)
        sizes = np.where(sizes > 0, sizes, 1)
        with np.errstate(divide="ignore"):
            steps = np.maximum(np.abs(jacobian / sizes[:, None]).max(axis=0), np.where(origin, 0, 1)) ** -1
        steps = 0.1 * np.minimum(steps, np.where(origin, np.abs(origin), np.inf))
        steps = np.array([errors.get(name, step) for name, step in zip(self.names, steps, strict=True)])
        slopes = np.linalg.norm(jacobian * steps, axis=1)
        units = np.where(slopes > 1e-9 * sizes, slopes, sizes)
        units = np.minimum(units, np.where(wanted > 0, _LARGEST_UNIT * wanted, np.inf))
        return Frame(origin, steps, np.concatenate([np.ones(FIRST_TARGET), units[1:]]), measured)

    def moved(self, frame: Frame, point: np.ndarray) -> Frame:
        """The frame at a point of a search. Where the model is too degenerate to measure, the old units stay."""
        values = frame.values_at(point)
        with contextlib.suppress(ValueError):
            return self._frame(values, self._measure(self.economy_at(values))) if point.any() else frame
        return frame._replace(origin=values, fragility=None)

    def economy_at(self, varied: Any) -> Economy:
        """The economy with these values of the varied parameters."""
        leaves = self.layout.leaves(self._values, varied, self.positions)
        return self.economy.replace(**self.layout.structure(leaves))

    def terms(
        self, point: np.ndarray, frame: Frame, *, measured: bool, level: float, held: Any = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms at a point of a search, and their Jacobian, which is 0 in ``held`` parameters.

        The measure's term is 0 unless it is wanted.
        """
        values = frame.values_at(point)
        jacobian, (raw, covariance_df) = jax.device_get(_linearise(self._conditions, values))
        slope, size = np.zeros_like(values), 0.0
        if measured and np.isfinite(raw).all():
            slope, (size,) = jax.device_get(_linearise(self._size, values))
        # The margin keeps a point that is feasible to within tolerance on the accepted side.
        edge = np.sqrt(1 + _critical_value(level, self._df, float(covariance_df))) - 2 * FEASIBILITY
        main = (np.append(size, raw) - [0.0, edge, *self.targets.values()]) / frame.units
        beyond = np.maximum(np.stack([self.low - values, values - self.high]) / frame.steps, -1e9)
        slopes, identity = np.vstack([slope, jacobian]) * frame.steps / frame.units[:, None], np.eye(len(values))
        return np.append(main, beyond), np.where(held, 0, np.vstack([slopes, -identity, identity]))

    def is_valid(self, values: np.ndarray) -> bool:
        """Whether the economy and its baseline test exist at these values, by the search's own compiled terms."""
        return bool(np.isfinite(np.asarray(_linearise(self._conditions, values)[1][0])).all())

    def refusal(self, values: np.ndarray) -> str:
        """Why they do not."""
        try:
            self._baseline_test(self.economy_at(values))
        except ValueError as refusal:
            return str(refusal)
        return ""
