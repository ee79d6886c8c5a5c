"""What every runtime gives a Probe: a description of the model, and a program for each job."""

import platform
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import asdict
from functools import cache, cached_property
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.cache import Cache, CacheEntry
from cnnviz_cli.runtime.jobs import Job, Preprocessing, Program
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import digest_of, file_digest


class Backend(ABC):
    libraries: tuple[str, ...]  # whose versions shape what is cached

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        self.source = source
        self.compiles_at_once = False  # even for a short job that may never come back
        self._notify = notify
        self._cache = Cache() if runtime == "auto" else None
        self._threads = machine.cores()
        self._programs: dict[Job, Program] = {}
        self._low_precision_programs: dict[Job, Program] = {}
        self._pictures: dict[str, Floats] = {}
        self._lock = threading.Lock()
        self.preparing: Callable[[], AbstractContextManager[object]] = nullcontext
        self.digest = source.digest(self._cache.file_digest if self._cache else file_digest)

    @cached_property
    def description(self) -> Description:
        def entry() -> CacheEntry:
            self._notify(f"Reading {self.source.name}; this happens once per model.")
            return CacheEntry(asdict(self._describe()))

        found = self._cached("description", entry)
        return Description.from_json(found.data) if found else self._describe()

    @property
    def batches(self) -> bool:
        """Whether several images at once are quicker than one after another."""
        return False

    @property
    def has_bfloat16(self) -> bool:
        return False

    def plan(self, workers: int, passes: int) -> None:
        """Say how many threads will call at once, and about how many images they will run."""
        self._threads = max(1, machine.cores() // workers)

    def with_pictures(self, pictures: dict[str, Floats]) -> Self:
        """A copy that feeds these to the inputs so named. Each is a scaled batch of one."""
        other = copy(self)
        other._pictures, other._programs = pictures, {}
        other._low_precision_programs = {}
        return other

    def refresh(self) -> None:  # noqa: B027 - a file's model never changes
        """Bring `digest` and `description` up to date with a model that the caller owns."""

    def program(self, job: Job, preprocess: Preprocessing) -> Program:
        with self._lock:
            if job not in self._programs:
                with self.preparing():
                    self._programs[job] = self._program(job, preprocess)
            return self._programs[job]

    def low_precision_program(
        self, job: Job, preprocess: Preprocessing, like: Sequence[Floats]
    ) -> Program:
        """In reduced precision where that is quicker and close, for inputs of these shapes."""
        exact = self.program(job, preprocess)
        with self._lock:
            if job not in self._low_precision_programs:
                # Not the inputs themselves, or a result would depend on which picture came first.
                noise = [np.random.default_rng(0).random(one.shape, np.float32) for one in like]
                sample = [preprocess(255 * noise[0]), *(weights - 0.5 for weights in noise[1:])]
                self._low_precision_programs[job] = self._low_precision(exact, sample)
            return self._low_precision_programs[job]

    def _low_precision(self, exact: Program, sample: Sequence[Floats]) -> Program:
        return exact

    @abstractmethod
    def _describe(self) -> Description: ...

    @abstractmethod
    def _program(self, job: Job, preprocess: Preprocessing) -> Program: ...

    def _key(self, subject: Job | str) -> str:
        source = self.source
        pictures = [sha256(values.tobytes()).hexdigest() for values in self._pictures.values()]
        choices = (source.input_size, source.trusted, source.stored_inputs, pictures)
        return digest_of(_versions(self.libraries), self.digest, choices, repr(subject))

    def _cached(self, subject: Job | str, build: Callable[[], CacheEntry]) -> CacheEntry | None:
        """None where nothing can be kept, so that building would be wasted."""
        if self._cache is None:
            return None
        key = self._key(subject)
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
                entry = self._cache.store(key, entry, self.source.short_name, f"{subject}{failure}")
            return entry


@cache
def _versions(libraries: tuple[str, ...]) -> str:
    """Of all that shapes a program. Our own code goes by content, as a checkout has no version."""
    package = Path(__file__).parents[1]
    code = [
        file_digest(path)
        for part in ("images", "models", "runtime", "support")
        for path in sorted((package / part).rglob("*.py"))
    ]
    # The folders' names hold the versions, and cost far less to read than importlib.metadata.
    installed = [
        sorted(info.name for info in Path(spec.origin).parents[1].glob(f"{name}*.dist-info"))
        for name in libraries
        if (spec := find_spec(name)) and spec.origin
    ]
    return digest_of(code, installed, platform.machine())
