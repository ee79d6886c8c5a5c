"""Naming an audit's page, record and CSV, so that only the same audit's are replaced."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePath

from cnnviz_cli.audit.context import Finding
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.page.render import page
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.render.exhibits import Illustrations
from cnnviz_cli.running.session import input_settings
from cnnviz_cli.store.folder import path_id, require_replaceable
from cnnviz_cli.store.publisher import model_id
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.text import file_name_part

AUDIT_MARK = b'<meta name="cnnviz-audit"'


@dataclass(frozen=True)
class AuditFiles:
    """The files of a finished audit, ready for any folder."""

    record: Record  # with names that are safe to publish
    shown: Illustrations
    csv: bytes
    subject: str  # the name of the folder that was audited
    paths: list[Path]  # of the pictures, the table and the training pictures
    models: list[Model]
    settings: str  # a digest of all else that tells this audit from another

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        options: AuditOptions,
        dataset: Dataset,
        record: Record,
        shown: Illustrations,
        csv: bytes,
    ) -> "AuditFiles":
        sessions = [inputs.session, *([inputs.rival.session] if inputs.rival else [])]
        files = [image for image in dataset.images if not image.file]
        folders = tuple(os.path.join(image.search.folder, "") for image in files if image.search)
        searched = {*folders, *(i.given for i in files if not i.given.startswith(folders))}
        paths = sorted(Path(os.path.abspath(path)) for path in searched)
        subject = os.path.basename(os.path.commonpath(paths)) if paths else ""
        paths += [
            path.absolute() for path in (options.truth, options.train) if isinstance(path, Path)
        ]
        settings = digest_of(
            [{**input_settings(session), "version": None} for session in sessions],
            [(s.model.chosen_head, s.model.chosen_output, s.model.labels.names) for s in sessions],
            [options.truth_column, options.path_column, options.threshold],
            [options.sample, options.mistakes, len(inputs.training) > 0],
            # Pictures from memory have no place, so their content and truth tell them apart.
            [(file_digest(i.path), dataset.truths.get(i)) for i in dataset.images if i.file],
            options.truth if isinstance(options.truth, tuple) else None,
        )
        model = inputs.session.model
        about = {
            "model": model.source.short_name,
            "model_digest": model.digest,
            "settings": input_settings(inputs.session),
        }
        models = [session.model for session in sessions]
        return cls({**record, **about}, shown, csv, subject, paths, models, settings)

    def __call__(self, out: Path, name: str | None) -> list[tuple[Path, bytes]]:
        """Return each file's path and content: the page alone if it has a `name`, else all."""
        places = [path_id(path, out) for path in self.paths]
        audit_id = digest_of(places, [model_id(model, out) for model in self.models], self.settings)
        model = file_name_part(PurePath(self.record["model"]).stem, 32).rstrip(".")
        stem = f"audit.{model}.{audit_id[:8]}"
        if name:
            require_replaceable(out / name, AUDIT_MARK)
        paths = [out / name] if name else _free_paths(out, stem, audit_id)
        start = {"id": audit_id, "csv_digest": sha256(self.csv).hexdigest()}
        record = {**start, **self.record, "outputs": [path.name for path in paths]}
        data = json.dumps(record, allow_nan=False).encode() + b"\n"
        return list(
            zip(paths, [page(record, self.shown, self.subject), data, self.csv], strict=False)
        )


@dataclass(frozen=True)
class Audited:
    problems: list[Record]  # for each picture or row that could not be used
    record: Record | None  # None if that was all of them
    files: AuditFiles | None = None  # a shard has none


def fields_of(findings: Mapping[CheckRow, Finding]) -> Record:
    """Returns the record's list of checks, and each check's own fields."""
    fields = {key: value for finding in findings.values() for key, value in finding.fields.items()}
    return {"checks": [check.summary(finding) for check, finding in findings.items()], **fields}


def error_record(start: Record, problem: Problem) -> Record:
    """Returns the record of a picture that was left out."""
    given = problem.image.given
    return {**start, "image": given, "error": f"{given}: {problem.message}"}


def _free_paths(out: Path, stem: str, audit_id: str) -> list[Path]:
    """The page and the record give their id near their start, and the record the CSV's digest.

    So a CSV that somebody has edited is kept.
    """

    def starts_with(path: Path, text: str) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return text.encode() in file.read(400)

    def are_free(html: Path, record: Path, csv: Path) -> bool:
        if any(os.path.lexists(p) and not starts_with(p, audit_id) for p in (html, record)):
            return False
        is_plain = csv.is_file() and not csv.is_symlink()
        return not os.path.lexists(csv) or (is_plain and starts_with(record, file_digest(csv)))

    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    choices = ([out / f"{name}.{suffix}" for suffix in ("html", "json", "csv")] for name in stems)
    return next(paths for paths in choices if are_free(*paths))
