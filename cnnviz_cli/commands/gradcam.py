"""`cnnviz gradcam`."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cnnviz_cli.commands.explaining import Explained, Explainer
from cnnviz_cli.commands.revisions import Revisions
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.options.looking import GradcamOptions
from cnnviz_cli.running.parallel import Waiting
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.folder import Destination
from cnnviz_cli.store.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.store.records import (
    GradcamRecord,
    Record,
    npy_bytes,
    png_bytes,
    read_record,
    results_in,
)
from cnnviz_cli.support.choices import Product
from cnnviz_cli.support.digests import digest_of


def gradcam(session: Session, images: Sequence[Found], options: GradcamOptions) -> Iterator[Record]:
    """Writes each image's maps, and yields a record for each map."""
    explainer = Explainer(session, options)
    writer = GradcamWriter(explainer, images, options.out)

    def work(image: Found) -> Outcome | Waiting[Any, Any, Outcome]:
        origin = Origin.of(image, options.out)
        if options.skip_existing and (skipped := writer.skipped(origin)):
            return skipped
        photo = session.read(image.path)
        return Waiting(
            (explainer, photo),
            lambda subjects: writer.outcome(origin, photo, explainer.explain(photo, subjects)),
        )

    return session.each_image("gradcam", images, work, explainer.passes, explainer.batch)


class GradcamWriter:
    """Names and encodes the files of an explainer's maps."""

    def __init__(
        self, explainer: Explainer, images: Sequence[Found], out: Path, name: str | None = None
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
        count = len(self._explainer.choices)
        if self._explainer.session.probe.task.count_varies:
            first = read_record(self._plans(origin, 1)[1][0].path) or {}
            count = first.get("target_count", 1)
        plans, everything, marks = self._plans(origin, count)
        if stored := self._publisher.already_made(origin, everything, marks):
            numbered = (pair for planned in plans for pair in enumerate(planned))
            return Outcome([_recalled(stored[plan[0]], n, plan) for n, plan in numbered])
        return None

    def outcome(self, origin: Origin, photo: Photo, explained: Explained) -> Outcome:
        """The image's records, and the content of its files."""
        plans, _, marks = self._plans(origin, len(explained[0][0]) // len(self._explainer.methods))
        painter, name = self._explainer.painter(photo), origin.image.path.name
        listed, files = [], {}
        for (explanations, records), planned in zip(explained, plans, strict=True):
            for explanation, record, plan in zip(explanations, records, planned, strict=True):
                listed.append({**record, "outputs": paths_of(plan)})
                heatmap = explanation.heatmap
                for target in plan:
                    if target.path in files:
                        continue
                    inside = self._publisher.stored(origin, target, {**record, **marks}, plan)
                    if target.product == "npy":
                        files[target.path] = npy_bytes(heatmap.values, inside)
                    elif target.product == "panel":
                        title = [self._publisher.model_caption, record["layer"]]
                        picture = painter.panel(
                            ", layer ".join(filter(None, title)), name, explanations, True
                        )
                        files[target.path] = png_bytes(picture, {**inside, "results": records})
                    else:
                        draw = painter.overlay if target.product == "overlay" else painter.bare
                        files[target.path] = png_bytes(draw(heatmap), inside)
        return Outcome(listed, list(files.items()))

    def _plans(
        self, origin: Origin, count: int
    ) -> tuple[list[list[list[Destination]]], list[Destination], Record]:
        """The files by layer and map, the same as one list, and the revision marks for them."""
        plans = [
            self._plan(origin, joined_name(layers), count) for layers in self._explainer.layers
        ]
        everything = list(dict.fromkeys(t for planned in plans for plan in planned for t in plan))
        marks = self._revisions.marks(origin, everything)
        if self._explainer.session.probe.task.count_varies:
            marks["target_count"] = count
        return plans, everything, marks

    def _plan(self, origin: Origin, layer: str | None, count: int) -> list[list[Destination]]:
        """The files of each class and method. A panel is shared by all."""
        explainer = self._explainer

        def target(product: Product, choices: Sequence[str], methods: Sequence[str]) -> Destination:
            several = "boxes" if choices[0].startswith("box") else f"{len(choices)}-classes"
            words = [
                layer or "input",
                "-".join(methods) if len(methods) < 3 else f"{len(methods)}-methods",
                "-".join(choices) if len(choices) < 3 else several,
            ]
            versus = [] if explainer.versus is None else [explainer.versus]
            words[-1] += "".join(f"-vs-{index}" for index in versus)
            if product in ("heatmap", "panel"):
                words.append(product)
            numbers = [choice.partition("-")[0] for choice in choices]  # labels are a setting
            identity = [explainer.session.model.head_id, layer, numbers, methods, *versus]
            if region := explainer.options.region:
                words.insert(3, "-".join(map(str, ["region", *region])))
                identity = [*identity, words[3]]
            return self._publisher.target(origin, words, identity, product)

        return [
            [
                target(product, explainer.choices, explainer.methods)
                if product == "panel"
                else target(product, [choice], [method])
                for product in explainer.products
            ]
            for choice, method in itertools.product(explainer.choices[:count], explainer.methods)
        ]


def _recalled(stored: Record, position: int, plan: Sequence[Destination]) -> Record:
    result = results_in(stored)[position if stored["product"] == "panel" else 0]
    return skipped_record(result, GradcamRecord.__annotations__, plan)
