"""The pictures of one photo's explanations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.explain.faithfulness import Curves
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.predictions import Prediction
from cnnviz_cli.render.captions import RANDOM_WEIGHTS, stamped
from cnnviz_cli.render.overlay import Style, bare, overlay
from cnnviz_cli.render.panel import Cell, cell_picture, panel
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.text import score_text

EMPTY = "no positive evidence"
MOST_COLUMNS = 5


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    method: str
    heatmap: Heatmap
    curves: Curves | None = None
    centre_curves: Curves | None = None
    versus: Prediction | None = None


class Painter:
    """Draws the maps of one photo. Nothing is drawn until it is asked for."""

    def __init__(self, photo: Photo, style: Style, max_size: int, random_weights: bool) -> None:
        self.photo, self._style, self._random_weights = photo, style, random_weights
        self._max_size = max_size
        self._shrunk: Image.Image | None = None

    def overlay(self, heatmap: Heatmap) -> Image.Image:
        return self._stamped(self._over(self._picture(), heatmap), heatmap)

    def bare(self, heatmap: Heatmap) -> Image.Image:
        picture = self._picture()
        drawn = bare(heatmap, Size(*picture.size), self._seen_on(picture), self._style)
        return self._stamped(drawn, heatmap)

    def panel(
        self, title: str, name: str, explanations: Sequence[Explanation], comparing: bool = False
    ) -> Image.Image:
        """The photo and then the maps. With several methods, each class starts its own row.

        If `comparing`, each method's maps share one scale, which its strongest fills.
        """
        # A box's evidence is spread over its area, so a large box would always look weak.
        comparing &= not any(shown.heatmap.box for shown in explanations)
        picture = cell_picture(self.photo.picture)
        methods = len({shown.method for shown in explanations})
        row_per_class = 1 < methods < MOST_COLUMNS
        cells = []
        for number, shown in enumerate(explanations):
            if number == 0 or (row_per_class and number % methods == 0):
                cells.append(Cell(picture, name))
            said = shown.prediction
            rivals = [
                other.heatmap.strength for other in explanations if other.method == shown.method
            ]
            share = shown.heatmap.strength / (max(rivals) or 1) if comparing else 1
            scaled = replace(shown.heatmap, values=shown.heatmap.values * share)
            versus = f" vs {shown.versus.label}" if shown.versus else ""
            captions = [
                f"{said.label} ({said.index}){versus}, {score_text(said.probability, said.logit)}",
                shown.method,
            ]
            if comparing and len(rivals) > 1:
                captions[1] += f", strength {share:.2f}"
            caption, detail = reversed(captions) if methods > 1 else captions
            cells.append(
                Cell(
                    stamped(self._over(picture, scaled), [EMPTY] if shown.heatmap.empty else []),
                    caption,
                    detail,
                    shown.curves,
                    shown.centre_curves,
                )
            )
        even = math.ceil(len(cells) / math.ceil(len(cells) / MOST_COLUMNS))  # no lone last cell
        return panel(title, cells, methods + 1 if row_per_class else even, self._style)

    def _picture(self) -> Image.Image:
        """The photo at an overlay's size. A panel or an array never needs it."""
        if self._shrunk is None:
            self._shrunk = self.photo.shrunk(self._max_size)
        return self._shrunk

    def _seen_on(self, picture: Image.Image) -> Placement:
        return self.photo.seen.rescaled(self.photo.size, Size(*picture.size))

    def _over(self, picture: Image.Image, heatmap: Heatmap) -> Image.Image:
        return overlay(picture, heatmap, self._seen_on(picture), self._style)

    def _stamped(self, picture: Image.Image, heatmap: Heatmap) -> Image.Image:
        warnings = {RANDOM_WEIGHTS: self._random_weights, EMPTY: heatmap.empty}
        return stamped(picture, [text for text, applies in warnings.items() if applies])
