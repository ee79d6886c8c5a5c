"""What the checks that change pictures share: running the model, donors, and paired tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Thumbnail
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.tasks.classes.evaluation import Scored
from cnnviz_cli.tasks.classes.measures import class_ids, class_weights
from cnnviz_cli.tasks.statistics import mcnemar

TOGETHER = 4  # pictures of a class in a sample, so that each has donors of its own class
NEEDS_CLASSES = "It needs classes, and this model gives values."


@dataclass(frozen=True)
class Change:
    """How often the model is right on changed pictures, and on their controls.

    Both shares weigh every class alike, so that a rare class cannot hide.
    """

    control: float
    after: float
    p_value: float

    @property
    def loss(self) -> float:
        return self.control - self.after

    @classmethod
    def of(cls, scored: Scored, rows: Sequence[int], control: Mask, after: Mask) -> "Change":
        weights = class_weights(scored.groups[list(rows)])
        return cls(float(weights @ control), float(weights @ after), mcnemar(control, after))


def measure_name(scored: Scored) -> str:
    """What the shares of a `Change` are called."""
    return "agreement with its own answers" if scored.truth is None else "mean recall"


def logits_under(
    scored: Scored, label: str, rows: Sequence[int], variants: Callable[[int], Sequence[Floats]]
) -> Floats:
    """Run the model on each row's variants, and return variants × rows × classes."""
    session = scored.session

    def work(row: int) -> Floats:
        return session.probe.logits(variants(row))

    passes = len(rows) * len(variants(rows[0]))
    return np.stack(list(session.map(label, work, rows, passes)), axis=1)


def donors(scored: Scored, rows: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each row that has both: another row of its own class, and one of another class."""
    if not rows:
        return {}
    ids, among = class_ids(scored.groups[list(rows)]), np.array(rows)
    random, found = np.random.default_rng(0), {}
    for row, own in zip(rows, ids, strict=True):
        same, different = among[(ids == own) & (among != row)], among[ids != own]
        if len(same) and len(different):
            found[row] = int(random.choice(same)), int(random.choice(different))
    return found


def thumbnail(scored: Scored, pixels: Floats, caption: str) -> Thumbnail:
    """A changed picture with the model's answer."""
    answer = scored.answer_text(scored.session.probe.logits([pixels])[0])
    return Thumbnail(exhibits.as_shown(pixels), f"{caption}: {answer}")


def class_name(scored: Scored, row: int) -> str:
    return " and ".join(scored.names[i] for i in np.flatnonzero(scored.groups[row])) or "no label"
