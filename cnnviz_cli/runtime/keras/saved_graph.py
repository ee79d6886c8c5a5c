"""A SavedModel's graph as a flat list of steps, which cnnviz runs itself.

TensorFlow's loader runs whatever the file holds. Here only listed operations run, and the weights
come from the folder's own checkpoint whichever file the graph names.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from cnnviz_cli.models.keras_files import allowed
from cnnviz_cli.runtime.keras.convolutions import PORTABLE_OPERATIONS

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
CHOICES = ("If", "StatelessIf")
PASSED_ON = ("Identity", "IdentityN", "ReadVariableOp", "PlaceholderWithDefault", "CheckNumerics")
VARIABLES = ("VarHandleOp", "VariableV2")
WRITE = "AssignVariableOp"
RANDOM = re.compile("Random|Rng|TruncatedNormal|Multinomial")
# Allowed only as side effects, which are never run.
SKIPPED = ("NoOp", "Assert", "PrintV2", "StringFormat", "DisableCopyOnRead")


class UnlistedOperationError(Exception):
    """The graph holds an operation that is not on the allow-list."""


@dataclass(eq=False)
class Step:
    """One operation of the flattened graph. A model's input has no node."""

    name: str
    node: Any
    inputs: list["Value"] = field(default_factory=list)
    branches: list[list["Value"]] = field(default_factory=list)  # the results of each


Value = tuple[Step, int]  # one of a step's outputs


class SavedGraph:
    """Flattens a SavedModel's graph, checks each operation, and reads the weights that it uses."""

    def __init__(self, meta_graph: Any, checkpoint: Path, trusted: bool) -> None:
        graph = meta_graph.graph_def
        self._nodes, self._trusted = graph.node, trusted
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._checkpoint, self._writes = checkpoint, False
        # By a variable's node. The part of the graph that restores them is read, not run.
        self._keys: dict[str, str] = {}
        if restore := meta_graph.saver_def.restore_op_name:
            self._inline(self._nodes, {}, [f"^{restore}"], "", self._note_key)
        self.variables: dict[str, Any] = {}

    def values(self, given: Sequence[str], wanted: Sequence[str]) -> list[Value]:
        """Return the values of the given tensors and then of the wanted ones.

        Args:
            given: The names of a signature's inputs.
            wanted: The names of its outputs.
        """
        fed = {name.partition(":")[0]: (Step(name, None), 0) for name in given}
        values = [*fed.values(), *self._inline(self._nodes, fed, wanted, "", self._admit)]
        if self._writes and not self._trusted:
            raise UnlistedOperationError(WRITE)
        if not self._trusted:
            _refuse_skipped(values, set())
        return values

    @cached_property
    def _weights(self) -> Any:
        return read_checkpoint(self._checkpoint)

    def _note_key(self, step: Step) -> None:
        """If the step restores a variable, note the variable's key in the checkpoint."""
        if step.node.op in (WRITE, "Assign"):
            (variable, _), (restore, index) = step.inputs
            if restore.node.op == "RestoreV2":
                keys = restore.inputs[1][0].node.attr["value"].tensor.string_val
                self._keys[variable.name] = keys[index].decode()

    def _admit(self, step: Step) -> None:
        """Refuse a step that is not allowed, and load the value of one that is a variable."""
        kind = step.node.op
        if kind in VARIABLES:
            if step.name in self._keys and step.name not in self.variables:
                value = self._weights.get_tensor(self._keys[step.name])
                self.variables[step.name] = tf.Variable(value, trainable=False)
        elif RANDOM.search(kind):
            raise UnlistedOperationError(kind)
        # Usually a random seed's update, and the random operation is reported first.
        elif kind == WRITE:
            self._writes = True
        elif kind not in (*SKIPPED, *CHOICES, *allowed("tensorflow_operations")) and (
            not self._trusted
            or any(attribute.HasField("func") for attribute in step.node.attr.values())
        ):
            raise UnlistedOperationError(kind)

    def _inline(
        self,
        nodes: Sequence[Any],
        given: dict[str, Value],
        wanted: Sequence[str],
        scope: str,
        visit: Callable[[Step], None],
    ) -> list[Value]:
        """Turn the nodes that `wanted` needs into steps, with every function call written out.

        Args:
            nodes: Those of the graph, or of one function.
            given: The values of the nodes that are inputs.
            wanted: References to nodes. One that starts with `^` is only a side effect.
            scope: Goes before each step's name.
            visit: Called with each new step.
        """
        by_name = {node.name: node for node in nodes}
        needs: dict[str, list[str]] = {}
        waiting = list(map(_node_name, wanted))
        while waiting:
            if (name := waiting.pop()) not in needs:
                needs[name] = [] if name in given else list(map(_node_name, by_name[name].input))
                waiting += needs[name]
        made: dict[str, Step | list[Value]] = {name: [value] for name, value in given.items()}

        def value(reference: str) -> Value:
            name, *place = reference.split(":")
            index = int(place[-1]) if place else 0
            if len(place) == 2:  # in a function: the name of an output, and a place in that
                outputs = op_def_registry.get(by_name[name].op).output_arg
                ahead = outputs[: [output.name for output in outputs].index(place[0])]
                index += sum(_length(output, by_name[name]) or 1 for output in ahead)
            found = made[name]
            return found[index] if isinstance(found, list) else (found, index)

        def call(node: Any, key: str, arguments: list[Value]) -> list[Value]:
            function = self._functions[node.attr[key].func.name]
            signature = function.signature
            bound = dict(
                zip((argument.name for argument in signature.input_arg), arguments, strict=True)
            )
            results = [function.ret[argument.name] for argument in signature.output_arg]
            results += [f"^{name}" for name in function.control_ret.values()]
            inner = scope + "".join(node.name.rpartition("/")[:2])
            return self._inline(function.node_def, bound, results, inner, visit)

        for name in TopologicalSorter(needs).static_order():
            if name in given:
                continue
            node = by_name[name]
            inputs = [value(reference) for reference in node.input if not reference.startswith("^")]
            if node.op in PASSED_ON:
                made[name] = inputs
            elif node.op in CALLS:
                made[name] = call(node, "f", inputs)
            else:
                made[name] = step = Step(scope + name, node, inputs)
                if node.op in CHOICES:
                    step.branches = [
                        call(node, f"{k}_branch", inputs[1:]) for k in ("then", "else")
                    ]
                visit(step)
        return [value(reference) for reference in wanted if not reference.startswith("^")]


