"""Data and parameters as users hold them give the answer of clean ones, or an error that says why not."""

import collections
import datetime
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import AT_ZERO, noise, two_signals, two_signals_worst_case
from numpy.testing import assert_allclose

import darkmatter_jax as dm

DATA = noise()
EXPECTED = two_signals_worst_case(DATA)
MONTHS = pd.date_range("1990", periods=120, freq="MS")
CLUTTER = {"note": ["text"] * 120, "gaps": np.full(120, np.nan), "date": MONTHS.to_numpy()}


def worst_case(data, model=None, params=AT_ZERO):
    return dm.fragility(model or two_signals(), params, data, dm.Robust()).worst_case


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        lambda d: pd.DataFrame(d).convert_dtypes(),
        lambda d: pd.DataFrame(d, index=MONTHS.to_period()).astype(object),
        lambda d: pd.DataFrame(d).assign(x=[decimal.Decimal(x) for x in d["x"]]),
        lambda d: pd.DataFrame(d).assign(date=np.random.default_rng(0).integers(10**9, size=120).astype("M8[s]")),
        lambda d: pd.DataFrame(d).to_records(),
        lambda d: pd.DataFrame(d, index=pd.date_range("1990", periods=120).strftime("%d/%m/%Y")),
        lambda d: pd.DataFrame(d, index=np.tile(MONTHS[:30], 4)).drop(columns="date"),
        lambda d: d | {"x": tuple(d["x"]), "ragged": [[1], [1, 2]], "key": jax.random.key(0), "lags": np.int64(2)},
        lambda d: {name: list(column) for name, column in d.items()},
        lambda d: {name: pd.Series(column) for name, column in d.items()},
        lambda d: d | {"x": jnp.asarray(d["x"]), 7: "a constant"},
    ],
)
def test_containers_with_unused_columns(convert):
    assert_allclose(worst_case(convert(DATA | CLUTTER)), EXPECTED, rtol=1e-12)


def test_nested_data_and_plain_values():
    Pair = collections.namedtuple("Pair", "x y")
    model = dm.Model(lambda p, d: d[0].x[: d[1]] - p, lambda p, d: d[0].y[: d[1]] - 2 * p)
    assert_allclose(worst_case((Pair(**DATA), 120), model, 0), EXPECTED, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32", "int64"])
def test_narrow_columns_are_computed_in_double_precision(rng, dtype):
    x, y = rng.integers(100, size=(2, 120))
    model = dm.Model(lambda p, d: d["x"] ** 12 - p, lambda p, d: -(d["y"] ** 12) - 2 * p)
    expected = two_signals_worst_case({"x": (1.0 * x) ** 12, "y": -((1.0 * y) ** 12)})
    assert_allclose(worst_case(pd.DataFrame({"x": x, "y": y}, dtype=dtype), model, 0), expected, rtol=1e-12)
    traced = jax.jit(lambda d: worst_case(d, model, 0))({"x": x.astype(dtype), "y": y.astype(dtype)})
    assert_allclose(traced, expected, rtol=1e-12)


def test_unused_columns_do_no_harm_behind_the_user_s_jit_or_in_a_matrix():
    model = dm.Model(jax.jit(two_signals().baseline), jax.jit(two_signals().restrictions))
    assert_allclose(worst_case(pd.DataFrame(DATA | CLUTTER), model), EXPECTED, rtol=1e-12)
    matrix = np.column_stack([DATA["x"], CLUTTER["gaps"], DATA["y"]])
    by_position = dm.Model(lambda p, d: d[:, 0] - p, lambda p, d: d[:, 2] - 2 * p)
    assert_allclose(worst_case(matrix, by_position, 0), EXPECTED, rtol=1e-12)
    assert_allclose(jax.jit(lambda: worst_case(matrix, by_position, 0))(), EXPECTED, rtol=1e-12)


def spoiled(value):
    return DATA | {"y": [*DATA["y"][:41], value, *DATA["y"][42:]]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(np.inf), "'y' has an infinite value in row 41"),
        (pd.DataFrame(spoiled(np.nan), index=MONTHS), r"'y' has a missing value \(NaN\) in row 41 \(index 1993-06-01"),
        (pd.DataFrame(spoiled(None)).convert_dtypes(), "'y' has a missing value .* row 41"),
        (pl.DataFrame(spoiled(None)), "'y' has a missing value .* row 41"),
        (DATA | {"y": np.ma.masked_array(DATA["y"], np.arange(120) == 41)}, "'y' has a missing value .* row 41"),
        (pd.DataFrame(spoiled("n/a")), "'y' holds text in row 41: 'n/a'"),
        (pl.DataFrame(DATA | {"y": ["1.5"] * 120}), "'y' holds text"),
        (DATA | {"y": MONTHS}, "'y' holds dates"),
        (DATA | {"y": DATA["y"] + 1j}, "'y' holds a complex"),
        (pd.concat([pd.DataFrame(DATA)] * 2, axis=1), "more than once"),
        ({"x": pd.Series(DATA["x"]), "y": pd.Series(DATA["y"])[::-1]}, "different indexes"),
        ({"x": pd.Series(DATA["x"], MONTHS), "y": pd.Series(DATA["y"], MONTHS.shift())}, "different indexes"),
        (pl.LazyFrame(DATA), "collect"),
    ],
)
def test_bad_columns_are_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        worst_case(data)


