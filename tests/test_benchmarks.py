import dataclasses
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
SMALLEST = ["--only", "long_run_covariance/robust", "--sizes", "small", "--interfaces", "direct"]


@pytest.fixture
def run(monkeypatch):
    """The command's module. It changes the environment, which is put back."""
    monkeypatch.syspath_prepend(FOLDER)
    with mock.patch.dict(os.environ):
        yield importlib.import_module("run")


@pytest.mark.slow
def test_the_command_writes_its_json_table_and_plot(tmp_path):
    subprocess.run([sys.executable, FOLDER / "run.py", *SMALLEST, "--out", tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    (row,) = results["rows"]
    assert results["device"]
    assert results["versions"]["numpy"] == np.__version__
    assert (row["failure"], row["checked"]) == (None, True)
    assert row["ratio"] == row["ratios"][row["against"]] == min(row["ratios"].values())
    assert set(row["ratios"]) == {"statsmodels", "reference"}
    assert {"warm_seconds", "compile_seconds", "process_mb", "call_mb"} <= set(row)
    assert "long_run_covariance/robust" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").stat().st_size


def test_the_quick_rows_and_the_titles_name_real_cases(run):
    assert set(run.QUICK) <= set(run.tables.TITLES) <= set(run.CASES)
    for name, interfaces in run.QUICK.items():
        assert {("usual", interface) for interface in interfaces} <= set(run.CASES[name].rows())


@pytest.mark.parametrize("error", [1e-4, np.nan])
def test_a_wrong_answer_fails_and_an_absent_peer_is_listed(run, monkeypatch, tmp_path, error):
    case = run.CASES[SMALLEST[1]]
    twin = case.peers["reference"]
    peers = {"reference": twin, "missing": lambda d: importlib.import_module("a_package_that_is_not_there")}
    monkeypatch.setitem(run.CASES, case.name, dataclasses.replace(case, ours=lambda d: twin(d) + error, peers=peers))
    monkeypatch.setattr(run, "isolated", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(run.setting, "versions", lambda: {"jax": "any"})
    monkeypatch.setitem(sys.modules, "plot", mock.Mock())
    assert run.main([*SMALLEST, "--out", str(tmp_path)]) == 1
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert row["failure"].startswith("our answer is not finite" if np.isnan(error) else "differs from reference")
    assert "ratio" not in row
    assert list(row["absent"]) == ["missing"]
