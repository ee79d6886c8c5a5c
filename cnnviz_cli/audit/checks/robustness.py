"""`robustness`: what is left under mild blur, JPEG, noise, light, colour cast, shift and scale?"""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks.regions import as_bytes
from cnnviz_cli.audit.sequential import forecast, until_settled, wald_p_value
from cnnviz_cli.audit.trials import Change
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Grid, Strip, Thumbnail
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.text import capital
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.evaluation import Evaluation
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar

USUAL_SIDE = 224  # one pixel of blur at this size is as mild as less in a smaller input


def blurred(pixels: Floats, sigma: float) -> Floats:
    return np.asarray(scipy.ndimage.gaussian_filter(pixels, (sigma, sigma, 0)))


def as_jpeg(pixels: Floats, quality: int) -> Floats:
    buffer, levels = io.BytesIO(), as_bytes(pixels)
    picture = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    picture.save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer), np.float32).reshape(pixels.shape)


def _blur(pixels: Floats) -> Floats:
    return blurred(pixels, max(0.5, min(pixels.shape[:2]) / USUAL_SIDE))


def _jpeg(pixels: Floats) -> Floats:
    """JPEG's blocks are 8 pixels wide, so they do more harm to a small input."""
    return as_jpeg(pixels, 50 if min(pixels.shape[:2]) >= USUAL_SIDE // 2 else 80)


def _noise(pixels: Floats) -> Floats:
    random = np.random.default_rng(int(pixels.sum()))
    return np.asarray(pixels + 5 * random.standard_normal(pixels.shape, np.float32))


def _shift(pixels: Floats) -> Floats:
    down, across = (max(1, round(0.04 * length)) for length in pixels.shape[:2])
    return np.pad(pixels, ((down, 0), (across, 0), (0, 0)), "reflect")[:-down, :-across]


def _zoom(pixels: Floats) -> Floats:
    height, width = pixels.shape[:2]
    box = (0.05 * width, 0.05 * height, 0.95 * width, 0.95 * height)
    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, 2, 0))
    return np.dstack(
        [
            np.asarray(plane.resize((width, height), Image.Resampling.LANCZOS, box))
            for plane in planes
        ]
    )


def _times(*factors: float) -> Callable[[Floats], Floats]:
    return lambda pixels: pixels * np.array(factors, np.float32)


# By the words that follow "under".
CORRUPTIONS: dict[str, Callable[[Floats], Floats]] = {
    "slight blur": _blur,
    "JPEG compression": _jpeg,
    "slight noise": _noise,
    "15% less light": _times(0.85),
    "15% more light": _times(1.15),
    "a warm colour cast": _times(1.05, 1, 0.95),
    "a cool colour cast": _times(0.95, 1, 1.05),
    "a 4% shift": _shift,
    "a 10% zoom": _zoom,
}


# Where the changed picture lies on the original, for the changes that move things.
VIEWS = {"a 4% shift": Box(-0.04, -0.04, 0.96, 0.96), "a 10% zoom": Box(0.05, 0.05, 0.95, 0.95)}


def corruptions_for(channels: int) -> list[str]:
    return [name for name in CORRUPTIONS if channels == 3 or "colour" not in name]


def corrupted(pixels: Floats, name: str) -> Floats:
    return np.clip(CORRUPTIONS[name](pixels), 0, 255)


SAMPLE, PILOT, LEAST_PICTURES = 280, 80, 40
FINALISTS, EXAMPLES = 3, 3
LEAST_LOSS, GRAVE_LOSS = 0.1, 0.25
LEAST_IN_CLASS = 5
DEVIATIONS = 2  # of a forecast


class RobustnessRow(TypedDict):
    change: str
    pictures: int
    before: float
    after: float
    confirmed: bool


