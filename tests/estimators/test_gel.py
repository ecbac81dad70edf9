import jax
import numpy as np
import pytest
from helpers import ar1, assert_fit, central_difference, euler, euler_data, location
from numpy.testing import assert_allclose
from statsmodels.emplike.descriptive import DescStatUV
from statsmodels.tsa.api import VAR

import darkmatter_jax as dm
from darkmatter_jax import reference

pytestmark = pytest.mark.slow

EULER = euler_data()


@pytest.mark.parametrize(
    ("family", "gamma", "se", "ratio"),
    [("et", 1.3724, 0.40577, 13.737), ("el", 1.2758, 0.39261, 12.911), ("etel", 1.3253, 0.3938, 16.816)],
)
def test_the_euler_equation_matches_r_from_outside_the_hull(family, gamma, se, ratio):
    assert dm.log_likelihood(euler, [0.9, 1.0], EULER) == -np.inf
    fit = dm.gel(euler, [0.9, 1.0], EULER, family, lags=0, errors="textbook")
    assert_allclose([fit.params[1], fit.se[1], fit.lr_test.statistic], [gamma, se, ratio], rtol=1e-4)
    g, weights = euler(np.asarray(fit.params), EULER), np.asarray(fit.probabilities)
    assert_allclose([weights.sum(), *weights @ g], [1, 0, 0, 0], atol=1e-12)
    assert_allclose(fit.log_likelihood, np.log(len(g) * weights).sum(), rtol=1e-9)
    assert_allclose(fit.lm_test.statistic, len(g) * weights @ (g @ fit.eta) ** 2, rtol=1e-8)
    covariance = (g.T * weights) @ g
    assert_allclose(fit.j_test.statistic, len(g) * g.mean(0) @ np.linalg.solve(covariance, g.mean(0)), rtol=1e-7)


def test_exponential_tilting_matches_the_reference():
    expected = reference.exponential_tilting(euler, np.array([0.99, 1.0]), EULER)
    assert_fit(dm.gel(euler, [0.99, 1.0], EULER, "et", lags=0, errors="textbook"), *expected[:2])


def test_empirical_likelihood_matches_statsmodels(rng):
    x = rng.exponential(size=60)
    fit = dm.gel(lambda p, x: {"mean": x - p, "variance": (x - p) ** 2 - 1.5}, 1.0, x, "el", lags=0)
    assert_allclose(fit.lr_test.statistic, DescStatUV(x).test_var(1.5, result_object=True)[0], rtol=1e-5)


def test_bic_chooses_the_filter_under_jit(rng):
    crossed, second_order = ar1(rng, (3000, 2), 0.5), ar1(rng, (1500, 4), 0.6).reshape(3000, 2)
    crossed[1:, 1] += crossed[:-1, 0]
    samples = np.stack([rng.normal(size=(3000, 2)), ar1(rng, (3000, 2), 0.8), second_order, crossed])
    fits = jax.jit(jax.vmap(lambda x: dm.gel(location, {"m": 0.0}, x)))(samples)
    assert fits.filter.order[:3].tolist() == [0, 1, 2]
    assert fits.filter.diagonal[1:].tolist() == [True, True, False]
    assert_allclose(fits.se["m"][:3], np.array([1, 5, 2.5]) / np.sqrt(6000), rtol=0.15)
    assert "Filter order: 2" in str(jax.tree.map(lambda leaf: leaf[2], fits))


def test_a_filter_equals_filtering_by_hand(rng):
    x = ar1(rng, (150, 2), 0.7)
    fit = dm.gel(location, {"m": 0.0}, x, lags=2)
    phi = VAR(x - x.mean(axis=0)).fit(2, trend="n").coefs
    assert_allclose(fit.filter.coefficients, np.hstack(phi), rtol=1e-8)

    def by_hand(p, x):
        g = x - p["m"]
        return g[2:] - g[1:-1] @ phi[0].T - g[:-2] @ phi[1].T

    expected = dm.gel(by_hand, {"m": 0.0}, x, lags=0)
    for read in (lambda f: f.params["m"], lambda f: f.se["m"], lambda f: f.lr_test.pvalue):
        assert_allclose(read(fit), read(expected), rtol=1e-7)
    assert_allclose(fit.probabilities, [0, 0, *expected.probabilities], rtol=1e-7)


@pytest.mark.parametrize(("family", "lags"), [("etel", 1), ("el", 0)])
def test_estimates_are_differentiable(rng, family, lags):
    x = ar1(rng, (80, 2), 0.5)

    @jax.jit
    def estimate(step):
        return dm.gel(location, {"m": 0.0}, x + step * np.cos(x), family, lags).params["m"]

    assert_allclose(jax.grad(estimate)(0.0), central_difference(estimate, 0.0, 1e-4), rtol=1e-6)


@pytest.mark.parametrize("family", ["etel", "el"])
def test_moments_that_no_weights_can_meet_fail_by_name(rng, family):
    with pytest.raises(dm.EstimationError, match="no positive weights"):
        dm.gel(location, {"m": 0.0}, rng.normal(size=(80, 2)) + np.array([0, 50]), family, lags=0)


def test_bad_options():
    with pytest.raises(ValueError, match="Did you mean 'etel'"):
        dm.gel(euler, [1, 1], EULER, "ETEL")
    with pytest.raises(ValueError, match="fewer lags"):
        dm.gel(euler, [1, 1], EULER, lags=50)
