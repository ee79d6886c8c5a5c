"""A PyTorch module, called so that its parts' outputs can be read or replaced."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cnnviz_cli.runtime.torch import detectors
from cnnviz_cli.runtime.torch.functions import FunctionalActivations, function_in
from cnnviz_cli.support.errors import CnnvizError

# Given a layer's name and output, gives what the rest of the model gets instead, if anything.
Hook = Callable[[str, Tensor], Tensor | None]
_HOOKING = threading.RLock()


class Reached(BaseException):
    """Raised by a hook to end a call."""


class TorchNetwork:
    def __init__(self, module: Any, name: str, borrowed: bool = False) -> None:
        """Wraps a module. A `borrowed` one is the caller's, who may train it between calls."""
        if isinstance(module, torch.jit.ScriptModule):
            raise CnnvizError(f"{name} is TorchScript, which hides its layers. Give the module.")
        self.module = getattr(module, "_orig_mod", module)  # as it was before torch.compile
        self.name, self.borrowed = name, borrowed
        self.input_axis = 1  # of the channels. A clip's frames may come before them.

    def __call__(
        self,
        images: Tensor,
        hook: Hook = lambda name, output: None,
        layers: Collection[str] | None = (),
    ) -> dict[str, Tensor]:
        """The outputs by name, for images with channels last. `layers` are hooked, or all if None.

        Safe from any thread. The module is as it was afterwards.
        """
        thread, calls = threading.get_ident(), Counter[str]()

        def offer(name: str, output: Tensor, in_place: bool) -> Tensor:
            new = hook(name, output) if layers is None or name in layers else None
            if new is None or not in_place:
                return output if new is None else new
            # Write in place, since the model may keep using its reference to the old tensor.
            return (output if output._is_view() else output.detach_()).copy_(new)

        activations = FunctionalActivations(offer)

        def tapped(name: str, part: Any, arguments: Any, output: Any) -> Any:
            # Attention gives its weights beside its result.
            first = output[0] if type(output) in (tuple, list) and output else output
            if threading.get_ident() != thread or not _is_floats(first):
                return None
            calls[name] += 1
            if calls[name] > 1:
                name += f"#{calls[name]}"
            in_place = getattr(part, "inplace", False) and any(first is x for x in arguments)
            new = offer(name, first, in_place)
            if layers is None:
                activations.since.clear()  # each activation is listed once
            activations.since.append(name)
            if new is first:
                return None
            return new if first is output else type(output)([new, *output[1:]])

        with self._in_use() as undo, suppress(Reached):
            with _HOOKING:
                for name, part in self._parts(layers):
                    undo.enter_context(part.register_forward_hook(partial(tapped, name)))
            if layers is None or any(map(function_in, layers)):
                undo.enter_context(activations)
            if candidates := detectors.candidates_of(self.module):
                return {detectors.OUTPUT: candidates(self.module, self._fed(images))}
            return _named(self.module(self._fed(images)))
        return {}

    @property
    def device(self) -> Any:
        """Where the weights are."""
        weight = self._first_weight()
        return torch.device("cpu") if weight is None else weight.device

    def part(self, layer: str) -> Any:
        return self.module.get_submodule(_module_name(layer))

    def _parts(self, layers: Collection[str] | None) -> list[tuple[str, Any]]:
        if layers is None:
            return [(name, part) for name, part in self.module.named_modules() if name]
        return [(name, self.part(name)) for name in set(map(_module_name, layers))]

    def _first_weight(self) -> Any:
        return next(filter(_is_floats, self.module.parameters()), None)

    def _fed(self, images: Tensor) -> Tensor:
        """Returns a channels-first copy on the weights' device, as the model may work in place."""
        weight = self._first_weight()
        moved = images if weight is None else images.to(weight)
        return moved.movedim(-1, self.input_axis).clone(memory_format=torch.contiguous_format)

    @contextmanager
    def _in_use(self) -> Iterator[ExitStack]:
        """A borrowed module is frozen and in evaluation mode for the length of the call."""
        with ExitStack() as undo:
            if self.borrowed:
                undo.enter_context(_HOOKING)
                undo.enter_context(torch.random.fork_rng([]))
                parts = list(self.module.modules())
                # Each part's own flag: fine-tuning often leaves some in evaluation mode.
                training = [part for part in parts if part.training]
                undo.callback(_set_all, training, "training", True)
                _set_all(training, "training", False)
                if torch.is_grad_enabled():  # or autograd would keep every layer's input
                    weights = (x for part in parts for x in part._parameters.values())
                    learning = [x for x in weights if x is not None and x.requires_grad]
                    undo.callback(_set_all, learning, "requires_grad", True)
                    _set_all(learning, "requires_grad", False)
            yield undo


def _set_all(objects: list[Any], name: str, value: bool) -> None:
    for item in objects:
        setattr(item, name, value)


def _module_name(layer: str) -> str:
    return layer.removesuffix(f":{function_in(layer)}").partition("#")[0]


def _named(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Mapping):
        # For a model of transformers, only the logits count as an output.
        answers = ["logits"] if "logits" in result and hasattr(result, "to_tuple") else result
        outputs = {str(name): result[name] for name in answers}
    elif isinstance(result, tuple | list):
        names = getattr(result, "_fields", [f"output_{index}" for index in range(len(result))])
        outputs = dict(zip(names, result, strict=True))
    else:
        outputs = {"output": result}
    return {name: output for name, output in outputs.items() if _is_floats(output)}


def _is_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def as_array(tensor: Tensor) -> Any:
    """Returns a NumPy copy of a tensor, since the next layer may overwrite it."""
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
