"""Reads an ONNX model's labels, scaling and colour order.

The image keys are those of https://onnx.ai/onnx/repo-docs/MetadataProps.html.
"""

import re
from collections.abc import Iterator
from typing import Any

from onnx import TensorProto

from cnnviz_cli.runtime.exported.metadata import Metadata, Names, label_lists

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
