import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ar1, central_difference
from numpy.testing import assert_allclose

import darkmatter_jax as dm

ROWS = 700
slow = pytest.mark.slow


def designs(rng):
    """Series that lead the default to each of its choices."""
    noise = rng.normal(size=(ROWS, 2))
    mixed = ar1(rng, (ROWS, 2), 0.5)
    mixed[1:, 1] += mixed[:-1, 0]
    explosive = 1.02 ** np.arange(ROWS)[:, None] * [1, 0] + noise
    overlapping = np.column_stack([np.convolve(rng.normal(size=ROWS + 11), np.ones(12), "valid"), noise[:, 0]])
    return [noise, ar1(rng, (ROWS, 2), 0.7), mixed, explosive, overlapping, noise + 0.1 * ar1(rng, (ROWS, 2), 0.98)]


@jax.jit
def estimate(covariance, series, weights=None):
    return covariance.estimate(series.T, (), weights)


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(ours, theirs, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    "covariance",
    [
        dm.HAC(),
        dm.Robust(),
        pytest.param(dm.Robust(center=False), marks=slow),
        pytest.param(dm.HAC(lags=5), marks=slow),
        pytest.param(dm.HAC(bandwidth=40.0, prewhiten=True, center=False), marks=slow),
        pytest.param(dm.HAC("bartlett", "newey-west"), marks=slow),
        pytest.param(dm.HAC("parzen", prewhiten=False, column_weights=[1, 2]), marks=slow),
    ],
)
def test_a_window_of_weights_gives_the_estimate_on_its_slice(rng, covariance):
    for series in designs(rng):
        for start in (0, 57, ROWS - 501):
            weights = np.zeros(ROWS)
            weights[start : start + 501] = 1
            junk = np.where(weights[:, None] > 0, series, 1e200)
            assert_same(estimate(covariance, junk, weights), estimate(covariance, series[start : start + 501]))


def test_a_window_counts_only_its_own_clusters(rng):
    series, groups = rng.normal(size=(100, 2)), np.arange(100) // 7
    found = estimate(dm.Clustered(groups), series, 1.0 * (np.arange(100) >= 30))
    assert_same(found, estimate(dm.Clustered(groups[30:]), series[30:]))


def test_a_weight_of_two_counts_a_row_twice(rng):
    series, counts = rng.normal(size=(50, 2)), rng.integers(3, size=50)
    assert_same(estimate(dm.Robust(), series, 1.0 * counts), estimate(dm.Robust(), np.repeat(series, counts, axis=0)))


@slow
@pytest.mark.parametrize("covariance", [dm.HAC(), dm.HAC(prewhiten=True), dm.HAC(lags=3)])
def test_a_held_estimator_repeats_the_estimate_and_is_smooth_in_the_weights(rng, covariance):
    weights = 1.0 * (np.arange(ROWS) >= 20)
    change = weights * rng.normal(size=ROWS)
    gradient = jax.jit(jax.grad(lambda *arguments: estimate(*arguments).matrix.sum(), (1, 2)))
    for series in designs(rng):
        found = estimate(covariance, series, weights)
        held = covariance.held_at(found)
        assert_same(estimate(held, series, weights), found)
        for estimator in (covariance, held):

            def along(step, estimator=estimator, series=series):
                return estimate(estimator, series, weights + step * change).matrix.sum()

            by_series, by_weights = gradient(estimator, series, weights)
            assert jnp.isfinite(by_series).all()
            assert_allclose(by_weights @ change, central_difference(along, 0.0), rtol=1e-3)
