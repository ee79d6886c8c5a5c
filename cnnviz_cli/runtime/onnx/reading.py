"""Reads an ONNX file with its metadata and all its weights, so ONNX Runtime opens no file itself.

The metadata's image keys are those of https://onnx.ai/onnx/repo-docs/MetadataProps.html.
"""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.network import (
    LARGEST_FILE,
    Metadata,
    Names,
    beside,
    blamed,
    content_of,
    label_lists,
    too_large,
)
from cnnviz_cli.support.errors import CnnvizError

LABEL_KEY = re.compile(
    r"names|labels?|classes|categories|id2label|(class|label)[ _.]?(names|labels)"
)
# Each range's mean and standard deviation, of pixels from 0 to 255.
RANGES = {
    "nominalrange_0_255": (0, 1),
    "normalized_0_1": (0, 255),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}


def read_metadata(model: Any) -> Metadata:
    """Reads the metadata of a parsed ONNX model."""
    props = {entry.key.lower(): entry.value for entry in model.metadata_props}
    scaling = RANGES.get(props.get("image.nominalpixelrange", "").lower())
    listed = [
        names for key in props if LABEL_KEY.fullmatch(key) for names in label_lists(props[key])
    ]
    return Metadata(
        (*_names_in(model.graph), *listed),
        scaling[:1] if scaling else (),
        scaling[1:] if scaling else (),
        props.get("image.bitmappixelformat", "").lower().startswith("bgr"),
    ).with_settings(props)


def _names_in(graph: Any) -> Iterator[Names]:
    """Yields the class names that the graph itself holds, in a ZipMap or a table of strings."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    lists = [each.strings for each in attributes if each.name == "classlabels_strings"]
    tensors = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
    lists += [tensor.string_data for tensor in tensors if tensor.data_type == TensorProto.STRING]
    for names in lists:
        yield tuple(name.decode(errors="replace") for name in names)
    for attribute in attributes:
        if attribute.name == "classlabels_int64s" and attribute.ints != [
            *range(len(attribute.ints))
        ]:
            yield tuple(map(str, attribute.ints))


def attributes_of(node: Any) -> dict[str, Any]:
    """Returns a node's attributes by name, as Python values."""
    return {given.name: onnx.helper.get_attribute_value(given) for given in node.attribute}


def damage(source: Source) -> AbstractContextManager[None]:
    """Returns a context in which any error is reported as a damaged file."""
    return blamed(
        f"{source.name} is truncated or damaged, or is no ONNX model. Copy or export it again"
    )


def external_names(source: Source) -> list[str]:
    """Lists the files in which the model keeps weights."""
    with damage(source):
        return sorted({place["location"] for _, place in _external(_parsed(source))})


def read_model(source: Source) -> Any:
    """Parses the model, with its external weights inlined and its sparse ones made dense.

    `onnx.load` will not do: it misses some tensors, and refuses a download cache's links.
    """
    model = _parsed(source)
    external = list(_external(model))
    files = {name: beside(source, name) for name in {place["location"] for _, place in external}}
    if sum(path.stat().st_size for path in files.values()) + model.ByteSize() > LARGEST_FILE:
        raise too_large(source)
    for tensor, place in external:
        length = int(place.get("length", -1))
        with files[place["location"]].open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = content = file.read(min(length, LARGEST_FILE))
        if len(content) < length:
            raise CnnvizError(
                f"'{place['location']}', which has the weights of {source.name}, is truncated. "
                "Copy it again."
            )
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    sparse = model.graph.sparse_initializer
    if 8 * sum(math.prod(tensor.dims) for tensor in sparse) > LARGEST_FILE:
        raise too_large(source)
    model.graph.initializer.extend(map(_dense, sparse))
    model.graph.ClearField("sparse_initializer")
    return model


def _dense(sparse: Any) -> Any:
    """Writes out a sparse tensor with its zeros."""
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    # Each index is either a row of coordinates, or a position in the flattened tensor.
    dense.flat[np.ravel_multi_index(indices.T, dense.shape) if indices.ndim == 2 else indices] = (
        values
    )
    return numpy_helper.from_array(dense, sparse.values.name)


def _parsed(source: Source) -> Any:
    model = onnx.ModelProto.FromString(content_of(source))
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise ValueError("it has no whole graph")
    if any(node.op_type == "EPContext" for node in model.graph.node):  # names a binary to load
        raise CnnvizError(f"{source.name} is compiled for one device. Use the ONNX it came from.")
    return model


def _external(message: Any) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yields each tensor that is stored in another file, at any depth, with its location."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message, {entry.key: entry.value for entry in message.external_data}
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _external(inner)
