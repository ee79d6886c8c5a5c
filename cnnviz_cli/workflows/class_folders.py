"""The class that an image's folder names."""

import os
from collections.abc import Iterable
from pathlib import Path

from cnnviz_cli.images.find import Found
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError, ImageError

REMEDY = "Name the classes with --labels."


def class_of_folder(model: Model, image: Found) -> int:
    name, labels = _folder_name(image), model.labels
    try:
        # Keras names classes after their folders, so a folder called 10 is a label first.
        return labels.by_name(name) if name in labels.names else labels.resolve(name)
    except CnnvizError as error:
        hint = "" if model.has_own_labels or model.chosen_labels else f" {REMEDY}"
        raise ImageError(f"its folder should name its class. {error}{hint}") from error


def require_class_folders(model: Model, images: Iterable[Found]) -> None:
    """One message, where the fault is the missing labels and not any one image."""
    if model.chosen_labels:
        return
    names = {_folder_name(image) for image in images if not image.error}
    numbers, count = sorted(int(n) for n in names if n.isdecimal()), model.head.class_count
    # If one number is no index, the others are not either: 1, 2, 3 are classes 0, 1, 2.
    if numbers and numbers[-1] >= count:
        raise CnnvizError(
            f"The folders are numbered up to {numbers[-1]}, so they cannot be the indices of "
            f"{model.name}, whose classes are 0 to {count - 1}. {REMEDY}"
        )
    if names and not numbers and not model.has_own_labels and names.isdisjoint(model.labels.names):
        raise CnnvizError(
            f"{model.name} has no class names to match folders such as '{min(names)}'. {REMEDY}"
        )


def _folder_name(image: Found) -> str:
    return Path(os.path.abspath(image.path)).parent.name
