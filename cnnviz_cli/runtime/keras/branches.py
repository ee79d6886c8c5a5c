"""Which layers stand between the image and a head, and which of them Grad-CAM takes."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from cnnviz_cli.models.description import Tap
from cnnviz_cli.runtime.keras.graph import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    RESHAPES,
    Graph,
    sources,
    upstream,
)

# They rearrange a map and lose none of it, so the layer that made the map gives it its name.
LOSSLESS = (*RESHAPES, "Transpose", "ReverseV2", "Pad")


def cuts(graph: Graph, output: Any) -> set[str]:
    """The tensors that, held fixed, leave the output independent of the image."""
    passed: dict[str, int] = {}  # as a bit for each tensor on every way from the image
    for bit, (name, tensor) in enumerate(graph.dependent.items()):
        ways = [passed[source.name] for source in graph.dependent_sources(tensor)]
        passed[name] = 1 << bit | (reduce(int.__and__, ways) if ways else 0)
    return {name for bit, name in enumerate(passed) if passed.get(output.name, 0) >> bit & 1}


def last_maps(graph: Graph, taps: Sequence[Tap], head: str) -> tuple[tuple[str, ...], bool]:
    """The last placed map of each branch, and whether some branch has none."""
    output, tensors = graph.run.outputs[head], graph.run.tensors
    usable = [tap for tap in taps if tap.placement and tap.is_spatial and tap.role != "group"]
    by_tensor = {tensors[tap.name].name: tap for tap in reversed(usable)}

    def maker(tensor: Any) -> Tap:
        tap = by_tensor[tensor.name]
        while tensor.op.type in LOSSLESS:
            tensor = sources(tensor)[0]
            tap = by_tensor.get(tensor.name, tap)
        return tap

    tail = upstream([output], lambda tensor: tensor.name in by_tensor)
    reached = {maker(tensor) for name, tensor in tail.items() if name in by_tensor}
    last = [tap for tap in usable if tap in reached]
    feeding = upstream(tensors[tap.name] for tap in last)
    if not any(tensor.op.type in CONVOLUTIONS for tensor in feeding.values()):
        return (), True
    weighs = any(
        tensor.op.type in ("Mul", *MATRIX_PRODUCTS) and len(graph.dependent_sources(tensor)) > 1
        for name, tensor in tail.items()
        if name not in by_tensor
    )
    if weighs and len(last) > 1:
        # In attention pooling one map only weighs another. Their common source holds the evidence.
        grid = last[-1].shape[:2]
        shared = [tap for tap in usable if head in tap.cuts and tap.shape[:2] == grid]
        last = [maker(tensors[tap.name]) for tap in shared[-1:]] or last
    return tuple(sorted(tap.name for tap in last)), graph.input.name in tail
