"""Exports a PyTorch model's usual job, so that a repeat call need not import PyTorch.

The forward pass becomes an ONNX file. The gradient is kept as a table of slopes, which is exact
where the head only averages the layer and weighs its channels. Other models are not exported.
"""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnnviz_cli.models.description import Description
from cnnviz_cli.runtime.jobs import Forward, LayerGradient
from cnnviz_cli.runtime.onnx.backend import OnnxProgram
from cnnviz_cli.runtime.scores import class_scores
from cnnviz_cli.runtime.torch.network import TorchNetwork
from cnnviz_cli.runtime.torch.programs import Programs
from cnnviz_cli.support.arrays import Floats

TOLERANCE = 1e-4  # relative to the whole tensor


def slopes_of(programs: Programs, job: LayerGradient, image: Floats) -> Floats:
    """Returns classes × channels: the gradient at every cell of the job's one layer.

    Raises:
        ValueError: If the gradient depends on the cell or on the layer's values.
    """
    rng, count = np.random.default_rng(0), job.head.class_count
    weights = rng.normal(size=(1, count)).astype(np.float32)
    maps, _ = programs.run(Forward(job.head, job.layers), [image])
    gradients = [
        programs.run(job, [image, weights, values])[0]
        for values in (maps, rng.normal(0, 30, maps.shape).astype(np.float32))
    ]
    if not all(_agree(gradient, gradients[0][:, :1, :1]) for gradient in gradients):
        raise ValueError("its head does more than average the layer and weigh it")
    rows = (np.eye(1, count, index, np.float32) for index in range(count))
    return np.array([programs.run(job, [image, row, maps])[0][0, 0, 0] for row in rows])


def forward_as_onnx(
    network: TorchNetwork, description: Description, job: Forward, samples: Sequence[Floats]
) -> bytes:
    """Returns the job as an ONNX file, once that has given the live numbers for each sample."""
    module, file = _Job(network, description, job).eval(), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (torch.from_numpy(samples[0]),), file, dynamo=False)
        exported = OnnxProgram(file.getvalue(), threads=1)
        for sample in samples:
            live = [values.numpy() for values in module(torch.from_numpy(sample))]
            if not all(map(_agree, exported.run([sample]), live)):
                raise ValueError("its export gives other numbers")
    return file.getvalue()


class _Job(torch.nn.Module):  # type: ignore[misc]
    """A forward job as a module, which the exporter can trace."""

    def __init__(self, network: TorchNetwork, description: Description, job: Forward) -> None:
        super().__init__()
        self.module, self._network = network.module, network
        self._job, self._description = job, description

    def forward(self, images: Tensor) -> list[Any]:
        maps, head = [], self._job.head
        assert head

        def keep(name: str, output: Tensor) -> None:
            maps.append(output.movedim(self._description.layer(name).channel_axis, 3).clone())

        values = self._network(images, keep, self._job.layers)[head.name]
        return [*maps, class_scores(head, values, False, torch)]


def _agree(found: Floats, expected: Floats) -> bool:
    return bool(np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(found))
