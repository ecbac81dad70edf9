"""A few cells of each statistical study. The manual's tables come from running the studies whole."""

import interval_coverage
import pytest
import size_and_coverage

import darkmatter_jax as dm

pytestmark = pytest.mark.slow


def test_the_measure_s_interval_covers_at_estimated_parameters():
    covers, ratio, _ = interval_coverage.premium(0.5, 200, dm.HAC(), True, 300)
    assert covers > 89
    assert ratio < 4


def test_eight_disasters_give_no_interval():
    assert interval_coverage.disasters(200, 100)[-1] > 95


def test_intervals_cover_with_many_weak_instruments():
    converges, covers, *rejections = size_and_coverage.study(size_and_coverage.weak_instruments, 200, 25, 0.0, 200)
    assert converges > 97
    assert covers > 88
    assert max(rejections) < 10


def test_a_noise_factor_does_not_look_priced():
    converges, priced = size_and_coverage.noise_factor(100)
    assert converges > 50
    assert priced < 10
