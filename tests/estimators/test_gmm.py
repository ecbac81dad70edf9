import fractions
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ar1, assert_fit, central_difference, euler, euler_data, location
from linearmodels import iv
from linearmodels.datasets import mroz
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm
from darkmatter_jax import reference

pytestmark = pytest.mark.slow

EULER, ROBUST, X = euler_data(), dm.Robust(), np.arange(1.0, 6.0)
WAGES = mroz.load().dropna(subset="lwage").assign(const=1.0)
REGRESSORS, INSTRUMENTS = ["const", "exper", "educ"], ["const", "exper", "motheduc", "fatheduc", "huseduc"]


def wage(p, d):
    x, z = (jnp.stack([d[name] for name in names], axis=1) for names in (REGRESSORS, INSTRUMENTS))
    return z * (d["lwage"] - x @ p)[:, None]


def peer(model):
    return model(WAGES["lwage"], WAGES[REGRESSORS[:2]], WAGES["educ"], WAGES[INSTRUMENTS[2:]])


@pytest.mark.parametrize("start", [[0.99, 1.0], [1.0, 0.0], [0.5, 20.0], [1.3, -10.0]])
def test_the_textbook_euler_equation_from_any_start(start):
    fit = dm.gmm(euler, start, EULER, "two-step", ROBUST, errors="textbook")
    assert_allclose(fit.j_test.statistic, 15.53, atol=0.005)
    assert_fit(fit, *reference.gmm(euler, np.array([0.99, 1.0]), EULER, "two-step", reference.robust)[:2])
    expected = reference.gmm(euler, np.array([0.99, 1.0]), EULER)
    assert_fit(default := dm.gmm(euler, start, EULER, errors="textbook"), *expected[:2])
    assert_allclose(default.j_test.statistic, expected.statistic, rtol=1e-6)


def test_linear_instruments_match_linearmodels():
    z, uncentred = WAGES[INSTRUMENTS].to_numpy(), dm.Robust(center=False)
    one_step = dm.gmm(wage, np.zeros(3), WAGES, "one-step", uncentred, weight=np.linalg.inv(z.T @ z), errors="textbook")
    expected = peer(iv.IV2SLS).fit()
    assert_fit(one_step, expected.params, expected.std_errors)
    assert_allclose(one_step.j_test.statistic, peer(iv.IVGMM).fit().j_stat.stat, rtol=1e-8)
    iterated, expected = (
        dm.gmm(wage, np.zeros(3), WAGES, covariance=uncentred, errors="textbook"),
        peer(iv.IVGMM).fit(iter_limit=99, tol=1e-20),
    )
    assert_fit(iterated, expected.params, expected.std_errors)
    assert_allclose(iterated.j_test.chi2_pvalue, expected.j_stat.pval, rtol=1e-6)


def test_the_continuously_updated_fit_minimises_s_and_reports_every_minimum():
    fit = dm.gmm(euler, [0.99, 1.0], EULER, "cue", ROBUST)
    assert_allclose([fit.params[1], fit.j_test.statistic], [1.3284, 10.623], rtol=1e-4)
    assert dm.k_test(euler, fit.params, EULER, ROBUST).statistic < 1e-10
    starts = [[1.0, 1.0], [1.01, 2.0], [0.5, 250.0], [0.4, 280.0]]
    minima = dm.multistart(dm.gmm, euler, starts, EULER, method="cue", covariance=ROBUST)
    assert_allclose([found.params[1] for found in minima.distinct], [272, 1.3284], rtol=0.01)
    assert minima.counts == [2, 2]
    assert "need not be the plausible one" in str(minima)


def test_a_continuously_updated_fit_with_the_default_covariance_lowers_j():
    iterated, updated = (dm.gmm(euler, [0.99, 1.0], EULER, method) for method in ("iterated", "cue"))
    assert updated.j_test.statistic < iterated.j_test.statistic
    assert_allclose(updated.covariance.bandwidth, iterated.covariance.bandwidth, rtol=1e-6)


