"""Figures over time show each number at its own date."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import AT_ZERO, noise, two_signals
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax import plots
from darkmatter_jax.inference.influence import Influence
from darkmatter_jax.inputs.labels import Labels

MONTHS = pd.period_range("2000-01", periods=120, freq="M")


@pytest.fixture
def ax():
    return Figure().add_subplot()


def band(ax):
    vertices = np.concatenate([path.vertices for path in ax.collections[0].get_paths()])
    return pd.Series(vertices[:, 1]).groupby(vertices[:, 0]).agg(["min", "max"]).to_numpy().T


@pytest.mark.slow
def test_windows_are_drawn_within_their_intervals_and_a_failure_leaves_a_gap(ax):
    frame = pd.DataFrame(noise(), MONTHS)
    frame.iloc[30:60] = 1.0
    found = dm.windows(two_signals(), AT_ZERO, frame, 30, 30, covariance=dm.Robust(), level=0.9)
    kept = [0, 2, 3]
    assert plots.windows(found, "dark matter", ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata()[:, 0], date2num(MONTHS[29::30].start_time))
    assert_allclose(ax.lines[0].get_ydata(), found.fragility.dark_matter)
    assert_allclose(band(ax) + 1, np.array([found.intervals.low, found.intervals.high])[:, kept])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["estimate", "90% interval", "no result"]

    other = plots.windows(found, "theta", ax=Figure().add_subplot())
    assert_allclose(band(other), np.array([end["theta"] for end in found.fits.confidence_interval(0.9)])[:, kept])
    with pytest.raises(ValueError, match="Did you mean 'theta'"):
        plots.windows(found, "teta")


@pytest.mark.parametrize("dates", [MONTHS, MONTHS.astype(str), MONTHS.start_time.tz_localize("UTC"), None])
def test_the_largest_influences_are_dated_and_their_labels_keep_apart(dates, ax):
    effects = np.zeros((120, 2))
    effects[[7, 8, 90], 1] = [3, 3.01, -2]
    result = Influence(effects, jnp.int32(0), ("a", "dark matter"), Labels(dates))
    assert plots.influence(result, ax=ax) is ax
    assert_allclose([line[1, 1] for line in ax.collections[0].get_segments()], effects[:, 1])
    names = range(120) if dates is None else dates.astype(str)
    assert [text.get_text() for text in ax.texts] == [str(names[row]) for row in (8, 7, 90)]
    assert not Text.get_window_extent(ax.texts[0]).overlaps(Text.get_window_extent(ax.texts[1]))
    with pytest.raises(ValueError, match="NOT_FINITE"):
        plots.influence(dataclasses.replace(result, status=jnp.int32(dm.Status.NOT_FINITE)))
    with pytest.raises(TypeError, match=r"what dm\.windows returns"):
        plots.windows(result)
