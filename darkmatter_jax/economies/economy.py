"""What every economy has: parameters, a solution, a simulator and a model. Its fragility follows from those."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import HAC, Covariance
from darkmatter_jax.economies.annual import AnnualMoments, annual_moments, to_years
from darkmatter_jax.economies.annual_model import annual_model
from darkmatter_jax.economies.equilibrium import solutions_in
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.moment_tests import s_test
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_64_bit, require_choice, require_count, suggests_keywords
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import population_fragility
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.simulated import PATHS, PERIODS, simulated_fragility
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.moments.simulated import SimulatedModel
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.runtime.namespace import as_jax, namespace
from darkmatter_jax.shapes import Code, Flag
from darkmatter_jax.status import Status, first_failure, has_failed, is_traced, nan_unless

Values = Mapping[str, Any]
"""Parameters or columns, by name."""

# These members are true of one model and one simulator, and may be false of a subclass's.
_SHORTCUTS = ("quadrature", "covariance", "added_noise")


class Prices(NamedTuple):
    """Prices per period, in logs."""

    risk_free_rate: Array
    equity_premium: Array  # the log of the expected gross return, less the risk-free rate
    log_price_dividend: Array  # the price over one period's dividend


class Economy(eqx.Module):
    """A calibrated economy. Subclass it, and give it ``defaults``, a ``model`` and ``simulate``.

    It is then built with any changes to its defaults as keywords, which may be traced. A subclass can also give
    ``solve`` for its equilibrium, ``requirements`` to refuse bad calibrations, ``quadrature`` to be measured without
    simulation, and ``prices`` for ``least_fragile`` to target. ``class Mine(Economy, pure=True)`` promises that no
    member reads a global, so that its quadrature is traced only once. A subclass does not inherit that promise.

    Attributes:
        defaults: Every parameter's name and default value, a number or an array.
        covariance: How the moments' long-run covariance is estimated. The default allows for serial correlation.
        periods_per_year: How many of the simulator's periods ``simulate_annual`` adds up.
        pricing_parameters: Those on which prices depend and cash flows do not, such as preferences.
        settings: Those that are no part of the economics, such as added noise and floors.
        added_noise: The setting that scales noise which is added to prices only to keep ``model`` from being singular.
    """

    defaults: ClassVar[Values] = {}
    covariance: ClassVar[Covariance] = HAC()
    periods_per_year: ClassVar[int | None] = None
    pricing_parameters: ClassVar[tuple[str, ...]] = ()
    settings: ClassVar[tuple[str, ...]] = ()
    added_noise: ClassVar[str | None] = None

    _pure: ClassVar[bool] = False
    _written_for: ClassVar[dict[str, tuple[Any, Any, Any]]] = {}  # each shortcut, with its model and simulator

    values: dict[str, Any]

    def __init_subclass__(cls, pure: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._pure = pure
        cls._written_for = cls._written_for | {
            name: (getattr(cls, name), cls.model, cls.simulate)
            for name in _SHORTCUTS
            if name in vars(cls) or name not in cls._written_for or getattr(cls, name) is not cls._written_for[name][0]
        }

    def __init__(self, **calibration: Any) -> None:
        require_64_bit()
        require(bool(self.defaults), f"Give {type(self).__name__} `defaults`, a dict of its parameters' values.")
        self.values = self._converted({**self.defaults, **calibration})
        self._check_and_solve()

    def _converted(self, calibration: Values) -> dict[str, Any]:
        values = {}
        for name, given in calibration.items():
            require_choice("parameter", name, self.defaults)
            value = as_real(given, f"`{name}`")
            shape = np.shape(self.defaults[name])
            wanted = f"finite numbers of shape {shape}" if shape else "one finite number"
            holds = value.shape == shape and (is_traced(value) or np.isfinite(value))
            require(holds, f"`{name}` must be {wanted}. Use vmap for many.")
            values[name] = value
        return values

    def _check_and_solve(self) -> None:
        if not is_traced(self.values):
            for message, holds in self.requirements().items():
                require(holds, message)
        # It is kept outside the pytree, so that a derivative in the economy goes to its parameters.
        vars(self)["_equilibrium"] = self.equilibrium
        for solution in solutions_in(self.equilibrium):
            if not is_traced(self.values) and has_failed(solution):
                raise ValueError(jax.device_get(solution).explanation())

    def __repr__(self) -> str:
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = {name: option for name, option in options.items() if name != "values" and name[0] != "_"}
        shown |= {
            name: value if is_traced(value) else np.asarray(value).tolist() for name, value in self.params.items()
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def replace(self, **changes: Any) -> Self:
        """The same economy with some parameters changed, solved again."""
        changed = eqx.tree_at(lambda economy: economy.values, self, self.values | self._converted(changes))
        changed._check_and_solve()
        return changed

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter, fixed ones included."""
        return {name: self.values[name] for name in self.defaults}

    @property
    def equilibrium(self) -> Any:
        """What ``solve`` gives at this calibration. It is found once, when the economy is built."""
        if "_equilibrium" in vars(self):
            return vars(self)["_equilibrium"]
        solved = self.solve(self.params)
        if not is_traced(solved):
            vars(self)["_equilibrium"] = solved
        return solved

    @property
    def status(self) -> Code:
        """``INVALID_INPUT`` if a requirement fails, or else the status of the first solution that failed, or ``OK``."""
        statuses = [solution.status for solution in solutions_in(self.equilibrium)]
        return _status(list(self.requirements().values()), list(self.values.values()), statuses)

    @property
    def is_valid(self) -> Flag:
        """Whether ``status`` is ``OK``. Only a traced calibration can be invalid, since any other is refused."""
        status = self.status
        return as_jax(namespace(status).asarray(status) == Status.OK)

    def checked[T](self, values: T) -> T:
        """Any arrays as they are, or NaN in a lane whose calibration is not valid."""
        valid = self.is_valid
        return values if not is_traced(valid, self.values) and valid else nan_unless(valid, values)

    @property
    def checked_params(self) -> dict[str, Any]:
        """``params``, or NaN in a lane whose calibration is not valid."""
        return dict(zip(self.defaults, self.checked(list(self.params.values())), strict=True))

    @property
    def note(self) -> str:
        """What a reader of this economy's results should know of how it is solved."""
        return ""

    @property
    def model(self) -> Model:
        """The baseline moments and the restrictions, for data laid out as ``simulate`` returns it."""
        raise ValueError(f"{type(self).__name__} has no `model`. Give it a dm.Model of the columns that it simulates.")

    @abc.abstractmethod
    def simulate(self, key: Array, n: int) -> Any:
        """``n`` periods of data, starting from the stationary distribution."""

    def solve(self, params: Values) -> Any:
        """The equilibrium at these parameters, as any pytree. The statuses of ``dm.solvers`` results in it are read.

        The simulator and the prices use ``equilibrium``. Moments are given other parameters, so they call this.
        """
        return None

    def requirements(self) -> Mapping[str, Any]:
        """The conditions on a calibration, each under the message with which to refuse one that fails it."""
        return {}

    def quadrature(self) -> tuple[Any, Any] | None:
        """One period's outcomes and their probabilities. Give these only if the moments are serially uncorrelated."""
        return None

    def prices(self) -> Any:
        """What the calibration implies for prices, as a dict or a named tuple of numbers."""
        return {}

    def for_annual_data(self) -> Self:
        """The version of this economy whose simulator makes annual data. For most, it is the economy itself."""
        return self

    def simulate_annual(self, key: Array, years: int) -> dict[str, Array]:
        """Simulate the annual series of ``us_annual()``, with no added noise.

        ``simulate`` must give the same five columns for each period, and the economy its ``periods_per_year``.

        Args:
            key: A JAX random key.
            years: The length of the sample.

        Returns:
            ``consumption_growth`` and ``dividend_growth`` of the years' totals, the sums of ``market_return`` and
            ``risk_free_rate``, and ``log_price_dividend``: the year's last price over its dividends. All are in logs.

        Example:
            >>> LongRunRisk().simulate_annual(jax.random.key(0), 89)["market_return"].shape  # doctest: +SKIP
            (89,)
        """
        years = require_count("years", years, 1)
        require(self.periods_per_year is not None, f"Give {type(self).__name__} `periods_per_year`: 12 for months.")
        periods = require_count("periods_per_year", self.periods_per_year, 1)
        return self.checked(to_years(self.for_annual_data().simulate(key, periods * (years + 1)), periods))

    @suggests_keywords
    def annual_model(
        self, statistics: Any = "standard", *, samples: int | None = None, key: Array | None = None, years: int = 89
    ) -> SimulatedModel:
        """The economy as a model of annual data, with hidden states and no added noise.

        Statistics that this calibration makes constant or redundant are dropped, and parameters that the rest cannot
        identify are fixed. Every result names both.

        Args:
            statistics: ``"standard"``, ``"short"`` or ``"forecasts"``; or a pair of functions from the columns of
                ``simulate_annual`` to dicts of statistics, of the fundamentals and of prices.
            samples: How many samples to simulate. The default aims at a Monte Carlo error of about 5%.
            key: The JAX random key of the simulated shocks.
            years: The length of sample at which those choices are made. The model takes data of any length.

        Returns:
            A ``SimulatedModel``, for ``dm.fragility``, ``dm.gmm``, ``dm.statistics_table`` and the rest.

        Example:
            >>> economy = Habit()  # doctest: +SKIP
            >>> print(dm.fragility(economy.annual_model(), economy.params, dm.models.us_annual()))  # doctest: +SKIP
        """
        return annual_model(self, statistics, require_count("years", years, 20), samples, key)

    @suggests_keywords
    def annual_moments(
        self, key: Array, data: Any = None, *, years: int | None = None, samples: int = 200
    ) -> AnnualMoments:
        """The mean, deviation and autocorrelation of each series of ``simulate_annual``, over many samples.

        Args:
            key: A JAX random key.
            data: Annual series in logs, to show beside the model's: any of the columns of ``us_annual()``.
            years: The length of each sample. By default that of ``data``, or else 1,000.
            samples: How many samples to simulate.
        """
        return annual_moments(self.simulate_annual, key, data, years, samples, self.note)

    def baseline_test(self, data: Any) -> HypothesisTest:
        """The S test that the baseline's moments hold in ``data`` at this calibration. Prices play no part."""
        return s_test(self.model.baseline, self.checked_params, data, self.covariance)

    @suggests_keywords
    def fragility(
        self,
        feature: Feature | None = None,
        *,
        method: str | None = None,
        key: Array | None = None,
        paths: int = PATHS,
        periods: int = PERIODS,
    ) -> Fragility:
        """The population fragility at this calibration, with its ``monte_carlo_error``.

        Args:
            feature: A function of the parameters, to measure the fragility of its value in place of all of θ.
            method: ``"quadrature"`` or ``"simulation"``. The default is quadrature if the economy has it, unless
                a subclass has since changed ``model`` or ``simulate``.
            key: The simulation's random key. The default is fixed, so that calibrations share their shocks.
            paths, periods: How many independent paths to simulate, and their length. Memory grows only with the
                length, which must be long beside the memory of the moments.
        """
        require_64_bit()
        require_choice("method", method, (None, "quadrature", "simulation"))
        require_model(self.model)
        integrate = method == "quadrature" or (method is None and self._still_applies("quadrature"))
        if integrate and (result := self._by_quadrature(feature)) is not None:
            return result
        require(method != "quadrature", f"{type(self).__name__} has no `quadrature`. Leave `method` unset.")
        key = jax.random.key(0) if key is None else key
        options: dict[str, Any] = {"key": key, "paths": paths, "periods": periods, "valid": self.is_valid}
        covariance = self.covariance if self._still_applies("covariance") else HAC()
        result = simulated_fragility(self.model, self.params, self.simulate, covariance, feature, **options)
        return self._annotated(result)

    def _still_applies(self, shortcut: str) -> bool:
        """Whether the model and the simulator are those that this member was written for."""
        _, model, simulate = self._written_for[shortcut]
        return type(self).model is model and type(self).simulate is simulate

    def _by_quadrature(self, feature: Feature | None) -> Fragility | None:
        if feature is None and self._pure:
            result = _integrate_pure(self)
            # A failure is worked out again outside compiled code, where it can be explained.
            if result is None or not has_failed(result):
                return result
        return self._integrate(feature)

    def _integrate(self, feature: Feature | None) -> Fragility | None:
        if (rule := self.quadrature()) is None:
            return None
        weights = self.checked(as_real(rule[1], "The quadrature's weights"))
        return self._annotated(population_fragility(self.model, self.params, rule[0], weights, feature))

    def _annotated(self, result: Fragility) -> Fragility:
        """The result with what its reader should know, and in a failed lane with the reason."""
        notes = [self.note] if self.note else []
        if self.added_noise and self._still_applies("added_noise"):
            notes.append(
                f"The states count as observed, and returns carry added noise. The dark matter is inversely "
                f"proportional to the square of its size `{self.added_noise}`, so it is no property of the economy."
            )
        changes: dict[str, Any] = {"note": " ".join(notes)} if notes else {}
        if is_traced(result.status) and solutions_in(self.equilibrium):
            changes["status"] = jnp.where(self.is_valid, result.status, self.status)
        return dataclasses.replace(result, **changes) if changes else result


@compiled
def _integrate_pure(economy: Economy) -> Fragility | None:
    return economy.replace()._integrate(None)


@compiled
def _status(conditions: list[Any], values: list[Any], solutions: list[Code]) -> Code:
    holds = jnp.array([jnp.all(holds) for holds in (*conditions, *map(jnp.isfinite, values))]).all()
    return first_failure((~holds, Status.INVALID_INPUT), *((status != Status.OK, status) for status in solutions))


def preference_roles(preferences: str, uncertain: tuple[str, ...], known: tuple[str, ...]) -> dict[str, Any]:
    """A model's ``nuisance`` and ``fixed``, when the ``uncertain`` preferences are either as the user chooses."""
    require_choice("preferences option", preferences, ("nuisance", "fixed"))
    return {"nuisance": uncertain, "fixed": known} if preferences == "nuisance" else {"fixed": uncertain + known}