def test_the_default_does_not_depend_on_units(rng):
    def rescaled(p, d):
        return euler(p * d["of_params"], d) * d["of_moments"]

    expected = dm.gmm(euler, [0.99, 1.0], EULER)
    for _ in range(10):
        units = {"of_params": 10.0 ** rng.integers(-12, 12, 2), "of_moments": 10.0 ** rng.integers(-12, 12, 3)}
        fit = dm.gmm(rescaled, np.array([0.99, 1.0]) / units["of_params"], EULER | units)
        assert_fit(fit, expected.params / units["of_params"], expected.se / units["of_params"])


def test_the_default_converges_and_covers_with_many_correlated_moments(rng):
    fits = jax.vmap(lambda x: dm.gmm(location, {"m": 1.0}, x))(ar1(rng, (200, 400, 25), 0.5).swapaxes(0, 1))
    low, high = fits.confidence_interval()
    assert fits.converged.all()
    assert 0.91 < np.mean((low["m"] < 0) & (high["m"] > 0)) < 0.98
    assert np.mean(fits.j_test.pvalue < 0.05) < 0.1


def spread(p, x):
    return {"mean": x - p["m"], "variance": (x - p["m"]) ** 2 - p["s"] ** 2}


@pytest.mark.parametrize("bounds", [None, {"s": (0, None)}, {"s": (None, 0)}])
def test_a_start_at_a_maximum_moves_on(bounds):
    fit = dm.gmm(spread, {"m": 3.0, "s": 0.0}, X, covariance=ROBUST, bounds=bounds)
    assert_allclose(fit.params["s"] ** 2, 2)
    assert not fit.on_bound.any()


def test_a_binding_bound_equals_fixing_and_has_no_standard_error():
    bounded = dm.gmm(euler, [1.0, 3.0], EULER, covariance=ROBUST, bounds={1: (2, 10)})
    fixed = dm.gmm(euler, [1.0, 3.0], EULER, covariance=ROBUST, fixed={1: 2.0})
    assert bounded.params[1] == 2
    assert bounded.on_bound.tolist() == [False, True]
    assert_allclose([*bounded.params, *bounded.se], [*fixed.params, fixed.se[0], np.nan], rtol=1e-7)
    assert (fixed.names, fixed.se[1], fixed.j_test.df) == (("params[0]",), 0, 2)
    assert "on bound" in str(bounded)
    with pytest.raises(ValueError, match="on a bound"):
        bounded.delta(lambda p: p[0] * p[1])
    slack = dm.gmm(euler, [1.0, 0.0], EULER, covariance=ROBUST, bounds=[(0.5, 1.5), (0, None)])
    assert_allclose(slack.params[1], 0.78672, rtol=1e-5)


def test_a_model_keeps_its_fixed_parameters_and_the_user_s_order():
    economy = dm.models.BillRate()
    start = {name: economy.params[name] for name in ("a", "sigma", "gamma", "rho", "mu")}
    fit = dm.gmm(economy.model, start, economy.data, covariance=ROBUST)
    assert (fit.names, list(fit.params), fit.params["gamma"]) == (("a", "sigma", "rho", "mu"), list(start), 2)
    assert_allclose(fit.sensitivity @ fit.jacobian, -np.eye(4), atol=1e-9)


