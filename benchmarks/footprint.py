"""Peak memory, in megabytes. The host's figures need Linux, and are None elsewhere."""

import ctypes
import gc
import sys
from pathlib import Path

import jax


def _status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(name)), None)


def process_peak():
    """Of this process so far, with its imports, its data and the compiler."""
    return _status("VmHWM") if sys.platform == "linux" else None


def child_peak():
    """Of the largest process that this one has started and waited for."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6


def device_peak():
    """Of the accelerator, if there is one."""
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return peak and peak / 1e6


def call_peak(run):
    """What one more call adds to the process, with its results."""
    if sys.platform != "linux":
        return None
    gc.collect()
    try:
        # Pages that earlier calls freed would be used again unseen.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except AttributeError, OSError:
        return None
    before = _status("VmRSS")
    _output = jax.block_until_ready(run())
    return max(_status("VmHWM") - before, 0.0)
