"""What the checks that change pictures share: running the model, donors, and paired tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.audit.sequential import forecast, until_settled
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Thumbnail
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.text import capital, counted
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.classes.measures import class_ids
from cnnviz_cli.tasks.evaluation import Evaluation
from cnnviz_cli.tasks.statistics import cluster_interval, mcnemar

TOGETHER = 4  # pictures of a class in a sample, so that each has donors of its own class

GIVE_TRAINING = "Give them with --train DIR, or audit a folder that has train and test splits."
MOST_IN_TABLE = 60
DEVIATIONS = 2.8  # of a forecast. These experiments serve a gate, so they give up late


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


def logits_while_hopeful(
    scored: ClassEvaluation,
    label: str,
    rows: Sequence[int],
    pair: Callable[[int], Sequence[Floats]],
    effects: Callable[[Floats], Floats],
    weights: Floats,
    least: float,
) -> Floats:
    """As `logits_under` for a pair, but it ends once the mean effect will stay below `least`.

    `effects` turns the logits of the first rows into a difference for each, from −1 to 1.
    """

    def unsettled(so_far: dict[str, Floats]) -> list[str]:
        _, high = forecast(effects(so_far[label].swapaxes(0, 1)), weights, DEVIATIONS)
        return [label] if high >= least else []

    def work(row: int, _: object) -> list[Floats]:
        return [scored.logits_for(pair(row))]

    tried = until_settled(scored.session, label, [label], rows, work, unsettled, 2)
    return tried[label].swapaxes(0, 1)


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


@dataclass(frozen=True)
class Sides:
    """Two parts of the held-out pictures, compared: for the record, the summary and the page."""

    rows: Sequence[Record] = ()
    text: str = ""
    exhibits: Sequence[Exhibit] = ()


def by_class(
    scored: Evaluation, inside: Mask, names: tuple[str, str], clusters: Sequence[str] = ()
) -> Sides:
    """Compares the pictures `inside` with the rest class by class, since their mixes may differ.

    Args:
        scored: The held-out pictures.
        inside: Marks the first side.
        names: What the two sides are called.
        clusters: Each picture's group, if the intervals are to be over groups.
    """
    measure = scored.measure
    if scored.figure is None:
        return Sides()
    ids = np.array(clusters or scored.digests)
    has_classes = isinstance(scored, ClassEvaluation)
    labels = np.array([scored.truth_text(x) if has_classes else "all" for x in scored.images])

    def side(chosen: Mask) -> Record | None:
        if not chosen.any():
            return None
        figure = scored.subset(np.flatnonzero(chosen).tolist()).figure
        interval = (
            cluster_interval(scored.merits[chosen], ids[chosen].tolist()) if has_classes else None
        )
        counts = {"images": int(chosen.sum()), "groups": len(set(ids[chosen]))}
        return {**counts, measure.key: figure, "interval": interval and list(interval)}

    def cell(own: Record | None) -> str:
        if not own or own[measure.key] is None:
            return "–"
        limits = " to ".join(f"{limit:.0%}" for limit in own["interval"] or ())
        return f"{measure.text(own[measure.key])} of {own['images']:,}" + f" ({limits})" * bool(
            limits
        )

    rows: list[Record] = [
        {
            "label": label,
            "seen": side(inside & (labels == label)),
            "unseen": side(~inside & (labels == label)),
        }
        for label in np.unique(labels).tolist()
    ]
    both = [row for row in rows if "–" not in (cell(row["seen"]), cell(row["unseen"]))]
    text = ""
    if both:
        sizes = [row["seen"]["images"] + row["unseen"]["images"] for row in both]
        first, second = (
            measure.text(np.average([row[key][measure.key] for row in both], weights=sizes))
            for key in ("seen", "unseen")
        )
        start = "For the same mix of classes, " if has_classes else "The "
        text = f" {start}{measure.name} is {first} on {names[0]}, and {second} on {names[1]}."
    if lost := [row["label"] for row in rows if not row["unseen"]]:
        which = (
            f"{lost[0]} or {counted(len(lost) - 1, 'other class', 'other classes')}"
            if lost[1:]
            else lost[0]
        )
        text += f" No picture{f' of {which}' * has_classes} is left to judge the model by."
    table = [(row["label"], cell(row["seen"]), cell(row["unseen"])) for row in rows[:MOST_IN_TABLE]]
    note = f"With 95% intervals over {'groups' if clusters else 'distinct pictures'}." * has_classes
    headings = ["Class", *(f"On {name}" for name in names)]
    return Sides(
        rows, text, [Grid(f"{capital(measure.name)}, class by class", headings, table, note)]
    )
