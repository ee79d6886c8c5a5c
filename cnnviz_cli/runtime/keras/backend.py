"""The backend for Keras files. A job runs as a cached LiteRT program, or else on TensorFlow.

TensorFlow is imported only when the cache cannot answer. The named ResNets need it only for
gradients before their last map.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cnnviz_cli.models.catalogue import ARCHITECTURES, description_path
from cnnviz_cli.models.description import Description
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, Preprocessing, Program
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import changed_while_read, digest_of, file_digest

if TYPE_CHECKING:
    from cnnviz_cli.runtime.keras.network import KerasNetwork
    from cnnviz_cli.runtime.keras.programs import JobTracer

# About a minute of ResNet-50 on a few cores, which repays starting TensorFlow and a GPU.
LONG_JOB_PASSES = 1000
# Compiling pays off after about this many passes, or at once for a model smaller than this.
PASSES_THAT_PAY, SMALL_MODEL_BYTES = 100, 2 << 20


class KerasBackend(Backend):
    libraries = ("tensorflow", "keras", "tf_keras", "ai_edge_litert")

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, runtime, notify)
        self._compiles = runtime == "auto" and find_spec("ai_edge_litert") is not None
        self._files_digest = self.digest
        if source.code and source.live is None:
            # The user's code may read any file, so the digest must come from the loaded model.
            network = self._network
            from cnnviz_cli.runtime.keras.own_objects import fingerprint

            self.digest = digest_of(self.digest, fingerprint(network))

    @cached_property
    def description(self) -> Description:
        if self._stock_weights and self.source.input_size is None:
            return Description.from_json(
                json.loads(description_path(self.source.name).read_bytes())
            )
        return super().description

    @property
    def _stock_weights(self) -> Path | None:
        """The weights' file, if this is a named ResNet whose programs can be made from it alone."""
        is_stock = self.source.stock and self.source.name in ARCHITECTURES
        return self.source.path if is_stock and self._compiles else None

    @property
    def batches(self) -> bool:
        return not self._compiles

    @property
    def has_bfloat16(self) -> bool:
        if not self._compiles:
            return False
        from cnnviz_cli.runtime.litert import bfloat16

        return bfloat16.is_available()

    def use(self, device: str, fast: bool) -> None:
        super().use(device, fast)
        if fast and self._compiles and not find_spec("openvino"):
            self._notify(
                "--fast needs OpenVINO for this model, and a CPU with bfloat16. "
                'In your clone of cnnviz, run: pip install ".[fast]"'
            )

    def plan(self, workers: int, passes: int) -> None:
        super().plan(workers, passes)
        self.compiles_at_once |= passes >= PASSES_THAT_PAY
        may_move = self._compiles and self._chosen_device != "cpu"
        if may_move and passes >= LONG_JOB_PASSES and machine.may_have_gpu():
            self._import_keras()
            from cnnviz_cli.runtime.keras.network import has_gpu

            if has_gpu():
                self._notify("Running this long job on the GPU.")
                self._compiles = False

    def _import_keras(self) -> None:
        from cnnviz_cli.runtime.keras.startup import import_keras

        runs_others_code = not machine.is_own_process or self.source.code or self.source.trusted
        import_keras(lean=not runs_others_code)

    def _describe(self) -> Description:
        network = self._network
        from cnnviz_cli.runtime.keras.network import placed
        from cnnviz_cli.runtime.keras.survey import survey

        with placed(self._stays_on_cpu):
            return survey(network)

    @property
    def _stays_on_cpu(self) -> bool:
        """A model in the caller's process runs wherever the caller put it."""
        return self._chosen_device == "cpu" and self.source.live is None

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
        if (weights := self._stock_weights) and (direct := self._direct(job, weights)):
            return direct
        compiled = self._compiled(job, preprocess) if self._compiles and self._pays(job) else None
        return compiled or self._tracer.program(job)

    def _direct(self, job: Job, weights: Path) -> Program | None:
        """Return a named ResNet's program without TensorFlow, or None if this job needs it."""
        from cnnviz_cli.runtime.litert import resnet
        from cnnviz_cli.runtime.litert.program import CompiledProgram

        if isinstance(job, LayerGradient) and job.layers == job.head.default_layers:
            return resnet.PooledGradient(weights)
        if not isinstance(job, Forward):
            return None
        outputs = [*job.layers, "fc"] if job.head else job.layers

        def write() -> bytes:
            return resnet.forward_program(self.source.name, weights, self.description, outputs)

        entry = self._cached(job, lambda: CacheEntry({}, write()))
        if entry and entry.program:
            with suppress(ValueError):  # another process has just cleared the cache
                return CompiledProgram(entry.program, lambda: self._threads)
        return CompiledProgram(write(), lambda: self._threads)

    def _pays(self, job: Job) -> bool:
        """Whether compiling is worth its time: the job is long, small, or has been seen before."""
        # A model of volumes or clips is slow to compile, however few its weights.
        is_small = self.description.weight_bytes < SMALL_MODEL_BYTES and self.description.rank == 2
        if self.compiles_at_once or is_small:
            return True
        return self._cache is not None and self._cache.met_before(self._key(job))

    def _low_precision(self, exact: Program, sample: Sequence[Floats]) -> Program:
        if not self.has_bfloat16:
            return exact
        from cnnviz_cli.runtime.litert.bfloat16 import in_bfloat16

        return in_bfloat16(exact, sample, self._threads) or exact

    def _compiled(self, job: Job, preprocess: Preprocessing) -> Program | None:
        """Return the job's LiteRT program, converting it if need be, or None if that fails."""
        from cnnviz_cli.runtime.litert.program import CompiledProgram

        try:
            entry = self._cached(job, lambda: self._convert(job, preprocess))
        except CnnvizError:
            raise
        except Exception as error:  # may be temporary, so it is not cached and the next run retries
            self._notify(f"Could not compile ({brief(error)}), so this run uses TensorFlow.")
            return None
        if entry and entry.program:
            with suppress(ValueError):  # another process has just cleared the cache
                return CompiledProgram(entry.program, lambda: self._threads)
        return None

    def _convert(self, job: Job, preprocess: Preprocessing) -> CacheEntry:
        self._notify(f"Compiling {job} for {self.source.name}; this happens once.")
        tracer = self._tracer
        from cnnviz_cli.runtime.keras.conversion import NotConvertibleError, convert

        try:
            return CacheEntry({}, convert(tracer, job, preprocess))
        except NotConvertibleError as error:
            self._notify("That does not convert to LiteRT, so it runs on TensorFlow.")
            return CacheEntry({"failure": str(error)})

    @property
    def _tracer(self) -> "JobTracer":
        fed = self._network.input.with_pictures(self._pictures)
        from cnnviz_cli.runtime.keras.programs import JobTracer

        return JobTracer(replace(self._network, input=fed), self.description, self._stays_on_cpu)

    @cached_property
    def _network(self) -> "KerasNetwork":
        """The loaded model."""
        self._import_keras()
        from cnnviz_cli.runtime.keras.loading import load
        from cnnviz_cli.runtime.keras.network import placed

        with placed(self._stays_on_cpu):
            network = load(self.source)
        # Training may still be writing checkpoints over this path.
        if self.source.digest(file_digest) != self._files_digest:
            raise changed_while_read(str(self.source.path))
        return network
