"""What the Python interface gives back. Pictures are drawn when they are asked for."""

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from PIL import Image

from cnnviz_cli.images.find import EXTENSIONS
from cnnviz_cli.models.predictions import Prediction
from cnnviz_cli.options.common import DEFAULT_OUT
from cnnviz_cli.store.folder import write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Bytes, Floats
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import printable, score_text

if TYPE_CHECKING:
    from cnnviz_cli.commands import concepts
    from cnnviz_cli.commands.activations import View, Viewer
    from cnnviz_cli.commands.figure import Drawing
    from cnnviz_cli.commands.filters import FilterVisualiser, Sheet
    from cnnviz_cli.commands.gradcam import Explained, Explainer
    from cnnviz_cli.commands.predict import Predictor
    from cnnviz_cli.commands.why import Answer, Questioner
    from cnnviz_cli.render.heatmaps import Explanation, Painter
    from cnnviz_cli.running.runner import Input, PictureCommand
    from cnnviz_cli.store.records import GradcamRecord

# Makes a result's files, given a folder and a file's name. None gives the command line's names.
Files = Callable[[Path, str | None], Iterable[tuple[Path, bytes]]]
SHOWN_SIDE, SHOWN_LINES = 1600, 20


def frozen(values: Any) -> Any:
    """Returns a copy as an array that cannot be changed."""
    copy = np.array(values)
    copy.flags.writeable = False
    return copy


@dataclass(frozen=True, eq=False)
class Result:
    """What every result has: its records and notices."""

    _records: Sequence[Record] = field(repr=False)

    @property
    def records(self) -> list[Record]:
        """What `--json` prints, less the `outputs`."""
        return deepcopy(list(self._records))

    @property
    def record(self) -> Record:
        """The first of `records`, and usually the only one."""
        return deepcopy(self._records[0])

    @property
    def notices(self) -> tuple[str, ...]:
        """Sentences that qualify this result."""
        return tuple(self._records[0]["notices"])

    def _html(self, body: str, *lines: str) -> str:
        notes = "".join(f"<div>{_text(line)}</div>" for line in (*lines, *self.notices))
        return f"<div>{body}{notes}</div>"


@dataclass(frozen=True, eq=False)
class Predictions(Result, Sequence[Prediction]):
    """An image's likeliest classes or, from a detector, its boxes. The best come first."""

    classes: tuple[Prediction, ...]

    @classmethod
    def of(cls, command: "Predictor", image: "Input", record: Record) -> "Predictions":
        answers = record[command.session.probe.task.answer_field]
        return cls(_records_of(command, image, record), tuple(map(Prediction.of_record, answers)))

    @overload
    def __getitem__(self, index: int) -> Prediction: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Prediction, ...]: ...
    def __getitem__(self, index: int | slice) -> Prediction | tuple[Prediction, ...]:
        return self.classes[index]

    def __len__(self) -> int:
        return len(self.classes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self.classes == tuple(other)

    def __hash__(self) -> int:
        return hash(self.classes)

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><td>{score_text(entry.probability, entry.logit)}</td><td>{entry.index}</td>"
            f'<td style="text-align: left">{_text(entry.label)}</td></tr>'
            for entry in self
        )
        return self._html(f"<table>{rows}</table>")


@dataclass(frozen=True, eq=False)
class Drawn(Result):
    """A result with pictures. It holds no closure, so that it can be pickled."""

    _draw: Sequence[Callable[[], Image.Image]] = field(repr=False)
    _files: Files = field(repr=False)

    @property
    def picture(self) -> Image.Image:
        """The main picture."""
        return self._draw[0]().copy()

    @property
    def pictures(self) -> list[Image.Image]:
        return [draw().copy() for draw in self._draw]

    def save(self, path: str | os.PathLike[str] = DEFAULT_OUT) -> Path:
        """Writes the pictures, and gives the main one's path.

        Args:
            path: A .png file, or a folder, in which they get the command line's names.
        """
        return _save(Path(path), ".png", self._files)

    @property
    def _caption(self) -> tuple[str, ...]:
        return (f"The first of {len(self._draw)} pictures",) if len(self._draw) > 1 else ()

    def _repr_png_(self) -> bytes:
        return _preview(self.picture)

    def _repr_html_(self) -> str:
        source = "data:image/png;base64," + base64.b64encode(self._repr_png_()).decode()
        tag = f'<img alt="{type(self).__name__}" style="max-width: 100%" src="{source}">'
        return self._html(tag, *self._caption)


