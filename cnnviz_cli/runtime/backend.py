"""Chooses how each job runs: a cached LiteRT copy where there is one, else the live model."""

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
from cnnviz_cli.runtime.cache import Cache, Entry
from cnnviz_cli.runtime.jobs import Job, Preprocessing, Program
from cnnviz_cli.support import machine
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.errors import CnnvizError, brief

if TYPE_CHECKING:
    from cnnviz_cli.runtime.keras.network import Network
    from cnnviz_cli.runtime.keras.reference import Reference

# About a minute of ResNet-50 on a few cores, which repays starting TensorFlow and a GPU.
LONG_JOB_PASSES = 1000
LIBRARIES = ("tensorflow", "keras", "tf_keras", "ai_edge_litert")


class Backend:
    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        self.source = source
        self.compiles = runtime == "auto" and find_spec("ai_edge_litert") is not None
        self._notify = notify
        self._cache = Cache() if runtime == "auto" else None
        self._threads = machine.cores()
        self._programs: dict[Job, Program] = {}
        self._lock = threading.Lock()
        self.digest = source.digest(self._cache.file_digest if self._cache else file_digest)

    @cached_property
    def description(self) -> Description:
        def build() -> Description:
            from cnnviz_cli.runtime.keras.survey import survey

            return survey(self._network)

        def entry() -> Entry:
            self._notify(f"Reading {self.source.name}; this happens once per model.")
            return Entry(asdict(build()))

        found = self._cached("description", entry)
        return Description.from_json(found.data) if found else build()

    def plan(self, workers: int, passes: int) -> None:
        """Say how many threads will call at once, and about how many images they will run."""
        self._threads = max(1, machine.cores() // workers)
        if self.compiles and passes >= LONG_JOB_PASSES and machine.may_have_gpu():
            from cnnviz_cli.runtime.keras.network import has_gpu

            if has_gpu():
                self._notify("Running this long job on the GPU.")
                self.compiles = False

    def program(self, job: Job, preprocess: Preprocessing) -> Program:
        with self._lock:
            if job not in self._programs:
                compiled = self._compiled(job, preprocess) if self.compiles else None
                self._programs[job] = compiled or self._reference.program(job)
            return self._programs[job]

    def _compiled(self, job: Job, preprocess: Preprocessing) -> Program | None:
        from cnnviz_cli.runtime.litert.program import CompiledProgram

        try:
            entry = self._cached(job, lambda: self._convert(job, preprocess))
        except CnnvizError:
            raise
        except Exception as error:  # no fault of the model's, so the next run tries again
            self._notify(f"Could not compile ({brief(error)}), so this run uses TensorFlow.")
            return None
        if entry and entry.program:
            with suppress(ValueError):  # another process has just cleared the cache
                return CompiledProgram(entry.program, lambda: self._threads)
        return None

    def _convert(self, job: Job, preprocess: Preprocessing) -> Entry:
        self._notify(f"Compiling {job} for {self.source.name}; this happens once.")
        reference = self._reference
        from cnnviz_cli.runtime.litert.convert import NotConvertibleError, convert

        try:
            return Entry({}, convert(reference, job, preprocess))
        except NotConvertibleError as error:
            self._notify("That does not convert to LiteRT, so it runs on TensorFlow.")
            return Entry({"failure": str(error)})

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
    def _reference(self) -> "Reference":
        from cnnviz_cli.runtime.keras.reference import Reference

        return Reference(self._network, self.description)

    @cached_property
    def _network(self) -> "Network":
        from cnnviz_cli.runtime.keras.loading import load

        network = load(self.source)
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
        for part in ("models", "runtime", "support")
        for path in sorted((package / part).rglob("*.py"))
    ]
    # The folders' names hold the versions, and cost far less to read than importlib.metadata.
    installed = [
        sorted(info.name for info in Path(spec.origin).parents[1].glob(f"{name}*.dist-info"))
        for name in LIBRARIES
        if (spec := find_spec(name)) and spec.origin
    ]
    return digest_of(code, installed, platform.machine())