def test_a_missing_value_is_found_even_if_a_comparison_would_hide_it():
    matrix = np.column_stack([DATA["x"], spoiled(np.nan)["y"]])
    with pytest.raises(ValueError, match="row 41, column 1"):
        worst_case(matrix, dm.Model(lambda p, d: d[:, 0] - p, lambda p, d: (d[:, 1] > 0) - p), 0)


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(DATA, index=MONTHS)[::-1],
        pd.DataFrame(DATA, index=MONTHS.to_period()).sample(frac=1, random_state=0),
        pd.DataFrame(DATA, index=MONTHS.tz_localize("UTC"))[::-1],
        pd.DataFrame(DATA, index=MONTHS.strftime("%Y-%m-%d"))[::-1],
        pd.DataFrame(DATA | {"date": MONTHS})[::-1],
        pd.DataFrame(DATA | {"date": MONTHS.where(np.arange(120) != 5)}).sample(frac=1, random_state=0),
        pd.DataFrame(DATA | {"date": MONTHS[[0, *range(119)]]}).sample(frac=1, random_state=0),
        pd.DataFrame(DATA, index=pd.period_range("1959", periods=120, freq="Q").astype(str))[::-1],
        pd.DataFrame(DATA, index=MONTHS.strftime("%m/%d/%Y")).sort_index(),
        pd.DataFrame(DATA, index=[MONTHS.year.rename("year"), MONTHS.month.rename("month")]).sample(
            frac=1, random_state=0
        ),
        {name: column[::-1] for name, column in (DATA | {"year": MONTHS.year.to_numpy()}).items()},
        pl.DataFrame(DATA | {"date": [datetime.date(2200 - year, 1, 1) for year in range(120)]}),
        pl.DataFrame(DATA | CLUTTER).sample(fraction=1, shuffle=True, seed=0),
        {name: pd.Series(column, MONTHS)[::-1] for name, column in DATA.items()},
    ],
)
def test_dates_out_of_order_are_refused(data):
    with pytest.raises(ValueError, match=r"out of order.*[Ss]ort"):
        worst_case(data)


@pytest.mark.slow
def test_results_take_the_structure_and_order_of_the_parameters(rng):
    data = rng.normal(size=(100, 5))
    flat = dm.Model(lambda p, d: d[:, :3] - p[np.array([0, 1, 3])], lambda p, d: d[:, 3:] - p.sum(), fixed=2)
    named = dm.Model(
        lambda p, d: flat.baseline(jnp.append(p["z"], p["beta"]), d),
        lambda p, d: {"prices": flat.restrictions(jnp.append(p["z"], p["beta"]), d)},
        fixed="beta[1]",
    )
    from_flat = dm.fragility(flat, [0, 0, 0, 0], data, dm.Robust())
    result = dm.fragility(named, {"z": 0, "beta": np.zeros(3)}, data, dm.Robust())
    assert result.names == ("z", "beta[0]", "beta[2]")
    assert list(result.by_parameter) == ["z", "beta"]
    assert list(result.by_restriction) == ["prices[0]", "prices[1]"]
    assert np.isnan(from_flat.by_parameter[2])
    assert_allclose(np.append(*result.by_parameter.values()), from_flat.by_parameter)
    assert_allclose(np.append(*result.direction.values()), from_flat.direction)


def test_parameters_in_a_series_and_bad_ones():
    assert_allclose(worst_case(DATA, params=pd.Series(AT_ZERO)), EXPECTED)
    with pytest.raises(ValueError, match="'theta' has a missing value"):
        worst_case(DATA, params={"theta": np.nan})
    with pytest.raises(TypeError, match="'theta' holds text"):
        worst_case(DATA, params={"theta": "0"})


def test_an_infinite_derivative_in_a_fixed_parameter_does_no_harm():
    model = dm.Model(two_signals().baseline, lambda p, d: d["y"] - 2 * p["theta"] + jnp.sqrt(p["v"]), fixed="v")
    assert_allclose(worst_case(DATA, model, {"theta": 0, "v": 0}), EXPECTED)


def test_unused_columns_do_no_harm_in_a_loop_over_rows():
    def baseline(p, d):
        return jax.lax.scan(lambda carry, row: (carry, row["x"] - p["theta"]), 0.0, d)[1]

    assert_allclose(worst_case(pd.DataFrame(DATA | CLUTTER), dm.Model(baseline, two_signals().restrictions)), EXPECTED)
