"""Faults in data files are refused by column and row, and sound data that resembles them is not."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import AT_ZERO, noise, two_signals, two_signals_worst_case
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.inputs.data import Sample

DATA = noise()
FRAME = pd.DataFrame(DATA)
MONTHS = pd.date_range("1959-09", periods=120, freq="MS")
QUARTERS = pd.period_range("1959Q3", periods=120, freq="Q")
RANDOM = np.random.default_rng(0)
SPELLINGS = {
    "195909": 100 * MONTHS.year + MONTHS.month,
    "195909.0": 100.0 * MONTHS.year + MONTHS.month,
    "19590930": pd.bdate_range("1959-09-30", periods=120).strftime("%Y%m%d").astype(int),
    "19593": 10 * QUARTERS.year + QUARTERS.quarter,
    "1959.75": QUARTERS.year + QUARTERS.quarter / 4,
    "1959.67": np.round(MONTHS.year + (MONTHS.month - 1) / 12, 2),
    "1959.09": MONTHS.year + MONTHS.month / 100,
    "1900": pd.RangeIndex(1900, 2020),
    **{form: QUARTERS.strftime(form) for form in ("%Yq%q", "%Y-Q%q", "%Y Q%q", "%Y:%q")},
    **{form: MONTHS.strftime(form) for form in ("%Y%m", "%Ym%m", "%b %Y", "%d%b%Y", "%d.%m.%Y")},
}


def worst_case(data, model=None):
    return dm.fragility(model or two_signals(), AT_ZERO, data, dm.Robust()).worst_case


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "attach",
    [
        lambda dates: FRAME.assign(obs=dates),
        lambda dates: FRAME.set_axis(dates),
        lambda dates: DATA | {"obs": np.array(dates.tolist())},
        lambda dates: pl.DataFrame(DATA | {"obs": dates.tolist()}),
    ],
)
def test_dates_are_recognised_however_they_are_spelled(spelling, attach):
    dates = SPELLINGS[spelling]
    assert Sample(attach(dates)).dates(119).tolist() == dates[1:].tolist()
    with pytest.raises(ValueError, match="out of order at row 1 "):
        Sample(attach(dates[::-1]))


def test_row_numbers_that_look_like_years_do_not_excuse_the_dates():
    with pytest.raises(ValueError, match="'obs' are out of order"):
        Sample(FRAME.assign(obs=MONTHS[::-1]).set_axis(pd.RangeIndex(1900, 2020)))


def test_dates_in_a_matrix_are_recognised():
    with pytest.raises(ValueError, match="'column 1' are out of order"):
        Sample(np.column_stack([DATA["x"], SPELLINGS["195909"][::-1]]))


@pytest.mark.parametrize(
    "column",
    [
        np.sort(RANDOM.uniform(1900, 2100, 120))[::-1],
        np.sort(RANDOM.integers(1700, 2100, 120))[::-1],
        np.sort(RANDOM.integers(1950, 1990, 120))[::-1],
        np.sort(RANDOM.integers(190_000, 210_000, 120))[::-1],
        RANDOM.permutation(120) + 1900,
        np.arange(200_120, 200_000, -1),
        np.repeat(np.arange(200_110, 200_100, -1), 12),
        [f"{number}" for number in range(5000, 4880, -1)],
        [f"firm {number}" for number in range(2000, 1880, -1)],
        [2000, "text"] * 60,
    ],
)
def test_other_numbers_and_text_are_not_dates(column):
    assert Sample(FRAME.assign(size=column)).dates(120) is None


def test_the_labels_of_the_rows():
    quarterly = dm.models.us_quarterly()
    for data in (quarterly, pd.DataFrame(quarterly), pl.DataFrame(quarterly), pd.DataFrame(quarterly)[1:]):
        assert Sample(data).dates(200).equals(pd.period_range(end="2009Q3", periods=200, freq="Q"))
    assert Sample({"x": pd.Series(DATA["x"], MONTHS), "y": DATA["y"]}).dates(120).equals(MONTHS)
    assert Sample(FRAME[5:]).dates(115)[0] == 5
    assert Sample(FRAME).dates(120) is None
    assert Sample(FRAME.set_axis(MONTHS)).dates(121) is None


PANEL = FRAME.assign(date=np.tile(MONTHS[:30], 4), firm=np.repeat(list("abcd"), 30))


@pytest.mark.parametrize(
    "data",
    [
        pd.concat([FRAME.set_axis(QUARTERS)] * 2).sort_index(),
        pd.concat([FRAME.assign(date=MONTHS, note=None)] * 2, ignore_index=True),
        FRAME.set_axis(MONTHS).iloc[[0, *range(120)]],
        pd.concat([PANEL] * 3),
        pl.DataFrame(DATA | {"date": SPELLINGS["195909"].tolist()})[np.repeat(np.arange(120), 2)],
        {name: pd.Series(column, MONTHS).repeat(2) for name, column in DATA.items()},
    ],
)
def test_rows_copied_under_their_date_are_refused(data):
    with pytest.raises(ValueError, match=r"Rows 0 and \d+ are the same .* 1959"):
        Sample(data)


@pytest.mark.parametrize(
    "data",
    [
        PANEL,
        PANEL.sort_values("date").set_index("date"),
        PANEL.assign(date=np.tile(SPELLINGS["195909"][:30], 4)),
        PANEL.assign(x=np.tile(DATA["x"][:30], 4), y=0).set_index(["firm", "date"]),
        {"market": pd.Series(DATA["x"][:30], MONTHS[:30]).repeat(4), "y": DATA["y"]},
        {"year": np.repeat([2000, 2001, 2002], 40), "default": DATA["x"] > 0},
    ],
)
def test_panels_are_accepted(data):
    assert Sample(data).rows == 120


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("marker", "scale"), [(-99.99, 8), (-999, 8), (-0.9999, 0.08), (-9.99, 0.08)])
def test_a_marker_is_named_by_column_and_row(marker, scale, dtype):
    frame = (scale * FRAME).set_axis(QUARTERS)
    frame.iloc[[7, 9], 1] = marker
    for call in (worst_case, dm.long_run_covariance, dm.tilt):
        with pytest.raises(ValueError, match=rf"'y' has {marker} in row 7 \(index 1961Q2\).* 2 of its 120"):
            call(frame.astype(dtype))


@pytest.mark.parametrize(("value", "scale"), [(-999, 1000), (-99.99, 30), (-9.99, 1), (-0.9999, 0.5), (-500, 1)])
def test_a_true_value_is_not_taken_for_a_marker(value, scale):
    data = DATA | {"y": np.append(scale * DATA["y"][1:], value), "unread": np.append(DATA["x"][1:], -999)}
    assert_allclose(worst_case(data), two_signals_worst_case(data))


def test_a_marker_in_a_matrix_counts_only_if_its_column_is_read():
    matrix = np.column_stack([DATA["x"], np.append(DATA["y"][1:], -999), DATA["y"]])

    def reading(column):
        return dm.Model(lambda p, d: d[:, 0] - p["theta"], lambda p, d: d[:, column] - 2 * p["theta"])

    assert_allclose(worst_case(matrix, reading(2)), two_signals_worst_case(DATA))
    with pytest.raises(ValueError, match="-999 in row 119, column 1"):
        worst_case(matrix, reading(1))


@pytest.mark.parametrize("call", [dm.long_run_covariance, dm.tilt])
def test_a_moment_matrix_gets_the_same_checks(call):
    with pytest.raises(ValueError, match="'r' appears more than once"):
        call(FRAME.set_axis(["r", "r"], axis=1))
    with pytest.raises(ValueError, match="Rows 0 and 1 are the same"):
        call(pd.concat([FRAME.set_axis(QUARTERS)] * 2).sort_index())


def test_arrow_tables_are_read():
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table(DATA)
    for data in (table, table.to_batches()[0], {name: table[name] for name in DATA}):
        assert_allclose(worst_case(data), two_signals_worst_case(DATA))
    assert dm.tilt(table).names == ("x", "y")


@pytest.mark.slow
def test_dask_frames_are_explained():
    lazy = pytest.importorskip("dask.dataframe").from_pandas(FRAME, npartitions=2)
    for call in (worst_case, dm.tilt, dm.long_run_covariance):
        for data in (lazy, {"x": lazy["x"], "y": lazy["y"]}):
            with pytest.raises(TypeError, match=r"Dask .*\.compute\(\)"):
                call(data)


@pytest.mark.parametrize(
    "use",
    [
        lambda frame, b: frame @ b,
        lambda frame, b: frame * b,
        lambda frame, b: frame.T,
        lambda frame, b: frame[:, 0],
        lambda frame, b: frame[1:],
        lambda frame, b: jnp.dot(frame, b),
        lambda frame, b: jnp.asarray(frame),
        lambda frame, b: jnp.einsum("nk,k->n", frame, b),
    ],
)
def test_a_frame_in_a_dict_is_explained_when_used_as_a_matrix(use):
    with pytest.raises(TypeError, match=r"frame under 'X'.*to_numpy"):
        dm.gmm(lambda b, d: use(d["X"], b), np.zeros(2), {"X": FRAME})


def test_a_frame_in_a_dict_arrives_as_a_dict_of_columns():
    plain = two_signals()
    model = dm.Model(lambda p, d: plain.baseline(p, d["X"]), lambda p, d: plain.restrictions(p, d["X"]))
    assert_allclose(worst_case({"X": FRAME}, model), two_signals_worst_case(DATA))
