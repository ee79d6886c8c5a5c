"""`groups`: is one patient, slide or recording on both sides of the split?"""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.audit import trials
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.copies.search import figures
from cnnviz_cli.audit.grouping import Grouping, named_groups, proposed_groups
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.exhibits import Exhibit, Strip
from cnnviz_cli.support.text import counted

MOST_SHOWN = 6


def run(context: Context) -> Finding:
    scored = context.scored
    if not context.training:
        return Finding("not_run", "It needs the training pictures.", trials.GIVE_TRAINING)
    dataset = context.with_training
    if context.group:
        images = [*scored.images, *(image for image in context.training if not image.error)]
        return _finding(context, named_groups(dataset, images, context.group), images)
    images = [*(scored.images[row] for row in scored.shuffled), *context.training]
    proposals = proposed_groups(dataset, list(dict.fromkeys(images)), scored.session)
    if not proposals:
        summary = "No file name, folder or column was found to name groups of alike pictures."
        advice = "If several pictures show one patient or scene, name the groups with --group."
        return Finding("clear", summary, advice)
    images = [*scored.images, *context.training]
    findings = [_finding(context, proposal, images) for proposal in proposals]
    return next((finding for finding in findings if finding.status != "clear"), findings[0])


def _finding(context: Context, grouping: Grouping, images: Sequence[InputFile]) -> Finding:
    scored, names, is_named = context.scored, grouping.names, grouping.likeness is None
    trained = {names[image]: image for image in reversed(context.training) if image in names}
    is_seen = np.array([names.get(image) in trained for image in scored.images])
    shared = {names[x]: x for x, seen in zip(scored.images, is_seen, strict=True) if seen}
    unnamed = [image for image in images if image not in names] if is_named else []
    record = {
        "by": grouping.option,
        "named": is_named,
        "likeness": grouping.likeness,
        "count": len(set(names.values())),
        "shared": len(shared),
        "seen_images": int(is_seen.sum()),
        "without_group": len(unnamed),
    }
    start = f"By {grouping.by}"
    if not is_named:
        start = (
            f"Pictures that share {grouping.by} are alike: nearer to one another than to the rest "
            f"of their class {grouping.likeness:.0%} of the time. By that"
        )
    gap = ""
    if unnamed:
        count = counted(len(unnamed), "picture")
        gap = f" It gives no group to {count}, such as {unnamed[0].public_name}."
    if not shared:
        summary = f"{start}, none of the {record['count']:,} groups is on both sides.{gap}"
        if unnamed:
            advice = "Give every picture a group."
            return Finding("caution", summary, advice, {"groups": record}, is_untested=True)
        return Finding("clear", summary, fields={"groups": record})

    summary = (
        f"{start}, {is_seen.sum():,} of the {counted(len(is_seen), 'picture')} "
        f"({is_seen.mean():.0%}) belong to {counted(len(shared), 'group')} that the model was "
        f"trained on.{gap}"
    )
    clusters = [names.get(image, image.given) for image in scored.images]
    sides = trials.by_class(scored, is_seen, ("seen groups", "unseen groups"), clusters)
    pairs = [
        pair
        for name in list(shared)[:: max(1, len(shared) // MOST_SHOWN)][:MOST_SHOWN]
        for pair in ((shared[name], "held out"), (trained[name], "trained on"))
    ]
    strip = Strip(
        "Pictures of one group, on both sides", figures(context.cache, pairs), in_pairs=True
    )
    exhibits: list[Exhibit] = [*sides.exhibits, strip]
    advice = f"Split again with `cnnviz split DATA --group '{grouping.option}'`, and retrain."
    if not is_named:
        advice = f"See whether each is one patient, slide or recording. {advice}"
    flagged = {
        image: f"its group is that of {trained[names[image]].public_name}"
        for image, seen in zip(scored.images, is_seen, strict=True)
        if seen
    }
    fields = {"groups": {**record, "classes": sides.rows}}
    status = "problem" if is_named else "caution"
    return Finding(status, summary + sides.text, advice, fields, flagged, exhibits)  # type: ignore[arg-type]
