"""What every runtime gives a Probe: a description of the model, and a program for each job."""

import math
import platform
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import asdict
from functools import cache, cached_property
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models.description import Description
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.cache import Cache, CacheEntry
from cnnviz_cli.runtime.jobs import Forward, Job, OpenPass, Preprocessing, Program
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of, file_digest

Result = TypeVar("Result")
LARGEST_BATCH = 64
GPU_START_SECONDS = 2
# Estimated time on one core, per activation value or per byte of weights. The larger counts.
SECONDS_PER_VALUE, SECONDS_PER_WEIGHT_BYTE = 2e-9, 5e-10

# How many threads of the current call run the network at once. They share the cores.
worker_count = ContextVar("worker_count", default=1)


class Backend(ABC):
    """Runs one model. A subclass describes it, and makes a program for each job."""

    libraries: tuple[str, ...]  # their versions are part of the cache's keys

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        self.source = source
        self.compiles_at_once = False  # compile on first use, even for a short job
        self.largest_batch = LARGEST_BATCH  # halved whenever memory runs out
        self._chosen_device, self._device, self._fast = "auto", "cpu", False
        self._has_sought_gpu = False
        self._notify = notify
        self._cache = Cache() if runtime == "auto" else None
        self._cores = machine.cores()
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

    @property
    def low_precision(self) -> str | None:
        """The kind of number that `--fast` allows here, if any."""
        return "bfloat16" if self.has_bfloat16 else None

    @property
    def device(self) -> str:
        """Where the network is now, as `--device` names it."""
        return self._device

    @property
    def is_shared(self) -> bool:
        """Whether all threads share one device. Pictures then go to `open_pass` in batches."""
        return False

    def use(self, device: str, fast: bool) -> None:
        """Apply `--device` and `--fast`."""
        self._chosen_device, self._fast = device, fast
        if device not in ("auto", "cpu"):
            self._move_to(device)
            self._device = device
        elif fast:  # now, since records must say from the start whether they are approximate
            self.expect(sys.maxsize)
        self._fast = fast and self.low_precision is not None

    def expect(self, passes: int) -> None:
        """With `--device auto`, move to the GPU if this many passes are worth its start-up."""
        if self._chosen_device != "auto" or self._has_sought_gpu:
            return
        values = sum(math.prod(layer.shape) for layer in self.description.layers)
        weights = self.description.weight_bytes
        seconds = passes * max(SECONDS_PER_VALUE * values, SECONDS_PER_WEIGHT_BYTE * weights)
        # The speed-up on the CPU is taken to be the square root of the number of cores.
        if seconds < GPU_START_SECONDS or seconds < GPU_START_SECONDS * machine.cores() ** 0.5:
            return
        self._has_sought_gpu = True
        if machine.may_have_gpu() and self._sees_gpu():
            try:
                place, self._device = self._move_to("cuda"), "cuda"
            except CnnvizError as error:
                self._notify(f"Staying on the CPU. {error}")
            else:
                self._notify(f"Running on {place}; choose another with --device.")

    def free_memory(self) -> int:
        """The bytes that are free where the network runs."""
        return machine.available_memory()

    def working(self) -> AbstractContextManager[None]:
        """Return a context manager that is held while a job's worker threads run."""
        return nullcontext()

    def open_pass(
        self,
        job: Forward,
        pixels: Sequence[Levels],
        normalization: Normalization,
        use: Callable[[OpenPass], Result],
    ) -> Result:
        """Run a batch, and call `use` while the device holds it. Only where `is_shared`."""
        raise NotImplementedError

    def _sees_gpu(self) -> bool:
        return False

    def _move_to(self, device: str) -> str:
        """Run on this device from now on, and return its name for people."""
        raise CnnvizError(
            f"--device {device} is for PyTorch and ONNX models, and {self.source.name} is neither. "
            "Leave it out."
        )

    def plan(self, workers: int, passes: int) -> None:
        """Say how many threads will call at once, and about how many images they will run."""
        worker_count.set(workers)

    @property
    def _threads(self) -> int:
        """How many cores one run of the network may use."""
        return max(1, self._cores // worker_count.get())

    def with_pictures(self, pictures: dict[str, Floats]) -> Self:
        """A copy that feeds these to the inputs so named. Each is a scaled batch of one."""
        other = copy(self)
        other._pictures, other._programs = pictures, {}
        other._low_precision_programs = {}
        return other

    def embed_phrases(self, phrases: Sequence[str], offline: bool) -> dict[str, Any]:
        """Returns the phrases' `embeddings`, and the `scale` and `bias` of the model's logits."""
        raise CnnvizError(
            "--prompt needs a CLIP or SigLIP model of transformers, by its hub name or folder, "
            f"and {self.source.name} is not one. --like takes any encoder."
        )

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
        """Return the program in reduced precision if that is quicker and close, else exact."""
        exact = self.program(job, preprocess)
        with self._lock:
            if job not in self._low_precision_programs:
                # Test on noise. With the real inputs, results would depend on which came first.
                noise = [np.random.default_rng(0).random(x.shape, np.float32) for x in like]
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
        """The cached entry, built if need be. None if there is no cache to keep it in."""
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
                    f" (runs live: {entry.data['failure']})" if "failure" in entry.data else ""
                )
                entry = self._cache.store(key, entry, self.source.short_name, f"{subject}{failure}")
            return entry


@cache
def _versions(libraries: tuple[str, ...]) -> str:
    """A digest of the libraries' versions and of our own code, all of which shape a program."""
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
