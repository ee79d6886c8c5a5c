"""A PyTorch module that belongs to the caller, who may go on training it between calls."""

import copy
import zlib
from collections.abc import Callable
from functools import cached_property
from types import BuiltinFunctionType, FunctionType

import torch

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch.backend import TorchBackend
from cnnviz_cli.runtime.torch.network import TorchNetwork
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError


class LiveTorchBackend(TorchBackend):
    """Every job calls the module itself, so only its description can grow old."""

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, "tensorflow", notify)  # which caches nothing
        self._parts: list[torch.nn.Module] = []
        self._settings: list[dict[str, str]] = []
        self._has_learnt = False
        self.refresh()

    def refresh(self) -> None:
        module = getattr(self.source.live, "_orig_mod", self.source.live)  # inside torch.compile
        tensors = [*module.parameters(), *module.buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise CnnvizError(f"{self.source.name} has no weights yet. Call it once.")
        # Checksums, since SHA-256 of the weights would take longer than a Grad-CAM.
        flat = (tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy() for tensor in tensors)
        digest, parts = digest_of(list(map(zlib.crc32, flat))), list(module.modules())
        # Fresh weights can hide things: a head of zeros is in range, and nothing moves it.
        learnt = bool(self._parts) and digest != self.digest and not self._has_learnt
        settings = list(map(_settings, parts))
        changed = parts != self._parts or settings != self._settings
        if self._network.module is module or changed or digest != self.digest:
            self._network.module = _differentiable(module)
        if learnt or changed:
            vars(self).pop("description", None)
            vars(self).pop("_calls", None)
            self._programs.clear()
            self._low_precision_programs.clear()
        self.digest, self._parts, self._has_learnt = digest, parts, self._has_learnt or learnt
        self._settings = settings

    def _is_worth_packing(self) -> bool:
        return False  # a packed kernel is a copy

    @cached_property
    def _network(self) -> TorchNetwork:
        return TorchNetwork(self.source.live, self.source.name, borrowed=True)


def _differentiable(module: torch.nn.Module) -> torch.nn.Module:
    """The module or, if it was built under `inference_mode`, a copy with ordinary tensors."""
    held = (
        value
        for part in module.modules()
        for store in (part._parameters, part._buffers, vars(part))
        for value in store.values()
    )
    if not any(isinstance(value, torch.Tensor) and value.is_inference() for value in held):
        return module
    with torch.inference_mode(False):
        return copy.deepcopy(module)


def _settings(part: torch.nn.Module) -> dict[str, str]:
    """What may change the network's form, such as a stride or a flag that adds a softmax."""

    def is_plain(value: object) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return isinstance(value, int | float | str | FunctionType | BuiltinFunctionType | None)

    plain = {name: repr(value) for name, value in vars(part).items() if is_plain(value)}
    return plain | {"training": ""}
