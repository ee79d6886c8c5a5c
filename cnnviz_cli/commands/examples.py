"""`cnnviz filters --examples`: one pass over a folder, keeping only each filter's best crops."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image, ImageOps

from cnnviz_cli.explain.filters.examples import (
    Response,
    class_responses,
    filter_responses,
    receptive_field,
)
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.render.filter_sheet import EXAMPLES, tile_size
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.records import ExampleRecord, Record
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError

_keeping = threading.Lock()


@dataclass(frozen=True)
class Example:
    """A crop of a photo to which a filter responds strongly."""

    image: Found
    response: Response
    crop: Image.Image

    def record(self, public: bool) -> ExampleRecord:
        """Returns its fields. A `public` record, which is stored, has no absolute path."""
        return {
            "image": self.image.public_name if public else self.image.given,
            "box": list(self.response.box),
            "activation": float(f"{self.response.activation:.6g}"),
        }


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

    def best(self, index: int) -> list[Example]:
        """Returns a filter's examples, strongest first."""
        return self._kept[index]

    def scan(self, photos: Sequence[Found]) -> Iterator[Record]:
        """Searches the photos, and yields an error record for each that cannot be read."""
        probe, layer = self._session.probe, self._layer
        layers = [layer] if layer else cam_layers(probe.model, None)
        if not layers or not layers[0].placement:
            raise CnnvizError("--examples needs a layer whose cells have a place on the picture.")
        field = receptive_field(probe, layer, self._indices, self._size) if layer else 0

        def work(image: Found) -> Outcome:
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

    def _offer(self, index: int, image: Found, response: Response, picture: Image.Image) -> None:
        """Keeps a crop if it is among the filter's best so far."""

        def rank(example: Example) -> tuple[float, str]:
            # The name settles ties, so the threads' timing does not.
            return -example.response.activation, example.image.given

        with _keeping:
            kept = self._kept[index]
            if len(kept) < EXAMPLES or (-response.activation, image.given) < rank(kept[-1]):
                crop = ImageOps.fit(picture.crop(response.box), tile_size(self._size))
                kept[:] = sorted([*kept, Example(image, response, crop)], key=rank)[:EXAMPLES]
