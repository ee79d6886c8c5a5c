"""Timing whole processes, for the benchmarks beside this file. Linux only."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CNNVIZ = [Path(sys.executable).with_name("cnnviz")]
SUFFIXES = (".jpg", ".jpeg", ".png")
PLAIN = [sys.executable, Path(__file__).with_name("plain_keras.py")]


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    output: str
    cpu_seconds: float

    @property
    def records(self):
        return [json.loads(line) for line in self.output.splitlines()]


def run(*command, **environment):
    command, environment = list(map(str, command)), os.environ | environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=err, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command[:6])} failed:\n{err.read()[-2000:]}")
        return Run(
            seconds, usage.ru_maxrss * 1024 / 1e6, out.read(), usage.ru_utime + usage.ru_stime
        )


def photos_in(folder):
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)


def hardware():
    name = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip(": \t")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores, {name or platform.machine()}, Python {platform.python_version()}"
