import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import central_difference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import reference
from darkmatter_jax.numerics.normals import chi2_pairs

KEY = jax.random.key(0)
LEVELS = np.array([1e-12, 1e-4, 0.05, 0.4, 0.6, 0.95, 1 - 1e-9])


@pytest.mark.slow
@pytest.mark.parametrize("terms", [1, 2, 7, 300])
def test_equal_weights_give_the_chi_squared_law(terms):
    law, exact = dm.limits.Law(jnp.zeros(()), jnp.full(terms, 3.0), "test"), stats.chi2(terms, scale=3)
    assert_allclose(law.quantile(LEVELS), exact.ppf(LEVELS), rtol=1e-9)
    assert_allclose(law.cdf(exact.ppf(LEVELS)), LEVELS, rtol=1e-9)
    tails = np.array([0.9, 0.1, 1e-9, 1e-30, 1e-200, 1e-250, 0.5])
    assert_allclose(law.sf(exact.isf(tails)), tails, rtol=1e-9)


@pytest.mark.parametrize("eigenvalues", [[3.0], [3.0] * 10, [1e5, 40, 1.01]])
def test_the_quick_reference_matches_its_quadrature(eigenvalues):
    law = reference.limits.overfitting(np.array(eigenvalues))
    levels = np.array([1e-4, 0.05, 0.6, 0.9999])
    values = law.quantile(levels)
    assert_allclose([law.cdf(values), list(map(law.cdf_by_quadrature, values))], [levels, levels], atol=2e-9)


def test_paired_weights_give_a_sum_of_exponentials():
    law, x = dm.limits.overfitting([1e5 + 1, 1e5 + 1, 1.5, 1.5]), np.array([0.1, 3, 1e3, 2e5, 5e6])
    exact = (2e5 * np.exp(-x / 2e5) - np.exp(-x)) / (2e5 - 1)
    assert_allclose(law.sf(law.shift + x), exact, rtol=1e-10)


@given(st.integers(0, 2**32 - 1), st.integers(1, 60), st.floats(0.001, 0.999))
def test_unequal_weights_match_the_reference(seed, count, level):
    rng = np.random.default_rng(seed)
    # One large weight over many small equal ones is the hardest case for a contour integral.
    eigenvalues = 1 + np.append(10 ** rng.uniform(-3, 5, 4), (np.arange(60) < count) * 10 ** rng.uniform(-2, 4))
    law, expected = dm.limits.overfitting(eigenvalues), reference.limits.overfitting(eigenvalues)
    x = float(law.quantile(level))
    assert_allclose([expected.cdf(x), law.cdf(x)], level, atol=1e-8)
    assert_allclose([law.mean, law.variance], [expected.mean, expected.variance], rtol=1e-12)


@pytest.mark.parametrize(("name", "scale"), [("log_sample_ratio", 1), ("kl_divergence", 0.5)])
def test_scalar_laws(name, scale):
    law = getattr(dm.limits, name)(5.0)
    assert_allclose(law.quantile(LEVELS), scale * (np.log(5) + 0.8 * (stats.chi2(1).ppf(LEVELS) - 1)), rtol=1e-8)
    assert_allclose(law.quantile(0.9), getattr(reference.limits, name)(5.0).quantile(0.9), rtol=1e-7)
    assert_allclose([law.mean, law.variance], [scale * np.log(5), 2 * (0.8 * scale) ** 2])


def test_ends_of_the_range_and_a_law_with_no_spread():
    law, point = dm.limits.overfitting([3.0, 1.0]), dm.limits.overfitting([1.0, 1.0])
    assert law.cdf([-np.inf, 4, 1e300, np.inf]).tolist() == [0, 0, 1, 1]
    assert law.quantile([0, 1]).tolist() == [4, np.inf]
    assert point.cdf([1.9, 2, 2.1, 9]).tolist() == [0, 1, 1, 1]
    assert point.quantile([0.1, 1]).tolist() == [2, 2]
    assert (point.sample(KEY, 5) == 2).all()


