import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import central_difference
from numpy.testing import assert_allclose
from scipy import integrate

import darkmatter_jax as dm
from darkmatter_jax.models import RareDisaster

KEY = jax.random.key(0)
EVERYTHING = tuple(RareDisaster().params)


def closed_form(p, xi, mu, sigma, v0, gamma, tau, c, b, nu):
    def eta(p, xi):
        delta = xi * (np.exp(gamma * v0) / (xi - gamma) - np.exp(nu**2 / 2 + (gamma - b) * v0) / (xi + b - gamma))
        return np.log(1 + np.exp(gamma * mu - gamma**2 * sigma**2 / 2) * delta * p / (1 - p))

    by_p, by_xi = eta(p + 1e-30j, xi).imag / 1e-30, eta(p, xi + 1e-30j).imag / 1e-30
    return 1 + (1 - p) / ((1 - c**2) * tau**2) * (p * (1 - p) * by_p**2 + xi**2 / p * by_xi**2)


@pytest.mark.parametrize("calibration", [{}, {"p": 0.0031, "xi": 3.179}, {"p": 1e-6, "gamma": 1, "c": -0.3, "b": 1}])
def test_population_fragility_matches_the_closed_form(calibration):
    economy = RareDisaster(**calibration)
    result, p, xi = economy.fragility(), economy.params["p"], economy.params["xi"]
    assert_allclose(result.eigenvalues, [closed_form(**economy.params), 1], rtol=1e-9)
    assert_allclose(np.diag(result.baseline_information), [1 / (p * (1 - p)), p / xi**2], rtol=1e-9)


def test_the_euler_equation_holds_exactly():
    economy = RareDisaster(gamma=2.5, b=2.0)
    p, xi, mu, sigma, v0, gamma, tau, c, b, nu = map(float, economy.params.values())
    eta = float(economy.prices().normal_excess_return)
    discount = np.exp(-gamma * mu + (gamma * sigma) ** 2 / 2)
    normal = discount * (np.exp(eta + tau**2 / 2 - gamma * c * sigma * tau) - 1)

    def disaster(v):
        return xi * np.exp(gamma * v - xi * (v - v0)) * (np.exp(nu**2 / 2 - b * v) - 1)

    assert abs((1 - p) * normal + p * integrate.quad(disaster, v0, np.inf)[0]) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("free", [("p", "xi"), ("xi", "sigma", "tau"), tuple(set(EVERYTHING) - {"gamma"})])
def test_simulation_agrees_for_any_free_parameters(free):
    economy = RareDisaster(free=free)
    data, population = economy.simulate(KEY, 1_000_000), economy.fragility()
    sample = dm.fragility(economy.model, economy.params, data, dm.Robust())
    assert population.s_test.statistic == 0
    assert sample.s_test.pvalue > 1e-3
    assert_allclose(sample.eigenvalues, population.eigenvalues, rtol=0.1)
    assert_allclose(np.log(np.exp(data["excess_return"]).mean()), economy.prices().equity_premium, atol=1e-3)


def test_unknown_risk_aversion_absorbs_the_only_price():
    assert_allclose(RareDisaster(free=("p", "xi", "gamma")).fragility().eigenvalues, 1)


@pytest.mark.slow
def test_calibrations_can_be_transformed():
    result = jax.jit(jax.vmap(lambda xi: RareDisaster(xi=xi).fragility()))(jnp.array([4.649, 2.5]))
    assert_allclose(result.worst_case, [73.677129138, np.nan])
    assert result.status.tolist() == [dm.Status.OK, dm.Status.INVALID_INPUT]
    exact = central_difference(lambda p: closed_form(**RareDisaster(p=p).params), 0.03, 1e-7)
    assert_allclose(jax.grad(lambda p: RareDisaster(p=p).fragility().worst_case)(0.03), exact, rtol=1e-6)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"xi": 2.5}, "infinite unless `xi`"),
        ({"p": 0}, "`p`"),
        ({"c": 1}, "`c`"),
        ({"sigma": -1}, "`sigma`"),
        ({"b": -1.5, "p": 0.5}, "Euler"),
        ({"p": [0.1, 0.2]}, "vmap"),
        ({"gama": 2}, "Did you mean 'gamma'"),
        ({"free": "gamma"}, "`free`"),
    ],
)
def test_bad_calibrations_are_refused(calibration, message):
    with pytest.raises(ValueError, match=message):
        RareDisaster(**calibration)


def test_us_data_matches_statsmodels():
    raw, data = sm.datasets.macrodata.load_pandas().data, dm.models.us_quarterly()
    assert_allclose(data["dc"], np.log(raw["realcons"] / raw["pop"]).diff()[2:])
    assert_allclose(
        data["r_lag"], np.log((1 + raw["tbilrate"] / 400) * raw["cpi"] / raw["cpi"].shift(-1))[:-2], atol=1e-14
    )
    assert (data["year"][0], data["quarter"][0]) == (1959, 3)


def test_the_bill_rate_model_matches_four_of_its_moments():
    economy = dm.models.BillRate(gamma=5)
    means = {name: column.mean() / column.std() for name, column in economy.model(economy.params, economy.data).items()}
    assert [name for name, mean in means.items() if abs(mean) > 1e-12] == ["slope"]


@pytest.mark.slow
def test_a_point_with_no_calibration_leaves_the_gradient_of_the_others():
    def worst_case(b, xi):
        return RareDisaster(b=b).equal_premium_curve(xi, 0.06).worst_case[0]

    slope = jax.jit(jax.grad(worst_case))
    assert_allclose(slope(3.0, np.array([5.0, 3.0])), slope(3.0, np.array([5.0, 6.0])))
    assert np.isfinite(slope(3.0, np.array([5.0, 2.0])))
