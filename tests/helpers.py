"""Small models with known answers."""

import subprocess
import sys

import numpy as np
from scipy import signal

import darkmatter_jax as dm

AT_ZERO = {"theta": 0.0}


def ar1(rng, shape, root):
    """Stationary AR(1) series down the first axis, with unit innovations."""
    shocks = rng.normal(size=shape)
    shocks[0] /= np.sqrt(1 - root**2)
    return signal.lfilter([1], [1, -root], shocks, axis=0)


def noise(n=120, seed=0):
    return dict(zip("xy", np.random.default_rng(seed).normal(size=(2, n)), strict=True))


def two_signals(slope=2.0):
    """x measures theta and y measures slope * theta, so with unit noise the worst case is 1 + slope**2."""
    return dm.Model(
        baseline=lambda p, d: {"x": d["x"] - p["theta"]},
        restrictions=lambda p, d: {"y": d["y"] - slope * p["theta"]},
    )


def two_signals_worst_case(data, slope=2.0):
    """The exact sample answer for ``two_signals`` with a robust covariance."""
    covariance, loading = np.cov(data["x"], data["y"]), np.array([1, slope])
    return covariance[0, 0] * loading @ np.linalg.solve(covariance, loading)


def central_difference(function, x, step=1e-5):
    return (function(x + step) - function(x - step)) / (2 * step)


def run_python(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def euler(p, d):
    """The consumption Euler equation for the bill, with a constant and two lags as instruments."""
    error = p[0] * d["growth"] ** -p[1] * d["gross_rate"] - 1
    return error[:, None] * d["instruments"]


def euler_data():
    us = dm.models.us_quarterly()
    instruments = np.column_stack([np.ones(len(us["dc"])), np.exp(us["dc_lag"]), np.exp(us["r_lag"])])
    return {"growth": np.exp(us["dc"]), "gross_rate": np.exp(us["r"]), "instruments": instruments}


def location(p, x):
    return {"mean": x - p["m"]}


def assert_fit(fit, params, se, tolerance=1e-5):
    """Estimates agree to a small share of a standard error, and standard errors to that share of themselves."""
    np.testing.assert_allclose((fit.params - np.asarray(params)) / np.asarray(se), 0, atol=tolerance)
    np.testing.assert_allclose(fit.se, se, rtol=tolerance)
