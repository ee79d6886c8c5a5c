"""Runs a PyTorch model's jobs. PyTorch is imported only when one has to run.

On a GPU, one thread makes the workers' calls and batches those that are waiting. cuDNN plans each
shape anew in every thread, and a GPU runs many pictures as quickly as one.
"""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models import hub
from cnnviz_cli.models.description import Description
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.jobs import (
    AttentionGradient,
    Forward,
    Job,
    OpenPass,
    PixelGradient,
    Preprocessing,
    Program,
)
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import digest_of, file_digest
from cnnviz_cli.support.overrides import SharedOverride

if TYPE_CHECKING:
    from cnnviz_cli.runtime.torch.configs import Config
    from cnnviz_cli.runtime.torch.network import TorchNetwork
    from cnnviz_cli.runtime.torch.programs import Programs

Value = TypeVar("Value")
Run = Callable[[Sequence[Floats]], list[Floats]]


@dataclass(eq=False)
class _Call:
    kind: Hashable  # calls of one kind can be joined
    run: Run
    inputs: Sequence[Floats]
    outputs: Future[list[Floats]] = field(default_factory=Future)

    def __len__(self) -> int:
        return len(self.inputs[0])


class DeviceQueue:
    """Runs calls on the device's thread. Any thread may use it, and waits for its own result."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "cnnviz-device")
        self._lock = threading.Lock()
        self._waiting: list[_Call] = []

    def call(self, function: Callable[[], Value]) -> Value:
        """Run a function on the device's thread."""
        if _is_main_thread():
            return function()
        return self._thread.submit(function).result()

    def joined(self, job: Hashable, run: Run, inputs: Sequence[Floats], most: int) -> list[Floats]:
        """`run(inputs)`, in one batch of at most `most` rows with other threads' calls of `job`."""
        if _is_main_thread():
            return run(inputs)
        call = _Call((job, *(column.shape[1:] for column in inputs)), run, inputs)
        with self._lock:
            self._waiting.append(call)
        self._thread.submit(self._serve, call, most)
        return call.outputs.result()

    def _serve(self, first: _Call, most: int) -> None:
        """Runs a call together with the waiting calls of its kind, and shares out the outputs."""
        calls, rows = [], 0
        with self._lock:
            if first not in self._waiting:  # it went with an earlier call
                return
            for call in list(self._waiting):
                if call is first or (call.kind == first.kind and rows + len(call) <= most):
                    calls.append(call)
                    rows += len(call)
                    self._waiting.remove(call)
        try:
            outputs = first.run(_stacked(calls, most))
        except BaseException as error:
            for call in calls:
                call.outputs.set_exception(error)
            return
        start = 0
        for call in calls:
            call.outputs.set_result([output[start : start + len(call)] for output in outputs])
            start += len(call)


def _is_main_thread() -> bool:
    """Whether this is the main thread, which keeps its cuDNN plans and so calls the GPU itself."""
    return threading.current_thread() is threading.main_thread()


def _stacked(calls: list[_Call], most: int) -> Sequence[Floats]:
    """The calls' inputs as one batch, padded to a power of two so that few shapes are planned."""
    if len(calls) == 1:
        return calls[0].inputs
    rows = sum(map(len, calls))
    padding = min(1 << (rows - 1).bit_length(), most) - rows
    columns = zip(*(call.inputs for call in calls), strict=True)
    return [np.concatenate([*parts, parts[0][:1].repeat(padding, 0)]) for parts in columns]


Result = TypeVar("Result")
PASSES_THAT_PAY = 8  # passes after which ONNX Runtime's packing of kernels has paid for itself
LARGEST_EXPORT = 500 << 20  # bytes of weights; an export takes several times that in memory


