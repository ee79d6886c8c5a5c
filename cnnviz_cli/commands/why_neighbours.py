"""Finds the training pictures that are most like one picture, for `why --train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.commands.labelled import with_truth
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.predictions import Prediction, prediction
from cnnviz_cli.options.looking import WhyOptions
from cnnviz_cli.render.boards import TALLEST
from cnnviz_cli.running.session import Session, find_inputs, input_settings
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats, unit
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import counted

NEIGHBOURS = 4  # of each class


@dataclass(frozen=True)
class Neighbour:
    image: InputFile
    truth: Prediction | None  # its label, with the model's score for that label on it
    similarity: float
    picture: Image.Image


class TrainingSet:
    """The features of the pictures of `--train`: each channel's mean at the model's last maps."""

    def __init__(self, session: Session, folder: Path, options: WhyOptions) -> None:
        if not folder.is_dir():
            raise CnnvizError(f"--train {folder} is not a folder.")
        self.session, dataset = with_truth(session, find_inputs([str(folder)]), options)
        model, training = self.session.model, dataset.training()
        self._layers = cam_layers(model, None, last=True)
        images = [image for image in dataset.images if image in training or not training]
        name = digest_of(
            str(folder.resolve()), model.digest, model.head_id, input_settings(session)
        )
        found = PictureCache(self.session).features(name, images, self._of_file)
        if not found.images:
            raise CnnvizError(
                f"--train {found.problems[0].image.given}: {found.problems[0].message}"
            )
        self.images, self._features = found.images, found.values
        self._classes = [x.classes if (x := dataset.truths.get(i)) else () for i in self.images]
        self.notices = list(dataset.notices)
        if unread := len(found.problems):
            first = found.problems[0].image.public_name
            self.notices.append(
                f"{counted(unread, 'training picture')} cannot be read, such as {first}."
            )
        if unlabelled := self._classes.count(()):
            self.notices.append(f"No class is known for {counted(unlabelled, 'training picture')}.")

    def nearest(self, pixels: Floats, classes: Sequence[int]) -> list[Neighbour]:
        """Returns the most similar pictures of each class, or of any if none has those classes."""
        similarities = self._features @ self._run(pixels)[0]
        ranked = np.argsort(-similarities, kind="stable").tolist()
        chosen: dict[int, int | None] = {}
        for index in classes:
            own = [row for row in ranked if index in self._classes[row] and row not in chosen]
            chosen |= dict.fromkeys(own[:NEIGHBOURS], index)
        if not chosen:
            chosen = {row: next(iter(self._classes[row]), None) for row in ranked[: 2 * NEIGHBOURS]}
        return [
            self._neighbour(r, chosen[r], float(similarities[r])) for r in ranked if r in chosen
        ]

    def _neighbour(self, row: int, index: int | None, similarity: float) -> Neighbour:
        image, session = self.images[row], self.session
        photo = session.read(image.path)
        truth = (
            None if index is None else prediction(session.model, self._run(photo.pixels)[1], index)
        )
        return Neighbour(image, truth, round(similarity, 4), photo.shrunk(TALLEST))

    def _of_file(self, image: InputFile) -> Floats:
        return self._run(self.session.read(image.path).pixels)[0]

    def _run(self, pixels: Floats) -> tuple[Floats, Floats]:
        """Returns a picture's features and logits. Without a map, the logits are its features."""
        forward = self.session.probe.forward(pixels, self._layers)
        means = [maps.mean(axis=(0, 1)) for maps in forward.maps] or [forward.logits]
        return unit(np.concatenate(means)).astype(np.float32), forward.logits
