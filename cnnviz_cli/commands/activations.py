"""`cnnviz activations`: draws what each layer's channels do with a photo."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from cnnviz_cli.explain.activations import strongest
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import activation_layers
from cnnviz_cli.options.looking import ActivationsOptions
from cnnviz_cli.render.colours import colormap
from cnnviz_cli.render.sheets import ActivationPainter, LayerMaps
from cnnviz_cli.running.parallel import ordered_map
from cnnviz_cli.running.runner import Input, PictureCommand
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.folder import Destination
from cnnviz_cli.store.publisher import Origin, Publisher, model_caption, paths_of, skipped_record
from cnnviz_cli.store.records import ActivationsRecord, Record, png_bytes
from cnnviz_cli.support import machine
from cnnviz_cli.support.parsing import indices_below, parse_indices, require_indices

# A wide layer goes on to further pages: one long strip would be shown too small to read.
ROWS_PER_PAGE, TILES_PER_PAGE = 16, 256
OVERVIEW_CHANNELS, STAGE_CHANNELS = 4, 64


@dataclass(frozen=True)
class ActivationPage:
    """One sheet, which is drawn only when it is wanted."""

    record: Mapping[str, object]
    draw: Callable[[], Image.Image]


@dataclass(frozen=True)
class View:
    """One photo's activations at every chosen layer."""

    layers: list[LayerMaps]
    records: list[ActivationsRecord]
    pages: list[ActivationPage]  # the overview if there is one, and then each layer's


