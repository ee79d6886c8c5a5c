"""Names and encodes the files of `cnnviz gradcam`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.render.heatmaps import Explanation
from cnnviz_cli.running.runner import Input
from cnnviz_cli.running.session import Outcome
from cnnviz_cli.store.folder import Destination
from cnnviz_cli.store.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.store.records import (
    GradcamRecord,
    Record,
    npy_bytes,
    png_bytes,
    read_record,
    results_in,
    trailer,
    with_comment,
)
from cnnviz_cli.store.results import Revisions
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import shortened

if TYPE_CHECKING:
    from cnnviz_cli.commands.gradcam import Explained, Explainer
    from cnnviz_cli.commands.gradcam_film import FilmWriter

# What comes with the overlay of a volume or a clip, by the field that only its record has.
COMPANIONS = {"spacing": "slices", "frames": "animation"}


class GradcamWriter:
    """Names and encodes the files of an explainer's maps."""

    def __init__(
        self,
        explainer: "Explainer",
        images: Sequence[InputFile],
        out: Path,
        name: str | None = None,
    ) -> None:
        self._explainer, options, model = explainer, explainer.options, explainer.session.model
        settings = {
            "head": model.head_id,
            "labels": digest_of(model.labels.names),
            "automatic_layer": not options.layer,
            "score": options.score,
            "scorecam_channels": options.scorecam_channels,
            "integrate_from": options.integrate_from,
            "max_size": options.max_size,
            **explainer.style.settings,
        }
        self._publisher = Publisher(explainer.session, "gradcam", out, images, settings, name)
        self._revisions = Revisions(out, model)

    def skipped(self, origin: Origin) -> Outcome | None:
        """The stored records, if the folder already has all of this image's files."""
        session, first = self._explainer.session, Record()
        if (varies := session.probe.task.count_varies) or session.takes == "stacks":
            first = read_record(self._plans(origin, 1, {})[1][0].path) or {}
        count = first.get("target_count", 1) if varies else len(self._explainer.choices)
        plans, everything, marks = self._plans(origin, count, first)
        if stored := self._publisher.already_made(origin, everything, marks):
            numbered = (pair for planned in plans for pair in enumerate(planned))
            return Outcome([_recalled(stored[plan[0]], n, plan) for n, plan in numbered])
        return None

    def outcome(self, image: Input, computed: "Explained") -> Outcome:
        """The image's records, and the content of its files."""
        origin, photo = image.origin(self._publisher.folder.root), image.photo
        count = len(computed[0][0]) // len(self._explainer.methods)
        plans, _, marks = self._plans(origin, count, photo.fields())
        painter, name = self._explainer.painter(photo), shortened(origin.image.path.name)
        listed, files = [], {}
        for (explanations, records), planned in zip(computed, plans, strict=True):
            for explanation, record, plan in zip(explanations, records, planned, strict=True):
                listed.append({**record, "outputs": paths_of(plan)})
                heatmap = explanation.heatmap
                for target in plan:
                    if target.path in files:
                        continue
                    inside = self._publisher.stored(origin, target, {**record, **marks}, plan)
                    if target.product == "npy":
                        files[target.path] = npy_bytes(heatmap.values, inside)
                    elif target.product == "nifti":
                        files[target.path] = with_comment(_nifti(photo, explanation), inside)
                    elif target.product == "animation":
                        files[target.path] = painter.animation(explanation) + trailer(inside)
                    elif target.product == "panel":
                        title = [self._publisher.model_caption, record["layer"]]
                        picture = painter.panel(
                            ", layer ".join(filter(None, title)), name, explanations, True
                        )
                        files[target.path] = png_bytes(picture, {**inside, "results": records})
                    else:
                        picture = painter.picture(target.product, explanation)
                        files[target.path] = png_bytes(picture, inside)
        return Outcome(listed, list(files.items()))

    def film(self, image: InputFile, rate: float | None, step: int) -> "FilmWriter":
        """The writer for a video, of which every `step`th frame is explained."""
        from cnnviz_cli.commands.gradcam_film import FilmWriter

        explainer, origin = self._explainer, self._publisher.origin(image)
        layer = ",".join(joined_name(layers) or "input" for layers in explainer.layers)
        targets = [
            self._target(origin, layer, product, explainer.choices, explainer.methods)
            for product in ("answers", "video")
        ]
        return FilmWriter(explainer, self._publisher, origin, targets, (rate, rate and rate / step))

    def _plans(
        self, origin: Origin, count: int, fields: Record
    ) -> tuple[list[list[list[Destination]]], list[Destination], Record]:
        """Returns the files by layer and map, all of them in one list, and the fields to store."""
        products: list[str] = list(self._explainer.products)
        if "overlay" in products:
            products[1:1] = [product for key, product in COMPANIONS.items() if key in fields]
        plans = [
            self._plan(origin, joined_name(layers), count, products)
            for layers in self._explainer.layers
        ]
        everything = list(dict.fromkeys(t for planned in plans for plan in planned for t in plan))
        marks = self._revisions.marks(origin, everything)
        if self._explainer.session.probe.task.count_varies:
            marks["target_count"] = count
        return plans, everything, marks

    def _plan(
        self, origin: Origin, layer: str | None, count: int, products: Sequence[str]
    ) -> list[list[Destination]]:
        """Chooses the files of each class and method at one layer. All of them share a panel."""
        explainer = self._explainer
        return [
            [
                self._target(origin, layer, product, explainer.choices, explainer.methods)
                if product == "panel"
                else self._target(origin, layer, product, [choice], [method])
                for product in products
            ]
            for choice, method in itertools.product(explainer.choices[:count], explainer.methods)
        ]

    def _target(
        self,
        origin: Origin,
        layer: str | None,
        product: str,
        choices: Sequence[str],
        methods: Sequence[str],
    ) -> Destination:
        explainer = self._explainer
        several = "boxes" if choices[0].startswith("box") else f"{len(choices)}-classes"
        words = [
            layer or "input",
            "-".join(methods) if len(methods) < 3 else f"{len(methods)}-methods",
            "-".join(choices) if len(choices) < 3 else several,
        ]
        versus = [] if explainer.versus is None else [explainer.versus]
        words[-1] += "".join(f"-vs-{index}" for index in versus)
        if product in ("heatmap", "panel", "slices", "answers"):
            words.append(product)
        numbers = [choice.partition("-")[0] for choice in choices]  # a renamed class keeps its ID
        identity = [explainer.session.model.head_id, layer, numbers, methods, *versus]
        if region := explainer.options.region:
            words.insert(3, "-".join(map(str, ["region", *region])))
            identity = [*identity, words[3]]
        return self._publisher.target(origin, words, identity, product)


def _nifti(photo: Photo, shown: Explanation) -> bytes:
    from cnnviz_cli.images.nifti import nifti_bytes
    from cnnviz_cli.images.stacks import Volume

    volume = photo.stack
    if not isinstance(volume, Volume) or volume.off_grid:
        cause = volume.off_grid if isinstance(volume, Volume) else "it is a clip"
        raise ImageError(f"{cause}, so no NIfTI file could lie on it. Leave out --save nifti.")
    return nifti_bytes(shown.heatmap.on(photo.size, photo.seen), volume)


def _recalled(stored: Record, position: int, plan: Sequence[Destination]) -> Record:
    """Returns the record of a skipped map, from its file. A panel stores those of all its maps."""
    result = results_in(stored)[position if stored["product"] == "panel" else 0]
    return skipped_record(result, GradcamRecord.__annotations__, plan)
