"""Turns a PyTorch model's job into an ONNX file, and checks that against the live model."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, PixelGradient
from cnnviz_cli.runtime.onnx.program import INPUT, OnnxJob, simplified
from cnnviz_cli.runtime.torch.functions import Watched
from cnnviz_cli.runtime.torch.programs import Programs
from cnnviz_cli.support.arrays import Floats

TOLERANCE = 1e-4  # relative to the whole tensor
aten = torch.ops.aten
SAME_VALUES = (aten.detach.default, aten.alias.default)


def as_onnx(programs: Programs, job: Job, images: Sequence[Floats]) -> bytes:
    """Returns the job as an ONNX file, once that has given the live numbers for each image.

    Args:
        programs: Runs jobs on the live model.
        job: A forward pass, or the gradient at a layer, the attention or the pixels.
        images: Scaled batches of one.
    """
    samples = [_inputs(programs, job, image) for image in images]
    inputs = tuple(map(torch.from_numpy, samples[0]))
    names = [f"{INPUT}{number}" for number in range(len(inputs))]

    def compute(*values: Tensor) -> list[Tensor]:
        # ONNX lacks the backward pass of fused attention.
        unfused = Watched(spell_attention=True) if isinstance(job, PixelGradient) else nullcontext()
        with torch.set_grad_enabled(not isinstance(job, Forward)), _PoolingAsMean(), unfused:
            return programs.outputs(job, *map(torch.clone, values))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # This records the backward pass too, and refuses a model whose steps depend on the picture.
        recorded = _trimmed(make_fx(compute)(*inputs)).eval()
        # ONNX Runtime simplifies the graph in a small part of the time that the exporter takes.
        program = torch.onnx.export(
            torch.export.export(recorded, inputs), input_names=names, verbose=False, optimize=False
        )
    file = simplified(program.model_proto.SerializeToString())
    exported = OnnxJob(file, threads=1)
    for sample in samples:
        for found, live in zip(exported.run(sample), programs.run(job, sample), strict=True):
            if not np.linalg.norm(found - live) <= TOLERANCE * np.linalg.norm(live):
                raise ValueError("its export gives other numbers")
    return file


def _inputs(programs: Programs, job: Job, image: Floats) -> list[Floats]:
    """The job's inputs for an image, with random weights on the classes."""
    if isinstance(job, Forward):
        return [image]
    head = job.of if isinstance(job, PixelGradient) else job.head
    assert isinstance(head, Head)
    layers = job.layers if isinstance(job, LayerGradient) else ()
    *maps, logits = programs.run(Forward(head, layers), [image])
    return [image, np.random.default_rng(0).standard_normal(logits.shape, np.float32), *maps]


class _PoolingAsMean(TorchFunctionMode):  # type: ignore[misc]
    """Pooling to one cell changes its result's strides in place, which ONNX cannot follow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.adaptive_avg_pool2d and args[1:] in [(1,), ((1, 1),)]:
            return args[0].mean((-2, -1), keepdim=True)
        return func(*args, **kwargs or {})


def _trimmed(recorded: Any) -> Any:
    """Drops the operations that do nothing, and replaces the one that the exporter lacks."""
    for node in recorded.graph.nodes:
        if node.target in SAME_VALUES:
            node.replace_all_uses_with(node.args[0])
        elif node.target == aten.convolution_backward.default:
            node.target = _convolution_backward
    recorded.graph.eliminate_dead_code()
    recorded.recompile()
    return recorded


def _convolution_backward(gradient: Tensor, maps: Tensor, kernel: Tensor, *settings: Any) -> Any:
    """The gradient at a convolution's input, as a transposed convolution."""
    _, stride, padding, dilation, _, _, groups, _ = settings
    sides = zip(maps.shape[2:], kernel.shape[2:], stride, padding, dilation, strict=True)
    spare = [(n + 2 * pad - gap * (k - 1) - 1) % step for n, k, step, pad, gap in sides]
    spread = aten.convolution(
        gradient, kernel, None, stride, padding, dilation, True, spare, groups
    )
    return spread, None, None
