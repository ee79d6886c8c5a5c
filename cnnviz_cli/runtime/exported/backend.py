"""The backend for exported networks. Each job is cut out as a smaller file, which is cached."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnviz_cli.models.description import Description, LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.candidates import candidates
from cnnviz_cli.runtime.exported.backward import (
    Backward,
    Files,
    LayerProgram,
    PixelProgram,
    with_gradient,
)
from cnnviz_cli.runtime.exported.differences import Cut, Differences, cut_after, logits_of
from cnnviz_cli.runtime.exported.inputs import Feed
from cnnviz_cli.runtime.exported.network import ExportedNetwork, blamed, cause_of
from cnnviz_cli.runtime.jobs import (
    Forward,
    Job,
    LayerGradient,
    PixelGradient,
    Preprocessing,
    Program,
    UnsupportedSizeError,
)
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import changed_while_read, digest_of, file_digest

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.graph import ExportedGraph

Fetch = Callable[[Floats], list[Floats]]


@dataclass(frozen=True)
class ForwardProgram:
    """Runs a forward job, and gives the layers' maps (channels last) and then the logits."""

    fetch: Fetch
    head: Head | None
    layers: Sequence[LayerInfo]
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        values = self.fetch(inputs[0])
        maps = [layer.maps(own) for layer, own in zip(self.layers, values, strict=False)]
        if self.head and self.head.detector:
            return [*maps, candidates(self.head, values[len(maps) :])]
        return [*maps, logits_of(self.head, values[-1])] if self.head else maps


def _part_of(job: Job, part: str) -> str:
    """Names a job's further file in the cache."""
    return f"{job}, {part} ({digest_of(repr(job))[:16]})"


