"""The one pass over all of the pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np

from cnnviz_cli.engine.audit.measures import Answers
from cnnviz_cli.engine.audit.shortcuts import LEAST_PICTURES
from cnnviz_cli.images.decode import require_file
from cnnviz_cli.images.find import Found
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.errors import ImageError, brief
from cnnviz_cli.support.text import file_name_part
from cnnviz_cli.workflows.audit.store import DIGITS, Score, Store
from cnnviz_cli.workflows.audit.truth import Problem, Truth
from cnnviz_cli.workflows.audit.viewer import answers_of, kind_of
from cnnviz_cli.workflows.publisher import input_settings
from cnnviz_cli.workflows.session import Session

SCORES_FOLDER = "audit-scores"


@dataclass(frozen=True)
class Scored:
    """The pictures that a model could be run on, with a row of each array for each."""

    session: Session
    images: list[Found]
    digests: list[str]
    logits: Floats
    known: Truth

    @cached_property
    def answers(self) -> Answers:
        return answers_of(self.session, self.logits)

    @cached_property
    def truth(self) -> Mask | None:
        """Pictures × classes."""
        if not self.known.source or kind_of(self.session) == "regression":
            return None
        truth = np.zeros(self.logits.shape, bool)
        for row, image in zip(truth, self.images, strict=True):
            row[list(map(int, self.known.answers[image]))] = True
        return truth

    def caption(self, row: int) -> str:
        """A picture's name, without the folder that was searched if more than its name is left."""
        image = self.images[row]
        return image.relative if "/" in image.relative else image.public_name

    @property
    def groups(self) -> Mask:
        """With no truth, the model's own answers."""
        return self.answers.called if self.truth is None else self.truth

    @cached_property
    def members(self) -> Mask:
        """The pictures that show what the model takes for each class."""
        return np.where(self.follows_truth, self.groups, self.answers.called)

    @cached_property
    def follows_truth(self) -> Mask:
        """For each class. Not if the model names it far more readily for others' pictures, as it
        does when its mark has changed sides, or the labels are in the wrong order.
        """
        called, truth = self.answers.called, self.truth
        if truth is None:
            return np.zeros(called.shape[1], bool)
        own, others = (
            (called & rows).sum(0) / np.maximum(rows.sum(0), 1) for rows in (truth, ~truth)
        )
        too_few = np.minimum(truth.sum(0), called.sum(0)) < LEAST_PICTURES
        return np.asarray((2 * own >= others) | too_few)

    @cached_property
    def shuffled(self) -> list[int]:
        """One of each set of copies, in an order that neither names nor shards change."""
        first = {digest: row for row, digest in reversed(list(enumerate(self.digests)))}
        return [first[digest] for digest in sorted(first)]


def store_for(session: Session, out: Path) -> Store:
    model = session.model
    head = model.head
    key = digest_of(
        model.digest, head.name, head.kind, head.final_activation, input_settings(session)
    )
    name = file_name_part(PurePath(model.source.short_name).stem, 32)
    return Store(out / SCORES_FOLDER / f"{name}.{key[:16]}")


def score(
    session: Session, images: Sequence[Found], truth: Truth, store: Store, reuse: bool
) -> tuple[Scored, list[Problem]]:
    def work(image: Found) -> Score | str:
        try:
            if image.error:
                return image.error
            require_file(image.path)
            stamp = store.stamp(image.path)
            if reuse and stamp in store.by_stamp:
                return store.by_stamp[stamp]
            digest = file_digest(image.path)[:DIGITS]
            if reuse and digest in store.by_digest:
                return Score(stamp, digest, store.by_digest[digest].logits)
            return Score(stamp, digest, session.probe.logits([session.read(image.path).pixels])[0])
        except (ImageError, MemoryError) as error:
            return str(error) or "not enough memory for this picture."
        except OSError as error:
            return f"cannot read the picture: {brief(error)}."

    kept, digests, problems = list[Found](), [], []
    logits = np.empty((len(images), session.model.head.class_count), np.float32)
    with store.saving():
        results = session.map("scoring", work, images, len(images))
        for image, result in zip(images, results, strict=True):
            if isinstance(result, str):
                problems.append(Problem("unreadable", image, result))
                continue
            store.add(result)
            logits[len(kept)] = result.logits
            kept.append(image)
            digests.append(result.digest)
    return Scored(session, kept, digests, logits[: len(kept)], truth), problems
