"""A Keras callback that shows where a model looks as it learns."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, get_args

import keras
import numpy as np
import tensorflow as tf

from cnnviz_cli.api import answers, inputs
from cnnviz_cli.api.inputs import File, Input
from cnnviz_cli.api.lens import Lens, load
from cnnviz_cli.api.options import Class, class_of_each, in_python, names_of
from cnnviz_cli.output.figure import INCH, Map, Row, lay_out
from cnnviz_cli.output.figure_files import require_writable, write_figure
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.stored import read_record
from cnnviz_cli.support.choices import Look
from cnnviz_cli.support.errors import CnnvizError, explained, require_choice
from cnnviz_cli.support.text import file_name_part, score_text
from cnnviz_cli.workflows.explaining import Explainer, Request
from cnnviz_cli.workflows.figure import MOST_ROWS, PHOTO

SHEET = "epochs.png"
MOST_COLUMNS = 12
COLUMN_WIDTH, DPI, PICTURE_SIDE = 1.2 * INCH, 180, 512


class Watch(keras.callbacks.Callback):  # type: ignore[misc]
    """Explains `images` after each epoch, in `out`, and ends with a sheet of images by epochs.

    `target` is a class, or one for each image; else each epoch's top class is explained.
    `tensorboard` is a folder for its logs, or True for `out`. Other keywords go to `load`.
    Wrong arguments raise before the first epoch. Once training is under way, a failure only warns.
    """

    def __init__(
        self,
        images: Any,
        out: File = "cnnviz-out",
        *,
        target: Class | Iterable[Class] | None = None,
        layer: str | None = None,
        method: str | None = None,
        style: Look = "clear",
        tensorboard: File | bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if tensorboard and not find_spec("tensorboard"):
            raise CnnvizError("TensorBoard is not installed: pip install 'cnnviz[tensorboard]'")
        self._given = list(images) if isinstance(images, Iterator) else images
        self._out, self._target, self._options = Path(out), target, options
        self._logs = out if tensorboard is True else tensorboard
        self._request = Request(
            layers=names_of("layer", layer),
            methods=names_of("method", method),
            style=Style.of(require_choice("style", style, get_args(Look))),
            max_size=PICTURE_SIDE,
        )
        self._lens: Lens | None = None
        self._watched: Any = None
        self._images: list[tuple[Input, Request]] = []
        self._epochs: dict[int, list[tuple[Map, str]]] = {}

    @in_python
    def on_train_begin(self, logs: Any = None) -> None:
        require_writable(self._out / SHEET)
        if self.model.built:  # else its first batch will build it
            self._open()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._epochs or self._watched is not self.model:
            with _only_warning(f"epoch {epoch + 1}"):
                _set_aside(self._out, epoch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # A second `fit`, as for fine-tuning, may count from 0 again.
        epoch = max([epoch, *self._epochs]) if self._watched is self.model else epoch
        with _only_warning(f"epoch {epoch + 1}"):
            session, made, pictures = self._open().session, [], {}
            for number, (one, request) in enumerate(self._images, 1):
                found, heatmap = answers.explained(session, one, request)
                name = f"{number:02}-{file_name_part(one.image.path.stem, 64)}"
                found.save(self._out / f"epoch-{epoch + 1:03}" / f"{name}.png")
                said = found.prediction
                caption = f"{said.label}, {score_text(said.probability, said.logit)}"
                made.append((Map.on(one.photo, heatmap), caption))
                pictures[name] = found
            self._epochs[epoch + 1] = made
            if self._logs:
                writer = tf.summary.create_file_writer(str(Path(self._logs, "cnnviz")))
                with writer.as_default(step=epoch):  # as Keras's own callback counts
                    for name, found in pictures.items():
                        tf.summary.image(name, np.asarray(found.overlay)[None])
                writer.close()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._epochs:
            return
        with _only_warning(SHEET):
            numbers = sorted(self._epochs)
            spread = np.linspace(0, len(numbers) - 1, min(len(numbers), MOST_COLUMNS))
            shown = [numbers[round(position)] for position in spread]
            rows = []
            for position, (one, _) in enumerate(self._images):
                maps, captions = zip(*(self._epochs[n][position] for n in shown), strict=True)
                name = one.image.path.name if one.path else ""
                rows.append(Row(one.photo.shrunk(PICTURE_SIDE), maps, [name, *captions]))
            headings = [PHOTO, *(f"Epoch {number}" for number in shown)]
            width = COLUMN_WIDTH * (len(headings) + 0.5)
            page = lay_out(rows, headings, self._request.style, width, DPI, "")
            record = {**self._open().session.new_record("figure"), "columns": headings[1:]}
            write_figure(self._out / SHEET, page, {**record, "outputs": [SHEET]})

    def _open(self) -> Lens:
        if self._lens is None or self._watched is not self.model:
            lens = load(self.model, **self._options)
            session = lens.session
            gathered, _ = inputs.gather(self._given, session)
            if not 1 <= len(gathered) <= MOST_ROWS:
                raise CnnvizError(f"Watch takes 1 to {MOST_ROWS} images, not {len(gathered)}.")
            classes = class_of_each(self._target, len(gathered))
            self._images = [
                (inputs.read(image, session), replace(self._request, classes=own))
                for image, own in zip(gathered, classes, strict=True)
            ]
            for _, request in self._images:
                Explainer(session, request)  # refuses a wrong class, layer, method or scaling
            self._lens, self._watched, self._epochs = lens, self.model, {}
        return self._lens


def _set_aside(out: Path, first_epoch: int) -> None:
    """An earlier training's pictures can't be drawn again, and must not pass for this one's."""
    pictures = [
        path
        for path in out.glob("epoch-*/*.png")
        if (number := path.parent.name.removeprefix("epoch-")).isdecimal()
        and int(number) >= first_epoch
    ]
    earlier = next(path for n in count(1) if not os.path.lexists(path := out / f"earlier-{n}"))
    for path in filter(read_record, [out / SHEET, *pictures]):
        os.renames(path, earlier / path.relative_to(out))


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    """No picture is worth the loss of a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"Watch could not draw {what}: {explained(error)}", stacklevel=3)
