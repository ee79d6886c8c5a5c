"""`cnnviz audit`, from the pictures to the record and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cnnviz_cli.audit import table
from cnnviz_cli.audit.cure import with_experiments
from cnnviz_cli.audit.files import AuditFiles, spreadsheet
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.ledger import Ledger
from cnnviz_cli.audit.page.gallery import illustrate
from cnnviz_cli.audit.repeats import remembering
from cnnviz_cli.audit.verdict import findings_text, remarks, verdict
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.images.find import InputFile, with_names
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.running.parallel import shard_of
from cnnviz_cli.store.folder import OutputFolder, write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.evaluation import Evaluation

TRAINING_SAMPLE = 50  # enough to see whether the model does far better on its own pictures


@dataclass(frozen=True)
class Audited:
    problems: list[Record]  # for each picture or row that could not be used
    record: Record | None  # None if that was all of them
    files: AuditFiles | None = None  # a shard has none


def audit(inputs: Inputs, options: AuditOptions) -> Iterator[Record]:
    """Audits, writes the files, and yields the records as the command line prints them."""
    done = audited(inputs, options, options.out)
    files = done.files(options.out, None) if done.files else []
    for path, content in files:
        write_file(path, content)
    yield from done.problems
    if done.record is None:
        raise CnnvizError("No picture could be audited.")
    yield {**done.record, "outputs": [str(path) for path, _ in files]}


def audited(inputs: Inputs, options: AuditOptions, out: Path | None) -> Audited:
    """Runs the audit. It writes only scores, to `out` if there is one."""
    names = [check.name for check in table.chosen_checks(options)]
    session, dataset = inputs.read(options)
    inputs = inputs.for_session(session := remembering(session), options)
    notices = inputs.announce(dataset)
    if out:
        OutputFolder(out).check_writable()
    cache, trained_on = PictureCache(session, out), dataset.training()
    share, training = (
        shard_of(x, options.shard) for x in (dataset.images, inputs.all_training(dataset))
    )
    session.announce_passed_over(share)
    everything, problems = _score(inputs, dataset, share, cache, options)
    scored = everything.subset([r for r, x in enumerate(everything.images) if x not in trained_on])
    own_training = [
        *(x for x in share if x in trained_on),
        *(problem.image for problem in problems if problem.image in trained_on),
        *(x for x in training if x not in trained_on),
    ]
    ledger = Ledger.of(share, scored.images, own_training, problems)
    faults = [problem for problem in problems if problem.is_fault]
    start = session.new_record("audit")
    errors = [
        {
            **start,
            "image": problem.image.given,
            "error": f"{problem.image.given}: {problem.message}",
        }
        for problem in faults
        if problem.cause != "passed over"
    ]
    record = {
        **start,
        **_summary(scored, everything, ledger),
        "problems": [{"cause": p.cause, "image": p.image, "message": p.message} for p in faults],
        "notices": notices,
    }
    comparison = None
    if inputs.other and scored.images:
        comparison = inputs.other.compared_with(scored, cache, options.skip_existing)
        record |= {"against": comparison.record, "notices": [*notices, comparison.notice]}
    if options.shard:
        cache.thumbnails([*scored.images, *training])
        return Audited(errors, {**with_names(record), "shard": "{}/{}".format(*options.shard)})
    if not scored.images:
        return Audited(errors, None)

    mistakes = scored.mistakes(options.mistakes) if scored.has_truth else []
    record["mistakes"] = [{"image": scored.images[x.row], **x.fields} for x in mistakes]
    context = inputs.context(scored, cache, options.sample, options)
    findings = table.run_checks(context, names)
    if comparison:
        comparison = with_experiments(comparison, context, findings, names)
        record["against"] = comparison.record
    record["checks"] = [finding.entry(check.name) for check, finding in findings.items()]
    record |= {key: value for finding in findings.values() for key, value in finding.fields.items()}
    public = with_names(record, lambda image: image.public_name)
    if comparison:
        public["against"]["model"] = comparison.name
    sentences = [*remarks(scored, public, ledger), *(comparison.remarks() if comparison else ())]
    words = {"verdict": verdict(public, sentences), "findings": findings_text(public, sentences)}
    shown = illustrate(context, public, sentences, findings, mistakes, comparison)
    rows = spreadsheet(everything, problems, findings, comparison)
    files = AuditFiles.of(inputs, options, dataset, public | words, shown, rows)
    return Audited(errors, with_names(record) | words, files)


def _score(
    inputs: Inputs,
    dataset: Dataset,
    share: Sequence[InputFile],
    cache: PictureCache,
    options: AuditOptions,
) -> tuple[Evaluation, list[Problem]]:
    """Scores this run's held-out pictures, and its part of a sample of the training split."""
    evaluation, trained_on = inputs.evaluation, dataset.training()
    training = [image for image in dataset.images if image in trained_on]
    count = min(len(training), round(TRAINING_SAMPLE * evaluation.sample_scale))
    unsampled = trained_on - {
        training[at] for at in np.linspace(0, len(training) - 1, count, dtype=int)
    }
    unusable = {problem.image for problem in dataset.problems}
    images = [x for x in share if x.error or not (x in unusable or x in unsampled)]
    scored, unread = evaluation.score(inputs.session, dataset, images, cache, options.skip_existing)
    scored, unfitting = replace(scored, threshold=options.threshold).usable()
    # A row with no file belongs to no shard, so it waits for the run that merges them.
    own = set(share)
    listed = [problem for problem in dataset.problems if not options.shard or problem.image in own]
    return scored, [*unread, *listed, *unfitting]


def _summary(scored: Evaluation, everything: Evaluation, ledger: Ledger) -> Record:
    """The fields of the record that follow from the outputs alone."""
    dataset, count = scored.dataset, len(scored.images)
    record = {
        "kind": scored.kind if count else None,
        "truth": dataset.source,
        "images": count,
        "copies": count - len(scored.shuffled),
        "accuracy": None,
        "threshold": scored.threshold,
        "ledger": ledger.record,
        "ledger_text": ledger.text(dataset.source, scored.session),
        "splits": list(_splits(everything)),
        **{key: [] for key in ("classes", "confusions", "values", "mistakes")},
        **(scored.summary() if count else {}),
    }
    if record["accuracy"] is not None:
        right = round(record["accuracy"] * count, 6)
        record["accuracy_at_worst"] = right / (count + len(ledger.faults))
    return record


def _splits(everything: Evaluation) -> Iterator[Record]:
    dataset, training = everything.dataset, everything.dataset.training()
    names = [dataset.splits.get(image, "") for image in everything.images]
    for name in sorted(set(names) - {""}, key=names.index):
        part = everything.subset([row for row, own in enumerate(names) if own == name])
        row = {"name": name, "images": len(part.images), "accuracy": None}
        row |= {part.measure.key: part.figure, "held_out": part.images[0] not in training}
        whole = sum(dataset.splits[image] == name for image in training)
        yield (
            row | {"images": whole, "scored": len(part.images)} if whole > len(part.images) else row
        )
