"""Every kernel lowers for CUDA. No GPU is needed to see that."""

import re

import jax
import numpy as np
import pytest
from helpers import AT_ZERO, two_signals

import darkmatter_jax as dm

KEY = jax.random.key(0)
WITH_NUISANCE = dm.Model(lambda p, d: d[:, :2] - p[0], lambda p, d: d[:, 2:] - p, nuisance=1)


@pytest.fixture(scope="module", autouse=True)
def as_if_on_a_gpu():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "kernel",
    [
        dm.tilt,
        lambda g: dm.gmm(lambda p, d: d - p, 0.0, g[0], "cue", dm.HAC(lags=2)),
        lambda g: dm.gel(lambda p, d: d - p, 0.0, g[0], "el"),
        lambda g: dm.log_likelihood(lambda p, d: d - p, g[:, 0], g[0], batched=True),
        lambda g: dm.fragility_interval(two_signals(), AT_ZERO, {"x": g[0, :, 0], "y": g[0, :, 1]}, key=KEY),
        lambda g: dm.limits.overfitting(g[0, 0]).quantile(0.5) + dm.limits.overfitting(g[0, 0]).sample(KEY, 9),
        lambda g: dm.mle(lambda p, d: -((d[:, 0] - p) ** 2), 0.0, g[0], dm.Clustered(g[0, :, 1] > 0)),
        lambda g: dm.confidence_set(lambda p, d: d - p, [g[:, 0, 0]], g[0], "k"),
        lambda g: dm.effective_sample(WITH_NUISANCE, np.zeros(2), g[0], key=KEY),
        lambda g: dm.overfitting(WITH_NUISANCE, np.zeros(2), g[0], key=KEY, lags=0),
        lambda g: dm.chernoff(WITH_NUISANCE, np.zeros(2), g[0], [0.1, 0], lags=0),
        lambda g: dm.abc_posterior(jax.random.normal, lambda _, p: p + g[0], lambda d: d.mean(), g[1], key=KEY),
        lambda g: [
            economy(gamma=g[0, 0, 0]).fragility() for economy in (dm.models.LongRunRisk, dm.models.TimeVaryingDisaster)
        ],
        lambda g: dm.models.RareDisaster(p=g[0, 0, 0]).fragility(method="simulation"),
    ],
)
def test_kernels_lower_for_a_gpu_with_no_call_to_the_host(kernel):
    leaves = jax.jit(lambda g: jax.tree.leaves(kernel(g)))
    module = jax.export.export(leaves, platforms=["cuda"])(jax.ShapeDtypeStruct((64, 200, 4), float)).mlir_module()
    assert not re.search("custom_call @(lapack|.*callback)", module)
