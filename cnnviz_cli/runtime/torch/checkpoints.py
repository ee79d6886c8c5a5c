"""A PyTorch checkpoint as a network: its weights, in the architecture that `--arch` names."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from cnnviz_cli.models.labels import imagenet_labels
from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.models.source import Source
from cnnviz_cli.models.user_code import named_in, running
from cnnviz_cli.runtime.torch import architectures, fingerprints
from cnnviz_cli.runtime.torch.configs import Config, read_config
from cnnviz_cli.runtime.torch.detectors import candidates_of
from cnnviz_cli.runtime.torch.heads import OwnHead, own_head
from cnnviz_cli.runtime.torch.metadata import MULTI, SINGLE, Metadata, class_name
from cnnviz_cli.runtime.torch.weight_sets import (
    Tensors,
    WeightSet,
    closest_sets,
    fill,
    left_beside,
    plain_name,
    weight_sets,
)
from cnnviz_cli.runtime.torch.weights import PickledCodeError, read_weights
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

TRUST = "If you trust whoever made the file, pass --trust-model."
OWN_NETWORK = "--arch FILE.py:NAME"
MOST_LISTED = 24


def load_checkpoint(source: Source) -> tuple[Any, Config]:
    """The network with its weights, and what is known of it before it is run."""
    saved = _read(source)
    modules, metadata = _modules_in(saved), Metadata(saved)
    states = {key: module.state_dict() for key, module in modules.items()}
    sets = weight_sets(states) + weight_sets(saved)
    sized = replace(source, input_size=source.input_size or metadata.size())
    notices: list[str] = []
    signs = metadata.problems(sets)
    if modules and not source.arch:
        module = modules[_chosen_name(list(modules), source, notices)]
        while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
            module = getattr(module, "_orig_mod", None) or module.module
    elif not sets:
        raise CnnvizError(f"{source.name} holds no weights of a PyTorch network.")
    elif not source.arch:
        raise CnnvizError(f"{source.name} holds weights, and not their network. {_advice(sets)}")
    elif source.code:
        module = _own_network(sets, source, notices)
    else:
        module, head = _library_network(sets, _tagged(sized, metadata), notices)
        signs += [{MULTI, SINGLE}] if head and head.is_followed else []
    is_torchvision = bool(source.arch and source.arch.startswith("torchvision/"))
    if candidates_of(module):  # it resizes and scales pictures itself, whatever it was given
        config = read_config(module, source)
        config = _with_coco_labels(config, source) if is_torchvision else config
    else:
        config = (
            _torchvision_config(module, sized) if is_torchvision else read_config(module, sized)
        )
        config = _as_stated(config, metadata, source, notices)
        if signs:
            config = replace(config, problems=set.intersection(*signs) or set.union(*signs))
    labels, *others = metadata.label_lists() or [config.model_config.labels]
    if others:
        notices.append(f"{source.short_name} lists its classes in two orders. Give --labels.")
    known = replace(config.model_config, labels=() if others else labels, notices=tuple(notices))
    return module, replace(config, model_config=known)


def _read(source: Source) -> Any:
    """What the file holds. Its own code is run only where that is both needed and trusted."""
    assert source.path
    try:
        saved = read_weights(source.path)
        values = [saved, *saved.values()] if isinstance(saved, Mapping) else []
        has_module = any(map(class_name, values))
        wants_module = has_module and source.trusted and not source.arch
        if any(len(found.tensors) > 1 for found in weight_sets(saved)) and not wants_module:
            return saved
        if has_module:
            raise PickledCodeError(
                f"{source.name} is a pickled module, and opening it could run any code. "
                "Save its state_dict() and give --arch."
            )
    except PickledCodeError as error:
        if not source.trusted:
            raise CnnvizError(f"{error} {TRUST}") from error
    return _unpickled(source) if source.trusted else saved


def _unpickled(source: Source) -> Any:
    """A class that a training script defined is looked up in the user's code."""
    option = "--arch" if source.arch else "--code"
    with ExitStack() as stack:
        names = stack.enter_context(running(option, source.code[0])) if source.code else {}

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                is_own = module == "__main__" and name in names
                return names[name] if is_own else super().find_class(module, name)

        reader = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        try:
            return torch.load(source.path, "cpu", reader, weights_only=False)
        except (AttributeError, ImportError) as error:
            raise CnnvizError(
                f"{source.name} needs code that is not here: {brief(error)}. "
                "Give the file that defines its classes with --code FILE.py."
            ) from error
        except Exception as error:  # the file's own code raises every kind
            raise CnnvizError(f"Cannot open {source.name}: {brief(error)}.") from error


