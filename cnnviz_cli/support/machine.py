"""The cores and memory that this process may use, within a container's or Slurm's limits."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

CGROUP = Path("/sys/fs/cgroup")
PROC = Path("/proc")
ASSUMED_MEMORY = 4 << 30

is_own_process = False  # True on the command line, False inside the caller's Python program


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1, _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or count or 1]
    for group in _control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(_text(group / name) for name in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def available_memory() -> int:
    """Bytes that can be taken without swapping, or being killed."""
    limits = [1024 * _field(PROC / "meminfo", "MemAvailable:") or ASSUMED_MEMORY]
    for group in _control_groups("memory"):
        # The page cache counts against a limit too, but can be reclaimed, so leave it out.
        held = _field(group / "memory.stat", "anon|total_rss")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(ValueError):
                limits.append(int(_text(group / name)) - held)
    # Without cgroups, Slurm polls a job and kills it when it passes its grant.
    cpus = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or 1
    if megabytes := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus:
        limits.append((megabytes << 20) - 1024 * _field(PROC / "self/status", "RssAnon:"))
    return max(0, min(limits))


def may_have_gpu() -> bool:
    """Whether a GPU may be present. Asking TensorFlow itself takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(shutil.which("nvidia-smi") or find_spec("tensorflow-plugins"))


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and each above it, in cgroup v2 and v1. Any may set the limit."""
    yield from (CGROUP, CGROUP / controller)
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP / controller if controllers else CGROUP
            group = PurePosixPath(path.lstrip("/"))
            yield from (root / level for level in (group, *group.parents) if level.parts)


def _slurm(name: str) -> int:
    """Return one of Slurm's limits, or 0 if there is none."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^(?:{name})\s+(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def release_memory() -> None:
    """Return freed memory to the system. glibc would otherwise keep hundreds of megabytes."""
    import ctypes
    import gc

    gc.collect()
    with suppress(AttributeError, OSError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)