@dataclass(frozen=True, eq=False)
class GradcamMap:
    """Where the evidence for one class is, by one method at one layer."""

    prediction: Prediction  # the class that is explained
    method: str
    layer: str | None
    # x and y in the upright original, and any z or frame, as in the record. None for an empty map.
    peak: tuple[int, ...] | None
    heatmap: Floats = field(repr=False)  # 0–1, at the map's own resolution
    _enlarged: Callable[[], Floats] = field(repr=False)
    _overlay: Callable[[], Image.Image] = field(repr=False)

    @classmethod
    def of_explanation(
        cls, explanation: "Explanation", record: "GradcamRecord", painter: "Painter"
    ) -> "GradcamMap":
        heatmap, photo, peak = explanation.heatmap, painter.photo, record["peak"]
        return cls(
            Prediction.of_record(record.get("detection") or record["class"]),
            explanation.method,
            record["layer"],
            tuple(peak.values()) if peak else None,
            frozen(heatmap.values),
            partial(heatmap.on, photo.size, photo.seen),
            partial(painter.picture, "overlay", explanation),
        )

    @property
    def overlay(self) -> Image.Image:
        """The map in colour over the photo."""
        return self._overlay().copy()

    @property
    def empty(self) -> bool:
        """Whether there is no positive evidence."""
        return not self.heatmap.any()

    def on_image(self) -> Floats:
        """The heatmap with a value for each pixel of the original, each cell in its true place."""
        return self._enlarged()


@dataclass(frozen=True, eq=False)
class Gradcam(Drawn, GradcamMap):
    """The maps of one image. There is usually one, and its fields are the result's own."""

    maps: tuple[GradcamMap, ...] = field(repr=False)  # in the order of the records

    @classmethod
    def of(cls, command: "Explainer", image: "Input", explained: "Explained") -> "Gradcam":
        painter = command.painter(image.photo)
        pairs = [pair for layer in explained for pair in zip(*layer, strict=True)]
        maps = tuple(GradcamMap.of_explanation(*pair, painter) for pair in pairs)
        return cls(
            **vars(maps[0]),
            maps=maps,
            _records=_records_of(command, image, explained),
            _draw=[partial(painter.picture, "overlay", explanation) for explanation, _ in pairs],
            _files=partial(command.files, image, explained),
        )

    @property
    def _caption(self) -> tuple[str, ...]:
        shown, how = self.prediction, " at ".join(filter(None, [self.method, self.layer]))
        rival = self._records[0].get("versus")
        versus = f" versus {rival['label']}" if rival else ""
        first = f"{shown.label}, {score_text(shown.probability, shown.logit)}{versus}: {how}"
        return (first, *super()._caption)


@dataclass(frozen=True, eq=False)
class Why(Drawn):
    """Why one image got its answer."""

    prediction: Prediction  # the class that is explained
    rival: Prediction | None
    summary: tuple[str, ...]  # the sentences that the command line prints

    @classmethod
    def of(cls, command: "Questioner", image: "Input", answer: "Answer") -> "Why":
        explained, *rivals = (predicted for predicted, _ in answer.maps)
        return cls(
            _records_of(command, image, answer),
            [answer.sheet],
            partial(command.files, image, answer),
            explained,
            rivals[0] if rivals else None,
            tuple(answer.record["summary"]),
        )

    @property
    def edits(self) -> dict[str, Record]:
        """Each edit's entry in the record, by its name."""
        return {entry["edit"]: entry for entry in self.record["edits"]}

    @property
    def neighbours(self) -> list[Record]:
        """The most similar pictures of `train`, the nearest first."""
        return list(self.record["neighbours"])

    @property
    def _caption(self) -> tuple[str, ...]:
        return self.summary


@dataclass(frozen=True, eq=False)
class Concepts(Drawn):
    """What some classes are recognised by. There is a record and a picture for each class."""

    @classmethod
    def of(
        cls, command: "concepts.ConceptFinder", sheets: Sequence["concepts.Sheet"]
    ) -> "Concepts":
        pictures = [sheet.picture.copy for sheet in sheets]
        return cls(list(map(command.record, sheets)), pictures, partial(command.files, sheets))

    @property
    def concepts(self) -> dict[str, list[Record]]:
        """Each class's concepts by its label, largest first."""
        return {record["class"]["label"]: record["concepts"] for record in self.records}

    @property
    def notices(self) -> tuple[str, ...]:
        return _all_notices(self._records)


