"""`cnnviz concepts`: what a class is recognised by, with a test of each concept and a sheet."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.commands.labelled import require_whole_pictures, with_truth
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.explain.concepts import (
    AGREES,
    Concept,
    Evidence,
    evidence_in,
    find_concepts,
    target_in,
)
from cnnviz_cli.explain.erasing import elsewhere, erased, hottest
from cnnviz_cli.explain.explain import usable_methods
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile, distinct, with_names
from cnnviz_cli.images.fit import Levels
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.layers import cam_layers, joined_name
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.looking import ConceptsOptions
from cnnviz_cli.render.boards import Card, Section, board, mapped
from cnnviz_cli.running.runner import UNNAMED, Picture, read
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.folder import path_id, write_file
from cnnviz_cli.store.publisher import Publisher, model_caption
from cnnviz_cli.store.records import Record, png_bytes
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import counted, joined_by_and

MOST_CLASSES = 50  # without --class
FEWEST_PICTURES = 12  # with fewer, the concepts may be those of single pictures
CROPS, WHOLE, TESTED = 6, 3, 12  # for each concept
KEPT_SIDE = 512


@dataclass(frozen=True)
class Member:
    """One picture of a class, with its evidence."""

    image: InputFile
    picture: Image.Image  # shrunk
    levels: Levels
    target: Target
    logits: Floats
    evidence: Evidence

    def crop(self, box: Sequence[int]) -> Image.Image:
        size = Size(*self.picture.size)
        return self.picture.crop(Box(*box).rescaled(self.evidence.size, size).pixels_within(size))


@dataclass(frozen=True)
class Sheet:
    """One class's result. In the record, each example's `image` is an InputFile."""

    record: Record
    picture: Image.Image


class ConceptFinder:
    """Checks the options against the model, and then finds the concepts of each class."""

    def __init__(
        self, session: Session, pictures: Sequence[Picture], options: ConceptsOptions
    ) -> None:
        session.require_photos("`concepts`")
        require_whole_pictures(session, "concepts")
        files = distinct(picture for picture in pictures if isinstance(picture, InputFile))
        self._pictures: dict[InputFile, Picture] = {file: file for file in files}
        for number, picture in enumerate(pictures):
            if not isinstance(picture, InputFile):
                self._pictures[replace(UNNAMED, given=f"image {number}", relative=str(number))] = (
                    picture
                )
        self._dataset = Dataset([*self._pictures])
        if len(files) == len(self._pictures):
            session, self._dataset = with_truth(session, files, options)
        elif options.truth:
            raise CnnvizError("--truth names files, and these pictures are in memory.")
        self._session, self._options, self._files, model = session, options, files, session.model
        self._layers = cam_layers(model, options.layer)
        if "hirescam" not in usable_methods(model, self._layers):
            raise CnnvizError(
                f"`concepts` needs a feature map with gradients, and {model.name} has none"
                f"{' at that --layer' * bool(options.layer)}. `gradcam` and `why` work without."
            )
        self._named = list(dict.fromkeys(map(model.labels.resolve, options.target)))
        self._versus = None if options.versus is None else model.labels.resolve(options.versus)
        if self._versus in self._named or (options.versus and model.head.class_count == 1):
            raise CnnvizError(
                f"--versus {options.versus} would set a class against itself. Name another."
            )
        self._truths = {
            i: truth.classes for i, truth in self._dataset.truths.items() if truth.classes
        }
        known = {index for classes in self._truths.values() for index in classes}
        classes = self._named or sorted(known) or range(model.head.class_count)
        if not self._named and len(classes) > MOST_CLASSES:
            raise CnnvizError(f"There are {len(classes):,} classes. Choose some with --class.")
        self._classes = [index for index in classes if index != self._versus]
        self._unlabelled = [index for index in self._classes if index not in known]
        self._notices = [*session.announce(), *self._dataset.notices]
        if self._truths and (left := sum(x not in self._truths for x in self._pictures)):
            self._notices.append(f"No class is known for {counted(left, 'picture')}.")
        self._failed: dict[InputFile, ImageError | MemoryError] = {}

    def run(self, out: Path | None) -> Generator[tuple[Record, Sheet | None], None, None]:
        """Yields each class's record and sheet, and an error record for each unusable picture.

        With `out`, each sheet is written there first.
        """
        session, publisher = self._session, self._publisher(out) if out else None
        images = [*self._pictures]
        self._failed = {x: ImageError(x.error) for x in images if x.error}
        scores = self._scores(images) if self._unlabelled else {}
        reported, drawn = 0, 0
        for index in self._classes:
            chosen, notices = self._chosen(index, images, scores)
            members = self._members(index, chosen)
            for image, error in list(self._failed.items())[reported:]:
                yield (
                    session.about("concepts", image, Outcome.of_error(image, error).records[0]),
                    None,
                )
            reported = len(self._failed)
            if not members:
                session.notify(f"No picture is of {session.model.labels.names[index]}.")
                continue
            sheet, drawn = self._sheet(index, members, notices), drawn + 1
            record = self.record(sheet)
            if publisher:
                path, content = self._file(sheet, publisher)
                write_file(path, content)
                record["outputs"] = [str(path)]
            for notice in record["notices"]:
                session.say_once(notice)
            yield record, sheet
        if not drawn:
            raise CnnvizError("No picture could be used, so there are no concepts.")

    def record(self, sheet: Sheet) -> Record:
        return {**self._session.new_record("concepts"), **with_names(sheet.record)}

    def files(
        self, sheets: Sequence[Sheet], out: Path, name: str | None
    ) -> list[tuple[Path, bytes]]:
        """Returns the sheets' files, for a result that is saved after the run."""
        publisher = self._publisher(out, name)
        return [self._file(sheet, publisher) for sheet in sheets]

    def _scores(self, images: Sequence[InputFile]) -> dict[InputFile, Floats]:
        """Returns the logits of each picture that can be used."""

        def work(image: InputFile) -> Floats | ImageError | MemoryError:
            try:
                pixels = read(self._pictures[image], self._session).photo.pixels
                return self._session.probe.forward(pixels, self._layers).logits
            except (ImageError, MemoryError) as error:
                return error

        usable = [image for image in images if image not in self._failed]
        results = dict(
            zip(usable, self._session.map("scoring", work, usable, len(usable)), strict=True)
        )
        self._failed |= {image: x for image, x in results.items() if isinstance(x, Exception)}
        return {image: x for image, x in results.items() if not isinstance(x, Exception)}

    def _chosen(
        self, index: int, images: Sequence[InputFile], scores: dict[InputFile, Floats]
    ) -> tuple[list[InputFile], list[str]]:
        """Returns a class's pictures, by the truth or else by the answers, and any notices."""
        if index not in self._unlabelled:
            return [
                x for x in images if index in self._truths.get(x, ()) and x not in self._failed
            ], []
        model, gives = self._session.model, self._session.probe.task.gives
        given = [x for x in scores if model.head.kind == "regression" or gives(scores[x], index)]
        if len(given) >= min(FEWEST_PICTURES, len(scores)) or not self._named:
            return given, []
        highest = set(sorted(scores, key=lambda x: -scores[x][index])[:FEWEST_PICTURES])
        notice = (
            f"The model calls {counted(len(given), 'picture')} {model.labels.names[index]}, so the "
            f"{len(highest)} with its highest scores were taken. They may not show it."
        )
        return [image for image in scores if image in highest], [notice]

    def _members(self, index: int, images: Sequence[InputFile]) -> list[Member]:
        def work(image: InputFile) -> Member | ImageError | MemoryError:
            try:
                photo = read(self._pictures[image], self._session).photo
                subject = Subject(self._session.probe, photo.pixels, self._layers)
                target = target_in(subject, index, self._versus)
                evidence = evidence_in(Question(subject, target), photo)
            except (ImageError, MemoryError) as error:
                return error
            logits = subject.forward.logits
            return Member(image, photo.shrunk(KEPT_SIDE), photo.levels, target, logits, evidence)

        order = np.random.default_rng(self._options.seed).permutation(len(images))
        images = [images[at] for at in order[: self._options.sample]]
        results = list(self._session.map("reading evidence", work, images, len(images)))
        self._failed |= {
            i: x for i, x in zip(images, results, strict=True) if not isinstance(x, Member)
        }
        return [result for result in results if isinstance(result, Member)]

    def _tested(self, concept: Concept, members: Sequence[Member]) -> Record:
        """Erases a concept, and a control, from the held-out pictures that have most of it."""
        held_out = [at for at in range(1, len(members), 2) if concept.maps[at].any()]
        held_out = sorted(held_out, key=lambda at: -concept.maps[at].sum())[:TESTED]

        def work(at: int) -> Floats:
            member = members[at]
            pixels = np.asarray(member.levels, np.float32)
            size = Size(*pixels.shape[1::-1])
            region = hottest(
                concept.heatmap(at, member.evidence).on(size, Placement.over(Box.around(size)))
            )
            control = elsewhere(region, np.random.default_rng([self._options.seed, at]))
            logits = self._session.probe.logits(
                [erased(pixels, x) for x in (region, control)], self._layers
            )
            return member.target.score(member.logits) - member.target.score(logits)

        if not held_out:
            return {"erased": None, "control": None, "tested": 0, "confirmed": False}
        falls = np.array(list(self._session.map("erasing", work, held_out, 2 * len(held_out))))
        fall, control = (float(f"{mean:.4g}") for mean in falls.mean(axis=0))
        leads = falls[:, 0] - falls[:, 1]
        # The lead over the control must be twice its own standard error.
        confirmed = (
            fall > 0 and len(leads) > 2 and leads.mean() > 2 * leads.std(ddof=1) / len(leads) ** 0.5
        )
        return {
            "erased": fall,
            "control": control,
            "tested": len(leads),
            "confirmed": bool(confirmed),
        }

    def _sheet(self, index: int, members: Sequence[Member], notices: Sequence[str]) -> Sheet:
        options, model = self._options, self._session.model
        evidence, label = [member.evidence for member in members], model.labels.names[index]
        concepts = find_concepts(evidence, options.count, options.seed)
        entries = [
            {
                "share": round(concept.share, 4),
                **self._tested(concept, members),
                "agreement": round(concept.agreement, 3),
                "examples": [
                    {"image": members[at].image, "box": list(box)}
                    for at, box in concept.crops[:CROPS]
                ],
            }
            for concept in concepts
        ]
        notices = [*self._notices, *notices]
        if len(members) < FEWEST_PICTURES:
            notices.append(
                f"{label} has only {counted(len(members), 'picture')}, too few to rely on."
            )
        if unsteady := [str(n) for n, x in enumerate(entries, 1) if x["agreement"] < AGREES]:
            notices.append(
                f"The other half of the pictures of {label} does not give concept"
                f"{'s' * bool(unsteady[1:])} {joined_by_and(unsteady)}. Add pictures."
            )
        logits = np.mean([member.logits for member in members], axis=0)
        record: Record = {
            "class": prediction(model, logits, index).record,
            "layer": joined_name(self._layers),
            "pictures": len(members),
            "concepts": entries,
            "notices": notices,
        }
        if self._versus is not None:
            record["versus"] = prediction(model, logits, self._versus).record
            label += f" rather than {record['versus']['label']}"
        sections = [
            _section(number, *pair, members)
            for number, pair in enumerate(zip(concepts, entries, strict=True), 1)
        ] or [Section("No place in these pictures speaks for it.", [], 1)]
        detail = (
            f"{counted(len(members), 'picture')}, layer {record['layer']}. A row has a concept's "
            "clearest crops, and then where it lies on whole pictures."
        )
        return Sheet(
            record, board(f"What {model_caption(model)} goes by for {label}", detail, sections)
        )

    def _publisher(self, out: Path, name: str | None = None) -> Publisher:
        settings = {key: getattr(self._options, key) for key in ("count", "seed", "sample")}
        return Publisher(self._session, "concepts", out, self._files, settings, name)

    def _file(self, sheet: Sheet, publisher: Publisher) -> tuple[Path, bytes]:
        options, record, predicted = self._options, sheet.record, sheet.record["class"]
        pictures = digest_of(sorted(path_id(x.path, publisher.folder.root) for x in self._pictures))
        versus = "" if self._versus is None else f"-vs-{self._versus}"
        identity = [
            self._session.model.head_id,
            predicted["index"],
            versus,
            record["layer"],
            pictures,
        ]
        identity += [options.count, options.seed, options.sample]
        target = publisher.target(
            "concepts", [f"{predicted['index']}-{predicted['label']}{versus}"], identity, "sheet"
        )
        public = with_names(record, lambda image: image.public_name)
        return target.path, png_bytes(
            sheet.picture, publisher.stored(None, target, public, [target])
        )


def verdict(entry: Record) -> str:
    """Says what erasing one of a record's concepts did, and whether both halves found it."""
    text = "No held-out picture has it, so it is untested."
    if entry["tested"]:
        text = (
            f"Erased from {counted(entry['tested'], 'other picture')}, the logit falls by "
            f"{entry['erased']:.3g}, against {entry['control']:.3g} for a control"
            f"{'' if entry['confirmed'] else ', which does not confirm it'}."
        )
    recurs = entry["agreement"] >= AGREES
    return text if recurs else f"{text} The other half of the pictures does not give it."


def _section(number: int, concept: Concept, entry: Record, members: Sequence[Member]) -> Section:
    cards = [Card(members[at].crop(box)) for at, box in concept.crops[:CROPS]]
    for at, _ in concept.crops[:WHOLE]:
        evidence = members[at].evidence
        heatmap = concept.heatmap(at, evidence)
        cards.append(Card(mapped(members[at].picture, heatmap, evidence.seen, evidence.size)))
    doubtful = not entry["confirmed"] or entry["agreement"] < AGREES
    heading = f"Concept {number}: {concept.share:.0%} of the evidence"
    return Section(heading, cards, CROPS + WHOLE, verdict(entry), doubtful)
