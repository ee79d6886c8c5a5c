"""The table of explanation methods, which the command line, its help and the tests all read.

Functions are given by name so that `--help` can list them without importing NumPy.
"""

from dataclasses import dataclass
from typing import Literal

Need = Literal[
    "map",
    "plane",
    "relu",
    "attention",
    "boxes",
    "channel gradient",
    "cell gradient",
    "box gradient",
    "layer gradient",
    "pixel gradient",
    "held gradient",
]


@dataclass(frozen=True)
class Method:
    """How to run one explanation method, and what it needs from the model."""

    function: str  # in cnnviz_cli.explain; takes a Question and gives a map of evidence
    # The map's cells: the layer's, the tokens, a smooth grid over the input, or its single pixels.
    cells: Literal["layer", "tokens", "grid", "pixels"] = "layer"
    passes: int = 0  # through the network, roughly, beyond the one that all methods share
    needs: tuple[Need, ...] = ("map", "layer gradient")


SCORECAM_CHANNELS = 64
DRISE_MASKS = 1000
SMOOTHGRAD_SAMPLES = 16

METHODS = {
    "gradcam": Method("cams:gradcam", needs=("map", "channel gradient")),
    "gradcam++": Method("cams:gradcam_plus_plus"),
    "hirescam": Method("cams:hirescam", needs=("map", "cell gradient")),
    "layercam": Method("cams:layercam"),
    "xgradcam": Method("cams:xgradcam"),
    "scorecam": Method("perturbation:scorecam", passes=SCORECAM_CHANNELS, needs=("map",)),
    "guided": Method(
        "gradients:guided_gradcam",
        "pixels",
        1,
        ("map", "pixel gradient", "layer gradient", "relu"),
    ),
    "integrated-gradients": Method(
        "gradients:integrated_gradients", "pixels", 56, ("pixel gradient",)
    ),
    "smoothgrad": Method("gradients:smoothgrad", "grid", SMOOTHGRAD_SAMPLES, ("pixel gradient",)),
    "occlusion": Method("perturbation:occlusion", "grid", 100, ()),
    "refined": Method(
        "refined:refined", "grid", 124, ("plane", "map", "pixel gradient", "layer gradient")
    ),
    "rollout": Method("transformers:rollout", "tokens", 1, ("pixel gradient", "attention")),
    "libra": Method("transformers:libra", "tokens", 1, ("attention", "held gradient")),
    "libra-refined": Method(
        "transformers:libra_refined",
        "grid",
        4,
        ("attention", "held gradient", "plane", "pixel gradient"),
    ),
    "odam": Method("boxes:odam", needs=("boxes", "map", "box gradient")),
    "drise": Method("boxes:drise", "grid", DRISE_MASKS, ("boxes",)),
}
