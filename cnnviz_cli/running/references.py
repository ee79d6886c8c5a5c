"""Gives an encoder its classes: the phrases of `--prompt`, or the pictures of `--like`."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.likeness import Likeness
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.running.session import Session, find_inputs, input_settings
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats, unit
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of


def with_likeness(session: Session, options: ModelOptions) -> Session:
    """Returns a session whose model ends in a cosine head. The references count in its digest."""
    if options.prompt and options.like:
        raise CnnvizError("--prompt and --like both give the classes. Give one of them.")
    encoder = session.with_choices(chosen_output="values", chosen_labels=None)
    if options.prompt:
        likeness = _of_phrases(encoder, options.prompt, options.offline)
    else:
        _require_encoder(session)
        likeness = _of_pictures(encoder, options.like)
    digest = digest_of(session.model.digest, likeness.digest)
    return session.with_choices(likeness=likeness, digest=digest)


def _require_encoder(session: Session) -> None:
    model, head = session.model, session.model.optional_head
    if not model.description.heads or (head and head.grid):
        raise CnnvizError(
            f"--like needs an output that is one row of features, and {model.name} has none."
        )
    if head and head.has_probabilities and model.chosen_output != "values":
        raise CnnvizError(
            f"--like needs an encoder, and {model.name} puts out class scores. To compare those "
            "all the same, add --output values."
        )


def _of_phrases(encoder: Session, phrases: Sequence[str], offline: bool) -> Likeness:
    if not all(map(str.strip, phrases)) or len(set(phrases)) < len(phrases):
        raise CnnvizError("A --prompt is blank, or is given twice. Each names one class.")
    found = encoder.probe.backend.embed_phrases(phrases, offline)
    head, names = encoder.model.head, tuple(phrases)
    references, digest = unit(np.array(found["embeddings"], np.float32)), digest_of(names)
    scale, bias = found["scale"], found["bias"]
    if len(names) > 1:
        return Likeness(head, names, references, digest, "softmax", scale, bias or 0)
    if bias is None:  # CLIP's scale means something only beside another phrase
        return Likeness(head, names, references, digest)
    return Likeness(head, names, references, digest, "multilabel", scale, bias)


def _of_pictures(encoder: Session, paths: Sequence[str]) -> Likeness:
    """A class's reference is the mean direction of its pictures' embeddings."""
    classes = [pair for path in paths for pair in _classes_in(path)]
    names = tuple(name for name, _ in classes)
    if twice := [name for name in names if names.count(name) > 1]:
        raise CnnvizError(f"--like has two classes named '{twice[0]}'. Rename one.")
    model, images = encoder.model, [image for _, own in classes for image in own]
    encoder.announce_passed_over(images)

    def embedding(image: InputFile) -> Floats:
        return unit(encoder.probe.logits([encoder.read(image.path).pixels])[0])

    places = list(map(os.path.realpath, paths))
    key = digest_of(places, model.digest, model.head.name, input_settings(encoder))
    found = PictureCache(encoder).features(key, images, embedding)
    if found.problems:  # leaving one out would change every score
        raise CnnvizError(f"--like {found.problems[0].image.given}: {found.problems[0].message}")
    counts = [len(own) for _, own in classes]
    sums = np.add.reduceat(found.values, np.cumsum([0, *counts[:-1]]))
    return Likeness(model.head, names, unit(sums), digest_of(names, counts, found.digests))


def _classes_in(path: str) -> list[tuple[str, list[InputFile]]]:
    """A picture, or a folder of pictures, is one class. A folder of folders has one for each."""
    images = find_inputs([os.path.expanduser(path)])
    if not any("/" in image.relative for image in images):
        place = Path(os.path.abspath(os.path.expanduser(path)))
        return [(place.name if place.is_dir() else place.stem, images)]
    classes: dict[str, list[InputFile]] = {}
    for image in images:
        folder, slash, _ = image.relative.partition("/")
        if not slash:
            raise CnnvizError(f"--like {image.given} lies beside the class folders. Put it in one.")
        classes.setdefault(folder, []).append(image)
    return list(classes.items())
