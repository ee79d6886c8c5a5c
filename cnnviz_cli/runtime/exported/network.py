"""An exported network as operations and metadata, from which smaller files can be built."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.survey.graph import Kind, Window
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import refuse_lfs_pointer
from cnnviz_cli.support.parsing import LARGEST_SIDE

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.tape import Tape

Names = tuple[str, ...]
BOX_TASKS = ("detect", "segment", "pose")  # files that name one of these take 0-1 pixels


@dataclass(frozen=True)
class Metadata:
    """The labels, scaling and colour order in a file. The survey keeps what fits the network."""

    label_lists: tuple[Names, ...] = ()  # the likeliest first
    # The input is (pixel − mean) / std, with one value or one for each of red, green and blue.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    task: str = ""
    size: Size | None = None  # of its training pictures
    keypoint_fields: int = 0  # the numbers after each box's classes

    def with_settings(self, settings: Mapping[str, object]) -> "Metadata":
        """Adds what a detector's exporter has noted, as text or as values."""
        shape, sides = (
            list(map(int, re.findall(r"\d+", str(settings.get(key, ""))[:40])))
            for key in ("kpt_shape", "imgsz")
        )
        is_size = len(sides) in (1, 2) and 0 < min(sides) <= max(sides) <= LARGEST_SIDE
        return replace(
            self,
            task=str(settings.get("task", "")),
            size=Size(sides[-1], sides[0]) if is_size else None,
            keypoint_fields=math.prod(shape) if shape else 0,
        )


def label_lists(text: str) -> Iterator[Names]:
    """Yields each way to read text as class names: a list, a mapping or a comma-separated line."""
    with suppress(ValueError):
        yield parse_labels(text)
    if "\n" not in text.strip() and not text.lstrip().startswith(("[", "{")):
        yield tuple(name.strip() for name in text.split(","))


def beside(source: Source, name: str) -> Path:
    """Returns the path of a weights file, which must lie in the model's own folder.

    Without that rule, a model could make cnnviz read any file.
    """
    assert source.path
    path = Path(os.path.realpath(source.path.parent / name.replace("\0", "")))
    # A download cache links both the model and its weights to one folder elsewhere.
    in_store = source.path.is_symlink() and path.parent == source.path.resolve().parent
    inside = path.is_relative_to(source.path.parent.resolve())
    if os.path.isabs(name) or ".." in Path(name).parts or not (inside or in_store):
        raise CnnvizError(
            f"{source.name} keeps weights in '{name}', outside its own folder, which is never "
            "read. Export it again, with its weights beside it."
        )
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise CnnvizError(
            f"{source.name} keeps its weights in '{name}', which is missing or unreadable. "
            "Copy that file to the same folder."
        )
    return path


Arrays = Mapping[str, NDArray[Any]]
# ONNX Runtime puts its codes, a whole node or a C++ signature before the cause.
PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (.* , Error |.*\.(cc|h):\d+ .*?\) )?")
LARGEST_FILE = 2**31 - 1  # of a protocol buffer, and of a flatbuffer


@dataclass(frozen=True, eq=False)
class Op:
    """One operation of an exported network."""

    name: str
    type: str
    kind: Kind
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    body: Any  # in the format's own terms

    @property
    def measures(self) -> bool:
        """Whether it reads only the shape of its input."""
        return self.type.lower() in ("shape", "size", "rank")


class Port(NamedTuple):
    """An input as the file declares it."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float = 0  # with the zero point, where integers stand for real numbers
    zero: int = 0


class ExportedNetwork(ABC):
    """A parsed ONNX or .tflite file. Each format has a subclass."""

    channel_axis: int  # of its convolutions
    tape: "type[Tape]"  # reads a file that `build` gave, to add a backward pass
    ops: list[Op]  # in the order of execution
    inputs: list[Port]
    outputs: dict[str, str]  # each one's tensor
    detector: Head | None = None  # if one of its operations says that it is one

    @abstractmethod
    def build(
        self, ops: Sequence[Op], given: Arrays, wanted: Sequence[str], fixed: Arrays, smooth: bool
    ) -> bytes:
        """Returns a new file of the same format. Quantised outputs come as real numbers.

        Args:
            ops: The operations that it holds.
            given: Its inputs, each with an array of the right shape and type.
            wanted: Its outputs.
            fixed: Tensors to replace with constants.
            smooth: Whether to compute in float32 in place of quantised or half-precision values.
        """

    @abstractmethod
    def window(self, op: Op, shapes: tuple[Sequence[int], Sequence[int]]) -> Window:
        """Returns the window of a convolution or pooling with these input and output shapes."""

    @abstractmethod
    def unbatch(self, batch: int) -> None:
        """Rewrites, for one image, the constant shapes that seem to hold this batch size."""

    @abstractmethod
    def metadata(self) -> Metadata:
        """Reads the labels, scaling and colour order that the file states."""

    def needed(self, given: Collection[str], wanted: Collection[str]) -> list[Op]:
        """Lists, in order, the operations that compute the `wanted` tensors from the `given`."""
        found, missing = [], set(wanted).difference(given)
        for op in reversed(self.ops):
            if missing.intersection(op.outputs):
                found.append(op)
                missing.update(name for name in op.inputs if name not in given)
        return found[::-1]


def content_of(source: Source) -> bytes:
    """Reads the model's file, unless it is too large or only a Git LFS pointer."""
    assert source.path
    if source.path.stat().st_size > LARGEST_FILE:
        raise too_large(source)
    content = source.path.read_bytes()
    refuse_lfs_pointer(content, source.name)
    return content


def too_large(source: Source) -> CnnvizError:
    return CnnvizError(f"{source.name} is larger than the limit of 2 GB for an exported model.")


@contextmanager
def blamed(fault: str) -> Iterator[None]:
    """Turns any error from a library into a one-line CnnvizError that starts with `fault`."""
    try:
        yield
    except (CnnvizError, MemoryError):
        raise
    except Exception as error:
        raise CnnvizError(f"{fault} ({cause_of(error)}).") from error


def cause_of(error: Exception) -> str:
    """Returns a library's error in one short line."""
    return brief(RuntimeError(PREAMBLE.sub("", str(error)) or type(error).__name__))
