"""`cnnviz check`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from cnnviz_cli.audit.context import Context
from cnnviz_cli.audit.gates import verdicts
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.marks.study import ENOUGH_PICTURES, SAMPLE
from cnnviz_cli.commands.check_boxes import check_boxes
from cnnviz_cli.commands.check_each import PictureChecker
from cnnviz_cli.datasets.classes import NAME_THEM
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.datasets.folders import from_folders
from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import DIGITS, PictureCache
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.digests import file_digest
from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.classes.evaluation import Scored, kind_of, require_auditable

GONE = (
    "The baseline has this picture, but it has gone from the folder. "
    "Restore it, or renew the baseline by giving `cnnviz gradcam` the folder."
)
NOT_FINITE = "The model gives scores or gradients that are not finite (NaN or infinity)."


def check(inputs: Inputs, options: CheckOptions) -> Iterator[Record]:
    """Yield a record for each picture, and then one for each gate on the whole set."""
    _refuse_idle_options(options)
    if inputs.session.model.head.detector and (options.on_whole_set or options.truth):
        yield from check_boxes(inputs, options)
        return
    if options.min_map is not None:
        raise CnnvizError(f"--min-map is for detectors, and {inputs.session.model.name} is none.")
    session, dataset = _read(inputs, options)
    expects_class = options.expects_class or bool(dataset.source and not options.on_whole_set)
    rival = inputs.rival and inputs.rival.matched_to(session)
    if options.no_leaks and not inputs.all_training(dataset):
        raise CnnvizError(
            "--no-leaks needs the training pictures. Give --train DIR, or a folder with a `train` "
            "split beside the held-out one."
        )
    training = dataset.training() if options.on_whole_set else set()
    notices = inputs.announce(session, dataset, rival)
    if training:
        notices.append(f"{counted(len(training), 'training picture')} are left out of the checks.")
    part, parts = options.shard or (1, 1)
    session.announce_passed_over([image for image in dataset.images if image in training])
    images = [image for image in dataset.images if image not in training][part - 1 :: parts]
    problems = {p.image: p for p in dataset.problems if p.image not in training}
    checker, logits = PictureChecker(session, images, options), dict[Found, Floats]()

    def work(image: Found) -> Outcome:
        photo = session.read(image.path)
        if image in problems:
            raise ImageError(problems[image].message)
        try:
            truth = dataset.truths.get(image) if expects_class else None
            record, scores = checker.check(image, photo, truth)
        except NotFiniteError:
            return Outcome([_failed(NOT_FINITE)])
        if options.on_whole_set:
            logits[image] = scores
        return Outcome([{**record, "notices": list(dict.fromkeys(notices + record["notices"]))}])

    for record in session.each_image("check", images, work):
        failure = _failed(record["error"]) if "error" in record else {}
        yield {**record, **checker.pictures.save([record["image"]]), **failure}
    start = session.new_record("check")
    if checker.baseline:
        folders = [image.search.folder for image in images if image.search]
        for path in dict.fromkeys(chain(*map(checker.baseline.gone_from, folders))):
            yield {**start, "image": str(path), **_failed(GONE)}
    no_picture = [p for p in dataset.problems if p.cause in ("no file", "passed over")]
    for problem in no_picture if part == 1 else ():
        if problem.cause == "no file":
            error = f"{problem.image.given}: {problem.message}"
            yield {**start, "image": problem.image.given, "error": error, **_failed(error)}

    if options.on_whole_set:
        left_out = [Problem("unreadable", image, "") for image in images if image not in logits]
        left_out += [problem for problem in no_picture if problem.image not in training]
        scored = _scored(session, dataset, images, logits, options.threshold)
        cache, sample = PictureCache(session), max(SAMPLE, ENOUGH_PICTURES * len(scored.names))
        context = Context(scored, cache, inputs.all_training(dataset), sample, inputs.resized)
        contest = rival.against(scored, cache, reuse=False) if rival else None
        for verdict in verdicts(context, contest, left_out, options):
            product = "broken" if verdict.check == "against" else "failure"
            for image, target, text in verdict.to_draw:
                checker.pictures.failure(image, session.read(image.path), [target], [text], product)
            saved = checker.pictures.save(image.given for image, _, _ in verdict.to_draw)
            yield {**start, **verdict.record, "notices": notices, **saved}
    checker.pictures.remove_earlier(whole_folders=not options.shard)


def _failed(failure: str) -> Record:
    return {"passed": False, "failures": [failure], "predictions": [], "notices": []}


def _refuse_idle_options(options: CheckOptions) -> None:
    """Refuse options that contradict each other, or that would check nothing."""
    needs = {
        "--min-focus": (options.min_focus, options.masks, "--masks"),
        "--probability-tolerance": (options.probability_tolerance, options.baseline, "--baseline"),
        "--heatmap-tolerance": (options.heatmap_tolerance, options.baseline, "--baseline"),
        "--max-drop": (options.max_drop, options.against, "--against"),
    }
    for name, (value, partner, needed) in needs.items():
        if value is not None and partner is None:
            raise CnnvizError(f"{name} checks nothing without {needed}.")
    ways = {
        "--expect": options.expect,
        "--expect-folders": options.expect_folders,
        "--truth": options.truth,
    }
    if len(given := [option for option, value in ways.items() if value]) > 1:
        raise CnnvizError(f"{given[0]} and {given[1]} both name the class. Give one of them.")
    if options.on_whole_set and options.shard:
        raise CnnvizError(
            "--min-accuracy, --min-recall, --against, --no-shortcuts and --no-leaks need all of "
            "the pictures at once. Leave out --shard."
        )


def _read(inputs: Inputs, options: CheckOptions) -> tuple[Session, Dataset]:
    """Read as much of the truth as the options need, and refuse what the model cannot meet."""
    session, given = inputs.session, inputs.images
    images = given.images if isinstance(given, Dataset) else distinct(given)
    if options.truth or options.on_whole_set:
        require_auditable(session.model, "Checking against the truth or for shortcuts")
    if options.expect:
        truth = Truth(_expected(session.model, options.expect))
        dataset = Dataset(images, "--expect", dict.fromkeys(images, truth))
    elif options.truth or options.on_whole_set or isinstance(given, Dataset):
        session, dataset = inputs.read(options)
    elif options.expect_folders:
        dataset = from_folders(images, session.model, infer_names=False)
    else:
        dataset = Dataset(images)
    model = session.model
    if options.threshold is not None:
        require_auditable(model, "--threshold", options.threshold)
    if options.min_probability:
        model.require_probabilities("--min-probability")
    # A regression can only be compared with another. Several bare values still have a ranking.
    without_rival = replace(options, against=None, truth=None if options.against else options.truth)
    if kind_of(model) == "regression":
        if without_rival.expects_class or options.max_drop is not None:
            model.require_probabilities("Expecting a class")
        if options.no_shortcuts:
            model.require_probabilities("--no-shortcuts")
    if options.expects_class and not dataset.source and any(not i.error for i in images):
        raise CnnvizError(
            f"No folder names a class of {model.name}. Give class folders, or --truth. {NAME_THEM}"
        )
    return session, dataset if dataset.source else replace(dataset, problems=())


def _expected(model: Model, typed: Sequence[str]) -> tuple[int, ...]:
    expected = tuple(dict.fromkeys(map(model.labels.resolve, typed)))
    if len(expected) > 1 and model.head.kind != "multilabel":
        raise CnnvizError(
            f"Several --expect mean all of those classes at once, and {model.name} "
            "picks one class; only independent sigmoids can give several. Give one --expect."
        )
    return expected


def _scored(
    session: Session,
    dataset: Dataset,
    images: Sequence[Found],
    logits: dict[Found, Floats],
    threshold: float | None,
) -> Scored:
    if not (usable := [image for image in images if image in logits]):
        raise CnnvizError("No picture could be checked.")
    digests = [file_digest(image.path)[:DIGITS] for image in usable]
    rows = np.stack([logits[image] for image in usable])
    return Scored(session, dataset, usable, digests, rows, threshold)
