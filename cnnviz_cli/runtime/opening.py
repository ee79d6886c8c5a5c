"""The way in: from a model's name or path to a Probe."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnviz_cli.models.fixed_inputs import read_inputs
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.own_code import find_code
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.exported.formats import exported_backend
from cnnviz_cli.runtime.keras.backend import KerasBackend
from cnnviz_cli.runtime.locating import locate
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.runtime.torch.opening import torch_model
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import Loader, Output, Preprocess, Runtime
from cnnviz_cli.support.errors import CnnvizError


def open_probe(
    model: Any = "resnet50",
    *,
    weights: str | None = None,
    labels: Path | Labels | None = None,
    head: str | None = None,
    output: Output | None = None,
    input_size: Size | None = None,
    preprocess: Preprocess | None = None,
    loader: Loader | None = None,
    runtime: Runtime = "auto",
    fast: bool = False,
    offline: bool = False,
    trust_model: bool = False,
    code: Sequence[str] | None = None,
    input: Sequence[str] | None = None,
    notify: Callable[[str], None] = lambda message: None,
) -> Probe:
    """The arguments are the command line's options of the same names."""
    names = read_labels(labels) if isinstance(labels, Path) else labels
    kind: type[Backend]
    if found := torch_model(model, weights, input_size, offline, notify):
        source, kind = found
    elif not isinstance(model, str | Path):
        from cnnviz_cli.runtime.keras.live import LiveBackend, live_source

        source, kind = live_source(model, weights, input_size), LiveBackend
    else:
        entry, path = locate(str(model), weights, offline, notify)
        name = entry.name if entry else str(model)
        source = Source(
            name, entry, path, input_size, trust_model, stock=bool(entry and not weights)
        )
        kind = exported_backend(source) or KerasBackend
    if (source.entry or found) and (code or input):
        raise CnnvizError(
            f"--code and --input are for your own model; {source.name} needs neither."
        )
    source = replace(
        source, code=tuple(map(find_code, code or ())), inputs=read_inputs(input or ())
    )
    backend = kind(source, runtime, notify)
    choices = (head, preprocess, names, output, loader)
    return Probe(Model(source, backend.digest, backend.description, *choices), backend, fast)
