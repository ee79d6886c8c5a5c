"""Finding the network's weights among all that a checkpoint holds, and matching them to it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cnnviz_cli.support.errors import CnnvizError

WRAPPERS = ("module", "_orig_mod")  # the parts of a name that DataParallel and torch.compile add
DEEPEST = 3  # of nested dicts, and of the prefixes of a LightningModule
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
