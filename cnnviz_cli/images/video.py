"""Reading and writing video with PyAV, which is the extra `video`."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from cnnviz_cli.images.array_files import unreadable
from cnnviz_cli.images.arrays import flats_of
from cnnviz_cli.images.clips import Reel
from cnnviz_cli.images.depth import Flat, ValueRange, natural_range
from cnnviz_cli.images.geometry import UPRIGHT, Turn
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.extras import require_extra

# FFmpeg also knows playlists and scripts, which name other files and addresses.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,m4v,asf,flv,ogg"
INDEXED = ("mov", "matroska")  # these can be entered at a key frame, and give each frame its time
MOST_FRAMES, MOST_PIXELS = 1_000_000, 8192 * 4352
SLACK_SECONDS = 0.25  # by which a file may end before it says
CUT_SHORT = "this video is cut short or damaged. Copy it again."


def _refuse(*arguments: Any) -> IO[bytes]:
    raise ImageError("it names another file, which is never opened.")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file's container and its video stream. FFmpeg is given no path, only the open file."""
    import av

    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    with (
        unreadable("video, which may be cut short"),
        path.open("rb") as file,
        av.open(file, "r", options=options, io_open=_refuse) as container,
    ):
        if (stream := container.streams.best("video")) is None:
            raise ImageError("it holds no video.")
        yield container, stream


def open_video(path: Path, value_range: ValueRange | None) -> Reel:
    """Counts a video's frames and checks that it is whole, without decoding any."""
    require_extra("video", "av")
    with _opened(path) as (container, stream):
        if (codec := stream.codec_context).width * codec.height > MOST_PIXELS:
            raise ImageError(f"{codec.width}×{codec.height} is past the limit of 8K video.")
        times, keys = _index(container, stream)
        rate = float(stream.average_rate or stream.guessed_rate or 0) or None
        kind, unit = container.format.name.split(",")[0], float(stream.time_base or 0)
        can_seek = kind in INDEXED and None not in times and len(set(times)) == len(times)

    def read(numbers: Sequence[int]) -> Iterator[Flat]:
        with _opened(path) as (container, stream):
            if can_seek:
                frames = _seeking(container, stream, map(sorted(times).__getitem__, numbers), keys)
            else:
                frames = _counting(container.decode(stream), numbers, len(times))
            for frame in frames:
                yield _picture(frame, value_range)

    return Reel(len(times), read, rate, (np.sort(times) - min(times)) * unit if can_seek else None)


def _picture(frame: Any, value_range: ValueRange | None) -> Flat:
    """A frame upright. A grey one of more than 8 bits is read as such a picture is."""
    bits = frame.format.components[0].bits
    if not (frame.format.name.startswith("gray") and 8 < bits <= 16):
        return Image.fromarray(_turn(frame).apply(frame.to_ndarray(format="rgb24")))
    values = _turn(frame).apply(frame.to_ndarray(format=f"gray{bits}le"))
    own = value_range or natural_range(values, bits if bits < 16 else None)
    return flats_of(values[None, :, :, None], own)[0]


def _index(container: Any, stream: Any) -> tuple[list[Any], list[int]]:
    """Lists the time of each frame and of each key frame, and checks that the file is whole."""
    times, keys, packets, last, end = [], [], 0, 0, 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index or not packet.size:
            continue
        if packet.is_corrupt:
            raise ImageError(CUT_SHORT)
        packets, last = packets + 1, packet.dts or 0
        times += [] if packet.is_discard else [packet.pts]
        keys += [packet.pts] if packet.is_keyframe and packet.pts is not None else []
        if packets > MOST_FRAMES:
            raise ImageError(f"it is past the limit of {MOST_FRAMES:,} frames. Cut it into parts.")
    if container.format.name == "avi":  # its count takes in frames that were dropped
        is_short = last + 2 < stream.frames
    else:
        stated = (container.duration or 0) / 1e6
        is_short = stated > end + SLACK_SECONDS and not 0 < stream.frames <= packets
        # A trimmed file keeps frames that it never shows, so its count alone proves nothing.
        is_short |= packets < stream.frames and stated > end + 1e-2
    if is_short or not times:
        raise ImageError(CUT_SHORT)
    return times, sorted(keys)


def _seeking(container: Any, stream: Any, wanted: Iterable[int], keys: list[int]) -> Iterator[Any]:
    """Yields the frames at these times, and skips to the key frame before each that is far off."""
    frames, now = container.decode(stream), keys[0] if keys else 0
    for time in wanted:
        before, frame = bisect.bisect_right(keys, time) - 1, None
        if before < 1 or keys[before] <= now + 1:
            frame = next((frame for frame in frames if frame.pts >= time), None)
        # In a fragmented file a seek may land late, and is then made to an earlier key frame.
        for key in reversed(keys[max(before - 2, 0) : before + 1]):
            if frame is None or frame.pts != time:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
                frame = next((frame for frame in frames if frame.pts >= time), None)
        if frame is None or frame.pts != time or frame.is_corrupt:
            raise ImageError(CUT_SHORT)
        now = time + (frame.duration or 0)
        yield frame


def _counting(frames: Iterator[Any], wanted: Sequence[int], count: int) -> Iterator[Any]:
    """Yields the frames with these numbers, where a file has no times to go by."""
    numbered, frame, number = enumerate(frames), None, -1
    for goal in wanted:
        while number < goal and (found := next(numbered, None)):
            number, frame = found
        # Some encoders end on a packet or two that only say to show the last frame again.
        if frame is None or frame.is_corrupt or (number < goal and number < count - 3):
            raise ImageError(CUT_SHORT)
        yield frame


def _turn(frame: Any) -> Turn:
    """How a phone's video must be turned or mirrored to be upright."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return UPRIGHT
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    return Turn(True, c < 0, b < 0) if abs(b) > abs(a) else Turn(False, a < 0, d < 0)


class Encoder:
    """Writes H.264 in MP4 to an open file, a frame at a time. Sides must be even."""

    def __init__(self, file: IO[bytes], rate: float) -> None:
        import av

        self._container: Any = av.open(file, "w", "mp4")
        options = {"preset": "veryfast", "crf": "20"}
        exact = Fraction(rate).limit_denominator(1001)
        self._stream = self._container.add_stream("h264", exact, options)
        self._is_begun = False

    def add(self, picture: Image.Image) -> None:
        """A picture of another size is stretched to that of the first."""
        import av

        if not self._is_begun:
            codec, self._is_begun = self._stream.codec_context, True
            codec.width, codec.height = picture.size
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._is_begun:
            self._is_begun = False
            self._container.mux(self._stream.encode())
        self._container.close()
