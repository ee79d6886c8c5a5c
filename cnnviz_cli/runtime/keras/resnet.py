"""timm's ResNets as Keras models, with timm's layer names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from safetensors.numpy import load_file

from cnnviz_cli.support.arrays import Floats, Size

# Blocks per stage, and each convolution of a block as (kernel, multiple of the stage's width).
ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}


def build_resnet(name: str, size: Size, weights: Path | None) -> Any:
    """Build one of timm's ResNets.

    Args:
        name: A key of `ARCHITECTURES`.
        size: The size of its input.
        weights: timm's safetensors file, or None for random weights.
    """
    tensors = load_file(weights) if weights else None
    # Drawing 25 million random numbers only to overwrite them costs seconds.
    initializer = "zeros" if tensors else "glorot_uniform"

    def conv_bn(x: Any, conv: str, bn: str, filters: int, kernel: int, stride: int) -> Any:
        # "same" pads a strided convolution on one side only; PyTorch pads both.
        if stride > 1 and kernel > 1:
            x = layers.ZeroPadding2D(kernel // 2, name=f"{conv}.pad")(x)
        padding = "same" if stride == 1 else "valid"
        x = layers.Conv2D(
            filters,
            kernel,
            stride,
            padding,
            use_bias=False,
            kernel_initializer=initializer,
            name=conv,
        )(x)
        return layers.BatchNormalization(epsilon=1e-5, name=bn)(x)

    depths, convolutions = ARCHITECTURES[name]
    image = keras.Input((size.height, size.width, 3))
    x = layers.ReLU(name="act1")(conv_bn(image, "conv1", "bn1", 64, 7, 2))
    x = layers.MaxPooling2D(3, 2, name="maxpool")(layers.ZeroPadding2D(1, name="maxpool.pad")(x))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            x = _block(x, f"layer{stage + 1}.{block}", 64 << stage, stride, convolutions, conv_bn)
    x = layers.GlobalAveragePooling2D(name="global_pool")(x)
    classes = len(tensors["fc.bias"]) if tensors else 1000
    model = keras.Model(image, layers.Dense(classes, "softmax", name="fc")(x), name=name)
    if tensors:
        _fill(model, tensors)
    return model


def _block(
    x: Any,
    name: str,
    width: int,
    stride: int,
    convolutions: tuple[tuple[int, int], ...],
    conv_bn: Callable[..., Any],
) -> Any:
    """Apply one residual block."""
    shortcut = x
    strided = [kernel for kernel, _ in convolutions].index(3) + 1
    for n, (kernel, multiple) in enumerate(convolutions, 1):
        step = stride if n == strided else 1
        x = conv_bn(x, f"{name}.conv{n}", f"{name}.bn{n}", width * multiple, kernel, step)
        if n < len(convolutions):
            x = layers.ReLU(name=f"{name}.act{n}")(x)
    if stride > 1 or shortcut.shape[-1] != x.shape[-1]:
        down = f"{name}.downsample"
        shortcut = conv_bn(shortcut, f"{down}.0", f"{down}.1", x.shape[-1], 1, stride)
    return layers.ReLU(name=name)(layers.Add(name=f"{name}.add")([x, shortcut]))


def _fill(model: Any, tensors: dict[str, Floats]) -> None:
    """Copy PyTorch's tensors into the layers of the same names."""
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            layer.set_weights([np.transpose(tensors[f"{layer.name}.weight"], (2, 3, 1, 0))])
        elif isinstance(layer, layers.BatchNormalization):
            parts = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([tensors[f"{layer.name}.{part}"] for part in parts])
        elif isinstance(layer, layers.Dense):
            layer.set_weights([tensors["fc.weight"].T, tensors["fc.bias"]])
    known = {layer.name for layer in model.layers}
    if extra := sorted(key for key in tensors if key.rpartition(".")[0] not in known):
        raise ValueError(f"it has {extra[0]}, which belongs to a deeper network")
