"""`robustness`: what is left under mild blur, JPEG, noise, light, colour cast, shift and scale?"""

import io
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks.regions import as_bytes
from cnnviz_cli.audit.trials import Change
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.render.exhibits import Grid, Strip
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.tasks.classes.evaluation import Scored
from cnnviz_cli.tasks.statistics import SIGNIFICANCE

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


PROPOSING, CONFIRMING, LEAST_PICTURES = 80, 200, 40
FINALISTS, EXAMPLES = 3, 3
LEAST_LOSS, GRAVE_LOSS = 0.1, 0.25
LEAST_IN_CLASS = 5


class RobustnessRow(TypedDict):
    change: str
    pictures: int
    before: float
    after: float
    confirmed: bool


def run(context: Context) -> Finding:
    scored, nothing = context.scored, {"robustness": list[RobustnessRow]()}
    if scored.kind == "regression":
        return Finding("not_run", trials.NEEDS_CLASSES, fields=nothing)
    sample = scored.balanced(PROPOSING + CONFIRMING)
    if len(sample) < LEAST_PICTURES:
        summary = f"It takes {LEAST_PICTURES} different pictures to tell a loss from chance."
        return Finding("not_run", summary, "Add pictures.", nothing)
    split = min(PROPOSING, len(sample) * 2 // 5)
    first, second = sample[:split], sample[split:]
    names = corruptions_for(scored.session.model.description.channels)
    proposed = _changes(scored, first, _right_under(scored, first, names))
    suspects = sorted(names, key=lambda name: -proposed[name].loss)[:FINALISTS]
    rights = _right_under(
        scored, second, [n for n in suspects if proposed[n].loss > LEAST_LOSS / 3]
    )
    tried = _changes(scored, second, rights)
    confirmed = [
        name
        for name in sorted(tried, key=lambda name: -tried[name].loss)
        if tried[name].loss >= LEAST_LOSS and tried[name].p_value < SIGNIFICANCE / len(tried)
    ]
    rows: list[RobustnessRow] = [
        {
            "change": name,
            "pictures": len(second if name in tried else first),
            "before": change.control,
            "after": change.after,
            "confirmed": name in confirmed,
        }
        for name, change in sorted((proposed | tried).items(), key=lambda pair: -pair[1].loss)
    ]
    measure, fields = trials.measure_name(scored), {"robustness": rows}
    grid = Grid(
        measure.capitalize(),
        ["Under", "Pictures", "As they are", "Changed"],
        [(row["change"], row["pictures"], row["before"], row["after"]) for row in rows],
        "Every change was tried on one part of a sample, and the worst again on the rest.",
    )
    if not confirmed:
        summary = (
            f"None of {len(names)} mild changes of blur, JPEG, noise, light, shift or scale was "
            f"shown to cost {100 * LEAST_LOSS:.0f} points."
        )
        return Finding("clear", summary, fields=fields, exhibits=[grid])

    worst, *others = confirmed
    change = tried[worst]
    lost = [
        row for row, right in zip(second, rights[worst], strict=True) if scored.right[row] > right
    ]
    summary = f"Under {worst}, {measure} falls from {change.control:.0%} to {change.after:.0%}."
    summary += _first_to_go(scored, second, rights[worst])
    if others:
        also = " and ".join(f"to {tried[name].after:.0%} under {name}" for name in others)
        summary += f" It also falls {also}."
    chance = 1 / len(scored.names)
    is_grave = change.loss >= max(GRAVE_LOSS, (change.control - chance) / 2)
    thumbnails = []
    for row in lost[:EXAMPLES]:
        pixels = scored.photo(row).pixels
        thumbnails.append(trials.thumbnail(scored, pixels, scored.caption(row)))
        thumbnails.append(trials.thumbnail(scored, corrupted(pixels, worst), "Changed"))
    return Finding(
        "problem" if is_grave else "caution",
        summary,
        "Add such changes to the training's augmentation, unless they cannot happen in use.",
        fields,
        {scored.images[row]: f"its answer changes under {worst}" for row in lost},
        [grid, Strip(f"Under {worst}", thumbnails)],
    )


def _right_under(scored: Scored, rows: Sequence[int], names: Sequence[str]) -> dict[str, Mask]:
    def variants(row: int) -> list[Floats]:
        pixels = scored.photo(row).pixels
        return [corrupted(pixels, name) for name in names]

    if not names:
        return {}
    logits = trials.logits_under(scored, "trying mild changes", rows, variants)
    return {name: scored.right_with(own, rows) for name, own in zip(names, logits, strict=True)}


def _changes(scored: Scored, rows: list[int], rights: dict[str, Mask]) -> dict[str, Change]:
    return {name: Change.of(scored, rows, scored.right[rows], now) for name, now in rights.items()}


def _first_to_go(scored: Scored, rows: list[int], right: Mask) -> str:
    """A sentence on the class that loses most, of those with enough pictures to tell."""
    members = scored.groups[rows]
    counts = np.maximum(members.sum(0), 1)
    before, after = (mask.astype(float) @ members / counts for mask in (scored.right[rows], right))
    losses = np.where(counts >= LEAST_IN_CLASS, before - after, 0)
    if losses[index := int(losses.argmax())] <= 0:
        return ""
    return f" {scored.names[index]} goes first, from {before[index]:.0%} to {after[index]:.0%}."
