"""A PyTorch checkpoint as a network: its weights, in the architecture that `--arch` names."""

import pickle
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from cnnviz_cli.models.labels import imagenet_labels
from cnnviz_cli.models.source import Source
from cnnviz_cli.models.user_code import named_in, running
from cnnviz_cli.runtime.torch import architectures, fingerprints
from cnnviz_cli.runtime.torch.configs import Config, read_config
from cnnviz_cli.runtime.torch.detectors import candidates_of
from cnnviz_cli.runtime.torch.weight_sets import (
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
LABEL_KEYS = ("class_to_idx", "classes", "class_names")
MOST_LISTED = 24


def load_checkpoint(source: Source) -> tuple[Any, Config]:
    """The network with its weights, and what is known of it before it is run."""
    saved = _read(source)
    modules = _modules_in(saved)
    notices: list[str] = []
    if modules and not source.arch:
        key = _chosen_name(list(modules), source, notices)
        module = modules[key]
        while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
            module = getattr(module, "_orig_mod", None) or module.module
    else:
        states = {key: module.state_dict() for key, module in modules.items()}
        module = _filled(weight_sets(states) + weight_sets(saved), source, notices)
    config = read_config(module, source)
    if source.arch and source.arch.startswith("torchvision/"):
        complete = _detector_config if candidates_of(module) else _torchvision_config
        config = complete(module, source, config, notices)
    known = config.model_config
    known = replace(known, labels=_labels_in(saved) or known.labels, notices=tuple(notices))
    return module, replace(config, model_config=known)


def _read(source: Source) -> Any:
    """What the file holds. Its own code is run only where that is both needed and trusted."""
    assert source.path
    try:
        saved = read_weights(source.path)
        values = [saved, *saved.values()] if isinstance(saved, Mapping) else [saved]
        # A module's stand-in has the attributes that the module had.
        has_module = any(hasattr(value, "_modules") for value in values)
        if not has_module or any(len(found.tensors) > 1 for found in weight_sets(saved)):
            return saved
        raise PickledCodeError(
            f"{source.name} is a pickled module, and opening it could run any code. "
            "Save its state_dict() and give --arch."
        )
    except PickledCodeError as error:
        if not source.trusted:
            raise CnnvizError(f"{error} {TRUST}") from error
    return _unpickled(source)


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


def _filled(sets: list[WeightSet], source: Source, notices: list[str]) -> Any:
    """The network that `--arch` names, with the file's weights in it."""
    if not sets:
        raise CnnvizError(f"{source.name} holds no weights of a PyTorch network.")
    if not source.arch:
        raise CnnvizError(f"{source.name} holds weights, and not their network. {_advice(sets)}")

    def rivals_for(module: Any) -> list[WeightSet]:
        return closest_sets(sets, set(map(plain_name, module.state_dict())))

    def match(module: Any) -> architectures.Tensors:
        return rivals_for(module)[0].tensors

    if source.code:
        with running("--arch", source.code[0]) as names:
            module = architectures.own_network(named_in(names, "--arch", source.code[0]), match)
    else:
        try:
            module = architectures.library_network(source.arch, match, source.input_size)
        except CnnvizError:
            raise
        except Exception as error:  # the libraries raise every kind
            raise CnnvizError(f"Cannot build {source.arch}: {brief(error)}.") from error
    rivals = {found.name: found for found in rivals_for(module)}
    chosen = rivals[_chosen_name(list(rivals), source, notices)]
    if candidates_of(module):
        with suppress(RuntimeError):  # torchvision itself knows the names in its older files
            module.load_state_dict(dict(chosen.tensors))
            return module
    try:
        fill(module, chosen.tensors, left_beside(chosen, list(rivals.values()), sets))
    except CnnvizError as error:
        advice = "" if source.code else f" {_advice(sets, source.arch)}"
        raise CnnvizError(f"{source.name} does not fit {source.arch}: {error}.{advice}") from error
    return module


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
            "They fit no unchanged network of torchvision or timm. "
            f"Name the function or class that builds yours with {OWN_NETWORK}."
        )
    listed = ", ".join(f"--arch {arch}" for arch in found[:MOST_LISTED])
    more = f" and {len(found) - MOST_LISTED} more" if len(found) > MOST_LISTED else ""
    return f"Add the one that you trained. These fit: {listed}{more}."


def _torchvision_config(module: Any, source: Source, config: Config, notices: list[str]) -> Config:
    """The size and scaling of the network's published weights, which fine-tuning mostly keeps."""
    from torchvision.models import get_model_weights

    name = str(source.arch).partition("/")[2]
    published = next(iter(get_model_weights(name))).transforms()
    side = getattr(module, "image_size", published.crop_size[0])
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    channels, classes = layers[0].weight.shape[1], len(getattr(module, "fc", layers[-1]).weight)
    known = config.model_config
    if channels == 3:
        mean, std = (tuple(255 * x for x in values) for values in (published.mean, published.std))
        known = replace(known, mean=mean, std=std)
    if classes == 1000:
        known = replace(known, labels=imagenet_labels().names)
    if name in architectures.WITH_AUXILIARY_HEADS:
        notices.append(
            f"{source.arch} is built with transform_input off. Loading its published weights turns "
            f"that on, so if training began with those, build the network with {OWN_NETWORK}."
        )
    return Config(source.input_size or Size(side, side), channels, classes, model_config=known)


def _detector_config(module: Any, source: Source, config: Config, notices: list[str]) -> Config:
    """Adds COCO's names, which are used if the detector has that many classes."""
    from torchvision.models import get_model_weights

    published = next(iter(get_model_weights(str(source.arch).partition("/")[2])))
    labels = tuple(published.meta["categories"])
    return replace(config, model_config=replace(config.model_config, labels=labels))


def _labels_in(saved: Any) -> tuple[str, ...]:
    """The class names that were saved beside the weights, as an `ImageFolder` gives them."""
    for key in LABEL_KEYS if isinstance(saved, Mapping) else ():
        names = saved.get(key)
        if isinstance(names, Mapping) and all(isinstance(index, int) for index in names.values()):
            by_index = {index: name for name, index in names.items()}
            names = [by_index.get(index) for index in range(len(names))]
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()
