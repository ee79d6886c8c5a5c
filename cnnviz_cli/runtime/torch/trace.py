"""One call of a PyTorch module, recorded operation by operation, in the survey's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from cnnviz_cli.runtime.survey.graph import Graph, Kind, Node, by_operation
from cnnviz_cli.runtime.survey.windows import Window
from cnnviz_cli.runtime.torch.functions import Watched
from cnnviz_cli.runtime.torch.network import TorchNetwork, as_array
from cnnviz_cli.support.arrays import Floats

KINDS = by_operation(
    {
        "convolution": ("convolution",),
        "pooling": ("max_pool2d_with_indices", "avg_pool2d", "adaptive_max_pool2d"),
        "reduce": ("mean", "amax", "max"),
        "product": ("mm", "addmm", "bmm", "baddbmm"),
        "copy": ("clone", "detach", "alias", "to_copy"),
        "reshape": ("view", "unsafe_view", "squeeze", "unsqueeze"),
        "rearrange": ("permute", "transpose", "t", "flip", "constant_pad_nd"),
        "concat": ("cat",),
        "stack": ("stack", "written"),
        "move": (
            *("slice", "select", "split", "split_with_sizes", "unsafe_split", "unbind", "index"),
            *("index_select", "gather", "roll", "rot90", "expand", "repeat", "as_strided"),
            *("im2col", "col2im", "unfold", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
            *("reflection_pad2d", "replication_pad2d", "adaptive_avg_pool2d", "grid_sampler_2d"),
            *("upsample_nearest2d", "upsample_nearest_exact2d", "upsample_bilinear2d"),
            *("upsample_bicubic2d", "upsample_bilinear2d_aa", "upsample_bicubic2d_aa"),
        ),
        "add": ("add",),
        "multiply": ("mul",),
        "power": ("pow",),
        "relu": ("relu", "relu6"),
        "softmax": ("softmax",),
        "log-softmax": ("log_softmax",),
        "sigmoid": ("sigmoid",),
    }
)
RANDOM = ("bernoulli", "rand", "normal", "uniform", "native_dropout")
SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty")


@dataclass(frozen=True)
class _Value:
    """Stands for a node among an operation's arguments."""

    name: str


@dataclass(frozen=True)
class _Step:
    operation: str
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    position: int  # among its results
    shape: tuple[int, ...]
    form: tuple[torch.device, torch.dtype]


class TorchGraph(Graph, TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, network: TorchNetwork, image: Floats) -> None:
        TorchDispatchMode.__init__(self)
        self.nodes, self.layers, self.is_random = {}, {}, False
        self._steps: dict[str, _Step] = {}
        self._names: Any = WeakTensorKeyDictionary()
        pixels = torch.tensor(image)
        self.input = self._add(pixels, "input", partial(torch.zeros, image.shape), ((), {}))

        def note(layer: str, output: Tensor) -> None:
            self.layers[layer] = self._names.get(output, "")

        with torch.no_grad(), Watched(spell_attention=True), self:
            outputs = network(pixels, note, None)
        self.outputs = {name: self._names.get(output, "") for name, output in outputs.items()}
        used = self.upstream([*self.layers.values(), *self.outputs.values(), self.input])
        self.nodes = {name: node for name, node in self.nodes.items() if name in used}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(Tensor, self._value, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        self.is_random |= name.startswith(RANDOM)
        if _sources(arguments) and not name.endswith(SHAPE_ONLY):
            for position, tensor in enumerate(tree_leaves(result)):
                if isinstance(tensor, Tensor):
                    self._add(tensor, name, func, arguments, position)
            if name.endswith("_") and (whole := args[0]._base) is not None:
                place = (result.shape, result.stride(), result.storage_offset())
                write = partial(_written, whole.stride(), place)
                self._add(whole, "written", write, ((self._value(whole), self._value(result)), {}))
        return result

    def shape(self, name: str) -> tuple[int, ...]:
        return self._steps[name].shape

    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        """Returns a function that computes `wanted` from `given`. The image is otherwise black."""
        needed = self.upstream(wanted, lambda node: node.name in given)
        order = [name for name in self.nodes if name in needed and name not in given]
        last_use = {source: name for name in order for source in self.nodes[name].sources}

        def run(*arrays: Floats) -> list[Floats]:
            values = {
                name: torch.from_numpy(np.array(array, np.float32)).to(*self._steps[name].form)
                for name, array in zip(given, arrays, strict=True)
            }
            for name in order:
                values[name] = _replay(self._steps[name], values)
                for source in self.nodes[name].sources:
                    if last_use[source] == name and source not in wanted:
                        del values[source]
            return [as_array(values[name]) for name in wanted]

        return run

    def window(self, name: str) -> Window | None:
        step, shapes = (
            self._steps[name],
            (self.shape(self.nodes[name].sources[0]), self.shape(name)),
        )
        if len(shapes[0]) != 4:
            return None
        if step.operation.startswith("adaptive"):
            strides: Any = np.divide(*shapes)[2:]
            return Window(shapes, 1, strides, strides, before=(0, 0))
        names = [argument.name for argument in step.function._schema.arguments]  # type: ignore[attr-defined]
        given = dict(zip(names, step.arguments[0], strict=False)) | step.arguments[1]

        def pair(key: str, default: Any) -> list[int]:
            return list(map(int, np.broadcast_to(given.get(key) or default, 2)))

        kernel = pair("kernel_size", given["weight"].shape[2:] if "weight" in given else 1)
        geometry = (pair("stride", kernel), pair("dilation", 1), pair("padding", 0))
        return Window(shapes, 1, kernel, *geometry, given.get("transposed", False))

    def _value(self, tensor: Tensor) -> Tensor | _Value:
        return _Value(self._names[tensor]) if tensor in self._names else tensor

    def _add(
        self, tensor: Tensor, operation: str, function: Any, arguments: Any, position: int = 0
    ) -> str:
        name = self._names[tensor] = f"{operation}:{len(self.nodes)}"
        kind: Kind = KINDS.get(operation.strip("_"), "other")
        if operation.startswith("hardtanh") and tuple(arguments[0][1:]) == (0, 6):
            kind = "relu"
        is_mask = tensor.dtype == torch.bool
        holds = "floats" if tensor.is_floating_point() else "other" if is_mask else "integers"
        self.nodes[name] = Node(name, kind, _sources(arguments), holds)  # type: ignore[arg-type]
        shape, form = tuple(tensor.shape), (tensor.device, tensor.dtype)
        self._steps[name] = _Step(operation, function, arguments, position, shape, form)
        return name


def _sources(arguments: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.name for x in tree_leaves(arguments) if isinstance(x, _Value)))


def _replay(step: _Step, values: dict[str, Tensor]) -> Any:
    args, kwargs = tree_map(
        lambda x: values[x.name] if isinstance(x, _Value) else x, step.arguments
    )
    if step.operation.endswith("view"):  # given values may have other strides
        return args[0].reshape(step.shape)
    if step.operation.endswith("_"):
        args = (args[0].clone(), *args[1:])
    return tree_leaves(step.function(*args, **kwargs))[step.position]


def _written(strides: tuple[int, ...], place: Any, whole: Tensor, part: Tensor) -> Tensor:
    """A tensor after a write to a view of it, as `whole[:, :3] = part`."""
    result = whole.new_empty_strided(whole.shape, strides).copy_(whole)
    result.as_strided(*place).copy_(part)
    return result
