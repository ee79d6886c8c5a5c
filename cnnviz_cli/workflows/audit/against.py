"""Two models on the same pictures."""

import itertools
from pathlib import Path

import numpy as np

from cnnviz_cli.engine.audit.statistics import mcnemar
from cnnviz_cli.engine.comparison import shift
from cnnviz_cli.images.geometry import within
from cnnviz_cli.models.predictions import best
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.pictures import Figure, Strip
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import score_text
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.viewer import (
    has_names,
    heatmap_of,
    kind_of,
    read_again,
)
from cnnviz_cli.workflows.session import Session

MAPPED, SHOWN = 48, 6
COMPARED_SIDE = 32


def matched(other: Session, session: Session) -> Session:
    """The other model, with whatever its own file leaves open taken from the first."""
    first, choices = session.model, dict[str, object]()
    if not has_names(other) and first.chosen_labels:
        choices["chosen_labels"] = first.chosen_labels
    if len(other.model.description.heads) > 1 and not other.model.chosen_head:
        choices["chosen_head"] = first.chosen_head
    try:
        _ = other.model.preprocess
    except CnnvizError as error:
        if not first.chosen_preprocess:
            raise CnnvizError(str(error).replace("--preprocess", "--against-preprocess")) from error
        choices["chosen_preprocess"] = first.chosen_preprocess
    other = other.with_choices(**choices)
    if other.model.optional_head and other.model.optional_head.kind == "values":
        other = other.with_choices(chosen_output=first.chosen_output)
    mine, theirs = first.head.class_count, other.model.head.class_count
    if mine != theirs or kind_of(other) != kind_of(session):
        raise CnnvizError(
            f"--against needs the same classes: {first.name} has {mine} ({first.head.kind}), "
            f"and {other.model.name} has {theirs} ({other.model.head.kind})."
        )
    return other


def public_name(other: Session, session: Session) -> str:
    """With its folder, where both models' files have one name."""
    name = other.model.source.short_name
    if name != session.model.source.short_name:
        return name
    return f"{Path(other.model.name).absolute().parent.name}/{name}"


def compare(mine: Scored, theirs: Scored) -> tuple[Record, list[int], dict[str, list[int]]]:
    """The record, the rows whose maps are worth a look, and those fixed and broken."""
    record: Record = {
        "model": theirs.session.model.name,
        "accuracy": None,
        "fixed": None,
        "broken": None,
    }
    if kind_of(mine.session) == "regression":
        if mine.known.source:
            values = np.array([mine.known.answers[image] for image in mine.images])
            ours, others = (np.abs(one.logits - values).mean(1) for one in (mine, theirs))
            record["mean_absolute_error"] = float(others.mean())
            record["closer"], record["further"] = (
                int((ours < others).sum()),
                int((ours > others).sum()),
            )
            record["p_value"] = mcnemar(ours < others, ours > others)
        return record, mine.shuffled[:MAPPED], {}
    differ = ~mine.answers.right(theirs.answers.called)
    record["disagreements"] = int(differ.sum())
    groups = {"differ": np.flatnonzero(differ).tolist()}
    if mine.truth is not None:
        ours, others = (one.answers.right(mine.truth) for one in (mine, theirs))
        groups = {
            "fixed": np.flatnonzero(ours & ~others).tolist(),
            "broken": np.flatnonzero(others & ~ours).tolist(),
        }
        record |= {name: len(rows) for name, rows in groups.items()}
        record |= {"accuracy": float(others.mean()), "p_value": mcnemar(ours, others)}
    changed = [row for row in mine.shuffled if differ[row]][: MAPPED * 2 // 3]
    rows = list(dict.fromkeys(itertools.chain(changed, mine.shuffled)))[:MAPPED]
    return record, rows, groups


def moved_evidence(mine: Scored, theirs: Scored, rows: list[int]) -> list[Strip]:
    """Both models' maps for a picture's own class, where they differ most."""
    regression = kind_of(mine.session) == "regression"
    names = mine.session.model.source.short_name, public_name(theirs.session, mine.session)

    def work(row: int) -> tuple[float, Strip]:
        image = mine.images[row]
        index = 0 if regression else int(np.lexsort((mine.logits[row], mine.groups[row]))[-1])
        figures, heats = [], []
        for one, name in zip((mine, theirs), names, strict=True):
            model, photo = one.session.model, read_again(one.session, image)
            heatmap, small = (
                heatmap_of(one.session, photo, Target(index)),
                within(photo.size, COMPARED_SIDE),
            )
            heats.append(heatmap.on(small, photo.seen.rescaled(photo.size, small)))
            (said,) = best(model, one.logits[row], 1)
            answer = f"{said.label} {score_text(said.probability, said.logit)}"
            figures.append(Figure(pictures.mapped(photo, heatmap), f"{name}: {answer}"))
        # An empty map has moved nowhere that could be shown.
        moved = shift(*heats) if all(heat.any() for heat in heats) else 0
        label = mine.session.model.labels.names[index]
        return moved, Strip(f"Evidence for {label}: {moved:.0%} moved", figures, mine.caption(row))

    strips = sorted(mine.session.map("comparing", work, rows, len(rows)), key=lambda one: -one[0])
    return [strip for moved, strip in strips[:SHOWN] if moved > 0.005]
