"""The pictures of what `check` fails."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

from cnnviz_cli.explain.explain import default_method, explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile, files_under
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render.heatmaps import CELL, Explanation, Painter, Style
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.folder import path_id, write_file
from cnnviz_cli.store.publisher import Publisher, model_id
from cnnviz_cli.store.records import Record, png_bytes, read_record
from cnnviz_cli.support.errors import CnnvizError, brief

DRAWN = re.compile(r"\.(failure|broken|before-after)\.[^.]+\.png$")


class FailurePictures:
    """Draws and writes them. One that cannot be written costs a notice, and never the verdict."""

    def __init__(
        self, session: Session, images: Sequence[InputFile], layers: Sequence[LayerInfo], out: Path
    ) -> None:
        self._session, self._model = session, session.model
        self._images, self._layers, self._out = images, layers, out
        self._drawn: dict[str, dict[Path, bytes]] = {}
        self._written: set[Path] = set()

    def failure(
        self,
        image: InputFile,
        photo: Photo,
        targets: Sequence[Target],
        failures: Sequence[str],
        product: str = "failure",
    ) -> None:
        """Draw the photo beside the maps that bear on its failures."""
        subject = Subject(self._session.probe, photo.pixels, self._layers)
        method = default_method(self._model, self._layers)
        prediction_of = partial(prediction, self._model, subject.forward.logits)
        maps = [
            Explanation(
                self._session.probe.task.prediction(subject.forward.raw, target),
                method,
                explain(Question(subject, target), method),
                versus=None if target.versus is None else prediction_of(target.versus),
            )
            for target in targets
        ]
        self.panel(image, photo, product, " ".join(failures), maps, failures)

    @cached_property
    def _publisher(self) -> Publisher:
        """Made at the first failure, so that a check that passes needs no output folder."""
        return Publisher(self._session, "check", self._out, self._images, {})

    def panel(
        self,
        image: InputFile,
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
        picture = Painter.of(photo, Style(), CELL, self._model.source.is_random).panel(
            f"{publisher.model_caption}: {title}", image.path.name, maps, product != "before-after"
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
        """Write what has been drawn for these pictures. Return `outputs`, if there are any."""
        outputs = []
        for path, content in (
            file for name in images for file in self._drawn.pop(name, {}).items()
        ):
            try:
                write_file(path, content)
                outputs.append(str(path))
                self._written.add(path)
            except CnnvizError as error:
                self._session.notify(str(error))
        return {"outputs": outputs} if outputs else {}

    def remove_earlier(self, whole_folders: bool) -> None:
        """Remove the pictures of this model's earlier failures that this run has not repeated.

        Args:
            whole_folders: Whether those of pictures that have left the searched folders go too.
        """
        if not os.path.isdir(self._out):
            return
        inputs = {
            os.path.realpath(image.path) for image in self._images if image.path.suffix == ".png"
        }
        checked = {path_id(image.path, self._out) for image in self._images}
        named = {image.given for image in self._images if image.file}
        folders = tuple(
            image.public_name.removesuffix(image.relative)
            for image in self._images
            if whole_folders and image.search and image.public_name != image.relative
        )
        for file in files_under(str(self._out)):
            path = file.path
            if path in self._written or not DRAWN.search(path.name) or path.is_symlink():
                continue
            record = read_record(path) or {}
            if (record.get("command"), record.get("model_id")) != (
                "check",
                model_id(self._model, self._out),
            ):
                continue
            name = record["image"]
            is_ours = record["source"]["path_id"] in checked or name in named
            has_left = name.startswith(folders) and not os.path.lexists(name)
            if (is_ours or has_left) and os.path.realpath(path) not in inputs:
                try:
                    path.unlink()
                except OSError as error:
                    self._session.notify(f"Cannot remove the earlier {path}: {brief(error)}.")
