"""`audit` and `check`, each in the two forms that `answers` describes."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnnviz_cli.api.results import Audit, Check
from cnnviz_cli.options.review import AuditOptions, CheckOptions
from cnnviz_cli.output.ci_files import CiFiles
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.workflows import check_request
from cnnviz_cli.workflows.session import find_inputs

if TYPE_CHECKING:
    from cnnviz_cli.api.lens import Lens
    from cnnviz_cli.workflows.audit.run import Request


def run_audit(lens: "Lens", paths: Sequence[str], options: AuditOptions) -> Iterator[Record]:
    from cnnviz_cli.workflows.audit.run import audit

    return audit(lens.session, find_inputs(paths), _audit_request(lens, options), options.out)


def run_check(lens: "Lens", paths: Sequence[str], options: CheckOptions) -> Iterator[Record]:
    from cnnviz_cli.workflows.check import check

    images = find_inputs(paths, but=options.masks)
    return check(lens.session, images, _check_request(options), options.out)


def audit(lens: "Lens", images: Any, options: AuditOptions, writes: bool) -> Audit:
    from cnnviz_cli.workflows.audit.run import audited

    found, request = find_inputs(_paths(images)), _audit_request(lens, options)
    if options.shard and not writes:
        raise CnnvizError("--shard needs --out, the folder that keeps the scores.")
    with tempfile.TemporaryDirectory() as scratch:
        done = audited(lens.session, found, request, options.out if writes else Path(scratch))
        if done.record is None:
            raise ImageError(f"No picture could be audited. {done.problems[0]['error']}")
        files = done.files(Path(scratch), None)
    page = files[0][1].decode() if files else ""  # a shard has none
    findings = tuple(done.record.get("findings", ()))
    result = Audit(
        [done.record, *done.problems], done.record["accuracy"], findings, page, done.files
    )
    if writes and files:
        result.save(options.out)
    return result


def check(lens: "Lens", images: Any, options: CheckOptions, writes: bool) -> Check:
    files = CiFiles.of(options, lens.options)
    with files.telling(), tempfile.TemporaryDirectory() as scratch:
        chosen = options if writes else replace(options, out=Path(scratch))
        records = list(files.noted(run_check(lens, _paths(images), chosen)))
    if not writes:
        records = [{k: v for k, v in record.items() if k != "outputs"} for record in records]
    return Check(records)


def _paths(images: Any) -> list[str]:
    try:
        given = [images] if isinstance(images, str | os.PathLike) else images
        paths = [str(os.fspath(path)) for path in given]
    except TypeError as error:
        raise ImageError("This takes folders or files, not pictures in memory.") from error
    if not paths:
        raise ImageError("This needs pictures, and the list is empty.")
    return paths


def _audit_request(lens: "Lens", options: AuditOptions) -> "Request":
    from cnnviz_cli.workflows.audit.run import Request

    if options.against_preprocess and options.against is None:
        raise CnnvizError("--against-preprocess needs --against.")
    rival = None
    if options.against is not None:
        own = dict.fromkeys(("weights", "labels", "head", "output"))
        rival = lens.beside(options.against, preprocess=options.against_preprocess, **own).session
    return Request(
        options.truth, rival, options.mistakes, options.sample, options.shard, options.skip_existing
    )


def _check_request(options: CheckOptions) -> check_request.Request:
    limits = {
        "min_focus": (options.min_focus, options.masks, "--masks"),
        "probability_tolerance": (options.probability_tolerance, options.baseline, "--baseline"),
        "heatmap_tolerance": (options.heatmap_tolerance, options.baseline, "--baseline"),
    }
    for name, (value, folder, needed) in limits.items():
        if value is not None and folder is None:
            raise CnnvizError(f"--{name.replace('_', '-')} checks nothing without {needed}.")
    given = {name: value for name, (value, _, _) in limits.items() if value is not None}
    return check_request.Request(
        options.expect,
        options.expect_folders,
        options.min_probability,
        options.layer,
        options.masks,
        options.baseline,
        **given,
        truth=options.truth,
        min_accuracy=options.min_accuracy,
        no_shortcuts=options.no_shortcuts,
        shard=options.shard,
    )
