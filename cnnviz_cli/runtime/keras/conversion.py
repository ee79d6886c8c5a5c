"""Converting a job to a LiteRT program, and checking the result against the live model."""

import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

# TFLiteConverter calls this too, between steps that take three times as long as it does.
from tensorflow.lite.python.convert import convert_graphdef

from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, PixelGradient, Preprocessing
from cnnviz_cli.runtime.keras.flattening import in_two_dimensions
from cnnviz_cli.runtime.keras.graph import upstream
from cnnviz_cli.runtime.keras.kernels import put_back, take_out
from cnnviz_cli.runtime.keras.litert_gradients import PORTABLE
from cnnviz_cli.runtime.keras.programs import JobTracer
from cnnviz_cli.runtime.litert.program import CompiledProgram
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import brief

# Relative to the whole tensor's norm. Rounding flips a few ReLUs that are near zero, which changes
# gradients more than values. A wrong gradient rule is off by 10% or more.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-2
HEAVY_BYTES = 20_000_000  # of weights
PASSING_FAILURE = re.compile(
    "MemoryError|OSError|KeyboardInterrupt|ResourceExhausted|bad_alloc|No space left"
    "|[Oo]ut of memory|annot allocate|[Ff]ailed to allocate"
)
# erfc(x) = 2 sigmoid(−x P(x²)) to within 3e-6: a minimax fit on 0…4 that keeps rising past 4.
ERFC_POLYNOMIAL = (2.2567163, 0.20586585, -0.00099363787, -0.00083028054, 6.448873e-05)


class NotConvertibleError(Exception):
    """The job itself cannot be converted, so trying again would not help."""


def convert(tracer: JobTracer, job: Job, preprocess: Preprocessing) -> bytes:
    """Return the job as a LiteRT file that gives the live model's numbers on two noisy pictures.

    Args:
        tracer: Traces the job on the live model.
        job: What to compute.
        preprocess: Turns 0–255 pixels into the model's input.
    """
    # Each release takes a tenth of a second or more, and a light model leaves little behind.
    is_heavy = tracer.description.weight_bytes > HEAVY_BYTES
    release = machine.release_memory if is_heavy else lambda: None
    live = tracer.program(job)
    trials = [(inputs, live.run(inputs)) for inputs in _samples(tracer, job, preprocess)]
    try:
        with in_two_dimensions():
            function = tracer.trace(job, 1, PORTABLE)
        del live
        release()
        flatbuffer = _converted(function, job, release)
        release()
        compiled = CompiledProgram(flatbuffer, machine.cores)
        results = [compiled.run(inputs) for inputs, _ in trials]
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the converter wraps every kind in its own
        if any(PASSING_FAILURE.search(line) for line in _causes(error)):
            raise
        raise NotConvertibleError(brief(error)) from error
    for got, (_, expected) in zip(results, trials, strict=True):
        for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            exact = theirs.astype(np.float64)
            tolerance = GRADIENT_TOLERANCE if position < _gradient_count(job) else VALUE_TOLERANCE
            allowed = tolerance * np.linalg.norm(exact)
            if ours.shape != exact.shape or not np.linalg.norm(ours - exact) <= allowed:
                raise NotConvertibleError("the converted program disagrees with the live model")
    return flatbuffer


def _gradient_count(job: Job) -> int:
    """How many of the job's outputs are gradients. They come first."""
    if isinstance(job, LayerGradient):
        return len(job.layers)
    return 0 if isinstance(job, Forward) else 1


def _samples(tracer: JobTracer, job: Job, preprocess: Preprocessing) -> Iterator[list[Floats]]:
    """Yield trial inputs: plain noise, then noise at full contrast, which opens other ReLUs."""
    rng = np.random.default_rng(0)
    shape, *others = tracer.input_shapes(job)
    noise = rng.random((1, *shape))
    forward = isinstance(job, LayerGradient) and tracer.program(Forward(None, job.layers))
    for pixels in (255 * noise, 250 * noise.round() + 5 * rng.random(noise.shape)):
        images = preprocess(pixels)
        weights = [rng.standard_normal((1, *other), np.float32) for other in others[:1]]
        yield [images, *weights, *(forward.run([images]) if forward else [])]


def _causes(error: BaseException | None) -> Iterator[str]:
    """Yield the text of an error and of each error that led to it."""
    while error:
        yield from traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__


def _converted(function: Any, job: Job, release: Callable[[], None]) -> bytes:
    """Return a traced function as a LiteRT file. The function's own graph is altered."""
    inputs = function.inputs[: len(function.inputs) - len(function.graph.captures)]
    # The way back to the pixels has every kernel a second time.
    fed, kernels, stand_ins = take_out(function) if isinstance(job, PixelGradient) else ([], [], {})
    definition = _frozen(function, stand_ins, not isinstance(job, Forward))
    flatbuffer = bytes(convert_graphdef(definition, [*inputs, *fed], function.outputs))
    release()
    return put_back(flatbuffer, kernels)


def _frozen(function: Any, stand_ins: dict[str, Any], has_gradient: bool) -> Any:
    """Return the function's graph, with its weights as constants and some operations replaced."""
    graph, constants = function.graph, {}

    def sources(tensor: Any) -> Any:
        return [stand_ins[tensor.op.name]] if tensor.op.name in stand_ins else tensor.op.inputs

    needed = upstream(function.outputs, inputs=sources)
    for outer, inner in graph.captures:
        if inner.dtype != tf.resource:
            constants[inner.op.name] = outer
        for op in inner.consumers():
            if op.type == "ReadVariableOp" and op.outputs[0].name in needed:
                dtype = op.outputs[0].dtype
                constants[op.name] = tf.raw_ops.ReadVariableOp(resource=outer, dtype=dtype)
    with graph.as_default():
        for op in graph.get_operations():
            # The converter knows Erfc only as part of a GELU that shares nothing with its gradient.
            if op.type == "Erfc" and has_gradient:
                stand_ins[op.name] = _erfc(op.inputs[0])
            # AddN has no XNNPACK kernel, and would cut the program into pieces.
            elif op.type == "AddN":
                stand_ins[op.name] = sum(op.inputs[1:], op.inputs[0])
    definition = graph.as_graph_def()
    for node in definition.node:
        # Control edges only ordered the reads of variables.
        names = [name for name in node.input if not name.startswith("^")]
        # A stand-in has one output. Only unneeded operations read a batch norm's others.
        node.input[:] = [x.split(":")[0] if x.split(":")[0] in stand_ins else x for x in names]
        if (value := constants.get(node.name)) is not None:
            _become(node, "Const", [], "dtype", value)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
        elif (value := stand_ins.get(node.name)) is not None:
            _become(node, "Identity", [value.name], "T", value)
    return definition


def _become(node: Any, op: str, inputs: list[str], type_key: str, value: Any) -> None:
    """Turn a node into another type of operation, in place."""
    node.op, node.input[:] = op, inputs
    node.ClearField("attr")
    node.attr[type_key].type = value.dtype.as_datatype_enum


def _erfc(x: Any) -> Any:
    """Approximate erfc with operations that LiteRT has."""
    square, total = x * x, -ERFC_POLYNOMIAL[-1]
    for coefficient in ERFC_POLYNOMIAL[-2::-1]:
        total = total * square - coefficient
    return 2 * tf.sigmoid(x * total)
