"""Habit, and long-run risk solved on a grid."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.economies.habit import dynamics
from darkmatter_jax.models import Habit, LongRunRisk
from darkmatter_jax.reference import solvers as reference
from darkmatter_jax.solvers import Markov, price_ratio

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
CONSUMPTION_CLAIM = {"sigma_d": 0.015, "correlation": 1.0}


def floats(economy):
    return {name: float(value) for name, value in economy.params.items()}


@pytest.mark.parametrize(
    "changes", [{}, CONSUMPTION_CLAIM, {"gamma": 5, "phi": 0.95}, {"gamma": 1.057, "phi": 0.756}, {"correlation": 0.02}]
)
def test_habit_matches_a_separate_solver(changes):
    economy = Habit(**changes)
    assert_allclose(economy.prices()[1:], reference.habit_prices(floats(economy), 128, 3000), rtol=1e-3)


def test_habit_matches_wachter_s_finest_grid_from_the_first_year():
    economy = Habit(**CONSUMPTION_CLAIM)
    d = jax.device_get(jax.jit(jax.vmap(lambda key: economy.simulate_annual(key, 30)))(jax.random.split(KEY, 4000)))
    excess, ratio = d["market_return"] - d["risk_free_rate"], d["log_price_dividend"]
    assert_allclose([100 * excess.mean(), 100 * excess.std(), np.exp(ratio.mean())], [3.90, 8.25, 34.52], rtol=0.02)
    assert_allclose([ratio[:, 0].mean(), ratio[:, 0].std()], [ratio[:, -1].mean(), ratio[:, -1].std()], atol=0.01)


def test_a_grid_that_holds_every_visited_state_can_still_be_too_narrow():
    p = Habit(**CONSUMPTION_CLAIM).params
    wide = dynamics.chain(p)
    narrow = Markov({"log_surplus": dataclasses.replace(wide.grid.states[0], low=-20.0)}, wide.shocks, wide.transition)
    with pytest.raises(ValueError, match="too narrow"):
        price_ratio(narrow, lambda d: dynamics.log_discount_factor(p, d), "dividend_growth")


@pytest.mark.parametrize(
    "changes",
    [{}, {"nu": 0.999, "sigma_w": 2.8e-6}, {"psi": 0.6, "gamma": 5}, {"rho": 0.99}, {"nu": 0.5, "sigma_w": 3e-5}],
)
def test_global_long_run_risk_matches_a_separate_solver(changes):
    economy = LongRunRisk(solution="global", **changes)
    errors = np.array(economy.prices()) - reference.long_run_prices(floats(economy), (11, 32))
    assert np.abs(errors * [1200, 1200, 1]).max() < 0.015


def test_without_risk_in_the_states_the_log_linear_solution_is_exact():
    still = {"phi_x": 0, "sigma_w": 0, "mu_d": 0}
    assert_allclose(LongRunRisk(solution="global", **still).prices(), LongRunRisk(**still).prices(), atol=2e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LongRunRisk(solution="global", rho=1), "`rho`"),
        (lambda: LongRunRisk(solution="globl"), "Did you mean 'global'"),
        (lambda: Habit(correlation=-0.1), "no finite price"),
        (lambda: Habit(phi=1), "`phi`"),
    ],
)
def test_bad_calibrations_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("changes", "claim"), [({"delta": 1.01}, "consumption"), ({"mu_d": 0.05}, "dividend")])
def test_the_claim_with_no_price_is_named(changes, claim):
    with pytest.raises(ValueError, match=f"'{claim}_growth' has no finite price"):
        LongRunRisk(solution="global", **changes)


def test_too_few_nodes_are_raised_once_and_then_refused():
    assert Habit(nodes=22).equilibrium.log_ratio.grid.shape == (33,)
    with pytest.raises(ValueError, match="`nodes`"):
        Habit(nodes=10)


def test_a_failed_lane_is_named_and_blank():
    def study(key, point):
        economy = Habit(**point)
        measure = economy.fragility(paths=8, periods=2000)
        return measure.status, economy.prices(), economy.simulate_annual(key, 3)

    status, prices, years = dm.sweep(study, {"g": [0.02, 0.2], "sigma": [0.015, -0.015]}, key=KEY).values
    assert status[..., 0].tolist() == [
        [0, dm.Status.INVALID_INPUT],
        [dm.Status.NO_FINITE_PRICE, dm.Status.INVALID_INPUT],
    ]
    for values in jax.tree.leaves((prices, years)):
        assert np.isnan(values.reshape(4, -1)).all(axis=1).tolist() == [False, True, True, True]


def test_the_derivative_in_an_economy_goes_to_its_parameters():
    slopes = jax.jit(jax.grad(lambda economy: economy.prices().log_price_dividend))(Habit()).params
    for name in ("gamma", "phi", "correlation"):
        up, down = (Habit(**{name: Habit.defaults[name] + step}).prices()[2] for step in (1e-4, -1e-4))
        assert_allclose(slopes[name], (up - down) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [Habit, lambda: LongRunRisk.bansal_kiku_yaron(solution="global")])
def test_moments_and_euler_equations_hold_in_simulation(build):
    economy = build()
    d = economy.simulate(KEY, 200_000)
    assert dm.s_test(economy.model, economy.params, d, dm.Robust()).pvalue > 1e-3
    if isinstance(economy, Habit):
        log_discount = dynamics.log_discount_factor(economy.params, d)
    else:
        log_discount = economy.equilibrium.wealth.log_discount_factor(d)
    errors = np.expm1(log_discount + np.stack([d["market_return"], d["risk_free_rate"]]))
    assert np.abs(errors.mean(axis=1) / errors.std(axis=1)).max() < 4 / 200_000**0.5
