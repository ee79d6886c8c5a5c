"""The pictures of what `check` fails."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

from cnnviz_cli.engine.explain import default_method, explain
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.explanations import Explanation, Painter
from cnnviz_cli.output.folder import write_file
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.panel import CELL
from cnnviz_cli.output.stored import Record, png_bytes
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.workflows.publisher import Publisher
from cnnviz_cli.workflows.session import Session


class FailurePictures:
    """A picture that cannot be written costs a notice, and never the verdict."""

    def __init__(
        self, session: Session, images: Sequence[Found], layers: Sequence[LayerInfo], out: Path
    ) -> None:
        self._session, self._model = session, session.model
        self._images, self._layers, self._out = images, layers, out
        self._drawn: dict[str, dict[Path, bytes]] = {}

    def failure(
        self, image: Found, photo: Photo, targets: Sequence[Target], failures: Sequence[str]
    ) -> None:
        """The photo beside the maps that bear on its failures."""
        subject = Subject(self._session.probe, photo.pixels, self._layers)
        method = default_method(self._model, self._layers)
        said = partial(prediction, self._model, subject.forward.logits)
        maps = [
            Explanation(
                said(target.index),
                method,
                explain(Question(subject, target), method),
                versus=None if target.versus is None else said(target.versus),
            )
            for target in targets
        ]
        self.panel(image, photo, "failure", " ".join(failures), maps, failures)

    @cached_property
    def _publisher(self) -> Publisher:
        """Made at the first failure, so that a check that passes needs no output folder."""
        return Publisher(self._session, "check", self._out, self._images, {})

    def panel(
        self,
        image: Found,
        photo: Photo,
        product: str,
        title: str,
        maps: Sequence[Explanation],
        sentences: Sequence[str],
    ) -> None:
        try:
            publisher = self._publisher
        except CnnvizError as error:
            self._session.say_once(str(error))
            return
        origin = publisher.origin(image)
        target = publisher.target(origin, [product], self._model.head_id, product)
        picture = Painter(photo, Style(), CELL, self._model.source.is_random).panel(
            f"{publisher.model_caption}: {title}", image.path.name, maps, product == "failure"
        )
        record = {
            "passed": False,
            "changes": list(dict.fromkeys(sentences)),
            "class": maps[-1].prediction.record,
        }
        stored = publisher.stored(origin, target, record, [target])
        # The latest first, and one of each kind.
        files = {target.path: png_bytes(picture, stored)}
        self._drawn[image.given] = files | self._drawn.get(image.given, {})

    def save(self, images: Iterable[str]) -> Record:
        """Writes what has been drawn for them, and gives `outputs` if there is any."""
        outputs = []
        for path, content in (one for name in images for one in self._drawn.pop(name, {}).items()):
            try:
                write_file(path, content)
                outputs.append(str(path))
            except CnnvizError as error:
                self._session.notify(str(error))
        return {"outputs": outputs} if outputs else {}
