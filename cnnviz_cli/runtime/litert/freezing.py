"""A traced function as the graph that the converter takes, with its weights as constants."""

from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.keras.graph import upstream

# erfc(x) = 2 sigmoid(−x P(x²)) to within 3e-6: a minimax fit on 0…4 that keeps rising past 4.
ERFC_POLYNOMIAL = (2.2567163, 0.20586585, -0.00099363787, -0.00083028054, 6.448873e-05)


def frozen(function: Any, has_gradient: bool) -> tuple[Any, list[Any], list[Any]]:
    """The graph's definition, its inputs and its outputs. Alters the function's graph."""
    graph, constants, stand_ins = function.graph, {}, {}
    needed = upstream(function.outputs, inputs=lambda tensor: tensor.op.inputs)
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
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        if (value := constants.get(node.name)) is not None:
            _become(node, "Const", [], "dtype", value)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
        elif (value := stand_ins.get(node.name)) is not None:
            _become(node, "Identity", [value.name], "T", value)
    inputs = function.inputs[: len(function.inputs) - len(graph.captures)]
    return definition, inputs, function.outputs


def _become(node: Any, op: str, inputs: list[str], type_key: str, value: Any) -> None:
    node.op, node.input[:] = op, inputs
    node.ClearField("attr")
    node.attr[type_key].type = value.dtype.as_datatype_enum


def _erfc(x: Any) -> Any:
    square, total = x * x, -ERFC_POLYNOMIAL[-1]
    for coefficient in ERFC_POLYNOMIAL[-2::-1]:
        total = total * square - coefficient
    return 2 * tf.sigmoid(x * total)
