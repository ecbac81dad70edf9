import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from arch import arch_model
from arch.data import sp500
from helpers import ar1, assert_fit, central_difference
from jax.scipy.stats import bernoulli
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax import reference

pytestmark = pytest.mark.slow

SPECTOR = sm.datasets.spector.load_pandas()
GRADES = {"y": SPECTOR.endog.to_numpy(), "x": sm.add_constant(SPECTOR.exog).to_numpy()}
X = np.random.default_rng(0).normal(size=100)


def logit(p, d):
    return d["y"] * (d["x"] @ p) - jnp.logaddexp(0, d["x"] @ p)


def normal(p, x):
    return -jnp.log(p["sigma"]) - ((x - p["mu"]) / p["sigma"]) ** 2 / 2


def test_logit_matches_statsmodels_and_the_reference():
    peer = sm.Logit(GRADES["y"], GRADES["x"])
    plain, robust = peer.fit(disp=0), peer.fit(disp=0, cov_type="HC0")
    scores, groups = peer.score_obs(plain.params), np.arange(32) % 8
    clustered = peer.fit(disp=0, cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False})
    for covariance, se in [
        ("hessian", plain.bse),
        ("sandwich", robust.bse),
        ("opg", np.sqrt(np.diag(np.linalg.inv(scores.T @ scores)))),
        (dm.Clustered(groups), clustered.bse),
    ]:
        assert_fit(fit := dm.mle(logit, np.zeros(4), GRADES, covariance), plain.params, se)
        assert_allclose(fit.log_likelihood, plain.llf)
    twin = reference.mle(lambda p, d: d["y"] * (d["x"] @ p) - np.log(1 + np.exp(d["x"] @ p)), np.zeros(4), GRADES)
    assert_fit(twin, plain.params, robust.bse)


