"""What the checks that change pictures share: running the model, donors, and paired tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Thumbnail
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.classes.measures import class_ids
from cnnviz_cli.tasks.evaluation import Evaluation
from cnnviz_cli.tasks.statistics import mcnemar

TOGETHER = 4  # pictures of a class in a sample, so that each has donors of its own class


@dataclass(frozen=True)
class Change:
    """The mean merit of changed pictures, and of their controls."""

    control: float
    after: float
    p_value: float

    @property
    def loss(self) -> float:
        return self.control - self.after

    @classmethod
    def of(
        cls, scored: Evaluation, rows: Sequence[int], control: Mask | Floats, after: Mask | Floats
    ) -> "Change":
        weights = scored.weights(rows)
        return cls(float(weights @ control), float(weights @ after), mcnemar(control, after))


def logits_under(
    scored: ClassEvaluation,
    label: str,
    rows: Sequence[int],
    variants: Callable[[int], Sequence[Floats]],
) -> Floats:
    """Run the model on each row's variants, and return variants × rows × classes."""
    session = scored.session

    def work(row: int) -> Floats:
        return scored.logits_for(variants(row))

    passes = len(rows) * len(variants(rows[0]))
    return np.stack(list(session.map(label, work, rows, passes)), axis=1)


def donors(scored: ClassEvaluation, rows: Sequence[int]) -> dict[int, tuple[int, int]]:
    """For each row that has both: another row of its own class, and one of another class."""
    if not rows:
        return {}
    ids, among = class_ids(scored.truth[list(rows)]), np.array(rows)
    random, found = np.random.default_rng(0), {}
    for row, own in zip(rows, ids, strict=True):
        same, different = among[(ids == own) & (among != row)], among[ids != own]
        if len(same) and len(different):
            found[row] = int(random.choice(same)), int(random.choice(different))
    return found


def thumbnail(scored: ClassEvaluation, pixels: Floats, caption: str) -> Thumbnail:
    """A changed picture with the model's answer."""
    answer = scored.answer_text(scored.logits_for([pixels])[0])
    return Thumbnail(exhibits.as_shown(pixels), f"{caption}: {answer}")
