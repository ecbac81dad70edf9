"""Prices that start later than fundamentals, and missing values that only the moments can judge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AT_ZERO, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm

ROBUST = dm.Robust()


def late(slope, restriction_rows=lambda d: ~jnp.isnan(d["y"])):
    return dm.Model(two_signals().baseline, two_signals(slope).restrictions, restriction_rows=restriction_rows)


def without_early_prices(rows, early, loading=0.0):
    data = noise(rows)
    return data | {"y": np.where(np.arange(rows) < early, np.nan, data["y"] + loading * data["x"])}


@pytest.mark.slow
@pytest.mark.parametrize("loading", [0.0, -3.0])
def test_prices_in_a_share_of_the_rows_give_that_share_of_the_dark_matter(loading):
    data = without_early_prices(40_000, 30_000, loading)
    fit = dm.gmm(late(2 + loading), AT_ZERO, data, covariance=ROBUST)
    assert_allclose(fit.se["theta"], (40_000 * 2) ** -0.5, rtol=0.03)
    assert_allclose(dm.fragility(late(2 + loading), fit, data).dark_matter, 1, rtol=0.06)
    assert fit.moment_names == ("x", "x (without prices)", "y")


def test_prices_in_every_row_change_nothing():
    found, expected = (dm.fragility(model, AT_ZERO, noise(), ROBUST) for model in (late(2), two_signals()))
    assert_allclose(found.worst_case, expected.worst_case)


def test_a_gap_among_the_priced_rows_is_refused_or_flagged():
    model = late(2, lambda d: jnp.arange(120) >= 40)
    with pytest.raises(ValueError, match="'y' reads a missing value in row 40"):
        dm.fragility(model, AT_ZERO, without_early_prices(120, 41), ROBUST)
    batch = jax.tree.map(lambda *columns: np.stack(columns), *(without_early_prices(120, early) for early in (40, 41)))
    status = jax.vmap(lambda data: dm.s_test(model, AT_ZERO, data, ROBUST).status)(batch)
    assert status.tolist() == [dm.Status.OK, dm.Status.NOT_FINITE]


@pytest.mark.parametrize(
    ("rows", "message"), [(lambda d: d["x"][1:] < 9, r"shape \(119,\)"), (lambda d: d["x"] > 9, "False")]
)
def test_bad_marks_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        dm.fragility(late(2, rows), AT_ZERO, noise())


def test_a_comparison_hides_no_missing_entry_of_a_traced_matrix(rng):
    batch = rng.normal(size=(3, 50, 2))
    batch[1, 7, 0] = batch[2, 7, 1] = np.nan
    tests = jax.vmap(lambda x: dm.s_test(lambda p, x: {"up": (x[:, 0] > 0) - p[0]}, [0.5], x, ROBUST))(batch)
    assert tests.status.tolist() == [dm.Status.OK, dm.Status.NOT_FINITE, dm.Status.OK]
