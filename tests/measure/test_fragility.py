import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import AT_ZERO, central_difference, noise, run_python, two_signals, two_signals_worst_case
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import reference

SEEDS = st.integers(0, 2**32 - 1)
US = dm.models.us_quarterly()
PARAMS = {"mu": 0.0056, "rho": 0.2964, "sigma": 0.006953, "a": -0.00791, "gamma": 2.0}


def growth(p, d):
    e = d["dc"] - p["mu"] - p["rho"] * (d["dc_lag"] - p["mu"])
    return {"mean": e, "persistence": e * d["dc_lag"], "variance": e**2 - p["sigma"] ** 2}


def bill(p, d):
    u = d["r"] - p["a"] - p["gamma"] * (p["mu"] + p["rho"] * (d["dc_lag"] - p["mu"]))
    return {"level": u, "slope": u * d["dc_lag"], "lagged_rate": u * d["r_lag"]}


MODEL = dm.Model(growth, bill, nuisance="a", fixed="gamma")


def in_reference(**options):
    def moments(x, d):
        return np.column_stack(list(MODEL(dict(zip(PARAMS, [*x, 2.0], strict=True)), d).values()))

    return reference.fragility(moments, np.array(list(PARAMS.values()))[:4], US, 3, 1, **options)


def linear(loadings, units=1.0):
    """Four baseline moments and three restrictions, in three parameters and one nuisance parameter."""
    return dm.Model(
        baseline=lambda p, d: ((d - loadings @ p) * units)[:, :4],
        restrictions=lambda p, d: ((d - loadings @ p) * units)[:, 4:],
        nuisance=3,
    )


def random_problem(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(7, 4))
    loadings[:4, 3] = 0
    return rng, loadings, rng.normal(size=(80, 7)) @ (np.eye(7) + 0.2 * rng.normal(size=(7, 7)))


def test_matches_forty_digit_algebra_on_us_data():
    result = dm.fragility(MODEL, PARAMS, US, dm.HAC(lags=4))
    assert_allclose(result.eigenvalues, [3.9013848865449723, 1.0141232341585418, 1.0], rtol=1e-6)
    assert_allclose(result.by_restriction["slope"], 1.02662368014068, rtol=1e-6)


@pytest.mark.slow
def test_every_quantity_matches_the_reference():
    result, expected = dm.fragility(MODEL, PARAMS, US), in_reference()
    assert result.names == ("mu", "rho", "sigma")
    assert_allclose(result.eigenvalues, expected.eigenvalues, rtol=1e-9)
    for name in ("direction", "by_parameter", "by_restriction"):
        assert_allclose(list(getattr(result, name).values()), getattr(expected, name), rtol=1e-7)
    assert_allclose([result.s_test.statistic, result.s_test.pvalue], expected[-2:], rtol=1e-8)
    assert_allclose(result.s_test.chi2_pvalue, stats.chi2(6).sf(expected.s_statistic), rtol=1e-8)
    assert_allclose([result.worst_total(2), result.total], np.cumsum(expected.eigenvalues)[1:], rtol=1e-9)
    move = np.array(list(result.move.values()))
    assert_allclose(result.full_information @ move, result.worst_case * (result.baseline_information @ move), rtol=1e-7)
    kappa = np.array([0, 1, 5, 100])
    assert_allclose(result.power_bound(kappa), reference.power_bound(expected.eigenvalues[0], kappa, 2), rtol=1e-9)


