"""`input`: does the model do clearly better on pictures that are read or scaled another way?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict, get_args

import numpy as np

from cnnviz_cli.audit.checks.background import trimmed
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.sequential import until_settled
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.normalization import NORMALIZATIONS
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Fit, Loader
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import capital, counted
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.classes.measures import confusions
from cnnviz_cli.tasks.evaluation import Evaluation
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar, wilson_interval

PILOT = 16  # mistakes, and as many right answers, on which every variant is tried
FINALISTS, SAMPLE = 3, 200
LEAST_PICTURES = 20  # with fewer, no gain could be told from chance
LEAST_GAIN, LEAST_REORDERING_GAIN = 0.05, 0.3
HOPELESS = 0.03  # the level of the interval by which a variant is given up
CROPS, SIZE_FACTORS = (0.875, 0.7), (0.65, 1.4)
TRIM = "a --transform that crops each picture to its subject"


class BetterInput(TypedDict):
    options: str
    accuracy: float
    before: float
    pictures: int


class BetterOrder(TypedDict):
    called: list[list[int]]
    accuracy: float


@dataclass(frozen=True)
class Variant:
    """Another way to feed the model. `reframe` makes another photo from the usual one."""

    session: Session
    reframe: Callable[[Photo], Photo] | None = None


def run(context: Context) -> Finding:
    scored, name = context.scored, capital(context.scored.measure.name)
    if misread := _misread(scored):
        return misread
    order = _better_order(scored) if isinstance(scored, ClassEvaluation) else None
    if scored.merits.mean() > 1 - LEAST_GAIN:
        return Finding("clear", f"{name} is too high for another scaling or crop to gain 5 points.")
    variants = dict(_variants(context))
    better = _better_input(scored, variants)
    # With the labels in the wrong order, any variant that breaks the model gains.
    if order and not (better and better["accuracy"] > order["accuracy"]):
        true, called = (scored.names[index] for index in order["called"][0])
        summary = (
            f"The labels may be in the wrong order: {true} is mostly called {called}, and "
            f"reordered the accuracy would be {order['accuracy']:.0%}."
        )
        return Finding("problem", summary, "Check --labels.", {"better_order": order})
    if better:
        summary = (
            f"The pictures are probably not fed as in training: with {better['options']}, "
            f"{'accuracy' if scored.measure.key == 'accuracy' else scored.merit_name} "
            f"on {counted(better['pictures'], 'picture')} rises from {better['before']:.0%} to "
            f"{better['accuracy']:.0%}."
        )
        fields = {"better_input": better, "better_order": order}
        return Finding("problem", summary, "Audit again with that, and serve it that way.", fields)
    if len(scored.shuffled) < LEAST_PICTURES:
        summary = (
            f"It takes {LEAST_PICTURES} different pictures to tell a better input from chance."
        )
        return Finding("not_run", summary, "Add pictures.")
    summary = f"None of {len(variants)} other ways to scale, read or crop does clearly better."
    return Finding("clear", summary)


def _misread(scored: Evaluation) -> Finding | None:
    """Whether the same outputs, read in another way, are far more often right. No model runs."""
    rows = scored.shuffled[: round(SAMPLE * scored.sample_scale)]
    before, weights = scored.merits[rows], scored.weights(rows)
    tried = [(way, scored.merits_of(way.outputs, rows)) for way in scored.rereadings(rows)]
    if not tried:
        return None
    way, now = max(tried, key=lambda pair: weights @ pair[1])
    was, would = float(weights @ before), float(weights @ now)
    # An order that is fitted to these pictures gains a little by chance.
    is_far_better = would >= was + max(2 * LEAST_GAIN, min(was, (1 - was) / 2))
    if not is_far_better or mcnemar(now, before) >= SIGNIFICANCE:
        return None
    summary = (
        f"{way.cause}. Read that way, {scored.merit_name} rises from {was:.0%} to {would:.0%}."
    )
    fields = {"better_order": {"called": way.called, "accuracy": would}} if way.called else {}
    return Finding("problem", summary, way.advice, fields)


def _better_order(scored: ClassEvaluation) -> BetterOrder | None:
    """Whether each class is mostly called one other class, as happens with shuffled labels."""
    truth = scored.truth
    cells = sorted(confusions(scored.answers, truth), key=lambda cell: cell["count"])
    usual = {cell["truth"]: cell for cell in cells}
    accuracy = sum(cell["count"] for cell in usual.values()) / len(truth)
    are_distinct = len({cell["predicted"] for cell in usual.values()}) == len(usual) > 1
    if (
        not are_distinct
        or len(truth) < 10
        or accuracy < scored.right.mean() + LEAST_REORDERING_GAIN
    ):
        return None
    pairs = [[true, cell["predicted"]] for true, cell in sorted(usual.items())]
    return {"called": [pair for pair in pairs if pair[0] != pair[1]], "accuracy": accuracy}


def _better_input(scored: Evaluation, variants: Mapping[str, Variant]) -> BetterInput | None:
    right, scale = scored.merits, scored.sample_scale
    is_good = right > right.mean()
    # The pilot takes from one end of the order and the trial from the other, to share the least.
    strata = [
        [row for row in scored.shuffled if is_good[row] == was][-round(PILOT * scale) :]
        for was in (False, True)
    ]
    pilot = [row for stratum in strata for row in stratum]
    weights = np.array(
        [np.mean(is_good == is_good[row]) / len(strata[int(is_good[row])]) for row in pilot]
    )
    guesses = {
        name: weights @ (now - right[pilot])
        for name, now in _piloted(scored, variants, pilot, weights).items()
    }
    hopeful = [name for name in guesses if guesses[name] > LEAST_GAIN]

    def oddness(name: str) -> int:
        """A model that scales its own input was hardly trained on pixels scaled twice."""
        model = variants[name].session.model
        twice = model.description.stem.scales_pixels and model.preprocess != "raw"
        return name.count("--") + twice

    finalists = sorted(hopeful, key=lambda name: (-guesses[name], oddness(name)))[:FINALISTS]
    rows = sorted(scored.shuffled[: round(SAMPLE * scale)], key=is_good.__getitem__)
    shares = np.full(len(rows), 1 / len(rows))
    tried = _merits_under(scored, {name: variants[name] for name in finalists}, rows, shares)
    before, evenly = right[rows], scored.weights(rows)
    commonest = (scored.subset(rows).baseline or (0,))[0]

    def is_clearly_better(now: Floats) -> bool:
        # A variant that breaks the model into always naming the largest class is not.
        return bool(
            now.mean() >= max(before.mean(), commonest) + LEAST_GAIN
            and evenly @ now >= evenly @ before + LEAST_GAIN
            and mcnemar(now, before) < SIGNIFICANCE / len(variants)
        )

    better = {name: now for name, now in tried.items() if is_clearly_better(now)}
    if not better:
        return None
    best = max(better.values(), key=np.mean)
    # Of those that chance could have ranked first, the least odd.
    close = [name for name in variants if name in better and _is_as_good(better[name], best)]
    chosen = min(close, key=lambda name: (oddness(name), -better[name].mean()))
    return {
        "options": chosen,
        "accuracy": float(better[chosen].mean()),
        "before": float(before.mean()),
        "pictures": len(rows),
    }


def _piloted(
    scored: Evaluation, variants: Mapping[str, Variant], rows: Sequence[int], weights: Floats
) -> dict[str, Floats]:
    """Where a picture holds many answers, two of the good ones rule most variants out."""
    if scored.sample_scale < 1:
        first = list(rows[-2:])
        least = scored.merits[first].mean() - LEAST_GAIN
        start = _merits_under(scored, variants, first)
        variants = {name: variants[name] for name in variants if start[name].mean() >= least}
    return _merits_under(scored, variants, rows, weights)


def _is_as_good(now: Floats, best: Floats) -> bool:
    return bool(best.mean() - now.mean() < LEAST_GAIN and mcnemar(now, best) > SIGNIFICANCE)


def _variants(context: Context) -> Iterator[tuple[str, Variant]]:
    """Each scaling in both orders of the channels, and each loader, fit, crop and size."""
    session = context.scored.session
    model, size = session.model, session.model.description.input_size
    colour = model.description.channels == 3
    # A crop would take a detector's or a segmenter's truth out of its sight.
    may_crop = isinstance(context.scored, ClassEvaluation)
    swapped: Loader = "keras" if session.loader == "opencv" else "opencv"
    scalings = [
        name
        for name, scaling in NORMALIZATIONS.items()
        if name != model.preprocess and scaling.fits(model.description.channels)
    ]
    if model.source.stock and not model.chosen_preprocess:  # it is known
        scalings = []
    for scaling in scalings:
        yield f"--preprocess {scaling}", Variant(session.with_choices(chosen_preprocess=scaling))
    for loader in get_args(Loader) if may_crop else [swapped]:
        if loader != session.loader:
            same_scaling = model.preprocess if model.preprocess in NORMALIZATIONS else None
            choices = {"chosen_loader": loader, "chosen_preprocess": same_scaling}
            yield f"--loader {loader}", Variant(session.with_choices(**choices))
    for fit in get_args(Fit):
        if fit != session.fit and (may_crop or fit != "crop"):
            yield (
                f"--fit {fit}",
                Variant(replace(session, chosen_fit=fit).with_choices(chosen_crop=None)),
            )
    for scaling in scalings if colour else ():
        both = session.with_choices(chosen_preprocess=scaling, chosen_loader=swapped)
        yield f"--preprocess {scaling} --loader {swapped}", Variant(both)
    for share in CROPS if may_crop else ():
        if share != model.chosen_crop:
            cropped = replace(session, chosen_fit="crop").with_choices(chosen_crop=share)
            yield f"--crop {share}", Variant(cropped)
    if may_crop and not model.transform:
        yield TRIM, Variant(session, lambda photo: session.fitted(trimmed(photo.picture)))
    for factor in SIZE_FACTORS if context.resized else ():
        assert context.resized
        other = Size(*(max(16, round(side * factor / 16) * 16) for side in size))
        try:
            resized = context.resized(other).with_choices(chosen_labels=model.chosen_labels)
        except CnnvizError:  # too small for its strides, or its size is fixed after all
            continue
        sides = other.width if other.width == other.height else f"{other.width}x{other.height}"
        yield f"--input-size {sides}", Variant(resized)


def _merits_under(
    scored: Evaluation,
    variants: Mapping[str, Variant],
    rows: Sequence[int],
    weights: Floats | None = None,
) -> dict[str, Floats]:
    """With `weights`, a variant is left out once it cannot gain enough. Put mistakes first."""
    before = scored.merits[list(rows)]

    def may_gain(now: Floats) -> bool:
        if weights is None:
            return True
        seen, room = len(now), 1 - before
        gains = now - before[:seen]
        # The mistakes to come will hardly be mended much more often than those so far.
        mended = wilson_interval(gains.clip(0).sum(), room[:seen].sum(), HOPELESS)[1]
        return bool(
            weights[:seen] @ gains + mended * weights[seen:] @ room[seen:] > LEAST_GAIN - 1e-9
        )

    def work(row: int, names: Sequence[str]) -> list[float]:
        photos: dict[object, Photo] = {}
        outcomes = []
        for variant in map(variants.__getitem__, names):
            session = variant.session
            model = session.model
            way = session.loader, session.fit, model.chosen_crop, model.description.input_size
            try:
                if way not in photos:
                    photos[way] = session.read(scored.images[row].path)
                photo = variant.reframe(photos[way]) if variant.reframe else photos[way]
                outcomes.append(float(scored.merits_of(scored.run([photo], session), [row])[0]))
            except ImageError:
                outcomes.append(0)
        return outcomes

    def unsettled(so_far: dict[str, Floats]) -> list[str]:
        return [name for name, now in so_far.items() if may_gain(now)]

    label = "trying other inputs"
    tried = until_settled(scored.session, label, list(variants), rows, work, unsettled)
    return {name: now for name, now in tried.items() if len(now) == len(rows)}
