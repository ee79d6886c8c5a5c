"""Convolutions with their kernels kept in oneDNN's layout.

PyTorch reorders a kernel at every call, which for one picture is two fifths of ResNet-50's time.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from cnnviz_cli.support.arrays import Floats

Run = Callable[[Sequence[Floats]], list[Floats]]
TOLERANCE = 1e-4  # relative to the whole tensor


def packed(plain: Run, sample: Sequence[Floats], kernels: dict[Any, Any]) -> Run:
    """`plain` with packed kernels, if that gives the same. It uses PyTorch's private operators."""

    def run(inputs: Sequence[Floats]) -> list[Floats]:
        with _Packed(kernels):
            return plain(inputs)

    with suppress(Exception):  # no oneDNN, or a model that needs its maps in the usual order
        if all(
            np.linalg.norm(ours - theirs) <= TOLERANCE * np.linalg.norm(theirs)
            for ours, theirs in zip(run(sample), plain(sample), strict=True)
        ):
            return run
    return plain


class _Packed(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, kernels: dict[Any, Any]) -> None:
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and not args[0].requires_grad:
            maps, kernel, bias, stride, padding, dilation, groups = args
            if isinstance(kernel, torch.nn.Parameter) and not isinstance(padding, str):
                geometry, ops = (padding, stride, dilation, groups), torch.ops.mkldnn
                if (key := (id(kernel), maps.shape[2:])) not in self._kernels:
                    self._kernels[key] = ops._reorder_convolution_weight(
                        kernel, *geometry, maps.shape
                    )
                return ops._convolution_pointwise(
                    maps, self._kernels[key], bias, *geometry, "none", [], ""
                )
        return func(*args, **kwargs or {})