@pytest.mark.slow
def test_features():
    whole = dm.fragility(MODEL, PARAMS, US)
    pair = dm.fragility(MODEL, PARAMS, US, feature=lambda p: {"a": p["sigma"] / (1 - p["rho"]), "b": p["mu"]})
    jacobian = np.array([[0, PARAMS["sigma"] / (1 - PARAMS["rho"]) ** 2, 1 / (1 - PARAMS["rho"])], [1, 0, 0]])
    expected = in_reference(feature=jacobian)
    assert_allclose(pair.eigenvalues, expected.eigenvalues, rtol=1e-9)
    assert_allclose(list(pair.by_restriction.values()), expected.by_restriction, rtol=1e-9)
    assert_allclose(pair.noncentrality_bound(3.0), 9 / whole.worst_case)
    along = dm.fragility(MODEL, PARAMS, US, feature=lambda p: sum(w * p[k] for k, w in whole.direction.items()))
    assert_allclose(along.worst_case, whole.worst_case, rtol=1e-9)


def test_the_power_bound_is_attained():
    # With unit noise, C has noncentrality b²/(1 + slope²) when the restriction is wrong by b.
    data = {"x": np.array([1.0, 1, -1, -1]), "y": np.array([1.0, -1, 1, -1])}
    result = dm.fragility(two_signals(3.0), AT_ZERO, data, dm.Robust())
    assert_allclose(result.power_bound(4.0, level=0.1), stats.ncx2(1, 16 / 10).sf(stats.chi2(1).isf(0.1)), rtol=1e-9)


@pytest.mark.slow
@given(SEEDS)
def test_units_order_and_parametrisation_change_nothing(seed):
    rng, loadings, data = random_problem(seed)
    expected = dm.fragility(linear(loadings, np.ones(7)), np.zeros(4), data)
    assert (expected.eigenvalues >= 1).all()
    assert max(expected.by_restriction.values()) <= expected.worst_case * (1 + 1e-12)
    order, change = np.append(rng.permutation(4), 4 + rng.permutation(3)), np.eye(4)
    change[:, :3] = rng.normal(size=(4, 3))
    change *= 10.0 ** rng.integers(-12, 12, size=4)
    other = linear((loadings @ change)[order], 10.0 ** rng.integers(-12, 12, size=7))
    assert_allclose(dm.fragility(other, np.zeros(4), data[:, order]).eigenvalues, expected.eigenvalues, rtol=1e-7)


@pytest.mark.parametrize("slope", [0.0, 2.0, 1e7])
def test_closed_form_from_no_dark_matter_to_very_much(slope):
    result = dm.fragility(two_signals(slope), AT_ZERO, noise(), dm.Robust())
    assert_allclose(result.worst_case, two_signals_worst_case(noise(), slope), rtol=1e-12)
    assert_allclose(result.by_restriction["y"], 1, rtol=1e-12)


def test_a_restriction_with_its_own_nuisance_parameter_does_no_work():
    model = dm.Model(
        baseline=lambda p, d: {"x": d["x"] - p["theta"]},
        restrictions=lambda p, d: {"y": d["y"] - 2 * p["theta"], "z": d["z"] - 5 * p["theta"] - p["level"]},
        nuisance="level",
    )
    result = dm.fragility(model, {"level": 0, "theta": 0}, noise() | {"z": noise(seed=1)["x"]}, dm.Robust())
    assert_allclose([result.worst_case, result.by_restriction["z"]], two_signals_worst_case(noise()), rtol=1e-12)


def test_the_s_test_is_hotelling_s():
    data = np.column_stack(list(noise().values()))
    statistic = 120 * data.mean(0) @ np.linalg.solve(np.cov(data.T, bias=True), data.mean(0))
    test = dm.fragility(two_signals(), AT_ZERO, noise(), dm.Robust()).s_test
    assert_allclose(test.pvalue, stats.f(2, 118).sf(statistic * 118 / (119 * 2)), rtol=1e-10)


