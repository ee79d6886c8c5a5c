"""A PyTorch module that belongs to the caller, who may go on training it between calls."""

import copy
import operator
import zlib
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch.backend import TorchBackend
from cnnviz_cli.runtime.torch.devices import named_device
from cnnviz_cli.runtime.torch.network import TorchNetwork
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of

ROW_BYTES, GROUP_BYTES = 1 << 14, 1 << 27


class LiveTorchBackend(TorchBackend):
    """Runs the caller's module. Jobs call it directly, so only its description can go stale."""

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        super().__init__(source, "tensorflow", notify)  # which caches nothing
        self._module = getattr(source.live, "_orig_mod", source.live)  # inside torch.compile
        self._form: _Form | None = None
        self._sums: object = None
        self._has_learnt = False
        self.refresh()

    def use(self, device: str, fast: bool) -> None:
        """Check that `--device` names the module's own device. The module is never moved."""
        super().use("auto", fast)
        here = self._network.device
        if device != "auto" and device not in (here.type, str(here)):
            named_device(device)
            raise CnnvizError(
                f"{self.source.name} is on {here}, and cnnviz does not move a live module. "
                f"Call .to('{device}') on it, and leave out --device."
            )

    def expect(self, passes: int) -> None:
        pass

    @property
    def device(self) -> str:
        return str(self._network.device)

    @property
    def is_shared(self) -> bool:
        return True

    def refresh(self) -> None:
        before, parts = self._form, list(self._module.modules())
        form = self._form = before if before and before.is_still(parts) else _Form(parts)
        stores = (store for part in parts for store in (part._parameters, part._buffers))
        tensors = [tensor for store in stores for tensor in store.values() if tensor is not None]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise CnnvizError(f"{self.source.name} has no weights yet. Call it once.")
        # Copy weights from a GPU only if a checksum that is computed there has changed.
        sums = _sums(tensors) if tensors and not tensors[0].is_cpu else None
        digest = self.digest if sums and sums == self._sums else _checksum(self._module)
        # Untrained weights can mislead the survey: an all-zero head gives outputs within 0-1 that
        # no input changes. So survey again after the first update.
        learnt = bool(before) and digest != self.digest and not self._has_learnt
        changed = not before or (form is not before and form.settings != before.settings)
        if not form.has_inference_tensors and not any(map(Tensor.is_inference, tensors)):
            self._network.module = self._module
        elif changed or digest != self.digest or self._network.module is self._module:
            with torch.inference_mode(False):  # such tensors cannot be differentiated; copies can
                self._network.module = copy.deepcopy(self._module)
        if learnt or changed:
            vars(self).pop("description", None)
            self._forget_programs()
        self.digest, self._sums, self._has_learnt = digest, sums, self._has_learnt or learnt

    @cached_property
    def _network(self) -> TorchNetwork:
        return TorchNetwork(self.source.live, self.source.name, borrowed=True)


class _Form:
    """A snapshot of a network's structure: its modules, and settings such as a stride or a flag."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.settings = [(part, _plain_attributes(part)) for part in parts]
        values = [value for part in parts for value in vars(part).values()]
        self._lists = [value for value in values if isinstance(value, list)]
        self._objects = self._objects_in(parts)
        self.has_inference_tensors = any(
            isinstance(value, Tensor) and value.is_inference() for value in values
        )

    def is_still(self, parts: list[nn.Module]) -> bool:
        """Whether every attribute is the very same object, which is quick to see."""
        objects = self._objects_in(parts)
        return len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))

    def _objects_in(self, parts: list[nn.Module]) -> list[Any]:
        return list(chain(parts, *(vars(part).values() for part in parts), *self._lists))


def _plain_attributes(part: nn.Module) -> dict[str, str]:
    def is_plain(value: object) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return isinstance(value, int | float | str | FunctionType | BuiltinFunctionType | None)

    plain = {name: repr(value) for name, value in vars(part).items() if is_plain(value)}
    return plain | {"training": ""}


def _checksum(module: nn.Module) -> str:
    """A digest of the weights. It is of CRCs, since SHA-256 would take longer than a Grad-CAM."""
    tensors = [*module.parameters(), *module.buffers()]
    flat = (tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy() for tensor in tensors)
    return digest_of(list(map(zlib.crc32, flat)))


@torch.no_grad()  # type: ignore[untyped-decorator]
def _sums(tensors: list[Tensor]) -> list[bytes]:
    """The weights' bits laid out as tables, and summed along each row and each column.

    Changing a weight, or moving one, changes these. A tensor's own version counter would miss
    whatever is done through `.data`.
    """
    groups: dict[object, list[Tensor]] = {}
    total = 0
    for tensor in tensors:
        total += tensor.nbytes
        groups.setdefault((tensor.dtype, tensor.device, total // GROUP_BYTES), []).append(tensor)
    sums = []
    for group in groups.values():
        short = -sum(tensor.nbytes for tensor in group) % ROW_BYTES
        padding = group[0].new_zeros(short // group[0].itemsize)
        flat = torch._utils._flatten_dense_tensors([*group, padding])
        table = flat.view(torch.int32).view(-1, ROW_BYTES // 4)
        sums.append(torch.cat([table.sum(0), table.sum(1)]))
    return [values.cpu().numpy().tobytes() for values in sums]
