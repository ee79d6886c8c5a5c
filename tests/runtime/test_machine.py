"""The limits of containers and of Slurm, from files laid out as the kernel does."""

import os
from pathlib import Path

import pytest

from cnnviz_cli.support import machine

MB = 1 << 20
V1 = "4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm/job\n0::/\n"
V2 = "0::/slurm/job/step\n"


@pytest.fixture
def host(monkeypatch):
    """A machine with 64 cores and 8000 MB free, and whichever files and variables are given."""

    def make(groups, files, variables):
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        monkeypatch.setattr(machine, "PROC", Path("proc"))
        monkeypatch.setattr(machine, "CGROUP", Path("."))
        proc = {"proc/meminfo": f"MemAvailable:  {8000 << 10} kB", "proc/self/cgroup": groups}
        for name, content in {**proc, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n".replace("\n\n", "\n"))

    return make


@pytest.mark.parametrize(
    ("groups", "files", "variables", "megabytes"),
    [
        (V2, {"memory.max": "max"}, {}, 8000),
        (V2, {"slurm/job/memory.max": 900 * MB, "slurm/job/step/memory.max": "max"}, {}, 900),
        (V2, {"slurm/job/step/memory.high": 700 * MB}, {}, 700),
        (V2, {"memory.max": 900 * MB, "memory.stat": f"anon {200 * MB}\nfile {600 * MB}"}, {}, 700),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 8000),
        (V1, {"memory/memory.limit_in_bytes": 500 * MB}, {}, 500),  # as Docker mounts it
        (V1, {"memory/slurm/job/memory.limit_in_bytes": 600 * MB}, {}, 600),
        (V1, {"memory/slurm/other/memory.limit_in_bytes": 600 * MB}, {}, 8000),
        (V2, {}, {"MEM_PER_NODE": "2000"}, 2000),
        (V2, {"proc/self/status": "RssAnon:\t 102400 kB"}, {"MEM_PER_NODE": "2000"}, 1900),
        (V2, {}, {"MEM_PER_NODE": "0"}, 8000),
        (V2, {}, {"MEM_PER_CPU": "500", "CPUS_PER_TASK": "3", "CPUS_ON_NODE": "12"}, 1500),
    ],
)
def test_memory(host, groups, files, variables, megabytes):
    host(groups, files, variables)
    assert machine.available_memory() == megabytes * MB


@pytest.mark.parametrize(
    ("groups", "files", "variables", "cores"),
    [
        (V2, {"cpu.max": "max 100000"}, {}, 64),
        (V2, {"slurm/cpu.max": "250000 100000"}, {}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, {}, 64),
        (V1, {"cpu/slurm/cpu.cfs_quota_us": 50000, "cpu/slurm/cpu.cfs_period_us": 100000}, {}, 1),
        (V2, {}, {"CPUS_PER_TASK": "4", "CPUS_ON_NODE": "12"}, 4),
    ],
)
def test_cores(host, groups, files, variables, cores):
    host(groups, files, variables)
    assert machine.cores() == cores
