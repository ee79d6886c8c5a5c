"""The way in: from a model's name or path to a Probe."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnviz_cli.models.fixed_inputs import read_inputs
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.own_code import find_code
from cnnviz_cli.models.source import Source
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.exported.formats import exported_backend
from cnnviz_cli.runtime.keras.backend import KerasBackend
from cnnviz_cli.runtime.locating import locate
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.runtime.torch.opening import torch_model
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError


def open_probe(
    model: Any = None, *, notify: Callable[[str], None] = lambda message: None, **given: Any
) -> Probe:
    """Opens a model. The other keywords are the fields of `ModelOptions`."""
    options = ModelOptions.of(model=model, **given)
    model, weights, offline = options.model, options.weights, options.offline
    input_size = Size(*options.input_size) if options.input_size else None
    labels = options.labels
    names = None
    if labels is not None:
        names = read_labels(labels) if isinstance(labels, Path) else Labels(labels)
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
            name, entry, path, input_size, options.trust_model, stock=bool(entry and not weights)
        )
        kind = exported_backend(source) or KerasBackend
    if (source.entry or found) and (options.code or options.input):
        raise CnnvizError(
            f"--code and --input are for your own model; {source.name} needs neither."
        )
    source = replace(
        source, code=tuple(map(find_code, options.code)), inputs=read_inputs(options.input)
    )
    backend = kind(source, options.runtime, notify)
    choices = (options.head, options.preprocess, names, options.output, options.loader)
    return Probe(
        Model(source, backend.digest, backend.description, *choices), backend, options.fast
    )
