"""Surveys a PyTorch model, by recording one call operation by operation."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from cnnviz_cli.models.description import Description, LayerInfo, Role
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.graph import Graph, Kind, Node, Window, by_operation
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.runtime.survey.stages import with_stages
from cnnviz_cli.runtime.torch import detectors
from cnnviz_cli.runtime.torch.configs import Config
from cnnviz_cli.runtime.torch.functions import Watched, function_in
from cnnviz_cli.runtime.torch.network import TorchNetwork, as_array
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, brief

KINDS = by_operation(
    {
        "convolution": ("convolution",),
        "pooling": (
            *("max_pool2d_with_indices", "avg_pool2d", "adaptive_max_pool2d"),
            *("max_pool3d_with_indices", "avg_pool3d", "adaptive_max_pool3d"),
        ),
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
            *("reflection_pad3d", "replication_pad3d", "adaptive_avg_pool3d"),
            *("upsample_nearest3d", "upsample_nearest_exact3d", "upsample_trilinear3d"),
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
        if (rank := len(shapes[0]) - 2) < 2:
            return None
        if step.operation.startswith("adaptive"):
            strides: Any = np.divide(*shapes)[2:]
            return Window(shapes, 1, strides, strides, before=[0] * rank)
        names = [argument.name for argument in step.function._schema.arguments]  # type: ignore[attr-defined]
        given = dict(zip(names, step.arguments[0], strict=False)) | step.arguments[1]

        def sides(key: str, default: Any) -> list[int]:
            return list(map(int, np.broadcast_to(given.get(key) or default, rank)))

        kernel = sides("kernel_size", given["weight"].shape[2:] if "weight" in given else 1)
        geometry = (sides("stride", kernel), sides("dilation", 1), sides("padding", 0))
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


TRIAL_SIZE = Size(320, 256)  # for a detector that takes any size, since its own is slow
CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
PASSING = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Dropout3d)
POOLINGS = (
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d),
    *(nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveMaxPool3d, nn.AdaptiveAvgPool3d),
)


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.no_grad()  # type: ignore[untyped-decorator]
def survey(network: TorchNetwork, config: Config) -> Description:
    def run(images: Floats, layers: Collection[str]) -> driver.Sample:
        maps: dict[str, Floats] = {}
        outputs = network(torch.tensor(images), lambda n, x: maps.update({n: as_array(x)}), layers)
        return driver.Sample(maps, {name: as_array(output) for name, output in outputs.items()})

    framing, detector = config.model_config.framing, detectors.detector_of(network.module)
    any_size = bool(framing and framing.keeps_shape)
    graph = _traced(network, replace(config, size=TRIAL_SIZE) if any_size else config)
    weight_bytes = sum(4 * weight.numel() for weight in network.module.parameters())
    traced = driver.TracedModel(network.name, graph, _layers(graph, network), run, weight_bytes)
    if detector:
        _, count, fields = graph.shape(graph.outputs[detectors.OUTPUT])
        head = Head.of_detector(detectors.OUTPUT, detector, count, fields - FIRST_SCORE)
        traced = replace(traced, may_batch=False, detector=head)
    found = replace(driver.survey(traced), input_axis=network.input_axis)
    traced_layers = found.layers
    if found.heads and (head := found.heads[0]).detector:
        if any_size and config.size:
            found = _resized(found, config.size, network)
            head = with_stages(
                head, graph, [x for x in traced_layers if found.layer(x.name).placement]
            )
        model_config = replace(config.model_config, framing=framing or found.config.framing)
        return replace(
            found, heads=(_named_by_stage(head, graph, found.layers),), config=model_config
        )
    heads = (
        head if head.grid else _named_by_stage(_with_config_kind(head, config), graph, found.layers)
        for head in found.heads
    )
    calls = (*found.calls, "held gradient")
    return replace(found, heads=tuple(heads), calls=calls, config=config.model_config)


def _resized(found: Description, size: Size, network: TorchNetwork) -> Description:
    """Describes the layers at another size. Tokens that form no grid there are no maps."""
    shapes: dict[str, tuple[int, ...]] = {}
    image = torch.zeros(1, *size[::-1], found.channels)
    network(image, lambda name, output: shapes.update({name: tuple(output.shape)}), None)

    def resized(layer: LayerInfo) -> LayerInfo:
        shape = shapes.get(layer.name, ())
        if not layer.is_map or not shape:
            return layer
        if not layer.set_aside:
            sides = [side for axis, side in enumerate(shape) if axis not in (0, layer.channel_axis)]
            return layer.resized(found.input_size, size, sides)
        count = math.prod(shape) // layer.channels
        if grid := layer.token_grid(found.input_size, size, count):
            return layer.resized(found.input_size, size, grid)
        return replace(layer, shape=(count, layer.channels), placement=None, set_aside=None)

    return replace(found, input_size=size, layers=tuple(map(resized, found.layers)))


def _traced(network: TorchNetwork, config: Config) -> TorchGraph:
    if not config.size:
        raise size_is_missing(network.name)
    first = next((x for x in network.module.modules() if isinstance(x, CONVOLUTIONS)), None)
    counts = [config.channels] if config.channels else [3, 1, getattr(first, "in_channels", 3)]
    # A 2-D network over a clip has its frames before its channels, unless that fails.
    axes = [1] if len(config.size) == 2 else [2, 1] if isinstance(first, nn.Conv2d) else [1, 2]
    errors = []
    for channels, network.input_axis in product(dict.fromkeys(counts), axes):
        try:
            graph = TorchGraph(network, driver.noise_image(config.size, channels))
        except Exception as error:  # a module raises every kind
            errors.append(error)
            continue
        if graph.is_random:
            raise CnnvizError(
                f"{network.name} is not a pure function of the picture: it draws random numbers "
                "even in evaluation mode. Pass training=self.training to its dropout."
            )
        return graph
    raise CnnvizError(
        f"{network.name} does not run on a {config.size} picture: {brief(errors[0])}."
    ) from errors[0]


def _layers(graph: TorchGraph, network: TorchNetwork) -> Iterator[TracedLayer]:
    of_modules = {
        node
        for name, node in graph.layers.items()
        if not function_in(name) and _computes(network.part(name))
    }
    parts = {
        name: None if function_in(name) else network.part(name)
        for name, node in graph.layers.items()
        if node and not (function_in(name) and node in of_modules)  # as nn.ReLU calls F.relu
    }
    grids = {
        name: graph.shape(graph.layers[name])[2:]
        for name, part in parts.items()
        if isinstance(part, CONVOLUTIONS)
    }
    for name, part in parts.items():
        # A stage changes the resolution once at most.
        inside = {grid for inner, grid in grids.items() if inner.startswith(f"{name}.")} - {
            (1, 1),
            (1, 1, 1),
        }
        role: Role = "group" if len(inside) > 2 else "other"
        role = "convolution" if name in grids else "pooling" if isinstance(part, POOLINGS) else role
        yield TracedLayer(name, function_in(name) or type(part).__name__, role, 1)


def _computes(part: nn.Module) -> bool:
    """Whether a module computes its output itself, unlike a container, Identity or Dropout."""
    return not any(True for _ in part.children()) and not isinstance(part, PASSING)


def _with_config_kind(head: Head, config: Config) -> Head:
    if config.kind is None or head.final_activation != "bare":
        return head
    return replace(head, kind=config.kind, trained_as_classifier=True)


def _named_by_stage(head: Head, graph: TorchGraph, layers: Sequence[LayerInfo]) -> Head:
    """Names each map by its outermost module, such as `layer4`, and not by an inner activation."""

    def outermost(layer: str) -> str:
        same = (
            t for t in layers if t.role != "group" and graph.layers[t.name] == graph.layers[layer]
        )
        return [layer, *(info.name for info in same if layer.startswith(f"{info.name}."))][-1]

    last, default = (tuple(map(outermost, x)) for x in (head.last_layers, head.default_layers))
    return replace(head, last_layers=last, default_layers=default)
