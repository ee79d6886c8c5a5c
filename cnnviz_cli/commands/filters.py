"""`cnnviz filters`: draws what filters or classes look for, with examples from photos."""

import math
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cnnviz_cli.explain.filters import (
    Pattern,
    Response,
    ascend_pixels,
    ascend_spectrum,
    can_sketch,
    class_responses,
    filter_responses,
    receptive_field,
)
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import cam_layers, filter_layer
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.looking import FiltersOptions
from cnnviz_cli.render.sheets import EXAMPLES, STACK_CUTS, Crop, filter_sheet, tile_size
from cnnviz_cli.running.session import Outcome, Session, find_inputs
from cnnviz_cli.runtime.jobs import UnsupportedSizeError
from cnnviz_cli.store.folder import Destination, path_id, write_file
from cnnviz_cli.store.publisher import Publisher, model_caption
from cnnviz_cli.store.records import ExampleRecord, FiltersRecord, Record, TileRecord, png_bytes
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import indices_below, parse_indices, require_indices
from cnnviz_cli.support.text import score_text


@dataclass(frozen=True)
class Example:
    """A crop of a photo to which a filter responds strongly."""

    image: InputFile
    response: Response
    crop: Image.Image

    def record(self, public: bool) -> ExampleRecord:
        """Returns its fields. A `public` record, which is stored, has no absolute path."""
        record: ExampleRecord = {
            "image": self.image.public_name if public else self.image.given,
            "box": list(self.response.box),
            "activation": float(f"{self.response.activation:.6g}"),
        }
        if self.response.probability is not None:
            record["probability"] = self.response.probability
        return record


class ExampleSearch:
    """Finds the photos, and the places in them, that excite each filter most.

    Args:
        session: The model and its settings.
        layer: The filters' layer, or None to search for classes.
        indices: The filters or the classes.
        size: The size of the filters' pictures.
    """

    def __init__(
        self, session: Session, layer: LayerInfo | None, indices: Sequence[int], size: Size
    ) -> None:
        self._session, self._layer, self._indices, self._size = session, layer, indices, size
        self._kept: dict[int, list[Example]] = {index: [] for index in indices}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        """A lock cannot be pickled, and a finished search needs none."""
        return {**vars(self), "_lock": None}

    def best(self, index: int) -> list[Example]:
        """Returns a filter's examples, strongest first."""
        return self._kept[index]

    def crops(self, index: int) -> list[Crop]:
        """Returns the examples with their strengths: a probability, or a share of the best's."""
        responses = [example.response for example in self._kept[index]]
        best = max([1e-30, *(response.activation for response in responses)])
        return [
            Crop(
                example.crop,
                max(x.activation / best, 0) if x.probability is None else x.probability,
                score_text(x.probability, x.activation),
            )
            for example, x in zip(self._kept[index], responses, strict=True)
        ]

    def scan(self, photos: Sequence[InputFile]) -> Iterator[Record]:
        """Searches the photos, and yields an error record for each that cannot be read."""
        probe, layer = self._session.probe, self._layer
        layers = [layer] if layer else cam_layers(probe.model, None)
        if not layers or not layers[0].placement:
            raise CnnvizError("--examples needs a layer whose cells have a place on the picture.")
        field = receptive_field(probe, layer, self._indices, self._size) if layer else 0

        def work(image: InputFile) -> Outcome:
            photo = self._session.read(image.path)
            if layer:
                responses = filter_responses(probe, photo, layer, self._indices, field)
            else:
                responses = class_responses(probe, photo, layers, self._indices)
            for index, response in zip(self._indices, responses, strict=True):
                if response.activation or not layer:  # exactly zero: the filter never fired
                    self._offer(index, image, response, photo.picture)
            return Outcome([])

        return self._session.each_image("filters", photos, work)

    def _offer(
        self, index: int, image: InputFile, response: Response, picture: Image.Image
    ) -> None:
        """Keeps a crop if it is among the filter's best so far."""

        def rank(example: Example) -> tuple[float, str]:
            # Ties go by name, so that the result does not depend on the threads' timing.
            return -example.response.activation, example.image.given

        with self._lock:
            kept = self._kept[index]
            if len(kept) < EXAMPLES or (-response.activation, image.given) < rank(kept[-1]):
                crop = ImageOps.fit(picture.crop(response.box), tile_size(self._size).plane)
                kept[:] = sorted([*kept, Example(image, response, crop)], key=rank)[:EXAMPLES]


