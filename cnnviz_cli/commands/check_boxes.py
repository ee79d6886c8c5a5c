"""`cnnviz check` of a detector on a whole set: --min-map, --against and --no-leaks."""

from collections.abc import Iterator, Sequence

from cnnviz_cli.audit import box_table
from cnnviz_cli.audit.box_comparison import BoxComparison, compare
from cnnviz_cli.audit.box_summary import clearest, described, summarise, target_of
from cnnviz_cli.audit.gates import ROUNDING, Verdict
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.old_box_remarks import comparison_text, is_worse, precision_text
from cnnviz_cli.commands.check_pictures import FailurePictures
from cnnviz_cli.datasets.classes import PLACEHOLDER
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.boxes.evaluation import Detected, detect

MISTAKES_DRAWN = 5
FOR_CLASSIFIERS = ("min_accuracy", "min_recall", "no_shortcuts")
FOR_EACH_PICTURE = ("expect", "expect_folders", "min_probability", "masks", "baseline", "layer")


def check_boxes(inputs: Inputs, options: CheckOptions) -> Iterator[Record]:
    """Yields a failing record for each picture that cannot be used, and then one for each gate."""
    _refuse_other_gates(options)
    session, dataset, objects = box_table.read(inputs, options)
    needs_truth = options.min_map is not None or inputs.rival
    if needs_truth and not dataset.source:
        raise CnnvizError(
            "These pictures have no labels. Put YOLO's in `labels` beside `images`, "
            "or give COCO's JSON with --truth."
        )
    if options.no_leaks and not inputs.all_training(dataset):
        raise CnnvizError("--no-leaks needs the training pictures. Give them with --train DIR.")
    notices = inputs.announce(session, dataset, inputs.rival)
    cache, trained_on, start = (
        PictureCache(session),
        dataset.training(),
        session.new_record("check"),
    )
    images = [image for image in dataset.images if image not in trained_on]
    detected, problems = detect(session, dataset, objects, images, cache, reuse=False)
    for problem in problems:
        error = f"{problem.image.given}: {problem.message}"
        failed = {"passed": False, "failures": [error], "predictions": [], "notices": []}
        yield {**start, "image": problem.image.given, "error": error, **failed}
    if not detected.images or (needs_truth and detected.map is None):
        raise CnnvizError("No picture with a labelled object could be checked.")

    verdicts, gaps = [], [] if options.allow_absent_classes else _absent_classes(detected)
    if problems:
        gaps.append(f"{counted(len(problems), 'picture')} could not be used, so this is unsure.")
    if options.min_map is not None:
        verdicts.append(_precision(detected, options.min_map, gaps))
    if inputs.rival:
        other = compare(detected, inputs.rival, cache, reuse=False)
        verdicts.append(_comparison(detected, other, options.max_drop, gaps))
    if options.no_leaks:
        ((check, found),) = box_table.run_checks(
            detected, cache, inputs.all_training(dataset), ["leaks"]
        ).items()
        failures = [] if found.status == "clear" else [f"{found.summary} {found.advice}".strip()]
        fields = {**found.fields, "checks": [check.summary(found)]}
        fields |= {"error": failures[0]} if found.status == "not_run" else {}
        verdicts.append(Verdict("leaks", found.summary, failures, fields))
    pictures = FailurePictures(session, images, cam_layers(session.model, None), options.out)
    to_draw = dict(clearest(detected, MISTAKES_DRAWN))
    for verdict in verdicts:
        drawn = []
        while to_draw and verdict.check != "leaks" and len(verdict.failures) > len(gaps):
            row, mistake = to_draw.popitem()
            image, photo = detected.images[row], detected.scored.photo(row)
            target, text = (
                target_of(detected, row, mistake, photo),
                described(detected, row, mistake),
            )
            pictures.failure(image, photo, [target], [f"{text}."])
            drawn.append(image.given)
        yield {**start, **verdict.record, "notices": notices, **pictures.save(drawn)}
    pictures.remove_earlier(whole_folders=True)


def _refuse_other_gates(options: CheckOptions) -> None:
    if not options.on_whole_set:
        raise CnnvizError("--truth checks nothing for a detector without --min-map or --against.")
    for name in (*FOR_CLASSIFIERS, *FOR_EACH_PICTURE):
        if getattr(options, name) != getattr(CheckOptions, name):
            advice = (
                "Use --min-map." if name in FOR_CLASSIFIERS else "Check that in a run of its own."
            )
            flag = f"--{name.replace('_', '-')}"
            raise CnnvizError(f"{flag} does not apply to a detector's whole set. {advice}")


def _absent_classes(detected: Detected) -> list[str]:
    """A failure, if some class has no object. Gaps in the numbering are no classes."""
    model, present = detected.session.model, set(detected.ranking.classes)
    absent = [
        name
        for index, name in enumerate(model.labels.names)
        if index not in present and name not in ("N/A", "???")
        if not (index == 0 and model.detector.background == "first")
        if not (model.detector.is_list and PLACEHOLDER.fullmatch(name))
    ]
    others = f" and {counted(len(absent) - 1, 'other')}" if absent[1:] else ""
    advice = "Add some, or pass --allow-absent-classes."
    return [
        f"There is no object of {name}{others}, so that is untested. {advice}"
        for name in absent[:1]
    ]


def _precision(detected: Detected, least: float, gaps: Sequence[str]) -> Verdict:
    record = summarise(detected, [], 0)
    summary = precision_text(record)
    failures = [f"{summary} That is below --min-map {least:g}."] if record["map"] < least else []
    fields = {key: record[key] for key in ("map", "map_50", "images", "objects", "mistake_kinds")}
    return Verdict("map", summary, [*failures, *gaps], fields)


def _comparison(
    detected: Detected, other: BoxComparison, max_drop: float | None, gaps: Sequence[str]
) -> Verdict:
    if other["unanswered"] == len(detected.images):
        cause = f"{other['model']} gave no usable answer for any picture, so nothing was compared."
        return Verdict("against", cause, [cause], {"error": cause})
    summary = comparison_text(detected.map, dict(other))
    failures = [summary] if is_worse(detected.map, dict(other)) else []
    if max_drop is not None and (other["map"] or 0) - (detected.map or 0) > max_drop + ROUNDING:
        failures.append(f"Average precision fell by more than --max-drop {max_drop:g}.")
    return Verdict("against", summary, [*failures, *gaps], {"map": detected.map, "against": other})
