"""Chooses how each job runs: a cached LiteRT program where there is one, else TensorFlow."""

import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.compiled.cache import Cache, Entry
from cnnviz_cli.runtime.jobs import Job, Program, Sampler, UnsupportedSizeError
from cnnviz_cli.support import machine
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.errors import CnnvizError, brief

if TYPE_CHECKING:
    from cnnviz_cli.runtime.graph.network import Network

# About a minute of ResNet-50 on a few cores, which repays starting TensorFlow and a GPU.
LONG_JOB_PASSES = 1000
LIBRARIES = ("tensorflow", "keras", "tf_keras", "ai_edge_litert")


class Backend:
    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        self.source = source
        self._notify = notify
        self._cache = Cache() if runtime == "auto" else None
        self._compiles = runtime == "auto" and find_spec("ai_edge_litert") is not None
        self._threads = machine.cores()
        self._compiled_programs: dict[Job, Program | None] = {}
        self._graph_programs: dict[Job, Program] = {}
        self._lock = threading.Lock()
        self.digest = source.digest(self._cache.file_digest if self._cache else file_digest)

    @cached_property
    def description(self) -> Description:
        def build() -> Entry:
            self._notify(f"Reading {self.source.name}; this happens once per model.")
            return Entry(asdict(self._network.description))

        entry = self._cached("description", build)
        return Description.from_json(entry.data) if entry else self._network.description

    def plan(self, workers: int, passes: int) -> None:
        """Say how many threads will call at once, and about how many images they will run."""
        self._threads = max(1, machine.cores() // workers)
        if self._compiles and passes >= LONG_JOB_PASSES and machine.may_have_gpu():
            from cnnviz_cli.runtime.graph.network import has_gpu

            if has_gpu():
                self._notify("Running this long job on the GPU.")
                self._compiles = False

    def program(self, job: Job, sample: Sampler) -> Program:
        if compiled := self.compiled(job, sample):
            return compiled
        with self._lock:
            if job not in self._graph_programs:
                self._graph_programs[job] = self._network.program(job)
            return self._graph_programs[job]

    def compiled(self, job: Job, sample: Sampler) -> Program | None:
        """None where the job has to run on TensorFlow."""
        with self._lock:
            if self._compiles and job not in self._compiled_programs:
                self._compiled_programs[job] = self._compiled(job, sample)
            return self._compiled_programs[job] if self._compiles else None

    def _compiled(self, job: Job, sample: Sampler) -> Program | None:
        from cnnviz_cli.runtime.compiled.program import CompiledProgram

        entry = self._cached(job, lambda: self._convert(job, sample))
        if entry and entry.blobs:
            with suppress(ValueError):  # another process has just cleared the cache
                return CompiledProgram(entry.blobs, lambda: self._threads)
        return None

    def _convert(self, job: Job, sample: Sampler) -> Entry:
        self._notify(f"Compiling {job} for {self.source.name}; this happens once.")
        network = self._network  # a model that does not load is no failure to convert
        from cnnviz_cli.runtime.graph.convert import convert

        try:
            return Entry({}, convert(network, job, sample))
        except (UnsupportedSizeError, MemoryError):
            raise
        except Exception as error:  # the converter raises many kinds
            self._notify("That does not convert to LiteRT, so it runs on TensorFlow.")
            return Entry({"failure": brief(error)})

    def _cached(self, subject: Job | str, build: Callable[[], Entry]) -> Entry | None:
        """None where nothing can be kept, so that building would be wasted."""
        if self._cache is None:
            return None
        source = self.source
        key = digest_of(_versions(), self.digest, source.input_size, source.trusted, repr(subject))
        if entry := self._cache.load(key):
            return entry
        with self._cache.lock(key) as writable:
            if not writable:
                return None
            if (entry := self._cache.load(key)) is None:
                entry = build()
                failure = (
                    f" (runs on TensorFlow: {entry.data['failure']})"
                    if "failure" in entry.data
                    else ""
                )
                self._cache.store(key, entry, source.short_name, f"{subject}{failure}")
            return entry

    @cached_property
    def _network(self) -> "Network":
        from cnnviz_cli.runtime.graph.network import Network

        network = Network(self.source)
        # Training may still be writing checkpoints over this path.
        if self.source.digest(file_digest) != self.digest:
            raise CnnvizError(f"{self.source.path} changed while it was being read. Run again.")
        return network


@cache
def _versions() -> str:
    """Of all that shapes a program. Our own code goes by content, as a checkout has no version."""
    package = Path(__file__).parents[1]
    code = [
        file_digest(path)
        for part in ("models", "runtime")
        for path in sorted((package / part).rglob("*.py"))
    ]
    # The folders' names hold the versions, and cost far less to read than importlib.metadata.
    installed = [
        sorted(info.name for info in Path(spec.origin).parents[1].glob(f"{name}*.dist-info"))
        for name in LIBRARIES
        if (spec := find_spec(name)) and spec.origin
    ]
    return digest_of(code, installed, platform.machine())
