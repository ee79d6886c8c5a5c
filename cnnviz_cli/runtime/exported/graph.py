"""Presents an exported network to the survey as a Graph."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.models.description import Role
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.inputs import image_input
from cnnviz_cli.runtime.exported.network import ExportedNetwork
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.runtime.survey.driver import noise_image
from cnnviz_cli.runtime.survey.graph import Graph, Node
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.runtime.survey.places import JOINS, MOVES
from cnnviz_cli.runtime.survey.windows import Window
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError

ROLES: dict[str, Role] = {"convolution": "convolution", "pooling": "pooling"}
TOKENS_RANK = 3  # a row of tokens is no layer here: its faithful maps need gradients
RANKINGS = ("ArgMax", "TopK", "ZipMap", "ARG_MAX", "TOPK_V2")
COMPUTING = ("convolution", "product", "pooling", "reduce")


class ExportedGraph(Graph):
    """An exported network, traced on one image.

    Its parts run without quantisation, so that rounding hides no small change from the survey.
    """

    input = "<image>"

    def __init__(
        self, network: ExportedNetwork, source: Source, load: Callable[[bytes], Program]
    ) -> None:
        self.network, self.load = network, load
        if any(None in port.shape[1:] for port in network.inputs) and not source.input_size:
            source = replace(source, input_size=network.metadata().size)
        self.feed, self.size, self.channels = image_input(
            network.inputs, network.channel_axis, source
        )
        self.fed = network.inputs[0].name
        self.noise = noise_image(self.size, self.channels)
        if (batch := network.inputs[0].shape[0] or 1) > 1:
            self._unbatch(batch, source.name)
        self._trace()
        if (outputs := self._before_ranking()) != network.outputs:
            network.outputs = outputs
            self._trace()
        self._name_layers()
        outputs = {name: tensor for name, tensor in network.outputs.items() if tensor in self.nodes}
        # Beside boxes, integers are their classes and their count.
        has_boxes = any(self.shape(tensor)[2:] in ((4,), (5,)) for tensor in outputs.values())
        kept = ("floats", "integers") if has_boxes else ("floats",)
        self.outputs = {name: x for name, x in outputs.items() if self.nodes[x].holds in kept}

    def shape(self, name: str) -> tuple[int, ...]:
        return self._like[name].shape

    def window(self, name: str) -> Window | None:
        shapes = self.shape(self.nodes[name].sources[0]), self.shape(name)
        return self.network.window(self._makers[name], shapes) if len(shapes[0]) == 4 else None

    def build(self, given: Sequence[str], wanted: Sequence[str]) -> bytes:
        """Returns a file that computes the `wanted` tensors from the `given` ones, unquantised."""
        ops = self.network.needed([*given, *self._measured], wanted)
        like = {name: self._like[name] for name in given}
        return self.network.build(ops, like, wanted, self._measured, smooth=True)

    def exact(self, wanted: Sequence[str]) -> bytes:
        """Returns a file that computes these tensors from the input, as the original does."""
        ops = self.network.needed([self.fed], wanted)
        return self.network.build(ops, {self.fed: self.feed(self.noise)}, wanted, {}, smooth=False)

    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        names = [self.fed if name == self.input else name for name in given]
        computed = [name for name in wanted if name not in names]
        # What the given nodes leave open comes from a black image.
        ops = self.network.needed([*names, *self._measured], computed)
        is_open = self.fed not in names and any(self.fed in op.inputs for op in ops)
        black = [np.zeros(self.shape(self.fed))] if is_open else []
        names += [self.fed] if is_open else []
        program = self.load(self.build(names, computed)) if computed else None

        def run(*values: Floats) -> list[Floats]:
            if given == [self.input]:
                values = (self.feed.arranged(values[0]),)
            found = dict(zip(names, [*values, *black], strict=True))
            if program:
                cast = [np.ascontiguousarray(found[n], self._like[n].dtype) for n in names]
                found |= zip(computed, program.run(cast), strict=True)
            return [np.asarray(found[name], np.float32) for name in wanted]

        return run

    def _unbatch(self, batch: int, name: str) -> None:
        """Rewrites a network with a fixed batch size for one image, and checks its answer."""
        network, image = self.network, self.feed(self.noise)
        wanted = list(network.outputs.values())

        def first_output(images: NDArray[Any]) -> Floats:
            file = network.build(network.ops, {self.fed: images}, wanted, {}, smooth=False)
            return self.load(file).run([images])[0].astype(float)

        own = first_output(np.repeat(image, batch, 0))[:1]
        network.unbatch(batch)
        try:
            alone = first_output(image)
        except Exception:  # each runtime has its own kinds
            alone = np.empty(0)
        if alone.shape != own.shape or np.abs(alone - own).max() > 0.01 * np.abs(own).max():
            raise CnnvizError(
                f"{name} works only on {batch} pictures at once. "
                "Export it with a batch of 1, or a free one."
            )

    def _before_ranking(self) -> dict[str, str]:
        """Returns the outputs, with the scores in place of any ArgMax, TopK or ZipMap of them."""
        outputs = self.network.outputs
        ranked = {name: self._ranked(tensor) for name, tensor in outputs.items()}
        others = [outputs[name] for name in outputs if not ranked[name]]
        scores = set(filter(None, ranked.values()))
        if any(t in self.nodes and t not in scores and len(self.shape(t)) > 2 for t in others):
            return outputs  # a detector ranks its boxes
        found = {name: outputs[name] for name in outputs if not ranked[name]}
        for name, tensor in ranked.items():
            if tensor and tensor not in found.values():
                found[name] = tensor
        return found

    def _ranked(self, output: str) -> str | None:
        """Returns the scores that an output ranks, or None if it is not merely a ranking."""

        def ranks(node: Node) -> bool:
            return node.name in self._makers and self._makers[node.name].type in RANKINGS

        rankings = [node for node in self.upstream([output], ranks).values() if ranks(node)]
        if len(scores := {node.sources[0] for node in rankings}) != 1:
            return None
        tail = self.upstream([output], lambda node: node.name in scores)
        computes = any(node.kind in COMPUTING for name, node in tail.items() if name not in scores)
        return None if computes or self.input in tail else scores.pop()

    def _trace(self) -> None:
        """Runs the network once to learn each tensor's shape and type, and builds the nodes."""
        self._ops = self.network.needed([self.fed], self.network.outputs.values())
        sources: dict[str, tuple[str, ...]] = {self.fed: (self.input,)}
        used = {*self.network.outputs.values(), *(name for op in self._ops for name in op.inputs)}
        self._makers = {name: op for op in self._ops for name in op.outputs if name in used}
        for name, op in self._makers.items():
            if not op.measures and (given := [tensor for tensor in op.inputs if tensor in sources]):
                sources[name] = tuple(dict.fromkeys(given))
        measured = [name for name, op in self._makers.items() if op.measures]
        wanted, image = [*list(sources)[1:], *measured], self.feed(self.noise)
        values = dict(zip(wanted, self.load(self.exact(wanted)).run([image]), strict=True))
        self._measured = {name: values[name] for name in measured}
        values |= {self.input: self.noise, self.fed: self.noise.reshape(image.shape)}
        if not self.feed.scale:
            values[self.fed] = image
        self._like = {name: _like(value) for name, value in values.items()}
        self.nodes = {self.input: Node(self.input, "other", ())}
        for name, given_by in sources.items():
            maker = self._makers.get(name)
            kind = maker.kind if maker else "rearrange"
            if maker and kind in MOVES and kind not in JOINS and maker.inputs[0] not in sources:
                kind = "other"  # the image only chooses among constants
            code = self._like[name].dtype.kind
            self.nodes[name] = Node(
                name,
                kind,
                given_by,
                "floats" if code == "f" else "integers" if code in "iu" else "other",
            )

    def _name_layers(self) -> None:
        """Lists the layers, taking each output after any rounding or cast that follows it."""
        readers = Counter(source for node in self.nodes.values() for source in node.sources)
        ends: dict[str, str] = {}
        for name, node in reversed(self.nodes.items()):
            if node.kind == "copy" and node.holds == "floats" and readers[node.sources[0]] == 1:
                ends[node.sources[0]] = ends.get(name, name)
        self.layers, self.listed, count = {}, list[TracedLayer](), Counter[str]()
        for name, op in self._makers.items():
            is_float = name in self.nodes and self.nodes[name].holds == "floats"
            if is_float and op.kind != "copy" and len(self.shape(name)) != TOKENS_RANK:
                count[op.name] += 1
                label = f"{op.name}#{count[op.name]}" if count[op.name] > 1 else op.name
                self.layers[label] = ends.get(name, name)
                role = ROLES.get(op.kind, "other")
                self.listed.append(TracedLayer(label, op.type, role, self.network.channel_axis))


def _like(value: Any) -> NDArray[Any]:
    """Returns a placeholder with the value's shape and unquantised type, which takes no memory."""
    if not isinstance(value, np.ndarray):  # a sequence or a map
        return np.array(None)
    return np.broadcast_to(
        np.zeros((), "float32" if value.dtype.kind == "f" else value.dtype), value.shape
    )
