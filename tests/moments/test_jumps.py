"""A moment that jumps gets its smoothed slope or a refusal. One that is merely curved or kinked keeps its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import noise, two_signals, two_signals_worst_case
from numpy.testing import assert_allclose
from scipy import stats

import darkmatter_jax as dm

ROBUST = dm.Robust()
X = np.random.default_rng(0).normal(size=20_000)


def below(p, x):
    return {"below": (x < p["m"]) - 0.5}


def test_a_median_restriction_adds_what_it_should(rng):
    model = dm.Model(lambda p, x: {"mean": x - p["m"]}, below)
    assert dm.fragility(model, {"m": 0.0}, X, ROBUST).dark_matter < 0.03
    # The median is the efficient estimate of a Laplace law, with half the variance of the mean.
    result = dm.fragility(model, {"m": 0.0}, rng.laplace(size=20_000), ROBUST)
    assert_allclose(result.worst_case, 2, rtol=0.2)
    assert "'below' is smoothed" in " ".join(str(result).split())


def test_a_median_is_estimated_with_its_standard_error():
    fit = dm.gmm(below, {"m": 0.5}, X, covariance=ROBUST)
    assert abs(fit.params["m"] - np.median(X)) < 0.1 * fit.se["m"]
    assert_allclose(fit.se["m"], np.sqrt(np.pi / 2 / len(X)), rtol=0.1)


@pytest.mark.slow
def test_the_error_of_a_share_below_an_estimated_line():
    def moments(p, y):
        return {"mean": y - p["mu"], "below": (y < p["mu"]) - p["share"]}

    y = np.exp(X / 2)
    fit = dm.gmm(moments, {"mu": 1.0, "share": 0.3}, y)
    assert_allclose(fit.params["share"], np.mean(y < y.mean()))
    assert_allclose(
        fit.se["share"], np.std((y < y.mean()) + stats.lognorm.pdf(y.mean(), 0.5) * y) / len(y) ** 0.5, rtol=0.05
    )


def by_bisection(theta):
    def halve(_, ends):
        middle = ends.mean()
        return jnp.where(middle < 3 * theta, ends.at[0].set(middle), ends.at[1].set(middle))

    return jax.lax.fori_loop(0, 60, halve, jnp.array([-10.0, 10.0]))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("price", "is_smoothed"),
    [
        (by_bisection, True),
        (lambda theta: jnp.where(theta > 0.02, 0.06 + 9 * (theta - 0.02), 3 * theta), False),
        (lambda theta: jnp.where(theta > 0.02, 1e6, 3 * theta), False),
        (lambda theta: jnp.where(theta > 0, 0.06 * jnp.sqrt(100 * theta), jnp.nan), False),
    ],
    ids=["bisection", "kink", "penalty", "edge"],
)
def test_only_a_real_jump_is_smoothed(price, is_smoothed):
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - price(p["theta"])})
    result = dm.fragility(model, {"theta": 0.01}, noise(), ROBUST)
    assert_allclose(result.worst_case, two_signals_worst_case(noise(), 3), rtol=1e-9)
    assert result.remarks.smoothed.tolist() == [False, is_smoothed]


def test_a_point_on_one_large_jump_is_refused_by_name():
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - p["theta"] - (p["theta"] > 1)})
    with pytest.raises(ValueError, match="'y' jumps"):
        dm.fragility(model, {"theta": 1.0}, noise(), ROBUST)


@pytest.mark.slow
def test_methods_that_need_a_smooth_objective_refuse():
    with pytest.raises(dm.EstimationError, match="'below' jumps"):
        dm.gel(lambda p, x: {"mean": x - p["m"]} | below(p, x), {"m": 0.0}, X[:500], lags=0)
    with pytest.raises(dm.EstimationError, match="jumps"):
        dm.mle(lambda p, x: -((x - p["m"]) ** 2) / 2 + (x > p["m"]), {"m": 0.0}, X[:500])


@pytest.mark.slow
def test_the_measure_s_gradient_sees_the_curvature_of_a_kink():
    """E max(x − θ, 0) has the slope −P(x > θ), whose own slope is the density, though autodiff finds none."""
    model = dm.Model(two_signals().baseline, lambda p, d: {"y": d["y"] - 5 * jnp.maximum(d["z"] - p["theta"], 0)})
    data = noise(len(X), 1) | {"z": X}

    def worst_case(theta):
        return dm.fragility(model, {"theta": theta}, data, ROBUST).worst_case

    assert_allclose(jax.grad(worst_case)(0.5), (worst_case(0.6) - worst_case(0.4)) / 0.2, rtol=0.15)