class TorchBackend(Backend):
    """Runs the model in a hub folder."""

    libraries: tuple[str, ...] = ("torch", "timm", "transformers")

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, runtime, notify)
        self._passes, self._sets_threads = 0, machine.is_own_process
        self._queue, self._working = DeviceQueue(), SharedOverride(self._threads_restored)

    @property
    def batches(self) -> bool:
        return self.description.batches

    @property
    def is_shared(self) -> bool:
        return self.device != "cpu"

    @property
    def low_precision(self) -> str | None:
        return "TF32" if self.device.startswith("cuda") else None

    def free_memory(self) -> int:
        if self.device == "cpu":
            return super().free_memory()
        from cnnviz_cli.runtime.torch.devices import free_memory

        return free_memory(self._network.device)

    def plan(self, workers: int, passes: int) -> None:
        super().plan(workers, passes)
        self._passes = max(self._passes, passes)

    def working(self) -> SharedOverride:
        return self._working

    @contextmanager
    def _threads_restored(self) -> Iterator[None]:
        """Restores PyTorch's thread count, or the caller's threads would inherit the workers'."""
        if machine.is_own_process or self.is_shared:
            yield
            return
        import torch

        before = torch.get_num_threads()
        self._sets_threads = True
        try:
            yield
        finally:
            self._sets_threads = False
            torch.set_num_threads(before)

    def open_pass(
        self,
        job: Forward,
        pixels: Sequence[Levels],
        normalization: Normalization,
        use: Callable[[OpenPass], Result],
    ) -> Result:
        run = partial(self._calls.open_pass, job, pixels, normalization, use)
        return run() if self.device == "cpu" else self._queue.call(run)

    def embed_phrases(self, phrases: Sequence[str], offline: bool) -> dict[str, Any]:
        source, folder = self.source, self.source.path
        if not (folder and hub.is_hub_folder(folder)):
            return super().embed_phrases(phrases, offline)
        config = hub.read_config(folder / hub.CONFIG, source.name)
        if hub.architecture(config) not in hub.TWO_TOWERS:
            return super().embed_phrases(phrases, offline)
        if source.from_hub and not hub.tokenizer_files(folder):
            folder = hub.snapshot(source.name, offline, self._notify, hub.TOKENIZERS)
        if not (files := hub.tokenizer_files(folder)):
            raise CnnvizError(
                f"--prompt needs the tokenizer of {source.name}. Save it in that folder."
            )

        def embed() -> CacheEntry:
            from cnnviz_cli.runtime.torch.loading import load_whole
            from cnnviz_cli.runtime.torch.towers import embed_phrases

            try:
                with _loading():
                    return CacheEntry(embed_phrases(load_whole(source).eval(), files, phrases))
            except CnnvizError:
                raise
            except Exception as error:  # the tokenizers raise every kind
                raise CnnvizError(
                    f"{source.name} cannot read the phrases: {brief(error)}."
                ) from error

        subject = f"the phrases {digest_of(phrases, list(map(file_digest, files.values())))}"
        return (self._cached(subject, embed) or embed()).data

    def _move_to(self, device: str) -> str:
        from cnnviz_cli.runtime.torch.devices import device_text, named_device
        from cnnviz_cli.runtime.torch.network import TorchNetwork

        place = named_device(device)
        _ = self.description  # measured on the CPU, so that it is the same everywhere
        try:
            with _loading():
                # A copy, since another thread may be running the first.
                module = copy.deepcopy(self._network.module).to(place)
        except RuntimeError as error:
            raise CnnvizError(
                f"Cannot put {self.source.name} on {place}: {brief(error)}."
            ) from error
        self._network = TorchNetwork(module, self.source.name)
        self._forget_programs()
        return device_text(place)

    def _sees_gpu(self) -> bool:
        import torch

        return bool(torch.cuda.is_available())

    def _forget_programs(self) -> None:
        vars(self).pop("_calls", None)
        self._programs.clear()
        self._low_precision_programs.clear()

    def _describe(self) -> Description:
        import torch

        from cnnviz_cli.runtime.torch.configs import corrected
        from cnnviz_cli.runtime.torch.devices import precision
        from cnnviz_cli.runtime.torch.survey import survey

        config = self._config()
        if self._network.device.type == "cuda" and config.size:
            # `cudnn.flags` works under `precision` only once it has been called outside it.
            for channels in (3, 1):
                with suppress(Exception), torch.no_grad():  # the survey reports any error
                    self._network(torch.zeros(1, *config.size[::-1], channels))
        with precision(self._network.device):
            return corrected(survey(self._network, config), config, self.source)

    def _config(self) -> "Config":
        from cnnviz_cli.runtime.torch.configs import read_config

        return read_config(self._network.module, self.source)

    def _load(self) -> Any:
        from cnnviz_cli.runtime.torch.loading import load

        return load(self.source)

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
        if self._is_usual(job) and (exported := self._exported(job, preprocess)):
            return exported
        from cnnviz_cli.runtime.torch.programs import TorchProgram

        description, run = self.description, partial(self._calls.run, job)

        def on_device(inputs: Sequence[Floats]) -> list[Floats]:
            if self.device == "cpu":  # a live module may be moved at any time
                return run(inputs)
            most = self.largest_batch if description.batches else 1
            return self._queue.joined(job, run, inputs, most)

        return TorchProgram(on_device, description.batches)

    def _is_usual(self, job: Job) -> bool:
        """Whether to export this job: `predict` or a default map, if that avoids PyTorch."""
        head = job.of if isinstance(job, PixelGradient) else job.head
        if not isinstance(head, Head) or head.grid:
            return False
        if isinstance(job, PixelGradient):
            is_default = bool(head.attending) and job == PixelGradient(
                head, self.description.input_size
            )
        else:
            is_default = isinstance(job, AttentionGradient) or job.layers == head.default_layers
        # A gradient's file holds two more copies of the weights after the layer: here, most.
        copies = 3 if head.attending or head.keeps_places else 1
        is_small = copies * self.description.weight_bytes < LARGEST_EXPORT
        can_run = machine.is_own_process and self.device == "cpu" and find_spec("onnxruntime")
        return bool(is_default and is_small and can_run and find_spec("onnxscript"))

    def _exported(self, job: Job, preprocess: Preprocessing) -> Program | None:
        """Returns the job as an ONNX program, if any. It is exported on its second run."""
        from cnnviz_cli.runtime.onnx.program import OnnxJob

        def export() -> CacheEntry:
            self._notify(f"Compiling {job} for {self.source.name}; this happens once.")
            calls, images = self._calls, [self._noise(preprocess, seed) for seed in range(2)]
            try:
                from cnnviz_cli.runtime.torch.exporting import as_onnx

                return CacheEntry({}, as_onnx(calls, job, images))
            except (MemoryError, OSError):  # these may pass, so they are not remembered
                raise
            except Exception as error:  # the exporter raises every kind
                return CacheEntry({"failure": brief(error)})

        is_due = self._cache and (self._cache.met_before(self._key(job)) or self.compiles_at_once)
        with suppress(Exception):  # the live model runs instead, and reports its own faults
            if (entry := self._cached(job, export) if is_due else None) and entry.program:
                return OnnxJob(entry.program, self._threads, packs=self._passes >= PASSES_THAT_PAY)
        return None

    def _noise(self, preprocess: Preprocessing, seed: int) -> Floats:
        shape = (1, *self.description.input_size[::-1], self.description.channels)
        return preprocess(np.random.default_rng(seed).uniform(0, 255, shape)).astype(np.float32)

    @cached_property
    def _calls(self) -> "Programs":
        from cnnviz_cli.runtime.torch.programs import Programs

        def threads() -> int | None:
            return self._threads if self._sets_threads and not self.is_shared else None

        return Programs(self._network, self.description, threads, self._fast)

    @cached_property
    def _network(self) -> "TorchNetwork":
        from cnnviz_cli.runtime.torch.network import TorchNetwork

        with _loading():
            module = self._load().to("cpu").float().eval().requires_grad_(False)
        hash_file = self._cache.file_digest if self._cache else file_digest
        if self.source.digest(hash_file) != self.digest:  # training may still be writing there
            raise CnnvizError(f"{self.source.name} changed while it was being read. Run again.")
        return TorchNetwork(module, self.source.name)


@contextmanager
def _loading() -> Iterator[None]:
    """Keeps the caller's random state while layers are built, and leaves inference mode."""
    import torch

    with torch.random.fork_rng([]), torch.inference_mode(False):
        yield


class CheckpointBackend(TorchBackend):
    """Runs a checkpoint's weights in the network that `--arch` names."""

    libraries = ("torch", "torchvision", "timm")

    def _config(self) -> "Config":
        _ = self._network  # loading it reads the config
        return self._loaded_config

    def _load(self) -> Any:
        from cnnviz_cli.runtime.torch.checkpoints import load_checkpoint

        module, self._loaded_config = load_checkpoint(self.source)
        return module

    def _cached(self, subject: Job | str, build: Callable[[], CacheEntry]) -> CacheEntry | None:
        """Skips the cache if the user's code builds the network, as it may read other files."""
        runs_code = self.source.code or self.source.trusted
        return None if runs_code else super()._cached(subject, build)
