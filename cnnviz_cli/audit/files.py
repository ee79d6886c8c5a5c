"""An audit's page, record and CSV, named so that only the same audit's files are replaced."""

import csv
import io
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePath

from cnnviz_cli import __version__
from cnnviz_cli.audit.comparison import Comparison
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.page.gallery import Illustrations
from cnnviz_cli.audit.page.render import page
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.running.session import input_settings
from cnnviz_cli.store.folder import path_id, require_replaceable
from cnnviz_cli.store.publisher import model_id
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.files import digest_of, file_digest
from cnnviz_cli.support.text import as_cell, file_name_part
from cnnviz_cli.tasks.evaluation import Evaluation

AUDIT_MARK = b'<meta name="cnnviz-audit"'


@dataclass(frozen=True)
class AuditFiles:
    """The files of a finished audit, ready for any folder."""

    record: Record  # with names that are safe to publish
    shown: Illustrations
    table: bytes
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
        table: bytes,
    ) -> "AuditFiles":
        sessions = [
            inputs.session,
            *(x.session for x in (inputs.other.pipelines if inputs.other else ())),
        ]
        sessions = [session for session in sessions if session.has_model]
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
            *filter(any, [[options.only, options.skip, options.group]]),
            [options.sample, options.mistakes, len(inputs.training) > 0],
            # Pictures from memory have no place, so their content and truth tell them apart.
            [(file_digest(i.path), dataset.truths.get(i)) for i in dataset.images if i.file],
            options.truth if isinstance(options.truth, tuple) else None,
        )
        about: Record = {"model": None, "model_digest": None, "settings": {"version": __version__}}
        for session in sessions[:1]:
            model = session.model
            about = {"model": model.source.short_name, "model_digest": model.digest}
            about["settings"] = input_settings(session)
        models = [session.model for session in sessions]
        return cls({**record, **about}, shown, table, subject, paths, models, settings)

    def __call__(self, out: Path, name: str | None) -> list[tuple[Path, bytes]]:
        """Return each file's path and content: the page alone if it has a `name`, else all."""
        places = [path_id(path, out) for path in self.paths]
        audit_id = digest_of(places, [model_id(model, out) for model in self.models], self.settings)
        model = file_name_part(PurePath(self.record["model"] or "data").stem, 32).rstrip(".")
        stem = f"audit.{model}.{audit_id[:8]}"
        if name:
            require_replaceable(out / name, AUDIT_MARK)
        paths = [out / name] if name else _free_paths(out, stem, audit_id)
        start = {"id": audit_id, "csv_digest": sha256(self.table).hexdigest()}
        record = {**start, **self.record, "outputs": [path.name for path in paths]}
        data = json.dumps(record, allow_nan=False).encode() + b"\n"
        return list(
            zip(paths, [page(record, self.shown, self.subject), data, self.table], strict=False)
        )


def spreadsheet(
    scored: Evaluation,
    problems: Sequence[Problem],
    findings: Mapping[CheckRow, Finding],
    comparison: Comparison | None,
) -> bytes:
    """Returns the CSV, with a row for each picture of every split. What was left out comes last."""
    dataset, changes = scored.dataset, {}
    if comparison:
        images = comparison.ours.images
        changes = {images[row]: key for key, rows in comparison.changes.items() for row in rows}

    def cells(image: InputFile, own: Mapping[str, str | int], left_out: str = "") -> dict[str, str]:
        row = {"path": image.public_name, "truth": scored.truth_text(image), **own}
        row["split"] = dataset.splits.get(image, "")
        row |= {"against": changes.get(image, "")} if comparison else {}
        row |= {check.name: finding.flagged.get(image, "") for check, finding in findings.items()}
        return {key: as_cell(str(text)) for key, text in {**row, "left_out": left_out}.items()}

    rows = [cells(image, scored.cells(row)) for row, image in enumerate(scored.images)]
    listed = {*scored.images, *(problem.image for problem in problems)}
    rows += [cells(image, {}) for image in dataset.images if image not in listed]
    rows += [cells(problem.image, {}, problem.message) for problem in problems]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def _free_paths(out: Path, stem: str, audit_id: str) -> list[Path]:
    """The page and the record give their id near their start, and the record the CSV's digest.

    So a CSV that somebody has edited is kept.
    """

    def starts_with(path: Path, text: str) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            return text.encode() in file.read(400)

    def are_free(html: Path, record: Path, table: Path) -> bool:
        if any(os.path.lexists(p) and not starts_with(p, audit_id) for p in (html, record)):
            return False
        is_plain = table.is_file() and not table.is_symlink()
        return not os.path.lexists(table) or (is_plain and starts_with(record, file_digest(table)))

    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    choices = ([out / f"{name}.{suffix}" for suffix in ("html", "json", "csv")] for name in stems)
    return next(paths for paths in choices if are_free(*paths))
