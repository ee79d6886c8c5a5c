"""Surveys an exported network as a Graph, and adds what the file's metadata says."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.models.description import Description, ModelConfig, Role
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.backward import Files, checked, with_gradient
from cnnviz_cli.runtime.exported.differences import is_averaged, tail_of
from cnnviz_cli.runtime.exported.gradient import RELUS
from cnnviz_cli.runtime.exported.inputs import image_input
from cnnviz_cli.runtime.exported.network import BOX_TASKS, ExportedNetwork, cause_of
from cnnviz_cli.runtime.exported.tape import Tape
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.runtime.survey import driver
from cnnviz_cli.runtime.survey.boxes import Stated
from cnnviz_cli.runtime.survey.driver import noise_image
from cnnviz_cli.runtime.survey.graph import Graph, Node, Window
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.runtime.survey.layers import TracedLayer
from cnnviz_cli.runtime.survey.places import JOINS, MOVES
from cnnviz_cli.runtime.survey.tokens import attentions
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError

ROLES: dict[str, Role] = {"convolution": "convolution", "pooling": "pooling"}
TOKENS_RANK = 3  # token tensors are not listed as layers, since their maps need gradients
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
        self.feed, size, self.channels = image_input(network, source)
        self.fed = network.inputs[0].name
        self.noise = noise_image(size, self.channels)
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
        return self.network.window(self._makers[name], shapes) if len(shapes[0]) > 3 else None

    def build(self, given: Sequence[str], wanted: Sequence[str]) -> bytes:
        """Returns a file that computes the `wanted` tensors from the `given` ones, unquantised."""
        ops = self.network.needed([*given, *self._measured], wanted)
        like = {name: self._like[name] for name in given}
        return self.network.build(ops, like, wanted, self._measured, smooth=True)

    def exact(self, wanted: Sequence[str]) -> bytes:
        """Returns a file that computes these tensors from the input, as the original does."""
        ops = self.network.needed([self.fed], wanted)
        return self.network.build(ops, {self.fed: self.feed(self.noise)}, wanted, {}, smooth=False)

    def scores(self, head: Head) -> str:
        """Returns the node from which a head's class scores are made."""
        return self.outputs[head.detector.outputs[-1]] if head.detector else scores_node(self, head)

    def tape(self, image: Floats, wanted: Sequence[str]) -> Tape:
        """Returns the network from its input to these tensors, for an arranged image."""
        ops = self.network.needed([self.fed], wanted)
        file = self.network.build(ops, {self.fed: image}, wanted, {}, smooth=True)
        return self.network.tape(file, [image], self.load)

    def trial_images(self, white: float) -> list[Floats]:
        """Returns arranged noise in each range that the network may be made for.

        In a wrong one, its ReLUs may all be shut.
        """
        ranges = [self.feed.limits] if self.feed.scale else [(0, white), (0, 255), (-2.5, 2.5)]
        noise = self.feed.arranged(self.noise)
        return [np.ascontiguousarray(a + (b - a) * noise, np.float32) for a, b in ranges]

    def way_back(
        self, head: Head, layers: Sequence[str], white: float | None
    ) -> tuple[Files, list[str]]:
        """Returns the backward pass to these layers, and the nodes that go around them.

        With `white`, the pass is checked on noise up to that value.
        """
        starts, end = [self.layers[name] for name in layers], self.scores(head)
        given = [*starts, *(around := tail_of(self, starts, [end])[1])]
        zeros = [np.zeros(self.shape(name), np.float32) for name in given]
        tape = self.network.tape(self.build(given, [end]), zeros, self.load)
        if not white:
            return with_gradient(tape, len(starts), tape.outputs), around
        samples = map(self.part([self.fed], given), self.trial_images(white))
        return checked(tape, len(starts), samples), around

    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        names = [self.fed if name == self.input else name for name in given]
        computed = [name for name in wanted if name not in names]
        # Any input that the given nodes do not determine is computed from a black image.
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