@pytest.mark.slow
def test_information_and_the_measure_from_two_matrices():
    expected, robust = dm.fragility(MODEL, PARAMS, US, dm.Robust()), dm.Robust()
    baseline = dm.information(growth, {name: PARAMS[name] for name in ("sigma", "mu", "rho")}, US, robust)
    full = dm.information(MODEL, PARAMS, US, robust)
    assert full.names == ("mu", "rho", "sigma", "a")
    assert_allclose(full.matrix, full.jacobian.T @ np.linalg.solve(full.covariance.matrix, full.jacobian), rtol=1e-8)
    by_name = dm.fragility_from_information(baseline, full)
    assert_allclose(by_name.by_parameter["rho"], expected.by_parameter["rho"], rtol=1e-9)
    frames = [pd.DataFrame(np.asarray(part.matrix), part.names, part.names)[::-1] for part in (baseline, full)]
    assert_allclose(dm.fragility_from_information(*frames).eigenvalues, expected.eigenvalues, rtol=1e-9)
    theta = {name: PARAMS[name] for name in expected.names}
    bare = dm.fragility_from_information(expected.baseline_information, full.matrix, theta, lambda p: p["rho"] ** 2)
    assert_allclose(bare.worst_case, expected.by_parameter["rho"], rtol=1e-9)
    assert_allclose(jax.grad(lambda x: dm.fragility_from_information(2.0, x).worst_case)(6.0), 0.5)


@pytest.mark.parametrize(
    ("baseline", "full", "message"),
    [
        (2 * np.eye(2), np.eye(2), "swapped"),
        (-np.eye(2), np.eye(2), "change its sign"),
        ([[1, 0], [0.5, 1]], 9 * np.eye(2), "not symmetric"),
        (np.diag([1.0, 0]), np.eye(2), r"cannot identify 'params\[1\]'"),
        (np.eye(2), np.diag([1, np.nan]), "missing"),
        (np.ones((2, 3)), np.eye(2), "square"),
    ],
)
def test_bad_information_matrices_are_refused(baseline, full, message):
    with pytest.raises(ValueError, match=message):
        dm.fragility_from_information(baseline, full)


@pytest.mark.slow
def test_gradients_through_the_default_covariance():
    @jax.jit
    def summary(gamma):
        result = dm.fragility(MODEL, PARAMS | {"gamma": gamma}, US)
        tables = result.direction["rho"], result.by_parameter["mu"], result.by_restriction["level"]
        return jnp.array([result.worst_case, result.total, *tables, result.s_test.pvalue, result.power_bound(3.0)])

    assert_allclose(jax.jacrev(summary)(2.0), central_difference(summary, 2.0), rtol=1e-5)


def test_second_derivative_at_repeated_eigenvalues():
    def worst_case(slope):
        model = dm.Model(lambda p, d: d[:, :3] - p, lambda p, d: d[:, 3:] - slope * (p[0] + p[1]) - slope**2 * p[2])
        return dm.fragility(model, np.zeros(3), np.vstack([np.eye(4), -np.eye(4)]), dm.Robust()).worst_case

    assert_allclose(jax.jit(jax.hessian(worst_case))(3.0), 4 + 12 * 3.0**2, rtol=1e-9)


def test_failed_lanes_are_flagged_and_alone():
    x, y = np.random.default_rng(0).normal(size=(2, 3, 120))
    x[1, 3], y[2] = np.nan, 2 * x[2]
    # The comparison would turn the missing value into a number.
    model = dm.Model(lambda p, d: {"x": jnp.where(d["x"] > -9, d["x"], 0) - p["theta"]}, two_signals().restrictions)
    result = jax.jit(jax.vmap(lambda d: dm.fragility(model, AT_ZERO, d, dm.Robust())))({"x": x, "y": y})
    assert result.status.tolist() == [dm.Status.OK, dm.Status.NOT_FINITE, dm.Status.REDUNDANT_MOMENTS]
    assert_allclose(result.worst_case, [two_signals_worst_case({"x": x[0], "y": y[0]}), np.nan, np.nan])
    assert "REDUNDANT_MOMENTS" in str(jax.tree.map(lambda leaf: leaf[2], result))


