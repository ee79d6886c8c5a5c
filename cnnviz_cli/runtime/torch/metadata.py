"""What a checkpoint says of its own training, beside the weights or in its hyperparameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from cnnviz_cli.runtime.torch.pickles import MODULE
from cnnviz_cli.runtime.torch.weight_sets import DEEPEST, WeightSet
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.parsing import LARGEST_SIDE

SECTION = re.compile(r"(datamodule_)?hyper_?parameters|h?params|config|cfg|args|opts?|meta(data)?")
LABEL_KEYS = ("class_to_idx", "idx_to_class", "label2id", "id2label", "classes", "class_names")
SIZE_KEYS = ("image_size", "img_size", "im_size")
OTHER_SIZE_KEYS = ("input_size", "crop_size")  # may be of a layer, or of augmentation
PROBLEM_KEYS = ("task", "problem_type", "loss", "loss_fn", "loss_name", "criterion")

# As transformers names them.
SINGLE, MULTI, REGRESSION = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)
# Words for a task or a loss, and what they allow. Classifiers are trained with any loss.
PROBLEMS = {
    r"multi_?-?label": {MULTI},
    r"multi_?-?class|single_?-?label": {SINGLE},
    r"^regression": {REGRESSION},
    r"bce|binary_?cross": {MULTI, SINGLE},
    r"(^|\.|_)(mse|mae|l1|smooth_?l1|huber)": {REGRESSION, SINGLE},
}


class Metadata:
    """Finds the settings in a checkpoint. Where they disagree, it gives every reading."""

    def __init__(self, saved: Any) -> None:
        top = saved if isinstance(saved, Mapping) else {}
        sections = (value for key, value in top.items() if SECTION.fullmatch(str(key)))
        self._tables = [top, *(table for value in sections for table in _tables(value, DEEPEST))]

    def values(self, *keys: str) -> list[Any]:
        """All that is stored under these keys."""
        return [table[key] for key in keys for table in self._tables if table.get(key) is not None]

    def label_lists(self) -> list[tuple[str, ...]]:
        """The first list of class names, and any that has the same names in another order."""
        lists = list(dict.fromkeys(filter(None, map(_names, self.values(*LABEL_KEYS)))))
        return [names for names in lists if set(names) == set(lists[0])]

    def sizes(self) -> set[Size]:
        """Every size that the pictures may have had."""
        values = self.values(*SIZE_KEYS, *OTHER_SIZE_KEYS)
        return {size for value in values for size in _sizes(value)}

    def size(self) -> Size | None:
        """The pictures' size, if the file leaves no doubt of it."""
        has_channels = any(len(_numbers(value)) == 3 for value in self.values("input_size"))
        is_named = has_channels or any(map(_sizes, self.values(*SIZE_KEYS)))
        return self.sizes().pop() if is_named and len(self.sizes()) == 1 else None

    def scalings(self) -> set[tuple[tuple[float, ...], tuple[float, ...]]]:
        """Each mean and deviation that are given by channel. Bare numbers may be of anything."""
        pairs = (
            (_numbers(table.get("mean")), _numbers(table.get("std"))) for table in self._tables
        )
        return {(mean, std) for mean, std in pairs if len(mean) == len(std) in (1, 3)}

    def problems(self, sets: list[WeightSet]) -> list[set[str]]:
        """For each sign of what the network was trained to do, the problems that it allows."""
        values = (class_name(value) or value for value in self.values(*PROBLEM_KEYS))
        words = [str(x).lower() for x in values if isinstance(x, str | torch.nn.Module)]
        signs = [kinds for key, kinds in PROBLEMS.items() for x in words if re.search(key, x)]
        # Only binary cross-entropy has this tensor. A setting of that name may be for another loss.
        has_pos_weight = any("pos_weight" in found.tensors for found in sets)
        if has_pos_weight or any(x is True for x in self.values("multi_label", "multilabel")):
            signs.append({MULTI})
        return [*signs, {MULTI, SINGLE}] if self.values("pos_weight") else signs


def class_name(value: Any) -> str | None:
    """The class of a pickled module that was read without being built."""
    return value.get(MODULE) if isinstance(value, Mapping) else None


def _tables(value: Any, depth: int) -> Iterator[Mapping[Any, Any]]:
    table = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    if table and depth:
        yield table
        for inner in table.values():
            yield from _tables(inner, depth - 1)


def _names(value: Any) -> tuple[str, ...]:
    """From a list, or from a mapping either way round."""
    if isinstance(value, Mapping):
        is_by_name = all(isinstance(index, int) for index in value.values())
        pairs = zip(value.values(), value, strict=True) if is_by_name else value.items()
        by_index = {str(index): name for index, name in pairs}
        value = [by_index.get(str(index)) for index in range(len(value))]
    is_names = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    return tuple(value) if is_names else ()


def _numbers(value: Any) -> tuple[float, ...]:
    values = value.flatten().tolist() if torch.is_tensor(value) and value.ndim else value
    is_numbers = isinstance(values, list | tuple) and all(type(x) in (int, float) for x in values)
    return tuple(values) if is_numbers else ()


def _sizes(value: Any) -> set[Size]:
    """One side, or channels, height and width. Two sides may be either way round."""
    match _numbers([value]) or _numbers(value):
        case [int(side)]:
            sizes = {Size(side, side)}
        case [int(first), int(second)]:
            sizes = {Size(first, second), Size(second, first)}
        case [1 | 3, int(height), int(width)] | [int(height), int(width), 1 | 3]:
            sizes = {Size(width, height)}
        case _:
            sizes = set()
    return {size for size in sizes if 1 < min(size) <= max(size) <= LARGEST_SIDE}