@dataclass(frozen=True, eq=False)
class Activations(Drawn):
    """What some layers did with one image. There is a record for each layer."""

    layers: tuple[str, ...]
    _maps: Sequence[Floats] = field(repr=False)

    @classmethod
    def of(cls, command: "Viewer", image: "Input", view: "View") -> "Activations":
        return cls(
            _records_of(command, image, view),
            [page.draw for page in view.pages],
            partial(command.files, image, view),
            tuple(layer.name for layer in view.layers),
            [frozen(layer.maps) for layer in view.layers],
        )

    @property
    def maps(self) -> Mapping[str, Floats]:
        """Each layer's output, height × width × channels."""
        return dict(zip(self.layers, self._maps, strict=True))


@dataclass(frozen=True, eq=False)
class Filters(Drawn):
    """What some filters or classes look for. There is a record for each sheet of 64."""

    layer: str
    indices: tuple[int, ...]
    patterns: Bytes = field(repr=False)  # filters × height × width × channels

    @classmethod
    def of(cls, command: "FilterVisualiser", sheets: Sequence["Sheet"]) -> "Filters":
        records = list(map(command.record, sheets))
        patterns = [pattern for sheet in sheets for pattern in sheet.patterns]
        return cls(
            records,
            [sheet.picture.copy for sheet in sheets],
            partial(command.files, sheets),
            records[0]["layer"],
            tuple(pattern.index for pattern in patterns),
            frozen([pattern.picture for pattern in patterns]),
        )


@dataclass(frozen=True, eq=False)
class Audit(Result):
    """What is wrong with a model. After its own record come those of unusable pictures."""

    accuracy: float | None
    findings: tuple[str, ...]
    html: str = field(repr=False)  # the whole page
    _files: Files = field(repr=False)

    def save(self, path: str | os.PathLike[str] = DEFAULT_OUT) -> Path:
        """Writes the page, and gives its path.

        Args:
            path: An .html file, or a folder, in which the command line's files are written.
        """
        return _save(Path(path), ".html", self._files)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        frame = 'title="Audit" sandbox="allow-scripts" style="width: 100%; height: 720px"'
        return f'<iframe {frame} srcdoc="{escape(self.html)}"></iframe>'


@dataclass(frozen=True, eq=False)
class Check(Result):
    """Whether a model is fit to ship. There is a record for each picture and each overall check."""

    @property
    def passed(self) -> bool:
        """True where the command line would exit with 0."""
        return all(record["passed"] for record in self._records)

    @property
    def failures(self) -> tuple[str, ...]:
        """A sentence for each thing that failed, starting with the picture or the check."""
        return tuple(
            f"{record.get('image') or record['check']}: {failure}"
            for record in self._records
            for failure in record["failures"]
        )

    @property
    def notices(self) -> tuple[str, ...]:
        return _all_notices(self._records)

    def __bool__(self) -> bool:
        return self.passed  # or `assert lens.check(...)` would always hold

    def __repr__(self) -> str:
        return f"Check(passed={self.passed}, failures={len(self.failures)})"

    def _repr_html_(self) -> str:
        return self._html("", "Passed." if self.passed else "Failed.", *self.failures[:SHOWN_LINES])


@dataclass(frozen=True, eq=False)
class Figure(Result):
    """A grid for print, with a row for each photo and a column for each map."""

    _drawing: "Drawing" = field(repr=False)

    @property
    def picture(self) -> Image.Image:
        """The figure at its own resolution."""
        return self._drawing.picture()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the figure, and gives its path. Only an earlier figure is replaced.

        Args:
            path: A .pdf, .svg or .png file.
        """
        self._drawing.save(Path(path))
        return Path(path)

    def _repr_png_(self) -> bytes:
        return _preview(self.picture)


def _records_of(command: "PictureCommand[Any]", image: "Input", computed: Any) -> list[Record]:
    about = partial(command.session.about, command.name, image.image)
    frame = {} if image.frame is None else {"frame": image.frame}
    return [about(record) | frame for record in command.records(computed)]


def _all_notices(records: Iterable[Record]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(notice for record in records for notice in record["notices"]))


def _preview(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def _save(path: Path, suffix: str, files: Files) -> Path:
    ending = "" if path.is_dir() else path.suffix.lower()
    if ending != suffix and (
        EXTENSIONS.fullmatch(ending) or ending in (".pdf", ".svg", ".npy", ".gz", ".nii", ".mp4")
    ):
        more = ' With save="nifti", a folder gets the NIfTI map.' * (ending in (".nii", ".gz"))
        raise CnnvizError(f"Cannot save this as {ending}. Give a {suffix} file, or a folder.{more}")
    made = list(files(path.parent, path.name) if ending == suffix else files(path, None))
    for target, content in made:
        write_file(target, content)
    return made[0][0]


def _text(text: str) -> str:
    """Jupyter reads what is between two dollars as mathematics, unless a tag parts them."""
    return escape(printable(text)).replace("$", "<span>$</span>")
