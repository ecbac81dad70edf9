"""A user's own economy, measured by simulation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import darkmatter_jax as dm
from darkmatter_jax.models import Economy, RareDisaster

pytestmark = pytest.mark.slow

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


class LongRun(Signals):
    """x has a small slow component, which a bandwidth for one path mostly misses."""

    def simulate(self, key, n):
        data, noise = super().simulate(key, n), jax.random.normal(jax.random.fold_in(key, 1), (n,))
        return data | {"x": 0.956 * self.params["theta"] + 0.044 * data["x"] + noise}


def test_a_slow_component_leaves_no_bias_beyond_the_stated_error():
    def measure(key, point):
        return LongRun(**point).fragility(key=key, periods=8192)

    roots = np.array([0.9, 0.97])
    runs = dm.sweep(measure, {"root": roots}, key=jax.random.key(0), replications=20).values
    exact = 1 + SLOPE**2 * (1 + (0.044 / (1 - roots)) ** 2)
    scores = (runs.worst_case - exact[:, None]) / runs.monte_carlo_error
    assert np.abs(scores.mean(axis=1)).max() < 1
    assert np.median(runs.monte_carlo_error / runs.worst_case) < 0.1


class Noisier(RareDisaster):
    def simulate(self, key, n):
        data, noise = super().simulate(key, n), jax.random.normal(jax.random.fold_in(key, 1), (n,))
        return data | {"excess_return": data["excess_return"] + 0.3 * noise}


def test_a_changed_simulator_does_not_get_its_parents_quadrature():
    result, variance = Noisier().fragility(**SMALL), 0.1914**2 * (1 - 0.59**2)
    exact = RareDisaster().fragility().dark_matter * variance / (variance + 0.3**2)
    assert abs(result.dark_matter - exact) < 4 * result.monte_carlo_error


class Noise:
    def simulate(self, key, n):
        return Noisier(**self.params).simulate(key, n)


def test_nor_does_one_that_is_mixed_in_unless_it_asks_again():
    class Mixed(Noise, RareDisaster):
        pass

    class Confirmed(Mixed):
        quadrature = RareDisaster.quadrature

    assert Mixed().fragility(**SMALL).monte_carlo_error > 0
    assert Confirmed().fragility().monte_carlo_error == Mixed().fragility(method="quadrature").monte_carlo_error == 0


def test_a_subclass_of_a_pure_economy_may_read_globals(monkeypatch):
    class Reading(RareDisaster):
        def quadrature(self):
            nodes, weights = super().quadrature()
            return nodes | {"excess_return": SLOPE * nodes["excess_return"]}, weights

    before = Reading().fragility().worst_case
    monkeypatch.setitem(globals(), "SLOPE", 1.0)
    assert before != Reading().fragility().worst_case == pytest.approx(float(RareDisaster().fragility().worst_case))


def test_an_economy_is_solved_once_and_prints_its_values():
    solved = []

    class Solved(Signals):
        def solve(self, params):
            solved.append(params)
            return 2 * params["theta"]

    economy = Solved(theta=3)
    assert (economy.equilibrium, economy.status, economy.replace(theta=4).equilibrium) == (6, dm.Status.OK, 8)
    assert jax.jit(lambda theta: economy.replace(theta=theta).equilibrium)(5.0) == 10
    assert len(solved) == 3
    assert repr(economy) == "Solved(theta=3.0, root=0.5, noise=1.0)"


class NoSlope(Uncorrelated):
    defaults: ClassVar = Uncorrelated.defaults | {"a": 0.0}
    model = dm.Model(
        baseline=Signals.model.baseline,
        restrictions=lambda p, d: {"y": d["y"] - SLOPE * p["theta"] - p["a"] * (d["x"] - p["theta"])},
        nuisance="a",
        fixed=("root", "noise"),
    )


class Keyless(Uncorrelated):
    def simulate(self, key, n):
        return super().simulate(key, n) | {"y": SLOPE + np.random.default_rng(0).normal(size=n)}


@pytest.mark.parametrize(
    ("economy", "message"),
    [(NoSlope(), "slope in 'a'"), (Keyless(), "'y' are the same on every path"), (LongRun(root=0.999), "`periods`")],
)
def test_a_simulation_that_cannot_answer_is_refused(economy, message):
    with pytest.raises(ValueError, match=message):
        economy.fragility(**SMALL)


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
