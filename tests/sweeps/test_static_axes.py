"""Sample sizes and names as axes, and the tables of a paper."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import location
from numpy.testing import assert_allclose, assert_array_equal

import darkmatter_jax as dm

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
GRID = {"n": [3, 5], "shift": [0, 10, 20], "statistic": ["mean", "max"]}


def statistic(key, point):
    return getattr(jnp, point["statistic"])(jax.random.normal(key, (point["n"],))) + point["shift"].astype(float)


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_each_run_has_its_own_size_name_and_key(chunk_size):
    result = dm.sweep(statistic, GRID, key=KEY, replications=7, chunk_size=chunk_size)
    for cell, (*point, _, value) in enumerate(result.to_frame().query("replication == 6").itertuples(index=False)):
        key = jax.random.fold_in(jax.random.fold_in(KEY, cell), 6)
        assert_allclose(value, getattr(np, point[2])(jax.random.normal(key, (point[0],))) + point[1])
    assert list(result.grid.static_columns) == ["n", "statistic"]


def test_a_table_of_points_with_mixed_labels(tmp_path):
    def scaled(key, point):
        return point["a"] * (1 if point["lags"] == "auto" else point["lags"])

    points = pd.DataFrame({"lags": ["auto", 2, "auto"], "a": [1.0, 2.0, 3.0]})
    assert dm.sweep(scaled, points, key=KEY, checkpoint=tmp_path).values[:, 0].tolist() == [1, 4, 3]
    assert dm.load_sweep(tmp_path).to_frame()["lags"].tolist() == ["auto", 2, "auto"]


def test_an_output_that_some_cells_lack_is_nan_there():
    def outputs(key, point):
        return {"both": 1, "first": True} if point["kind"] == "first" else {"both": 2.5}

    values = dm.sweep(outputs, {"kind": ["first", "second"]}, key=KEY).values
    assert_array_equal([values["both"][:, 0], values["first"][:, 0]], [[1, 2.5], [1, np.nan]])


@pytest.mark.parametrize(
    ("fn", "grid", "message"),
    [
        (lambda key, p: jnp.zeros(p["n"]).sum(), {"n": [1.0, 2.0]}, "floats is always traced"),
        (lambda key, p: jnp.zeros(p["n"]).sum(), {"n": range(101)}, "up to 100"),
        (lambda key, p: jnp.zeros(p["n"]), {"n": [1, 2]}, "different shapes"),
        (lambda key, p: jnp.zeros(p["n"]).sum() + p["m"], {"n": [1, 2]}, "Unknown parameter 'm'"),
    ],
)
def test_bad_input(fn, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dm.sweep(fn, grid, key=KEY)


def test_fits_of_several_sizes_keep_their_coverage_when_loaded(tmp_path):
    def study(key, point):
        x = jax.random.normal(key, (point["n"],))
        return {"fit": dm.gmm(location, {"m": 0.0}, x, "one-step", dm.Robust())}

    result = dm.sweep(study, {"n": [12, 40]}, key=KEY, replications=500, checkpoint=tmp_path)
    assert_allclose(result.values["fit"].params["m"].std(axis=1), [12**-0.5, 40**-0.5], rtol=0.1)
    for level in (0.95, 0.6):
        summary = result.summary({"m": 0.0}, level)
        coverage = summary.query("measure == 'coverage'")
        assert coverage["n"].tolist() == [12, 40]
        assert np.all(np.abs(coverage["estimate"] - level) < 3 * coverage["error"])
        pd.testing.assert_frame_equal(dm.load_sweep(tmp_path).summary({"m": 0.0}, level), summary)
    assert r"fit.m coverage" in pickle.loads(pickle.dumps(dm.load_sweep(tmp_path))).to_latex({"m": 0.0})


def test_a_summary_as_a_latex_table():
    def outputs(key, point):
        return {"x_1": point["a"] + jax.random.normal(key), "other": 1.0}

    result = dm.sweep(outputs, {"a": [0.5, 2.0], "name": ["50%"], "error": [1.0]}, key=KEY, replications=100)
    draws = result.values["x_1"][1].ravel()
    lines = [" ".join(line.split()) for line in result.to_latex(lambda at: {"x_1": at["a"]}).splitlines()]
    assert r"a & x\_1 bias \\" in lines
    assert any(line.replace("$", "").startswith(f"2 & {draws.mean() - 2:.2f}") for line in lines)
    assert "other mean & $x$ mean" in " ".join(
        result.to_latex(quantities=["other", "x_1"], symbols={"x_1": "$x$"}).split()
    )
    with pytest.raises(ValueError, match="Did you mean 'x_1'"):
        result.to_latex(quantities=["x1"])
