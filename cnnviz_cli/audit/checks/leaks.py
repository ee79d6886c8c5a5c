"""`leaks`: which held-out pictures are copies of training pictures?"""

from dataclasses import replace

import numpy as np

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.checks.duplicates import labels_differ
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.copies.search import figures, reach, search
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.exhibits import Strip, caption
from cnnviz_cli.store.scores import Computed, PictureCache
from cnnviz_cli.support.text import counted, joined_by_and

MOST_SHOWN, MOST_NAMED = 12, 3
REMEDY = (
    "Split again with `cnnviz split`, which keeps all copies of a picture on one side, and retrain."
)


def run(context: Context) -> Finding:
    scored, cache = context.scored, context.cache
    if not context.training:
        return Finding("not_run", "It needs the training pictures.", trials.GIVE_TRAINING)
    held_out, training = cache.thumbnails(scored.images), cache.thumbnails(context.training)
    unread = [*held_out.problems, *training.problems, *context.lost_training]
    cause = f"{unread[0].image.public_name}: {unread[0].message}" if unread else ""
    if not training.images:
        summary = f"No training picture could be read. {cause}"
        return Finding("not_run", summary, "Check --train.")

    originals = _originals(cache, held_out, training)
    is_leak = np.array([image in originals for image in scored.images])
    without = scored.subset(np.flatnonzero(~is_leak).tolist()).figure
    truths = context.with_training.truths if originals else {}
    leaks = [{"image": image, "copy_of": original} for image, original in originals.items()]
    relabelled = [x for x, y in originals.items() if labels_differ([truths.get(x), truths.get(y)])]
    fields = {
        "leaks": leaks,
        f"{scored.measure.key}_without_leaks": without,
        "leaks_with_another_label": relabelled,
    }
    gap = f" {counted(len(unread), 'picture')} could not be read, such as {cause}" if unread else ""
    if not originals:
        summary = (
            f"None of the {counted(len(held_out.images), 'picture')} was found among the "
            f"{len(training.images):,} for training{reach(cache, held_out.images)}"
        )
        if unread:
            return Finding("caution", summary + gap, "Mend or remove those, and run again.", fields)
        return Finding("clear", summary, fields=fields)

    what = (
        "is a copy of a training picture" if len(leaks) == 1 else "are copies of training pictures"
    )
    summary = f"{len(leaks):,} of the {counted(len(is_leak), 'picture')} {what}."
    sides = trials.by_class(scored, is_leak, ("copies", "the others"))
    summary += sides.text
    flagged = {image: f"a copy of {other.public_name}" for image, other in originals.items()}
    exhibits = [*sides.exhibits, _strip(cache, originals)]
    if relabelled:
        named = joined_by_and([caption(image) for image in relabelled[:MOST_NAMED]])
        summary += (
            f" {len(relabelled):,} of the copies had another label in training"
            f"{', such as' if relabelled[MOST_NAMED:] else ':'} {named}."
        )
        flagged |= {image: f"{flagged[image]}, which has another label" for image in relabelled}
        pairs = _strip(cache, {image: originals[image] for image in relabelled})
        exhibits.append(replace(pairs, title="Copies with another label in training"))
    return Finding("problem", summary + gap, REMEDY, fields, flagged, exhibits)


def _originals(
    cache: PictureCache, held_out: Computed, training: Computed
) -> dict[InputFile, InputFile]:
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


def _strip(cache: PictureCache, originals: dict[InputFile, InputFile]) -> Strip:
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
    return Strip(
        "Each picture beside its training copy", figures(cache, shown), note, in_pairs=True
    )
