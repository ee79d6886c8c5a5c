"""A described network together with the user's choices: head, pixel scaling and labels."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from cnnviz_cli.models.description import Description
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.models.heads import Head, only_classifier
from cnnviz_cli.models.labels import Labels, config_labels, imagenet_labels
from cnnviz_cli.models.likeness import Likeness
from cnnviz_cli.models.normalization import NORMALIZATIONS, MeanStd, Normalization, name_of
from cnnviz_cli.models.questions import (
    LABELS,
    OUTPUTS,
    MissingOptionsError,
    question,
    scaling_question,
)
from cnnviz_cli.models.source import Source
from cnnviz_cli.models.transform import Transform
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import MIN_SCORE, Loader, Output, Preprocess, Resampling
from cnnviz_cli.support.errors import CnnvizError, did_you_mean
from cnnviz_cli.support.text import counted


@dataclass(frozen=True)
class Model:
    """A model with the user's options.

    Each option is checked when first needed, so `layers` never asks how pixels are scaled.
    """

    source: Source
    digest: str
    description: Description
    chosen_head: str | None = None
    chosen_preprocess: Preprocess | None = None
    chosen_labels: Labels | None = None
    chosen_output: Output | None = None
    chosen_loader: Loader | None = None
    chosen_mean_std: MeanStd | None = None  # `chosen_preprocess` wins over it
    chosen_crop: float | None = None
    transform: Transform | None = None
    min_score: float = MIN_SCORE
    chosen_iou: float | None = None
    likeness: Likeness | None = None  # the head that `--prompt` or `--like` puts on an encoder

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def optional_head(self) -> Head | None:
        """The chosen head, or None if the model has none, or several that are equally likely."""
        if self.likeness:
            return self.likeness.head
        heads = self.description.heads
        if self.chosen_head is not None:
            by_name = {head.name: head for head in heads}
            if self.chosen_head not in by_name:
                raise CnnvizError(
                    f"{self.name} has no head '{self.chosen_head}'."
                    f"{did_you_mean(self.chosen_head, by_name)} Its heads: {self._heads_listed}."
                )
            return by_name[self.chosen_head]
        return only_classifier(heads)

    @cached_property
    def head(self) -> Head:
        head = self.optional_head
        if head is None and self.description.heads:
            raise MissingOptionsError(self.name, self.questions)
        if self.likeness and self.chosen_output in (None, "values"):  # "values" is of the encoder
            return self.likeness.head
        if head and self.chosen_output:
            return head.read_as(self.chosen_output)
        if head and self.description.config.output_doubt:
            raise MissingOptionsError(self.name, self.questions)
        if head is None:
            cause = self.description.unread_boxes or (
                "has no classifier head: it puts out features, or boxes in a layout that cnnviz "
                "does not know."
            )
            raise CnnvizError(f"{self.name} {cause} `activations` works all the same.")
        if head.detector and not head.detector.axes:
            raise MissingOptionsError(self.name, self.questions)
        if head.detector:
            return self._decided(head) if head.detector.layout == "undecided" else head
        if head.kind == "features":
            where = ", for each pixel" if head.grid else ""
            raise CnnvizError(
                f"{self.name} has no classifier head: it puts out features, not scores. "
                "--like makes it a classifier of likeness and, for CLIP or SigLIP, --prompt of "
                "phrases. `activations` needs neither. If they are scores after all"
                f"{where}, say which with --output, such as logits."
            )
        labels = self.chosen_labels
        if head.kind == "values" and head.units == 1 and labels and len(labels.names) == 2:
            return replace(head, kind="binary")
        # A lone sigmoid is read as a classifier even with a regression loss, since classifiers are
        # trained with a squared error too. Its value is the same either way.
        if self._is_lone_sigmoid and not (labels and len(labels.names) == 1):
            return replace(head, kind="binary")
        return head

    @cached_property
    def detector(self) -> Detector:
        """How a detector's boxes are picked, with `--iou` applied."""
        detector = self.head.detector
        assert detector
        return detector if self.chosen_iou is None else replace(detector, iou=self.chosen_iou)

    def _decided(self, head: Head) -> Head:
        """Settles by the number of labels whether a box's first probability is its objectness."""
        count = len(
            self.chosen_labels.names if self.chosen_labels else self.description.config.labels
        )
        if count in (head.units, head.units - 1):
            return head.read_as("boxes" if count == head.units else "objectness-boxes")
        raise CnnvizError(
            f"Two layouts fit the boxes of {self.name}. Give the classes' names with --labels, or "
            f"pass --output boxes for {head.units} classes, or --output objectness-boxes for an "
            f"objectness and {head.units - 1}."
        )

    @property
    def head_notices(self) -> list[str]:
        """Notices of what was assumed about the head, on which every result depends."""
        notices = []
        if self.head_id and not self.chosen_head:
            notices.append(f"Using the output '{self.head.name}'; choose another with --head.")
        was_regression = self.description.heads[0].kind == "regression" and not self.head_id
        if self.head.kind == "binary" and was_regression and not self.chosen_output:
            notices.append(
                "The one sigmoid is read as the probability of class 1, though it was trained with "
                "a regression's loss. If it is a quantity, pass --output values."
            )
        if self.likeness and self.head.kind == "values":
            notices.append("Each score is a cosine, from −1 to 1, and not a probability.")
        elif self.head.kind == "values":
            notices.append(
                "Nothing in the model or its file says what its numbers are, so they are shown "
                "as values. For probabilities, say what they are with --output, such as logits."
            )
        return notices

    @property
    def config_notices(self) -> list[str]:
        """What was assumed of how the model was trained."""
        config, assumed = self.description.config, {}
        if self.source.arch and not self.source.input_size and "size" not in config.stated:
            assumed[f"size ({self.description.input_size})"] = "--input-size"
        if (
            self.source.arch
            and config.mean
            and "scaling" not in config.stated
            and not (self.chosen_preprocess or self.chosen_mean_std)
        ):
            assumed["scaling"] = "--mean and --std"
        if not assumed:
            return list(config.notices)
        return [
            *config.notices,
            f"{self.source.short_name} is taken to have the usual {' and '.join(assumed)} of "
            f"{self.source.arch}. If it was trained otherwise, give {', '.join(assumed.values())}.",
        ]

    def require_probabilities(self, option: str) -> None:
        if not self.head.has_probabilities:
            if self.likeness:
                raise CnnvizError(f"{option} needs probabilities, and likeness is a cosine.")
            what = "is a regression" if self.head.kind == "regression" else "gives bare values"
            raise CnnvizError(
                f"{option} needs probabilities, and {self.name} {what}. "
                "If its numbers are class scores, say so with --output."
            )

    @property
    def head_id(self) -> str | None:
        """The head's name, or None for an only head, whose name may vary between trainings."""
        rivals = [head for head in self.description.heads if self.head.grid or not head.grid]
        return self.head.name if len(rivals) > 1 else None

    @property
    def has_own_labels(self) -> bool:
        """Whether the classes have names without `--labels`."""
        count = self.head.class_count
        is_imagenet = self.source.entry is not None and count == 1000
        return (
            is_imagenet
            or bool(self.likeness)
            or len(self._fitted(self.description.config.labels)) == count
        )

    @cached_property
    def labels(self) -> Labels:
        count = self.head.class_count
        if self.chosen_labels:
            names = self._fitted(given := self.chosen_labels.names)
            more = ", …" if given[6:] else ""
            if len(names) != count:
                raise CnnvizError(
                    f"--labels has {counted(len(given), 'label')} ({', '.join(given[:6])}{more}), "
                    f"but {self.name} has {count} {'class' if count == 1 else 'classes'}. "
                    "Give one for each, such as one a line."
                )
            return replace(self.chosen_labels, names=names)
        if self.likeness:
            return Labels(self.likeness.names)
        if self.source.entry and count == 1000:
            return imagenet_labels()
        if len(names := self._fitted(self.description.config.labels)) == count:
            return config_labels(names)
        word = "class" if self.head.has_probabilities else "output"
        return Labels(tuple(f"{word} {index}" for index in range(count)))

    @cached_property
    def preprocess(self) -> Preprocess | Literal["config", "custom"]:
        """The scaling's name: "config" is the model's own, and "custom" that of `--mean`."""
        if not self._scaling:
            raise MissingOptionsError(self.name, self.questions)
        return self._scaling

    @property
    def questions(self) -> dict[str, str]:
        """A line for each option that only the user can give, by option."""
        head, config = self.optional_head, self.description.config
        lines: dict[str, str] = {}
        heads = [head] if head else self.description.heads
        if not self._scaling:
            hints = [one.detector.scaling_hint for one in heads if one.detector]
            more = "".join(f"\n# {hint}" for hint in hints if hint)
            lines |= scaling_question(self.description.stem, more)
        if heads and not head:
            lines |= question("head", f"it has several outputs: {self._heads_listed}.")
        if head and not self.chosen_output:
            if head.detector and head.detector.layout == "undecided" and not self.chosen_labels:
                lines |= question("output", "boxes, or objectness-boxes. Its labels settle it too.")
            elif head.detector and not head.detector.axes:
                lines |= question("output", "xy-boxes, or yx-boxes if a box's top comes first.")
            elif config.output_doubt:
                lines |= question("output", f"{config.output_doubt}. Give {OUTPUTS}")
            elif head.kind == "values" or (head.kind == "features" and head.grid):
                lines |= question("output", f"it ends in bare numbers. They are {OUTPUTS}")
        if lines and heads and not (self.chosen_labels or config.labels):
            lines["labels"] = LABELS
        return lines

    @property
    def _scaling(self) -> Preprocess | Literal["config", "custom"] | None:
        channels = self.description.channels
        takes = f"{self.name} takes {'one channel' if channels == 1 else f'{channels} channels'}"
        if self.chosen_preprocess in NORMALIZATIONS:
            if not NORMALIZATIONS[self.chosen_preprocess].fits(channels):
                raise CnnvizError(
                    f"--preprocess {self.chosen_preprocess} is for colour, and {takes}. "
                    "Choose raw, unit or signed."
                )
            return self.chosen_preprocess
        if self.chosen_mean_std:
            if not self.chosen_mean_std.normalization.fits(channels):
                more = "" if channels == 1 else f", or {channels},"
                raise CnnvizError(f"{takes}, so give one number each{more} to --mean and --std.")
            return "custom"
        if self.source.entry:
            return self.source.entry.preprocess
        if self.description.config.mean:
            return name_of(self._configured_normalization) or "config"
        if self.description.stem.scales_pixels:
            return "raw"
        if self.chosen_loader == "teachable-machine" or self.is_teachable_machine:
            return "signed"
        return None

    @cached_property
    def is_teachable_machine(self) -> bool:
        """Whether this is a Teachable Machine export, told by its TensorFlow.js layer names."""
        names = "/".join(layer.name for layer in self.description.layers)
        return all(re.search(rf"\b{name}\d+\b", names) for name in ("model", "dense_Dense"))

    @property
    def normalization(self) -> Normalization:
        if self.preprocess == "config":
            normalization = self._configured_normalization
        elif self.preprocess == "custom":
            assert self.chosen_mean_std
            normalization = self.chosen_mean_std.normalization
        else:
            normalization = NORMALIZATIONS[self.preprocess]
        if self.description.config.bgr:  # whatever the scaling and the loader are
            return replace(normalization, bgr=True)
        return normalization.after_swapping() if self.chosen_loader == "opencv" else normalization

    @property
    def takes_values(self) -> bool:
        """Whether a volume's values are fed as they are, where `--range` does not scale them."""
        return self.description.rank == 3 and self.chosen_preprocess == "raw"

    @property
    def resampling(self) -> Resampling:
        """The resizing filter that the weights were trained with, as far as is known."""
        return "bicubic" if self.source.entry else self.description.config.resampling

    @cached_property
    def convolves_without_places(self) -> bool:
        """Whether every path to the head passes a convolution whose cells have no position."""
        return any(
            x.role == "convolution"
            and x.is_spatial
            and not x.placement
            and self.head.name in x.cuts
            for x in self.description.layers
        )

    def working_bytes(self, size: Size) -> int:
        """A generous bound on the memory that one image's forward and backward pass take."""
        values = sum(math.prod(layer.shape) for layer in self.description.layers)
        return math.ceil(8 * values * math.prod(size) / math.prod(self.description.input_size)) + 1

    def _fitted(self, names: tuple[str, ...]) -> tuple[str, ...]:
        detector = self.head.detector
        return detector.fitted_names(names, self.head.class_count) if detector else names

    @property
    def _is_lone_sigmoid(self) -> bool:
        return [(head.units, head.final_activation) for head in self.description.heads] == [
            (1, "sigmoid")
        ]

    @property
    def _configured_normalization(self) -> Normalization:
        config = self.description.config
        return Normalization("as the model's config says", config.mean, config.std, config.bgr)

    @property
    def _heads_listed(self) -> str:
        heads = self.description.heads
        return ", ".join(f"{h.name} ({h.kind}, {h.units} units)" for h in heads) or "none"
