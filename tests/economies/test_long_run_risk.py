import jax
import numpy as np
import pandas as pd
import pytest
from helpers import central_difference
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.economies.long_run_risk.states import floored, variance_rule, x_variance
from darkmatter_jax.models import LongRunRisk
from darkmatter_jax.reference import economies as reference

KEY = jax.random.key(0)


def floats(economy):
    return {name: float(value) for name, value in economy.params.items()}


def textbook_prices(**changes):
    return np.array(reference.long_run_solution(floats(LongRunRisk()) | changes)[:3])


@pytest.mark.parametrize(
    ("build", "expected"),
    [(LongRunRisk.bansal_yaron, [2.581, 5.536, 5.4884]), (LongRunRisk.bansal_kiku_yaron, [1.276, 6.425, 5.6353])],
)
def test_prices_match_an_independent_replication(build, expected):
    assert_allclose(np.array(build().prices()) * [1200, 1200, 1], expected, atol=5e-4)


@pytest.mark.parametrize("changes", [{"psi": 0.5}, {"gamma": 0.5, "delta": 0.99}, {"sigma_w": 0, "rho": -0.5}])
def test_prices_match_the_textbook_formulas(changes):
    assert_allclose(LongRunRisk(**changes).prices(), textbook_prices(**changes), rtol=1e-9, atol=1e-15)


def test_unit_preferences_are_ordinary_points_and_bad_lanes_are_blank():
    def prices(preferences):
        found = jax.numpy.stack(LongRunRisk(gamma=preferences[0], psi=preferences[1], delta=0.995).prices())
        return found, found

    slopes, values = jax.jit(jax.vmap(jax.jacfwd(prices, has_aux=True)))(np.array([[1.0, 1.0], [1.0, -1.0]]))

    def along(direction):
        return lambda step: textbook_prices(gamma=1 + step * direction[0], psi=1 + step * direction[1], delta=0.995)

    assert_allclose(values[0], (along([1, 1])(1e-4) + along([1, 1])(-1e-4)) / 2, rtol=1e-6, atol=1e-10)
    for direction in ([1, 1], [1, -1]):
        expected = central_difference(along(direction), 0, 1e-4)
        assert_allclose(slopes[0] @ np.array(direction), expected, rtol=1e-5, atol=1e-10)
    assert np.isnan(values[1]).all()


@pytest.mark.slow
def test_quadrature_agrees_with_an_independent_simulation(rng):
    economy = LongRunRisk.bansal_kiku_yaron()
    result = economy.fragility()
    simulated, error = reference.long_run_worst_case(floats(economy), rng, 64, 2**14)
    assert abs(result.worst_case - simulated) < 4 * error < 0.08 * simulated
    assert result.monte_carlo_error == result.s_test.statistic == 0
    assert "no Monte Carlo error" in str(result)
    assert economy.replace(gamma=1, psi=1, mu_d=0).fragility().status == dm.Status.OK


@pytest.mark.parametrize("changes", [{}, {"rho": 0.999, "phi_x": 0.002}, {"nu": -0.9, "sigma_w": 3e-5}])
def test_the_variance_of_x_is_exact_under_the_floor(changes):
    @jax.jit
    def ratio(p):
        variances, weights = variance_rule(p)
        return weights @ x_variance(p, variances) / (weights @ floored(p, variances))

    p = floats(LongRunRisk.bansal_kiku_yaron(**changes))
    assert_allclose(ratio(p), p["phi_x"] ** 2 / (1 - p["rho"] ** 2), rtol=1e-5)


def test_the_simulator_obeys_the_moments_and_the_return_identity():
    economy = LongRunRisk.bansal_kiku_yaron()
    data = jax.device_get(economy.simulate(KEY, 400_000))
    moments = np.array(reference.long_run_moments(floats(economy), data))
    assert np.abs(moments.mean(axis=1) / moments.std(axis=1) * 400_000**0.5).max() < 4
    assert 0.1 < np.mean(data["variance"] < 0) < 0.3
    ratio, centre = data["log_price_dividend"], float(economy.prices().log_price_dividend)
    linearised = np.log1p(np.exp(centre)) + (ratio[1:] - centre) / (1 + np.exp(-centre))
    assert_allclose(data["market_return"][1:], linearised - ratio[:-1] + data["dividend_growth"][1:], atol=1e-12)


@pytest.mark.slow
def test_annual_moments_match_beeler_and_campbell_and_stand_beside_data(rng):
    frame = pd.DataFrame({"consumption_growth": rng.normal(size=80), "note": "text"})
    moments = LongRunRisk().annual_moments(KEY, frame, years=1000, samples=50)
    growth = moments.model["consumption_growth"]
    assert_allclose([growth["sd"], growth["autocorrelation"]], [0.0292, 0.51], rtol=0.03)
    assert_allclose(moments.model["risk_free_rate"]["mean"], 0.0256, rtol=0.03)
    assert_allclose(moments.model["log_price_dividend"]["mean"], 3.00, atol=0.02)
    assert_allclose(moments.data["consumption_growth"]["sd"], frame["consumption_growth"].std())
    assert "data" in str(moments)
    with pytest.raises(ValueError, match="Did you mean 'market_return'"):
        LongRunRisk().annual_moments(KEY, {"market_returns": np.zeros(9)})


def test_preferences_are_nuisance_or_fixed():
    assert LongRunRisk().model.nuisance == ("gamma", "psi")
    assert {"gamma", "psi"} < set(LongRunRisk.bansal_kiku_yaron(preferences="fixed").model.fixed)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"rho": 1}, "stationary unless `rho`"),
        ({"nu": -1.2}, "stationary unless `nu`"),
        ({"sigma_w": -1e-6}, "`sigma_w`"),
        ({"phi_r": 0}, "`phi_r`"),
        ({"delta": 1.01}, "consumption has no finite price"),
        ({"delta": 1, "psi": 1}, "consumption has no finite price"),
        ({"mu_d": 0.05}, "dividends has no finite price"),
        ({"preferences": "fix"}, "Did you mean 'fixed'"),
    ],
)
def test_bad_calibrations_are_refused(calibration, message):
    with pytest.raises(ValueError, match=message):
        LongRunRisk(**calibration)