def _modules_in(saved: Any) -> dict[str, Any]:
    """The pickled networks, by their keys. A loss is a module too, but has no parameters."""
    values = saved if isinstance(saved, Mapping) else {"model": saved}
    return {
        str(key): value
        for key, value in values.items()
        if isinstance(value, nn.Module) and list(value.parameters())
    }


def _rivals(sets: list[WeightSet], module: Any) -> list[WeightSet]:
    return closest_sets(sets, set(map(plain_name, module.state_dict())))


def _chosen_set(
    sets: list[WeightSet], module: Any, source: Source, notices: list[str]
) -> tuple[WeightSet, Tensors]:
    """The set of weights for this network, and the tensors that lie beside it."""
    rivals = {found.name: found for found in _rivals(sets, module)}
    chosen = rivals[_chosen_name(list(rivals), source, notices)]
    return chosen, left_beside(chosen, list(rivals.values()), sets)


def _own_network(sets: list[WeightSet], source: Source, notices: list[str]) -> Any:
    """The network that the user's code builds, with the file's weights in it."""
    with running("--arch", source.code[0]) as names:
        build = named_in(names, "--arch", source.code[0])
        module = architectures.own_network(build, lambda built: _rivals(sets, built)[0].tensors)
    chosen, beside = _chosen_set(sets, module, source, notices)
    _fill(module, chosen.tensors, beside, sets, source)
    return module


def _library_network(
    sets: list[WeightSet], source: Source, notices: list[str]
) -> tuple[Any, OwnHead | None]:
    """The library's network with the file's weights in it, and the head that it was given."""
    arch = str(source.arch)
    library, name, _ = architectures.parts_of(arch)
    with _building(arch):
        default = architectures.unfilled_network(arch)
    chosen, beside = _chosen_set(sets, default, source, notices)
    tensors = chosen.tensors
    if library == "torchvision" and architectures.is_segmenter(name):
        # This second head only helps in training.
        tensors = {key: x for key, x in tensors.items() if not key.startswith("aux_classifier.")}
    architectures.require_tag(source.name, arch, default, tensors)
    head = None if candidates_of(default) else own_head(default, tensors, beside)
    if head and not head.is_linear:
        backbone = chosen.prefix.removeprefix(chosen.parent).rstrip(".")
        if code := head.as_python(architectures.as_python(arch, tensors), backbone):
            raise CnnvizError(
                f"{source.name} has a head of its own, and weights do not show what lies between "
                "layers. Complete this as net.py, and give --arch net.py:build with the "
                f"--input-size, --preprocess and --output of your training:\n{code}"
            )
        head = None
    if head:
        kept = {key: x for key, x in tensors.items() if key.rpartition(".")[0] not in head.layers}
        tensors, beside = kept | head.tensors, {}
    with _building(arch):
        module = architectures.library_network(arch, default, tensors, source.input_size)
    if head:
        head.install(module)
        if list(head.layers) != [head.slot]:
            notices.append(
                f"{next(iter(head.layers))} is taken to read the features of {arch} directly, or "
                f"after a dropout. If more lies between, build the network with {OWN_NETWORK}."
            )
    _fill(module, tensors, beside, sets, source)
    return module, head


@contextmanager
def _building(arch: str) -> Iterator[None]:
    try:
        yield
    except CnnvizError:
        raise
    except Exception as error:  # the libraries raise every kind
        raise CnnvizError(f"Cannot build {arch}: {brief(error)}.") from error


def _tagged(source: Source, metadata: Metadata) -> Source:
    """Adds the tag that GoogLeNet and Inception need, if the file says which."""
    library, name, tag = architectures.parts_of(str(source.arch))
    stated = {value for value in metadata.values("transform_input") if isinstance(value, bool)}
    is_open = library == "torchvision" and name in architectures.WITH_AUXILIARY_HEADS and not tag
    if is_open and len(stated) == 1:
        tag = "DEFAULT" if stated.pop() else architectures.NO_WEIGHTS
        return replace(source, arch=f"{source.arch}.{tag}")
    return source


