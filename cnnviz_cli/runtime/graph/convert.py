"""Converting a job to LiteRT, and proving the result against TensorFlow."""

import numpy as np
from tensorflow.lite.python.convert import convert_graphdef

from cnnviz_cli import machine
from cnnviz_cli.arrays import Floats
from cnnviz_cli.runtime.compiled.program import CompiledProgram
from cnnviz_cli.runtime.graph.network import GraphProgram, Network
from cnnviz_cli.runtime.graph.stages import Stage
from cnnviz_cli.runtime.jobs import InputGradient, Job, LayerGradient, Program, Sampler

# Relative to the whole tensor. Rounding flips a few ReLUs that sit at zero, which a gradient
# feels more than a value does; a wrong gradient rule is off by tenths.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-2


def convert(network: Network, job: Job, sample: Sampler) -> list[bytes]:
    """One flatbuffer per stage. Raises if it does not convert, or disagrees with TensorFlow."""
    stages = [_convert(stage) for stage in network.stages(job, portable=True)]
    reference = GraphProgram(network.stages(job, portable=False), runs_once=True)
    _verify(
        job, CompiledProgram(stages, machine.cores), reference, sample(reference.input_shapes[0])
    )
    return stages


def _convert(stage: Stage) -> bytes:
    graph_def = stage.graph.as_graph_def()
    for node in graph_def.node:
        # AddN has no XNNPACK kernel, and would cut the program into pieces.
        if node.op == "AddN" and len(node.input) == 2:
            node.op = "AddV2"
            del node.attr["N"]
    # TFLiteConverter does the same, then spends seconds unpacking and repacking the result.
    return bytes(convert_graphdef(graph_def, stage.inputs, stage.outputs))


def _verify(job: Job, compiled: Program, reference: Program, images: Floats) -> None:
    def weights(shape: tuple[int, ...]) -> Floats:
        return np.random.default_rng(0).standard_normal((1, *shape), np.float32)

    inputs = [images, *map(weights, reference.input_shapes[1:])]
    got, expected = compiled.run(0, inputs), reference.run(0, inputs)
    if isinstance(job, LayerGradient):
        state = [weights(expected[0].shape[1:]), *expected[2:]]
        got, expected = got + compiled.run(1, state), expected + reference.run(1, state)
    tolerances = [VALUE_TOLERANCE] * len(expected)
    if isinstance(job, LayerGradient | InputGradient):
        tolerances[-1] = GRADIENT_TOLERANCE
    for ours, theirs, tolerance in zip(got, expected, tolerances, strict=True):
        exact = theirs.astype(np.float64)
        if ours.shape != exact.shape or not np.linalg.norm(
            ours - exact
        ) <= tolerance * np.linalg.norm(exact):
            raise ValueError("the converted program disagrees with TensorFlow")
