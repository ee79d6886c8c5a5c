"""`cnnviz gradcam`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.output.folder import Destination
from cnnviz_cli.output.records import GradcamRecord
from cnnviz_cli.output.stored import Record, npy_bytes, png_bytes, results_in
from cnnviz_cli.support.choices import Product
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.workflows.explaining import Explained, Explainer, Request
from cnnviz_cli.workflows.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.workflows.revisions import Revisions
from cnnviz_cli.workflows.session import Outcome, Session


def gradcam(
    session: Session,
    images: Sequence[Found],
    request: Request,
    out: Path,
    skip_existing: bool = False,
) -> Iterator[Record]:
    run = GradcamWriter(session, request, images, out)
    return session.each_image("gradcam", images, partial(run.work, skip=skip_existing), run.passes)


class GradcamWriter(Explainer):
    """Names and encodes the files of the maps that it makes."""

    def __init__(
        self,
        session: Session,
        request: Request,
        images: Sequence[Found],
        out: Path,
        name: str | None = None,
    ) -> None:
        super().__init__(session, request)
        model = self._model
        settings = {
            "head": model.head_id,
            "labels": digest_of(model.labels.names),
            "automatic_layer": not request.layers,
            "score": request.score,
            "scorecam_channels": request.scorecam_channels,
            "integrate_from": request.integrate_from,
            "max_size": request.max_size,
            **request.style.settings,
        }
        self._publisher = Publisher(session, "gradcam", out, images, settings, name)
        self._revisions = Revisions(out, model)

    def work(self, image: Found, skip: bool) -> Outcome:
        def make() -> tuple[Photo, Explained]:
            photo = self.session.read(image.path)
            return photo, self.explain(photo)

        return self.outcome(self._publisher.origin(image), make, skip)

    def outcome(
        self, origin: Origin, make: Callable[[], tuple[Photo, Explained]], skip: bool = False
    ) -> Outcome:
        plans = {layers: self._plan(origin, joined_name(layers)) for layers in self._layers}
        everything = list(dict.fromkeys(t for one in plans.values() for plan in one for t in plan))
        marks = self._revisions.marks(origin, everything)
        if skip and (stored := self._publisher.already_made(origin, everything, marks)):
            numbered = (pair for one in plans.values() for pair in enumerate(one))
            return Outcome([_recalled(stored[plan[0]], n, plan) for n, plan in numbered])
        photo, explained = make()
        painter, name = self.painter(photo), origin.image.path.name
        listed, files = [], {}
        for (explanations, records), planned in zip(explained, plans.values(), strict=True):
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

    def _plan(self, origin: Origin, layer: str | None) -> list[list[Destination]]:
        """The files of each class and method. A panel is shared by all."""

        def target(product: Product, choices: Sequence[str], methods: Sequence[str]) -> Destination:
            words = [
                layer or "input",
                "-".join(methods) if len(methods) < 3 else f"{len(methods)}-methods",
                "-".join(choices) if len(choices) < 3 else f"{len(choices)}-classes",
            ]
            versus = [] if self._versus is None else [self._versus]
            words[-1] += "".join(f"-vs-{index}" for index in versus)
            if product in ("heatmap", "panel"):
                words.append(product)
            numbers = [choice.partition("-")[0] for choice in choices]  # labels are a setting
            identity = [self._model.head_id, layer, numbers, methods, *versus]
            if region := self._request.region:
                words.insert(3, "-".join(map(str, ["region", *region])))
                identity = [*identity, words[3]]
            return self._publisher.target(origin, words, identity, product)

        return [
            [
                target(product, self._choices, self._methods)
                if product == "panel"
                else target(product, [choice], [method])
                for product in self._products
            ]
            for choice, method in itertools.product(self._choices, self._methods)
        ]


def _recalled(stored: Record, position: int, plan: Sequence[Destination]) -> Record:
    result = results_in(stored)[position if stored["product"] == "panel" else 0]
    return skipped_record(result, GradcamRecord.__annotations__, plan)
