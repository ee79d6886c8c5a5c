"""The backend for exported networks. Each job is cut out as a smaller file, which is cached."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cnnviz_cli.models.description import Description, LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.candidates import candidates
from cnnviz_cli.runtime.exported import box_gradients
from cnnviz_cli.runtime.exported.box_gradients import BoxGradient
from cnnviz_cli.runtime.exported.differences import Cut, Differences, cut_after, logits_of
from cnnviz_cli.runtime.exported.inputs import Feed
from cnnviz_cli.runtime.exported.network import ExportedNetwork, blamed
from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, Preprocessing, Program
from cnnviz_cli.runtime.survey.heads import scores_node
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.files import changed_while_read, file_digest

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
            return survey(self._graph, self.source.name)

    def _program(self, job: Job, preprocess: Preprocessing) -> Program:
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

        def build() -> CacheEntry:
            with blamed(f"{self.source.name} cannot be cut for {job}; try --method scorecam"):
                cutter = box_gradients.cut_after if job.head.detector else cut_after
                cut, file = cutter(self._graph, job.head, layers)
            return CacheEntry(cut._asdict(), file)

        entry, program = self._built(replace(job, per_cell=False), build)
        cut = Cut(**entry.data)
        around: Fetch = (
            self._fetch(
                f"what goes around {', '.join(job.layers)} to {cut.around}",
                lambda: cut.around,
                preprocess,
            )
            if cut.around
            else lambda image: []
        )
        if not job.head.detector:
            return Differences(job, layers, cut, program, around)
        if backwards := self._backwards(job, cut):
            return BoxGradient(job.head, layers, program, backwards, around)
        return box_gradients.BoxDifferences(job.head, layers, cut, program, around)

    def _backwards(self, job: LayerGradient, cut: Cut) -> Program | None:
        """Returns a detector's backward pass to these layers, if its format can be given one."""
        return None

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
