import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AT_ZERO, ar1, central_difference, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm

KEY = jax.random.key(0)


@pytest.mark.parametrize(("moments", "root"), [(4, 0.0), (4, 0.7), (25, 0.0)])
def test_coverage_where_the_answer_is_known(rng, moments, root):
    loading = 3 / np.sqrt(moments - 2)
    model = dm.Model(lambda p, d: d[:, :2] - p, lambda p, d: d[:, 2:] - loading * p[0])
    intervals = [
        dm.fragility_interval(model, [0, 0], ar1(rng, (200, moments), root), key=key, replications=99)
        for key in jax.random.split(KEY, 150)
    ]
    low, high = np.array([[interval.low, interval.high] for interval in intervals]).T
    assert np.mean((low <= 10) & (high >= 10)) >= 0.9
    assert np.median(high / low) < 8


def test_a_large_sample_gives_the_normal_approximation():
    # ln λ̂ has the variance of the log ratio of two independent sample variances, 4/n, once the slope is large.
    result = dm.fragility_interval(two_signals(1e3), AT_ZERO, noise(5000), dm.Robust(), key=KEY, level=0.9)
    assert_allclose(np.log(result.high / result.low), 2 * 1.645 * np.sqrt(4 / 5000), rtol=0.1)
    assert "90% interval" in str(result)


def test_clusters_are_drawn_whole():
    data = noise(400)
    repeated = {name: np.tile(column, 5) for name, column in data.items()}
    plain = dm.fragility_interval(two_signals(), AT_ZERO, data, dm.Robust(), key=KEY)
    clustered = dm.fragility_interval(two_signals(), AT_ZERO, repeated, dm.Clustered(np.arange(2000) % 400), key=KEY)
    assert_allclose([clustered.low, clustered.high], [plain.low, plain.high], rtol=0.04)


def test_transformations_give_the_direct_answer():
    def ends(slope):
        result = dm.fragility_interval(two_signals(slope), AT_ZERO, noise(), dm.HAC(lags=2), key=KEY, replications=39)
        return jnp.array([result.low, result.high])

    assert_allclose(jax.jit(jax.vmap(ends))(jnp.array([2.0, 3.0])), [ends(2.0), ends(3.0)], rtol=1e-9)
    assert_allclose(jax.jit(jax.jacrev(ends))(2.0), central_difference(ends, 2.0), rtol=1e-6)


def test_a_moment_that_rests_on_one_row_gives_no_interval():
    data = noise() | {"y": 1.0 * (np.arange(120) == 7)}
    with pytest.raises(dm.EstimationError, match="bootstrap samples had redundant moments") as caught:
        dm.fragility_interval(two_signals(), AT_ZERO, data, dm.Robust(), key=KEY)
    assert np.isnan(caught.value.result.high)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": 95}, "0.95"), ({"replications": 10}, "too few"), ({"block_length": 100}, "half"), ({"key": 0}, "key")],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.fragility_interval(two_signals(), AT_ZERO, noise(), **{"key": KEY} | options)
