import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ar1, euler, euler_data, location, noise, two_signals
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm

pytestmark = pytest.mark.slow

EULER, ROBUST = euler_data(), dm.Robust()


@pytest.fixture(scope="module")
def fit():
    return dm.gmm(lambda p, d: euler([p["beta"], p["gamma"]], d), {"beta": 1, "gamma": 1}, EULER, covariance=ROBUST)


def test_the_delta_method_equals_estimating_in_the_new_parameters(fit):
    found = fit.delta(lambda p: {"log_beta": jnp.log(p["beta"]), "eis": 1 / p["gamma"]})
    direct = dm.gmm(lambda p, d: euler([jnp.exp(p[0]), 1 / p[1]], d), [0, 1], EULER, covariance=ROBUST)
    assert_allclose(list(found.value.values()), direct.params, rtol=1e-6)
    assert_allclose(found.cov, direct.cov, rtol=1e-6)
    assert_allclose(found.confidence_interval(0.9).low["eis"], direct.confidence_interval(0.9).low[1], rtol=1e-6)
    assert "eis" in str(found)


def test_wald_tests_agree_with_the_intervals(fit):
    edge = float(fit.confidence_interval().high["gamma"])
    assert_allclose(fit.wald_test(lambda p: p["gamma"] - edge).pvalue, 0.05, rtol=1e-8)
    joint, gap = fit.wald_test(lambda p: [p["beta"] - 1, p["gamma"] - 1]), np.array(list(fit.params.values())) - 1
    assert_allclose(joint.chi2_pvalue, stats.chi2(2).sf(gap @ np.linalg.solve(fit.cov, gap)), rtol=1e-8)
    with pytest.raises(ValueError, match="redundant"):
        fit.wald_test(lambda p: [p["gamma"], 2 * p["gamma"]])


def test_inference_on_a_batch_of_fits(rng):
    x = rng.normal(size=(3, 30))
    fits = jax.vmap(lambda x: dm.gmm(location, {"m": 0.0}, x, covariance=ROBUST))(x)
    assert_allclose(fits.delta(lambda p: 2 * p["m"]).se, 2 * x.std(axis=1) / np.sqrt(30))
    assert_allclose(fits.wald_test(lambda p: p["m"]).statistic, 30 * x.mean(axis=1) ** 2 / x.var(axis=1))


def test_sensitivity_is_the_response_to_shifting_a_moment(rng):
    x = rng.normal(size=(50, 3))
    fit = dm.gmm(location, {"m": 0.0}, x, covariance=ROBUST)
    shifted = dm.gmm(location, {"m": 0.0}, x + np.array([0, 0.1, 0]), covariance=ROBUST)
    assert_allclose(shifted.params["m"] - fit.params["m"], 0.1 * fit.sensitivity[0, 1])


@pytest.mark.parametrize(("params", "s", "k"), [([0.99, 1.0], 328.01, 278.62), ([1.005, 2.0], 25.041, 11.617)])
def test_s_and_k_on_the_euler_equation(params, s, k):
    found = [test(euler, params, EULER, ROBUST) for test in (dm.s_test, dm.k_test)]
    assert_allclose([test.statistic for test in found], [s, k], rtol=1e-4)
    assert [test.df for test in found] == [3, 2]


def test_k_holds_its_size_with_useless_instruments_and_serial_correlation(rng):
    z, error, other = (ar1(rng, shape, 0.6).swapaxes(0, 1) for shape in [(400, 1000, 4), (400, 1000), (400, 1000)])

    def test(d):
        return dm.k_test(lambda p, d: d["z"] * (d["y"] - p * d["x"])[:, None], 0.0, d).pvalue

    assert 0.02 < np.mean(jax.jit(jax.vmap(test))({"z": z, "y": error, "x": error + 0.3 * other}) < 0.05) < 0.09


@pytest.mark.parametrize("test", ["s", "k"])
def test_a_confidence_set_is_the_tests_at_each_point(test):
    betas, gammas = np.linspace(1.0, 1.01, 21), np.linspace(0.5, 2, 16)
    found = dm.confidence_set(euler, [betas, gammas], EULER, test, ROBUST)
    single = getattr(dm, f"{test}_test")(euler, [betas[10], gammas[8]], EULER, ROBUST)
    assert_allclose([found.statistics[10, 8], found.pvalues[10, 8]], [single.statistic, single.pvalue], rtol=1e-7)
    assert ("The data reject the model" in str(found)) == (test == "s")


