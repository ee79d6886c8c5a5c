"""`cnnviz audit`, from the pictures to the record and the page."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cnnviz_cli.audit import table
from cnnviz_cli.audit.context import Context
from cnnviz_cli.audit.files import Audited, AuditFiles, error_record, fields_of
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.old_boxes import audited_boxes
from cnnviz_cli.audit.old_summary import summarise
from cnnviz_cli.audit.page.gallery import illustrate
from cnnviz_cli.audit.record import with_names
from cnnviz_cli.audit.remarks import findings_text, verdict
from cnnviz_cli.audit.spreadsheet import spreadsheet
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.store.folder import OutputFolder, write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.classes.evaluation import Scored, require_auditable, score


def audit(inputs: Inputs, options: AuditOptions) -> Iterator[Record]:
    """Audit, write the files, and yield the records as the command line prints them."""
    done = audited(inputs, options, options.out)
    files = done.files(options.out, None) if done.files else []
    for path, content in files:
        write_file(path, content)
    yield from done.problems
    if done.record is None:
        raise CnnvizError("No picture could be audited.")
    yield {**done.record, "outputs": [str(path) for path, _ in files]}


def audited(inputs: Inputs, options: AuditOptions, out: Path | None) -> Audited:
    """Run the audit. It writes only scores and fingerprints, to `out` if there is one."""
    if inputs.session.model.head.detector:
        return audited_boxes(inputs, options, out)
    require_auditable(inputs.session.model, "audit")
    session, dataset = inputs.read(options)
    require_auditable(session.model, "audit", options.threshold)
    rival = inputs.rival and inputs.rival.matched_to(session)
    notices = inputs.announce(session, dataset, rival)
    if out:
        OutputFolder(out).check_writable()
    cache, training = PictureCache(session, out), inputs.all_training(dataset)
    part, parts = options.shard or (1, 1)
    share = dataset.images[part - 1 :: parts]
    session.announce_passed_over(share)
    usable = [
        image for image in share if image.error or image in dataset.truths or not dataset.source
    ]
    scores, features = score(session, usable, cache, options.skip_existing)
    everything = Scored(
        session, dataset, scores.images, scores.digests, scores.values, options.threshold, features
    )
    # A row with no file belongs to no shard, so it waits for the run that merges them.
    own, trained_on = set(share), dataset.training()
    problems = [p for p in dataset.problems if not options.shard or p.image in own]
    problems = [*scores.problems, *problems]
    held_out = [row for row, image in enumerate(scores.images) if image not in trained_on]
    scored = everything.subset(held_out) if trained_on else everything
    summary, mistakes = summarise(scored, everything, problems, options.mistakes)
    start = {**session.new_record("audit"), **summary, "notices": notices}
    errors = [
        error_record(session.new_record("audit"), p) for p in problems if p.cause != "passed over"
    ]
    contest = rival.against(scored, cache, options.skip_existing) if rival else None
    if options.shard:
        for check in table.CHECKS:
            if check.prepare:
                check.prepare(cache, [*scores.images, *inputs.training[part - 1 :: parts]])
        return Audited(errors, {**with_names(start), "shard": f"{part}/{parts}"})
    if not scored.images:
        return Audited(errors, None)

    context = Context(scored, cache, training, options.sample, inputs.resized)
    findings = table.run_checks(context)
    record = {**start, **fields_of(findings), **({"against": contest.record} if contest else {})}
    public = with_names(record, lambda image: image.public_name)
    if contest:
        public = {**public, "against": {**public["against"], "model": contest.rival.name}}
    said = {"verdict": verdict(public), "findings": findings_text(public)}
    shown = illustrate(context, findings, mistakes, contest)
    rows = spreadsheet(everything, problems, findings, contest)
    files = AuditFiles.of(
        replace(inputs, session=session), options, dataset, {**public, **said}, shown, rows
    )
    return Audited(errors, {**with_names(record), **said}, files)
