"""Data sets that are not files: arrays, tf.data, and PyTorch's Dataset and DataLoader.

Each picture is written once, without loss, to a scratch folder. A set of any size then needs
little memory, and a shuffled or augmented one stays the same for every check.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.datasets.classes import Classes, naming_notice
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.images.arrays import (
    SURELY_LEVELS,
    as_array,
    as_batch,
    from_array,
    from_pillow,
    preview_of,
)
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.support.errors import CnnvizError, ImageError

IMAGE_KEYS = ("image", "images", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "target", "targets")
FIRST_PICTURES = 64  # from which the scaling of the whole set is worked out
OVERSHOOT = 0.2  # of the range: bicubic resizing takes floats past black and white
MOST_PICTURES = 1_000_000
Item = tuple[Any, Any]  # a path, PIL image or height × width × channels array, and its label


def from_memory(
    data: Any,
    truth: Sequence[Any] | None,
    model: Model,
    value_range: ValueRange | None,
    folder: Path,
    noun: str = "image",
) -> Dataset:
    """Return a data set of these pictures, named "image 0", "image 1" and so on.

    Args:
        data: Pictures, batches of them, or pairs of either with their labels.
        truth: The label of each picture, if `data` has none.
        model: The model whose classes the labels name, and whose scaling may have been applied.
        value_range: The values of black and white, if the user gave them.
        folder: A scratch folder that outlives the data set.
        noun: The start of each picture's name.
    """
    if hasattr(data, "element_spec") and int(data.cardinality()) == -1:
        raise CnnvizError("This data set repeats for ever. Pass it before `.repeat()`.")
    if truth is not None and _is_unordered(data):
        raise CnnvizError(
            "These pictures come in no fixed order, so a list as `truth` cannot be matched to "
            "them. Pass a list or a loader that does not shuffle, or pairs of picture and label."
        )
    items = _items(data, model.description.channels == 1)
    if model.description.takes != "photos":
        items = _paths_only(data, model)
    first = list(itertools.islice(items, FIRST_PICTURES))
    if not first:
        raise ImageError("This needs pictures, and there are none.")
    arrays = [picture for picture, _ in first if isinstance(picture, np.ndarray)]
    scaling, notices = _scaling(arrays, model, value_range)
    images, labels = [], []
    for number, (picture, label) in enumerate(itertools.chain(first, items)):
        if number == MOST_PICTURES:
            raise CnnvizError(f"This has over {MOST_PICTURES:,} pictures. Pass a finite part.")
        labels.append(label)
        if isinstance(picture, str):
            images.append(InputFile(picture, os.path.basename(picture)))
            continue
        name, file = f"{noun} {number}", folder / f"{noun}-{number}.png"
        try:
            _as_picture(picture, scaling, value_range).save(file, compress_level=0)
        except (ImageError, OSError) as error:
            raise ImageError(f"{name}: {error}") from error
        images.append(InputFile(name, name, file=str(file)))
    is_fitted = _is_fitted(data, arrays, model, is_normalised=bool(notices))
    dataset, classes = Dataset(images, notices=notices, is_fitted=is_fitted), Classes.of(model)
    if truth is None:
        if all(label is None for label in labels):
            return replace(dataset, images=list(dict.fromkeys(images)))
        return _with_truth(dataset, labels, classes, _class_names(data, classes))
    if any(label is not None for label in labels):
        raise CnnvizError("This data set has its own labels, so leave out `truth`.")
    if len(truth) != len(images):
        raise CnnvizError(f"`truth` has {len(truth):,} entries for {len(images):,} pictures.")
    return _with_truth(dataset, truth, classes, None)


def _paths_only(data: Any, model: Model) -> Iterator[Item]:
    if not (isinstance(data, list) and all(isinstance(path, str) for path in data)):
        raise CnnvizError(
            f"To judge {model.name}, give its samples as files. Arrays can be saved as .npy."
        )
    return ((path, None) for path in data)


def _is_unordered(data: Any) -> bool:
    """Whether it is a set, or a loader of PyTorch or Keras that shuffles."""
    samplers = [getattr(x, "sampler", None) for x in (data, getattr(data, "batch_sampler", None))]
    shuffles = any("Random" in type(sampler).__name__ for sampler in samplers)
    return isinstance(data, set | frozenset) or shuffles or getattr(data, "shuffle", None) is True


def _is_fitted(
    data: Any, arrays: Sequence[NDArray[Any]], model: Model, is_normalised: bool
) -> bool:
    """Whether a loader has already cropped and transformed the pictures for the model."""
    size = model.description.input_size
    shape = (size.height, size.width)
    if not arrays or any(x.dtype.kind != "f" or x.shape[:2] != shape for x in arrays):
        return False
    if is_normalised:
        return True
    if isinstance(data, list | tuple) or hasattr(data, "ndim"):
        return False
    # A pipeline that ends in a tensor is the loader's own. Any other may or may not have run.
    if model.transform and not model.transform.scaling:
        raise CnnvizError(
            f"It is not clear whether this data set has applied {model.transform.name}. "
            "If it has, load the model without it. If not, pass the pictures as uint8."
        )
    return True


def _items(data: Any, grey_model: bool) -> Iterator[Item]:
    if isinstance(data, Image.Image) or (hasattr(data, "ndim") and data.ndim > 1):
        elements: Any = [data]
    elif hasattr(data, "__iter__"):
        elements = data
    elif hasattr(data, "__len__"):  # a PyTorch Dataset need not raise IndexError at its end
        elements = (data[index] for index in range(len(data)))
    else:
        raise ImageError(f"A {type(data).__name__} is no set of pictures.")
    if hasattr(data, "__len__") and hasattr(data, "on_epoch_end"):  # Keras's generators never end
        elements = (data[index] for index in range(len(data)))
    has_grey_batches = False
    for element in elements:
        picture, label = element, None
        if isinstance(element, Mapping):
            picture, label = (
                next((element[key] for key in keys if key in element), None)
                for keys in (IMAGE_KEYS, LABEL_KEYS)
            )
        elif isinstance(element, tuple | list) and len(element) in (1, 2, 3):
            picture, label = element[0], element[1] if len(element) > 1 else None
        if isinstance(picture, str | os.PathLike):
            yield os.fspath(picture), label
        elif isinstance(picture, Image.Image):
            yield picture, label
        else:
            values = as_array(picture)
            if has_grey_batches and values.ndim == 3:  # the last may hold three, like colours
                values = values[..., None]
            batch, _ = as_batch(values, grey_model)
            has_grey_batches |= values.ndim == 3 and len(batch) > 1
            is_shared = label is None or len(batch) == 1
            labels: Any = [label] * len(batch) if is_shared else as_array(label)
            if np.ndim(labels) == 0 or len(labels) != len(batch):
                raise CnnvizError(f"A batch of {len(batch)} pictures has not as many labels.")
            yield from zip(batch, labels, strict=True)


def _scaling(
    arrays: Sequence[NDArray[Any]], model: Model, value_range: ValueRange | None
) -> tuple[Normalization | None, list[str]]:
    """How the set's values were made from 0–255 pixels. None leaves that to `from_array`."""
    if value_range or not arrays or all(array.dtype.kind in "bu" for array in arrays):
        return None, []
    low, high = min(array.min() for array in arrays), max(array.max() for array in arrays)
    if low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
        return Normalization("0 to 1", std=(255,)), []
    own = model.normalization
    has_channels = all(array.shape[-1] == model.description.channels for array in arrays)
    if has_channels and low < 0 and any(own.mean) and own.undo(_every_pixel(arrays)) is not None:
        return own, ["The pictures were already normalised as the model needs; that was undone."]
    if low >= -255 * OVERSHOOT and SURELY_LEVELS < high <= 255 * (1 + OVERSHOOT):
        return Normalization("0 to 255"), []
    raise ImageError(
        f"The pictures' values run from {low:g} to {high:g}, which is neither 0–1, 0–255 nor the "
        "model's own scaling. Pass the data set without its normalisation, or say in `load` how it "
        "was scaled, with preprocess= or with mean= and std=."
    )


