import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AT_ZERO, ar1, central_difference, noise, two_signals
from numpy.testing import assert_allclose

import darkmatter_jax as dm


@pytest.mark.slow
@pytest.mark.parametrize(("moments", "roots"), [(4, (0.0, 0.7)), (25, (0.0,))])
def test_coverage_where_the_answer_is_known(rng, moments, roots):
    loading = 3 / np.sqrt(moments - 2)
    model = dm.Model(lambda p, d: d[:, :2] - p, lambda p, d: d[:, 2:] - loading * p[0])
    for root in roots:
        intervals = [dm.fragility_interval(model, [0, 0], ar1(rng, (200, moments), root)) for _ in range(150)]
        low, high = np.array([[interval.low, interval.high] for interval in intervals]).T
        assert np.mean((low <= 10) & (high >= 10)) >= 0.9
        assert np.median(high / low) < 8


@pytest.mark.slow
def test_a_large_sample_gives_the_normal_approximation():
    # ln λ̂ has the variance of the log ratio of two independent sample variances, 4/n, once the slope is large.
    result = dm.fragility_interval(two_signals(1e3), AT_ZERO, noise(5000), dm.Robust(), estimated=False, level=0.9)
    assert_allclose(np.log(result.high / result.low), 2 * 1.645 * np.sqrt(4 / 5000), rtol=0.1)
    assert "90% interval" in str(result)


@pytest.mark.slow
def test_the_error_in_the_estimate_widens_the_interval_as_the_delta_method_says():
    # The worst case is 1 + 4 exp(40 θ), and the estimate of θ has variance 1/5n.
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - jnp.expm1(20 * p["theta"]) / 10})
    data = noise(20_000)
    fit = dm.gmm(model, AT_ZERO, data, covariance=dm.Robust())
    result = dm.fragility_interval(model, fit, data)
    share = 1 - 1 / result.estimate
    error = np.sqrt(4 * share / 20_000 + (40 * share * fit.se["theta"]) ** 2)
    # The upper side is 15% longer, and the width's own error is 4%.
    assert_allclose(np.log(result.high / result.low), 2.15 * 1.96 * error, rtol=0.1)


@pytest.mark.slow
def test_copies_of_a_row_in_one_cluster_add_nothing():
    data = noise(400)
    repeated = {name: np.tile(column, 5) for name, column in data.items()}
    plain = dm.fragility_interval(two_signals(), AT_ZERO, data, dm.Clustered(np.arange(400)))
    clustered = dm.fragility_interval(two_signals(), AT_ZERO, repeated, dm.Clustered(np.arange(2000) % 400))
    assert_allclose([clustered.low, clustered.high], [plain.low, plain.high], rtol=1e-6)


@pytest.mark.slow
def test_transformations_give_the_direct_answer():
    def ends(slope):
        result = dm.fragility_interval(two_signals(slope), AT_ZERO, noise(), dm.HAC(lags=2))
        return jnp.array([result.low, result.high])

    assert_allclose(jax.jit(jax.vmap(ends))(jnp.array([2.0, 3.0])), [ends(2.0), ends(3.0)], rtol=1e-9)
    assert_allclose(jax.jit(jax.jacrev(ends))(2.0), central_difference(ends, 2.0), rtol=1e-6)


def test_a_moment_that_rests_on_one_row_gives_no_interval():
    data = noise() | {"y": 1.0 * (np.arange(120) == 7)}
    with pytest.raises(dm.EstimationError, match=r"'y' rests on too few rows.* about 1 of the 120") as caught:
        dm.fragility_interval(two_signals(), AT_ZERO, data, dm.Robust(), key=jax.random.key(0), replications=99)
    assert np.isnan(caught.value.result.high)


@pytest.mark.parametrize(("options", "message"), [({"level": 95}, "0.95"), ({"estimated": "no"}, "True or False")])
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.fragility_interval(two_signals(), AT_ZERO, noise(), dm.Robust(), **options)
