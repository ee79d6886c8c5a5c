"""Makes a model's input of a picture, by the user's pipeline or the model's own."""

from PIL import Image

from cnnviz_cli.images.fit import Photo, fit_photo
from cnnviz_cli.images.framing import Framing
from cnnviz_cli.images.loaders import PIPELINES
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.choices import AnyFit, Loader
from cnnviz_cli.support.errors import CnnvizError


def model_input(picture: Image.Image, model: Model, fit: AnyFit, loader: Loader | None) -> Photo:
    """Applies the user's transform, and then the fit."""
    size, channels = model.description.input_size, model.description.channels
    resampling = PIPELINES[loader].resampling if loader else model.resampling
    if model.transform:
        picture = model.transform(picture)
    if fit == "config":
        if not (framing := model.description.config.framing):
            raise CnnvizError(f"{model.name} has no config that says how to crop.")
        # The transform may have done the cropping itself.
        if model.transform and picture.size == size and not framing.keeps_shape:
            return fit_photo(picture, size, channels, "stretch", resampling)
        return framing.apply(picture, size, channels)
    if fit == "crop" and model.chosen_crop:
        if resampling == "bilinear" and not loader:
            resampling = "antialiased"  # as torchvision's Resize
        framing = Framing.of_crop(model.chosen_crop, size, resampling)
        return framing.apply(picture, size, channels)
    return fit_photo(picture, size, channels, fit, resampling)