@pytest.mark.slow
def test_two_large_batches_in_one_program_do_not_deadlock():
    assert "True" in run_python("""
import darkmatter_jax as dm, jax
model = dm.Model(lambda p, d: d[:, :8] - p, lambda p, d: d[:, 8:] - p[:4])
one = lambda d: dm.fragility(model, [0] * 8, d, dm.Robust()).worst_case
both = jax.jit(jax.vmap(lambda d: one(d[:30]) + one(d[30:])))
data = jax.random.normal(jax.random.key(0), (2000, 60, 12))
print(all((both(data) >= 2).all() for _ in range(20)))
""")


def test_a_million_rows_need_memory_in_proportion():
    model = dm.Model(lambda p, d: d[:, :12] * jnp.exp(d[:, :1] * p) - p, lambda p, d: d[:, 12:] - p[:4])
    lowered = jax.jit(lambda d: dm.fragility(model, np.zeros(12), d)).lower(jax.ShapeDtypeStruct((10**6, 16), float))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 7 * (8 * 10**6 * 16)


def test_population_fragility_from_weighted_outcomes():
    nodes = {"x": np.array([2.0, 2, -1, -1]) / np.sqrt(2), "y": np.array([1.0, -1, 1, -1])}
    result = dm.population_fragility(two_signals(), AT_ZERO, nodes, np.array([1, 1, 2, 2]) / 6)
    assert_allclose([result.worst_case, result.s_test.pvalue], [5, 1])
    assert "FAIL" in str(dm.population_fragility(two_signals(), AT_ZERO, nodes, np.full(4, 0.25)))
    with pytest.raises(ValueError, match="sum of 1"):
        dm.population_fragility(two_signals(), AT_ZERO, nodes, np.ones(4))


def test_the_report_gives_meaning_conventions_and_rejection():
    text = " ".join(str(dm.fragility(MODEL, PARAMS, US)).split())
    for phrase in ("times as much data", "REJECT", "quadratic-spectral", "Nuisance: a.", "Fixed: gamma.", "Rows: 201"):
        assert phrase in text
    assert text.index("level") < text.index("slope") < text.index("lagged_rate")
    assert "REJECT" not in str(dm.fragility(two_signals(), AT_ZERO, noise(), dm.Robust()))


def test_names_stay_text():
    model = dm.Model(lambda p, d: {"{x}": d["x"] - p["<b>"]}, lambda p, d: {"1e5": d["y"] - 2 * p["<b>"]})
    result = dm.fragility(model, {"<b>": 0.0}, noise(), dm.Robust())
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;" in result._repr_html_()
    assert "1e5" in str(result)


def test_bare_matrices_are_never_matched_to_the_wrong_parameters():
    params, full = {"rho": 0.9, "mu": 0.1}, np.diag([100.0, 2.0])

    def of_rho(params, baseline, **options):
        return dm.fragility_from_information(baseline, full, params, lambda p: p["rho"], **options).worst_case

    assert_allclose(of_rho(params, np.eye(2)), 100)
    assert_allclose(of_rho({"mu": 0.1, "rho": 0.9}, pd.DataFrame(np.eye(2), columns=["rho", "mu"])), 100)
    assert_allclose(jax.jit(lambda p: of_rho(p, np.eye(2), names=["rho", "mu"]))(params), 100)
    with pytest.raises(ValueError, match="Give `names`"):
        jax.jit(of_rho)(params, np.eye(2))


def test_measures_go_side_by_side():
    data, robust = noise(), dm.Robust()
    results = {f"slope {slope}": dm.fragility(two_signals(slope), AT_ZERO, data, robust) for slope in (2.0, 3.0)}
    table = dm.side_by_side(results)
    assert_allclose(table.to_frame().loc["worst case"], [two_signals_worst_case(data, slope) for slope in (2, 3)])
    assert table.to_latex(notes=False).endswith("\\end{tabular}")
    assert "slope 3.0: Test that" in str(table)
    with pytest.raises(TypeError, match=r"dm.Model\(fixed"):
        dm.fragility(two_signals(), AT_ZERO, data, fixed="theta")
