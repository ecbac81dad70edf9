"""The holdout statistic against its formula, and the ways to say where a sample divides."""

import datetime

import numpy as np
import pandas as pd
import pytest
from helpers import AT_ZERO, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.out_of_sample.splits import earlier_rows

TEXTBOOK = {"covariance": dm.Robust(), "errors": "textbook"}
QUARTERS = pd.period_range("1990Q1", periods=40, freq="Q")


def by_formula(earlier, later, loadings):
    """For columns whose means are the loadings times θ."""
    before = np.atleast_2d(np.cov(earlier.T, ddof=0))
    weights = np.linalg.solve(before, loadings)
    information = loadings @ weights
    gap = later.mean(axis=0) - loadings * (weights @ earlier.mean(axis=0)) / information
    variance = np.cov(later.T, ddof=0) / len(later) + np.outer(loadings, loadings) / information / len(earlier)
    return gap @ np.linalg.solve(variance, gap)


@pytest.mark.slow
def test_both_statistics_allow_for_their_own_estimate_s_error():
    frame = pd.DataFrame(noise(), pd.period_range("1990Q1", periods=120, freq="Q"))
    found = dm.holdout(two_signals(), AT_ZERO, frame, split="2010", **TEXTBOOK)
    earlier, later = np.split(frame.to_numpy(), [80])
    assert_allclose(found.test.statistic, by_formula(earlier, later, np.array([1, 2.0])))
    assert_allclose(found.baseline_test.statistic, by_formula(earlier[:, :1], later[:, :1], np.ones(1)))
    assert (found.test.df, found.baseline_test.df) == (2, 1)
    assert "the 40 rows from 2010Q1 to 2019Q4" in " ".join(str(found).split())
    assert found.fragility.signature.rows == 80


@pytest.mark.parametrize("closed_over", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_lag_loses_no_later_row(closed_over):
    x = noise()["x"]

    def change(p, d):
        return {"change": np.diff(x) - p["theta"] if closed_over else d[1:] - d[:-1] - p["theta"]}

    found = dm.holdout(change, AT_ZERO, x, split=60 - closed_over, method="one-step", **TEXTBOOK)
    assert_allclose(found.test.statistic, by_formula(*np.split(np.diff(x)[:, None], [59]), np.ones(1)))
    assert found.baseline_test is None


@pytest.mark.parametrize(
    ("split", "dates"),
    [
        (12, None),
        (np.int64(12), QUARTERS),
        (0.3, QUARTERS),
        ("1993", QUARTERS),
        ("1993Q1", QUARTERS.end_time),
        (QUARTERS[12], QUARTERS),
        (pd.Timestamp("1993-01-01"), QUARTERS),
        (np.datetime64("1992-12-25"), QUARTERS.start_time),
        (datetime.date(1993, 1, 1), QUARTERS.start_time.tz_localize("Asia/Tokyo")),
        (1993, QUARTERS),
        ("1993Q1", QUARTERS.astype(str)),
        ("1993", QUARTERS.start_time.astype(str)),
        (1962, pd.Index(range(1950, 1990))),
    ],
)
def test_a_split_is_a_count_a_share_or_the_first_later_date(split, dates):
    assert earlier_rows(split, 40, dates) == 12


@pytest.mark.parametrize(
    ("split", "dates"),
    [(0, None), (40, None), (1.5, None), (np.nan, None), ("1993", None), ("2020", QUARTERS), ("soon", QUARTERS)],
)
def test_a_split_outside_the_sample_is_refused(split, dates):
    with pytest.raises(ValueError, match="does not divide the 40 rows"):
        earlier_rows(split, 40, dates)


@pytest.mark.slow
def test_prices_may_start_within_the_earlier_rows():
    data = noise()
    data["y"][:30] = np.nan
    model = dm.Model(two_signals().baseline, two_signals().restrictions, restriction_rows=lambda d: d["y"] == d["y"])
    found = dm.holdout(model, AT_ZERO, data, split=80, **TEXTBOOK)
    fit = dm.gmm(model, AT_ZERO, {name: column[:80] for name, column in data.items()}, **TEXTBOOK)
    later = np.array([data["x"], data["y"]])[:, 80:]
    gap = later.mean(axis=1) - np.array([1, 2]) * fit.params["theta"]
    variance = np.cov(later, ddof=0) / 40 + np.outer([1, 2], [1, 2]) * fit.cov
    assert_allclose(found.test.statistic, gap @ np.linalg.solve(variance, gap))
    with pytest.raises(ValueError, match="own set of moments"):
        dm.windows(model, AT_ZERO, data, 60)