def _every_pixel(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Pictures of any sizes as one row of pixels."""
    return np.concatenate([array.reshape(1, -1, array.shape[-1]) for array in arrays], axis=1)


def _undone(values: NDArray[Any], scaling: Normalization) -> NDArray[Any]:
    in_order = values[..., ::-1] if scaling.bgr else values
    return np.asarray(
        in_order * np.array(scaling.std, np.float32) + np.array(scaling.mean, np.float32)
    )


def _as_picture(
    picture: Any, scaling: Normalization | None, value_range: ValueRange | None
) -> Image.Image:
    if isinstance(picture, Image.Image):
        return preview_of(from_pillow(picture, value_range))
    if scaling and picture.dtype != np.uint8:
        pixels = _undone(picture, scaling)
        if not np.abs(pixels - 127.5).max() <= 255 * (0.5 + OVERSHOOT):
            raise ImageError("it holds NaN, or is scaled unlike the first pictures of the set.")
        picture = np.clip(pixels.round(), 0, 255).astype(np.uint8)
    return from_array(picture[None], value_range)[0][0]


def _class_names(data: Any, classes: Classes) -> list[str] | None:
    """Returns the names behind the set's labels, as torchvision and Keras keep them.

    None means that the labels are the model's own indices.
    """
    if isinstance(parts := getattr(data, "datasets", None), list | tuple):  # a ConcatDataset
        first, *rest = (_class_names(part, classes) or list(classes.labels.names) for part in parts)
        if any(names != first for names in rest):
            raise CnnvizError(
                "The parts of this data set number their classes differently. Pass them one at a "
                "time, or give their folders."
            )
        return None if first == list(classes.labels.names) else first
    for attribute in ("class_to_idx", "class_indices", "classes", "class_names"):
        names = getattr(data, attribute, None)
        if isinstance(names, dict) and sorted(map(str, names.values())) == sorted(
            map(str, range(len(names)))
        ):
            names = sorted(names, key=names.__getitem__)
        elif isinstance(names, dict) and names:  # renumbered by hand, and so for the model
            return None
        if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
            return _after_target_transform(data, list(names), classes)
    inner = getattr(data, "dataset", None)  # of a DataLoader or a Subset
    return None if inner is None else _class_names(inner, classes)


def _after_target_transform(data: Any, names: list[str], classes: Classes) -> list[str] | None:
    """Tries the set's `target_transform` on each class, to see whether it renumbers them."""
    if not (transform := getattr(data, "target_transform", None)):
        return names
    try:
        entries = [as_array(transform(index)).ravel().tolist() for index in range(len(names))]
    except Exception:  # the user's code, which may be written for other labels than indices
        entries = []
    moved = [np.flatnonzero(entry).tolist() if len(entry) > 1 else entry for entry in entries]
    if moved == [[index] for index in range(len(names))]:
        return names
    for name, entry in zip(names, moved, strict=False):
        index = classes.labels.find(name)
        given = [classes.labels.find(x) if isinstance(x, str) else x for x in entry]
        if index is not None and index not in given:
            raise CnnvizError(
                f"The data set's target_transform turns '{name}' into {entry}, and the model's "
                f"'{name}' is class {index}. Leave it out: classes are matched by name."
            )
    return None


def _with_truth(
    dataset: Dataset, labels: Sequence[Any], classes: Classes, names: list[str] | None
) -> Dataset:
    entries = [as_array(list(x) if isinstance(x, set) else x).ravel().tolist() for x in labels]
    entries = [[x.decode() if isinstance(x, bytes) else x for x in entry] for entry in entries]
    words = {item for entry in entries for item in entry if isinstance(item, str)}
    if named := classes.as_labels(names or sorted(words)):
        classes, notice = classes.named(named), naming_notice(named, "the data set's own")
        dataset = replace(dataset, labels=named, notices=[*dataset.notices, notice])
    found = (
        list(map(classes.labels.find, names)) if names else list[int | None](range(classes.count))
    )
    if names and None in found:
        if len(names) != classes.count:
            lacking = names[found.index(None)]
            raise CnnvizError(
                f"The data set's class '{lacking}' is none of the model's. Give --labels."
            )
        if any(index not in (None, place) for place, index in enumerate(found)):
            raise CnnvizError("The data set's classes are not the model's. Give --labels.")
        found = list(range(len(found)))  # the names differ, so only the order can be meant
    regression, multilabel = classes.is_regression, classes.is_multilabel
    are_vectors = all(len(e) == len(found) > 1 and set(e) <= {0, 1} for e in entries)

    def truth(image: InputFile, entry: list[Any]) -> Truth:
        if regression:
            if words or len(entry) != len(found) or not np.isfinite(entry).all():
                raise CnnvizError(f"The truth of {image.given} must be {len(found)} numbers.")
            return Truth(values=tuple(map(float, entry)))
        items = np.flatnonzero(entry).tolist() if are_vectors else entry
        if not all(isinstance(i, str) or i in range(len(found)) for i in items) or not (
            multilabel or len(items) == 1
        ):
            raise CnnvizError(
                f"The truth of {image.given}, {entry}, is not a class's name, an index from 0 to "
                f"{len(found) - 1}, or a 1 or 0 for every class."
            )
        indices = {
            classes.labels.by_name(i) if isinstance(i, str) else found[int(i)] for i in items
        }
        return Truth(tuple(sorted(index or 0 for index in indices)))

    # A path may be listed more than once.
    answers = defaultdict(set)
    for image, entry in zip(dataset.images, entries, strict=True):
        answers[image].add(truth(image, entry))
    return replace(
        dataset,
        images=list(answers),
        source="the data set",
        truths={image: next(iter(own)) for image, own in answers.items() if len(own) == 1},
        problems=[
            Problem("unknown label", image, "it is listed with different labels.")
            for image, own in answers.items()
            if len(own) > 1
        ],
    )
