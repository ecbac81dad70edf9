"""Annual data, simulated and real."""

from typing import ClassVar

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from darkmatter_jax.economies.annual import SERIES
from darkmatter_jax.models import Economy, LongRunRisk, RareDisaster, TimeVaryingDisaster, us_annual
from darkmatter_jax.numerics.normals import normals

KEY = jax.random.key(0)


class Quarters(Economy):
    defaults: ClassVar = {"scale": 0.05}
    periods_per_year = 4

    def simulate(self, key, n):
        return dict(zip(SERIES, self.params["scale"] * normals(key, (5, n)), strict=True))


def test_quarters_add_up_as_they_do_in_levels():
    quarters = jax.device_get(Quarters().simulate(KEY, 24))
    years = Quarters().simulate_annual(KEY, 5)
    for name in ("consumption_growth", "dividend_growth"):
        levels = np.exp(quarters[name].cumsum())
        totals = levels.reshape(6, 4).sum(axis=1)
        assert_allclose(years[name], np.diff(np.log(totals)))
    prices = levels * np.exp(quarters["log_price_dividend"])
    assert_allclose(years["log_price_dividend"], np.log(prices[3::4] / totals)[1:])
    assert_allclose(years["market_return"], quarters["market_return"][4:].reshape(5, 4).sum(axis=1))


@pytest.mark.slow
def test_annual_data_follow_a_changed_simulator_and_floor_the_variance():
    class Revealing(LongRunRisk):
        def simulate(self, key, n):
            months = super().simulate(key, n)
            return months | {"risk_free_rate": months["variance"]}

    economy = Revealing.bansal_kiku_yaron()
    assert economy.simulate(KEY, 400_000)["variance"].min() < 0
    variances = np.array(
        jax.vmap(lambda key: economy.simulate_annual(key, 200))(jax.random.split(KEY, 2000))["risk_free_rate"]
    )
    assert variances.min() > 0
    assert stats.ks_2samp(variances[:, 0], variances[:, -1]).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("economy", [LongRunRisk, TimeVaryingDisaster])
def test_annual_data_have_no_added_noise(economy):
    quiet, loud = (economy(**{economy.added_noise: size}).simulate_annual(KEY, 5) for size in (0.1, 10))
    assert all(np.array_equal(quiet[name], loud[name]) for name in SERIES)


def test_what_annual_data_need_is_named():
    class Undated(Quarters):
        periods_per_year = None

    with pytest.raises(ValueError, match="`periods_per_year`"):
        Undated().simulate_annual(KEY, 5)
    with pytest.raises(ValueError, match="'dividend_growth'"):
        RareDisaster().simulate_annual(KEY, 5)
    with pytest.raises(ValueError, match="no `model`"):
        Quarters().fragility()


def test_us_annual():
    data = us_annual()
    assert list(data) == ["year", *SERIES]
    assert data["year"].tolist() == list(range(1930, 2019))
    assert_allclose(data["consumption_growth"].mean(), 0.0197, atol=1e-4)


def test_normals_are_normal_and_independent_within_a_word():
    first, second = np.array(normals(KEY, (2, 50_000)))
    for mixture in (first, second, (first + second) / 2**0.5, (first - second) / 2**0.5):
        assert stats.kstest(mixture, "norm").pvalue > 1e-3
    assert normals(KEY, (3, 1, 5)).shape == (3, 1, 5)