def survey(graph: ExportedGraph, name: str, notify: Callable[[str], None]) -> Description:
    """Describes an exported network. `name` is for messages."""
    # One gives the outputs alone, which is quicker, and the other every layer that is asked for.
    programs: dict[bool, tuple[list[str], Program, int]] = {}

    def run(image: Floats, layers: Collection[str]) -> driver.Sample:
        if bool(layers) not in programs:  # the first call names every layer that any call will
            wanted = list(
                dict.fromkeys([*graph.outputs.values(), *map(graph.layers.__getitem__, layers)])
            )
            if not wanted:
                raise CnnvizError(f"{name} puts out no scores, and has no feature map.")
            file = graph.exact(wanted)
            programs[bool(layers)] = wanted, graph.load(file), len(file)
        wanted, program, _ = programs[bool(layers)]
        found = dict(zip(wanted, program.run([graph.feed(image)]), strict=True))
        return driver.Sample(
            {layer: found[graph.layers[layer]] for layer in layers},
            {output: found[tensor] for output, tensor in graph.outputs.items()},
        )

    metadata, detector = graph.network.metadata(), graph.network.detector
    stated = Stated(metadata.task, metadata.keypoint_fields, tuple(map(len, metadata.label_lists)))
    specimen = driver.TracedModel(name, graph, graph.listed, run, 0, graph.feed.takes_pixels, False)
    found = driver.survey(replace(specimen, detector=detector, stated=stated))
    found = replace(found, weight_bytes=max(size for *_, size in programs.values()))
    programs.clear()
    if found.heads and found.heads[0].detector:
        found = _of_detector(found, graph, found.heads[0])
    else:
        heads = tuple(head if head.grid else _past_patches(head, graph) for head in found.heads)
        found = replace(found, heads=heads, config=_config(graph, heads))
    if not found.calls:
        return found
    try:
        return _with_backward_pass(found, graph)
    except Exception as error:  # each runtime has its own kinds
        notify(f"{name} gets no backward pass to its pixels: {cause_of(error)}.")
    if found.heads and (head := found.heads[0]).detector:
        with suppress(Exception):
            graph.way_back(head, head.default_layers, found.stem.trial_white)
            return replace(found, calls=("box gradient",))
        return replace(found, calls=())
    layers = (
        replace(x, averaged=bool(x.placement and is_averaged(graph, x))) for x in found.layers
    )
    return replace(found, layers=tuple(layers), calls=("channel gradient", "cell gradient"))


def _with_backward_pass(found: Description, graph: ExportedGraph) -> Description:
    """Tries the backward pass through the whole network, and notes the ReLUs that it finds."""
    ends = [node for node in map(graph.scores, found.heads) if node in graph.nodes]
    ends = list(dict.fromkeys(ends or graph.outputs.values()))
    images = graph.trial_images(found.stem.trial_white)
    tape = graph.tape(images[0], ends)
    has_relu = any(step.type in RELUS for step in tape.steps)  # fused ones are no nodes
    checked(tape, 1, ([image] for image in images))
    return replace(found, heads=tuple(replace(head, has_relu=has_relu) for head in found.heads))


def _of_detector(found: Description, graph: ExportedGraph, head: Head) -> Description:
    """Adds what the file says. A model that picks its own boxes or queries is a black box."""
    assert head.detector
    metadata, config = graph.network.metadata(), _config(graph, [head])
    counts = (head.units, head.units - 1) if head.detector.layout == "undecided" else (head.units,)
    fitting = (
        names
        for names in metadata.label_lists
        if len(head.detector.fitted_names(names, head.units)) in counts
    )
    config = replace(config, labels=next(fitting, ()), framing=found.config.framing)
    if not config.mean and head.detector.layout == "offsets" and graph.feed.dtype == "uint8":
        config = replace(config, mean=(0,), std=(1,))  # LiteRT's detectors take the bytes
    elif not config.mean and metadata.task in BOX_TASKS and found.stem.trial_white == 1:
        config = replace(config, mean=(0,), std=(255,))
    if head.detector.is_list or head.detector.layout == "queries":
        head = replace(head, default_layers=(), last_layers=())
        return replace(found, heads=(head,), calls=(), config=config)
    return replace(found, config=config)


def _config(graph: ExportedGraph, heads: Collection[Head]) -> ModelConfig:
    """Keeps those parts of the file's metadata that fit the network's heads and channels."""
    metadata, counts = graph.network.metadata(), {head.units for head in heads}
    counts |= {2} if 1 in counts else set()  # one unit may stand for two classes
    fits = len(metadata.mean) == len(metadata.std) in (1, graph.channels) and all(metadata.std)
    return ModelConfig(
        labels=next((names for names in metadata.label_lists if len(names) in counts), ()),
        # Channels come first in PyTorch, whose pictures are resized by Pillow.
        resampling="antialiased" if graph.feed.channel_axis > 0 else "bilinear",
        mean=metadata.mean if fits else (),
        std=metadata.std if fits else (),
        bgr=metadata.bgr and graph.channels == 3,
    )


def _past_patches(head: Head, graph: ExportedGraph) -> Head:
    """Leaves a transformer without a default layer if its only map is the patch embedding.

    That map knows nothing about classes yet.
    """
    before = graph.upstream(graph.layers[name] for name in head.last_layers)
    early = [node.kind for node in before.values()]
    is_fused = any("Attention" in layer.type for layer in graph.listed)
    attends = is_fused or attentions(graph, graph.outputs[head.name])
    if attends and early.count("convolution") == 1 and "product" not in early:
        return replace(head, default_layers=(), last_layers=(), bypassed=True, keeps_places=False)
    return head
