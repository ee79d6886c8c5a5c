"""Presenting a traced Keras call as the framework-free Graph that the survey reads."""

from collections.abc import Callable, Sequence
from typing import Any

from cnnviz_cli.runtime.keras import graph as traced
from cnnviz_cli.runtime.survey.graph import Graph, Node, by_operation
from cnnviz_cli.runtime.survey.windows import Window
from cnnviz_cli.support.arrays import Floats

KINDS = by_operation(
    {
        "convolution": traced.CONVOLUTIONS,
        "pooling": ("MaxPool", "AvgPool"),
        "reduce": ("Mean", "Max"),
        "product": traced.MATRIX_PRODUCTS,
        "copy": traced.COPIES,
        "reshape": ("Reshape", "Squeeze", "ExpandDims"),
        "rearrange": ("Transpose", "ReverseV2", "Pad"),
        "concat": ("ConcatV2",),
        "stack": ("Pack",),
        "move": (
            *("Roll", "Tile", "BroadcastTo", "PadV2", "MirrorPad", "ExtractImagePatches"),
            *("Slice", "StridedSlice", "Split", "SplitV", "Unpack", "GatherV2", "GatherNd"),
            *("SpaceToBatchND", "BatchToSpaceND", "SpaceToDepth", "DepthToSpace"),
            *("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"),
            *("ScaleAndTranslate", "CropAndResize", "ImageProjectiveTransformV3"),
            *("If", "StatelessIf"),  # Keras 2's crops
        ),
        "add": ("BiasAdd", "AddV2"),
        "multiply": ("Mul",),
        "power": ("Pow",),
        "relu": ("Relu", "Relu6"),
        "softmax": ("Softmax",),
        "log-softmax": ("LogSoftmax",),
        "sigmoid": ("Sigmoid",),
    }
)


class KerasWindow(Window):
    """The geometry of a TensorFlow convolution or pooling."""

    def __init__(self, op: Any, source: Sequence[int], result: Sequence[int]) -> None:
        """Read the geometry from an operation.

        Args:
            op: The convolution or pooling.
            source: The shape of its input.
            result: The shape of its output.
        """
        channel_axis = 1 if op.get_attr("data_format") == b"NCHW" else 3

        def spatial(attribute: str, step: int = 1) -> list[int]:
            return [op.get_attr(attribute)[step * a] for a in (1, 2, 3) if a != channel_axis]

        is_pooling = op.type.endswith("Pool")
        super().__init__(
            (source, result),
            channel_axis,
            spatial("ksize") if is_pooling else op.inputs[1].shape[:2],
            spatial("strides"),
            [1, 1] if is_pooling else spatial("dilations"),
            spatial("explicit_paddings", 2) if op.get_attr("padding") == b"EXPLICIT" else None,
            transposed=op.type == "Conv2DBackpropInput",
        )


class KerasGraph(Graph):
    """The tensors of a trace that depend on the image."""

    def __init__(self, trace: traced.Trace) -> None:
        self._trace, self._tensors = trace, trace.dependent
        self.input = trace.input.name
        self.nodes = {name: self._node(tensor) for name, tensor in self._tensors.items()}
        self.layers = {name: tensor.name for name, tensor in trace.run.tensors.items()}
        self.outputs = {name: tensor.name for name, tensor in trace.run.outputs.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        return self._trace.shape(self._tensors[name])

    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        return self._trace.part(*([self._tensors[n] for n in names] for names in (given, wanted)))

    def window(self, name: str) -> KerasWindow:
        source = self.nodes[name].sources[0]
        return KerasWindow(self._tensors[name].op, self.shape(source), self.shape(name))

    def _node(self, tensor: Any) -> Node:
        dtype = tensor.dtype
        return Node(
            tensor.name,
            KINDS.get(tensor.op.type, "other"),
            tuple(source.name for source in self._trace.dependent_sources(tensor)),
            "floats" if dtype.is_floating else "integers" if dtype.is_numeric else "other",
        )
