import contextlib
import os

# Compiling is most of the suite's time, and LLVM's optimiser is most of that. It does not change the answers.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def no_compilation():
    """A context in which compiling anything fails the test."""

    @contextlib.contextmanager
    def context():
        events = []

        def listen(event, duration, **_):
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert not [event for event in events if "backend_compile" in event]

    return context
