"""The disaster model's confidence set and equal-premium curve, and the search that they check."""

from typing import ClassVar

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax.models import Economy, RareDisaster, least_fragile

pytestmark = pytest.mark.slow

YEARS, XI, PREMIUM = 100, np.geomspace(3.01, 15, 2000), {"equity_premium": 0.06}


def century(*sizes):
    growth = np.append(-np.array(sizes), np.full(YEARS - len(sizes), 0.02))
    return {"disaster": 1.0 * (growth < 0), "growth": growth}


def likelihood_ratio(data, p, xi):
    excess = -data["growth"][data["disaster"] == 1] - 0.07

    def log_likelihood(p, xi):
        return stats.binom.logpmf(len(excess), YEARS, p) + len(excess) * np.log(xi) - xi * excess.sum()

    return 2 * (log_likelihood(len(excess) / YEARS, 1 / excess.mean() if len(excess) else 1) - log_likelihood(p, xi))


@pytest.mark.parametrize("sizes", [(), (0.3,), (0.1, 0.2, 0.45)])
def test_the_set_inverts_the_likelihood_ratio_and_its_grid_spans_it(sizes):
    found = RareDisaster().confidence_set(century(*sizes))
    expected = likelihood_ratio(century(*sizes), *np.meshgrid(*found.axes, indexing="ij"))
    assert_allclose(found.pvalues, stats.chi2.sf(expected, 2), atol=1e-12)
    assert ("edge" in str(found)) == (not sizes)


def test_the_set_covers_the_truth_in_short_samples():
    def covers(key, point):
        economy = RareDisaster(**point)
        return economy.confidence_set(economy.simulate(key, YEARS), [point["p"]], [4.649]).accepted[0, 0]

    covered = dm.sweep(covers, {"p": [0.005, 0.02, 0.04]}, key=jax.random.key(0), replications=2000).values
    assert covered.mean(axis=1).min() > 0.92


def test_the_curve_holds_the_premium_while_fragility_moves_by_orders_of_magnitude():
    curve = RareDisaster().equal_premium_curve(XI, 0.06)
    for index in (0, 1000, -1):
        economy = RareDisaster(p=curve.p[index], xi=XI[index])
        assert_allclose(economy.prices().equity_premium, 0.06)
        assert_allclose(economy.fragility().worst_case, curve.worst_case[index])
    accepted = likelihood_ratio(century(), curve.p, XI) < stats.chi2.ppf(0.95, 2)
    assert curve.worst_case[accepted].max() > 1000 * curve.worst_case[accepted].min()
    assert np.isnan(RareDisaster().equal_premium_curve(XI - 1).p[0])


@pytest.mark.parametrize("sizes", [(), (0.1, 0.2, 0.45), (0.1, 0.3, 0.4, 0.5, 0.7, 0.8)])
@pytest.mark.parametrize("start", [{}, {"p": 0.0031, "xi": 3.179}, {"p": 0.4, "xi": 30}, {"p": 1e-6, "xi": 3.000001}])
def test_the_search_agrees_with_a_grid(sizes, start):
    data, curve = century(*sizes), RareDisaster().equal_premium_curve(XI, 0.06)
    allowed = np.where(likelihood_ratio(data, curve.p, XI) < stats.chi2.ppf(0.95, 2), curve.worst_case, np.inf)
    found = least_fragile(RareDisaster(**start), PREMIUM, data)
    assert 0.99 * allowed.min() < found.fragility.worst_case <= allowed.min()
    assert_allclose(found.params["xi"], XI[allowed.argmin()], rtol=2e-3)
    assert_allclose(found.prices["equity_premium"], 0.06, rtol=1e-7)
    assert not found.baseline_test.rejects
    assert "on the edge of" in str(found)


def test_a_bound_binds():
    found = least_fragile(RareDisaster(), PREMIUM, century(0.1, 0.2, 0.45), bounds={"xi": (None, 5)})
    assert_allclose(found.params["xi"], 5)
    assert found.on_bounds == ("xi",)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ({"equity_premium": -0.1}, {}, "the target 'equity_premium'"),
        (PREMIUM, {"bounds": {"p": (0.3, 0.5)}}, "reject every calibration"),
        ({"equity_premium": 0.06, "normal_excess_return": -0.1}, {}, "the target 'normal_excess_return' and"),
        ({"equity_premium": 0.03, "normal_excess_return": 0.2}, {}, "together"),
    ],
)
def test_what_cannot_be_met_is_named(targets, options, message):
    with pytest.raises(dm.EstimationError, match=message):
        least_fragile(RareDisaster(), targets, century(0.1, 0.2, 0.45), **options)


def test_a_search_that_runs_to_the_edge_of_the_model_is_an_error():
    with pytest.raises(dm.EstimationError, match="did not converge"):
        least_fragile(RareDisaster(), {}, century())
    with pytest.raises(dm.EstimationError, match=r"did not converge.*refused: Consumption falls by less than `v0`"):
        least_fragile(RareDisaster(), PREMIUM, century(0.1, 0.2, 0.45), vary=["p", "xi", "v0"])


class Squares(Economy):
    """x measures the two means and y their sum of squares, so the worst case is 1 + 4 |mean|²."""

    defaults: ClassVar = {"mean": np.array([1.0, 0.5])}
    covariance = dm.Robust()
    model = dm.Model(lambda p, d: d["x"] - p["mean"], lambda p, d: d["y"] - p["mean"] @ p["mean"])

    def simulate(self, key, n):
        mean, shocks = self.params["mean"], jax.random.normal(key, (n, 3))
        return {"x": mean + shocks[:, :2], "y": mean @ mean + shocks[:, 2]}

    def prices(self):
        return {"sum": self.params["mean"].sum()}


def test_a_simulated_economy_with_an_interior_minimum(rng):
    data = {"x": 1 + stats.zscore(rng.normal(size=(30, 2)))}
    found = least_fragile(Squares(), {"sum": 2}, data, simulation={"paths": 8, "periods": 2000})
    assert_allclose(found.params["mean"], 1, atol=0.05)
    assert abs(found.fragility.worst_case - 9) < 4 * found.fragility.monte_carlo_error
    assert "inside" in str(found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: least_fragile(RareDisaster(), {"equity_premum": 0.06}, century()), "Did you mean"),
        (lambda: least_fragile(RareDisaster(), PREMIUM, century(), bounds={"gamma": (1, 4)}), "not varied"),
        (lambda: RareDisaster().confidence_set(century(0.01)), "`v0`"),
        (lambda: RareDisaster().confidence_set(century(0.07)), "exactly of size `v0`"),
        (lambda: RareDisaster().confidence_set({"disaster": [0, 2], "growth": [0, 0]}), "only 0 and 1"),
        (lambda: RareDisaster().confidence_set({"disaster": [0, 1]}), "'growth'"),
        (lambda: RareDisaster().equal_premium_curve(XI, -6), "`premium`"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
