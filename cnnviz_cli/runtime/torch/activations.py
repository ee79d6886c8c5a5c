"""Activations that are called as functions, as layers: `F.relu(self.conv(x))` is `conv:relu`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from cnnviz_cli.runtime.torch.functions import ACTIVATIONS


def function_in(layer: str) -> str | None:
    _, colon, name = layer.rpartition(":")
    return name if colon and name in ACTIVATIONS else None


class Activations(TorchFunctionMode):  # type: ignore[misc]
    """Holds only in the thread that enters it."""

    def __init__(self, offer: Callable[[str, Tensor], Tensor]) -> None:
        self._offer = offer
        self._makers: Any = WeakTensorKeyDictionary()

    def follow(self, layer: str, output: Tensor) -> None:
        """The innermost module that puts a tensor out gives the name, unless it has changed."""
        if output not in self._makers or self._makers[output][1] != output._version:
            self._makers[output] = layer, output._version

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in ACTIVATIONS or not args or args[0] not in self._makers:
            return func(*args, **kwargs or {})
        layer, _ = self._makers.pop(args[0])
        return self._offer(f"{layer}:{name}", func(*args, **kwargs or {}))