def test_a_confidence_set_is_a_frame_alone_and_in_a_batch():
    x, grid = noise()["x"], {"m": np.linspace(-1, 1, 41)}
    found = dm.confidence_set(location, grid, x, covariance=ROBUST)
    frame = found.to_frame()
    assert_allclose(frame.query("accepted").index.get_level_values("m")[[0, -1]], found.intervals["m"])
    batch = jax.vmap(lambda x: dm.confidence_set(location, grid, x, covariance=ROBUST))(np.stack([x, x + 0.1]))
    assert_allclose(batch.to_frame()["low.m"], found.intervals["m"].low + np.array([0, 0.1]), atol=1e-12)


def test_a_confidence_set_for_a_mean_is_its_interval():
    x = noise()["x"]
    grid = {"m": np.linspace(-1, 1, 20_001), "scale": 1.0}
    found = dm.confidence_set(lambda p, x: {"mean": x - p["scale"] * p["m"]}, grid, x, "k", ROBUST)
    expected = dm.gmm(location, {"m": 0.0}, x, covariance=ROBUST).confidence_interval()
    assert_allclose(found.intervals["m"], [end["m"] for end in expected], atol=1e-4)
    assert "edge" in str(dm.confidence_set(location, {"m": [0, 0.1, 0.9]}, x, covariance=ROBUST))


def test_c_is_a_difference_of_j_statistics_from_one_covariance(rng):
    def prices(p, d):
        return d[:, 3:] - 2 * p["theta"] - p["a"] * np.array([1, 1, 0])

    data, model = rng.normal(size=(100, 6)), dm.Model(lambda p, d: d[:, :3] - p["theta"], prices, nuisance="a")
    full = dm.gmm(model, {"a": 0, "theta": 0}, data, covariance=ROBUST)
    baseline = dm.gmm(model.baseline, {"theta": 0}, data, covariance=ROBUST)
    test = dm.c_test(model, {"a": 0, "theta": 0}, data, ROBUST)
    assert test.df == 2
    assert_allclose(test.statistic, full.j_test.statistic - baseline.j_test.statistic, rtol=1e-8)


def test_a_c_test_that_cannot_be_made_says_so():
    absorbing = dm.Model(two_signals().baseline, lambda p, d: d["y"] - p["theta"] - p["a"], nuisance="a")
    assert "no degrees of freedom" in str(dm.c_test(absorbing, {"theta": 0, "a": 0}, noise(), ROBUST))
    with pytest.raises(ValueError, match="baseline cannot identify 'a'"):
        dm.c_test(dm.Model(absorbing.baseline, absorbing.restrictions), {"theta": 0, "a": 0}, noise(), ROBUST)


def test_tables_keep_names_as_text():
    names = ["sigma_w", "50%", "<b>", "[a]\\"]
    data = np.random.default_rng(0).normal(size=(40, 4))
    fit = dm.gmm(lambda p, d: d - jnp.array(list(p.values())), dict.fromkeys(names, 0), data, covariance=ROBUST)
    assert list(fit.to_frame().index) == names
    assert_allclose(fit.to_frame()["estimate"], data.mean(axis=0))
    for result in (fit, dm.side_by_side({"<b> & co": fit})):
        assert "<b>" not in result._repr_html_()
        for escaped in (r"sigma\_w", r"50\%", r"\textless{}b\textgreater{}", r"{[}a]\textbackslash{}"):
            assert escaped in result.to_latex()


def test_side_by_side_lines_up_different_fits(fit):
    other = dm.mle(
        lambda p, x: -((x - p["gamma"] - p["shift"]) ** 2), {"gamma": 0, "shift": 0}, noise()["x"], fixed="shift"
    )
    table = dm.side_by_side([fit, other])
    lines = {line.split()[0]: line.split()[1:] for line in str(table).splitlines() if line.strip()}
    assert lines["gamma"] == [f"{float(each.params['gamma']):.4g}" for each in (fit, other)]
    assert "(fixed)" in lines
    assert table.to_frame().loc["gamma", ("(2)", "se")] == other.se["gamma"]
