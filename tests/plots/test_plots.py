"""The figures show the numbers that they claim to."""

import io
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from helpers import AT_ZERO, noise, run_python, two_signals
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import plots

KEY = jax.random.key(0)
NAMES = [r"$\nonsense_$", "b_1", "c"]
UNITS = np.array([1e-3, 1e3, 1.0])
BASELINE = np.array([[1, 0.3, 0.2], [0.3, 1, 0], [0.2, 0, 1]]) * np.outer(UNITS, UNITS)
PRICE = np.array([200, 300, 0.0]) * UNITS
FULL = BASELINE + np.outer(PRICE, PRICE)


@pytest.fixture
def ax():
    """Axes that pyplot does not know of, so that no window opens and none needs closing."""
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def result():
    return dm.fragility_from_information(BASELINE, FULL, names=NAMES)


@pytest.fixture(scope="module")
def sweep():
    def cell(key, point):
        # A failed run's number is finite and wrong, so only its status can keep it off the map.
        failed = (point["y"] == 3) | ((point["y"] == 2) & (jax.random.uniform(key) < 0.5))
        value = jnp.where(failed, 7.0, point[NAMES[0]] * point["y"])
        return {"worst_case": value, "other": -value, "status": jnp.int32(failed * dm.Status.NOT_FINITE)}

    return dm.sweep(cell, {NAMES[0]: [100, 1, 10, 1000], "one": [0], "y": [3, 1, 2]}, key=KEY, replications=20)


def posterior(draws, names=NAMES[:2], **more):
    return SimpleNamespace(flat_draws=draws.reshape(2, -1, len(names)), names=tuple(names), **more)


def legend(ax):
    return " | ".join(text.get_text() for text in ax.get_legend().get_texts())


def test_bars_end_at_the_result_s_numbers(ax):
    result = dm.fragility(two_signals(), AT_ZERO, noise(), dm.Robust())
    assert plots.fragility(result, ax=ax) is ax
    assert_allclose([bar.get_x() + bar.get_width() for bar in ax.patches], [result.worst_case] * 2 + [1])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["worst case", "theta", "y"]
    assert ax.get_xscale() == "linear"
    with pytest.raises(ValueError, match="needs two parameters"):
        plots.ellipses(result)


def test_bars_that_are_left_out_are_the_least_fragile_and_are_counted(result, ax):
    plots.fragility(result, most=1, ax=ax)
    assert ax.get_yticklabels()[1].get_text() == max(result.by_parameter, key=result.by_parameter.get)
    assert "Each parameter alone (highest 1 of 3)" in [text.get_text() for text in ax.texts]
    assert ax.get_xscale() == "log"


def test_ellipses_are_marginal_confidence_regions_in_any_units(result, ax):
    params, pair = {"c": 0.0, "b_1": 0.5, NAMES[0]: 900.0}, np.ix_([1, 0], [1, 0])
    assert plots.ellipses(result, params, NAMES[1::-1], rows=50, level=0.9, ax=ax) is ax
    for patch, information in zip(ax.patches, (BASELINE, FULL), strict=True):
        offsets, covariance = patch.get_xy() - [0.5, 900], np.linalg.inv(information)[pair] / 50
        assert_allclose(np.sum(offsets.T * np.linalg.solve(covariance, offsets.T), 0), stats.chi2(2).ppf(0.9), 1e-6)
    move = ax.lines[0].get_xydata()[-1] - [0.5, 900]
    assert_allclose(move[0] / move[1], result.move["b_1"] / result.move[NAMES[0]], rtol=1e-6)
    assert legend(ax).endswith(f"fragility {result.worst_case:,.0f}")


def test_a_pair_that_misses_the_worst_case_says_so(result, ax):
    plots.ellipses(result, parameters=NAMES[1:], rows=50, ax=ax)
    assert f"({result.worst_case:,.0f} overall)" in legend(ax)
    assert ax.get_xlabel() == "change in b_1"


def test_a_narrow_posterior_keeps_its_density_and_is_magnified(rng, ax):
    draws = rng.normal(size=(40_000, 2))
    wide, narrow = posterior(draws), posterior(draws * [1e-3, 1] + [0.5, 0], NAMES[1::-1])
    assert plots.posteriors(wide, narrow, "b_1", ax=ax) is ax
    for patch, law in zip(ax.patches, (stats.norm(), stats.norm(0.5, 1e-3)), strict=True):
        density, edges, _ = patch.get_data()
        assert_allclose(density * np.diff(edges), np.diff(law.cdf(edges)), atol=0.004)
    assert ax.get_yscale() == "log"
    assert np.ptp(ax.child_axes[0].get_xlim()) < 0.01


