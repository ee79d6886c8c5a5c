"""`audit` and `check`, each as a stream of records for the command line, and as a result."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from cnnviz_cli.api.other_model import open_other
from cnnviz_cli.api.results import Audit, Check
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.memory import from_memory
from cnnviz_cli.images.decode import large_pictures
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.review import AuditOptions, CheckOptions, ReviewOptions
from cnnviz_cli.render.ci import CiFiles
from cnnviz_cli.running.session import NoModel, Session, find_inputs
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, ImageError

if TYPE_CHECKING:
    from cnnviz_cli.api.lens import Lens


def run_audit(lens: "Lens", paths: Sequence[str], options: AuditOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.audit import audit

    return audit(_inputs(lens, paths, options), options)


def run_audit_without_model(
    session: NoModel,
    paths: Sequence[str],
    options: AuditOptions,
    labels: Path | Sequence[str] | None,
) -> Iterator[Record]:
    from cnnviz_cli.commands.audit import audit

    training = _checked(find_inputs([str(options.train)]), options) if options.train else ()
    with large_pictures:
        yield from audit(Inputs(session, find_inputs(paths), training, labels=labels), options)


def run_check(lens: "Lens", paths: Sequence[str], options: CheckOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.check import check

    return check(_inputs(lens, paths, options), options)


def audit(lens: "Lens", images: Any, options: AuditOptions, writes: bool) -> Audit:
    from cnnviz_cli.commands.audit import audited

    if options.shard and not writes:
        raise CnnvizError("--shard needs --out, the folder that keeps the scores.")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = _inputs(lens, images, options, Path(scratch))
        done = audited(inputs, options, options.out if writes else None)
        if done.record is None:
            raise ImageError(f"No picture could be audited. {done.problems[0]['error']}")
        files = done.files(Path(scratch), None) if done.files else []
    page = files[0][1].decode() if files else ""  # a shard has none
    findings = tuple(done.record.get("findings", ()))
    records, accuracy = [done.record, *done.problems], done.record["accuracy"]
    result = Audit(records, accuracy, findings, page, done.files or _no_page)
    if writes and files:
        result.save(options.out)
    return result


def check(lens: "Lens", images: Any, options: CheckOptions, writes: bool) -> Check:
    from cnnviz_cli.commands.check import check

    files = CiFiles.of(options, lens.options)
    with files.telling(), tempfile.TemporaryDirectory() as scratch:
        chosen = options if writes else replace(options, out=Path(scratch, "out"))
        records = list(files.noted(check(_inputs(lens, images, chosen, Path(scratch)), chosen)))
    if not writes:
        records = [{k: v for k, v in record.items() if k != "outputs"} for record in records]
    return Check(records)


def _no_page(folder: Path, name: str | None) -> list[tuple[Path, bytes]]:
    raise CnnvizError("A shard has no page. Audit once more, with --skip-existing in its place.")


def _inputs(
    lens: "Lens", images: Any, options: ReviewOptions, scratch: Path | None = None
) -> Inputs:
    """`scratch` keeps the pictures that come from memory. The command line has none."""
    session = lens.session

    def gathered(data: Any, truth: Sequence[Any] | None, noun: str) -> list[InputFile] | Dataset:
        data = list(data) if isinstance(data, GeneratorType | map | filter) else data
        paths = _paths(data)
        if paths is not None and truth is None:
            return session.find(paths, but=getattr(options, "masks", None))
        if scratch is None:
            raise CnnvizError("--truth and --train take a path.")
        if options.table and noun == "image":
            raise CnnvizError("Pictures in memory have no paths, so `truth` must be a list.")
        if paths and any(map(os.path.isdir, paths)):
            raise CnnvizError("With a list as `truth`, give a list of files in the same order.")
        data = paths if paths and not isinstance(data, set | frozenset) else data
        return from_memory(data, truth, session.model, session.value_range, scratch, noun)

    found = gathered(images, None if isinstance(options.truth, Path) else options.truth, "image")
    training: Sequence[InputFile] = ()
    if options.train is not None:
        given = gathered(options.train, None, "training image")
        training = _checked(given.images if isinstance(given, Dataset) else given, options)

    def resized(size: Size) -> Session:
        return lens.beside(lens.options.model, input_size=size.as_typed).session

    other = open_other(lens, options)
    if isinstance(found, Dataset) and found.is_fitted:
        if other:
            pipelines = [x._replace(session=_uncropped(x.session)) for x in other.pipelines]
            other = replace(other, pipelines=pipelines)
        return Inputs(_uncropped(session), found, training, other)
    return Inputs(session, found, training, other, resized if lens.options.input_size else None)


def _checked(training: Sequence[InputFile], options: ReviewOptions) -> Sequence[InputFile]:
    if isinstance(options.train, Path) and not os.path.isdir(options.train):
        raise CnnvizError(f"--train {options.train} is not a folder.")
    if len(training) == 1 and training[0].error:
        raise CnnvizError(f"--train {training[0].given}: {training[0].error}")
    return training


def _uncropped(session: Session) -> Session:
    """Returns the session for pictures that a loader has already cropped and transformed."""
    return replace(session.with_choices(chosen_crop=None, transform=None), chosen_fit="stretch")


def _paths(data: Any) -> list[str] | None:
    """The paths, if that is all that `data` holds."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    is_column = getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O")
    if not (is_column or isinstance(data, list | tuple | set | frozenset)):
        return None
    if not len(data):
        raise ImageError("This needs pictures, and the list is empty.")
    are_paths = all(isinstance(item, str | os.PathLike) for item in data)
    if not are_paths:
        return None
    return (sorted if isinstance(data, set | frozenset) else list)(map(os.fspath, data))