def run(context: Context) -> Finding:
    scored, scale = context.scored, context.scored.sample_scale
    sample = scored.balanced(round(SAMPLE * scale))
    if len(sample) < (least := round(LEAST_PICTURES * max(scale, 0.6))):
        summary = f"It takes {least} different pictures to tell a loss from chance."
        return Finding("not_run", summary, "Add pictures.")
    if scored.weights(sample) @ scored.merits[sample] < 2 * LEAST_LOSS:
        return Finding("not_run", "The model gets too little right to lose any of it.")
    names = corruptions_for(scored.session.model.description.channels)
    rights, shown = _tried(scored, sample, names)
    tried = {
        name: Change.of(scored, sample[: len(now)], scored.merits[sample[: len(now)]], now)
        for name, now in rights.items()
    }
    ranked = sorted(tried, key=lambda name: (name not in shown, -tried[name].loss))
    confirmed = [name for name in ranked if name in shown and tried[name].loss >= LEAST_LOSS]
    rows: list[RobustnessRow] = [
        {
            "change": name,
            "pictures": len(rights[name]),
            "before": tried[name].control,
            "after": tried[name].after,
            "confirmed": name in confirmed,
        }
        for name in ranked
    ]
    measure, fields = scored.merit_name, {"robustness": rows}
    grid = Grid(
        capital(measure),
        ["Under", "Pictures", "As they are", "Changed"],
        [(row["change"], row["pictures"], row["before"], row["after"]) for row in rows],
        "Each change was tried until more pictures would not have altered its outcome.",
    )
    if not confirmed:
        summary = (
            f"None of {len(names)} mild changes of blur, JPEG, noise, light, shift or scale was "
            f"shown to cost {100 * LEAST_LOSS:.0f} points."
        )
        return Finding("clear", summary, fields=fields, exhibits=[grid])

    worst, *others = confirmed
    change, seen = tried[worst], sample[: len(rights[worst])]
    lost = [
        row for row, right in zip(seen, rights[worst], strict=True) if scored.merits[row] > right
    ]
    summary = f"Under {worst}, {measure} falls from {change.control:.0%} to {change.after:.0%}."
    if isinstance(scored, ClassEvaluation):
        summary += _first_to_go(scored, seen, rights[worst])
    if others:
        also = " and ".join(
            f"from {tried[name].control:.0%} to {tried[name].after:.0%} under {name}"
            for name in others[: FINALISTS - 1]
        )
        summary += f" It also falls {also}."
    thumbnails = []
    for row in lost[:EXAMPLES]:
        photos = [photo := scored.photo(row), _changed(photo, worst)]
        captions = zip([scored.caption(row), "Changed"], scored.run(photos), photos, strict=True)
        thumbnails += [
            Thumbnail(exhibits.as_shown(x.pixels), f"{caption}: {scored.answer_text(output)}")
            for caption, output, x in captions
        ]
    return Finding(
        "problem" if change.loss >= _grave_loss(scored, sample) else "caution",
        summary,
        "Add such changes to the training's augmentation, unless they cannot happen in use.",
        fields,
        {scored.images[row]: f"its answer changes under {worst}" for row in lost},
        [grid, Strip(f"Under {worst}", thumbnails, in_pairs=True)],
    )


def _changed(photo: Photo, name: str) -> Photo:
    seen = Placement.over(VIEWS[name]).inside(photo.seen) if name in VIEWS else photo.seen
    return replace(photo, levels=corrupted(photo.pixels, name), seen=seen)


def _grave_loss(scored: Evaluation, sample: list[int]) -> float:
    before = float(scored.weights(sample) @ scored.merits[sample])
    return max(GRAVE_LOSS, (before - scored.chance) / 2)


def _tried(
    scored: Evaluation, sample: list[int], names: Sequence[str]
) -> tuple[dict[str, Floats], set[str]]:
    """Returns each change's merits on the pictures that it took, and those that harm beyond chance.

    The level is shared among all of the changes, so choosing the worst few biases no test.
    """
    before, weights, shown = scored.merits[sample], scored.weights(sample), set[str]()
    pilot = min(round(PILOT * scored.sample_scale), len(sample) * 2 // 5)
    grave, level = _grave_loss(scored, sample), SIGNIFICANCE / len(names)

    def merits(row: int, left: Sequence[str]) -> Floats:
        photo = scored.photo(row)
        outputs = scored.run([_changed(photo, name) for name in left])
        return scored.merits_of(outputs, [row] * len(left))

    def unsettled(so_far: dict[str, Floats]) -> list[str]:
        left = {}
        for name, now in so_far.items():
            gaps = before[: len(now)] - now
            low, high = forecast(gaps, weights, DEVIATIONS)
            is_decided = low >= grave or (low >= LEAST_LOSS and high < grave)
            # Each of the two tests has half of the level, since McNemar's is two-sided.
            if (is_decided and wald_p_value(gaps) < level / 2) or (
                len(now) == len(sample) and mcnemar(before, now) < level
            ):
                shown.add(name)
            elif high >= LEAST_LOSS:
                left[name] = low + high
        ranked = sorted(left, key=left.__getitem__, reverse=True)
        return ranked[: max(FINALISTS - len(shown), 1)] if len(now) >= pilot else ranked

    label = "trying mild changes"
    return until_settled(scored.session, label, names, sample, merits, unsettled), shown


def _first_to_go(scored: ClassEvaluation, rows: list[int], right: Floats) -> str:
    """A sentence on the class that loses most, of those with enough pictures to tell."""
    members = scored.truth[rows]
    counts = np.maximum(members.sum(0), 1)
    before, after = (mask.astype(float) @ members / counts for mask in (scored.right[rows], right))
    losses = np.where(counts >= LEAST_IN_CLASS, before - after, 0)
    if losses[index := int(losses.argmax())] <= 0:
        return ""
    return f" {scored.names[index]} goes first, from {before[index]:.0%} to {after[index]:.0%}."
