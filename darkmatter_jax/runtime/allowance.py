"""The cores and memory that this process may use. In a container or a SLURM job, they are less than the machine's."""

import functools
import math
import os
from pathlib import Path

lazy import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _limits(folder: Path, *names: str) -> list[float]:
    """The numbers in these files. The kernel writes "max" or -1 for no limit."""
    return [float(word) if word.isdigit() else math.inf for name in names for word in _words(folder / name)]


def _groups(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it, each of which can set a limit."""
    folders = []
    for _, controllers, path in (line.split(":", 2) for line in _words(_MEMBERSHIP) if line.count(":") >= 2):
        # Version 2 has one tree with no name. Version 1 has one for each controller.
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [_GROUPS / controllers / part for part in (group, *group.parents)]
    return folders


def _from_slurm(name: str) -> float:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() and int(value) else math.inf


@functools.cache
def _quota() -> float:
    """How many cores' worth of time the control groups grant."""
    pairs = (_limits(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _groups("cpu"))
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


def cores() -> int:
    """How many cores this process may use."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(visible, _quota(), _from_slurm("SLURM_CPUS_PER_TASK"), _from_slurm("SLURM_CPUS_ON_NODE")))


def _room(folder: Path) -> float:
    """What is left of a control group's memory. Its cache of files counts as free, since the kernel gives that up."""
    limit = _limits(folder, "memory.max", "memory.limit_in_bytes")
    used = _limits(folder, "memory.current", "memory.usage_in_bytes")
    if not limit or not used:
        return math.inf
    words = _words(folder / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return limit[0] - used[0] + cached


def free_host_memory() -> float:
    """How many more bytes this process may take."""
    megabytes = min(
        _from_slurm("SLURM_MEM_PER_NODE"), _from_slurm("SLURM_MEM_PER_CPU") * _from_slurm("SLURM_CPUS_ON_NODE")
    )
    of_job = 2**20 * megabytes - psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, of_job, *map(_room, _groups("memory"))), 0)
