"""Simulated models against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import darkmatter_jax as dm

pytestmark = pytest.mark.slow

ROWS = 100
SAMPLES = 2048
TARGETS = dm.Targets({"x": 0.3, "y": 2.9}, rows=ROWS)
START = {"theta": 0.0, "c": 2.0}


def curved(key, p, n):
    """The worst case is 1 + (c exp(θ))²."""
    shocks = jax.random.normal(key, (2, n))
    return {"x": p["theta"] + shocks[0], "y": p["c"] * jnp.exp(p["theta"]) + shocks[1]}


def events(key, p, n):
    """The worst case is 1 + 900 p (1 − p), and automatic differentiation sees no slope in the baseline."""
    first, second = jax.random.split(key)
    return {"x": jax.random.uniform(first, (n,)) < p["p"], "y": 30 * p["p"] + jax.random.normal(second, (n,))}


def of_means(simulate=curved, **options):
    options = {"fixed": "c" if simulate is curved else (), "samples": SAMPLES} | options
    return dm.SimulatedModel(simulate, lambda d: {"x": d["x"].mean()}, lambda d: {"y": d["y"].mean()}, **options)


def exact_fit(x=0.3, y=2.9, weight=1.0):
    return optimize.brentq(lambda t: (x - t) + weight * (y - 2 * np.exp(t)) * 2 * np.exp(t), -1, 1)


def assert_near(result, truth):
    assert 0 < result.monte_carlo_error < 0.1 * truth
    assert abs(result.worst_case - truth) < 4 * result.monte_carlo_error


def test_a_fit_and_its_measure_match_the_closed_form():
    fit = dm.gmm(of_means(), START, TARGETS)
    worst_case = 1 + 4 * np.exp(2 * exact_fit())
    assert_allclose(fit.params["theta"], exact_fit(), atol=0.004)
    assert_allclose(fit.se["theta"], (ROWS * worst_case) ** -0.5, rtol=0.05)
    result = dm.fragility(of_means(), fit, TARGETS)
    assert_near(result, worst_case)
    assert_allclose(result.j_test.statistic, fit.j_test.statistic, rtol=1e-5)
    assert "Monte Carlo s.e." in result.to_latex(notes=False)
    assert "Monte Carlo s.e." in dm.side_by_side([result]).to_latex(notes=False)


def test_a_discrete_draw_keeps_its_slope():
    assert_near(dm.fragility(of_means(events), {"p": 0.1}, TARGETS), 82)


def test_data_give_the_same_answer_as_their_targets(rng):
    frame = pd.DataFrame({"x": rng.normal(size=ROWS), "y": 2 + rng.normal(size=ROWS), "unread": np.nan})
    targets = dm.Targets(frame[["y", "x"]].mean(), rows=ROWS)
    found, expected = (dm.fragility(of_means(), START, data).s_test.statistic for data in (frame, targets))
    assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dm.gmm(of_means(), START, dm.Targets({"x": 0.3, "z": 1.0}, ROWS)), "lack 'y'.*no statistic 'z'"),
        (lambda: dm.Targets({"x": np.nan}, ROWS), "'x' is missing"),
        (lambda: dm.Targets({"x": 0.3, "y": 1.0}, ROWS, cov=[0.1, 0.2]), "np.diag"),
        (lambda: dm.Targets({"x": 0.3, "y": 1.0}, ROWS, cov=np.ones((2, 2))), "singular"),
        (lambda: dm.gmm(of_means(), START, {"x": 0.3, "y": 2.9}), "dm.Targets"),
        (lambda: dm.gmm(of_means(), START, {"x": [0.3, np.nan], "y": [1.0, 2.0]}), "'x' has a missing"),
        (lambda: dm.gmm(of_means(), START, TARGETS, covariance=dm.HAC()), "takes no `covariance`"),
        (lambda: dm.gmm(of_means(), START, TARGETS, "cue"), "iterated"),
        (lambda: dm.gel(of_means(), START, TARGETS), "one row per period"),
        (lambda: dm.fragility(of_means(samples=4), START, TARGETS), "Raise `samples`"),
        (lambda: of_means(3), "simulate"),
    ],
)
def test_bad_input_is_refused_by_name(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


def test_shocks_from_another_generator_are_refused(rng):
    def mixed(key, p, n):
        return {"x": p["theta"] + rng.normal(size=n), "y": p["theta"] + jax.random.normal(key, (n,))}

    for simulate in (mixed, lambda key, p, n: curved(jax.random.key(0), p, n)):
        with pytest.raises(ValueError, match="from the key"):
            dm.fragility(of_means(simulate), START, TARGETS)


def test_the_table_has_the_normal_law_of_a_mean():
    table = dm.statistics_table(of_means(), START, TARGETS)
    assert_allclose([table.mean["y"], table.quantile(0.95)["y"]], [2, 2.1645], atol=0.015)
    assert_allclose([table.t_ratio["x"], table.t_ratio["y"]], [3, 9], rtol=0.06)
    assert list(table.to_frame()["role"]) == ["baseline", "restriction"]
    assert "95%" in str(table)
    assert "data" not in str(dm.statistics_table(of_means(), START, rows=ROWS)).splitlines()[2]


@pytest.mark.parametrize(("method", "weight"), [("iterated", 0.25), ("two-step", 0.25), ("one-step", 1.0)])
def test_each_method_reaches_its_own_minimum(method, weight):
    targets = dm.Targets({"y": 2.9, "x": 0.3}, ROWS, cov=np.diag([0.04, 0.01]))
    fit = dm.gmm(of_means(), START | {"theta": -3.0}, targets, method, weight=np.eye(2))
    assert_allclose(fit.params["theta"], exact_fit(weight=weight), atol=0.004)
    least = exact_fit()
    assert_allclose(fit.distance, np.hypot(0.3 - least, 2.9 - 2 * np.exp(least)), atol=0.01)


def test_a_bound_holds_and_many_starts_agree():
    fit = dm.gmm(of_means(), START, TARGETS, bounds={"theta": (None, 0.2)})
    assert fit.params["theta"] == 0.2
    assert fit.on_bound.all()
    minima = dm.multistart(dm.gmm, of_means(), {"theta": np.array([-2.0, 0.0, 3.0]), "c": 2.0}, TARGETS)
    assert minima.counts == [3]


def test_a_fit_through_discrete_draws():
    fit = dm.gmm(of_means(events), {"p": 0.4}, dm.Targets({"x": 0.12, "y": 3.0}, ROWS))
    assert_allclose(fit.params["p"], 0.1 + 0.02 / 82, atol=3e-4)
    alone = dm.gmm(of_means(events).baseline_alone, {"p": 0.4}, dm.Targets({"x": 0.12, "y": 3.0}, ROWS))
    assert_allclose([alone.params["p"], alone.se["p"]], [0.12, (0.12 * 0.88 / ROWS) ** 0.5], rtol=0.06)


def test_the_tests_and_the_confidence_set():
    fit = dm.gmm(of_means(), START, TARGETS)
    assert_allclose(dm.c_test(of_means(), START, TARGETS).statistic, fit.j_test.statistic, rtol=1e-6)
    assert_allclose(dm.s_test(of_means(), fit, TARGETS).statistic, fit.j_test.statistic, rtol=1e-5)
    assert dm.k_test(of_means(), fit, TARGETS).statistic < 1e-6
    grid = np.linspace(0.2, 0.5, 7)
    found = dm.confidence_set(of_means(), {"theta": grid, "c": 2.0}, TARGETS)
    assert_allclose(found.statistics, ROWS * ((0.3 - grid) ** 2 + (2.9 - 2 * np.exp(grid)) ** 2), rtol=0.15, atol=0.1)


def test_the_interval_follows_the_error_in_the_estimate():
    model = of_means(samples=2**15)
    fit = dm.gmm(model, START, TARGETS)
    interval = dm.fragility_interval(model, fit, TARGETS)
    ends = 1 + 4 * np.exp(2 * (fit.params["theta"] + stats.norm.ppf([0.025, 0.975]) * fit.se["theta"]))
    assert_allclose([interval.low, interval.high], ends, rtol=0.04)


def test_the_interval_at_a_calibration_covers_the_noise_in_the_slopes():
    def simulate(key, p, n):
        shocks = jax.random.normal(key, (3, n))
        return {"x": p["theta"] * (1 + 30 * shocks[0]) + shocks[1], "y": 10 * p["theta"] + shocks[2]}

    def interval(seed):
        statistics = (lambda d: {"x": d["x"].mean()}), (lambda d: {"y": d["y"].mean()})
        model = dm.SimulatedModel(simulate, *statistics, samples=4096, key=jax.random.key(seed))
        found = dm.fragility_interval(model, {"theta": 0.0}, TARGETS, estimated=False)
        return found.low < 101 < found.high

    assert sum(map(interval, range(40))) >= 35


def test_gradients_of_the_measure_and_of_a_fit():
    smooth = jax.grad(lambda p: dm.fragility(of_means(), p, TARGETS).worst_case)(START)
    assert_allclose([smooth["theta"], smooth["c"]], [8, 4], rtol=0.12)
    rough = jax.grad(lambda p: dm.fragility(of_means(events, samples=2**15), {"p": p}, TARGETS).worst_case)(0.1)
    assert_allclose(rough, 720, rtol=0.25)

    def estimate(y, c):
        return dm.gmm(of_means(), START | {"c": c}, dm.Targets({"x": 0.0, "y": y}, ROWS)).params["theta"]

    differences = (
        np.array([estimate(4.01, 2.0) - estimate(3.99, 2.0), estimate(4.0, 2.01) - estimate(4.0, 1.99)]) / 0.02
    )
    assert_allclose(jax.grad(estimate, (0, 1))(4.0, 2.0), differences, rtol=1e-3)


@pytest.mark.parametrize(("simulate", "params"), [(curved, START), (events, {"p": 0.1})])
def test_jit_and_sweep_agree_with_direct_calls(simulate, params):
    model = of_means(simulate, samples=300)

    def study(key, point):
        data = simulate(key, params, ROWS)
        fit = dm.gmm(model, params, data)
        return jnp.stack([fit.values[0], dm.fragility(model, fit, data).worst_case])

    key = jax.random.key(1)
    assert_allclose(jax.jit(study)(key, None), study(key, None), rtol=1e-6)
    values = dm.sweep(study, {"unused": [0.0]}, key=key, replications=8).values
    assert np.isfinite(values).all()


def test_standard_errors_include_the_noise_of_few_samples():
    targets = dm.Targets({"x": 0.0, "y": 2.0}, ROWS, cov=np.eye(2) / ROWS)

    def fit(key):
        fitted = dm.gmm(of_means(samples=4, key=key), START, targets)
        return fitted.se["theta"] ** 2

    variances = jax.vmap(fit)(jax.random.split(jax.random.key(0), 200))
    assert_allclose(variances.mean(), 1.25 / (5 * ROWS), rtol=0.06)


def test_a_baseline_that_is_only_noise_is_called_so():
    def unrelated(key, p, n):
        shocks = jax.random.normal(key, (2, n))
        return {"x": p["scale"] * shocks[0], "y": p["scale"] + shocks[1]}

    assert "NOISE swamps" in str(dm.fragility(of_means(unrelated), {"scale": 1.0}, TARGETS))
    assert "NOISE" not in str(dm.fragility(of_means(), START, TARGETS))


def test_failures_name_their_cause():
    def rooted(key, p, n):
        return curved(key, p | {"theta": jnp.sqrt(p["theta"])}, n)

    with pytest.raises(ValueError, match=r"'x', 'y' are not finite in .* 2,048"):
        dm.gmm(of_means(rooted, fixed="c"), START | {"theta": -1.0}, TARGETS)
    with pytest.raises(dm.EstimationError, match="edge of the valid"):
        dm.gmm(of_means(rooted, fixed="c"), START | {"theta": 1.0}, dm.Targets({"x": -1.0, "y": 1.0}, ROWS))
    with pytest.raises(dm.EstimationError, match="'spare'"):
        dm.gmm(of_means(), START | {"spare": 1.0}, TARGETS)
    constant = dm.SimulatedModel(
        curved, lambda d: {"x": d["x"].mean()}, lambda d: {"one": 0 * d["y"][0] + 1}, fixed="c"
    )
    with pytest.raises(ValueError, match="'one' are redundant"):
        dm.fragility(constant, START, dm.Targets({"x": 0.3, "one": 1.0}, ROWS))
    failed = jax.jit(lambda p: dm.fragility(of_means(rooted, fixed="c"), p, TARGETS))(START | {"theta": -1.0})
    assert failed.status == dm.Status.NOT_FINITE


def test_the_rare_disaster_economy_has_its_population_figure():
    economy = dm.models.RareDisaster()
    known = economy.params

    def simulate(key, p, n):
        return economy.replace(**p).simulate(key, n)

    def means(moments):
        return lambda d: {name: column.mean() for name, column in moments(known, d).items()}

    parts = economy.model
    model = dm.SimulatedModel(simulate, means(parts.baseline), means(parts.restrictions), fixed=parts.fixed)
    result = dm.fragility(model, known, economy.simulate(jax.random.key(0), 200))
    assert_near(result, economy.fragility().worst_case)
