"""Activations that are called as functions, as layers. `conv:relu` is the first after `conv`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from cnnviz_cli.runtime.torch.functions import ACTIVATIONS

# Takes a layer's name, its output and whether that was made in place. Gives what goes on.
Offer = Callable[[str, Tensor, bool], Tensor]


def function_in(layer: str) -> str | None:
    _, colon, name = layer.rpartition(":")
    return name if colon and name in ACTIVATIONS else None


class FunctionalActivations(TorchFunctionMode):  # type: ignore[misc]
    """Offers the result of each activation function to a hook, in this thread only."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self.since: list[str] = []  # the layers that have run since the last activation

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").removesuffix("_")
        if name in ACTIVATIONS and args:
            layers, self.since = self.since, []
            for layer in layers:
                result = self._offer(f"{layer}:{name}", result, result is args[0])
        return result
