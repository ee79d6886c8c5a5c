"""Shows where a model looks as it learns, in Keras's `fit` or in a training loop of your own."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from cnnviz_cli.api import inputs
from cnnviz_cli.api.calls import in_python
from cnnviz_cli.api.lens import File, Lens, load
from cnnviz_cli.commands.figure import MOST_ROWS, PHOTO
from cnnviz_cli.commands.gradcam import Explainer
from cnnviz_cli.options.common import DEFAULT_OUT
from cnnviz_cli.options.looking import GradcamOptions
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.render.figure import INCH, Map, Row, lay_out, require_writable, write_figure
from cnnviz_cli.render.heatmaps import Style
from cnnviz_cli.running.runner import Input, blamed, file_of, origin_of, read
from cnnviz_cli.store.folder import write_file
from cnnviz_cli.store.records import png_bytes, read_record
from cnnviz_cli.support.choices import Look
from cnnviz_cli.support.errors import CnnvizError, explained
from cnnviz_cli.support.text import file_name_part, score_text

SHEET = "epochs.png"
MOST_COLUMNS = 12
LOAD_ONLY = {"config", "debug", "notify", "progress"}  # the keywords of `load` that are no options
COLUMN_WIDTH, DPI, PICTURE_SIDE = 1.2 * INCH, 180, 512


@dataclass(frozen=True)
class _Watched:
    """One row of the sheet."""

    image: Input
    options: GradcamOptions
    caption: str


class Watch:
    """Explains some images after each epoch, and draws a sheet of images by epochs.

    With Keras it is a callback. In any other loop, call it with the model after each epoch.
    Wrong arguments raise at the start. After that, a failure only warns.

    Args:
        images: Up to 40, in any form that `Lens.gradcam` takes.
        out: The folder for the pictures.
        target: A class, or one for each image. By default, each epoch's top class.
        truth: Each image's true class, which the sheet then shows.
        layer: As in `Lens.gradcam`, and so are `method` and `style`.
        tensorboard: A folder for TensorBoard's logs, or True for `out`.
        options: Go to `load`.

    Example:
        model.fit(x, y, callbacks=[cnnviz.Watch(x[:4], "runs/1", truth=y[:4])])
    """

    model: Any  # Keras sets it

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # A PyTorch user should not have to wait for TensorFlow.
        if "keras" in sys.modules or "torch" not in sys.modules:
            from cnnviz_cli.runtime.keras.startup import import_keras

            import_keras()
            from keras.callbacks import Callback

            if not issubclass(cls, Callback):
                return object.__new__(type(cls.__name__, (cls, Callback), {}))
        return object.__new__(cls)

    def __init__(
        self,
        images: Any,
        out: File = DEFAULT_OUT,
        *,
        target: Any = None,
        truth: Any = None,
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
        self._out, self._target, self._truth, self._loading = Path(out), target, truth, options
        self._logs = out if tensorboard is True else tensorboard
        self._options = GradcamOptions.of(
            layer=layer, method=method, style=style, max_size=PICTURE_SIDE
        )
        # Checked now: in a loop of your own, a typo would otherwise show only after an epoch.
        ModelOptions.of(**{name: options[name] for name in options.keys() - LOAD_ONLY})
        self._lens: Lens | None = None
        self._opened: Any = None  # the model that the lens is on
        self._rows: list[_Watched] = []
        self._epochs: dict[int, list[tuple[Map, str]]] = {}

    @in_python
    def __call__(self, model: Any, epoch: int | None = None) -> None:
        """Draws this epoch, and the sheet so far.

        Args:
            model: The model that is being trained.
            epoch: Its number, counted from 0. By default, the one after the last call's.
        """
        if self._opened is not model:
            require_writable(self._out / SHEET)
            self._open(model)
        number = (max(self._epochs, default=0) if epoch is None else epoch) + 1
        self._begin(model, number)
        self._draw_epoch(model, number)
        self._draw_sheet()

    @in_python
    def on_train_begin(self, logs: Any = None) -> None:
        require_writable(self._out / SHEET)
        if self.model.built:  # else its first batch will build it
            self._open(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._begin(self.model, epoch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # A second `fit`, as for fine-tuning, may count from 0 again.
        epoch = max([epoch, *self._epochs]) if self._opened is self.model else epoch
        self._draw_epoch(self.model, epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self._draw_sheet()

    def _begin(self, model: Any, epoch: int) -> None:
        """Moves an earlier training's pictures aside before the first epoch is drawn."""
        if not self._epochs or self._opened is not model:
            with _only_warning(f"epoch {epoch}"):
                _set_aside(self._out, epoch)

    def _draw_epoch(self, model: Any, epoch: int) -> None:
        """Writes each image's overlay for this epoch, and keeps its map for the sheet."""
        with _only_warning(f"epoch {epoch}"):
            session, column, overlays = self._open(model).session, [], {}
            folder = self._out / f"epoch-{epoch:03}"
            for number, row in enumerate(self._rows, 1):
                explainer, photo = Explainer(session, row.options), row.image.photo
                made = explainer.explain(photo)
                name = f"{number:02}-{file_name_part(row.image.image.path.stem, 64)}"
                for path, content in explainer.files(row.image, made, folder, f"{name}.png"):
                    write_file(path, content)
                explanation = made[0][0][0]
                top = explanation.prediction
                caption = f"{top.label}, {score_text(top.probability, top.logit)}"
                column.append((Map.on(photo, explanation.heatmap), caption))
                if self._logs:
                    overlays[name] = explainer.painter(photo).picture("overlay", explanation)
            self._epochs[epoch] = column
            if self._logs:
                _log(Path(self._logs, "cnnviz"), overlays, epoch - 1)  # as Keras's callback counts

    def _draw_sheet(self) -> None:
        """Writes the sheet, with at most MOST_COLUMNS epochs spread evenly."""
        if not self._epochs or not self._lens:
            return
        with _only_warning(SHEET):
            numbers = sorted(self._epochs)
            spread = np.linspace(0, len(numbers) - 1, min(len(numbers), MOST_COLUMNS))
            shown = [numbers[round(position)] for position in spread]
            rows = []
            for position, row in enumerate(self._rows):
                maps, captions = zip(*(self._epochs[n][position] for n in shown), strict=True)
                rows.append(
                    Row(row.image.photo.shrunk(PICTURE_SIDE), maps, [row.caption, *captions])
                )
            headings = [PHOTO, *(f"Epoch {number}" for number in shown)]
            width = COLUMN_WIDTH * (len(headings) + 0.5)
            page = lay_out(rows, headings, Style.of(self._options.style), width, DPI, "")
            record = {
                **self._lens.session.new_record("figure"),
                "columns": headings[1:],
                "rows": [row.caption for row in self._rows],
                "outputs": [SHEET],
            }
            write_figure(self._out / SHEET, page, record)

    def _open(self, model: Any) -> Lens:
        """Opens the model and checks the arguments against it, once for each model."""
        if self._lens is None or self._opened is not model:
            lens = load(model, **self._loading)
            session = lens.session
            gathered, _ = inputs.gather(self._given, session)
            if not 1 <= len(gathered) <= MOST_ROWS:
                raise CnnvizError(f"Watch takes 1 to {MOST_ROWS} images, not {len(gathered)}.")
            targets = inputs.classes_of_each(self._target, len(gathered), True)
            truths = inputs.classes_of_each(self._truth, len(gathered), True, "truth")
            rows = []
            for item, target, truth in zip(gathered, targets, truths, strict=True):
                with blamed(file_of(item).given):
                    origin = origin_of(item, self._out)
                    image = read(item, session, origin.digest if origin else None)
                options = replace(self._options, target=target)
                Explainer(session, options)  # refuses a wrong class, layer, method or scaling
                lines = [image.image.path.name] if image.path else []
                if truth:
                    lines.append(f"true: {_true_names(truth, lens)}")
                rows.append(_Watched(image, options, "\n".join(lines)))
            self._lens, self._opened, self._rows, self._epochs = lens, model, rows, {}
        return self._lens


def _true_names(truth: tuple[str, ...], lens: Lens) -> str:
    """Names the classes of one image's truth, which may be a row of zeros and ones."""
    labels = lens.session.model.labels
    if len(truth) == len(labels.names) > 1 and set(truth) <= {"index:0", "index:1"}:
        indices = [index for index, flag in enumerate(truth) if flag == "index:1"]
    else:
        indices = list(map(labels.resolve, truth))
    return ", ".join(labels.names[index] for index in indices) or "none"


def _log(folder: Path, overlays: dict[str, Image.Image], step: int) -> None:
    """Writes TensorBoard's events with its own writer, which needs no framework."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    event = Event(wall_time=time.time(), step=step)
    for name, overlay in overlays.items():
        image = event.summary.value.add(tag=name).image
        image.width, image.height, image.colorspace = *overlay.size, 3
        image.encoded_image_string = png_bytes(overlay, {})
    writer = EventFileWriter(str(folder))
    writer.add_event(event)
    writer.close()


def _set_aside(out: Path, first_epoch: int) -> None:
    """Moves an earlier training's pictures away, so that they are neither lost nor mixed in."""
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
    """Turns any error into a warning: no picture is worth the loss of a training run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"Watch could not draw {what}: {explained(error)}", stacklevel=3)
