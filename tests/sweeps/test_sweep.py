import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import location
from numpy.testing import assert_allclose, assert_array_equal

import darkmatter_jax as dm

KEY = jax.random.key(0)
GRID = {"scale": [1.0, 10.0], "location": [0, 100, 200]}


def draw(key, point):
    return {"x": point["location"] + point["scale"] * jax.random.normal(key)}


def run(fn=draw, grid=GRID, **options):
    return dm.sweep(fn, grid, **{"key": KEY, "replications": 20} | options)


def test_each_key_follows_from_the_cell_and_the_replication():
    key = jax.random.fold_in(jax.random.fold_in(KEY, 5), 7)
    assert_allclose(run().values["x"][1, 2, 7], draw(key, {"scale": 10.0, "location": 200})["x"])


@pytest.mark.parametrize("options", [{"chunk_size": 1}, {"chunk_size": 100}, {"replications": 30_000}])
def test_division_of_the_work_changes_nothing(options):
    assert_allclose(run(**options).values["x"][..., :20], run().values["x"], rtol=1e-13)


def test_common_random_numbers():
    x = run(common_random_numbers=True).values["x"]
    assert_allclose(x[1, 2], 200 + 10 * x[0, 0])


@pytest.mark.parametrize("table", [pd.DataFrame, list])
def test_a_table_of_points(table):
    points = [{"scale": scale, "location": at} for scale in GRID["scale"] for at in GRID["location"]]
    assert_array_equal(run(grid=table(points)).values["x"], run().values["x"].reshape(6, 20))


