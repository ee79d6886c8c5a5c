"""Counter-examples for the shortcuts that an audit proved, made with the audit's own edits."""

import base64
import io
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from PIL import Image

from cnnviz_cli.audit.checks import background, properties
from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.regions import SEARCH_SIDE, Spectra, as_bytes
from cnnviz_cli.audit.marks.search import NO_PLACE, pasted
from cnnviz_cli.explain.erasing import erased
from cnnviz_cli.images.decode import decode, open_picture
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import within
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size
from cnnviz_cli.support.errors import CnnvizError, ImageError

Random = np.random.Generator
DONORS_EACH, MOST_DONORS, LEAST_SIDE = 40, 600, 512
MARK_SCALES, SAME_MARK = (1, 0.8, 1.25, 0.64, 1.55), 36  # the second is a gap in levels of 255
SQUARE = SEARCH_SIDE, SEARCH_SIDE
UNCHANGED = 0.2  # of the pictures in a training pipeline, so that the model sees real ones too


@dataclass(frozen=True)
class Example:
    """A picture at the size at which it is edited, with what its file says."""

    pixels: Bytes
    label: Hashable  # the names of its classes
    size: Size
    format: str

    @property
    def traits(self) -> properties.Traits:
        return properties.traits_of(self.pixels.astype(np.float32), self.size, self.format)


class Edit(Protocol):
    """Undoes one shortcut. Either method may find that it cannot edit a picture."""

    name: str

    def counter_examples(self, own: Example, random: Random) -> Iterator[tuple[str, Floats]]:
        """Pictures that offset this one in a training set, each with a word for its edit."""

    def neutral(self, own: Example, random: Random) -> Floats | None:
        """The picture with the cue chosen at random, so that it says nothing of the class."""


def _any(options: Sequence[Any], random: Random) -> Any:
    return options[int(random.integers(len(options)))]


def _donor(by_class: Mapping[Hashable, Sequence[Any]], random: Random, but: Hashable = ()) -> Any:
    """Every class is as likely to give the donor."""
    return _any(by_class[_any([x for x in by_class if x != but] or [*by_class], random)], random)


def _resized(values: Any, like: Bytes) -> Any:
    return np.asarray(Image.fromarray(values).resize(like.shape[1::-1]))


class Backgrounds:
    """Swaps backgrounds between the classes, and makes them plain."""

    name = "background"

    def __init__(self, donors: Sequence[Example], is_masked: bool, each: "Mapper") -> None:
        self._is_masked, self._backdrops = is_masked, defaultdict(list)
        for donor, backdrop in zip(donors, each(self._backdrop, donors), strict=True):
            if backdrop is not None:
                self._backdrops[donor.label].append(backdrop)
        if len(self._backdrops) < 2:
            raise CnnvizError("No background could be cut out of two classes of these pictures.")

    def _backdrop(self, donor: Example) -> Bytes | None:
        if not self._is_masked:
            return donor.pixels
        subject = background.subject_of(donor.pixels)
        return None if subject is None else background.without_subject(donor.pixels, subject)

    def _kept(self, pixels: Bytes) -> Floats | Mask | None:
        if not self._is_masked:
            return ~background.frame(pixels.shape, background.FRAME)
        subject = background.subject_of(pixels)
        return None if subject is None else background.opacity(pixels, subject)

    def _plain(self, random: Random) -> Any:
        levels = [*background.PLAIN.values(), random.integers(256, size=3)]
        return _any(levels, random)

    def counter_examples(self, own: Example, random: Random) -> Iterator[tuple[str, Floats]]:
        if (kept := self._kept(own.pixels)) is not None:
            backdrop = _resized(_donor(self._backdrops, random, but=own.label), own.pixels)
            yield "swapped", background.composite(own.pixels, kept, backdrop)
            yield "plain", background.composite(own.pixels, kept, self._plain(random))

    def neutral(self, own: Example, random: Random, plain_share: float = 0) -> Floats | None:
        if (kept := self._kept(own.pixels)) is None:
            return None
        if random.random() < plain_share:
            return background.composite(own.pixels, kept, self._plain(random))
        backdrop = _resized(_donor(self._backdrops, random), own.pixels)
        return background.composite(own.pixels, kept, backdrop)


def _spectra(example: Example) -> Spectra:
    small = Image.fromarray(example.pixels).resize(SQUARE)
    return regions.spectra_of(np.asarray(small, np.float32)[None])


