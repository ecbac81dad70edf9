"""The hardware and the versions behind a set of figures."""

import contextlib
import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import jax

_PACKAGES = "darkmatter-jax", "jax", "jaxlib", "numpy", "scipy", "statsmodels", "linearmodels", "arch"
_R_VERSIONS = """
cat("R", format(getRversion()), "")
for (name in c("gmm", "sandwich")) if (nzchar(system.file(package = name))) cat(name, format(packageVersion(name)), "")
"""


def _processor():
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def device():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    host, devices = f"{cores} cores of {_processor()}", jax.devices()
    return host if devices[0].platform == "cpu" else f"{len(devices)} × {devices[0].device_kind}, with {host}"


def versions():
    found = {"Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if shutil.which("Rscript"):
        words = subprocess.run(["Rscript", "-"], input=_R_VERSIONS, capture_output=True, text=True).stdout.split()
        found |= zip(words[::2], words[1::2], strict=True)
    return found
