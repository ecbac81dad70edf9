"""Properties of the package as a whole."""

import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import AT_ZERO, noise, run_python, two_signals

import darkmatter_jax as dm

PACKAGE, ROOT = Path(dm.__file__).parent, Path(__file__).parent.parent
LAYERS = [
    "numerics",
    "report",
    "inputs",
    "hypothesis",
    "covariance",
    "tilting",
    "limits",
    "measure",
    "estimators",
    "bayes",
    "models",
    "sweeps",
    "plots",
    "__main__",
]
KEY = jax.random.key(0)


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


def test_import_sets_precision_and_nothing_else():
    output = run_python("""
import sys, darkmatter_jax, jax
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), jax.numpy.zeros(1).dtype, {"pandas", "tabulate", "scipy.stats"} & set(sys.modules))
""")
    assert output.split() == ["3", "float64", "set()"]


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


@pytest.mark.parametrize(
    "kernel",
    [
        dm.tilt,
        lambda g: dm.gmm(lambda p, d: d - p, 0.0, g[0], "cue", dm.HAC(lags=2)),
        lambda g: dm.gel(lambda p, d: d - p, 0.0, g[0], "el"),
        lambda g: dm.log_likelihood(lambda p, d: d - p, g[:, 0], g[0], batched=True),
        lambda g: dm.fragility_interval(two_signals(), AT_ZERO, {"x": g[0, :, 0], "y": g[0, :, 1]}, key=KEY),
        lambda g: dm.limits.overfitting(g[0, 0]).quantile(0.5) + dm.limits.overfitting(g[0, 0]).sample(KEY, 9),
    ],
)
def test_kernels_lower_for_a_gpu_with_no_call_to_the_host(kernel, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    leaves = jax.jit(lambda g: jax.tree.leaves(kernel(g)))
    module = jax.export.export(leaves, platforms=["cuda"])(jax.ShapeDtypeStruct((64, 200, 4), float)).mlir_module()
    jax.clear_caches()
    assert not re.search("custom_call @(lapack|.*callback)", module)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_examples_in_the_manual_run_and_its_links_resolve(page):
    text = page.read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+)[#)]", text))