def test_draws_follow_the_law():
    law = dm.limits.overfitting([40.0, 7.0, 1.5])
    draws = np.asarray(law.sample(KEY, 1_000_001))
    levels = np.array([1e-4, 0.05, 0.5, 0.95, 0.9999])
    shares = (draws[:, None] <= np.asarray(law.quantile(levels))).mean(axis=0)
    assert (np.abs(shares - levels) < 4 * np.sqrt(levels * (1 - levels) / len(draws))).all()
    assert len(np.unique(draws)) > len(draws) - 5
    assert (
        stats.ks_2samp(draws, reference.limits.overfitting([40, 7, 1.5]).sample(np.random.default_rng(0), 10**5))[1]
        > 0.01
    )


@pytest.mark.slow
def test_draws_keep_their_tail_beyond_one_in_a_billion(rng):
    # The words with the smallest uniforms are all that can reach the tail, so its probability can be summed.
    uniforms, angles = np.arange(2**15, dtype=np.uint64), np.arange(2**17, 2**24, 2**18, dtype=np.uint64)
    for terms in chi2_pairs(jnp.asarray((uniforms[:, None] << np.uint64(24)) + angles)):
        assert_allclose(np.mean(terms > stats.chi2(1).isf(1e-9)) * 2.0**-25, 1e-9, rtol=0.01)
    words = rng.integers(2**64, size=1000, dtype=np.uint64)
    radius, angle = -2 * np.log((words // 2**24 + 0.5) / 2**40), (words % 2**24 + 0.5) * np.pi / 2**25
    assert_allclose(chi2_pairs(jnp.asarray(words))[0], radius * np.sin(angle) ** 2, rtol=1e-12)


def test_draws_do_not_depend_on_how_they_are_computed():
    batch = np.array([[9.0, 2.0, 1.0], [3.0, 3.0, 2.0]])
    draws = dm.limits.overfitting(batch).sample(KEY, 100_000)
    assert draws.shape == (2, 100_000)
    assert_allclose(
        jax.jit(jax.vmap(lambda e: dm.limits.overfitting(e).sample(KEY, 100_000)))(batch), draws, rtol=1e-12
    )
    assert_allclose(dm.limits.overfitting(batch[1]).sample(KEY, (2, 5)).ravel(), draws[1, :10], rtol=1e-12)


def test_a_batch_of_laws_broadcasts():
    rho, levels = np.array([2.0, 5.0, 1e5]), np.array([[0.1], [0.9]])
    expected = np.log(rho) + (1 - 1 / rho) * (stats.chi2(1).ppf(levels) - 1)
    assert_allclose(dm.limits.log_sample_ratio(rho).quantile(levels), expected, rtol=1e-9)
    assert_allclose(jax.vmap(dm.limits.log_sample_ratio)(rho).quantile(levels), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "read", [lambda law: law.cdf(12.0), lambda law: law.quantile(0.9), lambda law: law.sample(KEY, 10).mean()]
)
def test_gradients(read):
    @jax.jit
    def value(top):
        return read(dm.limits.overfitting(jnp.array([top, 2.0, 1.0])))

    assert_allclose(jax.grad(value)(5.0), central_difference(value, 5.0), rtol=1e-6)


def test_bad_input():
    with pytest.raises(ValueError, match="at least 1"):
        dm.limits.overfitting([3.0, 0.5])
    with pytest.raises(ValueError, match="between 0 and 1"):
        dm.limits.kl_divergence(2.0).quantile(95)
    with pytest.raises(TypeError, match="random key"):
        dm.limits.kl_divergence(2.0).sample(0, 10)
    traced = jax.vmap(lambda rho: dm.limits.kl_divergence(rho).cdf(1.0))(jnp.array([0.5, 2.0]))
    assert_array_equal(np.isnan(traced), [True, False])
