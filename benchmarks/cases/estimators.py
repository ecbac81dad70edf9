"""GMM, generalised empirical likelihood and maximum likelihood. The answer is the estimates and their errors.

Every contender reports textbook errors, so we ask for those, except in the cases that time our defaults.
"""

from functools import partial

import numpy as np
import regression
from case import REFERENCE, Case, tenfold
from processes import in_r
from regression import gauss_newton, in_statsmodels, moments, start

import darkmatter_jax as dm
from darkmatter_jax import reference

SIZES = tenfold("rows", 200, 1000, moments=6, parameters=3)
WITH_HUGE = SIZES | {"huge": SIZES["usual"] | {"rows": 100_000}}
TEXTBOOK = {"errors": "textbook"}
BARE = "bare NumPy"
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
    return estimates(dm.gmm(linear_moments, start(d), d, "two-step", UNCENTRED, weight=weight, **TEXTBOOK))


def linear_sample(rng, **shape):
    d = regression.sample(rng, **shape)
    return d | {"y": d["x"] @ regression.truth(d) + rng.normal(size=len(d["y"]))}


def linear_in_numpy(d):
    jacobian = d["z"].T @ d["x"]
    target = d["y"] @ d["z"]
    weight = np.linalg.inv(d["z"].T @ d["z"])
    for _ in range(2):
        point = np.linalg.solve(jacobian.T @ weight @ jacobian, jacobian.T @ weight @ target)
        g = linear_moments(point, d)
        weight = np.linalg.inv(g.T @ g)
    return point, np.sqrt(np.diag(np.linalg.inv(jacobian.T @ weight @ jacobian)))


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


def logit_in_numpy(d):
    point = start(d)
    for _ in range(100):
        fitted = 1 / (1 + np.exp(-d["x"] @ point))
        inverse = np.linalg.inv((d["x"].T * (fitted * (1 - fitted))) @ d["x"])
        step = inverse @ ((d["y"] - fitted) @ d["x"])
        point = point + step
        if np.abs(step).max() < 1e-7:
            break
    return point, np.linalg.norm(inverse @ d["x"].T * (d["y"] - fitted), axis=1)


def with_starts(rng, starts, **shape):
    return regression.sample(rng, **shape), 0.3 * rng.normal(size=(starts, shape["parameters"]))


def multistart(problem):
    d, starts = problem
    return estimates(
        dm.multistart(dm.gmm, moments, starts, d, method="two-step", covariance=UNCENTRED, **TEXTBOOK).fits
    )


def from_each_start(fit):
    return lambda problem: tuple(np.stack([fit(problem[0], first) for first in problem[1]], axis=1))


def without_errors(answer):
    """No contender has errors from influences. Ours are worked out and timed, but only the estimates are compared."""
    return answer[0]


def estimator(name, ours, peers, sizes=SIZES, data=regression.sample, **options):
    return Case(name, sizes, data, ours, peers, **{"tolerance": 1e-6, "looser": LOOSER} | options)


TWO_STEP_PEERS = {
    "statsmodels": in_statsmodels,
    "statsmodels, analytic Jacobian": partial(in_statsmodels, analytic=True),
    BARE: gauss_newton,
    REFERENCE: numpy_two_step,
}
ITERATED_PEERS = {
    BARE: partial(gauss_newton, covariance=lambda g: reference.hac(g).matrix, most_weights=100),
    REFERENCE: lambda d: estimates(reference.gmm(moments, start(d), d)),
}
CASES = [
    TWO_STEP := estimator(
        "gmm/two-step",
        regression.two_step,
        TWO_STEP_PEERS | {"R gmm": in_r_gmm()},
        WITH_HUGE,
    ),
    DEFAULT := estimator("gmm/default", ours(dm.gmm), ITERATED_PEERS, WITH_HUGE, digest=without_errors),
    estimator("gmm/iterated", ours(dm.gmm, **TEXTBOOK), ITERATED_PEERS),
    estimator(
        "gmm/cue",
        ours(dm.gmm, "cue", UNCENTRED, **TEXTBOOK),
        {
            "statsmodels": partial(in_statsmodels, maxiter="cue"),
            "R gmm": in_r_gmm('fit <- efficient(coef(fit), "cue")'),
        },
    ),
    estimator(
        "gmm/linear",
        linear,
        {BARE: linear_in_numpy, "linearmodels": linear_in_linearmodels, "statsmodels": linear_in_statsmodels},
        data=linear_sample,
        # Its standard errors are a sandwich around the last step's weight, where ours estimate the weight again.
        looser=LOOSER | {"linearmodels": 2e-3},
    ),
    TILTED := estimator(
        "gel/et",
        ours(dm.gel, "et", lags=0, **TEXTBOOK),
        {"R gmm": in_r_gel("ET"), REFERENCE: lambda d: estimates(reference.exponential_tilting(moments, start(d), d))},
        WITH_HUGE,
    ),
    estimator("gel/el", ours(dm.gel, "el", lags=0, **TEXTBOOK), {"R gmm": in_r_gel("EL")}),
    # The rows are independent, so the default filter finds nothing to remove.
    estimator("gel/default", ours(dm.gel), {"R gmm": in_r_gel("ETEL")}, digest=without_errors),
    LOGIT := estimator(
        "mle",
        lambda d: estimates(dm.mle(logit, start(d), d)),
        {
            BARE: logit_in_numpy,
            "statsmodels": logit_in_statsmodels,
            REFERENCE: lambda d: estimates(reference.mle(logit, start(d), d)),
        },
        tenfold("rows", 200, 1000, parameters=6) | {"huge": {"rows": 100_000, "parameters": 6}},
        choices,
        tolerance=1e-5,
        looser={},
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
