"""Reads and writes the steps of a backward pass as ONNX."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import ValueInfoProto, helper, numpy_helper

from cnnviz_cli.runtime.exported.tape import Kernel, Shape, Step, Tape
from cnnviz_cli.runtime.onnx.reading import attributes_of

OPSET, LEAST_IR = 18, 8  # the first in which the steps that are added have their present form


class OnnxTape(Tape):
    """A step's body is its node, whose inputs and outputs are filled in as it is written."""

    channel_axis = 1

    def _read(self, file: bytes) -> tuple[list[str], list[str]]:
        model = onnx.load_from_string(file)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        graph = model.graph
        inputs, outputs = ([value.name for value in some] for some in (graph.input, graph.output))
        if any(
            used.domain in ("", "ai.onnx") and used.version < OPSET for used in model.opset_import
        ):
            model = onnx.version_converter.convert_version(model, OPSET)
        self._opsets = [helper.make_opsetid(x.domain, x.version) for x in model.opset_import]
        self._version = max(model.ir_version, LEAST_IR)
        self.constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        for node in model.graph.node:
            if any(attribute.HasField("g") for attribute in node.attribute):
                raise NotImplementedError(f"no gradient for {node.op_type}")
            settings = attributes_of(node)
            if node.op_type == "Constant" and "value" in settings:
                self.constants[node.output[0]] = numpy_helper.to_array(settings["value"])
                continue
            body = onnx.NodeProto(
                op_type=node.op_type, domain=node.domain, attribute=node.attribute
            )
            self.steps.append(
                Step(self._type(node), tuple(node.input), tuple(node.output), body, settings)
            )
        return inputs, outputs

    def _type(self, node: Any) -> str:
        """Names a node's operation. A Clip from 0 is a ReLU."""
        if node.op_type != "Clip":
            return str(node.op_type)
        low, high = (
            self.constants.get(name, np.array(np.nan if name else np.inf)).item()
            for name in [*node.input, "", ""][1:3]
        )
        return "Clip" if low != 0 else "Relu6" if high == 6 else "Relu" if high > 1e38 else "Clip"

    def _write(self, steps: Sequence[Step], given: Sequence[str], wanted: Sequence[str]) -> bytes:
        model = helper.make_model(
            helper.make_graph([], "part", [], [ValueInfoProto(name=name) for name in wanted]),
            opset_imports=self._opsets,
            ir_version=self._version,
        )
        graph = model.graph
        for name in given:
            dtype = helper.np_dtype_to_tensor_dtype(self.dtypes[name])
            graph.input.append(helper.make_tensor_value_info(name, dtype, self.shapes[name]))
        for step in steps:
            graph.node.append(step.body)
            graph.node[-1].input.extend(step.inputs)
            graph.node[-1].output.extend(step.outputs)
        for name in dict.fromkeys(name for step in steps for name in step.inputs):
            if name in self.constants:
                graph.initializer.append(numpy_helper.from_array(self.constants[name], name))
        return bytes(model.SerializeToString())

    def _body(self, kind: str, settings: dict[str, Any]) -> Any:
        return helper.make_node(kind, [], [], **settings)

    def kernel(self, step: Step) -> Kernel:
        own, weights = step.settings, self.constants[step.inputs[1]]
        count, automatic = weights.ndim - 2, own.get("auto_pad", b"")
        is_implied = automatic.startswith(b"SAME") or "output_shape" in own
        return Kernel(
            weights,
            own.get("strides", [1] * count),
            own.get("dilations", [1] * count),
            None if is_implied else own.get("pads", [0] * count)[:count],
            rounds_up=automatic != b"SAME_UPPER",
        )

    def convolved(self, maps: str, kernel: Kernel, shape: Shape) -> str:
        geometry: dict[str, Any] = {"strides": kernel.strides, "dilations": kernel.dilations}
        groups = self.shapes[maps][1] // kernel.weights.shape[1]
        return self.add("Conv", maps, kernel.weights, shape=shape, group=groups, **geometry)

    def transposed(self, values: str, order: Shape) -> str:
        shape = [self.shapes[values][axis] for axis in order]
        return self.add("Transpose", values, shape=shape, perm=order)

    def _sliced(self, values: str, start: Shape, shape: Shape) -> str:
        return self.add("Slice", values, start, np.add(start, shape), shape=shape)

    def _padded(self, values: str, before: Shape, after: Shape, shape: Shape) -> str:
        return self.add("Pad", values, [*before, *after], shape=shape)

    def scattered(self, values: str, places: str | NDArray[Any], count: int) -> str:
        size = [math.prod(self.shapes[values])]
        flat = (self.reshaped(self.named(tensor), size) for tensor in (places, values))
        zeros = self.add("Expand", 0.0, [count], shape=[count])
        return self.add("ScatterElements", zeros, *flat, shape=[count], reduction="add")

    def maxima(self, step: Step) -> str:
        shape = self.shapes[step.outputs[0]]
        self.steps.append(replace(step, outputs=(self.fresh(shape), self.fresh(shape, np.int64))))
        return self.steps[-1].outputs[1]
