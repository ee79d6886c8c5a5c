"""Adds a backward pass to an ONNX file, and checks it against finite differences.

Each operation's gradient is written in ONNX's own operations. A rule takes the tape, a node, the
gradient at its output and the position of one of its inputs. It returns the gradient at that input,
or raises NotImplementedError.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper

from cnnviz_cli.runtime.onnx.gradient_rules import RULES, Tape
from cnnviz_cli.runtime.onnx.program import OnnxProgram
from cnnviz_cli.runtime.onnx.reading import attributes_of
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats

OPSET = 18
WEIGHTS = "<weights>"
# Relative steps for the check, of which one must agree. All inputs move at once, so the first may
# be too large for a deep network, and the last is close to rounding error.
STEPS, TOLERANCE = (1e-3, 1e-4, 1e-5), 0.03


def gradient_file(file: bytes, sample: Sequence[Floats], count: int) -> bytes:
    """Returns a file that gives gradients, from the same inputs and then weights on the output.

    Args:
        file: A network with one output.
        sample: Values for its inputs, whose shapes the new file keeps.
        count: How many of the inputs, from the first, get their gradient.

    Raises:
        NotImplementedError: If an operation has no rule, or the gradient is wrong.
    """
    model = onnx.load_from_string(file)
    if any(used.domain == "" and used.version < OPSET for used in model.opset_import):
        model = onnx.version_converter.convert_version(model, OPSET)
    graph, shapes = model.graph, _shapes(model, sample)
    end, sources = graph.output[0].name, [given.name for given in graph.input[:count]]
    gradients = _backwards(Tape(graph, shapes), list(graph.node), sources, end)
    graph.input.append(helper.make_tensor_value_info(WEIGHTS, TensorProto.FLOAT, shapes[end]))
    del graph.output[:]
    graph.output.extend(ValueInfoProto(name=name) for name in gradients)
    backwards, cores = bytes(model.SerializeToString()), machine.cores()
    if not _agrees(OnnxProgram(file, cores), OnnxProgram(backwards, cores), sample):
        raise NotImplementedError("its gradient disagrees with finite differences")
    return backwards


def _shapes(model: Any, sample: Sequence[Floats]) -> dict[str, list[int]]:
    """Runs a copy of the network to learn the shape of every tensor."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    names = [*filter(None, {name for node in graph.node for name in (*node.input, *node.output)})]
    graph.node.extend(helper.make_node("Shape", [name], [f"<shape of {name}>"]) for name in names)
    del graph.output[:]
    graph.output.extend(ValueInfoProto(name=f"<shape of {name}>") for name in names)
    found = OnnxProgram(copy.SerializeToString(), machine.cores()).run(sample)
    return {name: list(map(int, shape)) for name, shape in zip(names, found, strict=True)}


def _backwards(tape: Tape, nodes: Sequence[Any], sources: Sequence[str], end: str) -> list[str]:
    """Adds the nodes of the backward pass, and returns the gradient at each source."""
    moved = set(sources)
    for node in nodes:
        if moved.intersection(node.input) and node.op_type != "Shape":
            moved.update(node.output)
    parts = {end: [WEIGHTS]}

    def total(name: str) -> str:
        terms = parts.get(name) or [tape.add("ConstantOfShape", tape.shapes[name])]
        return reduce(partial(tape.add, "Add"), terms)

    for node in reversed(nodes):
        if not any(name in parts for name in node.output):
            continue
        if node.op_type == "Split":  # the only operation with several outputs
            joined = tape.add(
                "Concat", *map(total, node.output), axis=attributes_of(node).get("axis", 0)
            )
            parts.setdefault(node.input[0], []).append(joined)
            continue
        if node.op_type not in RULES:
            raise NotImplementedError(f"no gradient for {node.op_type}")
        gradient = total(node.output[0])
        for position, name in enumerate(node.input):
            if name in moved:
                parts.setdefault(name, []).append(
                    RULES[node.op_type](tape, node, gradient, position)
                )
    return [tape.add("Identity", total(name)) for name in sources]


def _agrees(forwards: OnnxProgram, backwards: OnnxProgram, sample: Sequence[Floats]) -> bool:
    """Whether the gradient matches central differences, for a random sum of the outputs."""
    (output,) = forwards.run(sample)
    # Scale the weights, so that coordinates in pixels do not outweigh probabilities.
    weights = np.random.default_rng(0).standard_normal(output.shape, np.float32)
    weights /= np.abs(output) + np.float32(0.01)
    gradients = backwards.run([*sample, weights])
    steps = [np.sign(g) * np.abs(x) for g, x in zip(gradients, sample, strict=False)]

    def score(size: float) -> float:
        perturbed = [x + size * step for step, x in zip(steps, sample, strict=False)]
        return float(
            (forwards.run([*perturbed, *sample[len(steps) :]])[0] * weights).sum(dtype=float)
        )

    slope = sum(float((g * step).sum()) for g, step in zip(gradients, steps, strict=True))
    return any(abs((score(h) - score(-h)) / (2 * h) - slope) < TOLERANCE * slope for h in STEPS)
