"""Economies as simulated models of annual data."""

import json
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.economies.annual_statistics import LISTS
from darkmatter_jax.models import Economy, LongRunRisk, compare, least_fragile, us_annual
from darkmatter_jax.plots.ranking import ranking

pytestmark = pytest.mark.slow


class Levered(Economy):
    """Dividends are a power of consumption, the bill rate is constant, and only `sigma` times `scale` matters."""

    defaults: ClassVar = {"mu": 0.02, "sigma": 0.02, "scale": 1.0, "slope": 3.0, "level": 3.0, "unused": 1.0}
    periods_per_year = 1
    pricing_parameters = ("level",)
    settings = ("slope",)

    def simulate(self, key, n):
        p, shocks = self.checked_params, jax.random.normal(key, (3, n))
        growth = p["mu"] + p["sigma"] * p["scale"] * shocks[0]
        return {
            "consumption_growth": growth,
            "dividend_growth": 2 * growth,
            "market_return": p["slope"] * p["mu"] + 0.02 * shocks[1],
            "risk_free_rate": jnp.full(n, 0.01),
            "log_price_dividend": p["level"] + 0.1 * shocks[2],
        }


def test_a_subclass_gets_a_model_without_its_redundant_statistics_and_parameters():
    economy = Levered()
    model = economy.annual_model("short")
    result = dm.fragility(model, economy.params, us_annual())
    assert model.nuisance == ("level",)
    assert {"slope", "unused"} < set(model.fixed)
    assert len({"sigma", "scale"} & set(model.fixed)) == 1
    assert abs(result.worst_case - (1 + 3**2)) < 4 * result.monte_carlo_error < 2
    for name in ("dividend_mean", "growth_correlation", "risk_free_mean", "unused"):
        assert name in result.conventions
    table = dm.statistics_table(model, economy.params, us_annual()).to_dict()
    assert table["dividend_mean"]["role"] == "not used"
    assert_allclose([table["dividend_mean"]["model"], table["risk_free_mean"]["model"]], [0.04, 0.01], rtol=0.02)
    assert table["risk_free_mean"]["t_ratio"] is None


def test_the_statistics_of_the_us_data_are_the_usual_ones():
    from statsmodels.tsa.stattools import acf

    data = us_annual()
    found = jax.jit(LISTS["standard"][0])(data)
    correlations = acf(data["consumption_growth"], nlags=5)
    assert_allclose([found["consumption_ac1"], found["consumption_ac3to5"]], [correlations[1], correlations[3:].mean()])
    assert_allclose(found["growth_correlation"], np.corrcoef(data["consumption_growth"], data["dividend_growth"])[0, 1])


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'short'"):
        Levered().annual_model("shrt")
    with pytest.raises(TypeError, match="pair of functions"):
        Levered().annual_model(len)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda mu: Levered(mu=mu).annual_model(), 0.02)
    with pytest.raises(ValueError, match="dividends"):
        dm.models.RareDisaster().annual_model()


def test_economies_are_ranked_on_a_list_of_one_s_own(tmp_path):
    own = (lambda d: {"growth": d["consumption_growth"].mean()}, lambda d: {"return": d["market_return"].mean()})
    found = compare({"mild": Levered(slope=1.0), "steep": Levered(slope=10.0)}, us_annual(), own)
    rows = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert list(rows) == ["steep", "mild"]
    assert_allclose([row["dark_matter"] for row in rows.values()], [100, 1], rtol=0.15)
    assert rows["steep"]["carried_by"] == ["mu"]
    assert rows["steep"]["rejected"]
    assert "Monte Carlo s.e." in found.to_latex(notes=False)
    ranking(found).figure.savefig(tmp_path / "ranking.png")


class Product(Economy):
    """x measures two means and y their sum of squares, so the worst case is 1 + 4 (a² + b²)."""

    defaults: ClassVar = {"a": 1.0, "b": 0.5}

    def simulate(self, key, n):
        p, shocks = self.params, jax.random.normal(key, (3, n))
        return {"a": p["a"] + shocks[0], "b": p["b"] + shocks[1], "y": p["a"] ** 2 + p["b"] ** 2 + shocks[2]}

    def prices(self):
        return {"sum": self.params["a"] + self.params["b"]}


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: jnp.maximum(y, -100)], ids=["smooth", "kinked"])
def test_least_fragile_takes_a_simulated_model(shape):
    model = dm.SimulatedModel(
        lambda key, p, n: Product(**p).simulate(key, n),
        lambda d: {"a": d["a"].mean(), "b": d["b"].mean()},
        lambda d: {"y": shape(d["y"]).mean()},
        samples=2048,
    )
    found = least_fragile(Product(), {"sum": 2}, dm.Targets({"a": 1.0, "b": 1.0, "y": 2.0}, rows=30), model=model)
    assert_allclose([found.params["a"], found.params["b"]], 1, atol=0.1)
    assert abs(found.fragility.worst_case - 9) < 4 * found.fragility.monte_carlo_error


def test_long_run_risk_on_annual_data_is_free_of_added_noise():
    economies = LongRunRisk(phi_r=1.0), LongRunRisk(phi_r=10.0)
    model = economies[0].annual_model()
    first, second = (dm.fragility(model, economy.params, us_annual()) for economy in economies)
    assert_allclose(first.worst_case, second.worst_case, rtol=1e-10)
    assert 50 < first.worst_case < 75
    assert first.monte_carlo_error < 0.07 * first.worst_case
