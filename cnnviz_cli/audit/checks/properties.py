"""`properties`: does a picture's size, shape, format or light give its class away?

A giveaway in the data is a caution. It is a problem once the model is shown to follow it.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.checks.background import EDGE_SHARE, frame
from cnnviz_cli.audit.checks.robustness import as_jpeg, blurred
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks.regions import as_bytes, shrunk
from cnnviz_cli.images.decode import open_picture
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.render.exhibits import Exhibit, Grid, Strip
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.classes.measures import Indices, class_ids
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar

MOST_PICTURES, TOGETHER = 2400, 16
GREY = 1  # levels in 255 by which the channels of a grey JPEG differ on average


class Traits(NamedTuple):
    """One picture's properties: three of its file, and the rest of what the model is shown."""

    size: float  # in pixels
    shape: float  # width over height
    format: str
    grey: bool
    brightness: float
    contrast: float
    sharpness: float
    edge_colour: Floats


@dataclass(frozen=True)
class Measured:
    rows: list[int]
    traits: list[Traits]

    def column(self, name: str) -> Floats:
        return np.array([getattr(traits, name) for traits in self.traits])


def measured(context: Context) -> Measured:
    """Measure a sample of the pictures. Call it through `context.once`."""
    scored, rows = context.classified, context.classified.balanced(MOST_PICTURES, TOGETHER)

    def work(row: int) -> Traits:
        photo = scored.photo(row)
        with open_picture(scored.images[row].path, scored.session.value_range) as file:
            kind = format_of(file)
            size = Size(*file.size) if scored.session.model.transform else photo.size
        return traits_of(photo.pixels, size, kind)

    return Measured(rows, list(scored.session.map("measuring", work, rows, len(rows))))


def format_of(file: Image.Image) -> str:
    return "JPEG" if file.format == "MPO" else file.format or "another format"


def traits_of(pixels: Floats, size: Size, kind: str) -> Traits:
    small = shrunk(as_bytes(pixels))
    return Traits(
        size.width * size.height,
        round(size.width / size.height, 2),
        kind,
        bool(np.abs(np.diff(small, axis=2)).mean() < GREY),
        float(small.mean()),
        float(small.std()),
        sharpness(pixels),
        np.median(small[frame(small.shape, EDGE_SHARE)], axis=0),
    )


