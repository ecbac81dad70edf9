"""The suite uses XLA's quickest code generator, so a numerical subset runs again under the settings that users get."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("measure/test_fragility.py", "deadlock or reference"),
        ("estimators/test_gmm.py", "textbook_euler or linearmodels"),
        ("tilting/test_tilt.py", "reference or derivative"),
    ],
)
def test_the_numbers_hold_under_the_shipped_settings(path, words):
    command = [sys.executable, "-m", "pytest", "-n0", "-m", "", "-k", words, TESTS / path]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
