"""GMM, generalised empirical likelihood and maximum likelihood. The answer is the estimates and their errors."""

from functools import partial

import numpy as np
import regression
from case import REFERENCE, USUAL_CALL, Case, tenfold
from processes import in_r
from regression import in_statsmodels, moments, start

import darkmatter_jax as dm
from darkmatter_jax import reference

SIZES = tenfold("rows", 200, 1000, moments=6, parameters=3)
WITH_HUGE = SIZES | {"huge": SIZES["usual"] | {"rows": 100_000}}
UNCENTRED = dm.Robust(center=False)
# Their optimisers stop early. Tighter settings would only slow them.
LOOSER = dict.fromkeys(("statsmodels", "statsmodels, analytic Jacobian", "R gmm"), 2e-3)
_R_PROBLEM = """
g <- function(p, z) z * as.vector(y - exp(x %*% p))
slopes <- function(p, z) -crossprod(z, x * as.vector(exp(x %*% p))) / nrow(z)
efficient <- function(first, type) {
  gmm(g, z, first, slopes, type = type, vcov = "iid", centeredVcov = FALSE, method = "BFGS")
}
fit <- efficient(rep(0, ncol(x)), "twoStep")
"""


def in_r_gmm(refit=""):
    """Two-step GMM and then, as in our own estimators, any fit that starts from it."""
    return in_r("gmm", f"{_R_PROBLEM}{refit}\nlist(coef(fit), sqrt(diag(vcov(fit))))")


def in_r_gel(family):
    return in_r_gmm(f'fit <- gel(g, z, coef(fit), type = "{family}", method = "BFGS")')


def estimates(fit):
    return fit.params, fit.se


def ours(estimator, *options, **keywords):
    return lambda d: estimates(estimator(moments, start(d), d, *options, **keywords))


def numpy_two_step(d, first=None):
    first = start(d) if first is None else first
    return estimates(reference.gmm(moments, first, d, "two-step", partial(reference.robust, center=False)))


def linear_moments(p, d):
    return d["z"] * (d["y"] - d["x"] @ p)[:, None]


def linear(d):
    weight = d["z"].__array_namespace__().linalg.inv(d["z"].T @ d["z"])
    return estimates(dm.gmm(linear_moments, start(d), d, "two-step", UNCENTRED, weight=weight))


def linear_sample(rng, **shape):
    d = regression.sample(rng, **shape)
    return d | {"y": d["x"] @ regression.truth(d) + rng.normal(size=len(d["y"]))}


def linear_in_linearmodels(d):
    from linearmodels.iv import IVGMM

    fit = IVGMM(d["y"], d["x"][:, :1], d["x"][:, 1:], d["z"][:, 1:]).fit()
    return fit.params.to_numpy(), fit.std_errors.to_numpy()


def linear_in_statsmodels(d):
    from statsmodels.sandbox.regression.gmm import LinearIVGMM

    fit = LinearIVGMM(d["y"], d["x"], d["z"]).fit(start(d), maxiter=2, wargs={"centered": False})
    return fit.params, fit.bse


def choices(rng, rows, parameters):
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, parameters - 1))])
    return {"x": x, "y": 1.0 * (x.sum(axis=1) > np.sqrt(1.5 * parameters) * rng.logistic(size=rows))}


def logit(p, d):
    index = d["x"] @ p
    xp = index.__array_namespace__()
    return d["y"] * index - xp.log1p(xp.exp(index))


def logit_in_statsmodels(d):
    from statsmodels.discrete.discrete_model import Logit

    fit = Logit(d["y"], d["x"]).fit(disp=0, cov_type="HC0")
    return fit.params, fit.bse


def with_starts(rng, starts, **shape):
    return regression.sample(rng, **shape), 0.3 * rng.normal(size=(starts, shape["parameters"]))


def multistart(problem):
    d, starts = problem
    return estimates(dm.multistart(dm.gmm, moments, starts, d, method="two-step", covariance=UNCENTRED).fits)


def from_each_start(fit):
    return lambda problem: tuple(np.stack([fit(problem[0], first) for first in problem[1]], axis=1))


def estimator(name, ours, peers, sizes=SIZES, data=regression.sample, **options):
    return Case(name, sizes, data, ours, peers, **{"tolerance": 1e-6, "looser": LOOSER} | options)


TWO_STEP_PEERS = {
    "statsmodels": in_statsmodels,
    "statsmodels, analytic Jacobian": partial(in_statsmodels, analytic=True),
    REFERENCE: numpy_two_step,
}
CASES = [
    TWO_STEP := estimator(
        "gmm/two-step",
        regression.two_step,
        TWO_STEP_PEERS | {"R gmm": in_r_gmm()},
        WITH_HUGE,
        targets={("usual", "direct"): 3, ("usual", "sweep"): 40},
        quick={"usual": ("direct", "jit", "vmap", "sweep")},
    ),
    DEFAULT := estimator(
        "gmm/default", ours(dm.gmm), {REFERENCE: lambda d: estimates(reference.gmm(moments, start(d), d))}, WITH_HUGE
    ),
    estimator(
        "gmm/cue",
        ours(dm.gmm, "cue", UNCENTRED),
        {
            "statsmodels": partial(in_statsmodels, maxiter="cue"),
            "R gmm": in_r_gmm('fit <- efficient(coef(fit), "cue")'),
        },
    ),
    estimator(
        "gmm/linear",
        linear,
        {"linearmodels": linear_in_linearmodels, "statsmodels": linear_in_statsmodels},
        data=linear_sample,
        # Its standard errors are a sandwich around the last step's weight, where ours estimate the weight again.
        looser=LOOSER | {"linearmodels": 2e-3},
    ),
    TILTED := estimator(
        "gel/et",
        ours(dm.gel, "et", lags=0),
        {"R gmm": in_r_gel("ET"), REFERENCE: lambda d: estimates(reference.exponential_tilting(moments, start(d), d))},
        WITH_HUGE,
        quick=USUAL_CALL,
    ),
    estimator("gel/el", ours(dm.gel, "el", lags=0), {"R gmm": in_r_gel("EL")}),
    # The rows are independent, so the default filter finds nothing to remove.
    estimator("gel/default", ours(dm.gel), {"R gmm": in_r_gel("ETEL")}),
    LOGIT := estimator(
        "mle",
        lambda d: estimates(dm.mle(logit, start(d), d)),
        {"statsmodels": logit_in_statsmodels, REFERENCE: lambda d: estimates(reference.mle(logit, start(d), d))},
        tenfold("rows", 200, 1000, parameters=6) | {"huge": {"rows": 100_000, "parameters": 6}},
        choices,
        tolerance=1e-5,
        looser={},
        quick=USUAL_CALL,
    ),
    estimator(
        "multistart",
        multistart,
        {name: from_each_start(peer) for name, peer in TWO_STEP_PEERS.items()},
        tenfold("starts", 4, 32, **SIZES["usual"]),
        with_starts,
        work=lambda answer: len(answer[0]),
        unit="starts",
        lanes=4,
    ),
]
