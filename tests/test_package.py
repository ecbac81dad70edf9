"""Properties of the package as a whole."""

import ast
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import AT_ZERO, noise, run_python, two_signals

import darkmatter_jax as dm

PACKAGE = Path(dm.__file__).parent
LAYERS = [
    "shapes",
    "status",
    "runtime",
    "numerics",
    "report",
    "inputs",
    "hypothesis",
    "covariance",
    "tilting",
    "limits",
    "moments",
    "measure",
    "estimators",
    "inference",
    "bayes",
    "finite_sample",
    "solvers",
    "economies",
    "calibration",
    "models",
    "sweeps",
    "out_of_sample",
    "tables",
    "plots",
    "__main__",
]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        if (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) == "__init__":
            continue
        modules = [
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        imported = {module.split(".")[1] for module in modules if module.startswith("darkmatter_jax.")}
        allowed = {layer} if layer == "reference" else set(LAYERS[: LAYERS.index(layer) + 1])
        assert imported <= allowed, path


@pytest.mark.slow
def test_import_sets_precision_and_nothing_else():
    output = run_python("""
import sys, darkmatter_jax, jax
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), jax.numpy.zeros(1).dtype, {"pandas", "tabulate", "scipy.stats"} & set(sys.modules))
""")
    assert output.split() == ["3", "float64", "set()"]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux limits memory regions")
def test_samples_of_every_length_do_not_fill_the_process_with_compiled_code():
    output = run_python("""
import numpy as np, darkmatter_jax as dm
from darkmatter_jax.runtime.compilation import _kept, mapped_regions
g, regions = np.random.default_rng(0).normal(size=(99, 2)), []
for rows in range(20, 40):
    found = dm.long_run_covariance(g[:rows], dm.Robust()).matrix
    np.testing.assert_allclose(found, np.cov(g[:rows].T, ddof=0))
    regions.append(mapped_regions())
    _kept.most_regions = regions[0]
print(regions[7], max(regions[8:]), regions[0])
""")
    early, late, first = map(int, output.split())
    assert late - first < 1.5 * (early - first)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dm.tilt(np.eye(2)),
        lambda: dm.long_run_covariance(np.eye(9)),
        lambda: dm.fragility(two_signals(), AT_ZERO, noise()),
        lambda: dm.fragility_from_information(1, 2),
        lambda: dm.limits.overfitting([2]),
        dm.models.RareDisaster,
    ],
)
def test_single_precision_is_refused(call):
    with jax.enable_x64(False), pytest.raises(ValueError, match="64-bit"):
        call()
