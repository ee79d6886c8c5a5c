"""`background`: does the answer follow the background?

Each picture gets the background of another class, and as a control one of its own class's. Both
are cut in the same way, so the seams cannot explain a difference.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.regions import as_bytes, shrunk
from cnnviz_cli.audit.trials import Change
from cnnviz_cli.images.geometry import within
from cnnviz_cli.render.exhibits import Exhibit, Grid, Strip
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, paired_p_value

SIDE = 96
EDGE_SHARE = 1 / 32  # of each side, whose colours are the background's
SAME_COLOUR = 4  # a Mahalanobis distance
NOISE = 2.5  # levels in 255
PLAIN_EDGE = (6, 8, 60)  # deviations of the edge's colours: shade may vary, and hue hardly
PLAIN_MARGIN = 40  # levels in 255 by which a subject differs from a plain margin


def trimmed(picture: Image.Image) -> Image.Image:
    """Crop away a plain margin around the largest thing in the picture, as in a scan."""
    size = Size(*picture.size)
    small = within(size, SIDE)
    grey = np.asarray(picture.resize(small.plane, Image.Resampling.BOX).convert("L"), np.float32)
    margin = np.median(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    differs = scipy.ndimage.binary_opening(np.abs(grey - margin) > PLAIN_MARGIN)
    labels, count = scipy.ndimage.label(differs)
    if not count:
        return picture
    largest = labels == np.bincount(labels.ravel())[1:].argmax() + 1
    return picture.crop(regions.bounds(largest).rescaled(small, size).pixels_within(size))


def subject_of(pixels: Bytes) -> Mask | None:
    """Return the subject of a studio picture or a scan, or None where that cannot be trusted.

    The background is whatever has the edge's colours and is joined to the edge. On an ordinary
    photo that would swallow the subject, so the edge must be plain, and the rest one thing.
    """
    small = scipy.ndimage.uniform_filter(shrunk(pixels), (3, 3, 1))
    rim = frame(small.shape[:2], EDGE_SHARE)
    colours = small[rim]
    typical = np.abs(colours - np.median(colours, axis=0)).sum(1)
    kept = typical <= np.quantile(typical, 0.75)
    for _ in range(3):  # a subject that touches the edge must not widen the edge's colours
        distance, covariance = _distance(small, colours[kept])
        kept = distance[rim] < SAME_COLOUR
    background = regions.connected(distance < SAME_COLOUR, rim)
    subject = scipy.ndimage.binary_fill_holes(
        regions.closed(scipy.ndimage.binary_opening(~background), 2)
    )
    labels, count = scipy.ndimage.label(subject)
    if not count:
        return None
    is_plain = kept.mean() > 0.8 and (np.sqrt(np.linalg.eigvalsh(covariance)) < PLAIN_EDGE).all()
    is_one_thing = np.bincount(labels.ravel())[1:].max() > 0.85 * subject.sum()
    is_distinct = np.median(distance[subject]) > 1.5 * SAME_COLOUR
    if not (is_plain and is_one_thing and is_distinct and subject.mean() > 0.05):
        return None
    if (subject := regions.dilated(subject, 1)).mean() > 0.9:
        return None
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(Image.fromarray(subject).resize(size, Image.Resampling.NEAREST))


def _distance(pixels: Floats, colours: Floats) -> tuple[Floats, Floats]:
    """Each pixel's Mahalanobis distance from a list of colours, and the colours' covariance."""
    covariance = np.cov(colours.T) + NOISE**2 * np.eye(colours.shape[1])
    whitening = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    gaps = (pixels - colours.mean(0)) @ whitening
    return np.sqrt(np.einsum("...c,...c", gaps, gaps)), covariance


def opacity(pixels: Bytes, subject: Mask) -> Floats:
    """The subject from 0 to 1, without the rim of background that its coarse mask includes."""
    smooth = scipy.ndimage.uniform_filter(pixels.astype(np.float32), (3, 3, 1))
    differs = _distance(smooth, smooth[~subject][::7])[0] > SAME_COLOUR
    core = ~regions.dilated(~subject, max(1, 3 * max(subject.shape) // SIDE))
    return np.asarray(
        scipy.ndimage.uniform_filter((core | subject & differs).astype(np.float32), 3)
    )


def frame(shape: tuple[int, ...], share: float) -> Mask:
    """The outer `share` of each side."""
    down, across = (max(1, round(length * share)) for length in shape[:2])
    mask = np.ones(shape[:2], bool)
    mask[down:-down, across:-across] = False
    return mask


def without_subject(pixels: Bytes, subject: Mask) -> Bytes:
    """The background alone, mirrored inwards over the subject."""
    nearest = scipy.ndimage.distance_transform_edt(
        subject, return_distances=False, return_indices=True
    )
    last = np.reshape(subject.shape, (2, 1, 1)) - 1
    mirrored = last - np.abs(last - np.abs(2 * nearest - np.indices(subject.shape)))
    mirrored = mirrored.clip(0, last)
    rows, columns = np.where(subject[mirrored[0], mirrored[1]], nearest, mirrored)
    return np.asarray(pixels[rows, columns])


def composite(pixels: Bytes, kept: Floats | Mask, backdrop: Bytes | int) -> Floats:
    share = kept.astype(np.float32)[..., None]
    return np.asarray(share * pixels + (1 - share) * backdrop, np.float32)


def mottled(like: Bytes, seed: int) -> Bytes:
    """Soft blotches of random greys and colours. `augment` never uses them, so they are a test."""
    random = np.random.default_rng(seed)
    cells = random.integers(40, 216, (8, 8, 1)) + random.integers(-30, 31, (8, 8, 3))
    picture = Image.fromarray(cells.astype(np.uint8)).resize(like.shape[1::-1])
    return np.asarray(picture)[..., : like.shape[2]]


SAMPLE, FRAME_SAMPLE, PLAIN_SAMPLE, LEAST_PICTURES = 450, 120, 60, 40
TRUSTED_SHARE = 0.6  # of the pictures must have a mask, or none of the masks is trusted
FRAME = 1 / 12
LEAST_LOSS, LEAST_FRAME_LOSS, LEAST_PLAIN_LOSS = 0.03, 0.1, 0.2
PLAIN = {"black": 0, "grey": 128, "white": 255}
EXAMPLES = 3
UNTAUGHT = "mottled"
ADVICE = "Photograph every class against the same backgrounds, or retrain with `cnnviz augment`."


class BackgroundRecord(TypedDict):
    swapped: str
    pictures: int
    own_class: float
    other_class: float
    p_value: float
    plain: dict[str, float]
    before: float | None  # on the pictures of `plain`, as they are
    matters: bool


@dataclass(frozen=True)
class Swap:
    """The pictures of an experiment, with the part of each to keep and what it gives to others."""

    pixels: Mapping[int, Bytes]
    kept: Mapping[int, Floats | Mask]
    backdrops: Mapping[int, Bytes]
    donors: Mapping[int, tuple[int, int]]

    def on(self, row: int, backdrop: Bytes | int) -> Floats:
        return composite(self.pixels[row], self.kept[row], backdrop)

    def variants(self, row: int) -> list[Floats]:
        return [self.on(row, self.backdrops[donor]) for donor in self.donors[row]]


def run(context: Context) -> Finding:
    scored = context.classified
    swap, is_masked = _prepared(scored)
    if len(swap.donors) < LEAST_PICTURES:
        summary = f"It takes {LEAST_PICTURES} different pictures, from two classes or more."
        return Finding("not_run", summary, "Add pictures.")
    sample, least = list(swap.donors), LEAST_LOSS if is_masked else LEAST_FRAME_LOSS

    def losses(logits: Floats) -> Floats:
        own, other = (scored.right_with(variant, sample[: len(variant)]) for variant in logits)
        return np.asarray(own.astype(float) - other)

    logits = trials.logits_while_hopeful(
        scored, "swapping backgrounds", sample, swap.variants, losses, scored.weights(sample), least
    )
    rows = sample[: logits.shape[1]]
    own, other = (scored.right_with(variant, rows) for variant in logits)
    # The probabilities show an effect on fewer pictures than the answers alone would need.
    sureness = _sureness(scored, rows, logits)
    change = replace(Change.of(scored, rows, own, other), p_value=paired_p_value(*sureness))
    # Each half of the sample must show it, so that one confirms the other.
    follows = all(paired_p_value(*sureness[:, half::2]) < 4 * SIGNIFICANCE for half in (0, 1))
    follows &= change.p_value < SIGNIFICANCE / 5
    follows &= change.loss >= least and rows == sample
    plain = _on_plain(scored, swap, sample[:PLAIN_SAMPLE]) if is_masked else {}
    part, measure = "background" if is_masked else "outer frame", scored.merit_name
    numbers = (
        f"with another class's {part}, {measure} is {change.after:.0%}, against "
        f"{change.control:.0%} with its own class's."
    )
    worst = min(plain, key=lambda colour: plain[colour].after, default="")
    harmed = (
        worst and plain[worst].loss >= LEAST_PLAIN_LOSS and plain[worst].p_value < SIGNIFICANCE / 4
    )
    record: BackgroundRecord = {
        "swapped": part,
        "pictures": len(rows),
        "own_class": change.control,
        "other_class": change.after,
        "p_value": change.p_value,
        "plain": {colour: on_it.after for colour, on_it in plain.items()},
        "before": plain[worst].control if plain else None,
        "matters": bool(follows or harmed),
    }
    turned = [row for row, a, b in zip(rows, own, other, strict=True) if a and not b]
    shares = {f"Its own class's {part}": change.control, f"Another class's {part}": change.after}
    if plain:
        shares[f"Their own, on {len(sample[:PLAIN_SAMPLE])} of them"] = plain[worst].control
    shares |= {f"{colour.capitalize()}, on those": on_it.after for colour, on_it in plain.items()}
    table = list(shares.items())
    note = "`cnnviz augment` never teaches a mottled background." if plain else ""
    grid = Grid(f"On {len(rows)} pictures", ["With", measure.capitalize()], table, note)
    shown = turned[:EXAMPLES] if follows else rows[:1]
    exhibits: list[Exhibit] = [
        grid,
        *(_strip(scored, swap, row, worst if harmed else "") for row in shown),
    ]
    fields = {"background": record}
    if not follows:
        start = "The answer was not seen to follow the background"
        if not is_masked:
            start = (
                "No subject could be cut out, so only the edges were tried, with no clear effect"
            )
        if not harmed:
            return Finding("clear", f"{start}: {numbers}", "", fields, {}, exhibits)
        advice = "Use it only on backgrounds like these, or retrain with `cnnviz augment`."
        summary = (
            f"On a {worst} background, {measure} falls from {plain[worst].control:.0%} to "
            f"{plain[worst].after:.0%}. Another class's background was not seen to mislead it."
        )
        return Finding("caution", summary, advice, fields, {}, exhibits)
    flagged = {scored.images[row]: f"its answer follows the {part}" for row in turned}
    if not is_masked and any(study.marks for study in context.studies):
        summary = f"The edges sway the answer, perhaps only through the mark: {numbers}"
        advice = "Deal with the mark, and audit again."
        return Finding("caution", summary, advice, fields, flagged, exhibits)
    if is_masked or _outweighs_the_centre(scored, swap, rows, change):
        summary = f"The answer follows the background: {numbers}"
        if harmed:
            summary += (
                f" On {worst} it falls from {plain[worst].control:.0%} to {plain[worst].after:.0%}."
            )
        return Finding("problem", summary, ADVICE, fields, flagged, exhibits)
    summary = f"The edges sway the answer, though no more than the centre does: {numbers}"
    advice = f"That is natural if the subject fills the picture. If not: {ADVICE}"
    return Finding("caution", summary, advice, fields, flagged, exhibits)


def _prepared(scored: ClassEvaluation) -> tuple[Swap, bool]:
    """Cut out the subjects if most pictures allow it. Otherwise swap only the outer frame."""

    cuts: dict[int, tuple[Bytes, Floats | None, Bytes]] = {}

    def cut(row: int) -> tuple[Bytes, Floats | None, Bytes]:
        pixels = as_bytes(scored.photo(row).pixels)
        if (subject := subject_of(pixels)) is None:
            return pixels, None, pixels
        return pixels, opacity(pixels, subject), without_subject(pixels, subject)

    for count in (FRAME_SAMPLE, SAMPLE):  # most sets of photos need no more than the first
        rows = scored.balanced(count, trials.TOGETHER)
        new = [row for row in rows if row not in cuts]
        cuts |= zip(new, scored.session.map("cutting out", cut, new, len(new)), strict=True)
        if sum(cuts[row][1] is not None for row in rows) < TRUSTED_SHARE * len(rows):
            break
    pixels = {row: cuts[row][0] for row in rows}
    subjects = {row: subject for row, (_, subject, _) in cuts.items() if subject is not None}
    if len(subjects) >= TRUSTED_SHARE * len(rows):
        backdrops = {row: cuts[row][2] for row in subjects}
        return Swap(pixels, subjects, backdrops, trials.donors(scored, list(subjects))), True
    inside = dict.fromkeys(rows, ~frame(pixels[rows[0]].shape, FRAME))
    return Swap(
        pixels,
        inside,
        pixels,
        trials.donors(scored, scored.balanced(FRAME_SAMPLE, trials.TOGETHER)),
    ), False


def _sureness(scored: ClassEvaluation, rows: Sequence[int], logits: Floats) -> Floats:
    """From 0 to 1, how clearly the true labels beat the others, as variants × rows."""
    truth = scored.truth[list(rows)]
    weakest = np.where(truth, logits, np.inf).min(2)
    rival = np.where(truth | ~scored.known[list(rows)], -np.inf, logits).max(2)
    margin = np.minimum(weakest, -rival) if scored.kind == "multilabel" else weakest - rival
    return np.asarray(scipy.special.expit(margin))


def _right(
    scored: ClassEvaluation, rows: Sequence[int], variants: Callable[[int], Sequence[Floats]]
) -> list[Mask]:
    logits = trials.logits_under(scored, "swapping backgrounds", rows, variants)
    return [scored.right_with(variant, rows) for variant in logits]


def _on(swap: Swap, row: int, name: str) -> Floats:
    return swap.on(row, PLAIN[name] if name in PLAIN else mottled(swap.pixels[row], row))


def _on_plain(scored: ClassEvaluation, swap: Swap, rows: Sequence[int]) -> dict[str, Change]:
    names = [*PLAIN, UNTAUGHT]
    rights = _right(scored, rows, lambda row: [_on(swap, row, name) for name in names])
    before = scored.right[list(rows)]
    pairs = zip(names, rights, strict=True)
    return {colour: Change.of(scored, rows, before, right) for colour, right in pairs}


def _outweighs_the_centre(
    scored: ClassEvaluation, swap: Swap, rows: Sequence[int], edge: Change
) -> bool:
    """Where the subject fills the picture, any patch as large as the frame sways the answer."""
    side = (1 - (1 - 2 * FRAME) ** 2) ** 0.5
    around = dict.fromkeys(rows, frame(swap.pixels[rows[0]].shape, (1 - side) / 2))
    centre = Swap(swap.pixels, around, swap.pixels, swap.donors)
    change = Change.of(scored, rows, *_right(scored, rows, centre.variants))
    return edge.loss >= change.loss + 2 * LEAST_FRAME_LOSS


def _strip(scored: ClassEvaluation, swap: Swap, row: int, plain: str) -> Strip:
    own, other = swap.variants(row)
    thumbnails = [
        trials.thumbnail(scored, swap.pixels[row].astype(np.float32), "As it is"),
        trials.thumbnail(scored, own, "On a background of its own class"),
        trials.thumbnail(
            scored, other, f"On a background of {scored.class_name(swap.donors[row][1])}"
        ),
    ]
    if plain:
        thumbnails.append(trials.thumbnail(scored, _on(swap, row, plain), f"On {plain}"))
    return Strip(scored.caption(row), thumbnails)
