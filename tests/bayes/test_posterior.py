"""Posteriors, against exact laws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ar1, location
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import reference
from darkmatter_jax.bayes.diagnostics import diagnose

pytestmark = pytest.mark.slow

KEY, LEVELS, UNIT = jax.random.key(0), np.array([0.05, 0.5, 0.95]), {"m": (0, 1)}
FLIPS = (np.arange(40) < 9) * 1.0


def assert_law(draws, law, tolerance=0.02):
    assert_allclose(law.cdf(np.quantile(draws, LEVELS)), LEVELS, atol=tolerance)


def coin(flips=FLIPS, **options):
    return dm.posterior(location, {"m": 0.5}, flips, **{"key": KEY, "bounds": UNIT, "lags": 0} | options)


def bernoulli(p, x):
    return x * jnp.log(p["m"]) + (1 - x) * jnp.log1p(-p["m"])


def test_binary_data_gives_the_beta_posterior_and_reports_it():
    result = coin()
    assert_law(result.draws["m"], stats.beta(10, 32), 0.002)
    assert_allclose(result.credible_interval(0.9).high["m"], stats.beta(10, 32).ppf(0.95), rtol=0.003)
    assert "exact by quadrature" in str(result)


def test_a_prior_that_cuts_the_posterior_off():
    draws, law = coin(log_prior=lambda p: jnp.log(p["m"] > 0.3)).draws["m"], stats.beta(10, 32)
    assert draws.min() > 0.3
    assert_allclose(law.sf(np.quantile(draws, LEVELS)) / law.sf(0.3), 1 - LEVELS, atol=0.003)


def test_jeffreys_prior_for_moments_and_for_a_likelihood():
    def outcomes(p):
        return jnp.array([0.0, 1.0]), jnp.stack([1 - p["m"], p["m"]])

    exact = dm.posterior(
        bernoulli, {"m": 0.5}, FLIPS, key=KEY, bounds=UNIT, likelihood="exact", log_prior=dm.Jeffreys(outcomes)
    )
    for result in (coin(log_prior=dm.Jeffreys()), exact):
        assert_law(result.draws["m"], stats.beta(9.5, 31.5), 0.002)


def test_the_default_filter_allows_for_serial_correlation_from_a_start_outside_the_hull(rng):
    result = dm.posterior(location, {"m": 90.0}, ar1(rng, 3000, 0.8), key=KEY)
    assert_allclose(result.sd["m"], 5 / np.sqrt(3000), rtol=0.15)
    assert result.rows == 2999


def ridge(p, d):
    """Twelve parameters on scales from 1e-6 to 1e3, with one curved combination known 300 times as well."""
    u = p / np.geomspace(1e-6, 1e3, 12)
    return -(jnp.sum((d[:, :12] - u) ** 2, axis=1) + 1e5 * (d[:, 12] + u[11] - u[0] - u[1] * u[2] - u[3] ** 2) ** 2) / 2


def test_chains_mix_on_a_thin_curved_ridge_without_tuning():
    import arviz

    result = dm.posterior(ridge, np.zeros(12), np.zeros((100, 13)), key=KEY, likelihood="exact")
    u = 10 * np.asarray(result.draws["params"]) / np.geomspace(1e-6, 1e3, 12)
    assert_law(u[..., 5], stats.norm())
    assert_law((u[..., 11] - u[..., 0] - (u[..., 1] * u[..., 2] + u[..., 3] ** 2) / 10) * 1e5**0.5, stats.norm())
    diagnostics = arviz.convert_to_dataset({name: np.asarray(draws) for name, draws in result.draws.items()})
    assert_allclose(result.rhat, arviz.rhat(diagnostics)["params"], atol=1e-3)
    assert np.min(result.ess) > 1000


def test_the_reference_sampler_agrees(rng):
    draws = reference.bayes.independent_draws(
        lambda points: FLIPS[:, None] - points[:, None], np.array([0.23]), np.eye(1) * 0.005, rng, 4000
    )
    assert_law(draws, stats.beta(10, 32), 0.04)


def test_diagnostics_match_arviz_with_ties_and_under_jit(rng):
    import arviz

    chains = np.stack([ar1(rng, 8 * 500, root) for root in (0.0, 0.9)], axis=-1).reshape(8, 500, 2).round(1)
    chains[0, :, 1] += 1
    rhat, ess = diagnose(chains)
    data = arviz.convert_to_dataset(chains)
    assert_allclose(rhat, arviz.rhat(data)["x"], rtol=1e-10)
    assert_allclose(ess, np.minimum(*(arviz.ess(data, method=kind)["x"] for kind in ("bulk", "tail"))), rtol=0.03)
    assert_allclose(jax.jit(diagnose)(chains), (rhat, ess), rtol=1e-9)


def two_roots(loading, start):
    """t is near 2 or -2, and the second moment favours 2 by about 1,600 × loading² log points."""
    data = np.random.default_rng(0).normal(size=(200, 3))
    data += np.array([4, 0, 0]) - data.mean(axis=0)

    def moments(p, x):
        return {"a": x[:, 0] - p["t"] ** 2, "b": x[:, 1] + loading * (2 - p["t"]), "c": x[:, 2] - p["s"]}

    return dm.posterior(moments, {"t": start, "s": 0.0}, data, key=KEY, lags=0)


@pytest.mark.parametrize(("loading", "start"), [(0.1, -1.0), (0.025, 1.0)])
def test_another_mode_that_matters_is_named(loading, start):
    with pytest.raises(dm.EstimationError, match=rf"several modes.*lies near t = {'-' * (start > 0)}2") as caught:
        two_roots(loading, start)
    assert caught.value.result.status == dm.Status.SEVERAL_MODES


@pytest.mark.parametrize(("loading", "start"), [(0.1, 1.0), (0.0, -1.0)])
def test_a_negligible_mode_and_a_mirror_image_are_left_out(loading, start):
    result = two_roots(loading, start)
    assert_allclose(result.mean["t"], 2 * start, atol=0.01)
    assert np.min(result.flat_ess) > 5000


def test_one_parameter_keeps_the_sign_of_its_start():
    result = dm.posterior(lambda p, x: x - p**2, -1.0, FLIPS, key=KEY, lags=0)
    assert_law(result.draws["params"] ** 2, stats.beta(9.5, 32), 0.003)
    assert result.draws["params"].max() < 0


def test_a_distant_mode_of_an_exact_likelihood_is_found():
    def cauchy(p, x):
        return -jnp.log1p(jnp.sum((x - p) ** 2, axis=1) / 0.01)

    data = np.repeat([[0.0, 0.0], [9.0, -5.0]], [18, 22], axis=0) + 0.1 * np.random.default_rng(0).normal(size=(40, 2))
    with pytest.raises(dm.EstimationError, match=r"100% of the mass lies near params\[0\] = [89]"):
        dm.posterior(cauchy, np.zeros(2), data, key=KEY, likelihood="exact")


def test_chains_that_do_not_mix_are_a_failure():
    def only_the_sum(p, d):
        return -((d - p["a"] - p["b"]) ** 2) / 2

    with pytest.raises(dm.EstimationError, match=r"did not mix in 'a'.*improper") as caught:
        dm.posterior(only_the_sum, {"a": 0.0, "b": 0.0}, FLIPS, key=KEY, likelihood="exact", draws=100)
    assert np.isnan(caught.value.result.flat_draws).all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"flips": FLIPS + 2}, dm.EstimationError, "No feasible parameter"),
        ({"flips": 0 * FLIPS}, ValueError, "No feasible parameter.*same value"),
        ({"log_prior": lambda p: jnp.log(p["m"] - 0.7)}, ValueError, "prior excludes the start"),
        ({"log_prior": lambda p: jnp.ones(2)}, ValueError, "their sum"),
        ({"log_prior": "jeffreys"}, TypeError, "Jeffreys"),
        ({"log_prior": dm.Jeffreys(), "bounds": None}, ValueError, "both `bounds`"),
        ({"bounds": {"m": (-1e15, None)}}, ValueError, "huge bound"),
        ({"bounds": {"m": (-1e15, 1e15)}}, ValueError, "huge bound"),
        ({"draws": 10**9}, ValueError, "at most"),
        ({"key": 0}, TypeError, "random key"),
        ({"restrictions": False}, TypeError, "dm.Model"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        coin(**options)


def test_a_parameter_that_nothing_reads_is_named():
    with pytest.raises(ValueError, match="does not depend on 'spare'"):
        dm.posterior(location, {"m": 0.5, "spare": 1.0}, FLIPS, key=KEY)


def test_a_failed_lane_leaves_its_neighbour_alone_and_no_derivative_is_offered():
    results = jax.vmap(coin)(np.stack([FLIPS, FLIPS + 2]))
    assert results.status.tolist() == [dm.Status.OK, dm.Status.INFEASIBLE]
    assert_allclose(results.draws["m"][0], coin().draws["m"], rtol=1e-6)
    with pytest.raises(TypeError, match="no derivative"):
        jax.jacfwd(lambda flips: coin(flips).mean["m"])(FLIPS)


def normal_mean(data, **options):
    return dm.abc_posterior(
        lambda key: {"m": jax.random.normal(key)},
        lambda key, p: p["m"] + jax.random.normal(key, (9,)),
        lambda x: {"mean": x.mean()},
        data,
        **{"key": KEY, "simulations": 40_000} | options,
    )


def test_approximate_computation_gives_the_conjugate_posterior():
    result = normal_mean(np.linspace(0, 2, 9))
    assert_law(result.draws["m"], stats.norm(0.9, 0.1**0.5), 0.04)
    assert "1,000 of 40,000" in str(result)


@pytest.mark.parametrize(
    ("prior", "simulate", "words"),
    [
        (lambda key: 0.5, lambda key, m: m + jax.random.normal(key, (9,)), "`prior` does not depend on its key"),
        (jax.random.normal, lambda key, m: m + np.arange(9), "`simulate` does not depend on its key"),
        (jax.random.normal, lambda key, m: m + jax.random.normal(key) + np.random.default_rng().random(9), "generator"),
    ],
)
def test_approximate_computation_refuses_randomness_that_is_not_the_keys(prior, simulate, words):
    with pytest.raises(ValueError, match=words):
        dm.abc_posterior(prior, simulate, jnp.mean, np.zeros(9), key=KEY)


def test_approximate_computation_refuses_data_that_it_cannot_match():
    with pytest.raises(dm.EstimationError, match="Too few simulations"):
        normal_mean(np.full(9, 8.0))
    with pytest.raises(ValueError, match="9 rows and the data has 12"):
        normal_mean(np.zeros(12))
    with pytest.raises(ValueError, match="missing"):
        normal_mean(np.full(9, np.nan))
