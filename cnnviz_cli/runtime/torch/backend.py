"""Runs a PyTorch model's jobs. PyTorch is imported only when one has to run."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.jobs import Forward, Job, Preprocessing, Program
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import file_digest
from cnnviz_cli.support.errors import CnnvizError

if TYPE_CHECKING:
    from cnnviz_cli.runtime.torch.configs import Config
    from cnnviz_cli.runtime.torch.network import TorchNetwork
    from cnnviz_cli.runtime.torch.programs import Programs

PASSES_THAT_PAY = 8  # for packing the kernels, and trying them


class TorchBackend(Backend):
    """Runs the model in a hub folder."""

    libraries: tuple[str, ...] = ("torch", "timm", "transformers")

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, runtime, notify)
        self._passes = 0
        self._kernels: dict[Any, Any] = {}

    def plan(self, workers: int, passes: int) -> None:
        super().plan(workers, passes)
        self._passes = max(self._passes, passes)

    @property
    def batches(self) -> bool:
        return self.description.batches

    def _describe(self) -> Description:
        from cnnviz_cli.runtime.torch.configs import corrected
        from cnnviz_cli.runtime.torch.survey import survey

        config = self._config()
        return corrected(survey(self._network, config), config, self.source)

    def _config(self) -> "Config":
        from cnnviz_cli.runtime.torch.configs import read_config

        return read_config(self._network.module, self.source)

    def _load(self) -> Any:
        from cnnviz_cli.runtime.torch.loading import load

        return load(self.source)

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
        from cnnviz_cli.runtime.torch.packing import packed
        from cnnviz_cli.runtime.torch.programs import TorchProgram

        program, description = self._calls.program(job), self.description
        if not isinstance(job, Forward) or not self._is_worth_packing():
            return program
        shape = (1, *description.input_size[::-1], description.channels)
        sample = preprocess(np.random.default_rng(0).uniform(0, 255, shape))
        return TorchProgram(packed(program.run, [sample], self._kernels), program.batches)

    def _is_worth_packing(self) -> bool:
        convolutions = sum(layer.role == "convolution" for layer in self.description.layers)
        return convolutions > 1 and self._passes >= PASSES_THAT_PAY

    @cached_property
    def _calls(self) -> "Programs":
        from cnnviz_cli.runtime.torch.programs import Programs

        return Programs(self._network, self.description, lambda: self._threads)

    @cached_property
    def _network(self) -> "TorchNetwork":
        import torch

        from cnnviz_cli.runtime.torch.network import TorchNetwork

        # Layers start random, and the caller's seed must hold. Gradients need ordinary tensors.
        with torch.random.fork_rng([]), torch.inference_mode(False):
            module = self._load().float().eval().requires_grad_(False)
        hash_file = self._cache.file_digest if self._cache else file_digest
        if self.source.digest(hash_file) != self.digest:  # training may still be writing there
            raise CnnvizError(f"{self.source.name} changed while it was being read. Run again.")
        return TorchNetwork(module, self.source.name)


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
        """Nothing is kept of a network that code builds, since the code may read other files."""
        runs_code = self.source.code or self.source.trusted
        return None if runs_code else super()._cached(subject, build)