def sharpness(pixels: Floats) -> float:
    """The finest detail against the coarser, so that light and contrast play little part."""
    plane = pixels[..., pixels.shape[2] // 2]
    slopes = [np.diff(plane, axis=axis) for axis in (0, 1) if plane.shape[axis] > 2]
    bends = sum(np.abs(np.diff(slope, axis=axis)).mean() for axis, slope in enumerate(slopes))
    return float(bends / (sum(np.abs(slope).mean() for slope in slopes) + 1e-3))


FOLDS = 5
MOST_CELLS = 24
# Folds share their training pictures, which can double the variance of a plain sample's.
DEPENDENCE = 2


@dataclass(frozen=True)
class Guess:
    accuracy: float  # the mean of the classes' recalls
    chance: float
    p_value: float

    @property
    def strength(self) -> float:
        """From 0 at chance to 1 where the property alone gives every class."""
        return (self.accuracy - self.chance) / (1 - self.chance)


def cells_of(values: Floats) -> Indices:
    """Group pictures by a number, in quantiles that keep ties together, or by a vector."""
    count = int(np.clip(len(values) ** 0.5, 2, MOST_CELLS))
    if values.ndim == 2:
        return clusters(values, count)
    edges = np.unique(np.quantile(values, np.linspace(0, 1, count + 1), method="nearest"))
    # A value that many pictures share gets a cell to itself.
    common = np.array([edge for edge in edges if (values == edge).mean() > 1 / count])
    return np.asarray(
        np.searchsorted(edges[1:-1], values, "right") + np.searchsorted(common, values)
    )


def clusters(vectors: Floats, count: int) -> Indices:
    """Seeded k-means."""
    count = min(count, len(np.unique(vectors, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # an empty cluster does no harm
        _, labels = scipy.cluster.vq.kmeans2(vectors.astype(float), count, minit="++", seed=0)
    return np.asarray(labels, np.intp)


def guess(cells: Indices, classes: Indices) -> Guess:
    """Give each picture the class that most favours its cell in the other folds.

    Args:
        cells: Each picture's cell, from `cells_of`.
        classes: Each picture's class, numbered from 0 without gaps. The order must be random.
    """
    sizes, folds = np.bincount(classes), np.empty(len(classes), int)
    folds[np.argsort(classes, kind="stable")] = np.arange(len(classes)) % FOLDS
    credit = np.empty(len(classes))
    for fold in range(FOLDS):
        counts, tested = np.zeros((cells.max() + 1, len(sizes))), folds == fold
        np.add.at(counts, (cells[~tested], classes[~tested]), 1)
        shares = counts / np.maximum(counts.sum(0), 1)
        best = np.isclose(shares, shares.max(1, keepdims=True))
        credit[tested] = (best / best.sum(1, keepdims=True))[cells[tested], classes[tested]]
    accuracy, chance = float(np.mean(np.bincount(classes, credit) / sizes)), 1 / len(sizes)
    spread = np.sqrt(DEPENDENCE * chance * (1 - chance) * (1 / sizes).sum()) / len(sizes)
    return Guess(accuracy, chance, float(scipy.special.ndtr((chance - accuracy) / spread)))


LEAST_IN_CLASS, SAMPLE, MOST_TRIED = 15, 120, 4
LEAST_STRENGTH, LEAST_FOR_ONE_CLASS, LEAST_EFFECT = 0.3, 0.8, 0.15
LEAST_HINT, ONE_SOURCE = 0.15, 0.9
WORKING_SIDE = 1024
COLLECT_ALIKE = "Unless that is what defines the classes, collect every class in the same way."
Refit = Callable[[Image.Image], Floats]


def _with_size(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    factor = math.sqrt(donor.size / own.size)
    if factor >= 1:  # enlarging adds no detail
        return photo.pixels
    return refit(photo.shrunk(max(2, round(max(photo.size) * factor))))


def _with_shape(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    """The picture is padded with its own edge, so that nothing in it is lost."""
    values = np.asarray(photo.shrunk(WORKING_SIDE))
    (height, width), wanted = values.shape[:2], float(np.clip(donor.shape, 0.25, 4))
    down, across = (
        max(0, round(n / 2)) for n in (width / wanted - height, height * wanted - width)
    )
    padding = [(down, down), (across, across), (0, 0)][: values.ndim]
    return refit(Image.fromarray(np.pad(values, padding, "edge")))


def _with_format(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    if donor.format != "JPEG" or own.format == "JPEG":
        return photo.pixels
    values = np.asarray(photo.shrunk(WORKING_SIDE).convert("RGB"), np.float32)
    return refit(Image.fromarray(as_jpeg(values, 75).astype(np.uint8)))


def _with_greyness(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    return refit(photo.picture.convert("L").convert("RGB")) if donor.grey else photo.pixels


def _with_brightness(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    return np.asarray(photo.pixels * ((donor.brightness + 1) / (own.brightness + 1))).clip(0, 255)


def _with_sharpness(photo: Photo, own: Traits, donor: Traits, refit: Refit) -> Floats:
    pixels = photo.pixels
    for sigma in (0.4, 0.55, 0.75, 1, 1.5, 2.5):
        if sharpness(pixels) <= donor.sharpness:
            break
        pixels = blurred(photo.pixels, sigma)
    return pixels


@dataclass(frozen=True)
class Property:
    name: str
    trait: str
    transfer: Callable[[Photo, Traits, Traits, Refit], Floats] | None  # gives it the donor's
    of_file: bool = False  # it says nothing of the scene, so even one class's is a giveaway


PROPERTIES = [
    Property("size", "size", _with_size, of_file=True),
    Property("shape", "shape", _with_shape, of_file=True),
    Property("format", "format", _with_format, of_file=True),
    Property("greyness", "grey", _with_greyness, of_file=True),
    Property("brightness", "brightness", _with_brightness),
    Property("sharpness", "sharpness", _with_sharpness),
    Property("edge colour", "edge_colour", None),  # `background` makes that experiment
]


class Following(TypedDict):
    """The share of pictures given the donor's class, with that class's property and their own."""

    after: float
    control: float
    pictures: int
    followed: bool


class PropertyRow(TypedDict):
    property: str
    gives_away: str | None  # "the class", or one class's name
    accuracy: float
    chance: float
    experiment: Following | None


def run(context: Context) -> Finding:
    scored = context.classified
    every = context.once(measured)
    ids = class_ids(scored.truth[every.rows])
    large = np.flatnonzero(np.bincount(ids)[ids] >= LEAST_IN_CLASS)
    if len(set(ids[large])) < 2:
        summary = f"It takes two classes with {LEAST_IN_CLASS} different pictures each."
        return Finding("not_run", summary, "Add pictures.")
    sample = Measured([every.rows[at] for at in large], [every.traits[at] for at in large])
    classes = class_ids(scored.truth[sample.rows])
    guesses = {prop: _giveaway(scored, sample, classes, prop) for prop in PROPERTIES}
    ranked = sorted(PROPERTIES, key=lambda prop: -guesses[prop][1].strength)
    to_try = [prop for prop in ranked if guesses[prop][0] and prop.transfer][:MOST_TRIED]
    tried = {
        prop: _experiment(scored, sample, prop, guesses[prop][0], len(to_try)) for prop in to_try
    }
    rows: list[PropertyRow] = [
        {
            "property": prop.name,
            "gives_away": guesses[prop][0],
            "accuracy": guesses[prop][1].accuracy,
            "chance": guesses[prop][1].chance,
            "experiment": tried[prop][0] if prop in tried else None,
        }
        for prop in ranked
    ]
    exhibits: list[Exhibit] = [_grid(rows, len(sample.rows))]
    exhibits += [strip for _, _, strip in tried.values() if strip]
    found, fields = [row for row in rows if row["gives_away"]], {"properties": rows}
    if not found:
        best = guesses[ranked[0]][1]
        figure = (
            f"{ranked[0].name} alone gives {best.accuracy:.0%}, where chance is {best.chance:.0%}"
        )
        if best.strength >= LEAST_HINT and best.p_value < SIGNIFICANCE / len(PROPERTIES):
            summary = (
                f"A property hints at the class: {figure}. That is too weak to try on the model."
            )
            return Finding("caution", summary, COLLECT_ALIKE, fields, exhibits=exhibits)
        names = ", ".join(prop.name for prop in PROPERTIES)
        summary = f"None of {names} was shown to give the class away."
        if best.strength >= LEAST_HINT:
            summary += f" The best guess may be luck: {figure}."
        return Finding("clear", summary, fields=fields, exhibits=exhibits)
    flagged = {
        scored.images[row]: f"its answer follows its {prop.name}"
        for prop, (_, turned, _) in tried.items()
        for row in turned
    }
    summary, advice = _summary(found), COLLECT_ALIKE
    of_files = [
        row for prop, row in zip(ranked, rows, strict=True) if prop.of_file and row["gives_away"]
    ]
    if of_files and (len(found) > 1 or of_files[0]["accuracy"] >= ONE_SOURCE):
        summary += (
            " The classes seem to come from different sources, and a model can learn the source."
        )
    if flagged:
        advice += " `cnnviz augment` evens out what it can."
    return Finding("problem" if flagged else "caution", summary, advice, fields, flagged, exhibits)


def _giveaway(
    scored: ClassEvaluation, sample: Measured, classes: Indices, prop: Property
) -> tuple[str | None, Guess]:
    """What the property gives away, if anything, and how well."""
    values = sample.column(prop.trait)
    cells = (
        cells_of(values) if values.dtype.kind in "fi" else np.unique(values, return_inverse=True)[1]
    )
    overall, alpha = guess(cells, classes), SIGNIFICANCE / len(PROPERTIES) / 2
    if overall.strength >= LEAST_STRENGTH and overall.p_value < alpha:
        return "the class", overall
    count = classes.max() + 1
    if prop.of_file and count > 2:
        each = [guess(cells, (classes == number).astype(np.intp)) for number in range(count)]
        best = max(range(count), key=lambda number: each[number].strength)
        if each[best].strength >= LEAST_FOR_ONE_CLASS and each[best].p_value < alpha / count:
            return scored.class_name(sample.rows[np.argmax(classes == best)]), each[best]
    return None, overall


def _experiment(
    scored: ClassEvaluation, sample: Measured, prop: Property, gives_away: str | None, among: int
) -> tuple[Following, list[int], Strip | None]:
    """Give each picture another class's property, and see whether it is given that class too."""
    traits = dict(zip(sample.rows, sample.traits, strict=True))
    pairs = trials.donors(
        scored, [row for row in scored.balanced(SAMPLE, trials.TOGETHER) if row in traits]
    )
    if givers := [row for row in sample.rows if scored.class_name(row) == gives_away]:
        rest = [row for row in pairs if row not in givers]
        pairs = {row: (pairs[row][0], givers[n % len(givers)]) for n, row in enumerate(rest)}
    # The photo has been through the user's transform already.
    session, rows = scored.session.with_choices(transform=None), list(pairs)
    if not rows:
        return {"after": 0, "control": 0, "pictures": 0, "followed": False}, [], None

    def variants(row: int) -> list[Floats]:
        assert prop.transfer
        photo = scored.photo(row)
        return [
            prop.transfer(photo, traits[row], traits[donor], lambda p: session.fitted(p).pixels)
            for donor in pairs[row]
        ]

    def given(logits: Floats) -> list[Mask]:
        theirs = [pairs[row][1] for row in rows[: logits.shape[1]]]
        return [scored.right_with(own, theirs) for own in logits]

    def gains(logits: Floats) -> Floats:
        control, after = given(logits)
        return np.asarray(after.astype(float) - control)

    label, evenly = f"changing the {prop.name}", np.full(len(rows), 1 / len(rows))
    control, after = given(
        trials.logits_while_hopeful(scored, label, rows, variants, gains, evenly, LEAST_EFFECT)
    )
    followed = bool(
        len(after) == len(rows)
        and after.mean() - control.mean() >= LEAST_EFFECT
        and mcnemar(after, control) < SIGNIFICANCE / 4 / among
    )
    result: Following = {
        "after": float(after.mean()),
        "control": float(control.mean()),
        "pictures": len(after),
        "followed": followed,
    }
    if not followed:
        return result, [], None
    turned, thumbnails = (
        [row for row, a, c in zip(rows, after, control, strict=True) if a and not c],
        [],
    )
    for row in turned[:3]:
        caption = f"With the {prop.name} of {scored.class_name(pairs[row][1])}"
        thumbnails.append(trials.thumbnail(scored, scored.photo(row).pixels, scored.caption(row)))
        thumbnails.append(trials.thumbnail(scored, variants(row)[1], caption))
    return result, turned, Strip(f"With another class's {prop.name}", thumbnails, in_pairs=True)


def _summary(found: Sequence[PropertyRow]) -> str:
    def figure(row: PropertyRow) -> str:
        alone = "" if row["gives_away"] == "the class" else f" for {row['gives_away']} or not"
        return f"{row['property']} ({row['accuracy']:.0%} right{alone})"

    chance = next(
        (f"; chance is {r['chance']:.0%}" for r in found if r["gives_away"] == "the class"), ""
    )
    text = f"The class can be guessed from nothing but {' or '.join(map(figure, found))}{chance}."
    tried = {row["property"]: row["experiment"] for row in found if row["experiment"]}
    if followed := [name for name, result in tried.items() if result["followed"]]:
        result = tried[followed[0]]
        return (
            f"{text} The model follows {' and '.join(followed)}: with another class's "
            f"{followed[0]}, {result['after']:.0%} of pictures get that class, against "
            f"{result['control']:.0%}."
        )
    return (
        f"{text} Changing {' or '.join(tried)} gave no sign that the model follows it."
        if tried
        else text
    )


def _grid(rows: Sequence[PropertyRow], pictures: int) -> Grid:
    def outcome(row: PropertyRow) -> str:
        if not row["gives_away"]:
            return "no giveaway"
        if not row["experiment"]:
            return "see background" if row["property"] == "edge colour" else "not tried"
        return "yes" if row["experiment"]["followed"] else "no sign of it"

    return Grid(
        "The class, guessed from one property",
        ["Property", "Mean recall", "Chance", "Does the model follow it?"],
        [(row["property"], row["accuracy"], row["chance"], outcome(row)) for row in rows],
        f"In cross-validation over {pictures:,} pictures. The model plays no part in the guess.",
    )
