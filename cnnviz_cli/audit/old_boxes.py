"""`cnnviz audit` of a detector."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cnnviz_cli.audit import box_table
from cnnviz_cli.audit.box_comparison import compare
from cnnviz_cli.audit.box_summary import KINDS, clearest, summarise
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.audit.files import Audited, AuditFiles, error_record, fields_of
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.old_box_gallery import illustrate
from cnnviz_cli.audit.record import with_names
from cnnviz_cli.audit.remarks import findings_text, verdict
from cnnviz_cli.audit.spreadsheet import as_text
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.store.folder import OutputFolder
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.tasks.boxes.evaluation import Detected, detect


def audited_boxes(inputs: Inputs, options: AuditOptions, out: Path | None) -> Audited:
    """Runs the audit. It writes only boxes and fingerprints, to `out` if there is one."""
    session, dataset, objects = box_table.read(inputs, options)
    notices = inputs.announce(session, dataset, inputs.rival)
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
    rows = _spreadsheet(detected, problems, findings)
    files = AuditFiles.of(
        replace(inputs, session=session), options, dataset, public | said, shown, rows
    )
    return Audited(errors, {**with_names(record), **said}, files)


def _spreadsheet(
    detected: Detected, problems: Sequence[Problem], findings: Mapping[CheckRow, Finding]
) -> bytes:
    """Returns a CSV with each picture's counts. What was left out comes last."""
    buffer = io.StringIO()
    checks = [check.name for check in findings]
    writer = csv.DictWriter(buffer, ["path", "objects", "boxes", *KINDS, *checks, "left_out"])
    writer.writeheader()
    for row, image in enumerate(detected.images):
        kinds = Counter(mistake.kind for mistake in detected.mistakes[row])
        counts = {
            "objects": len(detected.truths[row].boxes),
            **{kind: kinds[kind] for kind in KINDS},
        }
        flags = {
            check.name: as_text(found.flagged.get(image, "")) for check, found in findings.items()
        }
        own = {"path": as_text(image.public_name), "boxes": len(detected.boxes[row])}
        writer.writerow({**own, **(counts if detected.dataset.source else {}), **flags})
    writer.writerows(
        {"path": as_text(p.image.public_name), "left_out": as_text(p.message)} for p in problems
    )
    return buffer.getvalue().encode()
