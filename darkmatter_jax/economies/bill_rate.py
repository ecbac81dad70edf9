"""Persistent consumption growth, and the bill rate that power utility implies."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
from jax import Array

from darkmatter_jax.economies.data.united_states import us_quarterly
from darkmatter_jax.inputs.arrays import as_real
from darkmatter_jax.measure.feature import Feature
from darkmatter_jax.measure.fragility import fragility
from darkmatter_jax.measure.result import Fragility
from darkmatter_jax.moments.model import Model


def _expected_growth(p: Mapping[str, Any], d: Mapping[str, Any]) -> Array:
    return p["mu"] + p["rho"] * (d["dc_lag"] - p["mu"])


def _growth(p: Mapping[str, Any], d: Mapping[str, Any]) -> dict[str, Array]:
    error = d["dc"] - _expected_growth(p, d)
    return {"mean": error, "persistence": error * d["dc_lag"], "variance": error**2 - p["sigma"] ** 2}


def _bill_rate(p: Mapping[str, Any], d: Mapping[str, Any]) -> dict[str, Array]:
    error = d["r"] - p["a"] - p["gamma"] * _expected_growth(p, d)
    return {"level": error, "slope": error * d["dc_lag"]}


class BillRate(eqx.Module):
    """Consumption growth is an AR(1), and the real bill rate is ``a`` plus ``gamma`` times expected growth.

    It is measured on ``us_quarterly()``. Risk aversion ``gamma`` is fixed and the intercept ``a`` is nuisance. The
    other parameters match the sample's growth moments and its mean bill rate.
    """

    gamma: Any
    data: dict[str, Any]

    def __init__(self, gamma: Any = 2.0) -> None:
        self.gamma, self.data = as_real(gamma, "`gamma`"), us_quarterly()

    @property
    def model(self) -> Model:
        """Moments for data with the columns ``dc``, ``dc_lag`` and ``r``."""
        return Model(baseline=_growth, restrictions=_bill_rate, nuisance=("a",), fixed=("gamma",))

    @property
    def params(self) -> dict[str, Any]:
        """The values that match the sample's growth moments and its mean bill rate."""
        growth, lagged = self.data["dc"], self.data["dc_lag"]
        deviations = lagged - lagged.mean()
        rho = deviations @ growth / (deviations @ deviations)
        return {
            "mu": (growth.mean() - rho * lagged.mean()) / (1 - rho),
            "rho": rho,
            "sigma": (growth - rho * lagged).std(),
            "a": self.data["r"].mean() - self.gamma * growth.mean(),
            "gamma": self.gamma,
        }

    def fragility(self, feature: Feature | None = None) -> Fragility:
        """The fragility in the US sample, with the default covariance."""
        return fragility(self.model, self.params, self.data, feature=feature)
