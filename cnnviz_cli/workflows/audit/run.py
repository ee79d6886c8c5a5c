"""`cnnviz audit`, from the pictures to the record and the page."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.output.audit.findings import findings
from cnnviz_cli.output.audit.page import PAGE_BYTES, page
from cnnviz_cli.output.audit.pictures import Illustrations
from cnnviz_cli.output.folder import OutputFolder, path_id, require_replaceable, write_file
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import file_name_part
from cnnviz_cli.workflows.audit import against, gallery
from cnnviz_cli.workflows.audit.recipes import better_input
from cnnviz_cli.workflows.audit.scoring import Scored, score, store_for
from cnnviz_cli.workflows.audit.study import SAMPLE, study_classes
from cnnviz_cli.workflows.audit.summary import summarise
from cnnviz_cli.workflows.audit.truth import read_truth
from cnnviz_cli.workflows.audit.viewer import kind_of, maps_cheaply, refuse_segmenters
from cnnviz_cli.workflows.publisher import input_settings, model_id
from cnnviz_cli.workflows.session import Session

MOST_ILLUSTRATED = 12  # shortcuts
AUDIT_MARK = b'<meta name="cnnviz-audit"'


@dataclass(frozen=True)
class Request:
    truth: Path | None = None
    against: Session | None = None
    mistakes: int = 24
    sample: int = SAMPLE
    shard: tuple[int, int] | None = None
    skip_existing: bool = False


@dataclass(frozen=True)
class Audited:
    problems: list[Record]  # for each picture or row that could not be used
    record: Record | None  # None if that was all of them
    # For a folder, and perhaps a name for the page. A shard has none.
    files: Callable[[Path, str | None], list[tuple[Path, bytes]]] = lambda out, name: []


def audit(
    session: Session, images: Sequence[Found], request: Request, out: Path
) -> Iterator[Record]:
    done = audited(session, images, request, out)
    files = done.files(out, None)
    for path, content in files:
        write_file(path, content)
    yield from done.problems
    if done.record is None:
        raise CnnvizError("No picture could be audited.")
    yield {**done.record, "outputs": [str(path) for path, _ in files]}


def audited(session: Session, images: Sequence[Found], request: Request, out: Path) -> Audited:
    """It writes only the scores, which it keeps in `out`."""
    refuse_segmenters(session, "audit")
    images = distinct(images)
    session, truth = read_truth(session, images, request.truth)
    notices = [*session.announce(), *truth.notices]
    other = request.against and against.matched(request.against, session)
    for notice in truth.notices:
        session.notify(notice)
    OutputFolder(out).check_writable()
    part, parts = request.shard or (1, 1)
    share = images[part - 1 :: parts]
    # A row with no file belongs to no shard, so it waits for the run that merges them.
    own = set(share)
    session.announce_passed_over(share)
    problems = [one for one in truth.problems if not request.shard or one.image in own]
    usable = [one for one in share if one.error or one in truth.answers or not truth.source]
    scored, unreadable = score(
        session, usable, truth, store_for(session, out), request.skip_existing
    )
    theirs = None
    if other:
        theirs, failed = score(
            other, scored.images, truth, store_for(other, out), request.skip_existing
        )
        if failed:
            name = other.model.source.short_name
            unreadable += [replace(one, message=f"with {name}: {one.message}") for one in failed]
            scored, _ = score(session, theirs.images, truth, store_for(session, out), reuse=True)
    problems = [*unreadable, *problems]
    record, mistakes = summarise(scored, problems, request.mistakes)
    record = {**session.new_record("audit"), **record, "notices": notices}
    failures = [one.record(session, "audit") for one in problems]
    if request.shard:
        return Audited(failures, {**_with_names(record, _given), "shard": f"{part}/{parts}"})
    if not scored.images:
        return Audited(failures, None)
    shown = Illustrations(mistakes=gallery.mistake_strips(scored, mistakes))
    _examine(scored, theirs, request.sample, record, shown)
    public = _public(session, request, record)
    record["findings"] = public["findings"] = [one.text for one in findings(public)]
    files = partial(_files, session, images, request, public, shown)
    return Audited(failures, _with_names(record, _given), files)


def _examine(
    scored: Scored, theirs: Scored | None, sample: int, record: Record, shown: Illustrations
) -> None:
    """Adds all that takes more than the scores."""
    classifies = kind_of(scored.session) != "regression"
    studies = study_classes(scored, sample) if classifies else []
    shortcuts = [one for study in studies for one in study.shortcuts]
    shortcuts.sort(key=lambda one: one[0]["pasted"]["before"] - one[0]["pasted"]["after"])
    record["shortcuts"] = [one for one, _ in shortcuts]
    record["searched"] = [study.index for study in studies if study.searched]
    fed = None if scored.truth is None else better_input(scored, scored.truth)
    # With the labels in the wrong order, any recipe that breaks the model gains.
    reordered = record.get("better_order") or {"accuracy": 0}
    record["better_input"] = fed if fed and fed["accuracy"] > reordered["accuracy"] else None
    shown.shortcuts = [strips for _, strips in shortcuts[:MOST_ILLUSTRATED]]
    shown.classes = [study.view for study in studies if maps_cheaply(scored.session)]
    cells = gallery.cell_rows(scored) if classifies else {}
    if theirs:
        record["against"], rows, changed = against.compare(scored, theirs)
        shown.moved = against.moved_evidence(scored, theirs, rows)
        cells = changed | cells
    shown.groups, shown.listed = gallery.groups_of(scored, cells, PAGE_BYTES - shown.size)


def _public(session: Session, request: Request, record: Record) -> Record:
    public = {
        **_with_names(record, lambda image: image.public_name),
        "model": session.model.source.short_name,
        "model_digest": session.model.digest,
        "settings": input_settings(session),
    }
    if request.against:
        public["against"]["model"] = against.public_name(request.against, session)
    return public


def _files(
    session: Session,
    images: Sequence[Found],
    request: Request,
    public: Record,
    shown: Illustrations,
    out: Path,
    name: str | None,
) -> list[tuple[Path, bytes]]:
    model, other = session.model, request.against and request.against.model
    folders = tuple(os.path.join(image.search.folder, "") for image in images if image.search)
    searched = {*folders, *(one.given for one in images if not one.given.startswith(folders))}
    audit_id = digest_of(
        sorted(path_id(Path(one), out) for one in searched),
        [(model_id(one, out), one.chosen_head) for one in (model, other) if one],
        request.truth and path_id(request.truth, out),
    )
    stem = f"audit.{file_name_part(PurePath(public['model']).stem, 32)}.{audit_id[:8]}"
    if name:
        require_replaceable(out / name, AUDIT_MARK)
    paths = [out / name] if name else _free_paths(out, stem, audit_id)
    public = {"id": audit_id, **public, "outputs": [path.name for path in paths]}
    subject = os.path.commonpath([os.path.abspath(one) for one in searched])
    html = page(public, shown, os.path.basename(subject))
    data = json.dumps(public, allow_nan=False).encode() + b"\n"
    return list(zip(paths, [html, data], strict=False))


def _free_paths(out: Path, stem: str, audit_id: str) -> list[Path]:
    """Only this audit's own earlier files, which give its id near their start, are replaced."""

    def is_free(path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return not os.path.lexists(path)
        with path.open("rb") as file:
            return audit_id.encode() in file.read(400)

    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    pairs = ([out / f"{one}.html", out / f"{one}.json"] for one in stems)
    return next(pair for pair in pairs if all(map(is_free, pair)))


def _given(image: Found) -> str:
    return image.given


def _with_names(value: Any, name: Callable[[Found], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_names(inner, name) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_names(inner, name) for inner in value]
    return name(value) if isinstance(value, Found) else value
