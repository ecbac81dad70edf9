import contextlib
import os

# Compiling is most of the suite's time. These choices of code generator shorten it, and change no answer.
QUICK_COMPILER = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)

import jax
import numpy as np
import pytest
from hypothesis import settings

from darkmatter_jax.runtime.compilation import _kept, mapped_regions

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Otherwise the library would drop its programs in the middle of a test that counts compilations."""
    if mapped_regions() > _kept.most_regions / 2:
        jax.clear_caches()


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
