"""Whether the model does clearly better on pictures that are read or scaled another way."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from cnnviz_cli.engine.audit.statistics import mcnemar
from cnnviz_cli.models.normalization import NORMALIZATIONS
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.choices import Fit, Loader
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.viewer import answers_of
from cnnviz_cli.workflows.session import Session

PILOT = 16  # mistakes, and as many right answers, on which every recipe is tried
FINALISTS, SAMPLE = 3, 200
LEAST_GAIN, SIGNIFICANCE = 0.05, 0.05


def better_input(scored: Scored, truth: Mask) -> Record | None:
    right = scored.answers.right(truth)
    if right.mean() > 1 - LEAST_GAIN:
        return None
    variants = dict(_variants(scored.session))
    # The pilot takes from one end of the order and the trial from the other, to share the least.
    strata = [[row for row in scored.shuffled if right[row] == was][-PILOT:] for was in (0, 1)]
    pilot = [row for stratum in strata for row in stratum]
    weights = np.array(
        [np.mean(right == right[row]) / len(strata[int(right[row])]) for row in pilot]
    )
    guesses = {
        options: weights @ now
        for options, now in _right_under(scored, truth, variants, pilot).items()
    }
    hopeful = [options for options in guesses if guesses[options] > right.mean() + LEAST_GAIN]

    def oddness(options: str) -> int:
        """A model that scales its own input was hardly trained on pixels scaled twice."""
        model = variants[options].model
        twice = model.description.stem.scales_pixels and model.preprocess != "raw"
        return options.count("--") + twice

    finalists = sorted(hopeful, key=lambda one: (-guesses[one], oddness(one)))[:FINALISTS]
    rows = scored.shuffled[:SAMPLE]
    tried = _right_under(scored, truth, {one: variants[one] for one in finalists}, rows)
    before = right[rows]
    _, classes, sizes = np.unique(truth[rows], return_inverse=True, return_counts=True, axis=0)
    evenly = 1 / sizes[classes.ravel()] / len(sizes)

    def is_clearly_better(now: Mask) -> bool:
        # A recipe that breaks the model into always naming the largest class is not.
        return bool(
            now.mean() >= max(before.mean(), sizes.max() / len(rows)) + LEAST_GAIN
            and evenly @ now >= evenly @ before + LEAST_GAIN
            and mcnemar(now, before) < SIGNIFICANCE / len(variants)
        )

    better = {options: now for options, now in tried.items() if is_clearly_better(now)}
    if not better:
        return None
    best = max(better.values(), key=np.mean)
    # Of those that chance could have ranked first, the least odd.
    close = [one for one in variants if one in better and _is_as_good(better[one], best)]
    chosen = min(close, key=lambda options: (oddness(options), -better[options].mean()))
    return {
        "options": chosen,
        "accuracy": float(better[chosen].mean()),
        "before": float(before.mean()),
        "pictures": len(rows),
    }


def _is_as_good(now: Mask, best: Mask) -> bool:
    return bool(best.mean() - now.mean() < LEAST_GAIN and mcnemar(now, best) > SIGNIFICANCE)


def _variants(session: Session) -> Iterator[tuple[str, Session]]:
    """Each scaling in both orders of the channels, each loader, and each fit."""
    model = session.model
    colour = model.description.channels == 3
    scalings = [name for name, one in NORMALIZATIONS.items() if colour or not one.needs_colour]
    if model.source.stock and not model.chosen_preprocess:  # it is known
        scalings = []
    swapped: Loader = "keras" if session.loader == "opencv" else "opencv"
    for scaling in scalings:
        if scaling != model.preprocess:
            yield f"--preprocess {scaling}", session.with_choices(chosen_preprocess=scaling)
    for loader in get_args(Loader):
        if loader != session.loader:
            choices = {"chosen_loader": loader, "chosen_preprocess": model.preprocess}
            yield f"--loader {loader}", session.with_choices(**choices)
    for fit in get_args(Fit):
        if fit != session.fit:
            yield f"--fit {fit}", replace(session, chosen_fit=fit)
    for scaling in scalings if colour else ():
        if scaling != model.preprocess:
            both = session.with_choices(chosen_preprocess=scaling, chosen_loader=swapped)
            yield f"--preprocess {scaling} --loader {swapped}", both


def _right_under(
    scored: Scored, truth: Mask, variants: dict[str, Session], rows: Sequence[int]
) -> dict[str, Mask]:
    def work(row: int) -> list[bool]:
        read: dict[object, Floats] = {}
        outcomes = []
        for session in variants.values():
            try:
                if (way := (session.loader, session.fit)) not in read:
                    read[way] = session.read(scored.images[row].path).pixels
                answers = answers_of(session, session.probe.logits([read[way]]))
                outcomes.append(bool(answers.right(truth[[row]])[0]))
            except ImageError:
                outcomes.append(False)
        return outcomes

    if not variants:
        return {}
    results = scored.session.map("trying other inputs", work, rows, len(rows) * len(variants))
    return dict(zip(variants, np.array(list(results)).T, strict=True))
