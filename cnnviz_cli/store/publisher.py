"""Gives a run's files their names and their stored records, and knows them again later."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from cnnviz_cli.images.decode import require_sample
from cnnviz_cli.images.find import InputFile, sample_digest
from cnnviz_cli.models.model import Model
from cnnviz_cli.render.captions import RANDOM_WEIGHTS
from cnnviz_cli.running.session import Session, input_settings
from cnnviz_cli.store.folder import Destination, OutputFolder, path_id
from cnnviz_cli.store.records import Record, is_whole, read_record
from cnnviz_cli.support.errors import ImageError, brief


@dataclass(frozen=True)
class Origin:
    """Which image a result is about, in terms that reveal no path."""

    image: InputFile
    path_id: str
    digest: str

    @classmethod
    def of(cls, image: InputFile, folder: Path) -> "Origin":
        require_sample(image.path)
        try:
            return cls(image, path_id(image.path, folder), sample_digest(image.path))
        except OSError as error:
            raise ImageError(f"cannot read the picture: {brief(error)}.") from error

    @property
    def stored(self) -> Record:
        return {"path_id": self.path_id, "digest": self.digest}


def model_caption(model: Model) -> str:
    """Names the model for a picture's title."""
    name = model.source.short_name
    return f"{name} ({RANDOM_WEIGHTS})" if model.source.is_random else name


def model_id(model: Model, folder: Path) -> str:
    """Names the model by where it is, so that one retrained over its file replaces its results."""
    source = model.source
    if model.likeness and source.live is None:
        return f"{model_id(replace(model, likeness=None), folder)}:{model.likeness.digest}"
    if source.from_hub:
        return f"hub:{source.name}"
    if source.live is not None:  # it has no path, so its weights identify it
        return f"live:{model.digest}"
    weights = "stock" if source.stock else path_id(source.path, folder) if source.path else "random"
    kind = source.entry.name if source.entry else "file"
    return ":".join(filter(None, [kind, weights, source.arch, source.weight_set]))


class Publisher:
    """Names the files of one run, and makes the record that is stored in each."""

    def __init__(
        self,
        session: Session,
        command: str,
        out: Path,
        inputs: Iterable[InputFile],
        settings: Record,
        name: str | None = None,
    ) -> None:
        """`name` is a file name that the user chose, in place of the usual ones."""
        self.folder = OutputFolder(out, (image.path for image in inputs), name)
        self.folder.check_writable()
        model = self._model = session.model
        self.model_caption = model_caption(model)
        self._shared = {
            **session.new_record(command),
            "model": model.source.short_name,
            "model_id": model_id(model, out),
            "model_digest": model.digest,
            "settings": {**input_settings(session), **settings},
        }

    def origin(self, image: InputFile) -> Origin:
        return Origin.of(image, self.folder.root)

    def target(
        self, about: Origin | str, words: Sequence[str], identity: object, product: str
    ) -> Destination:
        """Chooses a file's path. `about` is its image, whose subfolders are mirrored, or a stem."""
        place = PurePath(about.image.relative) if isinstance(about, Origin) else None
        model = PurePath(self._model.source.short_name).stem
        if self._model.source.is_random:
            model += "-random"
        which = about.path_id if isinstance(about, Origin) else None
        if self._model.source.inputs:
            identity = [identity, self._model.source.stored_inputs]
        if frames := self._shared["settings"].get("frames"):  # another part is another result
            identity = [identity, frames]
        return self.folder.target(
            Path(place.parent if place else ""),
            [place.stem if place else str(about), model, *words],
            [which, self._shared["command"], self._shared["model_id"], identity],
            product,
        )

    def stored(
        self,
        origin: Origin | None,
        target: Destination,
        record: Mapping[str, object],
        outputs: Sequence[Destination],
    ) -> Record:
        """Returns the record to put in the file `target`. It holds no path of this machine."""
        about = {"image": origin.image.public_name, "source": origin.stored} if origin else {}
        names = [output.path.relative_to(self.folder.root).as_posix() for output in outputs]
        return {
            **self._shared,
            **about,
            **record,
            "outputs": names,
            "id": target.id,
            "product": target.product,
        }

    def already_made(
        self, origin: Origin, targets: Iterable[Destination], marks: Record | None = None
    ) -> dict[Destination, Record] | None:
        """The stored records, if the same source, model and settings made all of the files."""
        expected = {key: self._shared[key] for key in ("schema", "model_digest", "settings")}
        expected |= {"source": origin.stored, **(marks or {})}
        found = {}
        for target in targets:
            record = read_record(target.path)
            if (
                not record
                or any(record.get(k) != v for k, v in expected.items())
                or not is_whole(target.path)
            ):
                return None
            found[target] = record
        return found


def skipped_record(stored: Record, fields: Iterable[str], targets: Iterable[Destination]) -> Record:
    """Rebuilds a skipped image's record from the one that is stored in its file."""
    kept = {key: stored[key] for key in fields if key in stored}
    return {**kept, "outputs": paths_of(targets), "skipped": True}


def paths_of(targets: Iterable[Destination]) -> list[str]:
    return [str(target.path) for target in targets]
