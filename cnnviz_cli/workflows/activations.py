"""`cnnviz activations`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from cnnviz_cli.engine.activations import dead_channels, strongest, tiles
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.description import Tap
from cnnviz_cli.models.layers import activation_layers
from cnnviz_cli.output.colours import colormap, colourise
from cnnviz_cli.output.folder import Destination
from cnnviz_cli.output.records import ActivationsRecord
from cnnviz_cli.output.sheet import DEAD_COLOUR, Tile, sheet, zoomed
from cnnviz_cli.output.stored import Record, png_bytes
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Bytes, Floats
from cnnviz_cli.support.choices import Scale
from cnnviz_cli.support.parsing import indices_below, parse_indices, require_indices
from cnnviz_cli.workflows.parallel import ordered_map
from cnnviz_cli.workflows.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.workflows.session import Outcome, Session

TILE_SIDE, LONE_TILE_SIDE = 80, 512
# A wide layer goes on to further pages: one long strip would be shown too small to read.
ROWS_PER_PAGE, TILES_PER_PAGE = 16, 256


@dataclass(frozen=True)
class Request:
    layers: Sequence[str] = ()
    channels: str | None = None
    top: int | None = None
    columns: int = 16
    scale: Scale = "channel"
    colormap: str = "viridis"


def activations(
    session: Session,
    images: Sequence[Found],
    request: Request,
    out: Path,
    skip_existing: bool = False,
) -> Iterator[Record]:
    run = _Run(session, images, request, out, skip_existing)
    return session.each_image("activations", images, run.work)


class _Run:
    def __init__(
        self, session: Session, images: Sequence[Found], request: Request, out: Path, skip: bool
    ) -> None:
        self._session, self._request, self._skip = session, request, skip
        colormap(request.colormap)
        layers = activation_layers(session.model, request.layers)
        widest = max(layers, key=lambda layer: layer.channels)
        spans = [range(widest.channels)]
        if request.channels is not None:
            spans = parse_indices("--channels", request.channels)
            require_indices("--channels", spans, widest.channels, widest.name)
        self._channels = {x: found for x in layers if (found := indices_below(spans, x.channels))}
        if left_out := [layer.name for layer in layers if layer not in self._channels]:
            session.notify(f"Too few channels for --channels, so not drawn: {', '.join(left_out)}.")
        self._per_page = request.columns * max(ROWS_PER_PAGE, TILES_PER_PAGE // request.columns)
        self._painters = max(1, machine.cores() // max(1, len(images)))
        self._notices = session.announce(head=False)
        settings = {
            "columns": request.columns,
            "scale": request.scale,
            "colormap": request.colormap,
        }
        self._publisher = Publisher(session, "activations", out, images, settings)

    def work(self, image: Found) -> Outcome:
        origin = self._publisher.origin(image)
        plans = [self._plan(origin, layer) for layer in self._channels]
        if self._skip and (stored := self._publisher.already_made(origin, itertools.chain(*plans))):
            return Outcome(
                [
                    skipped_record(stored[plan[0]], ActivationsRecord.__annotations__, plan)
                    for plan in plans
                ]
            )
        outputs = self._session.probe.activations(
            self._session.read(image.path).pixels, [*self._channels]
        )
        records, pages = [], []
        for layer, maps, plan in zip(self._channels, outputs, plans, strict=True):
            record, levels = self._record(layer, maps), tiles(maps, self._request.scale)
            records.append({**record, "outputs": paths_of(plan)})
            for number, target in enumerate(plan):
                shown = record["channels"][number * self._per_page :][: self._per_page]
                inside = self._publisher.stored(
                    origin, target, {**record, "page_channels": shown}, plan
                )
                page = f", page {number + 1} of {len(plan)}" if len(plan) > 1 else ""
                pages.append((target, inside, levels, f"{page}. {image.path.name}"))

        def encoded(page: tuple[Destination, Record, Bytes, str]) -> tuple[Path, bytes]:
            return page[0].path, png_bytes(self._draw(*page[1:]), page[1])

        return Outcome(records, list(ordered_map(encoded, pages, self._painters)))

    def _plan(self, origin: Origin, layer: Tap) -> list[Destination]:
        request, channels = self._request, self._channels[layer]
        pages = math.ceil(min(len(channels), request.top or len(channels)) / self._per_page)
        chosen = [f"channels-{request.channels}"] * bool(request.channels) + [
            f"top{request.top}"
        ] * bool(request.top)
        identity = [layer.name, channels, request.top, self._per_page]
        return [
            self._publisher.target(
                origin,
                [layer.name, "-".join(["activations", *chosen]), *[f"page{page}"] * (pages > 1)],
                [*identity, page],
                "grid",
            )
            for page in range(1, pages + 1)
        ]

    def _record(self, layer: Tap, maps: Floats) -> ActivationsRecord:
        channels, top = self._channels[layer], self._request.top
        return {
            "layer": layer.name,
            "shape": list(layer.shape),
            "channels": strongest(maps, channels, top) if top else channels,
            "dead_channels": dead_channels(maps),
            "notices": self._notices,
        }

    def _draw(self, record: Record, levels: Bytes, about: str) -> Image.Image:
        dead = set(record["dead_channels"])
        side = LONE_TILE_SIDE if len(record["channels"]) == 1 else TILE_SIDE

        def tile(channel: int) -> Tile:
            picture = colourise(levels[..., channel], self._request.colormap)
            if channel in dead:  # the low end of a colour map need not be dark
                picture = Image.new("RGB", picture.size, DEAD_COLOUR)
            return Tile(zoomed(picture, side), str(channel), channel in dead)

        height, width, count = record["shape"]
        detail = f"{height}×{width}, {count} channels, {len(dead)} dead{about}"
        title = f"{record['layer']} of {self._publisher.model_caption}"
        return sheet(
            title, detail, list(map(tile, record["page_channels"])), self._request.columns, gap=1
        )[0]
