"""Programs for the named ResNets, made straight from their weights with no TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from cnnviz_cli.models.catalogue import EPSILON, INPUT, resnet_layers
from cnnviz_cli.models.description import Description
from cnnviz_cli.support.arrays import Floats


class PooledGradient:
    """The gradient at the last map. Each cell's is the classifier's row over the number of cells.

    Args:
        weights: timm's safetensors file.
    """

    batches = False

    def __init__(self, weights: Path) -> None:
        self._file: Any = safe_open(weights, "numpy")

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        _, (class_weights,), maps = inputs
        classifier = self._file.get_slice("fc.weight")
        total = np.zeros(maps.shape[3], np.float32)
        for index in np.flatnonzero(class_weights).tolist():  # only those rows are read
            total += class_weights[index] * classifier[index : index + 1][0]
        return [np.tile(total / (maps.shape[1] * maps.shape[2]), (*maps.shape[:3], 1))]


def forward_program(
    name: str, weights: Path, description: Description, outputs: Sequence[str]
) -> bytes:
    """Return a LiteRT file that gives the outputs of some layers. Those of `fc` are the logits.

    Args:
        name: The network's name in the catalogue.
        weights: timm's safetensors file.
        description: Gives the shapes of the input and of each layer.
        outputs: The names of the layers, in the order wanted.
    """
    from cnnviz_cli.runtime.litert.writing import ProgramWriter

    read: Any = safe_open(weights, "numpy").get_tensor
    layers = {layer.name: layer for layer in resnet_layers(name)}
    needed = set(outputs)
    for layer in reversed(layers.values()):
        if layer.name in needed:
            needed.update(layer.inputs)
    writer = ProgramWriter((1, *description.input_size[::-1], 3))
    made = {INPUT: writer.input}

    def convolve(conv: str, scale: Any, shift: Any) -> int:
        layer = layers[conv]
        kernel = np.transpose(read(f"{conv}.weight") * scale, (0, 2, 3, 1))
        return writer.operation(
            "CONV_2D",
            [made[layer.inputs[0]], kernel, shift],
            description.layer(conv).shape,
            padding="SAME" if layer.stride == 1 else "VALID",
            strideH=layer.stride,
            strideW=layer.stride,
        )

    for layer in (layer for layer in layers.values() if layer.name in needed):
        shape = description.layer(layer.name).shape
        inputs: list[Any] = [made.get(source) for source in layer.inputs]
        match layer.kind:
            case "pad":
                margins = np.array([[0, 0], *[[layer.size] * 2] * 2, [0, 0]], np.int32)
                tensor = writer.operation("PAD", [*inputs, margins], shape)
            case "convolution" if layer.name in outputs:
                tensor = convolve(layer.name, 1, np.zeros(layer.filters, np.float32))
            case "convolution":
                continue  # it is fused with the batch norm that follows
            case "norm":
                parts = ("weight", "bias", "running_mean", "running_var")
                gain, bias, mean, variance = (read(f"{layer.name}.{part}") for part in parts)
                scale = gain / np.sqrt(variance + EPSILON)
                shift = bias - mean * scale
                if layer.inputs[0] in outputs:
                    scaled = writer.operation("MUL", [*inputs, scale], shape)
                    tensor = writer.operation("ADD", [scaled, shift], shape)
                else:
                    tensor = convolve(layer.inputs[0], scale[:, None, None, None], shift)
            case "max":
                window = {"filterHeight": layer.size, "filterWidth": layer.size}
                window |= {"strideH": layer.stride, "strideW": layer.stride}
                tensor = writer.operation("MAX_POOL_2D", inputs, shape, padding="VALID", **window)
            case "mean":
                tensor = writer.operation("MEAN", [*inputs, np.array([1, 2], np.int32)], shape)
            case "dense":
                inputs += [read("fc.weight"), read("fc.bias")]
                tensor = writer.operation("FULLY_CONNECTED", inputs, shape)
            case "relu" | "add":
                tensor = writer.operation(layer.kind.upper(), inputs, shape)
        made[layer.name] = tensor
    return writer.finish([made[name] for name in outputs])
