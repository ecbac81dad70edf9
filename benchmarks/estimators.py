"""Time the estimators beside the NumPy reference, statsmodels and, if it is installed, R's gmm.

Usage: python benchmarks/estimators.py
"""

import shutil
import subprocess
import tempfile

from timing import contest, print_table, race  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.sandbox.regression.gmm import NonlinearIVGMM

import darkmatter_jax as dm
from darkmatter_jax import reference

RNG, START = np.random.default_rng(0), np.zeros(3)
# R times itself, so that starting it and reading the data do not count.
R_SCRIPT = """
if (!requireNamespace("gmm", quietly = TRUE)) quit()
d <- as.matrix(read.table(commandArgs(TRUE)[1]))
g <- function(p, d) d[, 5:10] * as.vector(d[, 1] - exp(d[, 2:4] %*% p))
tight <- list(reltol = 1e-12, maxit = 5000)
two_step <- function() gmm::gmm(g, d, c(0, 0, 0), vcov = "iid", centeredVcov = FALSE, method = "BFGS", control = tight)
pilot <- coef(two_step())
tilting <- function() gmm::gel(g, d, pilot, type = "ET")
for (run in c(two_step, tilting)) {
  seconds <- median(replicate(3, system.time(for (i in 1:3) run())[["elapsed"]])) / 3
  cat(seconds, format(coef(run()), digits = 12), "\\n")
}
"""


def sample(n):
    """An exponential regression with three parameters and six instruments."""
    z = np.column_stack([np.ones(n), RNG.normal(size=(n, 5))])
    x = np.column_stack([np.ones(n), 0.5 * z[:, 1:3] + 0.3 * z[:, 4:]])
    return {"y": np.exp(x @ [0.5, 0.6, -0.4]) + 0.5 * RNG.normal(size=n), "x": x, "z": z}


def moments(p, d, xp=jnp):
    return d["z"] * (d["y"] - xp.exp(d["x"] @ p))[:, None]


def in_numpy(p, d):
    return moments(p, d, np)


def two_step(d):
    return dm.gmm(moments, START, d, "two-step", dm.Robust(center=False)).params


def tilting(d):
    return dm.gel(moments, START, d, "et", lags=0).params


def in_statsmodels(d):
    model = NonlinearIVGMM(d["y"], d["x"], d["z"], lambda p, x: np.exp(x @ p))
    fit = model.fit(START, maxiter=2, inv_weights=np.eye(6), wargs={"centered": False}, optim_args={"disp": 0})
    assert np.isfinite(fit.bse).all()  # it computes them only when asked
    return fit.params


def gmm_rows(n, rounds):
    d, size, jitted = sample(n), f"{n:,} × 6", jax.jit(two_step)
    twin = {"reference": lambda: reference.gmm(in_numpy, START, d, "two-step", lambda g: reference.robust(g, False))[0]}
    peer = {"statsmodels": lambda: in_statsmodels(d)}
    yield contest(f"two-step GMM, {size}", lambda: two_step(d), peer, rounds, rtol=1e-3)
    yield contest(f"two-step GMM, {size}", lambda: two_step(d), twin, rounds)
    yield contest(f"two-step GMM, {size}, under jit", lambda: jitted(d), peer, rounds, rtol=1e-3)
    twin = {"reference": lambda: reference.gmm(in_numpy, START, d).params}
    yield contest(f"default GMM, {size}", lambda: dm.gmm(moments, START, d).params, twin, rounds, rtol=1e-6)
    twin = {"reference": lambda: reference.exponential_tilting(in_numpy, START, d).params}
    yield contest(f"ET, {size}", lambda: tilting(d), twin, rounds, rtol=1e-6)


def batch_row():
    samples, mapped = [sample(1000) for _ in range(64)], jax.jit(jax.vmap(two_step))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *samples)
    peer = {"statsmodels": lambda: list(map(in_statsmodels, samples))}
    return contest("two-step GMM, 64 of 1,000 × 6, under jit and vmap", lambda: mapped(stacked), peer, rtol=1e-3)


def mle_row(n, rounds):
    x = sample(n)["z"]
    d = {"x": x, "y": 1.0 * (x.sum(axis=1) > 3 * RNG.logistic(size=n))}

    def logit(p, d, xp=jnp):
        return d["y"] * (d["x"] @ p) - xp.log1p(xp.exp(d["x"] @ p))

    peers = {
        "statsmodels": lambda: sm.Logit(d["y"], d["x"]).fit(disp=0, cov_type="HC0").bse,
        "reference": lambda: reference.mle(lambda p, d: logit(p, d, np), np.zeros(6), d).se,
    }
    return contest(f"logit, {n:,} × 6", lambda: dm.mle(logit, np.zeros(6), d).se, peers, rounds, rtol=1e-5)


def r_rows():
    if shutil.which("Rscript") is None:
        return
    d = sample(1000)
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/data.txt", np.column_stack([d["y"], d["x"], d["z"]]))
        command = ["Rscript", "-", f"{folder}/data.txt"]
        lines = subprocess.run(command, input=R_SCRIPT, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, (name, ours) in zip(lines, {"two-step GMM": two_step, "ET": tilting}.items(), strict=False):
        seconds, *expected = map(float, line.split())
        _, (warm,), (answer,) = race(lambda ours=ours: ours(d), rounds=31)
        assert_allclose(answer, expected, rtol=1e-3)
        yield f"{name}, 1,000 × 6", 0.0, 1e3 * warm, "R's gmm", seconds / warm


if __name__ == "__main__":
    print_table(
        [*gmm_rows(1000, 31), *r_rows(), batch_row(), *gmm_rows(100_000, 3), mle_row(1000, 31), mle_row(100_000, 3)]
    )
