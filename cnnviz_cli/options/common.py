"""The options that several commands have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cnnviz_cli.options import values
from cnnviz_cli.options.declaration import Option, Options

IMAGES, OUTPUT = "Images", "Output"
DEFAULT_OUT = Path("cnnviz-out")

Out = Annotated[
    Path, Option("Folder for the pictures.", "DIR", OUTPUT, short="-o", shared=True, writes=True)
]
Shard = Annotated[
    tuple[int, int] | None,
    Option("Do part K of N, counting from 1.", "K/N", IMAGES, convert=values.shard, shared=True),
]
SkipExisting = Annotated[
    bool,
    Option("Skip what the same source, model and settings produced.", panel=IMAGES, shared=True),
]


@dataclass(frozen=True, kw_only=True)
class TerminalOptions(Options):
    """What the command line prints."""

    json: Annotated[bool, Option("One JSON object a line.", panel=OUTPUT, shared=True)] = False
    quiet: Annotated[
        bool, Option("No notices or progress.", panel=OUTPUT, short="-q", shared=True)
    ] = False
    debug: Annotated[
        bool, Option("Show tracebacks and TensorFlow's log.", panel=OUTPUT, shared=True)
    ] = False
