"""Converting a job to LiteRT, and proving the result against TensorFlow."""

import numpy as np
from tensorflow.lite.python.convert import convert_graphdef

from cnnviz_cli.runtime.compiled.program import CompiledProgram
from cnnviz_cli.runtime.graph.network import GraphProgram, Network
from cnnviz_cli.runtime.graph.stages import Stage
from cnnviz_cli.runtime.graph.substitutes import convertible
from cnnviz_cli.runtime.graph.winograd import with_fewer_products
from cnnviz_cli.runtime.jobs import Ascent, InputGradient, Job, LayerGradient, Program, Sampler
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats

# Relative to the whole tensor. Rounding flips a few ReLUs that sit at zero, which a gradient
# feels more than a value does; a wrong gradient rule is off by tenths.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-2


def convert(network: Network, job: Job, sample: Sampler) -> list[bytes]:
    """One flatbuffer per stage. Raises if it does not convert, or disagrees with TensorFlow."""
    stages = [_convert(stage) for stage in network.stages(job, portable=True)]
    if isinstance(job, Ascent):
        stages[1] = with_fewer_products(stages[1])
    reference = network.stages(job, portable=False)
    images = sample(tuple(reference[1 if isinstance(job, Ascent) else 0].inputs[0].shape[1:]))
    _verify(
        job, CompiledProgram(stages, machine.cores), GraphProgram(reference, runs_once=True), images
    )
    return stages


def _convert(stage: Stage) -> bytes:
    # TFLiteConverter does the same, then spends seconds unpacking and repacking the result.
    return bytes(convert_graphdef(convertible(stage.graph), stage.inputs, stage.outputs))


def _verify(job: Job, compiled: Program, reference: Program, images: Floats) -> None:
    def weights(shape: tuple[int, ...]) -> Floats:
        return np.random.default_rng(0).standard_normal((1, *shape), np.float32)

    def results(program: Program) -> tuple[list[Floats], list[Floats]]:
        """Values, and gradients."""
        if isinstance(job, Ascent):
            state = program.run(0, [weights(program.input_shapes[0])])
            gradient, *values = program.run(1, [images, *state])
            return values or program.run(2, [images]), [gradient]
        outputs = program.run(0, [images, *map(weights, program.input_shapes[1:])])
        if isinstance(job, LayerGradient):
            return outputs, program.run(1, [weights(outputs[0].shape[1:]), *outputs[2:]])
        return (outputs[:1], outputs[1:]) if isinstance(job, InputGradient) else (outputs, [])

    tolerances = (VALUE_TOLERANCE, GRADIENT_TOLERANCE)
    for got, expected, tolerance in zip(
        results(compiled), results(reference), tolerances, strict=True
    ):
        for ours, theirs in zip(got, expected, strict=True):
            exact = theirs.astype(np.float64)
            allowed = tolerance * np.linalg.norm(exact)
            if ours.shape != exact.shape or not np.linalg.norm(ours - exact) <= allowed:
                raise ValueError("the converted program disagrees with TensorFlow")
