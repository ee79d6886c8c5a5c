"""`cnnviz audit` of a detector."""

from dataclasses import replace
from pathlib import Path

from cnnviz_cli.checks import box_table
from cnnviz_cli.checks.box_comparison import compare
from cnnviz_cli.checks.detected import detect
from cnnviz_cli.checks.inputs import Inputs
from cnnviz_cli.checks.store import PictureCache
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.output.audit.record import with_names
from cnnviz_cli.output.audit.remarks import findings_text, verdict
from cnnviz_cli.output.folder import OutputFolder
from cnnviz_cli.workflows.audit.box_gallery import illustrate
from cnnviz_cli.workflows.audit.box_summary import clearest, spreadsheet, summarise
from cnnviz_cli.workflows.audit.files import Audited, AuditFiles, error_record, fields_of


def audited_boxes(inputs: Inputs, options: AuditOptions, out: Path | None) -> Audited:
    """Runs the audit. It writes only boxes and fingerprints, to `out` if there is one."""
    session, dataset, objects = box_table.read(inputs, options)
    notices = [
        *session.announce(),
        *dataset.notices,
        *(inputs.rival.notices if inputs.rival else ()),
    ]
    for notice in notices:
        session.say_once(notice)
    if out:
        OutputFolder(out).check_writable()
    cache, trained_on = PictureCache(session, out), dataset.training()
    part, parts = options.shard or (1, 1)
    images = [image for image in dataset.images if image not in trained_on][part - 1 :: parts]
    session.announce_passed_over(images)
    detected, problems = detect(session, dataset, objects, images, cache, options.skip_existing)
    start = {**session.new_record("audit"), "notices": notices}
    errors = [error_record(session.new_record("audit"), problem) for problem in problems]
    if options.shard:
        counts = {"images": len(detected.images), "accuracy": None}
        return Audited(errors, {**start, **counts, "shard": f"{part}/{parts}"})
    if not detected.images:
        return Audited(errors, None)

    record = {**start, **summarise(detected, problems, options.mistakes)}
    if inputs.rival:
        record["against"] = compare(detected, inputs.rival, cache, options.skip_existing)
    findings = box_table.run_checks(detected, cache, inputs.all_training(dataset))
    record |= fields_of(findings)
    public = with_names(record, lambda image: image.public_name)
    said = {"verdict": verdict(public), "findings": findings_text(public)}
    shown = illustrate(detected, public, findings, clearest(detected, options.mistakes))
    rows = spreadsheet(detected, problems, findings)
    files = AuditFiles.of(
        replace(inputs, session=session), options, dataset, public | said, shown, rows
    )
    return Audited(errors, {**with_names(record), **said}, files)