def test_the_frame_is_tidy_and_loses_no_column():
    frame = run(
        lambda key, p: {
            "scale": -p["scale"],
            "pair": jnp.array([1, 2])[p["location"].astype(int) // 200] * jnp.ones(2),
        },
        replications=1,
    ).to_frame()
    assert list(frame) == ["scale", "location", "replication", "scale_", "pair[0]", "pair[1]"]
    assert frame.iloc[-1].tolist() == [10, 200, 0, -10, 2, 2]


def test_outputs_whose_names_collide_keep_their_columns():
    def outputs(key, point):
        return {"a.b": 1.0, "a": {"b": 2.0}, "x": jnp.array([3.0]), "x[0]": 4.0}

    frame = run(outputs, {"cell": [0]}, replications=1).to_frame()
    assert frame.iloc[0, 2:].to_dict() == {"a.b": 1, "a.b_": 2, "x[0]": 3, "x[0]_": 4}


@pytest.mark.parametrize(
    "study",
    [
        lambda key, rng: rng.normal(size=9).mean(),
        lambda key, rng: jax.random.normal(KEY),
        lambda key, rng: jax.jit(lambda key, x: 2 * x)(key, 1.0),
        lambda key, rng: rng.normal(size=9) @ jax.random.normal(key, (9,)),
        lambda key, rng: rng.normal() * jax.random.normal(key),
    ],
)
def test_replications_that_would_repeat_their_random_numbers_are_refused(study, rng):
    with pytest.raises(ValueError, match="its key"):
        run(lambda key, point: study(key, rng))


def test_a_design_with_a_seed_of_its_own_is_no_repetition():
    found = run(lambda key, p: np.random.default_rng(0).normal() * jax.random.normal(key))
    assert len(np.unique(found.values)) == found.values.size


def test_a_study_with_a_loop_of_its_own_compiles_once(no_compilation):
    def run(persistence):
        def study(key, point):
            shocks = jax.random.normal(key, (100, 2))
            _, g = jax.lax.scan(lambda last, shock: (persistence * last + shock,) * 2, jnp.zeros(2), shocks)
            return dm.tilt(g).eta, dm.long_run_covariance(g, dm.Robust()).definite

        return dm.sweep(study, {"unused": [0]}, key=jax.random.key(0), replications=4).values[0]

    first = run(jnp.full(2, 0.2))
    changed = jnp.full(2, 0.5)
    with no_compilation():
        second = run(changed)
    assert np.abs(first - second).min() > 1e-6


def test_a_changed_value_is_seen_without_compiling(no_compilation):
    outside = {"shift": 1.0}

    def shifted(key, point):
        return point["scale"] + outside["shift"] + 0 * jax.random.normal(key)

    run(shifted)
    outside["shift"] = 5.0
    with no_compilation():
        assert run(shifted, replications=999).values[0, 0, 0] == 6


@pytest.mark.slow
def test_the_summary_of_a_monte_carlo_study():
    def study(key, point):
        x = point["m"] + jnp.sqrt(point["variance"]) * jax.random.normal(key, (100, 2))
        return {"fit": dm.gmm(location, {"m": 0.0}, x, covariance=dm.Robust())}

    result = run(study, {"variance": [1.0, -1.0], "m": [3.0]}, replications=2000)
    assert result.failures == {dm.Status.NOT_FINITE: 2000}
    assert result.to_frame()["fit.status"].iloc[-1] == "NOT_FINITE"
    rows = result.summary(lambda point: {"m": point["m"]}).set_index(["variance", "quantity", "measure"]).sort_index()
    estimates = result.values["fit"].params["m"][0, 0]
    bias = rows.loc[(1, "fit.params.m", "bias")]
    assert_allclose([bias["estimate"], bias["error"]], [estimates.mean() - 3, estimates.std(ddof=1) / np.sqrt(2000)])
    for row, nominal in [(("fit.params.m", "coverage"), 0.95), (("fit.j_test.pvalue", "rejection rate"), 0.05)]:
        assert abs(rows.loc[(1, *row), "estimate"] - nominal) < 3 * rows.loc[(1, *row), "error"]
        assert rows.loc[(-1, *row), "count"] == 0
    low, high = (np.asarray(end["m"])[0, 0] for end in result.values["fit"].confidence_interval())
    assert rows.loc[(1, "fit.params.m", "coverage"), "estimate"] == np.mean((low <= 3) & (high >= 3))
    assert rows.loc[(-1, "fit.status", "NOT_FINITE"), "estimate"] == 1
    with pytest.raises(ValueError, match="`truth` names 'mu'"):
        result.summary({"mu": 0})


@pytest.mark.slow
def test_other_result_objects():
    def everything(key, point):
        return dm.models.RareDisaster(xi=point["xi"]).fragility(), dm.tilt(jax.random.normal(key, (9, 1)))

    result = run(everything, {"xi": [4.649, 2.0]}, replications=1)
    assert_allclose(result.values[0].worst_case[:, 0], [73.677129138, np.nan])
    assert_allclose(result.to_frame()["value[0].worst_case"], [73.677129138, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {}}, "empty"),
        ({"grid": {"scale": []}}, "empty: 'scale'"),
        ({"grid": {"scale": [abs]}}, "'scale' holds a builtin"),
        ({"grid": {"scale": ["low", abs]}}, "Give text or a number"),
        ({"grid": [{"a": 1}, {"b": 1}]}, "lack"),
        ({"fn": lambda key, p: 1 if p["scale"] > 1 else 0}, "could not trace"),
        ({"fn": lambda key, p: jnp.zeros(p["location"])}, "one call for each shape"),
        ({"fn": lambda key, p: p["scal"]}, "Did you mean 'scale'"),
        ({"fn": lambda key, p: None}, "returned nothing"),
        ({"replications": 10**12}, "48,000.0 GB"),
        ({"fn": lambda key, p: key}, "ordinary numbers"),
        ({"replications": 0}, "at least 1"),
        ({"executor": "dask"}, "get_executor"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**options)


@pytest.mark.slow
def test_progress_shows_only_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def slow(key, point):
        return jax.pure_callback(lambda x: time.sleep(0.4) or x, point["a"], point["a"], vmap_method="sequential")

    for stream, shown in ((io.StringIO(), False), (Terminal(), True)):
        monkeypatch.setattr(sys, "stderr", stream)
        with ThreadPoolExecutor(1) as pool:
            run(slow, {"a": [1.0, 2.0, 3.0, 4.0]}, replications=1, chunk_size=1, executor=pool)
        assert ("run/s" in stream.getvalue()) == shown


def test_whole_numbers_in_the_grid_are_real_and_the_grid_is_the_sweep_s_own():
    powers = np.array([1.0, 2.0])
    result = run(lambda key, p: p["base"] ** -p["power"], {"base": [2], "power": powers}, replications=1)
    powers *= 100
    assert result.to_frame()[["power", "value"]].to_numpy().tolist() == [[1, 0.5], [2, 0.25]]


def test_a_failed_run_counts_once_and_enters_no_mean():
    def study(key, point):
        result = dm.tilt(jax.random.normal(key, (5, 1)) + 1)
        return {"tilt": result, "again": result, "low": result.log_likelihood < -1}

    result = run(study, {"a": [0]}, replications=200)
    solved, rows = np.asarray(result.values["tilt"].converged), result.summary().set_index(["quantity", "measure"])
    assert result.failures == {dm.Status.INFEASIBLE: np.sum(~solved)}
    assert_allclose(rows.loc[("low", "mean"), "estimate"], result.values["low"][solved].mean())
    assert rows.loc[("tilt.log_likelihood", "mean"), "count"] == solved.sum()


@pytest.mark.slow
def test_estimates_on_a_bound_are_accounted_for():
    def study(key, point):
        return dm.gmm(location, {"m": 1.0}, jax.random.normal(key, (50,)), covariance=dm.Robust(), bounds={"m": (0, 9)})

    rows = run(study, {"a": [0]}, replications=100).summary(pd.Series({"m": 0.0})).set_index("measure")
    assert_allclose(rows.loc["no interval", "estimate"], 1 - rows.loc["coverage", "count"] / 100)
