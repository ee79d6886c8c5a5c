"""Turns a PyTorch model's job into an ONNX file, and checks that against the live model."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from cnnviz_cli.runtime.jobs import AttentionGradient, Forward, Job, LayerGradient
from cnnviz_cli.runtime.onnx.program import INPUT, OnnxJob
from cnnviz_cli.runtime.torch.programs import Programs
from cnnviz_cli.support.arrays import Floats

TOLERANCE = 1e-4  # relative to the whole tensor
aten = torch.ops.aten
VIEWS = [aten.view.default, aten._unsafe_view.default]
ALSO_DECOMPOSED = [aten.native_batch_norm_backward, aten.slice_scatter, aten.select_scatter]


def as_onnx(programs: Programs, job: Job, images: Sequence[Floats]) -> bytes:
    """Returns the job as an ONNX file, once that has given the live numbers for each image.

    Args:
        programs: Runs jobs on the live model.
        job: A forward pass, or the gradient at a layer or at the attention.
        images: Scaled batches of one.
    """
    samples, file = [_inputs(programs, job, image) for image in images], io.BytesIO()
    inputs = tuple(map(torch.from_numpy, samples[0]))
    names = [f"{INPUT}{number}" for number in range(len(inputs))]

    def compute(*values: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(not isinstance(job, Forward)):
            return programs.outputs(job, *map(torch.clone, values))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Unlike the exporter, this refuses a model whose steps depend on the picture.
        recorded = make_fx(compute)(*inputs)
        call = _Call(compute if isinstance(job, Forward) else _simplified(recorded, inputs))
        torch._C._jit_set_onnx_log_output_stream("stderr")  # a failure prints the whole graph
        torch.onnx.export(call, inputs, file, input_names=names, dynamo=False)
    exported = OnnxJob(file.getvalue(), threads=1)
    for sample in samples:
        for found, live in zip(exported.run(sample), programs.run(job, sample), strict=True):
            if not np.linalg.norm(found - live) <= TOLERANCE * np.linalg.norm(live):
                raise ValueError("its export gives other numbers")
    return file.getvalue()


def _inputs(programs: Programs, job: Job, image: Floats) -> list[Floats]:
    """The job's inputs for an image, with random weights on the classes."""
    if isinstance(job, Forward):
        return [image]
    assert isinstance(job, LayerGradient | AttentionGradient)
    layers = job.layers if isinstance(job, LayerGradient) else ()
    *maps, logits = programs.run(Forward(job.head, layers), [image])
    return [image, np.random.default_rng(0).standard_normal(logits.shape, np.float32), *maps]


class _Call(torch.nn.Module):  # type: ignore[misc]
    """A function as a module, which is what the exporter takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _simplified(recorded: Any, inputs: Sequence[Tensor]) -> Any:
    """Rewrites a recorded gradient in operations that ONNX has, and drops the unused ones."""
    simpler = {
        **core_aten_decompositions(),
        **get_decompositions(ALSO_DECOMPOSED),
    }
    # Decomposing changes strides, after which a view may have to copy.
    recorded = _replaced(recorded, dict.fromkeys(VIEWS, torch.reshape))
    module = make_fx(torch.func.functionalize(recorded), simpler)(*inputs)
    module.graph.eliminate_dead_code()
    return _replaced(module, STAND_INS).forward


def _replaced(module: Any, operations: dict[Any, Callable[..., Any]]) -> Any:
    for node in module.graph.nodes:
        node.target = operations.get(node.target, node.target)
    module.recompile()
    return module


def _convolution_backward(gradient: Tensor, maps: Tensor, kernel: Tensor, *settings: Any) -> Any:
    """The gradient at a convolution's input, as a transposed convolution."""
    _, stride, padding, dilation, _, _, groups, _ = settings
    sides = zip(maps.shape[2:], kernel.shape[2:], stride, padding, dilation, strict=True)
    spare = [(n + 2 * pad - gap * (k - 1) - 1) % step for n, k, step, pad, gap in sides]
    spread = aten.convolution(
        gradient, kernel, None, stride, padding, dilation, True, spare, groups
    )
    return spread, None, None


def _full(shape: Sequence[int], value: float, dtype: Any = None, **_: Any) -> Tensor:
    return torch.tensor(value, dtype=dtype).expand(shape)


# For the operations that the exporter knows only under another name. Strides are changed only by
# pooling to one cell, where that is a reshape; the check against the live model catches any other.
STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.copy.default: lambda target, source, *_: source.expand(target.shape).to(target.dtype),
    **dict.fromkeys(VIEWS, torch.reshape),
    aten.full.default: _full,
    aten.as_strided.default: lambda values, shape, *_: values.reshape(shape),
    aten.as_strided_scatter.default: lambda target, source, *_: source.reshape(target.shape),
    aten._softmax.default: lambda values, axis, _: values.softmax(axis),
    aten._log_softmax.default: lambda values, axis, _: values.log_softmax(axis),
    aten._adaptive_avg_pool2d.default: aten.adaptive_avg_pool2d.default,
    aten.native_batch_norm.default: lambda *given: (torch.batch_norm(*given, False), None, None),
    aten.convolution_backward.default: _convolution_backward,
}
