"""Searches with curved valleys, kinks and edges end in the right number, or in a failure with the right name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import optimize, stats

import darkmatter_jax as dm
from darkmatter_jax.estimators import iterated

pytestmark = pytest.mark.slow

ROBUST = dm.Robust()


def samples(draw, keep, count=12):
    drawn = (draw(np.random.default_rng(seed)) for seed in range(10 * count))
    return np.array([y for y in drawn if keep(y)][:count], float)


@pytest.mark.parametrize(
    ("curve", "x", "truth", "start", "noise"),
    [
        (
            lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
            np.linspace(7.4, 12.2, 154),
            [-2523.5, 46.74, 0.9322],
            [-1500, 45, 0.85],
            2e-3,
        ),
        (
            lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
            np.geomspace(4, 0.0625, 11),
            [0.193, 0.191, 0.123, 0.136],
            [25, 39, 41.5, 39],
            2e-3,
        ),
    ],
    ids=["power", "rational"],
)
def test_a_curved_valley_is_followed_to_the_least_squares_fit(curve, x, truth, start, noise, rng):
    y = curve(truth, x) + noise * rng.normal(size=len(x))
    right = optimize.least_squares(lambda b: y - curve(b, x), truth, x_scale="jac", xtol=1e-15, ftol=1e-15, gtol=1e-15)
    first = {"b": np.array(start, float), "s": np.sqrt(np.mean((y - curve(start, x)) ** 2))}
    fit = dm.mle(lambda p, y: -jnp.log(p["s"]) - ((y - curve(p["b"], x)) / p["s"]) ** 2 / 2, first, y)
    assert_allclose(fit.params["b"], right.x, rtol=1e-4)


def test_a_short_rate_model_from_every_start():
    rates = sm.datasets.macrodata.load_pandas().data["tbilrate"].to_numpy() / 100
    level = rates[:-1]
    change = np.diff(rates)
    target = np.average(level, weights=(change - np.polyval(np.polyfit(level, change, 1), level)) ** 2)
    right = optimize.brentq(lambda power: np.average(level, weights=level ** (2 * power)) - target, 0, 5)

    def moments(p, change):
        drift = change - p[0] - p[1] * level
        variance = drift**2 - p[2] ** 2 * level ** (2 * p[3])
        return jnp.stack([drift, drift * level, variance, variance * level], axis=1)

    for scale in (0.001, 0.01, 0.1, 2):
        for power in (0, 0.5, 1, 1.5):
            assert_allclose(dm.gmm(moments, [0, 0, scale, power], change, covariance=ROBUST).params[3], right, 1e-6)


@pytest.mark.parametrize("rows", [2001, 2000])
def test_a_laplace_location_is_the_median_with_its_standard_error(rows, rng):
    for unit in (1e-4, 1, 1e4):
        y = unit * (3 + rng.laplace(size=rows))
        fit = dm.mle(lambda p, y: -jnp.log(p[1]) - jnp.abs(y - p[0]) / p[1], [0.0, 1.0], y)
        assert_allclose(fit.log_likelihood, -rows * (1 + np.log(np.abs(y - np.median(y)).mean())), atol=1e-6)
        assert_allclose(fit.se, unit / np.sqrt(rows), rtol=0.25)


def test_least_absolute_deviations_solve_their_linear_programme(rng):
    x = np.column_stack([np.ones(2000), 50 + rng.normal(size=2000), rng.exponential(size=2000)])
    y = x @ [1, 2, 3] + 40 * rng.normal(size=2000)
    right = -optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(3), bounds=(-1, 1)).eqlin.marginals
    fit = dm.mle(lambda b, y: -jnp.abs(y - x @ b), np.zeros(3), y)
    assert_allclose(fit.params, right, rtol=1e-6)
    assert_allclose(fit.se, 40 * np.sqrt(np.pi / 2 * np.diag(np.linalg.inv(x.T @ x))), rtol=0.3)


def test_an_estimate_at_a_kink_has_no_derivative():
    slopes = jax.grad(lambda y: dm.mle(lambda m, y: -jnp.abs(y - m) - m**2 / 100, 0.0, y).params)(np.arange(21.0) / 10)
    assert np.isnan(slopes).any()


def test_thin_tails_send_the_degrees_of_freedom_to_infinity():
    for y in samples(lambda rng: rng.normal(size=250), lambda y: stats.kurtosis(y) < -0.1):
        with pytest.raises(dm.EstimationError, match=r"of 'params\[2\]' runs off"):
            dm.mle(lambda p, y: jax.scipy.stats.t.logpdf(y, p[2], p[0], p[1]), [0.0, 1.0, 5.0], y)


def negative_binomial(mean, dispersion, y):
    size = 1 / dispersion
    ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return ways + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))


def underdispersed(count):
    return samples(lambda rng: rng.poisson(3, 250), lambda y: y.var() < y.mean(), count)


@pytest.mark.parametrize("link", [jnp.positive, jnp.square, jnp.exp])
def test_an_edge_that_was_not_declared_gives_no_estimate_from_rounding_error(link):
    def status(y):
        return dm.mle(lambda p, y: negative_binomial(p[0], link(p[1]), y), [1.0, 1.0], y).status

    assert np.all(jax.vmap(status)(underdispersed(40)) != dm.Status.OK)


@pytest.mark.parametrize("low", [0, 1e-12])
def test_a_negative_binomial_without_overdispersion_is_the_poisson_on_its_bound(low):
    for y in underdispersed(12):
        fit = dm.mle(lambda p, y: negative_binomial(*p, y), [1.0, 1.0], y, bounds={1: (low, None)})
        assert fit.on_bound.tolist() == [False, True]
        assert_allclose(fit.log_likelihood, stats.poisson.logpmf(y, y.mean()).sum(), atol=0.01)


@pytest.mark.parametrize("estimator", ["mle", "gmm", "gel"])
def test_a_separated_logit_with_one_coefficient_runs_away(estimator):
    def density(b, x):
        return (x > 0) * b * x - jnp.logaddexp(0, b * x)

    function = density if estimator == "mle" else dm.score(density)
    for x in samples(lambda rng: rng.normal(size=200), lambda _: True):
        with pytest.raises(dm.EstimationError, match="runs off"):
            getattr(dm, estimator)(function, 0.0, x)


def test_a_quadratic_trend_in_calendar_years_is_told_to_centre(rng):
    x = (2000 + np.arange(40)[:, None] / 4) ** np.arange(3)
    with pytest.raises(dm.EstimationError, match="centre it"):
        dm.gmm(lambda b, y: x * (y - x @ b)[:, None], np.zeros(3), rng.normal(size=40), covariance=ROBUST)


def test_a_restriction_on_parameters_alone_is_to_be_substituted(rng):
    def moments(p, x):
        return {"x": x[:, 0] - p["a"], "y": x[:, 1] - p["b"], "sum": p["a"] + p["b"] - 1 + 0 * x[:, 0]}

    with pytest.raises(dm.EstimationError, match=r"'sum'.*substitute"):
        dm.gmm(moments, {"a": 0.0, "b": 0.0}, rng.normal(size=(50, 2)), covariance=ROBUST)


def test_rounds_that_never_settle_name_the_two_step_method(rng, monkeypatch):
    monkeypatch.setattr(iterated, "_MOST_ROUNDS", 3)

    def moments(m, x):
        # Each moment is noisiest, and so has least weight, where it is met.
        return jnp.stack([1 - m + x[:, 0] * jnp.exp(1.5 * m), -1 - m + x[:, 1] * jnp.exp(-1.5 * m)], axis=1)

    shocks = stats.zscore(rng.normal(size=(200, 2)))
    with pytest.raises(dm.EstimationError, match=r'did not settle.*method="two-step"'):
        dm.gmm(moments, 0.3, shocks, covariance=ROBUST)
