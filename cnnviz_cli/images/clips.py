"""Reading the frames of a clip: a video, an animation, a folder of frames or an array."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cnnviz_cli.images.arrays import preview_of
from cnnviz_cli.images.decode import ANIMATED, decode_exactly, on_white, open_picture
from cnnviz_cli.images.depth import Flat, ValueRange
from cnnviz_cli.images.find import VIDEO, files_of, is_picture
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.images.stacks import Clip
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.text import counted

Frames = tuple[int | None, int | None, int | None]  # the value of --frames
LEAST_COVERED = 0.8
KEPT_SIDE = 640  # of the frames that are kept for drawing


@dataclass(frozen=True)
class Reel:
    """A source of frames, none of which is decoded yet."""

    count: int
    read: Callable[[Sequence[int]], Iterator[Flat]]  # gives the frames with these rising numbers
    rate: float | None = None  # in frames a second, on average
    seconds: Floats | None = None  # when each frame is shown, if the file says
    notices: tuple[str, ...] = ()

    def chosen(self, frames: Frames | None) -> range:
        """The numbers of the frames that `--frames` leaves."""
        if not (numbers := range(self.count)[slice(*frames or [None])]):
            raise ImageError(f"it has {counted(self.count, 'frame')}, and --frames leaves none.")
        return numbers


def open_reel(path: Path, value_range: ValueRange | None = None) -> Reel:
    """Opens a video, an animation or a folder of frames. A still picture is a reel of one."""
    if path.is_dir():
        return _folder(path, value_range)
    if VIDEO.search(path.name):
        from cnnviz_cli.images.video import open_video

        return open_video(path, value_range)
    with open_picture(path, value_range) as image:
        count = getattr(image, "n_frames", 1) if image.format in ANIMATED else 1
        milliseconds = image.info.get("duration")
        if image.format == "GIF" and count > 1 and not _has_trailer(path):
            raise ImageError("this GIF is cut short. Copy it again.")

    def read(numbers: Sequence[int]) -> Iterator[Flat]:
        with open_picture(path, value_range) as image:
            for number in numbers:
                image.seek(number)
                yield on_white(image)

    return Reel(count, read, 1000 / milliseconds if milliseconds else None)


def _has_trailer(path: Path) -> bool:
    """Pillow takes the end of a GIF's file for the end of its frames."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16))
        return file.read().rstrip(b"\0\r\n").endswith(b"\0;")


def _folder(folder: Path, value_range: ValueRange | None) -> Reel:
    paths, numbers = _in_order(list(filter(is_picture, files_of(folder))))
    has_gaps = len(set(np.diff(numbers).tolist())) > 1
    notices = ("The frames in a folder are unevenly numbered, so some may be missing.",) * has_gaps

    def read(numbers: Sequence[int]) -> Iterator[Flat]:
        for path in map(paths.__getitem__, numbers):
            try:
                yield decode_exactly(path, value_range)
            except ImageError as error:
                raise ImageError(f"{path.name}: {error}") from error

    return Reel(len(paths), read, notices=notices)


def _in_order(paths: list[Path]) -> tuple[list[Path], list[int]]:
    """Sorts frames by the numbers in their names. It also gives those, if only one varies."""
    patterns = {path: re.sub(r"[0-9]+(\.[0-9]+)?", "0", path.stem).casefold() for path in paths}
    usual = Counter(patterns.values()).most_common(1)
    if odd := [path.name for path in paths if patterns[path] != usual[0][0]]:
        raise ImageError(
            f"{odd[0]} is not named as the other frames are, so its place in the clip is unknown. "
            "Frames' names may differ only in their numbers."
        )

    def numbers(pattern: str, path: Path) -> list[float]:
        return list(map(float, re.findall(pattern, path.stem)))

    whole, decimal = (
        sorted(paths, key=partial(numbers, x)) for x in ("[0-9]+", r"[0-9]+\.?[0-9]*")
    )
    if whole != decimal:
        raise ImageError(
            "its frames' order depends on whether their names hold decimals. "
            "Number them with whole numbers."
        )
    rows = [numbers("[0-9]+", path) for path in whole]
    varying = [column for column in zip(*rows, strict=False) if len(set(column)) > 1]
    return whole, list(map(int, varying[0])) if len(varying) == 1 else []


def evenly_spaced(among: Sequence[int], count: int) -> list[int]:
    """Picks frames from the first one on, a whole step apart as most training code does.

    In a short clip a whole step would leave out much of the end, so the step is then a fraction.
    """
    step = len(among) // count
    if step * count >= LEAST_COVERED * len(among):
        return list(among[: step * count : step])
    return [among[n * len(among) // count] for n in range(count)]


def fit_clip(reel: Reel, frames: Frames | None, depth: int, fit: Callable[[Flat], Photo]) -> Photo:
    """Makes a model's input of `depth` evenly spaced frames, each of which `fit` prepares."""
    if reel.count < 2:
        raise ImageError("it is a single picture, and the model takes volumes or clips.")
    among, notices = reel.chosen(frames), [*reel.notices]
    if len(among) < depth:
        if frames:
            raise ImageError(
                f"--frames leaves {len(among)} of its {reel.count} frames, and the model takes "
                f"{depth}."
            )
        notices.append(
            f"A clip of fewer than {depth} frames has some shown twice, so it is slower."
        )
    elif len(among) > depth:
        where = "those of --frames" if frames else "each clip; --frames chooses others"
        notices.append(f"The model is shown {depth} frames, evenly spaced over {where}.")
    numbers = evenly_spaced(among, depth)
    distinct, photos, sizes = sorted(set(numbers)), {}, set()
    for number, frame in zip(distinct, reel.read(distinct), strict=True):
        photo = fit(frame)
        sizes.add(preview_of(frame).size)
        photos[number] = photo.levels, photo.shrunk(KEPT_SIDE)
    if len(sizes) > 1:
        raise ImageError("its frames differ in size, so they are no clip.")
    levels, shown = zip(*(photos[number] for number in numbers), strict=True)
    seconds = np.divide(numbers, reel.rate) if reel.rate else None
    seconds = seconds if reel.seconds is None else reel.seconds[numbers]
    clip = Clip(
        list(shown), numbers, Size(*photo.size, reel.count), reel.rate, seconds, tuple(notices)
    )
    (start, end), matrix = clip.span, np.eye(4)
    matrix[np.ix_([0, 1], [0, 1, 3])], matrix[2, 2:] = photo.seen.matrix[:2], (end - start, start)
    view = Box(*photo.seen.view.starts, start, *photo.seen.view.ends, end)
    return Photo(
        clip.preview, np.stack(levels), Placement(tuple(matrix[:3].ravel().tolist()), view), clip
    )


def of_pictures(pictures: Sequence[Flat], rate: float | None) -> Reel:
    return Reel(len(pictures), lambda numbers: map(pictures.__getitem__, numbers), rate)
