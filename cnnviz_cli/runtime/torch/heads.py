"""The heads that people put on a library's classifier when they fine-tune it."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cnnviz_cli.runtime.torch.weight_sets import TRAINING_ONLY, Tensors


@dataclass(frozen=True)
class OwnHead:
    """The layers that a checkpoint has in the place of a part of the library's head."""

    slot: str  # the part that they replace
    layers: dict[str, dict[str, Tensor]]  # by their names in the file
    replaces_last: bool  # the slot is the last layer alone
    features: int  # how many numbers reach the slot
    is_beside: bool  # they lie outside the library's network, which is then a backbone

    @property
    def is_linear(self) -> bool:
        """Whether it is one Linear: bare, first in a Sequential, or second after a dropout."""
        (name, tensors), *others = self.layers.items()
        weight = tensors.get("weight")
        is_linear = weight is not None and weight.shape[1:] == (self.features,)
        place = r"\w+" if self.is_beside else re.escape(self.slot)
        return is_linear and not others and bool(re.fullmatch(rf"{place}(\.[01])?", name))

    @property
    def is_followed(self) -> bool:
        """A Sequential that starts with its only Linear has something after it, as a sigmoid."""
        return next(iter(self.layers)).endswith(".0")

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those of its one Linear, named as in the network after `install`."""
        (tensors,) = self.layers.values()
        place = self.slot if self.replaces_last else f"{self.slot}.1"
        return {f"{place}.{name}": tensor for name, tensor in tensors.items()}

    def install(self, module: Any) -> None:
        """Puts its one Linear into the network."""
        (tensors,) = self.layers.values()
        linear = nn.Linear(self.features, len(tensors["weight"]), "bias" in tensors)
        head = linear if self.replaces_last else nn.Sequential(nn.Flatten(), linear)
        module.set_submodule(self.slot, head)

    def as_python(self, call: str, backbone: str) -> str | None:
        """A function to start from, or None unless the layers are those of one Sequential.

        Args:
            call: The expression that builds the library's network.
            backbone: That network's name in the file, if the head is beside it.
        """
        place, *others = {name.rpartition(".")[0] for name in self.layers}
        # A name in the file must not become code of its own.
        are_names = not self.is_beside or (backbone.isidentifier() and place.isidentifier())
        if others or not place or not are_names:
            return None
        lines = [f"model = {call}", "head = nn.Sequential()"]
        for number, (name, tensors) in enumerate(self.layers.items()):
            own_name = name.rpartition(".")[2]
            if own_name != "0":
                lines.append(f"head.add_module('gap{number}', ...)  # such as nn.ReLU(), if any")
            lines.append(f"head.add_module({own_name!r}, {_layer_as_python(tensors)})")
        if self.is_beside:
            lines.append(f"model.set_submodule({self.slot!r}, nn.Identity())")
            lines.append(f"return nn.Sequential(OrderedDict({backbone}=model, {place}=head))")
        else:
            lines += [f"model.set_submodule({place!r}, head)", "return model"]
        imports = ["from collections import OrderedDict"] if self.is_beside else []
        imports += [f"import {call.partition('.')[0]}", "from torch import nn"]
        return "\n".join([*imports, "def build():", *(f"    {line}" for line in lines)])


def own_head(default: Any, tensors: Tensors, beside: Tensors) -> OwnHead | None:
    """Finds what replaces the head. None if that is the library's own, or the body is not.

    Args:
        default: The network as the library builds it.
        tensors: The checkpoint's tensors for it.
        beside: Those that lie next to them in the checkpoint.
    """
    linears = {name: x for name, x in default.named_modules() if isinstance(x, nn.Linear)}
    is_timm = hasattr(default, "pretrained_cfg")
    last = default.pretrained_cfg.get("classifier") if is_timm else next(reversed(linears), None)
    if not isinstance(last, str) or last not in linears:
        return None
    own = {name: x for name, x in default.state_dict().items() if not TRAINING_ONLY.search(name)}
    top = last.partition(".")[0]
    hidden = [name for name in own if name.startswith(f"{top}.") and not name.startswith(last)]
    keeps_hidden = all(
        name in tensors and tensors[name].shape == own[name].shape for name in hidden
    )
    if keeps_hidden and all(name in tensors for name in own if name.startswith(f"{last}.")):
        return None
    # The rest of one of timm's heads pools, so it always stays.
    for slot in [last] if is_timm else [last, top] if keeps_hidden else [top]:
        kept = [name for name in own if not name.startswith(f"{slot}.")]
        inside = {name: x for name, x in tensors.items() if name not in kept}
        new = {n: x for n, x in {**inside, **beside}.items() if not TRAINING_ONLY.search(n)}
        is_beside = not any(name.startswith(f"{top}.") for name in new if name in inside)
        is_placed = is_beside or all(name.startswith(f"{slot}.") for name in new)
        has_body = all(name in tensors or name.lower().startswith("aux") for name in kept)
        if new and is_placed and has_body:
            layers: dict[str, dict[str, Tensor]] = {}
            for name, tensor in new.items():
                layer, _, kind = name.rpartition(".")
                layers.setdefault(layer, {})[kind] = tensor
            first = next(x for name, x in linears.items() if f"{name}.".startswith(f"{slot}."))
            return OwnHead(slot, layers, slot == last, first.in_features, is_beside)
    return None


def _layer_as_python(tensors: Tensors) -> str:
    shape = list(tensors["weight"].shape) if "weight" in tensors else []
    if "running_mean" in tensors:
        return f"nn.BatchNorm1d({tensors['running_mean'].numel()})"
    if len(shape) == 2:
        return f"nn.Linear({shape[1]}, {shape[0]}{'' if 'bias' in tensors else ', bias=False'})"
    return "..."
