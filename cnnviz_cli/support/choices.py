"""The fixed vocabularies of the options. No imports, so that `--help` stays instant."""

from typing import Literal

MIN_SCORE = 0.25  # of a detector's boxes

Preprocess = Literal["raw", "unit", "signed", "imagenet", "caffe"]
Output = Literal[
    "logits",
    "multilabel-logits",
    "probabilities",
    "values",
    "boxes",
    "objectness-boxes",
    "xy-boxes",
    "yx-boxes",
]
Runtime = Literal["auto", "tensorflow"]
IntegrateFrom = Literal["blur", "black"]
Fit = Literal["stretch", "crop", "pad"]
# Records may also say "config": the resize and crop that the model's own config gives.
AnyFit = Fit | Literal["config"]
Product = Literal["overlay", "heatmap", "panel", "npy", "nifti"]
Look = Literal["classic", "clear"]
Scale = Literal["channel", "layer"]
FilterMethod = Literal["fourier", "pixel"]
Loader = Literal["keras", "load_img", "opencv", "teachable-machine", "torchvision"]
Resampling = Literal[
    "bicubic",
    "bilinear",
    "antialiased",
    "nearest",
    "lanczos",
    "opencv",
    "torch-bilinear",
    "torch-bicubic",
]
