"""A user's own economy, measured by simulation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.models import Economy, RareDisaster

SMALL = {"paths": 16, "periods": 2000}
SLOPE = 2.0


class Signals(Economy):
    """x is theta plus AR(1) noise and y is SLOPE * theta plus white noise."""

    defaults: ClassVar = {"theta": 1.0, "root": 0.5, "noise": 1.0}
    model = dm.Model(
        baseline=lambda p, d: {"x": d["x"] - p["theta"]},
        restrictions=lambda p, d: {"y": d["y"] - SLOPE * p["theta"]},
        fixed=("root", "noise"),
    )

    def requirements(self):
        return {"`root` must lie between -1 and 1.": abs(self.params["root"]) < 1}

    def simulate(self, key, n):
        p, shocks = self.params, jax.random.normal(key, (2, n))
        _, errors = jax.lax.scan(lambda last, shock: (p["root"] * last + shock,) * 2, 0.0, shocks[0])
        return {"x": p["theta"] + errors, "y": SLOPE * p["theta"] + p["noise"] * shocks[1]}


class Uncorrelated(Signals):
    defaults: ClassVar = Signals.defaults | {"root": 0.0}
    covariance = dm.Robust()


def test_serial_correlation_is_allowed_for_by_default():
    result = Signals(root=0.8).fragility(**SMALL)
    assert abs(result.worst_case - (1 + (SLOPE / 0.2) ** 2)) < 4 * result.monte_carlo_error < 0.2 * result.worst_case
    assert result.s_test.pvalue > 1e-3
    assert "Monte Carlo standard error" in " ".join(str(result).split())
    assert result.to_dict()["monte_carlo_error"] == result.monte_carlo_error


def test_the_stated_error_is_the_spread_over_keys_and_bad_lanes_are_flagged():
    def measure(key, point):
        return Uncorrelated(**point).fragility(key=key, paths=16, periods=200)

    runs = dm.sweep(measure, {"root": [0.0, 1.01]}, key=jax.random.key(0), replications=300)
    worst_case, error = runs.values.worst_case, runs.values.monte_carlo_error
    assert_allclose(worst_case[0].mean(), 1 + SLOPE**2, rtol=0.01)
    assert_allclose(np.sqrt(np.mean(error[0] ** 2)), worst_case[0].std(), rtol=0.15)
    assert np.isnan([worst_case[1], error[1]]).all()
    assert runs.failures == {dm.Status.INVALID_INPUT: 300}
    assert "monte_carlo_error" in runs.to_frame()


def test_a_simulation_is_differentiable():
    slope = jax.jit(jax.grad(lambda noise: Uncorrelated(noise=noise).fragility(**SMALL).worst_case))(1.0)
    assert_allclose(slope, -2 * SLOPE**2, rtol=0.05)


def test_a_changed_global_is_seen_and_compiles_nothing(monkeypatch, no_compilation):
    assert_allclose(Uncorrelated().fragility(**SMALL).worst_case, 5, rtol=0.05)
    monkeypatch.setitem(globals(), "SLOPE", 3.0)
    with no_compilation():
        result = Uncorrelated().fragility(**SMALL)
    assert_allclose(result.worst_case, 10, rtol=0.05)


def test_a_failure_is_explained():
    with pytest.raises(ValueError, match="'y' are redundant"):
        Uncorrelated(noise=0).fragility(**SMALL)


def test_the_derivative_of_a_discrete_draw_is_refused():
    def slope(name):
        measure = jax.grad(lambda value: RareDisaster(**{name: value}).fragility(method="simulation", **SMALL).total)
        return jax.eval_shape(measure, RareDisaster().params[name])

    with pytest.raises(TypeError, match="jump"):
        slope("p")
    assert slope("xi").shape == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Signals(root=1), "`root`"),
        (lambda: Signals().replace(root=-2), "`root`"),
        (lambda: Signals().replace(rot=0), "Did you mean 'root'"),
        (lambda: Signals(theta=jnp.inf), "`theta`"),
        (lambda: Signals().fragility(method="quadrature"), "no `quadrature`"),
        (lambda: Signals().fragility(paths=1), "`paths`"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