def test_the_worst_direction_of_two_posteriors(result, rng, ax):
    shocks = np.linalg.qr((draws := rng.normal(size=(500, 3))) - draws.mean(0)).Q
    wide, narrow = (posterior(shocks @ np.linalg.inv(np.linalg.cholesky(each)), NAMES) for each in (BASELINE, FULL))
    plots.posteriors(wide, narrow, NAMES[:2], worst_direction=True, ax=ax)
    move = np.diff(ax.lines[0].get_xydata()[[0, -1]], axis=0)[0]
    assert_allclose(move[0] / move[1], result.move[NAMES[0]] / result.move["b_1"], rtol=1e-6)
    assert legend(ax).endswith(f"about {round(float(result.worst_case), -4):,.0f}")
    assert_allclose(ax.collections[1].get_offsets(), narrow.flat_draws.reshape(-1, 3)[:, :2])


def test_a_map_sorts_its_axes_and_shows_no_failed_run(sweep, ax):
    assert plots.fragility_map(sweep, levels=[10, 100], ax=ax) is ax
    surface = ax.collections[0].get_array()
    assert_allclose(surface.filled(np.nan), np.outer([1, 2, np.nan], [1, 10, 100, 1000]))
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_xlabel()) == ("log", "linear", NAMES[0])
    assert legend(ax) == "no result | some runs failed"
    assert_allclose(ax.collections[2].get_offsets(), [[1, 2], [10, 2], [100, 2], [1000, 2]])
    assert_allclose(np.exp(next(each for each in ax.collections if isinstance(each, ContourSet)).levels), [10, 100])


def test_outcomes_are_drawn_against_the_law_and_failures_are_counted(rng, ax):
    draws = np.append(5 + 4 * rng.chisquare(1, 98), [np.inf, np.inf, np.nan])
    assert plots.limit_law(draws[None], dm.limits.overfitting([5.0]), ax=ax) is ax
    (x, share), (points, limit) = (line.get_data() for line in ax.lines)
    shown = (x > ax.get_xlim()[0]) & (x < ax.get_xlim()[1])
    assert_allclose(share[shown], [np.sum(draws <= value) / 100 for value in x[shown]])
    assert share[shown].max() <= 0.98
    assert_allclose(limit, stats.chi2(1, loc=5, scale=4).cdf(points), atol=1e-8)
    assert "100 runs (1 more failed)" in legend(ax)


def test_names_stay_text_and_settings_stay_as_they_were(result, sweep, rng):
    draws, panels = posterior(rng.normal(size=(100, 2))), Figure().subplots(5)
    settings = matplotlib.rcParams.copy()
    plots.fragility(result, ax=panels[0])
    plots.ellipses(result, rows=9, ax=panels[1])
    plots.posteriors(draws, draws, ax=panels[2])
    plots.fragility_map(sweep, ax=panels[3])
    plots.limit_law([5.0, 6], dm.limits.overfitting([5.0]), label=NAMES[0], ax=panels[4])
    assert matplotlib.rcParams.copy() == settings
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        panels[0].figure.savefig(page := io.StringIO(), format="svg")
    assert page.getvalue().count(f"{NAMES[0]}</text>") == 5


def test_a_symbol_is_drawn_as_mathematics_and_other_names_as_text(result, ax):
    plots.fragility(result, symbols={NAMES[0]: r"$\rho$"}, ax=ax)
    assert {label.get_text() for label in ax.get_yticklabels() if label.get_parse_math()} == {r"$\rho$"}


