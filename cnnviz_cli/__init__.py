"""See what a convolutional network sees. Start with `load`; docs/python.md is the manual."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest

__version__ = "0.6.0"
__all__ = [
    "Activations",
    "Audit",
    "Check",
    "CnnvizError",
    "Concepts",
    "Figure",
    "Filters",
    "Gradcam",
    "GradcamMap",
    "ImageError",
    "Lens",
    "NotFiniteError",
    "Prediction",
    "Predictions",
    "Watch",
    "Why",
    "augment",
    "augmenter",
    "cache_clear",
    "cache_list",
    "list_models",
    "load",
    "report",
    "split",
]

if TYPE_CHECKING:
    from cnnviz_cli.api.data import augment, augmenter, split
    from cnnviz_cli.api.lens import Lens, cache_clear, cache_list, list_models, load, report
    from cnnviz_cli.api.results import (
        Activations,
        Audit,
        Check,
        Concepts,
        Figure,
        Filters,
        Gradcam,
        GradcamMap,
        Predictions,
        Why,
    )
    from cnnviz_cli.api.watch import Watch
    from cnnviz_cli.models.predictions import Prediction
    from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
else:

    def __getattr__(name):
        """Each is imported on first use, the lightest modules first."""
        if name in __all__:
            for module in (
                "support.errors",
                "api.results",
                "api.lens",
                "api.data",
                "api.watch",
            ):
                if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                    return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
