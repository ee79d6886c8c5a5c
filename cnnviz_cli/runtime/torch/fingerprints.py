"""Which networks of torchvision and timm a checkpoint's weights fit.

Building all 1,400 takes minutes, so `fingerprints.tsv` holds a fingerprint of each. Those that are
newer than that table are built when asked about. To renew it:

    python -m cnnviz_cli.runtime.torch.fingerprints
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from cnnviz_cli.runtime.torch.architectures import WITH_AUXILIARY_HEADS, default_network, names_in
from cnnviz_cli.runtime.torch.weight_sets import WeightSet, plain_name
from cnnviz_cli.support.digests import digest_of

TABLE = Path(__file__).with_suffix(".tsv")
LIBRARIES = ("torchvision", "timm")
# What these libraries call a network's last layer.
HEADS = ("fc", "head", "head.fc", "heads.head", "classifier", *(f"classifier.{n}" for n in "1236"))


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A digest of the weights' names and shapes, whatever the classes and the input channels."""
    shapes = {
        plain_name(name): [max(tensor.shape[1], 3), *tensor.shape[2:]] if tensor.ndim > 1 else []
        for name, tensor in tensors.items()
        if name.endswith("weight")
    }
    return digest_of(shapes)[:10]


def fitting(sets: list[WeightSet]) -> list[str]:
    """The installed networks, as `--arch` names them, whose weights are like one of these sets."""
    wanted = {fingerprint(found.tensors) for found in sets}
    # The last Linear of a file may be a head under a name of the user's own.
    matrices = (
        x for found in sets if not found.prefix for x in found.tensors.values() if x.ndim == 2
    )
    for last in list(matrices)[-1:]:
        for found in sets:
            body = {name: x for name, x in found.tensors.items() if x is not last}
            if len(body) > 1:
                wanted.update(fingerprint(body | {f"{head}.weight": last}) for head in HEADS)
    known = {arch: prints for arch, *prints in map(str.split, TABLE.read_text().splitlines())}
    return [
        arch
        for arch in _installed()
        if wanted.intersection(known[arch] if arch in known else fingerprints_of(arch))
    ]


def fingerprints_of(arch: str) -> list[str]:
    """One for each form of the network. There is none if it cannot be built."""
    forms: list[dict[str, int]] = [{"num_classes": 2}]
    if arch.removeprefix("torchvision/") in WITH_AUXILIARY_HEADS:
        forms.append({"aux_logits": False})
    if arch.startswith("torchvision/ssdlite"):
        forms.append({"num_classes": 2, "full_tail": True})
    if arch.startswith(("torchvision/fcn", "torchvision/deeplab")):
        forms.append({"aux_loss": True})
    with suppress(Exception):
        return [fingerprint(default_network(arch, **form).state_dict()) for form in forms]
    return []


def _installed() -> Iterator[str]:
    return (f"{library}/{name}" for library in LIBRARIES for name in names_in(library))


if __name__ == "__main__":
    TABLE.write_text("".join("\t".join([a, *fingerprints_of(a)]) + "\n" for a in _installed()))
