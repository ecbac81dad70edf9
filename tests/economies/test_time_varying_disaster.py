import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax.models import TimeVaryingDisaster
from darkmatter_jax.reference import economies as reference

pytestmark = pytest.mark.slow

YEARS = 200_000


def simulated(**changes):
    economy = TimeVaryingDisaster(**changes)
    return economy, jax.device_get(economy.simulate(jax.random.key(0), YEARS))


def t_statistics(rows):
    return np.mean(rows, axis=-1) / np.std(rows, axis=-1) * YEARS**0.5


@pytest.mark.parametrize(
    "changes",
    [{}, {"gamma": 1, "discount_rate": 0.06}, {"phi": 1}, {"phi": 0.9, "xi": 9}, {"lambda_bar": 0.005, "mu": 0}],
)
def test_the_price_of_equity_is_the_sum_of_its_strips(changes):
    economy, data = simulated(**changes)
    rows = np.argsort(data["next_intensity"])[[0, YEARS // 2, -1000, -1]]
    exact = reference.time_varying_price_dividend(economy.params, data["next_intensity"][rows], 4000)
    assert_allclose(data["log_price_dividend"][rows], np.log(exact), atol=1e-8)


# A bill's Euler error has a variance only if xi > 2 gamma.
@pytest.mark.parametrize("changes", [{"xi": 12, "discount_rate": 0.05}, {"gamma": 1, "discount_rate": 0.06}])
def test_euler_errors_are_unpredictable(changes):
    economy, data = simulated(**changes)
    errors = np.expm1(data["log_discount_factor"] + np.stack([data["market_return"], data["risk_free_rate"]]))
    assert np.abs(t_statistics([errors, errors * data["intensity"]])).max() < 4
    premium = np.exp(data["market_return"] - data["risk_free_rate"])
    assert_allclose(np.log(premium.mean()), economy.prices().equity_premium, atol=1e-3)


def test_the_limit_of_constant_intensity():
    economy = TimeVaryingDisaster(sigma_lambda=1e-6, discount_rate=0.04)
    p = economy.params

    def log_moment(power):
        jump = np.exp(-power * p["v0"]) * p["xi"] / (p["xi"] + power) - 1
        return power * p["mu"] + (power * p["sigma"]) ** 2 / 2 + p["lambda_bar"] * jump

    gamma, phi = p["gamma"], p["phi"]
    rate = p["discount_rate"] + log_moment(1 - gamma) - log_moment(-gamma)
    premium = log_moment(phi) + log_moment(-gamma) - log_moment(phi - gamma)
    dividend_yield = np.expm1(p["discount_rate"] + log_moment(1 - gamma) - log_moment(phi - gamma))
    assert_allclose(economy.prices(), [rate, premium, -np.log(dividend_yield)], rtol=1e-7)


def test_the_intensity_has_its_gamma_law_even_where_it_nears_zero():
    _, data = simulated(lambda_bar=0.005, mu=0)
    scale = 0.067**2 / (2 * 0.08)
    assert stats.kstest(data["intensity"][::100], stats.gamma(0.005 / scale, scale=scale).cdf).pvalue > 1e-3
    assert abs(t_statistics(data["disasters"] - data["intensity"])) < 4


def test_quadrature_agrees_with_a_long_sample():
    economy, data = simulated()
    population, sample = economy.fragility(), dm.fragility(economy.model, economy.params, data, dm.Robust())
    assert population.s_test.statistic == 0
    assert sample.s_test.pvalue > 1e-3
    assert_allclose(sample.eigenvalues, population.eigenvalues, rtol=0.1)
    assert_allclose(np.diag(sample.covariance.matrix), np.diag(population.covariance.matrix), rtol=0.15)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"xi": 4.649}, "no equilibrium"),
        ({"xi": 2.9}, "`xi` exceeds `gamma`"),
        ({"kappa": 0}, "stationary"),
        ({"sigma_lambda": -0.1}, "`sigma_lambda`"),
        ({"mu": 0.06}, "no finite price"),
    ],
)
def test_bad_calibrations_are_refused(calibration, message):
    with pytest.raises(ValueError, match=message):
        TimeVaryingDisaster(**calibration)