class Viewer(PictureCommand[View]):
    """Checks the options against the model, and computes a View of each photo."""

    name = "activations"
    options: ActivationsOptions

    def __init__(self, session: Session, options: ActivationsOptions) -> None:
        super().__init__(session, options)
        colormap(options.colormap)
        layers = activation_layers(session.model, options.layer)
        widest = max(layers, key=lambda layer: layer.channels)
        spans = [range(widest.channels)]
        if options.channels is not None:
            spans = parse_indices("--channels", options.channels)
            require_indices("--channels", spans, widest.channels, widest.name)
        self.channels = {x: found for x in layers if (found := indices_below(spans, x.channels))}
        if left_out := [layer.name for layer in layers if layer not in self.channels]:
            session.notify(f"Too few channels for --channels, so not drawn: {', '.join(left_out)}.")
        self.per_page = options.columns * max(ROWS_PER_PAGE, TILES_PER_PAGE // options.columns)
        self.has_overview = not options.layer and options.channels is None
        self.top = options.top or (STAGE_CHANNELS if self.has_overview else None)
        self._notices = session.announce(head=False)

    def page_count(self, layer: LayerInfo) -> int:
        count = len(self.channels[layer])
        return math.ceil(min(count, self.top or count) / self.per_page)

    def records(self, computed: View) -> list[ActivationsRecord]:
        return computed.records

    def writer(
        self, inputs: Sequence[InputFile], out: Path, name: str | None = None
    ) -> "ActivationsWriter":
        return ActivationsWriter(self, inputs, out, name)

    def compute(self, image: Input, batched: None = None) -> View:
        """Runs the model on a photo, and plans its sheets."""
        photo, name = image.photo, image.image.path.name
        options, caption = self.options, model_caption(self.session.model)
        # A stack is drawn flat, as each channel's largest value along one axis.
        axis, pixels = photo.stack.planes[0] if photo.stack else None, photo.pixels
        if axis is not None:
            pixels = pixels.take(pixels.shape[axis] // 2, axis)
            name += f" (maxima along {'the frames' if 'frames' in photo.fields() else 'xyz'[axis]})"
        painter = ActivationPainter(pixels, name, caption, options.scale, options.colormap)
        outputs = self.session.probe.activations(photo.pixels, [*self.channels])
        view = View([], [], [])
        for (info, channels), maps in zip(self.channels.items(), outputs, strict=True):
            layer, count = LayerMaps(info.name, maps, options.scale, axis), self.page_count(info)
            record: ActivationsRecord = {
                "layer": info.name,
                "shape": list(maps.shape),
                "channels": strongest(maps, channels, self.top) if self.top else channels,
                "dead_channels": sorted(layer.silent),
                "notices": [*self._notices, *photo.notices],
            }
            view.layers.append(layer)
            view.records.append(record)
            for number in range(count):
                shown = record["channels"][number * self.per_page :][: self.per_page]
                page = f", page {number + 1} of {count}" if count > 1 else ""
                order = f", the strongest {len(record['channels'])} in order" if self.top else ""
                draw = partial(painter.sheet, layer, shown, options.columns, page, order)
                view.pages.append(ActivationPage({**record, "page_channels": shown}, draw))
        if self.has_overview:
            stages = [(layer, _overview_channels(layer)) for layer in view.layers]
            listed = [{"layer": layer.name, "channels": shown} for layer, shown in stages]
            summary = {"stages": listed, "notices": self._notices}
            view.pages.insert(0, ActivationPage(summary, partial(painter.overview, stages)))
        return view


def _overview_channels(layer: LayerMaps) -> list[int]:
    """Picks the strongest channels, leaving out silent ones."""
    channels = strongest(layer.maps, range(layer.maps.shape[-1]), OVERVIEW_CHANNELS)
    return [channel for channel in channels if channel not in layer.silent] or channels


class ActivationsWriter:
    """Names and encodes the files of a Viewer's sheets."""

    def __init__(
        self, viewer: Viewer, images: Sequence[InputFile], out: Path, name: str | None = None
    ) -> None:
        self._viewer, options = viewer, viewer.options
        self._painters = max(1, machine.cores() // max(1, len(images)))
        settings = {key: getattr(options, key) for key in ("columns", "scale", "colormap")}
        self._publisher = Publisher(viewer.session, "activations", out, images, settings, name)

    def skipped(self, origin: Origin) -> Outcome | None:
        """Returns the stored records, if the folder already has all of this image's files."""
        overview, plans = self._plan(origin)
        if stored := self._publisher.already_made(origin, itertools.chain(overview, *plans)):
            fields = ActivationsRecord.__annotations__
            records = [skipped_record(stored[plan[0]], fields, plan) for plan in plans]
            return Outcome(_listed(records, overview, plans))
        return None

    def outcome(self, image: Input, computed: View) -> Outcome:
        """Returns the image's records, and the content of its files."""
        origin, view = image.origin(self._publisher.folder.root), computed
        overview, plans = self._plan(origin)
        targets = [(target, plan) for plan in (overview, *plans) for target in plan]

        def encoded(number: int) -> tuple[Path, bytes]:
            page, (target, plan) = view.pages[number], targets[number]
            inside = self._publisher.stored(origin, target, page.record, plan)
            return target.path, png_bytes(page.draw(), inside)

        files = list(ordered_map(encoded, range(len(targets)), self._painters))
        return Outcome(_listed(view.records, overview, plans), files)

    def _plan(self, origin: Origin) -> tuple[list[Destination], list[list[Destination]]]:
        """Chooses the paths of the overview, if there is one, and of each layer's pages."""
        viewer, options = self._viewer, self._viewer.options
        overview, chosen = [], []
        if viewer.has_overview:  # the 0 sorts it first
            overview.append(self._publisher.target(origin, ["0-overview"], None, "overview"))
        if options.channels:
            chosen.append(f"channels-{options.channels}")
        if options.top:
            chosen.append(f"top{options.top}")

        def target(layer: LayerInfo, page: int) -> Destination:
            words = [layer.name, "-".join(["activations", *chosen])]
            if viewer.page_count(layer) > 1:
                words.append(f"page{page}")
            identity = [layer.name, viewer.channels[layer], viewer.top, viewer.per_page, page]
            return self._publisher.target(origin, words, identity, "grid")

        return overview, [
            [target(layer, page + 1) for page in range(viewer.page_count(layer))]
            for layer in viewer.channels
        ]


def _listed(
    records: Sequence[Mapping[str, object]],
    overview: list[Destination],
    plans: list[list[Destination]],
) -> list[Record]:
    """Adds each layer's files to its record. The overview goes last among the first layer's."""
    named = [
        {**record, "outputs": paths_of(plan)} for record, plan in zip(records, plans, strict=True)
    ]
    if overview:
        named[0] |= {"outputs": paths_of(plans[0] + overview), "overview": str(overview[0].path)}
    return named
