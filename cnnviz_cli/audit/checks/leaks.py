"""`leaks`: which held-out pictures are copies of training pictures?"""

import numpy as np

from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.copies.search import EDITS, figures, fingerprints, search
from cnnviz_cli.images.find import Found
from cnnviz_cli.render.exhibits import Exhibit, Grid, Strip
from cnnviz_cli.store.scores import Computed, PictureCache
from cnnviz_cli.support.text import capital, counted

MOST_SHOWN = 12
REMEDY = (
    "Take them out of one side. Split the original pictures before making edited copies, and keep "
    "all pictures of one subject on one side."
)


def run(context: Context) -> Finding:
    scored, cache = context.scored, context.cache
    if not context.training:
        advice = "Give them with --train DIR, or audit a folder that has train and test splits."
        return Finding("not_run", "It needs the training pictures.", advice)
    held_out, training = fingerprints(cache, scored.images), fingerprints(cache, context.training)
    unread = [*held_out.problems, *training.problems]
    cause = f"{unread[0].image.public_name}: {unread[0].message}" if unread else ""
    if not training.images:
        summary = f"No training picture could be read. {cause}"
        return Finding("not_run", summary, "Check --train.")

    originals = _originals(cache, held_out, training)
    is_leak = np.array([image in originals for image in scored.images])
    measure, parts = (
        scored.measure,
        {"Copies of training pictures": is_leak, "The others": ~is_leak},
    )
    figures_of = {
        name: scored.subset(np.flatnonzero(part).tolist()).figure for name, part in parts.items()
    }
    without = figures_of["The others"]
    leaks = [{"image": image, "copy_of": original} for image, original in originals.items()]
    fields = {"leaks": leaks, f"{measure.key}_without_leaks": without}
    gap = f" {counted(len(unread), 'picture')} could not be read, such as {cause}" if unread else ""
    if not originals:
        summary = (
            f"None of the {counted(len(held_out.images), 'picture')} was found among the "
            f"{len(training.images):,} for training, even {EDITS}."
        )
        if unread:
            return Finding("caution", summary + gap, "Mend or remove those, and run again.", fields)
        return Finding("clear", summary, fields=fields)

    what = (
        "is a copy of a training picture" if len(leaks) == 1 else "are copies of training pictures"
    )
    summary = f"{len(leaks):,} of the {counted(len(is_leak), 'picture')} {what}."
    exhibits: list[Exhibit] = []
    if without is not None:
        summary += (
            f" The {measure.name} is {measure.text(without)} on the others, and "
            f"{measure.text(scored.figure or 0)} on all."
        )
        rows = [
            (name, int(parts[name].sum()), measure.text(x or 0)) for name, x in figures_of.items()
        ]
        exhibits.append(
            Grid("With and without leaks", ["", "Pictures", capital(measure.name)], rows)
        )
    exhibits.append(_strip(cache, originals))
    flagged = {image: f"a copy of {other.public_name}" for image, other in originals.items()}
    return Finding("problem", summary + gap, REMEDY, fields, flagged, exhibits)


def _originals(cache: PictureCache, held_out: Computed, training: Computed) -> dict[Found, Found]:
    """Map each leaked picture to its closest training picture, the closest pairs first."""
    by_digest = dict(zip(reversed(training.digests), reversed(training.images), strict=True))
    originals = {
        image: by_digest[digest]
        for image, digest in zip(held_out.images, held_out.digests, strict=True)
        if digest in by_digest
    }
    for match in search(cache, held_out.values, training.values):
        originals.setdefault(held_out.images[match.query], training.images[match.original])
    return originals


def _strip(cache: PictureCache, originals: dict[Found, Found]) -> Strip:
    pairs = list(originals.items())
    spread = np.linspace(0, len(pairs) - 1, min(len(pairs), MOST_SHOWN)).round().astype(int)
    shown = [
        captioned
        for image, original in (pairs[position] for position in spread)
        for captioned in ((image, "held out"), (original, "trained on"))
    ]
    note = (
        f"{len(spread):,} of {counted(len(pairs), 'pair')}, from the most alike to the least. "
        "The record and the CSV list them all."
    )
    return Strip("Each picture beside its training copy", figures(cache, shown), note)
