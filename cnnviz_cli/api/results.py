"""What the Python interface gives back. Pictures are drawn when they are asked for."""

import base64
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from cnnviz_cli.engine.predictions import Prediction
from cnnviz_cli.images.find import EXTENSIONS
from cnnviz_cli.output.folder import write_file
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Bytes, Floats
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import printable, score_text

# Given a folder, and a file's name or None for the command line's names.
Files = Callable[[Path, str | None], Iterable[tuple[Path, bytes]]]
SHOWN_SIDE = 1600


def frozen(values: Any) -> Any:
    copy = np.array(values)
    copy.flags.writeable = False
    return copy


@dataclass(frozen=True, eq=False)
class Result:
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
        said = "".join(f"<div>{_text(line)}</div>" for line in (*lines, *self.notices))
        return f"<div>{body}{said}</div>"


@dataclass(frozen=True, eq=False)
class Predictions(Result, Sequence[Prediction]):
    """An image's likeliest classes, best first."""

    classes: tuple[Prediction, ...]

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
            f"<tr><td>{score_text(one.probability, one.logit)}</td><td>{one.index}</td>"
            f'<td style="text-align: left">{_text(one.label)}</td></tr>'
            for one in self
        )
        return self._html(f"<table>{rows}</table>")


@dataclass(frozen=True, eq=False)
class Drawn(Result):
    _draw: Sequence[Callable[[], Image.Image]] = field(repr=False)
    _files: Files = field(repr=False)

    @property
    def picture(self) -> Image.Image:
        """The main one."""
        return self._draw[0]().copy()

    @property
    def pictures(self) -> list[Image.Image]:
        return [draw().copy() for draw in self._draw]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """To a .png file or, under the command line's names, a folder. Gives the main file."""
        return _save(Path(path), ".png", self._files)

    @property
    def _caption(self) -> tuple[str, ...]:
        return (f"The first of {len(self._draw)} pictures",) * (len(self._draw) > 1)

    def _repr_png_(self) -> bytes:
        picture, buffer = self.picture, io.BytesIO()
        picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        picture.save(buffer, "PNG")
        return buffer.getvalue()

    def _repr_html_(self) -> str:
        source = "data:image/png;base64," + base64.b64encode(self._repr_png_()).decode()
        tag = f'<img alt="{type(self).__name__}" style="max-width: 100%" src="{source}">'
        return self._html(tag, *self._caption)


@dataclass(frozen=True, eq=False)
class Gradcam(Drawn):
    """Where the evidence for one class is, in one image."""

    prediction: Prediction  # the class that is explained
    method: str
    layer: str | None
    peak: tuple[int, int] | None  # x and y in the upright original; None for an empty map
    heatmap: Floats = field(repr=False)  # 0–1, at the map's own resolution
    _enlarged: Callable[[], Floats] = field(repr=False)

    @property
    def overlay(self) -> Image.Image:
        return self.picture

    @property
    def empty(self) -> bool:
        return not self.heatmap.any()

    def on_image(self) -> Floats:
        """The heatmap with a value for each pixel of the original, each cell in its true place."""
        return self._enlarged()

    @property
    def _caption(self) -> tuple[str, ...]:
        said, how = self.prediction, " at ".join(filter(None, [self.method, self.layer]))
        versus = "".join(f" versus {r['versus']['label']}" for r in self._records if "versus" in r)
        return (f"{said.label}, {score_text(said.probability, said.logit)}{versus}: {how}",)


@dataclass(frozen=True, eq=False)
class Activations(Drawn):
    """What some layers did with one image. There is a record for each layer."""

    layers: tuple[str, ...]
    _maps: Sequence[Floats] = field(repr=False)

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


@dataclass(frozen=True, eq=False)
class Audit(Result):
    """What is wrong with a model. After its own record come those of unusable pictures."""

    accuracy: float | None
    findings: tuple[str, ...]
    html: str = field(repr=False)  # the whole page
    _files: Files = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """To an .html file or, under the command line's names, a folder. Gives the page."""
        return _save(Path(path), ".html", self._files)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        frame = 'title="Audit" sandbox="allow-scripts" style="width: 100%; height: 720px"'
        return f'<iframe {frame} srcdoc="{escape(self.html)}"></iframe>'


def _save(path: Path, suffix: str, files: Files) -> Path:
    ending = "" if path.is_dir() else path.suffix.lower()
    if ending != suffix and (EXTENSIONS.fullmatch(ending) or ending in (".pdf", ".svg", ".npy")):
        raise CnnvizError(f"Cannot save this as {ending}. Give a {suffix} file, or a folder.")
    made = list(files(path.parent, path.name) if ending == suffix else files(path, None))
    for target, content in made:
        write_file(target, content)
    return made[0][0]


def _text(text: str) -> str:
    """Jupyter reads what is between two dollars as mathematics, unless a tag parts them."""
    return escape(printable(text)).replace("$", "<span>$</span>")
