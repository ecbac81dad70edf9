"""A model that has no fragility is refused with the names of the moments or parameters at fault."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import AT_ZERO, ar1, two_signals
from jax.experimental.ode import odeint

import darkmatter_jax as dm

DATA = dict(zip("xyz", ar1(np.random.default_rng(0), (100, 3), 0.6).T, strict=True))
PARAMS = {"theta": 0.0, "psi": 0.0}


def baseline(p, d):
    return {"x": d["x"] - p["theta"]}


def prices(p, d):
    return {"y": d["y"] - p["theta"] - p["psi"], "z": d["z"] - p["psi"]}


def with_restriction(extra):
    return dm.Model(baseline, lambda p, d: prices(p, d) | {"extra": extra(p, d)}, nuisance="psi")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_restriction(lambda p, d: d["x"] - 1e6 * d["z"]), "'x', 'z', 'extra' are redundant"),
        (with_restriction(lambda p, d: 0 * d["x"] + 0.1), "'extra' are redundant: they have the same value"),
        (with_restriction(lambda p, d: jnp.log(d["x"] + p["psi"])), r"'extra' has a missing value \(NaN\) in row \d"),
        (with_restriction(lambda p, d: d["x"] ** 2 + jnp.sqrt(p["psi"])), "derivative of moment 'extra'.*in 'psi'"),
        (dm.Model(baseline, prices), "cannot identify 'psi'.*`nuisance`"),
        (dm.Model(lambda p, d: {"x": d["x"] - p["theta"] - p["psi"]}, prices), "cannot identify 'theta', 'psi'"),
        (dm.Model(baseline, prices, nuisance="theta"), "baseline moment 'x' depends on the nuisance parameter 'theta'"),
        (dm.Model(baseline, two_signals().restrictions, nuisance="psi"), "restrictions cannot identify.*'psi'"),
        (dm.Model(baseline, prices, nuisance="psy"), "Did you mean 'psi'"),
        (dm.Model(baseline, prices, fixed=("theta", "psi")), "Every parameter"),
        (dm.Model(baseline, baseline), "both have a moment 'x'"),
        (baseline, "must be a dm.Model"),
    ],
)
def test_faults_in_the_model(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.fragility(model, PARAMS, DATA, dm.Robust())


@pytest.mark.parametrize(
    ("restrictions", "message"),
    [
        (lambda p, d: jnp.mean(d["y"]), "averaged"),
        (lambda p, d: jnp.array([d["y"].mean(), d["z"].mean()]), "averaged"),
        (lambda p, d: {"y": d["y"].mean(keepdims=True)}, "averaged"),
        (lambda p, d: jnp.stack([d["y"], d["z"]]), "different numbers of rows"),
        (lambda p, d: {"y": d["y"][1:]}, "different numbers of rows"),
        (lambda p, d: jnp.ones((100, 2, 2)), "Reshape"),
        (lambda p, d: [d["y"], d["z"]], "jnp.stack"),
        (lambda p, d: d["y"].shift(1), "build lags before"),
        (lambda p, d: d.y, "plain dict"),
        (lambda p, d: odeint(lambda y, t: -y, d["y"], jnp.arange(2.0))[1], "custom_jvp"),
        (lambda p, d: None, "NoneType"),
        (lambda p, d: {}, "no moments"),
        (lambda p, d: {"y": d["Y"]}, "Did you mean 'y'"),
        (lambda p, d: {"y": d["y"] - p["thetta"]}, "Did you mean 'theta'"),
        (lambda p, d: {"y": np.exp(d["y"])}, "jax.numpy"),
        (lambda p, d: {"y": d["y"] if p["theta"] > 0 else d["z"]}, "jnp.where"),
    ],
)
def test_faults_in_a_moment_function(restrictions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.fragility(dm.Model(baseline, restrictions), AT_ZERO, DATA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (lambda p: 1.0, "constant"),
        (lambda p: p["theta"] + p["psi"], "nuisance parameter 'psi'"),
        (lambda p: [p["theta"], p["theta"]], "2 values"),
        ("theta", "lambda p"),
    ],
)
def test_faults_in_a_feature(feature, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dm.fragility(dm.Model(baseline, prices, nuisance="psi"), PARAMS, DATA, dm.Robust(), feature)


def test_redundancy_is_seen_through_prewhitening():
    with pytest.raises(ValueError, match="'x', 'z', 'extra' are redundant"):
        dm.fragility(with_restriction(lambda p, d: d["x"] + d["z"]), PARAMS, DATA)


def test_a_derivative_that_is_only_rounding_error_identifies_nothing():
    model = dm.Model(lambda p, d: {"spread": (d["x"] - p["theta"]) ** 2 - 1}, two_signals().restrictions)
    with pytest.raises(ValueError, match="cannot identify 'theta'"):
        dm.fragility(model, {"theta": DATA["x"].mean()}, DATA, dm.Robust())


def test_too_little_data():
    model = dm.Model(baseline, prices, nuisance="psi")
    with pytest.raises(ValueError, match="too few rows: 3 for 3 moments"):
        dm.fragility(model, PARAMS, {name: column[:3] for name, column in DATA.items()})
    with pytest.raises(ValueError, match="too few rows: 0"):
        dm.fragility(model, PARAMS, {name: column[:0] for name, column in DATA.items()})
    with pytest.raises(ValueError, match="3 clusters are too few"):
        dm.fragility(model, PARAMS, DATA, dm.Clustered(np.arange(100) % 3))


def test_a_mistyped_keyword_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'covariance'"):
        dm.fragility(two_signals(), AT_ZERO, DATA, covarience=dm.Robust())
    with pytest.raises(TypeError, match="Did you mean 'nuisance'"):
        dm.Model(baseline, prices, nuisence="psi")
