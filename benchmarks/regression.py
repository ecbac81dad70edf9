"""The problem that most cases share: an exponential regression with instruments.

Only NumPy is imported here, so that a new process pays for no package but the one that it times.
"""

import functools

import numpy as np


@functools.cache  # timed code calls it
def coefficients(parameters):
    return np.r_[0.5, np.resize([0.6, -0.4], parameters - 1) * np.sqrt(2 / (parameters - 1))]


def sample(rng, rows=1000, moments=6, parameters=3):
    z = np.column_stack([np.ones(rows), rng.normal(size=(rows, moments - 1))])
    x = np.column_stack([np.ones(rows), 0.5 * z[:, 1:parameters] + 0.3 * z[:, 1 - parameters :]])
    return {"y": np.exp(x @ coefficients(parameters)) + 0.5 * rng.normal(size=rows), "x": x, "z": z}


def start(d):
    return np.zeros(d["x"].shape[1])


def truth(d):
    return coefficients(d["x"].shape[1])


def errors(p, d):
    """For NumPy or JAX arrays."""
    index = d["x"] @ p
    return (d["y"] - index.__array_namespace__().exp(index))[:, None]


def moments(p, d):
    return d["z"] * errors(p, d)


def baseline_moments(d):
    """One more than identifies the parameters."""
    return d["x"].shape[1] + 1


def baseline(p, d):
    return d["z"][:, : baseline_moments(d)] * errors(p, d)


def restrictions(p, d):
    return d["z"][:, baseline_moments(d) :] * errors(p, d)


def slopes(p, d):
    """The derivative of each row's error, which gives a peer its analytic Jacobian."""
    return -d["x"] * np.exp(d["x"] @ p)[:, None]


def two_step(d):
    import darkmatter_jax as dm

    fit = dm.gmm(moments, start(d), d, "two-step", dm.Robust(center=False), errors="textbook")
    return fit.params, fit.se


def uncentred(g):
    return g.T @ g / len(g)


def gauss_newton(d, first=None, covariance=uncentred, most_weights=2):
    """GMM as a good NumPy user writes it for one model: an analytic Jacobian, full steps and no safeguards."""
    point = start(d) if first is None else first
    weight = np.eye(d["z"].shape[1])
    for _ in range(most_weights):
        previous = point
        for _ in range(100):
            fitted = np.exp(d["x"] @ point)
            jacobian = d["z"].T @ (d["x"] * fitted[:, None])
            weighted = jacobian.T @ weight
            step = np.linalg.solve(weighted @ jacobian, weighted @ ((d["y"] - fitted) @ d["z"]))
            point = point + step
            if np.abs(step).max() < 1e-7:
                break
        weight = np.linalg.inv(covariance(moments(point, d)))
        if np.abs(point - previous).max() < 1e-7:
            break
    return point, np.sqrt(len(d["y"]) * np.diag(np.linalg.inv(jacobian.T @ weight @ jacobian)))


def in_statsmodels(d, first=None, maxiter=2, analytic=False):
    from statsmodels.sandbox.regression.gmm import NonlinearIVGMM

    model = NonlinearIVGMM(d["y"], d["x"], d["z"], lambda p, x: np.exp(x @ p))
    if analytic:
        model.jac_func = lambda p, *_, **__: -slopes(p, d)
        model.gradient_momcond = lambda p, *_, **__: d["z"].T @ slopes(p, d) / len(d["y"])
    options = {"inv_weights": np.eye(d["z"].shape[1]), "wargs": {"centered": False}, "optim_args": {"disp": 0}}
    fit = model.fit(start(d) if first is None else first, maxiter=maxiter, **options)
    return fit.params, fit.bse
