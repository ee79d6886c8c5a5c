"""Asking for all that a model's files do not say, in one message of lines for `cnnviz.toml`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cnnviz_cli.models.description import Stem
from cnnviz_cli.models.normalization import NORMALIZATIONS
from cnnviz_cli.support.errors import CnnvizError

TRIAL_SIZE = (224, 224)
DEPTHS = (10, 12, 14, 16)
SCALINGS = "Give --mean and --std, or one of these:" + "".join(
    f"\n#   {name:9}{normalization.meaning}" for name, normalization in NORMALIZATIONS.items()
)
OUTPUTS = "logits (of a softmax), multilabel-logits (of sigmoids), probabilities or values."
LABELS = '# labels = ["?", "?"]  # --labels: if you like, the names of its classes, in order.'


class MissingOptionsError(CnnvizError):
    """The model cannot be used until the user has given these options.

    Args:
        model: The model's name.
        lines: Those of `question`, by option.
        trial: Stand-ins for the answers, with which the model can be opened to see what else it
            needs. No result is ever made with them.
    """

    def __init__(
        self, model: str, lines: Mapping[str, str], trial: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(model, lines, trial)
        self.model, self.lines, self.trial = model, dict(lines), trial or {}

    def __str__(self) -> str:
        start = (
            f"{self.model} does not say how it was trained, and a guess would give plausible but "
            "wrong results. Fill these in, in cnnviz.toml or as options:"
        )
        return "\n".join([start, *self.lines.values()])


def question(option: str, hint: str) -> dict[str, str]:
    """Return a line of TOML to fill in, keyed by its option. Its "?" is refused as a value."""
    return {option: f'{option} = "?"  # --{option}: {hint}'}


def size_is_missing(
    model: str, more: str = "", sides: Sequence[int | None] = ()
) -> MissingOptionsError:
    """The error for a model that takes any size, or does not say which. `sides` are as declared."""
    stack = "AxBxC for a volume, or FRAMESxHxW for a clip"
    if len(sides) == 3:
        lines = question("input-size", f"the size that it was trained on, as {stack}.{more}")
        return MissingOptionsError(model, lines, {"input_size": tuple(n or 32 for n in sides)})
    forms = "N or WxH" if sides else f"N or WxH; {stack}"
    lines = question("input-size", f"the size of its training pictures, as {forms}.{more}")
    return MissingOptionsError(model, lines, {"input_size": TRIAL_SIZE})


def scaling_question(stem: Stem, more: str = "") -> dict[str, str]:
    """Ask how pixels were scaled. A model of more than 8 bits is asked for its mean and std."""
    if not stem.deep_span:
        return question("preprocess", f"it does not scale 0-255 pixels itself. {SCALINGS}{more}")
    white = next((2**bits - 1 for bits in DEPTHS if 2**bits > stem.deep_span), stem.deep_span)
    return question(
        "mean", f"it divides its input by {stem.deep_span:.5g}, so it takes more than 0-255."
    ) | question(
        "std",
        f"it is fed (pixel from 0 to 1 - mean) / std.\n"
        f"#   If black was 0 and white was {white:.5g}, give mean = 0 and std = {1 / white:.6g}.",
    )
