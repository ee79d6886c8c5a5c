"""What this process may use. Containers and Slurm grant less than the machine has."""

import math
import os
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
ASSUMED_MEMORY = 4 << 30


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = count or 1
    with suppress(OSError, ValueError):
        quota, period = (CGROUP / "cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def available_memory() -> int:
    """Bytes that can be taken without swapping."""
    available = ASSUMED_MEMORY
    with suppress(OSError, IndexError):
        available = 1024 * int(
            Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        )
    with suppress(OSError, ValueError):
        available = min(available, int((CGROUP / "memory.max").read_text()))
    return available


def may_have_gpu() -> bool:
    """Whether it is worth seconds to import TensorFlow and ask."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(shutil.which("nvidia-smi") or find_spec("tensorflow-plugins"))
