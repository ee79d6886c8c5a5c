"""`cnnviz check`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from cnnviz_cli.audit.gates import require_gates, verdicts
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.ledger import Ledger
from cnnviz_cli.audit.marks.study import ENOUGH_PICTURES, SAMPLE
from cnnviz_cli.audit.repeats import remembering
from cnnviz_cli.commands.check_each import PictureChecker
from cnnviz_cli.commands.check_pictures import FailurePictures
from cnnviz_cli.datasets.classes import NAME_THEM, is_regression
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.datasets.folders import from_folders
from cnnviz_cli.images.find import InputFile, distinct, sample_digest, with_names
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.running.parallel import shard_of
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import DIGITS, PictureCache
from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
from cnnviz_cli.tasks.evaluation import Evaluation, Outputs

GONE = (
    "The baseline has this picture, but it has gone from the folder. "
    "Restore it, or renew the baseline by giving `cnnviz gradcam` the folder."
)
NOT_FINITE = "The model gives scores or gradients that are not finite (NaN or infinity)."


def check(inputs: Inputs, options: CheckOptions) -> Iterator[Record]:
    """Yields a record for each picture, and then one for each gate on the whole set.

    The last record has the ledger. A run that does not get that far has not passed.
    """
    _refuse_idle_options(options, inputs)
    session, dataset = _read(inputs, options)
    session = remembering(session) if options.no_shortcuts else session
    inputs = inputs.for_session(session, options)
    training = inputs.all_training(dataset) if options.on_whole_set else []
    if options.no_leaks and not training:
        raise CnnvizError(
            "--no-leaks needs the training pictures. Give --train DIR, or a folder with a `train` "
            "split beside the held-out one."
        )
    trained_on = dataset.training() if options.on_whole_set else set()
    notices, start = inputs.announce(dataset), session.new_record("check")
    part, _ = options.shard or (1, 1)
    held_out = [image for image in dataset.images if image not in trained_on]
    wanted = set(held_out).difference(p.image for p in dataset.problems if not p.is_fault)
    images = shard_of([image for image in held_out if image in wanted], options.shard)
    own = set(images)
    session.announce_passed_over([x for x in dataset.images if x not in wanted and part == 1])
    # The first shard answers for the labels that have no picture.
    problems = [
        p for p in dataset.problems if p.image in own or (part == 1 and p.image not in wanted)
    ]
    unusable = {problem.image: problem.message for problem in problems}
    checker, outputs = PictureChecker(session, images, options), dict[InputFile, Outputs | None]()
    expects_class = options.expects_class or bool(dataset.source and not options.on_whole_set)
    evaluation = session.probe.task.evaluation if options.on_whole_set else None

    def work(image: InputFile) -> Outcome:
        photo = session.read(image.path)
        if image in unusable:
            raise ImageError(unusable[image])
        truth = dataset.truths.get(image) if expects_class else None
        try:
            record, forward = checker.check(
                image, photo, truth if isinstance(truth, Truth) else None
            )
        except NotFiniteError:
            return Outcome([_failed(NOT_FINITE)])
        outputs[image] = evaluation.output(session, photo, forward) if evaluation else None
        if evaluation and not evaluation.lists_pictures and record["passed"]:
            return Outcome([])
        return Outcome([{**record, "notices": list(dict.fromkeys(notices + record["notices"]))}])

    held: list[Record] = []  # the last of these gets the ledger
    for number, record in enumerate(session.each_image("check", images, work), 1):
        failure = _failed(record["error"]) if "error" in record else {}
        held = [{**record, **checker.pictures.save([record["image"]]), **failure}]
        if number < len(images):
            yield held.pop()
    if checker.baseline:
        folders = [image.search.folder for image in images if image.search]
        for path in dict.fromkeys(chain(*map(checker.baseline.gone_from, folders))):
            held.append({**start, "image": str(path), **_failed(GONE)})
    errors = [p for p in problems if p.cause == "no file" and p.image not in trained_on]
    problems += [Problem("unreadable", image, "") for image in images if image not in outputs]
    scored = None
    if options.on_whole_set and outputs:
        scored, unfitting = _scored(session, dataset, images, outputs, options.threshold).usable()
        errors, problems = errors + unfitting, problems + unfitting
    for problem in errors:
        error = f"{problem.image.given}: {problem.message}"
        held.append({**start, "image": problem.image.given, "error": error, **_failed(error)})
    judged = scored.images if scored else [*outputs]
    ledger = Ledger.of([*images, *trained_on], judged, [*training, *trained_on], problems)
    account = {"ledger": ledger.record, "ledger_text": ledger.text(dataset.source, session)}
    if not options.on_whole_set:
        yield from [*held[:-1], *(record | account for record in held[-1:])]
    else:
        yield from held
        if not (scored and scored.images):
            raise CnnvizError("No picture could be checked.")
        for record in _gate_records(inputs, scored, ledger, checker.pictures, options):
            yield {**start, **record, "notices": notices + record["notices"], **account}
    checker.pictures.remove_earlier(whole_folders=not options.shard)


def _gate_records(
    inputs: Inputs,
    scored: Evaluation,
    ledger: Ledger,
    pictures: FailurePictures,
    options: CheckOptions,
) -> Iterator[Record]:
    if options.counts_mistakes and scored.figure is None:
        raise CnnvizError(f"Nothing could be measured. {scored.figure_text()}")
    cache = PictureCache(scored.session)
    sample = max(SAMPLE, ENOUGH_PICTURES * len(scored.names))
    context = inputs.context(scored, cache, sample, options)
    comparison = inputs.other.compared_with(scored, cache, reuse=False) if inputs.other else None
    for verdict in verdicts(context, comparison, ledger.faults, options):
        product = "broken" if verdict.check == "against" else "failure"
        for mistake in reversed(verdict.to_draw):  # of a picture's mistakes, the clearest stays
            image, photo = scored.images[mistake.row], scored.photo(mistake.row)
            targets = [mistake.target_in(photo)]
            pictures.failure(image, photo, targets, [f"{mistake.text}."], product)
        yield {
            "check": verdict.check,
            "passed": not verdict.failures,
            "failures": list(verdict.failures),
            "predictions": [],
            "summary": verdict.summary,
            **with_names(verdict.fields),
            "notices": [comparison.notice] if comparison else [],
            **pictures.save(scored.images[mistake.row].given for mistake in verdict.to_draw),
        }


def _failed(failure: str) -> Record:
    return {"passed": False, "failures": [failure], "predictions": [], "notices": []}


def _refuse_idle_options(options: CheckOptions, inputs: Inputs) -> None:
    """Refuses options that contradict each other, or that would check nothing."""
    needs = {
        "--min-focus": (options.min_focus, options.masks, "--masks"),
        "--probability-tolerance": (options.probability_tolerance, options.baseline, "--baseline"),
        "--heatmap-tolerance": (options.heatmap_tolerance, options.baseline, "--baseline"),
        "--group": (options.group, options.no_leaks or None, "--no-leaks"),
        "--max-drop": (options.max_drop, inputs.other, "--against"),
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
            "A gate such as --min-accuracy, --against or --no-leaks needs all of the pictures at "
            "once. Leave out --shard."
        )


def _read(inputs: Inputs, options: CheckOptions) -> tuple[Session, Dataset]:
    """Reads as much of the truth as the options need, and refuses what the model cannot meet."""
    session, given = inputs.session, inputs.images
    images = given.images if isinstance(given, Dataset) else distinct(given)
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
    if options.truth or options.on_whole_set:
        require_gates(session, options)
    if options.min_probability:
        model.require_probabilities("--min-probability")
    if is_regression(model) and (options.expect or options.expect_folders):
        model.require_probabilities("Expecting a class")
    if dataset.source or all(image.error for image in images):
        return session, dataset
    # Without a truth, the search for shortcuts goes by the model's own answers.
    unmatched = [problem.message for problem in dataset.problems if problem.cause == "no truth"]
    if options.expects_class or (options.no_shortcuts and unmatched):
        advice = "class folders or --truth"
        if options.on_whole_set:
            advice = session.probe.task.evaluation.truth_advice
        cause = unmatched[0] if unmatched else f"Give {advice}."
        if "folders" in advice and not unmatched:
            cause = f"No folder names a class of {model.name}. {cause} {NAME_THEM}"
        raise CnnvizError(f"These pictures have no labels. {cause}")
    return session, replace(
        dataset, problems=[p for p in dataset.problems if p.cause != "no truth"]
    )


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
    images: Sequence[InputFile],
    outputs: dict[InputFile, Outputs | None],
    threshold: float | None,
) -> Evaluation:
    usable = [image for image in images if image in outputs]
    digests = [sample_digest(image.path)[:DIGITS] for image in usable]
    rows = np.array([outputs[image] for image in usable])
    return session.probe.task.evaluation(session, dataset, usable, digests, rows, threshold)
