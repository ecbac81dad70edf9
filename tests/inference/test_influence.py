"""Influences, and the default standard errors and tests that rest on them."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import AT_ZERO, euler, euler_data, noise, two_signals
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm

pytestmark = pytest.mark.slow

ROBUST = dm.Robust()


def regression(b, d):
    return d.get("z", d["x"]) * (d["y"] - d["x"] @ b)[:, None]


def normal(p, d):
    return -jax.numpy.log(p["s"]) - ((d["y"] - d["x"] @ p["b"]) / p["s"]) ** 2 / 2


def mean_and_square(p, x):
    """Wrong for these data, so that the textbook's influences would be too."""
    return {"mean": x - p["m"], "square": x**2 - 1.2 - p["m"]}


@pytest.mark.parametrize(
    "estimate",
    [
        lambda x: dm.gmm(mean_and_square, {"m": 0.0}, x, covariance=ROBUST),
        *(
            lambda x, method=method: dm.gmm(mean_and_square, {"m": 0.0}, x, method, ROBUST)
            for method in ("one-step", "two-step", "cue")
        ),
        *(
            lambda x, family=family: dm.gel(mean_and_square, {"m": 0.0}, x, family, 0)
            for family in ("et", "el", "etel")
        ),
    ],
)
def test_a_row_s_effect_is_what_dropping_it_changes(estimate):
    x = noise(2000)["x"]
    fit = estimate(x)
    effects = dm.influence(mean_and_square, fit, x).effects[:, 0]
    changes = [fit.params["m"] - estimate(np.delete(x, row)).params["m"] for row in range(5)]
    assert_allclose(effects[:5], changes, atol=0.01 * np.abs(changes).max())
    assert_allclose(fit.se["m"], np.linalg.norm(effects), rtol=0.01)


def test_the_dark_matter_s_influences_are_dated():
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - jax.numpy.expm1(3 * p["theta"])})
    frame = pd.DataFrame(noise(2000), pd.period_range("1850", periods=2000, freq="M"))

    def dark_matter(frame):
        return dm.fragility(model, dm.gmm(model, AT_ZERO, frame, covariance=ROBUST), frame).dark_matter

    found = dm.influence(model, dm.gmm(model, AT_ZERO, frame, covariance=ROBUST), frame)
    effects = found.to_frame()["dark matter"]
    date = effects.abs().idxmax()
    assert_allclose(effects[date], dark_matter(frame) - dark_matter(frame.drop(date)), rtol=0.02)
    assert str(date) in str(found)


def test_the_table_the_interval_and_the_wald_test_tell_one_story():
    fit = dm.gmm(euler, [0.99, 1.0], euler_data())
    low, _ = fit.confidence_interval(0.9)
    assert_allclose(fit.wald_test(lambda p: p[1] - low[1]).pvalue, 0.1)
    assert_allclose(fit.wald_test(lambda p: p[1]).statistic, (fit.params[1] / fit.se[1]) ** 2)


def test_a_dummy_for_one_row_has_no_error_and_spoils_no_other(rng):
    x = np.column_stack([np.ones(200), rng.normal(size=200), np.arange(200) == 51])
    y = x.sum(axis=1) + rng.normal(size=200)
    fit = dm.gmm(regression, np.zeros(3), {"x": x, "y": y}, covariance=ROBUST)
    loadings = np.linalg.pinv(x)
    assert_allclose(fit.params, loadings @ y)
    assert_allclose(fit.se, [*np.linalg.norm(loadings * (y - x @ loadings @ y), axis=1)[:2], np.nan])
    assert "no standard error for 'params[2]'" in " ".join(str(fit).split())


def test_clusters_that_are_fitted_exactly_give_no_error_of_zero(rng):
    state = np.arange(200) // 100
    after = np.arange(200) % 100 >= 50
    data = {"x": np.column_stack([np.ones(200), state, after, state * after]), "y": rng.normal(size=200)}
    fit = dm.mle(normal, {"b": np.zeros(4), "s": 1.0}, data, dm.Clustered(state))
    assert np.isnan(fit.se["b"]).all()
    with pytest.raises(dm.EstimationError, match="one row or cluster"):
        dm.gmm(regression, np.zeros(4), data, "one-step", dm.Clustered(state))


def test_the_rank_test_is_the_first_stage_s_and_names_the_weak_parameter(rng):
    z = rng.normal(size=(2000, 4))
    error = rng.normal(size=(2000, 3))
    for strength, weak in ((0.0, ("params[1]",)), (0.2, ())):
        x = np.column_stack([z[:, 0], strength * z[:, 1] + error[:, 1]])
        fit = dm.gmm(regression, np.zeros(2), {"x": x, "z": z, "y": x.sum(axis=1) + error[:, 0]}, "one-step", ROBUST)
        residuals = [np.linalg.lstsq(z[:, :count], x[:, 1])[1][0] for count in (1, 4)]
        assert_allclose(fit.rank_test.statistic, 2000 * (residuals[0] / residuals[1] - 1), rtol=0.2)
        assert (fit.rank_test.df, fit.weak) == (3, weak)
        assert ("confidence_set" in str(fit)) == bool(weak)


def test_the_distance_under_the_efficient_weight_is_j():
    data = noise()
    weight = np.linalg.inv(np.cov(data["x"], data["y"], bias=True))
    fit = dm.gmm(two_signals(), AT_ZERO, data, "one-step", ROBUST, weight=7 * weight)
    assert_allclose(120 * fit.distance**2, 7 * fit.j_test.statistic)
    assert_allclose(fit.distance_test.chi2_pvalue, stats.chi2(1).sf(fit.j_test.statistic))
    assert_allclose(fit.distance_test.pvalue, fit.j_test.pvalue, rtol=1e-3)
    assert "Hansen-Jagannathan" in str(fit)


def test_a_result_says_when_two_rows_carry_a_moment():
    data = noise()
    assert "carry" not in str(dm.fragility(two_signals(), AT_ZERO, data, ROBUST))
    data["y"][[5, 9]] = 11, 9
    assert "most of the variance of 'y' (row 5)" in " ".join(
        str(dm.fragility(two_signals(), AT_ZERO, data, ROBUST)).split()
    )
