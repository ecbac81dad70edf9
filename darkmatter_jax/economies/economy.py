"""What every economy has: parameters, a simulator and a model. Its population fragility follows from those."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from darkmatter_jax.covariance import HAC, Covariance
from darkmatter_jax.hypothesis import HypothesisTest
from darkmatter_jax.inference.moment_tests import s_test
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.inputs.checks import require, require_64_bit, require_choice, suggests_keywords
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import population_fragility
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.measure.simulated import PATHS, PERIODS, simulated_fragility
from darkmatter_jax.moments.model import Model, require_model
from darkmatter_jax.runtime.compilation import compiled
from darkmatter_jax.status import has_failed, is_traced, nan_unless

Values = Mapping[str, Any]
"""Parameters or columns, by name."""


class Economy(eqx.Module):
    """A calibrated economy. Subclass it, and give it ``defaults``, a ``model`` and ``simulate``.

    It is then built with any changes to its defaults as keywords, which may be traced. A subclass can also give
    ``requirements`` to refuse bad calibrations, ``quadrature`` to be measured without simulation, and ``prices``
    for ``least_fragile`` to target.

    Attributes:
        defaults: Every parameter's name and default value, a number or an array.
        covariance: How the moments' long-run covariance is estimated. The default allows for serial correlation.
    """

    defaults: ClassVar[Values] = {}
    covariance: ClassVar[Covariance] = HAC()

    values: dict[str, Any]

    def __init__(self, **calibration: Any) -> None:
        require_64_bit()
        require(bool(self.defaults), f"Give {type(self).__name__} `defaults`, a dict of its parameters' values.")
        self.values = self._converted({**self.defaults, **calibration})
        self._refuse_if_invalid()

    def _converted(self, calibration: Values) -> dict[str, Any]:
        values = {}
        for name, given in calibration.items():
            require_choice("parameter", name, self.defaults)
            value, shape = as_real(given, f"`{name}`"), np.shape(self.defaults[name])
            wanted = f"finite numbers of shape {shape}" if shape else "one finite number"
            holds = value.shape == shape and (is_traced(value) or np.isfinite(value))
            require(holds, f"`{name}` must be {wanted}. Use vmap for many.")
            values[name] = value
        return values

    def _refuse_if_invalid(self) -> None:
        if not is_traced(self.values):
            for message, holds in self.requirements().items():
                require(holds, message)

    def replace(self, **changes: Any) -> Self:
        """The same economy with some parameters changed."""
        changed = eqx.tree_at(lambda economy: economy.values, self, self.values | self._converted(changes))
        changed._refuse_if_invalid()
        return changed

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter, fixed ones included."""
        return {name: self.values[name] for name in self.defaults}

    @property
    def is_valid(self) -> Array:
        """Whether the calibration meets its requirements. Only a traced one can fail to, since others are refused."""
        return _all_hold(list(self.requirements().values()), list(self.values.values()))

    @property
    def checked_params(self) -> dict[str, Any]:
        """``params``, or NaN in a lane whose calibration fails a requirement."""
        valid = self.is_valid
        if not is_traced(valid, self.values) and valid:
            return self.params
        return dict(zip(self.defaults, nan_unless(valid, list(self.params.values())), strict=True))

    @property
    @abc.abstractmethod
    def model(self) -> Model:
        """The baseline moments and the restrictions, for data laid out as ``simulate`` returns it."""

    @abc.abstractmethod
    def simulate(self, key: Array, n: int) -> Any:
        """``n`` periods of data, starting from the stationary distribution."""

    def requirements(self) -> Mapping[str, Any]:
        """The conditions on a calibration, each under the message with which to refuse one that fails it."""
        return {}

    def quadrature(self) -> tuple[Any, Any] | None:
        """One period's outcomes and their probabilities. Give these only if the moments are serially uncorrelated."""
        return None

    def prices(self) -> Any:
        """What the calibration implies for prices, as a dict or a named tuple of numbers."""
        return {}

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
        integrate = method == "quadrature" or (method is None and self._is_current("quadrature"))
        if integrate and (result := self._by_quadrature(feature)) is not None:
            return result
        require(method != "quadrature", f"{type(self).__name__} has no `quadrature`. Leave `method` unset.")
        key = jax.random.key(0) if key is None else key
        options: dict[str, Any] = {"key": key, "paths": paths, "periods": periods, "valid": self.is_valid}
        covariance = self.covariance if self._is_current("covariance") else HAC()
        return simulated_fragility(self.model, self.params, self.simulate, covariance, feature, **options)

    def _is_current(self, shortcut: str) -> bool:
        """Whether no subclass has changed the moments or the simulator since this member was written for them."""
        owners = (vars(owner) for owner in type(self).__mro__)
        return shortcut in next(members for members in owners if {shortcut, "model", "simulate"} & set(members))

    def _by_quadrature(self, feature: Feature | None) -> Fragility | None:
        # Our own economies read no globals, so their trace can be kept. A user's is made afresh, as is an error's.
        if feature is None and type(self).__module__.startswith("darkmatter_jax."):
            result = _integrate_built_in(self)
            if result is None or not has_failed(result):
                return result
        return _integrate(self, feature)


def _integrate(economy: Economy, feature: Feature | None) -> Fragility | None:
    if (rule := economy.quadrature()) is None:
        return None
    weights = nan_unless(economy.is_valid, as_real(rule[1], "The quadrature's weights"))
    return population_fragility(economy.model, economy.params, rule[0], weights, feature)


@compiled
def _integrate_built_in(economy: Economy) -> Fragility | None:
    return _integrate(economy, None)


@compiled
def _all_hold(conditions: list[Any], values: list[Any]) -> Array:
    return jnp.array([jnp.all(holds) for holds in (*conditions, *map(jnp.isfinite, values))]).all()


def preference_roles(preferences: str, uncertain: tuple[str, ...], known: tuple[str, ...]) -> dict[str, Any]:
    """A model's ``nuisance`` and ``fixed``, when the ``uncertain`` preferences are either as the user chooses."""
    require_choice("preferences option", preferences, ("nuisance", "fixed"))
    return {"nuisance": uncertain, "fixed": known} if preferences == "nuisance" else {"fixed": uncertain + known}
