"""Finds the layers that a user names, and chooses each command's default layers."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cnnviz_cli.models.catalogue import XCEPTION_LAYER
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError, did_you_mean

MOST_DRAWN_BY_DEFAULT = 12
BLOCKS_DRAWN_BY_DEFAULT = 4
LAYOUT = re.compile("ZeroPadding[23]D|Cropping[23]D|Reshape|Permute|Transpose|ExpandDims")


def find_map(model: Model, typed: str) -> LayerInfo:
    """Finds a feature map by its full path, or by the end of its path where that is unique."""
    layers = model.description.layers
    matches = _named(layers, typed)
    if len(matches) > 1:
        paths = ", ".join(layer.name for layer in matches)
        raise CnnvizError(f"Several layers are named '{typed}'. Give one of: {paths}.")
    if not matches:
        hint = did_you_mean(typed, [layer.name for layer in layers])
        if not hint:
            hint = did_you_mean(typed, [layer.name.rpartition("/")[2] for layer in layers])
        if model.source.entry and model.name != "xception" and XCEPTION_LAYER.fullmatch(typed):
            hint = " Xception has one: add --model xception."
        raise CnnvizError(f"{model.name} has no layer '{typed}'.{hint} `cnnviz layers` lists them.")
    layer = matches[0]
    if not layer.is_map:
        raise CnnvizError(
            f"Layer '{layer.name}' is not a feature map: its output has shape {layer.shape}, with "
            "no height and width. `cnnviz layers` shows each layer's shape."
        )
    return layer


def cam_layers(model: Model, typed: str | None, last: bool = False) -> tuple[LayerInfo, ...]:
    """Returns the layers whose class activation maps are summed.

    Args:
        model: The model to explain.
        typed: A layer's name, or several joined by `+`. None takes the default of each branch.
        last: With no name, take each branch's last map even where the default is a finer one.
    """
    if typed is None:
        chosen = model.head.last_layers if last else model.head.default_layers
        return tuple(map(model.description.layer, chosen))
    names = [typed] if _named(model.description.layers, typed) else typed.split("+")
    layers = tuple(dict.fromkeys(find_map(model, name) for name in names))
    default = "+".join(model.head.default_layers)
    instead = f"Choose another, such as {default}." if default else "--method occlusion needs none."
    for layer in layers:
        if not layer.is_spatial:
            fault = f"is a {'×'.join(map(str, layer.grid))} feature map, which cannot show where"
        elif model.head.name not in layer.heads and layer.set_aside:
            fault = "comes after the last attention, where the head reads only the class token"
        elif model.head.name not in layer.heads:
            fault = f"does not lead to the head '{model.head.name}'"
        elif layer.placement is None:
            fault = "mixes or shuffles places, so its map would point at the wrong ones"
        else:
            continue
        raise CnnvizError(f"Layer '{layer.name}' {fault}. {instead}")
    return layers


def joined_name(layers: Sequence[LayerInfo]) -> str | None:
    """Returns the layers' names as `--layer` takes them, such as `left+right`."""
    return "+".join(layer.name for layer in layers) or None


def stops_short(model: Model, layers: Sequence[LayerInfo]) -> bool:
    """Whether these layers are the default only because later ones lose spatial position."""
    head = model.head
    is_default = tuple(layer.name for layer in layers) in (head.default_layers, head.last_layers)
    return is_default and (model.convolves_without_places or head.attends_later)


def is_bypassed(model: Model, layers: Sequence[LayerInfo]) -> bool:
    """Whether some path from the image is known to reach the head without passing these layers."""
    names = {layer.name for layer in layers}
    if names.issuperset(model.head.default_layers) or names.issuperset(model.head.last_layers):
        return model.head.bypassed
    return not any(model.head.name in layer.cuts for layer in layers)


def activation_layers(model: Model, patterns: Sequence[str]) -> list[LayerInfo]:
    """Returns the layers for `activations`, in the network's order.

    Args:
        model: The model to draw.
        patterns: Names, globs or `all`. With none, a large network gives the last map of each
            resolution, and a small one gives every convolution and pooling.
    """
    maps = [layer for layer in model.description.layers if layer.is_map]
    working = [layer for layer in maps if layer.role in ("convolution", "pooling", "block")]
    if not working and (not patterns or "all" in patterns):
        raise CnnvizError(f"{model.name} has no convolution or pooling layer to draw.")
    if not patterns:
        resolutions = {layer.grid for layer in working if layer.is_spatial}
        merged = set()
        if len(resolutions) == 1:  # as in a Swin, whose dense layers then merge the patches
            placed = (x for x in maps if x.placement and x.is_spatial and not _only_moves(x))
            merged = {x.grid for x in placed if x.grid < min(resolutions)}
        if len(working) <= MOST_DRAWN_BY_DEFAULT and not merged:
            return working
        resolutions |= merged
        last = {x.grid: x for x in maps if not _only_moves(x)}
        # A transformer keeps one resolution throughout, so its depth is sampled too.
        blocks = [layer for layer in working if layer.role == "block"]
        drawn = {last[size] for size in resolutions}
        drawn.update(blocks[: -1 : len(blocks) // BLOCKS_DRAWN_BY_DEFAULT or 1])
        return [layer for layer in maps if layer in drawn]
    chosen: set[LayerInfo] = set()
    for pattern in patterns:
        if pattern == "all":
            chosen.update(working)
        elif _named(model.description.layers, pattern) or not set(pattern) & set("*?["):
            chosen.add(find_map(model, pattern))
        elif matches := [
            x for x in maps if fnmatchcase(x.name, pattern) or fnmatchcase(x.name, f"*/{pattern}")
        ]:
            chosen.update(matches)
        else:
            raise CnnvizError(
                f"No feature map of {model.name} matches '{pattern}'. `cnnviz layers` lists them."
            )
    return [layer for layer in maps if layer in chosen]


def filter_layer(model: Model, typed: str | None) -> LayerInfo:
    """Returns the layer for `filters`.

    The default is the middle convolution or block, which shows textures and parts of objects.
    """
    entry = model.source.entry
    name = entry.filter_layer if entry and typed is None else typed
    if name is not None:
        return find_map(model, name)
    roles = ("convolution", "block")
    convolutions = [x for x in model.description.layers if x.role in roles and x.is_spatial]
    if not convolutions:
        raise CnnvizError(f"{model.name} has no convolution, so it has no filters to draw.")
    return convolutions[len(convolutions) // 2]


def _only_moves(layer: LayerInfo) -> bool:
    """Whether the layer only pads, crops, reshapes or passes on another layer's map."""
    return layer.role == "group" or bool(LAYOUT.fullmatch(layer.type))


def _named(layers: Sequence[LayerInfo], typed: str) -> list[LayerInfo]:
    """Returns the layers with exactly this path, or else those whose path ends in it."""
    exact = [layer for layer in layers if layer.name == typed]
    return exact or [layer for layer in layers if layer.name.endswith(f"/{typed}")]
