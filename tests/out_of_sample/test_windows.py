"""Each window equals a fit on its own rows, and sees no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import AT_ZERO, ar1, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm

ROBUST = dm.Robust()
CHEAP = {"covariance": ROBUST, "method": "one-step", "errors": "textbook"}
X = 5 + ar1(np.random.default_rng(1), 60, 0.5)
QUARTERS = pd.period_range("1990Q1", periods=60, freq="Q")


def logs(p, d):
    return {"mean": jnp.log(d["x"]) - p["m"]}


def lagged(p, d):
    error = d["x"][2:] - p["a"] - p["b"] * d["x"][1:-1]
    return {"level": error, "first": error * d["x"][1:-1], "second": error * d["x"][:-2]}


def demeaned(p, d):
    # At a start of zero the mean drops out.
    return {"m": d["x"] - p["m"] * jnp.mean(d["x"])}


def filtered(p, d):
    level = jax.lax.scan(lambda last, x: (0.9 * last + 0.1 * x,) * 2, d["x"][0], d["x"])[1]
    return {"m": d["x"] - p["m"] * level}


def slices(values, size, step, expanding):
    return [values[0 if expanding else stop - size : stop] for stop in range(size, len(values) + 1, step)]


@pytest.mark.slow
@pytest.mark.parametrize("expanding", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_window_that_fails_is_marked_and_its_rows_reach_no_other(expanding):
    frame = pd.DataFrame({"x": np.where(np.arange(60) == 45, -1, X), "note": "text"}, QUARTERS)
    found = dm.windows(logs, {"m": 0.0}, frame, 10, 10, expanding, **CHEAP)
    with np.errstate(invalid="ignore"):
        parts = [np.log(part) for part in slices(frame["x"].to_numpy(), 10, 10, expanding)]
    table = found.to_frame()
    assert table.index.equals(QUARTERS[9::10])
    assert_allclose(table["params.m"], [part.mean() for part in parts])
    assert_allclose(table["se.m"], [part.std() / len(part) ** 0.5 for part in parts])
    assert list(table["status"]) == ["NOT_FINITE" if np.isnan(part).any() else "OK" for part in parts]
    assert "of the 6 failed (NOT_FINITE)" in str(found)
    assert f"Rows: {len(parts[1])}." in str(found[1].fit)
    assert found.fragility is None

    dated = pl.DataFrame({"date": QUARTERS.start_time.to_numpy(), "x": X})
    assert dm.windows(logs, {"m": 0.0}, dated, 10, 10, expanding, **CHEAP).dates[0] == QUARTERS[9].start_time
    assert list(dm.windows(logs, {"m": 0.0}, {"x": X}, 10, 10, expanding, **CHEAP).dates[:2]) == [9, 19]
    with pytest.raises(dm.EstimationError, match="No window"):
        dm.windows(logs, {"m": 0.0}, {"x": -X}, 10, 10, expanding, **CHEAP)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expanding", "options"),
    [
        (False, {"method": "two-step", "weight": np.diag([1.0, 2, 3]), "clusters": True}),
        (True, {"method": "cue", "clusters": True}),
        (True, {"bounds": {"b": (None, 0.3)}}),
    ],
)
def test_windows_with_lags_equal_fits_on_their_slices(expanding, options):
    def chosen(rows):
        clusters = {"covariance": dm.Clustered(rows[2:] // 3)} if "clusters" in options else {}
        return {name: value for name, value in options.items() if name != "clusters"} | clusters

    start = {"a": 1.0, "b": 0.0}
    found = dm.windows(lagged, start, {"x": X}, 40, 7, expanding, **chosen(np.arange(60)))
    rows = slices(np.arange(60), 40, 7, expanding)[1]
    fit = dm.gmm(lagged, start, {"x": X[rows]}, **chosen(rows))
    assert_allclose(found[1].fit.to_frame().iloc[:, :4], fit.to_frame().iloc[:, :4], rtol=1e-5)
    assert_allclose(found.fits.j_test.pvalue[1], fit.j_test.pvalue, rtol=1e-5)
    assert found[1].fit.conventions == fit.conventions


@pytest.mark.slow
def test_a_model_s_measure_and_interval_are_those_of_the_slice():
    found = dm.windows(two_signals(), AT_ZERO, noise(), 60, 30, expanding=True, covariance=ROBUST, level=0.9)
    part = {name: column[:90] for name, column in noise().items()}
    fit = dm.gmm(two_signals(), AT_ZERO, part, covariance=ROBUST)
    interval = dm.fragility_interval(two_signals(), fit, part, level=0.9)
    row = found.to_frame().loc[89, ["interval.low", "worst_case", "interval.high"]]
    assert_allclose(row.astype(float), [interval.low, interval.estimate, interval.high], rtol=1e-6)
    assert str(found[1].fragility) == str(interval.fragility)
    assert "its 90% low" in str(found)


@pytest.mark.slow
def test_a_rolling_window_has_its_own_mean_and_an_expanding_one_its_own_filter():
    assert_allclose(dm.windows(demeaned, {"m": 0.0}, {"x": X}, 20, 20, **CHEAP).fits.params["m"], 1)
    found = dm.windows(filtered, {"m": 0.0}, {"x": X}, 20, 20, expanding=True, **CHEAP)
    level = pd.Series(X).ewm(alpha=0.1, adjust=False).mean()
    assert_allclose(found.fits.params["m"], [X[:stop].sum() / level[:stop].sum() for stop in (20, 40, 60)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moments", "data", "expanding"),
    [
        (demeaned, {"x": X}, True),
        (lambda p, d: {"m": d["x"] - p["m"] * jnp.linspace(0, 1, len(d["x"]))}, {"x": X}, True),
        (
            lambda p, d: {"m": d["x"] - p["m"] - (d["late"] * jnp.median(d["x"]))},
            {"x": X, "late": np.arange(60) > 25},
            True,
        ),
        (lambda p, _: filtered(p, {"x": jnp.asarray(X)}), None, False),
    ],
    ids=["mean", "length", "in later windows only", "closed over"],
)
def test_moments_that_read_other_rows_are_refused(moments, data, expanding):
    with pytest.raises(ValueError, match="'m' depend on the rows outside"):
        dm.windows(moments, {"m": 0.0}, data, 20, 20, expanding, **CHEAP)


@pytest.mark.slow
def test_under_a_trace_such_moments_get_a_status():
    found = jax.jit(lambda x: dm.windows(demeaned, {"m": 0.0}, {"x": x}, 20, 20, True, **CHEAP))(X)
    assert (found.status == dm.Status.INVALID_INPUT).all()
    assert np.isnan(found.fits.params["m"]).all()


@pytest.mark.slow
def test_series_that_are_closed_over_are_windowed_too():
    found = dm.windows(lambda p, d: {"m": d["x"] - p["m"] * X**2}, {"m": 0.0}, {"x": X}, 20, 20, **CHEAP)
    assert_allclose(found.fits.params["m"], [part.sum() / (part**2).sum() for part in X.reshape(3, 20)])


@pytest.mark.slow
def test_a_window_s_derivative_is_zero_in_later_rows():
    def first(x):
        return dm.windows(logs, {"m": 0.0}, {"x": x}, 20, 20, True, **CHEAP).fits.params["m"][0]

    assert_allclose(jax.grad(first)(X), np.where(np.arange(60) < 20, 1 / (20 * X), 0), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 61}, "only 60 rows"),
        ({"size": 5}, "at least 6 rows"),
        ({"size": 20.5}, "whole number"),
        ({"size": 20, "step": 0}, "`step`"),
        ({"size": 20, "expanding": "no"}, "True or False"),
        ({"size": 20, "metod": "cue"}, "Did you mean 'method'"),
        ({"size": 20, "feature": lambda p: p["a"]}, "dm.Model"),
    ],
)
def test_bad_windows_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.windows(lagged, {"a": 1.0, "b": 0.0}, {"x": X}, covariance=ROBUST, **options)


@pytest.mark.slow
def test_a_long_batch_too_is_unharmed_by_a_later_nan():
    x = np.append(np.linspace(1, 2, 1499), -1)
    found = dm.windows(logs, {"m": 0.0}, {"x": x}, 10, expanding=True, **CHEAP)
    assert_allclose(found.fits.params["m"][:-1], (np.log(x[:-1]).cumsum() / np.arange(1, 1500))[9:])
    assert found.status[-1] == dm.Status.NOT_FINITE
