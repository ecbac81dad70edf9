"""A long compilation is announced once, and only to a person."""

import io
import sys
import time

import pytest

from darkmatter_jax.runtime import progress
from darkmatter_jax.runtime.compilation import compiled


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_call_that_compiles_says_so_on_a_terminal(is_terminal, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    def slow_to_trace(x):
        time.sleep(0.3)
        return x + 1

    monkeypatch.setattr(progress, "_NOTICE_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    function = compiled(slow_to_trace)
    assert [function(1.0), function(2.0)] == [2, 3]
    assert screen.getvalue().count("Compiling") == is_terminal
