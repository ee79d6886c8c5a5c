"""What `cnnviz gradcam` writes for a video that a model of pictures goes through frame by frame."""

import itertools
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.images.video import Encoder
from cnnviz_cli.render import plots
from cnnviz_cli.render.captions import RANDOM_WEIGHTS, stamped
from cnnviz_cli.render.heatmaps import EMPTY, Explanation, boxed, overlay
from cnnviz_cli.render.sheets import TITLE, titled
from cnnviz_cli.running.runner import Input
from cnnviz_cli.running.session import Outcome
from cnnviz_cli.store.folder import Destination, write_file
from cnnviz_cli.store.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.store.records import GradcamRecord, mp4_trailer, png_bytes
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.extras import require_extra
from cnnviz_cli.support.text import shortened

if TYPE_CHECKING:
    from cnnviz_cli.commands.gradcam import Explained, Explainer

LONGEST_SIDE, SHORTEST_LONG_SIDE = 1280, 320  # of the video, so that its captions can be read
MOST_TILES = 9
USUAL_RATE = 10
PLOT = (1100, 380)
CHUNK = 1 << 20


class FilmWriter:
    """Encodes each frame's overlay as it comes, and plots the answers at the end.

    Args:
        explainer: Makes the maps.
        publisher: Names the files.
        origin: The video.
        targets: Where the plot and the overlaid video go.
        rate: The frames a second, of the source and of the frames that are explained.
    """

    def __init__(
        self,
        explainer: "Explainer",
        publisher: Publisher,
        origin: Origin,
        targets: Sequence[Destination],
        rate: tuple[float | None, float | None],
    ) -> None:
        require_extra("video", "av")
        if explainer.products != ["overlay"] and explainer.options.save:
            raise CnnvizError("A video gives an overlaid video and a plot. Leave out --save.")
        if explainer.count > MOST_TILES and not explainer.session.probe.task.count_varies:
            raise CnnvizError(f"A video shows at most {MOST_TILES} maps. Ask for fewer.")
        self._explainer, self._publisher, self.origin = explainer, publisher, origin
        self._targets, (self._rate, self._shown_rate) = targets, rate
        self._first: Mapping[str, Any] = {}
        self._frames: list[int] = []
        self._scores: dict[int, dict[int, float]] = {}  # by class, and then by place in `_frames`
        self._leads: dict[int, float] = {}  # how much each class has been explained
        self._open = ExitStack()
        self._file = self._open.enter_context(tempfile.TemporaryFile(dir=publisher.folder.root))  # noqa: SIM115
        self._encoder = Encoder(self._file, self._shown_rate or USUAL_RATE)
        self._open.callback(self._encoder.close)

    def skipped(self, origin: Origin) -> Outcome | None:
        """The first frame's record, if the folder already has this video's files."""
        if stored := self._publisher.already_made(origin, self._targets):
            fields = [*GradcamRecord.__annotations__, "frame"]
            return Outcome([skipped_record(stored[self._targets[0]], fields, self._targets)])
        return None

    def outcome(self, image: Input, computed: "Explained") -> Outcome:
        """A frame's records, and its picture for the video."""
        photo, style = image.photo, self._explainer.style
        longest = min(
            max(*photo.size, SHORTEST_LONG_SIDE), LONGEST_SIDE, self._explainer.options.max_size
        )
        size = Size(
            *(2 * max(1, round(side * longest / max(photo.size) / 2)) for side in photo.size)
        )
        picture, seen = photo.picture.resize(size.plane), photo.seen.rescaled(photo.size, size)
        is_random, tiles = self._explainer.session.model.source.is_random, []
        for group in self._groups(computed):
            heatmap, drawn_on, notes = group[0].heatmap, seen, [group[0].caption]
            if boxes := [shown for shown in group if shown.heatmap.box]:
                heat = np.max([shown.heatmap.drawn(size, seen) for shown in boxes], axis=0)
                heatmap, drawn_on, notes = Heatmap(heat), Placement().rescaled(size.unit, size), []
            tile = overlay(picture, heatmap, drawn_on, style)
            for shown in boxes:
                tile = boxed(tile, shown.heatmap, seen, shown.caption)
            if self._explainer.session.probe.task.count_varies and not boxes:
                notes = ["no box"]
            elif heatmap.empty:
                notes.append(EMPTY)
            notes += [group[0].method] * (len(self._explainer.methods) > 1)
            tiles.append(stamped(tile, notes + [RANDOM_WEIGHTS] * is_random))
        columns = math.ceil(math.sqrt(len(tiles)))
        page = Image.new(
            "RGB", (columns * size.width, math.ceil(len(tiles) / columns) * size.height)
        )
        for number, tile in enumerate(tiles):
            page.paste(tile, (number % columns * size.width, number // columns * size.height))
        records = [{**record, "outputs": []} for record in self._explainer.records(computed)]
        return replace(Outcome(records), frame=page)

    def add(self, number: int, outcome: Outcome) -> None:
        """Takes the frames' outcomes in order, on one thread."""
        assert outcome.frame
        self._encoder.add(outcome.frame)
        self._first = self._first or {**outcome.records[0], "frame": number}
        named = [record["class"] for record in outcome.records]
        # A detector's `class` is of one box, and its `predictions` are of each class's best.
        for entry in [*named, *outcome.records[0]["predictions"]]:
            score = entry["logit"] if entry["probability"] is None else entry["probability"]
            self._scores.setdefault(entry["index"], {})[len(self._frames)] = score
            lead = (entry in named) + (entry["probability"] or 0)
            self._leads[entry["index"]] = self._leads.get(entry["index"], 0) + lead
        self._frames.append(number)

    def finish(self) -> list[str]:
        """Writes the files, and returns their paths."""
        self._encoder.close()
        plot, video = self._targets
        stored = partial(
            self._publisher.stored, self.origin, record=self._first, outputs=self._targets
        )
        self._file.seek(0)
        chunks = iter(partial(self._file.read, CHUNK), b"")
        write_file(video.path, itertools.chain(chunks, [mp4_trailer(stored(video))]))
        write_file(plot.path, png_bytes(self._plot(), stored(plot)))
        return paths_of(self._targets)

    def close(self) -> None:
        self._open.close()

    def _groups(self, computed: "Explained") -> list[list[Explanation]]:
        """The maps of each tile: one alone or, for a detector, those of all the boxes."""
        if not self._explainer.session.probe.task.count_varies:
            return [[shown] for explanations, _ in computed for shown in explanations]
        return [
            [shown for shown in explanations if shown.method == method]
            for explanations, _ in computed
            for method in self._explainer.methods
        ]

    def _plot(self) -> Image.Image:
        model, lines = self._explainer.session.model, {}
        for index in sorted(self._leads, key=lambda x: -self._leads[x])[: len(plots.COLOURS)]:
            values = lines[f"{model.labels.names[index]} ({index})"] = np.full(
                len(self._frames), np.nan
            )
            values[list(self._scores[index])] = list(self._scores[index].values())
        every = np.concatenate(list(lines.values()))
        low, high = (0, 1) if model.head.has_probabilities else (np.nanmin(every), np.nanmax(every))
        what = "probability" if model.head.has_probabilities else "value"
        gaps = " A line stops where its class leaves the best five." * bool(np.isnan(every).any())
        title = f"{shortened(self.origin.image.path.name)} through {self._publisher.model_caption}"
        page = titled(PLOT[0], TITLE + PLOT[1], title, f"The {what} of the leading classes.{gaps}")
        limits = (low, high if high > low else low + 1)
        page.paste(plots.curves(self._frames, lines, PLOT, limits, self._rate), (0, TITLE))
        return page
