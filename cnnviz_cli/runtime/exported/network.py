"""An exported network, from whose operations smaller ones can be built."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.metadata import Metadata
from cnnviz_cli.runtime.survey.graph import Kind
from cnnviz_cli.runtime.survey.windows import Window
from cnnviz_cli.support.errors import CnnvizError, brief

Arrays = Mapping[str, NDArray[Any]]
# ONNX Runtime puts its codes, a whole node or a C++ signature before the cause.
PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (.* , Error |.*\.(cc|h):\d+ .*?\) )?")
LARGEST_FILE = 2**31 - 1  # of a protocol buffer, and of a flatbuffer


@dataclass(frozen=True, eq=False)
class Op:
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
    channel_axis: int  # of its convolutions
    ops: list[Op]  # in the order of execution
    inputs: list[Port]
    outputs: dict[str, str]  # each one's tensor

    @abstractmethod
    def build(
        self, ops: Sequence[Op], given: Arrays, wanted: Sequence[str], fixed: Arrays, smooth: bool
    ) -> bytes:
        """A file of these operations, with inputs like `given` and with `fixed` as constants.

        Quantised outputs come as real numbers. A `smooth` one neither quantises nor halves floats.
        """

    @abstractmethod
    def window(self, op: Op, shapes: tuple[Sequence[int], Sequence[int]]) -> Window: ...

    @abstractmethod
    def unbatch(self, batch: int) -> None:
        """Rewrites the shapes that seem to have this fixed batch in them, for one image."""

    @abstractmethod
    def metadata(self) -> Metadata: ...

    def needed(self, given: Collection[str], wanted: Collection[str]) -> list[Op]:
        found, missing = [], set(wanted).difference(given)
        for op in reversed(self.ops):
            if missing.intersection(op.outputs):
                found.append(op)
                missing.update(name for name in op.inputs if name not in given)
        return found[::-1]


def content_of(source: Source) -> bytes:
    assert source.path
    if source.path.stat().st_size > LARGEST_FILE:
        raise too_large(source)
    content = source.path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise CnnvizError(f"{source.name} is only a Git LFS pointer. Run `git lfs pull`.")
    return content


def too_large(source: Source) -> CnnvizError:
    return CnnvizError(f"{source.name} is larger than the limit of 2 GB for an exported model.")


@contextmanager
def blamed(fault: str) -> Iterator[None]:
    """A library's error, of whatever kind, as one line that starts with `fault`."""
    try:
        yield
    except (CnnvizError, MemoryError):
        raise
    except Exception as error:
        cause = brief(RuntimeError(PREAMBLE.sub("", str(error)) or type(error).__name__))
        raise CnnvizError(f"{fault} ({cause}).") from error
