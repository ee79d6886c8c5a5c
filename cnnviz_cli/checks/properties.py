"""`properties`: does a picture's size, shape, format or light give its class away?

A giveaway in the data is a caution. It is a problem once the model is shown to follow it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from PIL import Image

from cnnviz_cli.checks import trials
from cnnviz_cli.checks.context import Context
from cnnviz_cli.checks.finding import Finding
from cnnviz_cli.checks.scored import Scored
from cnnviz_cli.checks.traits import Measured, Traits, measured, sharpness
from cnnviz_cli.engine.audit.corruptions import as_jpeg, blurred
from cnnviz_cli.engine.audit.giveaways import Guess, cells_of, guess
from cnnviz_cli.engine.audit.measures import Indices, class_ids
from cnnviz_cli.engine.audit.statistics import SIGNIFICANCE, mcnemar
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.output.audit.exhibits import Exhibit, Grid, Strip
from cnnviz_cli.support.arrays import Floats

LEAST_IN_CLASS, SAMPLE, MOST_TRIED = 15, 120, 4
LEAST_STRENGTH, LEAST_FOR_ONE_CLASS, LEAST_EFFECT = 0.3, 0.8, 0.15
WORKING_SIDE = 1024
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
    """The share of pictures given the donor's class: with its property, and with their own's."""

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
    scored, nothing = context.scored, {"properties": list[PropertyRow]()}
    if scored.truth is None:
        summary = "It needs each picture's true class."
        advice = "" if scored.kind == "regression" else "Give class folders or --truth."
        return Finding("not_run", summary, advice, nothing)
    every = context.once(measured)
    ids = class_ids(scored.truth[every.rows])
    large = np.flatnonzero(np.bincount(ids)[ids] >= LEAST_IN_CLASS)
    if len(set(ids[large])) < 2:
        summary = f"It takes two classes with {LEAST_IN_CLASS} different pictures each."
        return Finding("not_run", summary, "Add pictures.", nothing)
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
        summary = f"None of {', '.join(prop.name for prop in PROPERTIES)} gives the class away."
        return Finding("clear", summary, fields=fields, exhibits=exhibits)
    flagged = {
        scored.images[row]: f"its answer follows its {prop.name}"
        for prop, (_, turned, _) in tried.items()
        for row in turned
    }
    advice = (
        "Unless that is what defines the classes, collect every class in the same way, and retrain."
    )
    summary = _summary(found)
    return Finding("problem" if flagged else "caution", summary, advice, fields, flagged, exhibits)


def _giveaway(
    scored: Scored, sample: Measured, classes: Indices, prop: Property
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
            return trials.class_name(scored, sample.rows[np.argmax(classes == best)]), each[best]
    return None, overall


def _experiment(
    scored: Scored, sample: Measured, prop: Property, gives_away: str | None, among: int
) -> tuple[Following, list[int], Strip | None]:
    """Give each picture another class's property, and see whether it is given that class too."""
    traits = dict(zip(sample.rows, sample.traits, strict=True))
    pairs = trials.donors(
        scored, [row for row in scored.balanced(SAMPLE, trials.TOGETHER) if row in traits]
    )
    if givers := [row for row in sample.rows if trials.class_name(scored, row) == gives_away]:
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

    logits = trials.logits_under(scored, f"changing the {prop.name}", rows, variants)
    control, after = (scored.right_with(own, [pairs[row][1] for row in rows]) for own in logits)
    followed = bool(
        after.mean() - control.mean() >= LEAST_EFFECT
        and mcnemar(after, control) < SIGNIFICANCE / 4 / among
    )
    result: Following = {
        "after": float(after.mean()),
        "control": float(control.mean()),
        "pictures": len(rows),
        "followed": followed,
    }
    if not followed:
        return result, [], None
    turned, thumbnails = (
        [row for row, a, c in zip(rows, after, control, strict=True) if a and not c],
        [],
    )
    for row in turned[:3]:
        caption = f"With the {prop.name} of {trials.class_name(scored, pairs[row][1])}"
        thumbnails.append(trials.thumbnail(scored, scored.photo(row).pixels, scored.caption(row)))
        thumbnails.append(trials.thumbnail(scored, variants(row)[1], caption))
    return result, turned, Strip(f"With another class's {prop.name}", thumbnails)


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