class Mark:
    """Finds and pastes one mark. The record's template only finds it, and is never pasted."""

    def __init__(self, donors: Sequence[Example], record: Record, each: "Mapper") -> None:
        if "template" not in record:
            raise CnnvizError("This record does not hold the shape of its marks. Audit again.")
        self._label, self._is_fixed = record["label"], record["where"] != NO_PLACE
        self._is_region = not record.get("same_pixels", True)
        self._corner = record["template"]["left"], record["template"]["top"]
        with Image.open(io.BytesIO(base64.b64decode(record["template"]["png"]))) as template:
            self._template = template.convert("RGBA")
        own = [donor for donor in donors if self.is_own(donor)]
        found = zip(own, each(lambda donor: self._located(_spectra(donor)), own), strict=True)
        ranked = sorted(((at, donor) for donor, at in found if at), key=lambda pair: pair[0][0])
        # A mark in one place may be see-through, so the nearer half is taken, however near.
        kept = ranked[: (len(ranked) + 1) // 2] if self._is_fixed else ranked
        self._carriers = [(donor.pixels, mask) for (_, mask), donor in kept]
        if not self._carriers:
            raise CnnvizError(f"The mark of {self._label} was not found in these pictures.")

    def is_own(self, example: Example) -> bool:
        return isinstance(example.label, tuple) and self._label in example.label

    def _located(self, spectra: Spectra) -> tuple[float, Mask] | None:
        """How far the best match is from the template, and its mask at the search's size."""
        matches = []
        for scale in MARK_SCALES[: 1 if self._is_fixed else None]:
            sides = [min(SEARCH_SIDE, max(1, round(side * scale))) for side in self._template.size]
            layers = np.asarray(self._template.resize((sides[0], sides[1]), 0), np.float32)
            mask = layers[..., 3] > 127
            (squares,) = regions.patch_distances(spectra, SQUARE, layers[..., :3], mask)
            top, left = divmod(int(squares.argmin()), squares.shape[1])
            left, top = self._corner if self._is_fixed else (left, top)
            whole = np.zeros(SQUARE, bool)
            whole[top : top + sides[1], left : left + sides[0]] = mask
            matches.append((float(squares[top, left].clip(0) ** 0.5), whole))
        gap, whole = min(matches, key=lambda match: match[0])
        return (gap, regions.dilated(whole, 1)) if self._is_fixed or gap < SAME_MARK else None

    def region(self, spectra: Spectra, random: Random) -> Mask:
        """A picture without the mark gets the same smudge, or the smudge would be a mark too."""
        return np.asarray((self._located(spectra) or _any(self._carriers, random))[1])

    def pasted(self, own: Example, random: Random, elsewhere: bool = False) -> Floats:
        donor, mask = _any(self._carriers, random)
        donor, mask = _resized(donor, own.pixels), _resized(mask, own.pixels)
        if self._is_region:  # it is a sample of a backdrop, which the model may read on any side
            axes = tuple(axis for axis in (0, 1) if random.random() < 0.5)
            donor, mask = np.flip(donor, axes), np.flip(mask, axes)
        if elsewhere:
            shift = np.array(mask.shape) // 2
            donor, mask = (np.roll(values, shift, (0, 1)) for values in (donor, mask))
        return pasted(own.pixels, donor, mask)


class Marks:
    """Pastes marks on every class, and erases them. More marks make no more pictures."""

    name = "mark"

    def __init__(self, marks: Sequence[Mark]) -> None:
        self._marks = marks

    def counter_examples(self, own: Example, random: Random) -> Iterator[tuple[str, Floats]]:
        """Each picture offsets one of the marks, and has the others at random."""
        mark, does_both = _any(self._marks, random), random.random() < 0.5
        others = [other for other in self._marks if other is not mark]
        if mark.is_own(own) or does_both:
            yield "erased", _remarked(own, self._marks, others, random).pixels.astype(np.float32)
        if not mark.is_own(own) or does_both:
            yield "marked", mark.pasted(_remarked(own, others, others, random), random)

    def neutral(self, own: Example, random: Random) -> Floats:
        return _remarked(own, self._marks, self._marks, random).pixels.astype(np.float32)

    def elsewhere(self, own: Example, random: Random) -> Floats:
        """The picture with one of the marks far from its own place."""
        mark: Mark = _any(self._marks, random)
        return mark.pasted(own, random, elsewhere=True)


def _remarked(own: Example, gone: Sequence[Mark], maybe: Sequence[Mark], random: Random) -> Example:
    """Erases the marks of `gone`, and then pastes each of `maybe` half of the time."""
    if gone:
        spectra = _spectra(own)
        hole = _resized(np.any([mark.region(spectra, random) for mark in gone], 0), own.pixels)
        own = replace(own, pixels=as_bytes(erased(own.pixels.astype(np.float32), hole)))
    for mark in maybe:
        if random.random() < 0.5:
            own = replace(own, pixels=as_bytes(mark.pasted(own, random)))
    return own


class Property:
    """Gives pictures the size, shape, format or light of another class's."""

    def __init__(self, donors: Sequence[Example], name: str) -> None:
        self.name, self._traits = name, defaultdict(list)
        self._transfer = {prop.name: prop.transfer for prop in properties.PROPERTIES}[name]
        for donor in donors:
            self._traits[donor.label].append(donor.traits)

    def _with(self, own: Example, donor: properties.Traits) -> Floats:
        assert self._transfer

        def refit(picture: Image.Image) -> Floats:
            return np.asarray(picture, np.float32)

        # A large picture has been shrunk already, so that is the size that counts.
        traits = own.traits._replace(size=own.pixels.shape[0] * own.pixels.shape[1])
        return self._transfer(Photo.of_levels(own.pixels), traits, donor, refit)

    def counter_examples(self, own: Example, random: Random) -> Iterator[tuple[str, Floats]]:
        edited = self._with(own, _donor(self._traits, random, but=own.label))
        if not np.array_equal(edited, own.pixels):
            yield self.name, edited

    def neutral(self, own: Example, random: Random) -> Floats:
        return self._with(own, _donor(self._traits, random))


Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


class Augmenter:
    """Edits pictures so that the shortcuts of an audit's record are of no use.

    Call it with a PIL image or a uint8 array, and it returns one of the same kind and size.

    Attributes:
        edits: One for the background, one for all marks, and one for each property.
        is_grey: No donor has any colour.
    """

    def __init__(
        self, record: Record, labels: Mapping[InputFile, Hashable], session: Session, seed: int = 0
    ) -> None:
        """`labels` holds the names of the classes of each picture that may be a donor."""
        self._seed, self._range = seed, session.value_range
        self._side = max([LEAST_SIDE, *record.get("settings", {}).get("input_size", ())])
        self._random, self._worker = np.random.default_rng(seed), None
        by_class = defaultdict(list)
        for at in np.random.default_rng(seed).permutation(len(images := list(labels))):
            by_class[labels[images[at]]].append(images[at])
        count = int(np.clip(MOST_DONORS // max(len(by_class), 1), 2, DONORS_EACH))
        chosen = [image for own in by_class.values() for image in own[:count]]

        def each(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
            return session.map("finding donors", work, items, len(items))

        def donor(image: InputFile) -> Example | None:
            try:
                return self.read(image, labels[image])
            except ImageError:  # it is named when its own turn comes
                return None

        donors = list(filter(None, each(donor, chosen)))
        self.is_grey = not any(np.ptp(donor.pixels, axis=2).any() for donor in donors)
        marks = [Mark(donors, mark, each) for mark in record.get("shortcuts", ())]
        self.edits: list[Edit] = [Marks(marks)] if marks else []
        if (found := record.get("background")) and found.get("matters", True):
            self.edits.insert(0, Backgrounds(donors, found["swapped"] == "background", each))
        self.edits += [
            Property(donors, row["property"])
            for row in record.get("properties", ())
            if row["experiment"] and row["experiment"]["followed"]
        ]

    def read(self, image: InputFile, label: Hashable) -> Example:
        with open_picture(image.path, self._range) as file:
            kind = properties.format_of(file)
        return self._example(decode(image.path, self._range), label, kind)

    def _example(self, picture: Image.Image, label: Hashable = None, kind: str = "PNG") -> Example:
        size = Size(*picture.size)
        small = picture.convert("RGB").resize(
            within(size, self._side).plane, Image.Resampling.LANCZOS
        )
        return Example(np.asarray(small), label, size, kind)

    def counter_examples(self, own: Example, random: Random) -> Iterator[tuple[str, Bytes]]:
        """Each undoes one shortcut, and has the others' cues at random."""
        for edit in self.edits:
            others = [other for other in self.edits if other is not edit]
            for word, pixels in edit.counter_examples(own, random):
                edited = replace(own, pixels=as_bytes(pixels))
                yield word, _neutral(edited, others, random)[0]

    def neutral(self, own: Example, random: Random) -> Bytes | None:
        """The picture with every cue at random, or None if one of them could not be changed."""
        pixels, is_whole = _neutral(own, self.edits, random)
        return pixels if is_whole else None

    def __call__(self, image: Any) -> Any:
        is_array, random = not isinstance(image, Image.Image), self._own_random()
        values = np.asarray(image)
        has_channels = not is_array or values.shape[2:] in ((), (1,), (3,))
        if values.dtype != np.uint8 or not has_channels:
            raise CnnvizError(
                "This takes a PIL image of 8 bits, or height × width × channels of uint8."
            )
        picture = (
            Image.fromarray(values.squeeze(2) if values.shape[2:] == (1,) else values)
            if is_array
            else image
        )
        if random.random() >= UNCHANGED:
            pixels, _ = _neutral(self._example(picture), self.edits, random, plain_share=0.3)
            picture = Image.fromarray(pixels).resize(picture.size).convert(picture.mode)
        return np.asarray(picture).reshape(values.shape) if is_array else picture

    def _own_random(self) -> Random:
        """Each worker of a PyTorch loader has a copy of this object, and must draw other edits."""
        worker = "torch" in sys.modules and sys.modules["torch"].utils.data.get_worker_info()
        if worker and worker.seed != self._worker:
            self._random, self._worker = (
                np.random.default_rng([self._seed, worker.seed]),
                worker.seed,
            )
        return self._random


def _neutral(
    own: Example, edits: Sequence[Edit], random: Random, plain_share: float = 0
) -> tuple[Bytes, bool]:
    """Applies each edit that can be applied, and says whether all could."""
    is_whole = True
    for edit in edits:
        if isinstance(edit, Backgrounds):
            pixels = edit.neutral(own, random, plain_share)
        else:
            pixels = edit.neutral(own, random)
        if pixels is None:
            is_whole = False
        else:
            own = replace(own, pixels=as_bytes(pixels))
    return own.pixels, is_whole