@pytest.mark.parametrize(
    ("moments", "start", "status", "message"),
    [
        (lambda p, x: {"a": x - p["a"] * p["b"], "b": x**2 - 11}, {"a": 1, "b": 1}, "NOT_IDENTIFIED", "'a', 'b' are"),
        (lambda p, x: {"a": x - p["a"], "b": x**2 - 11}, {"a": 1, "b": 1}, "NOT_IDENTIFIED", "parameters 'b' are"),
        (lambda p, x: {"a": x + p["a"] ** 2}, {"a": 1}, "NOT_IDENTIFIED", "'a'"),
        (lambda p, x: {"a": (x < p["a"]) - 0.5}, {"a": 1.5}, "JUMPS", "'a' jumps"),
        (lambda p, x: {"a": x + jnp.exp(-p["a"])}, {"a": 0}, "RUNAWAY", "'a' runs off"),
        (lambda p, x: {"a": x * jnp.exp(-p["a"])}, {"a": 0}, "RUNAWAY", "'a' runs off"),
        (lambda p, x: {"a": x - jnp.tanh(p["a"])}, {"a": 0}, "RUNAWAY", "'a' runs off"),
        (lambda p, x: {"a": x - p["a"], "b": 2 * (x - p["a"])}, {"a": 0}, "REDUNDANT_MOMENTS", "singular.*'a', 'b'"),
    ],
)
def test_failures_are_named(moments, start, status, message):
    with pytest.raises(dm.EstimationError, match=message) as caught:
        dm.gmm(moments, start, X, covariance=ROBUST)
    partial = caught.value.result
    assert partial.status == dm.Status[status]
    assert np.isnan(partial.params["a"])
    assert np.isfinite(partial.last_point["a"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "twostep"}, "Did you mean 'two-step'"),
        ({"bounds": {"m": (1, 2)}}, "start of 'm' is outside"),
        ({"bounds": {"m": (1, -1)}}, "not below"),
        ({"bounds": {"mm": (-1, 1)}}, "Did you mean 'm'"),
        ({"bounds": {"m": 3}}, "pair"),
        ({"fixed": "m"}, "nothing to estimate"),
        ({"weight": [[0.0]]}, "singular"),
        ({"weight": np.eye(2)}, "1 × 1"),
        ({"optimizer": "adam"}, "optax"),
        ({"start": {"m": 0, "other": 0}}, "1 moments cannot identify 2"),
        ({"moments": lambda p, x: {"gap": x - jnp.log(p["m"])}}, "'gap' has an infinite value in row 0 at the start"),
        ({"moments": lambda p, x: {"gap": x - jnp.sqrt(p["m"])}}, "derivative of moment 'gap'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.gmm(**{"moments": location, "start": {"m": 0.0}, "data": X, "covariance": ROBUST} | options)


def test_an_exactly_identified_mean_is_student_s_and_has_no_j_test():
    fit = dm.gmm(location, {"m": 0.0}, X, covariance=ROBUST)
    width = stats.t(4).ppf(0.95) * X.std() / np.sqrt(5)
    assert_allclose([end["m"] for end in fit.confidence_interval(0.9)], [3 - width, 3 + width])
    assert np.isnan(fit.j_test.pvalue)
    assert "no degrees of freedom" in str(fit)


def test_failed_lanes_are_flagged_and_alone():
    def fit(x, low):
        return dm.gmm(location, {"m": 0.0}, x, covariance=ROBUST, bounds={"m": (low, 9)})

    fits = jax.jit(jax.vmap(fit))(np.stack([X, X * np.nan, 0 * X, X]), np.array([-1.0, -1, -1, 1]))
    assert [dm.Status(code).name for code in fits.status.tolist()] == [
        "OK",
        "NOT_FINITE",
        "REDUNDANT_MOMENTS",
        "INVALID_INPUT",
    ]
    assert_allclose(fits.params["m"], [3, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    "options",
    [{}, *({"method": method, "covariance": ROBUST} for method in ("one-step", "two-step", "cue"))],
    ids=["default", "one-step", "two-step", "cue"],
)
def test_estimates_are_differentiable_in_data_and_fixed_parameters(options):
    x = np.random.default_rng(1).exponential(size=80)

    def moments(p, x):
        return {"first": x - p["m"], "second": x**2.0 - p["k"] * p["m"] ** 2}

    @jax.jit
    def estimate(step):
        fit = dm.gmm(moments, {"m": 1.0, "k": 2 + step}, x - 0.01 + step * np.cos(x), fixed="k", **options)
        return fit.params["m"] + fit.se["m"]

    assert_allclose(jax.grad(estimate)(0.0), central_difference(estimate, 0.0, 1e-4), rtol=1e-5)


def test_second_derivative_of_an_estimate():
    def root(scale):
        return dm.gmm(lambda p, x: {"cube": scale * x - p**3}, 1.0, X, covariance=ROBUST).params

    assert_allclose(jax.jit(jax.hessian(root))(1.0), -2 / 9 * 3 ** (1 / 3), rtol=1e-8)


def test_an_optax_optimizer_escapes_a_false_minimum():
    def rippled(p, x):
        return {"mean": x - p, "wave": 30 * (jnp.cos(p - 3) - 1) + (x - 3) ** 2 - 2}

    options = {"method": "one-step", "covariance": ROBUST}
    assert dm.gmm(rippled, 22.0, X, **options).params > 20
    # Its first step has the length of its learning rate, which clears the ripples in between.
    assert_allclose(dm.gmm(rippled, 22.0, X, **options, optimizer=optax.adam(19.0)).params, 3)


def test_new_values_do_not_compile(no_compilation):
    dm.gmm(lambda p, x: {"mean": x - 2.0 * p["m"]}, {"m": 0}, X, covariance=ROBUST)
    with no_compilation():
        fit = dm.gmm(lambda p, x: {"mean": x - 3.0 * p["m"]}, {"m": 1}, 2 * X, covariance=ROBUST, bounds={"m": (0, 9)})
    assert_allclose(fit.params["m"], 2)


def test_a_hopeless_start_spoils_no_other_and_a_far_one_arrives():
    starts = [[1.0, 1e5], [1.0, 1.0], [1.0, 2.0]]
    for method, gamma in (("iterated", 0.78672), ("cue", 1.3284)):
        minima = dm.multistart(dm.gmm, euler, starts, EULER, method=method, covariance=ROBUST)
        assert_allclose(minima.fits.params[1:, 1], gamma, rtol=1e-4)
    for gamma in (130.0, 150.0, 500.0):
        assert_allclose(dm.gmm(euler, [1.0, gamma], EULER, "cue", ROBUST).params[1], 1.3284, rtol=1e-4)


@pytest.mark.parametrize("power", [1, 2])
def test_the_identity_weight_with_an_instrument_in_dollars(rng, power):
    income, z, error = 5e4 * rng.lognormal(0, 0.3, 300), rng.normal(size=(2, 300)), rng.normal(size=300)
    instruments = np.column_stack([np.ones(300), *z, income**power])
    x = np.column_stack([np.ones(300), z.sum(axis=0) + error, income])
    y = x @ [1, 1, 1e-5] + error
    exact = np.vectorize(fractions.Fraction)
    g = exact(instruments.T @ x)
    normal = g.T @ g
    adjugate = np.array([np.cross(normal[(row + 1) % 3], normal[(row + 2) % 3]) for row in range(3)])
    loadings = (adjugate @ g.T / (adjugate[0] @ normal[0])).astype(float) @ instruments.T
    params = loadings @ y
    errors = np.linalg.norm(loadings * (y - x @ params), axis=1)
    for start, (kind, tolerance) in itertools.product(
        (np.zeros(3), [5, -5, 1e-3]), {"textbook": 1e-4, "influence": 0.05}.items()
    ):
        fit = dm.gmm(
            lambda p, d: instruments * (y - x @ p)[:, None],
            start,
            None,
            "one-step",
            dm.Robust(center=False),
            errors=kind,
        )
        assert_fit(fit, params, errors, tolerance)


def test_an_identity_weight_on_absurd_scales_is_right_or_blamed():
    def fit(scale):
        return dm.gmm(lambda p, d: euler(p, d) * np.array([scale, 1, 1]), [0.99, 1.0], EULER, "two-step", ROBUST)

    expected = fit(1e4).params
    for scale in 10.0 ** np.arange(5, 15):
        try:
            found = fit(scale).params
        except dm.EstimationError as error:
            found = expected if "different scales" in str(error) else np.nan
        assert_allclose(found, expected, rtol=1e-4)


def test_a_variance_at_zero_is_on_its_bound():
    fit = dm.gmm(lambda s, x: {"square": x**2 - 20 - s**2}, 0.5, X, covariance=ROBUST, bounds=[(0, None)])
    assert fit.on_bound.all()