def read_checkpoint(prefix: Path) -> Any:
    """Open the checkpoint PREFIX.index, and no other.

    Given a folder, TensorFlow's usual readers open whatever its `checkpoint` file points to.
    """
    if prefix.is_dir() or not Path(f"{prefix}.index").is_file():
        raise tf.errors.NotFoundError(None, None, f"{prefix.name} is a folder, or has no index")
    return tf.compat.v1.train.NewCheckpointReader(str(prefix))


def _refuse_skipped(wanted: Sequence[Value], seen: set[Step]) -> None:
    """Raise if these values are computed from a skipped operation, which would then be run."""
    for step in list(in_order(wanted, seen)):
        seen.add(step)
        if step.node and step.node.op in SKIPPED:
            raise UnlistedOperationError(step.node.op)
        for branch in step.branches:
            _refuse_skipped(branch, seen)


def in_order(wanted: Sequence[Value], done: Any = ()) -> Iterator[Step]:
    """Yield the steps that lead to these values, each after its inputs, except those in `done`."""
    seen, waiting = set(done), [(step, False) for step, _ in reversed(wanted)]
    while waiting:
        step, is_ready = waiting.pop()
        if is_ready:
            yield step
        elif step not in seen:
            seen.add(step)
            waiting += [(step, True), *((source, False) for source, _ in reversed(step.inputs))]


def run(
    wanted: Sequence[Value],
    results: dict[Step, list[Any]],
    variables: dict[str, Any],
    after: dict[Step, Any],
) -> list[Any]:
    """Run the steps that lead to these values, and return the values.

    Args:
        wanted: The values to compute.
        results: The outputs known so far, at first those of the inputs. It is added to.
        variables: The weights, by the names of their steps.
        after: For the last step of each layer, the layer that its output goes through.
    """
    for step in in_order(wanted, results):
        inputs = [results[source][index] for source, index in step.inputs]
        if step.node.op in VARIABLES:
            outputs = [tf.convert_to_tensor(variables[step.name])]
        elif step.branches:
            branches = (
                lambda branch=branch: run(branch, dict(results), variables, {})
                for branch in step.branches
            )
            outputs = tf.nest.flatten(tf.cond(inputs[0], *branches))
        else:
            outputs = _apply(step.node, inputs)
        if step in after:
            outputs[0] = after[step].call(outputs[0])
        results[step] = outputs
    return [results[step][index] for step, index in wanted]


def _apply(node: Any, inputs: list[Any]) -> list[Any]:
    """Run one operation on these inputs."""
    if node.op == "Const":
        return [tf.constant(tf.make_ndarray(node.attr["value"].tensor))]
    if node.op == "ResourceGather":  # its variable has been read already
        return [tf.gather(*inputs, batch_dims=node.attr["batch_dims"].i)]
    definition, waiting = op_def_registry.get(node.op), iter(inputs)
    function, parameters = _raw_operation(node.op)
    arguments, inferred = {}, set()
    # Python has other names for some inputs, and for one setting.
    for slot, name in zip(definition.input_arg, parameters, strict=False):
        length = _length(slot, node)
        value = [next(waiting) for _ in range(length)] if length else next(waiting)
        arguments[slot.name if slot.name in parameters else name] = value
        inferred |= {slot.type_attr, slot.number_attr, slot.type_list_attr}
    for slot in definition.attr:
        if slot.name in node.attr and slot.name not in inferred:
            arguments[slot.name.replace("squeeze_dims", "axis")] = _setting(node.attr[slot.name])
    return list(tf.nest.flatten(function(**arguments)))


@cache
def _raw_operation(kind: str) -> tuple[Any, list[str]]:
    function = getattr(tf.raw_ops, kind)
    return PORTABLE_OPERATIONS.get(kind, function), list(inspect.signature(function).parameters)


def _setting(attribute: Any) -> Any:
    """An operation's attribute as a Python value."""
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return [item for _, items in attribute.list.ListFields() for item in items]
    return tf.TensorShape(attribute.shape) if kind == "shape" else getattr(attribute, kind)


def _length(argument: Any, node: Any) -> int | None:
    """The length of an input or output that is a list, or None for a single tensor."""
    if argument.type_list_attr:
        return len(node.attr[argument.type_list_attr].list.type)
    return node.attr[argument.number_attr].i if argument.number_attr else None


def _node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]