class ExportedBackend(Backend):
    """What the ONNX and .tflite backends share. Each adds how to read a file and how to run one."""

    @abstractmethod
    def _read(self) -> ExportedNetwork:
        """Parses the user's file."""

    @abstractmethod
    def _load(self, file: bytes | Path) -> Program:
        """Opens a file of this format in its runtime."""

    def _digest_now(self) -> str:
        return self.source.digest(file_digest)

    def _describe(self) -> Description:
        from cnnviz_cli.runtime.exported.graph import survey

        with blamed(f"{self.source.name} does not run"):
            return survey(self._graph, self.source.name, self._notify)

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
        if isinstance(job, PixelGradient):
            return self._pixel_program(job, preprocess)
        assert isinstance(job, Forward | LayerGradient), "the description offers no other call"
        head, layers = job.head, list(map(self.description.layer, job.layers))
        if isinstance(job, Forward):

            def wanted() -> list[str]:
                if head and head.detector:
                    scores = [self._graph.outputs[name] for name in head.detector.outputs]
                else:
                    scores = [scores_node(self._graph, head)] if head else []
                return [*(self._graph.layers[name] for name in job.layers), *scores]

            return ForwardProgram(self._fetch(job, wanted, preprocess), head, layers)

        return self._layer_program(job, layers, preprocess)

    def _layer_program(
        self, job: LayerGradient, layers: Sequence[LayerInfo], preprocess: Preprocessing
    ) -> Program:
        """Returns the backward pass to some layers or, if there is none, finite differences."""
        subject, name = replace(job, per_cell=False), self.source.name

        def around(nodes: list[str]) -> Fetch:
            if not nodes:
                return lambda image: []
            what = f"what goes around {', '.join(job.layers)} to {nodes}"
            return self._fetch(what, lambda: nodes, preprocess)

        def build() -> tuple[Files, dict[str, Any]]:
            description = self.description
            is_tried = "layer gradient" in description.calls
            white = None if is_tried else description.stem.trial_white
            files, nodes = self._graph.way_back(job.head, job.layers, white)
            return files, {"around": nodes}

        backward, data = self._backward(subject, build)
        if backward:
            return LayerProgram(job.head, layers, backward, around(data["around"]))
        if "channel gradient" not in self.description.calls:
            instead = "drise" if job.head.detector else "occlusion"
            raise CnnvizError(f"{name} cannot give {job}: {data['none']}. Try --method {instead}.")
        self._notify(f"Using finite differences, which are slow and approximate: {data['none']}.")

        def cut_out() -> CacheEntry:
            with blamed(f"{name} cannot be cut for {job}; try --method scorecam"):
                cut, file = cut_after(self._graph, job.head, layers)
            return CacheEntry(cut._asdict(), file)

        entry, program = self._built(_part_of(subject, "by differences"), cut_out)
        cut = Cut(**entry.data)
        return Differences(job, layers, cut, program, around(cut.around))

    def _pixel_program(self, job: PixelGradient, preprocess: Preprocessing) -> Program:
        description = self.description
        is_own_size = job.size == description.input_size
        layer = description.layer(job.of) if isinstance(job.of, str) else None

        def build() -> tuple[Files, dict[str, Any]]:
            from cnnviz_cli.runtime.exported.gradient import before_activation

            graph = self._graph
            feed = graph.feed if is_own_size else graph.feed.resized(job.size)
            node = graph.layers[job.of] if isinstance(job.of, str) else graph.scores(job.of)
            tape = graph.tape(np.zeros(feed.shape, np.float32), [node])
            (end,), tape.gates = tape.outputs, job.gates
            shape = tape.shapes[end]
            if not (layer.fits(shape) if layer else shape == graph.shape(node)):
                raise ValueError("its layers need the size that it was built for")
            start = before_activation(tape, end) if layer and job.gates == "soft" else end
            return with_gradient(tape, 1, [start]), {"feed": feed, "is_activated": start != end}

        backward, data = self._backward(job, build)
        if not backward and is_own_size:
            raise CnnvizError(f"{self.source.name} cannot give {job}: {data['none']}.")
        if not backward:
            raise UnsupportedSizeError(job.size, data["none"])
        own = Feed(*data["feed"])
        feed = own.fed_by(preprocess, description.channels, self.source.name)
        gain, offset = (
            own.scale / feed.scale if own.scale else 1,
            own.scale * (feed.zero - own.zero),
        )
        return PixelProgram(job, layer, backward, feed, gain, offset, data["is_activated"])

    def _backward(
        self, job: Job, build: Callable[[], tuple[Files, dict[str, Any]]]
    ) -> tuple[Backward | None, dict[str, Any]]:
        """Opens a job's backward pass, with what `build` noted. Without one, "none" says why."""

        @cache
        def entries() -> list[CacheEntry]:
            try:
                files, data = build()
            except (CnnvizError, MemoryError):
                raise
            except Exception as error:  # each runtime has its own kinds
                return [CacheEntry({"none": cause_of(error)})]
            return [
                CacheEntry(data, files.forwards),
                CacheEntry({"kept": files.kept}, files.backwards),
            ]

        first = self._cached(job, lambda: entries()[0]) or entries()[0]
        if not first.program:
            return None, first.data
        forwards = self._load(first.program)
        second, backwards = self._built(_part_of(job, "backwards"), lambda: entries()[1])
        return Backward(forwards, backwards, second.data["kept"]), first.data

    def _fetch(
        self, subject: Job | str, wanted: Callable[[], list[str]], preprocess: Preprocessing
    ) -> Fetch:
        """Returns a function from an image to some of the network's tensors.

        Args:
            subject: The key of the program in the cache.
            wanted: Names the tensors. It is called only if the program is not cached.
            preprocess: The pixel scaling, which a quantised input must be able to hold.
        """

        def build() -> CacheEntry:
            names = wanted()
            unique = list(dict.fromkeys(names))
            data = {"feed": self._graph.feed, "order": list(map(unique.index, names))}
            return CacheEntry(data, self._graph.exact(unique))

        entry, program = self._built(subject, build)
        feed = Feed(*entry.data["feed"]).fed_by(
            preprocess, self.description.channels, self.source.name
        )

        def fetch(image: Floats) -> list[Floats]:
            values = program.run([feed(image)])
            return [np.asarray(values[n], np.float32) for n in entry.data["order"]]

        return fetch

    def _built(
        self, subject: Job | str, build: Callable[[], CacheEntry]
    ) -> tuple[CacheEntry, Program]:
        """Takes a program from the cache, or builds it, and opens it."""
        entry = self._cached(subject, build) or build()
        assert entry.program
        return entry, self._load(entry.program)

    @cached_property
    def _graph(self) -> "ExportedGraph":
        from cnnviz_cli.runtime.exported.graph import ExportedGraph

        network = self._read()
        if self._digest_now() != self.digest:
            raise changed_while_read(self.source.path)
        return ExportedGraph(network, self.source, self._load)