def test_a_garch_recursion_matches_arch():
    returns = 100 * sp500.load()["Adj Close"].pct_change().dropna().to_numpy()[:1500]

    def garch(p, y):
        squares = (y - p[0]) ** 2
        lagged = jnp.concatenate([jnp.ones(1), squares[:-1]])
        variance = jax.lax.scan(lambda h, square: (p[1] + p[2] * square + p[3] * h,) * 2, 1.0, lagged)[1]
        return -(jnp.log(2 * np.pi * variance) + squares / variance) / 2

    expected = arch_model(returns).fit(disp="off", backcast=1.0, tol=1e-12)
    fit = dm.mle(garch, [0, 0.5, 0.3, 0.3], returns, bounds=[(None, None), (0, None), (0, 1), (0, 1)])
    assert_fit(fit, expected.params, expected.std_err, 5e-3)
    assert_allclose(fit.log_likelihood, expected.loglikelihood, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_a_normal_sample_in_any_units_from_one_start(scale):
    fit = dm.mle(normal, {"mu": 0.0, "sigma": 1.0}, scale * X, "hessian")
    assert_allclose(list(fit.params.values()), scale * np.array([X.mean(), X.std()]), rtol=1e-8)
    assert_allclose(list(fit.se.values()), scale * X.std() / np.sqrt([100, 200]), rtol=1e-8)


def test_a_dummy_for_one_row_is_estimated():
    fit = dm.mle(lambda p, x: normal({"mu": p[0] + p[1] * (np.arange(100) == 0), "sigma": 1}, x), [0, 0], X, "hessian")
    assert_allclose(fit.params, [X[1:].mean(), X[0] - X[1:].mean()])


def test_a_start_at_a_stationary_point_moves_on_and_both_modes_are_found():
    def mixture(p, x):
        return jnp.logaddexp(-((x - p["m"]) ** 2) / 2, -((x + p["m"]) ** 2) / 2)

    x = np.array([-3.0, -2, 2, 3])
    assert_allclose(abs(dm.mle(mixture, {"m": 0.0}, x).params["m"]), 2.5, atol=1e-3)
    minima = dm.multistart(dm.mle, mixture, {"m": [-4, -1, 1, 2, 3]}, x)
    assert (sorted(minima.counts), minima.failures) == ([2, 3], {})


def test_separation_and_collinearity_fail_by_name():
    separated = {"y": 1.0 * (X > 0), "x": np.column_stack([np.ones(100), X])}
    with pytest.raises(dm.EstimationError, match=r"'params\[1\]' runs off"):
        dm.mle(logit, np.zeros(2), separated)
    partly = {"y": 1.0 * (np.roll(X, 1) > 0) * (X < 1), "x": np.column_stack([np.ones(100), X >= 1])}
    with pytest.raises(dm.EstimationError, match=r"of 'params\[1\]' runs off"):
        dm.mle(logit, np.zeros(2), partly)
    with pytest.raises(dm.EstimationError, match=r"parameters 'params\[1\]', 'params\[4\]' are not identified"):
        dm.mle(logit, np.zeros(5), GRADES | {"x": np.column_stack([GRADES["x"], 3 * GRADES["x"][:, 1]])})


def test_bad_densities_are_refused():
    with pytest.raises(ValueError, match="Do not sum"):
        dm.mle(lambda p, x: normal(p, x).sum(), {"mu": 0, "sigma": 1}, X)
    with pytest.raises(ValueError, match=r"'log_density' has a missing value.*at the start"):
        dm.mle(normal, {"mu": 0, "sigma": -1}, X)


def test_correlated_scores(rng):
    fit = dm.mle(normal, {"mu": 0, "sigma": 1}, ar1(rng, 20_000, 0.8), dm.HAC(), fixed="sigma")
    assert_allclose(fit.se["mu"], 5 / np.sqrt(20_000), rtol=0.1)


def test_estimates_are_differentiable_in_a_fixed_parameter_and_a_binding_bound():
    def sigma(mu):
        return dm.mle(normal, {"mu": mu, "sigma": 1.0}, X, fixed="mu").params["sigma"]

    def bounded(low):
        return dm.mle(normal, {"mu": 3.0, "sigma": 1.0}, X, bounds={"mu": (low, None)}).params["sigma"]

    expected = central_difference(lambda mu: np.sqrt(np.mean((X - mu) ** 2)), 1.0)
    assert_allclose([jax.grad(sigma)(1.0), jax.grad(bounded)(1.0)], expected, rtol=1e-8)


def test_the_score_is_a_moment_function_and_a_baseline():
    fit, as_gmm = (
        dm.mle(logit, np.zeros(4), GRADES),
        dm.gmm(dm.score(logit), np.zeros(4), GRADES, covariance=dm.Robust()),
    )
    assert_fit(as_gmm, fit.params, fit.se)

    def prices(p, d):
        return {"price": d["y"] - 3 * p["mu"] - p["a"], "level": d["z"] - p["a"]}

    data = dict(zip("xyz", np.random.default_rng(1).normal(size=(3, 50_000)), strict=True)) | {"note": ["text"] * 9}
    model = dm.Model(dm.score(lambda p, d: normal(p, d["x"])), prices, nuisance="a")
    result = dm.fragility(model, {"mu": 0, "sigma": 1, "a": 0}, data, dm.Robust())
    assert_allclose(result.eigenvalues, [5.5, 1], rtol=0.03)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_units_of_a_pseudo_likelihood_do_not_matter(scale):
    def fit(scale):
        t = np.linspace(0, 3, 100)
        return dm.mle(lambda k, y: -((y - scale * jnp.exp(-k * t)) ** 2), 0.1, scale * (np.exp(-0.7 * t) + 0.05 * X))

    assert_fit(fit(scale), fit(1.0).params, fit(1.0).se)


@pytest.mark.parametrize(
    ("density", "data"),
    [(lambda s, x: -jnp.log1p(s**2) - x**2 / (1 + s**2), 0.8 * X), (lambda p, x: bernoulli.logpmf(x, p), 0 * X)],
)
def test_a_bound_with_no_slope_or_no_derivative_is_marked(density, data):
    fit = dm.mle(density, 0.5, data, bounds=[(0, 1)])
    assert fit.on_bound.all()
    assert_allclose([fit.params, fit.se], [0, np.nan], atol=1e-12)


def test_a_table_shows_the_digits_that_the_standard_error_supports():
    assert f"{2000 + 0.3 * X.mean():,.3f}" in str(dm.mle(normal, {"mu": 0.0, "sigma": 1.0}, 2000 + 0.3 * X))
