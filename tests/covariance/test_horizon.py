import jax
import numpy as np
import pytest
from helpers import ar1
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax import reference
from darkmatter_jax.covariance.autoregression import fit_autoregression

ROWS, SAMPLES = 960, 100
# Monthly consumption growth with long-run risk: four fifths of S hides in a first autocorrelation of 0.04.
LONG_RUN_RISK = 1 + (0.044 / 0.021) ** 2
slow = pytest.mark.slow
each_sample = jax.jit(jax.vmap(dm.long_run_covariance))


def growth(rng, shape):
    return rng.normal(size=shape) + 0.044 * ar1(rng, shape, 0.979)


def sums(rng, horizon):
    totals = rng.normal(size=(ROWS + horizon, SAMPLES)).cumsum(axis=0)
    return totals[horizon:] - totals[:-horizon]


def beside_noise(rng, columns):
    """Samples of two moments, from the first one's (rows, samples) values."""
    return np.stack([columns.T, rng.normal(size=columns.T.shape)], axis=-1)


def assert_matches_reference(found, samples):
    for matrix, df, sample in zip(found.matrix, found.df, samples, strict=True):
        expected = reference.hac(sample)
        assert_allclose(matrix, expected.matrix, rtol=1e-7)
        assert_allclose(df, expected.df, rtol=1e-7)


@pytest.mark.slow
def test_a_faint_slow_component_is_found_in_eighty_years_of_months(rng):
    samples = beside_noise(rng, growth(rng, (ROWS, SAMPLES)))
    found = each_sample(samples)
    assert 0.5 < np.median(found.matrix[:, 0, 0]) / LONG_RUN_RISK < 1
    assert_matches_reference(found, samples)


@pytest.mark.parametrize("horizon", [3, 12, 60])
def test_overlapping_sums_are_left_unfiltered(rng, horizon):
    samples = beside_noise(rng, sums(rng, horizon))
    found = each_sample(samples)
    assert 0.7 < np.median(found.matrix[:, 0, 0]) / horizon**2 < 1.1
    assert np.mean(found.prewhitening == 0) > 0.9
    assert_matches_reference(found, samples)


def test_a_persistent_moment_keeps_its_filter_beside_an_overlap(rng):
    samples = np.stack([sums(rng, 6).T, ar1(rng, (ROWS, SAMPLES), 0.97).T], axis=-1)
    found = each_sample(samples)
    assert np.all(found.prewhitening > 0)
    assert_allclose(np.median(found.matrix[:, 0, 0]), 36, rtol=0.25)
    assert_matches_reference(found, samples)


def test_the_bandwidth_is_seldom_widened_without_cause(rng):
    shape = (ROWS, SAMPLES)
    clustered_volatility = np.exp(0.1 * ar1(rng, shape, 0.98)) * ar1(rng, shape, 0.5)
    rare_events = (rng.random(shape) < 0.004) + 0.01 * rng.normal(size=shape)
    for columns in (rng.normal(size=shape), ar1(rng, shape, 0.95), clustered_volatility, rare_events):
        assert np.mean(each_sample(beside_noise(rng, columns)).flat_band > 0) < 0.08


def test_the_remainder_of_a_near_identity_buys_no_full_filter(rng):
    common = rng.normal(size=(SAMPLES, ROWS, 1))
    spread = ar1(rng, (ROWS, SAMPLES), 0.9).T[..., None] * [0, 1]
    assert np.all(each_sample(common + 1e-3 * spread).prewhitening < 2)
    assert np.all(each_sample(common + 5e-2 * spread).prewhitening == 2)


@slow
def test_a_long_sample_gives_the_whole_slow_component_even_behind_a_faster_one(rng):
    series = np.column_stack([growth(rng, 200_000), rng.normal(size=200_000)])
    result = dm.long_run_covariance(series)
    assert_allclose(np.diag(result.matrix), [LONG_RUN_RISK, 1], rtol=0.2)
    assert "widened" in str(result)
    series[:, 0] += 0.7 * np.convolve(rng.normal(size=200_002), np.ones(3), "valid")
    result = dm.long_run_covariance(series)
    assert_allclose(result.matrix[0, 0], LONG_RUN_RISK + 2.1**2, rtol=0.2)
    assert_allclose(result.matrix, reference.hac(series).matrix, rtol=1e-7)


@slow
def test_held_choices_repeat_a_widened_estimate(rng):
    estimate = jax.jit(lambda covariance, series: covariance.estimate(series, ()))
    for series in (sums(rng, 12)[:, :2].T, growth(rng, (ROWS, 2)).T):
        found = estimate(dm.HAC("parzen"), series)
        assert_allclose(estimate(dm.HAC("parzen").with_choices(found.choices), series).matrix, found.matrix, rtol=1e-10)
        assert_allclose(found.matrix, reference.hac(series.T, "parzen").matrix, rtol=1e-7)


def test_the_filter_of_a_tilt_shrinks_the_mean_of_a_slow_series_in_any_units(rng):
    series = np.stack([growth(rng, 20_000), rng.normal(size=20_000)]) + 1
    fit = jax.jit(lambda series: fit_autoregression(series, "auto"))
    found = fit(series)
    filtered = np.asarray(found(series))[:, int(found.order) :]
    assert_allclose(filtered.mean(axis=1), found.gain @ series.mean(axis=1), rtol=0.01)
    undo = np.linalg.inv(found.gain)
    assert_allclose(np.diag(undo @ np.cov(filtered) @ undo.T), [LONG_RUN_RISK, 1], rtol=0.4)
    assert found.df(20_000) == found.flat_band

    change = np.array([[0, 1e6], [-1e-3, 0]])
    assert_allclose(fit(change @ series)(change @ series), change @ found(series), rtol=1e-5)
    assert not fit(rng.normal(size=series.shape)).mean_share.any()


@slow
def test_gel_allows_for_a_slow_component(rng):
    fit = dm.gel(lambda p, x: x - p, 0.0, growth(rng, 50_000))
    assert_allclose(50_000 * fit.se**2, LONG_RUN_RISK, rtol=0.3)