PER_SHEET = 64
GPU_ROUNDS = 2


@dataclass(frozen=True)
class Tuning:
    """The defaults of one kind of ascent."""

    size: int
    steps: int
    learning_rate: float


PIXEL = Tuning(200, 30, 10)
FOURIER = Tuning(128, 72, 0.17)
FOURIER_CLASS = Tuning(144, 256, 0.12)
STACK_SIDE = 32
SKETCH_STEPS, STEPS_AFTER_SKETCH = 22, 13


@dataclass(frozen=True)
class Sheet:
    """Up to 64 filters' pictures, drawn together, and the box of each on the sheet."""

    patterns: Sequence[Pattern]
    picture: Image.Image
    boxes: Sequence[Sequence[int]]


class FilterVisualiser:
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
        if options.examples:
            session.require_photos("--examples")
        self._photos = _example_photos(options.examples)
        session.announce_passed_over(self._photos)
        tuning = PIXEL if options.method == "pixel" else FOURIER if self._layer else FOURIER_CLASS
        self._steps = options.steps or tuning.steps
        self._rate = options.learning_rate or tuning.learning_rate
        session.plan(len(self._indices), len(self._indices) * (self._steps + 1))
        self._size, self._sketch_steps = self._choose_size(tuning), 0
        may_sketch = options.method == "fourier" and not options.steps
        if layer and may_sketch and can_sketch(session.probe, layer, self._size):
            self._sketch_steps, self._steps = SKETCH_STEPS, STEPS_AFTER_SKETCH
        self._search = ExampleSearch(session, layer, self._indices, self._size)

    def run(self, out: Path | None) -> Generator[tuple[Record, Sheet | None], None, None]:
        """Yields an error record for each unreadable example, and then each sheet with its record.

        With `out`, each sheet is written there first. On Ctrl-C the finished pictures get a sheet.
        """
        publisher = self._publisher(out) if out else None

        def finish(patterns: Sequence[Pattern], **more: bool) -> tuple[Record, Sheet]:
            sheet = self._sheet(patterns)
            record = self.record(sheet)
            if publisher:
                path, content = self._file(sheet, publisher)
                write_file(path, content)
                record["outputs"] = [str(path)]
            return record | more, sheet

        if self._photos:
            yield from ((error, None) for error in self._search.scan(self._photos))
        finished: list[Pattern] = []
        try:
            for patterns in self._ascend():
                finished += patterns
                while len(finished) >= PER_SHEET:
                    full, finished = finish(finished[:PER_SHEET]), finished[PER_SHEET:]
                    yield full
        except KeyboardInterrupt:
            if finished:
                yield finish(finished, interrupted=True)
            raise
        if finished:
            yield finish(finished)

    def files(
        self, sheets: Sequence[Sheet], out: Path, name: str | None
    ) -> list[tuple[Path, bytes]]:
        """Returns the sheets' files, for a result that is saved after the run."""
        publisher = self._publisher(out, name)
        return [self._file(sheet, publisher) for sheet in sheets]

    def _ascend(self) -> Iterator[list[Pattern]]:
        """Runs the gradient ascent, and yields the pictures a batch at a time."""
        indices, options, probe = self._indices, self._options, self._session.probe
        # Several rounds on each core, so that Ctrl-C finds something finished.
        rounds = 4 * machine.cores()
        if probe.backend.device != "cpu":  # a few, so that one is drawn while another is run
            rounds = GPU_ROUNDS
        size = min(probe.batch_size(self._size), math.ceil(len(indices) / rounds))
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]

        def work(batch: list[int]) -> list[Pattern]:
            targets = [Target(index, layer=self._layer) for index in batch]
            settings = probe, targets, self._size, self._steps, self._rate, options.seed
            if options.method == "pixel":
                return ascend_pixels(*settings)
            return ascend_spectrum(*settings, self._sketch_steps)

        passes = len(indices) * (self._sketch_steps + self._steps + 1)
        return self._session.map("filters", work, batches, passes)

    def _publisher(self, out: Path, name: str | None = None) -> Publisher:
        settings = {"steps": self._steps, "learning_rate": self._rate, "seed": self._options.seed}
        if self._sketch_steps:
            settings["sketch_steps"] = self._sketch_steps
        return Publisher(self._session, "filters", out, self._photos, settings, name)

    def _file(self, sheet: Sheet, publisher: Publisher) -> tuple[Path, bytes]:
        target = self._target([pattern.index for pattern in sheet.patterns], publisher)
        inside = publisher.stored(None, target, self._record(sheet, public=True), [target])
        return target.path, png_bytes(sheet.picture, inside)

    def record(self, sheet: Sheet) -> Record:
        return {**self._session.new_record("filters"), **self._record(sheet, public=False)}

    def _sheet(self, patterns: Sequence[Pattern]) -> Sheet:
        options, model = self._options, self._session.model
        indices = [pattern.index for pattern in patterns]
        subject = f"Filters of {self._layer}" if self._layer else "Classes"
        crops = [self._search.crops(index) for index in indices]
        steps = f"{self._sketch_steps} + {self._steps}" if self._sketch_steps else self._steps
        cuts = f"; {STACK_CUTS} cuts along the first axis" if len(self._size) == 3 else ""
        picture, boxes = filter_sheet(
            f"{subject} in {model_caption(model)}",
            f"{options.method}, {self._size} pixels, {steps} steps, seed {options.seed}{cuts}",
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
            "size": self._size.as_typed,
            "filters": tiles,
            "notices": self._notices,
        }

    def _target(self, indices: list[int], publisher: Publisher) -> Destination:
        options = self._options
        stem = f"filters_for_layer_{self._layer}" if self._layer else "classes"
        is_range = len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1))
        which = f"{indices[0]}-{indices[-1]}" if is_range else "_".join(map(str, indices))
        folder = options.examples and path_id(options.examples, publisher.folder.root)
        subject = self._layer or [self._session.model.head_id]
        identity = [subject, options.method, indices, options.seed, folder]
        words = [options.method, which, "examples"] if folder else [options.method, which]
        return publisher.target(stem, words, identity, "sheet")

    def _choose(self) -> tuple[LayerInfo | None, list[int]]:
        """Returns the layer and its filters to draw, or None and the classes."""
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
        depth, usual = own[2:], tuning.size
        if depth and self._layer:
            # A recurrent layer needs all of its frames. A filter of volumes needs only a cube.
            usual = STACK_SIDE
            depth = (
                depth
                if probe.model.description.reads_frames
                else (min(own[2], options.size or usual),)
            )
        # A picture larger than the model's input only repeats its pattern. The classic recipe
        # for filters is an exception, as it is defined at 200 pixels.
        if not options.size and usual >= max(own.plane) and (soft or depth or not self._layer):
            return own
        size = Size(*[options.size or usual] * 2, *depth)
        grey = np.full((*size[::-1], probe.model.description.channels), 128.0)
        try:
            probe.pixel_gradient([grey], [Target(0, layer=self._layer)], "soft" if soft else "true")
        except UnsupportedSizeError:
            if options.size:
                raise
            self._session.notify(f"The model works only at its own size, {own}.")
            return own
        return size


def _example_photos(folder: Path | None) -> list[InputFile]:
    if folder is None:
        return []
    if not folder.is_dir():
        raise CnnvizError(f"--examples {folder} is not a folder.")
    photos = find_inputs([str(folder)])
    if photos[0].error and len(photos) == 1:
        raise CnnvizError(f"--examples {folder}: {photos[0].error}")
    return photos
