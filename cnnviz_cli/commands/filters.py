"""`cnnviz filters`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.commands.examples import ExampleSearch
from cnnviz_cli.explain.filters.fourier import ascend_spectrum
from cnnviz_cli.explain.filters.pixel import ascend_pixels
from cnnviz_cli.explain.filters.result import Pattern
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import filter_layer
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.looking import FiltersOptions
from cnnviz_cli.render.filter_sheet import filter_sheet
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.runtime.jobs import UnsupportedSizeError
from cnnviz_cli.store.folder import Destination, path_id, write_file
from cnnviz_cli.store.publisher import Publisher, model_caption
from cnnviz_cli.store.records import FiltersRecord, Record, TileRecord, png_bytes
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import indices_below, parse_indices, require_indices

PER_SHEET = 64
GPU_ROUNDS = 2
ASCENTS = {"fourier": ascend_spectrum, "pixel": ascend_pixels}


@dataclass(frozen=True)
class Tuning:
    size: int
    steps: int
    learning_rate: float


PIXEL = Tuning(200, 30, 10)
FOURIER = Tuning(128, 72, 0.17)
FOURIER_CLASS = Tuning(144, 256, 0.12)


@dataclass(frozen=True)
class Sheet:
    patterns: Sequence[Pattern]
    picture: Image.Image
    boxes: Sequence[Sequence[int]]


def filters(session: Session, options: FiltersOptions) -> Iterator[Record]:
    """A record per sheet. On Ctrl-C the finished pictures get a sheet before the run ends."""
    run = Artist(session, options)
    publisher = run.publisher(options.out)

    def write(patterns: Sequence[Pattern]) -> Record:
        sheet = run.sheet(patterns)
        path, content = run.file(sheet, publisher)
        write_file(path, content)
        return {**run.record(sheet), "outputs": [str(path)]}

    yield from run.search_examples()
    finished: list[Pattern] = []
    try:
        for patterns in run.ascend():
            finished += patterns
            while len(finished) >= PER_SHEET:
                record, finished = write(finished[:PER_SHEET]), finished[PER_SHEET:]
                yield record
    except KeyboardInterrupt:
        if finished:
            yield {**write(finished), "interrupted": True}
        raise
    if finished:
        yield write(finished)


class Artist:
    """Checks the options against the model, and then draws its filters or classes."""

    def __init__(self, session: Session, options: FiltersOptions) -> None:
        self._session, self._options = session, options
        if "pixel gradient" not in session.model.description.calls:
            raise CnnvizError(
                f"{session.model.name} has no gradients at the pixels, which `filters` needs. "
                "`activations` works, or use the model that it was exported from."
            )
        layer, self._indices = self._choose()
        self._layer = layer.name if layer else None
        self._notices = session.announce(head=layer is None)
        self._photos = _example_photos(options.examples)
        session.announce_passed_over(self._photos)
        tuning = PIXEL if options.method == "pixel" else FOURIER if self._layer else FOURIER_CLASS
        self._steps = options.steps or tuning.steps
        self._rate = options.learning_rate or tuning.learning_rate
        self._passes = len(self._indices) * (self._steps + 1)
        session.plan(len(self._indices), self._passes)
        self._size = self._choose_size(tuning)
        self._search = ExampleSearch(session, layer, self._indices, self._size)

    def search_examples(self) -> Iterator[Record]:
        """Yields a record for each photo that cannot be read."""
        return self._search.scan(self._photos) if self._photos else iter(())

    def ascend(self) -> Iterator[list[Pattern]]:
        indices, options, probe = self._indices, self._options, self._session.probe
        # Several rounds on each core, so that Ctrl-C finds something finished.
        rounds = 4 * machine.cores()
        if probe.backend.device != "cpu":  # a few, so that one is drawn while another is run
            rounds = GPU_ROUNDS
        size = min(probe.batch_size(self._size), math.ceil(len(indices) / rounds))
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]

        def work(batch: list[int]) -> list[Pattern]:
            targets = [Target(index, layer=self._layer) for index in batch]
            return ASCENTS[options.method](
                probe, targets, self._size, self._steps, self._rate, options.seed
            )

        return self._session.map("filters", work, batches, self._passes)

    def publisher(self, out: Path, name: str | None = None) -> Publisher:
        settings = {"steps": self._steps, "learning_rate": self._rate, "seed": self._options.seed}
        return Publisher(self._session, "filters", out, self._photos, settings, name)

    def file(self, sheet: Sheet, publisher: Publisher) -> tuple[Path, bytes]:
        target = self._target([pattern.index for pattern in sheet.patterns], publisher)
        inside = publisher.stored(None, target, self._record(sheet, public=True), [target])
        return target.path, png_bytes(sheet.picture, inside)

    def record(self, sheet: Sheet) -> Record:
        return {**self._session.new_record("filters"), **self._record(sheet, public=False)}

    def sheet(self, patterns: Sequence[Pattern]) -> Sheet:
        options, model = self._options, self._session.model
        indices = [pattern.index for pattern in patterns]
        subject = f"Filters of {self._layer}" if self._layer else "Classes"
        crops = [[example.crop for example in self._search.best(index)] for index in indices]
        picture, boxes = filter_sheet(
            f"{subject} in {model_caption(model)}",
            f"{options.method}, {self._size} pixels, {self._steps} steps, seed {options.seed}",
            patterns,
            [str(i) if self._layer else f"{model.labels.names[i]} ({i})" for i in indices],
            crops if self._photos else None,
        )
        return Sheet(patterns, picture, boxes)

    def _record(self, sheet: Sheet, public: bool) -> FiltersRecord:
        model, tiles = self._session.model, []
        for pattern, box in zip(sheet.patterns, sheet.boxes, strict=True):
            tile: TileRecord = {
                "index": pattern.index,
                "activation": float(f"{pattern.activation:.6g}"),
                "dead": pattern.dead,
                "box": list(box),
            }
            if not self._layer:
                tile["label"] = model.labels.names[pattern.index]
            if self._photos:
                tile["examples"] = [
                    example.record(public) for example in self._search.best(pattern.index)
                ]
            tiles.append(tile)
        return {
            "layer": self._layer or model.head.name,
            "method": self._options.method,
            "size": list(self._size),
            "filters": tiles,
            "notices": self._notices,
        }

    def _target(self, indices: list[int], publisher: Publisher) -> Destination:
        options = self._options
        stem = f"filters_for_layer_{self._layer}" if self._layer else "classes"
        run = len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1))
        which = f"{indices[0]}-{indices[-1]}" if run else "_".join(map(str, indices))
        folder = options.examples and path_id(options.examples, publisher.folder.root)
        subject = self._layer or [self._session.model.head_id]
        identity = [subject, options.method, indices, options.seed, folder]
        words = [options.method, which, "examples"] if folder else [options.method, which]
        return publisher.target(stem, words, identity, "sheet")

    def _choose(self) -> tuple[LayerInfo | None, list[int]]:
        options, session = self._options, self._session
        if options.target:
            if options.layer is not None or options.filters is not None:
                raise CnnvizError(
                    "--class draws classes, not filters. Leave out --layer and --filters."
                )
            return None, list(dict.fromkeys(map(session.model.labels.resolve, options.target)))
        layer = filter_layer(session.model, options.layer)
        spans = (
            [range(PER_SHEET)]
            if options.filters is None
            else parse_indices("--filters", options.filters)
        )
        require_indices("--filters", spans, layer.channels, layer.name)
        if options.layer is None:
            session.notify(
                f"Drawing layer {layer.name} ({layer.channels} filters); "
                "choose another with --layer."
            )
        return layer, indices_below(spans, layer.channels)

    def _choose_size(self, tuning: Tuning) -> Size:
        options, probe = self._options, self._session.probe
        own, soft = probe.model.description.input_size, options.method == "fourier"
        # Past its own size a small model only repeats itself; the recipe wants its 200 regardless.
        if not options.size and tuning.size >= max(own) and (soft or not self._layer):
            return own
        side = options.size or tuning.size
        grey = np.full((side, side, probe.model.description.channels), 128.0)
        try:
            probe.pixel_gradient([grey], [Target(0, layer=self._layer)], "soft" if soft else "true")
        except UnsupportedSizeError:
            if options.size:
                raise
            self._session.notify(f"The model works only at its own size, {own}.")
            return own
        return Size(side, side)


def _example_photos(folder: Path | None) -> list[Found]:
    if folder is None:
        return []
    if not folder.is_dir():
        raise CnnvizError(f"--examples {folder} is not a folder.")
    photos = find_inputs([str(folder)])
    if photos[0].error and len(photos) == 1:
        raise CnnvizError(f"--examples {folder}: {photos[0].error}")
    return photos