def _fill(
    module: Any, tensors: Tensors, beside: Tensors, sets: list[WeightSet], source: Source
) -> None:
    if candidates_of(module):
        with suppress(RuntimeError):  # torchvision itself knows the names in its older files
            module.load_state_dict(dict(tensors))
            return
    try:
        fill(module, tensors, beside)
    except CnnvizError as error:
        advice = "" if source.code else f" {_advice(sets, source.arch)}"
        raise CnnvizError(f"{source.name} does not fit {source.arch}: {error}.{advice}") from error


def _chosen_name(names: list[str], source: Source, notices: list[str]) -> str:
    """Which of the file's sets of weights to take: that of `--weights`, or else the first."""
    if source.weight_set and source.weight_set not in names:
        held = " and ".join(f"'{name}'" for name in names) if len(names) > 1 else "only one"
        raise CnnvizError(
            f"{source.name} has no set of weights called '{source.weight_set}'. It has {held}."
        )
    if len(names) > 1 and not source.weight_set:
        notices.append(
            f"{source.short_name} holds {len(names)} sets of weights, and '{names[0]}' is used. "
            f"For another, pass --weights {' or '.join(names[1:])}."
        )
    return source.weight_set or names[0]


def _advice(sets: list[WeightSet], tried: str | None = None) -> str:
    """The networks that fit. None is picked, since different ones can have the same shapes."""
    found = fingerprints.fitting(sets)
    if tried and tried.partition(".")[0] in found:
        return (
            "If it was trained at another size, give that with --input-size. "
            f"If the network was changed, build it with {OWN_NETWORK}."
        )
    if not found:
        return (
            "They fit no unchanged network of torchvision or timm. Name the one that yours began "
            f"as with --arch, or the function or class that builds it with {OWN_NETWORK}."
        )
    listed = ", ".join(f"--arch {arch}" for arch in found[:MOST_LISTED])
    more = f" and {len(found) - MOST_LISTED} more" if len(found) > MOST_LISTED else ""
    return f"Add the one that you trained. These fit: {listed}{more}."


def _torchvision_config(module: Any, source: Source) -> Config:
    """The size and scaling of the network's published weights, which fine-tuning mostly keeps."""
    weights = architectures.published_weights(str(source.arch))
    published = weights.transforms()
    is_segmenter = architectures.is_segmenter(architectures.parts_of(str(source.arch))[1])
    usual = published.resize_size if is_segmenter else published.crop_size
    side = getattr(module, "image_size", usual[0])
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    channels, classes = layers[0].weight.shape[1], len(getattr(module, "fc", layers[-1]).weight)
    known = Config().model_config
    if channels == 3:
        mean, std = (tuple(255 * x for x in values) for values in (published.mean, published.std))
        known = replace(known, mean=mean, std=std)
    if classes == len(names := tuple(weights.meta["categories"])):
        known = replace(known, labels=names if is_segmenter else imagenet_labels().names)
    size = source.input_size or Size(side, side)
    return Config(size, channels, classes, model_config=known, problems={SINGLE})


def _with_coco_labels(config: Config, source: Source) -> Config:
    """They are used if the detector has that many classes."""
    labels = tuple(architectures.published_weights(str(source.arch)).meta["categories"])
    return replace(config, model_config=replace(config.model_config, labels=labels))


def _as_stated(config: Config, metadata: Metadata, source: Source, notices: list[str]) -> Config:
    """Takes the size and scaling that the file gives. Where it leaves doubt, the user is asked."""
    known, stated = config.model_config, {}
    if not source.input_size and (sizes := metadata.sizes()):
        if sizes != {config.size}:
            listed = " or ".join(map(str, sorted(sizes)))
            raise size_is_missing(source.name, f" Its settings mention {listed}.")
        stated["size"], config = f"a size of {config.size}", replace(config, size_origin=None)
    if scalings := metadata.scalings():
        (mean, std), *others = scalings
        known = replace(known, mean=(), std=())
        fits = len(mean) in (1, config.channels or 3) and all(0 < x <= 1 for x in std)
        if fits and all(0 <= x <= 1 for x in mean) and not others:
            mean, std = (tuple(255 * x for x in values) for values in (mean, std))
            known, stated["scaling"] = replace(known, mean=mean, std=std), "a mean and deviation"
    if stated:
        notices.append(
            f"{source.short_name} gives {' and '.join(stated.values())} for its pictures."
        )
    return replace(config, model_config=replace(known, stated=tuple(stated)))
