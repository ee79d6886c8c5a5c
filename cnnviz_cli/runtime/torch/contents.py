"""What a checkpoint holds: its sets of weights, and what it says of its own training.

The network's weights are found among the file's other tensors, and matched to it by name.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cnnviz_cli.runtime.torch.weights import MODULE
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import LARGEST_SIDE

WRAPPERS = ("module", "_orig_mod")  # the parts of a name that DataParallel and torch.compile add
DEEPEST = 3  # the deepest nesting of dicts, or of name prefixes, that is searched
AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
# Kept for training only: a loss's class weights, and the counters of averages and normalisation.
TRAINING_ONLY = re.compile(
    r"^\w*(loss|criterion)\w*\.|(^|\.)(pos_weight|class_weights?|n_averaged|num_batches_tracked)$"
)

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class WeightSet:
    """Tensors that may be a whole network's."""

    place: str  # the keys that lead to its dict in the file, joined by dots
    prefix: str  # what the names have in front there, such as "model."
    tensors: dict[str, Tensor]

    @property
    def name(self) -> str:
        return f"{self.place}.{self.prefix}".strip(".")

    @property
    def parent(self) -> str:
        """The prefix of the module that holds this one."""
        return re.sub(r"[^.]*\.$", "", self.prefix)


def plain_name(name: str) -> str:
    """A tensor's name as it would be without DataParallel and torch.compile."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def weight_sets(saved: Any) -> list[WeightSet]:
    """Every dict of tensors in a checkpoint, and every part of one that shares a prefix."""
    found = []
    for place, tensors in _tensor_dicts(saved, ()):
        by_prefix: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            parts = plain_name(name).split(".")
            for depth in range(min(DEEPEST + 1, len(parts))):
                prefix = "".join(f"{part}." for part in parts[:depth])
                by_prefix.setdefault(prefix, {})[".".join(parts[depth:])] = tensor
        found += [WeightSet(place, prefix, inner) for prefix, inner in by_prefix.items()]
    return found


def _tensor_dicts(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if not isinstance(value, Mapping) or len(keys) > DEEPEST:
        return
    named = {key: item for key, item in value.items() if isinstance(key, str)}
    if tensors := {key: item for key, item in named.items() if isinstance(item, Tensor)}:
        yield ".".join(keys), tensors
    for key, item in named.items():
        yield from _tensor_dicts(item, (*keys, key))


def closest_sets(sets: list[WeightSet], names: Collection[str]) -> list[WeightSet]:
    """The sets that hold the most of these names. Trained weights come before their averages."""
    counts = [len(found.tensors.keys() & names) for found in sets]
    most = max(counts)
    closest = [found for found, count in zip(sets, counts, strict=True) if count == most]
    if not most:
        closest = [max(sets, key=lambda found: len(found.tensors))]
    return sorted(closest, key=lambda found: bool(AVERAGE.search(found.name)))


def left_beside(chosen: WeightSet, rivals: list[WeightSet], sets: list[WeightSet]) -> Tensors:
    """The tensors in the chosen set's dict that belong to neither it nor a second copy of it.

    Those of the module that holds it are named as in that module.
    """
    whole = next(found for found in sets if (found.place, found.prefix) == (chosen.place, ""))
    copies = tuple(
        rival.prefix if chosen.prefix.startswith(rival.parent) else rival.parent
        for rival in rivals
        if rival.place == chosen.place and rival.prefix
    )
    return {
        name.removeprefix(chosen.parent): tensor
        for name, tensor in whole.tensors.items()
        if chosen.prefix and not name.startswith(copies)
    }


def fill(module: Any, tensors: Tensors, also_unused: Collection[str]) -> None:
    """Put the tensors into the module. Every one must be used, and every parameter filled.

    Raises:
        CnnvizError: With the first difference, as a phrase.
    """
    own = module.state_dict(keep_vars=True)
    own_names = {plain_name(name): name for name in own}
    computed = {plain_name(name) for name, _ in module.named_buffers()}
    # Safetensors keeps a tensor with two names once.
    filled = {id(own[name]) for plain, name in own_names.items() if plain in tensors}
    missing = [plain for plain, name in own_names.items() if id(own[name]) not in filled]
    unused = [name for name in tensors if name not in own_names and name not in computed]
    problems = []
    for names, what in ((missing, "lacks"), ([*unused, *also_unused], "has no use for")):
        if names := [name for name in names if not TRAINING_ONLY.search(name)]:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            subject = "the file" if what == "lacks" else "the network"
            problems.append(f"{subject} {what} {names[0]}{more}")
    if problems:
        raise CnnvizError(", and ".join(problems))
    state = module.state_dict()  # which also holds the version that some modules ask for
    for plain, name in own_names.items():
        is_lazy = torch.nn.parameter.is_lazy(own[name])
        if plain not in tensors:
            del state[name]
        elif is_lazy or tensors[plain].shape == own[name].shape:
            state[name] = tensors[plain]
        else:
            raise CnnvizError(
                f"{plain} is {_shape(tensors[plain])} in the file, and {_shape(own[name])} in the "
                "network"
            )
    module.load_state_dict(state, strict=False)


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "one number"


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
        """For each hint in the file about the training task, list the problems it allows."""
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
    """Read class names from a list, or from a mapping between names and indices."""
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
    """Read the sizes that a setting may mean. Two sides may be in either order."""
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