def test_bad_input_is_refused_before_anything_is_drawn(result, sweep, rng, ax):
    good, law = posterior(rng.normal(size=(20, 2))), dm.limits.overfitting([5.0])
    three = posterior(rng.normal(size=(20, 3)), NAMES)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), result)
    failed = jax.tree.map(lambda leaf: np.int32(dm.Status.NOT_FINITE) if leaf is result.status else leaf, result)
    line = dm.Sweep(None, None, type(sweep.grid)((np.arange(3.0),), ("x",), True), 1)
    for plot, arguments, message in [
        (plots.fragility, [batch], "batch"),
        (plots.fragility, [failed], r"failed \(NOT_FINITE\)"),
        (plots.fragility, [sweep], "what dm.fragility returns"),
        (plots.ellipses, [batch], "batch"),
        (plots.ellipses, [result], "`rows`"),
        (plots.ellipses, [result, None, ["b1", "c"]], "Did you mean 'b_1'"),
        (plots.ellipses, [result, None, ["c", "c"]], "two different"),
        (plots.posteriors, [good, result], "must be a posterior"),
        (plots.posteriors, [three, three, three.names], "Give `parameters`"),
        (plots.posteriors, [good, three, "c"], "Unknown shared parameter"),
        (plots.posteriors, [good, posterior(good.flat_draws * np.nan)], "missing"),
        (plots.posteriors, [good, posterior(good.flat_draws * 0)], "do not vary"),
        (plots.posteriors, [good, posterior(good.flat_draws, status=dm.Status.INFEASIBLE)], "INFEASIBLE"),
        (plots.posteriors, [good, SimpleNamespace(flat_draws=good.flat_draws[None], names=good.names)], "batch"),
        (plots.fragility_map, [sweep, "worstcase"], "Did you mean 'worst_case'"),
        (plots.fragility_map, [line], "two axes"),
        (plots.limit_law, [np.ones((2, 9)), law], "pool"),
        (plots.limit_law, [np.full(9, np.nan), law], "finite"),
        (plots.limit_law, [np.ones(9), jax.tree.map(lambda leaf: np.stack([leaf, leaf]), law)], "batch"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            plot(*arguments, ax=ax)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(plots.fragility)(result)
    assert not ax.has_data()


def test_matplotlib_is_loaded_late_and_its_absence_gets_a_hint(result, monkeypatch):
    assert run_python("import sys, darkmatter_jax.plots; print('matplotlib' in sys.modules)").strip() == "False"
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'^[^\n]*pip install "\.\[plots\]"[^\n]*$'):
        plots.fragility(result)


def test_a_map_names_the_measure_in_words_and_refuses_an_axis_of_text(sweep, ax):
    plots.fragility_map(sweep, ax=ax)
    assert ax.figure.axes[1].get_ylabel() == "worst case λ₁, median of 20 runs"
    columns = (np.array(["a", "b"], object), np.arange(3))
    with pytest.raises(ValueError, match="'kind' cannot be drawn"):
        plots.fragility_map(dm.Sweep(None, None, type(sweep.grid)(columns, ("kind", "n"), True), 1))


@pytest.mark.slow
def test_the_disaster_map_shows_the_measure_the_region_and_the_curve_with_its_labels_apart():
    economy = dm.models.RareDisaster()
    data = economy.simulate(KEY, 100)
    p = np.geomspace(0.001, 0.2, 60)
    xi = np.linspace(3.05, 12, 60)
    ax = Figure(layout="constrained").add_subplot()
    plots.disaster_map(economy, data, premium=0.06, p=p, xi=xi, levels=np.geomspace(2, 2**14, 14), ax=ax)
    assert_allclose(ax.collections[0].get_array()[9, 40], economy.replace(p=p[40], xi=xi[9]).fragility().worst_case)
    on_region, on_curve = (
        economy.replace(p=at[0], xi=at[1]) for at in (line.get_xydata()[-50] for line in ax.lines[:2])
    )
    assert_allclose(on_region.baseline_test(data).pvalue, 0.05, rtol=0.02)
    assert_allclose(on_curve.prices().equity_premium, 0.06)
    ax.figure.savefig(io.BytesIO(), format="png")
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) > 5
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.slow
def test_a_fit_centres_the_ellipses(ax):
    model = dm.Model(lambda p, d: d[:, :2] - p, lambda p, d: d[:, 2] - p.sum())
    data = np.random.default_rng(0).normal(size=(50, 3))
    fit = dm.gmm(model, np.zeros(2), data, "one-step", dm.Robust(), errors="textbook")
    plots.ellipses(dm.fragility_from_information(np.eye(2), 2 * np.eye(2), names=fit.names), fit, rows=50, ax=ax)
    assert_allclose(ax.patches[0].get_xy()[:720].mean(axis=0), fit.params)
