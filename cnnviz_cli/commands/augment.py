"""`cnnviz augment`: counter-examples for the shortcuts that an audit proved. It needs no model."""

import io
import json
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cnnviz_cli.audit.augmentation import Augmenter
from cnnviz_cli.datasets.dataset import Problem, Truth
from cnnviz_cli.datasets.folders import classes_on_disk
from cnnviz_cli.datasets.splits import side_of
from cnnviz_cli.datasets.without_model import read_without_model
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.review import AugmentOptions
from cnnviz_cli.render.sheets import Tile, sheet
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.store.folder import OutputFolder, make_class_folders, write_file
from cnnviz_cli.store.records import Record, png_bytes
from cnnviz_cli.support.errors import CnnvizError, ImageError, brief
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import class_folder, counted, file_name_part, joined_by_and

TILE, COLUMNS, MOST_TILES = 160, 8, 64
Made = list[tuple[str, bytes, Image.Image]]  # each edit's word, its file and its tile


def prepare(
    session: Session, paths: Sequence[str], options: AugmentOptions
) -> tuple[Augmenter, Mapping[InputFile, tuple[str, ...]], list[Problem]]:
    """Returns the augmenter, each training picture's classes, and the pictures without any."""
    record = _read_audit(options.audit)
    dataset = read_without_model(find_inputs(paths), options, options.labels)
    if not dataset.labels or not any(
        isinstance(x, Truth) and x.classes for x in dataset.truths.values()
    ):
        raise CnnvizError("augment needs each picture's class. Give class folders, or --truth.")
    # A held-out picture must never reach the training set, not even as a background.
    images = [x for x in dataset.images if side_of(dataset.splits.get(x, "")) != "held out"]
    if not images:
        raise CnnvizError("These pictures are all held out. Give the training pictures.")
    wanted, names = set(images), dataset.labels.names
    problems = [p for p in dataset.problems if p.is_fault and p.image in wanted]
    problems += [Problem("unreadable", x, x.error) for x in images if x.error]
    labels = {
        image: tuple(names[index] for index in dataset.truths[image].classes)
        for image in images
        if image in dataset.truths
    }
    try:
        record = record | {"shortcuts": [_renamed(x, names) for x in record.get("shortcuts", ())]}
        augmenter = Augmenter(record, dict[InputFile, Hashable](labels), session, options.seed)
    except (KeyError, TypeError, ValueError, IndexError, OSError) as error:
        raise CnnvizError(
            f"The record of --audit is damaged: {brief(error)}. Audit again."
        ) from error
    if not augmenter.edits:
        raise CnnvizError(
            "That audit proved no mark, background or property that the model goes by, so there "
            "is nothing to add."
        )
    return augmenter, labels, problems


def augment(session: Session, paths: Sequence[str], options: AugmentOptions) -> Iterator[Record]:
    """Yields a record for each picture that cannot be used, and then the run's own."""
    out, start = options.out, session.new_record("augment")
    for path in map(Path, paths):
        if out.resolve().is_relative_to(path.resolve()):
            raise CnnvizError(f"-o {out} lies inside {path}, which cnnviz never changes.")
    augmenter, labels, problems = prepare(session, paths, options)
    if any(len(own) != 1 for own in labels.values()):
        raise CnnvizError(
            "Class folders cannot hold a picture with several labels. In Python, "
            "cnnviz.augmenter makes the same edits while you train."
        )
    sources = [(image.relative, own, _size(image)) for image, own in labels.items()]
    run = digest_of(
        _read_audit(options.audit).get("id"),
        [x.name for x in augmenter.edits],
        sources,
        options.seed,
    )[:8]
    for file in out.rglob("*"):
        if not (file.is_dir() or file.name.startswith(".") or file.stem.endswith(f".{run}")):
            raise CnnvizError(f"{file} is not from this command. Choose an empty folder with -o.")
    OutputFolder(out).check_writable()
    images = list(labels)

    def work(number: int) -> Made | str:
        try:
            own = augmenter.read(images[number], labels[images[number]])
        except ImageError as error:
            return str(error)
        made = [("original", b"", _tile(own.pixels))]
        for word, pixels in augmenter.counter_examples(
            own, np.random.default_rng([options.seed, number])
        ):
            picture = Image.fromarray(pixels).convert("L" if augmenter.is_grey else "RGB")
            # Each keeps its original's kind of file, or the format would give the edit away.
            kind = "JPEG" if own.format == "JPEG" else "PNG"
            picture.save(buffer := io.BytesIO(), kind, quality=95)
            made.append((word, buffer.getvalue(), _tile(np.asarray(picture.convert("RGB")))))
        return made

    counts, edits, shown, unedited = (
        Counter[str](),
        Counter[str](),
        dict[str, list[list[Tile]]](),
        0,
    )
    results = session.map("augmenting", work, range(len(images)), len(images))
    for number, (image, made) in enumerate(zip(images, results, strict=True)):
        if isinstance(made, str):
            problems.append(Problem("unreadable", image, made))
            continue
        (label,) = labels[image]
        folder = class_folder(label)
        for place, (word, content, _) in enumerate(made[1:], 1):
            suffix = "jpg" if content.startswith(b"\xff") else "png"
            name = f"{file_name_part(image.path.stem, 120)}.{number}-{place}.{word}.{run}.{suffix}"
            write_file(out / folder / name, content)
            counts[label], edits[word] = counts[label] + 1, edits[word] + 1
        unedited += len(made) == 1
        if made[1:] and len(shown.setdefault(label, [])) < MOST_TILES:
            shown[label].append(
                [Tile(tile, word if content else label) for word, content, tile in made]
            )
    for problem in problems:
        yield {
            **start,
            "image": problem.image.given,
            "error": f"{problem.image.given}: {problem.message}",
        }
    if not counts:
        raise CnnvizError("None of these pictures could be edited.")
    notices = [f"{counted(unedited, 'picture')} could not be edited, and gave no new one."] * bool(
        unedited
    )
    names = {label for (label,) in labels.values()}
    in_folders = (x for x, own in labels.items() if (Path(x.relative).parent.name,) == own)
    make_class_folders(out, names | classes_on_disk({x.path.parents[1] for x in in_folders}))
    if lacking := sorted(names - set(counts)):
        notices.append(f"There is no new picture of {joined_by_and(lacking)}.")
    for notice in notices:
        session.say_once(notice)
    classes = [{"label": label, "count": counts[label]} for label in sorted(counts)]
    record = {
        **start,
        "images": counts.total(),
        "classes": classes,
        "edits": dict(edits),
        "notices": notices,
    }
    path = out / f"sheet.{run}.png"
    write_file(path, png_bytes(_sheet(shown, counts.total()), record))
    yield {**record, "outputs": [str(path)]}


def _read_audit(given: object) -> Record:
    """Reads the record's file, or what `audit --json` printed. From Python it may be the result."""
    record = getattr(given, "record", given)
    if isinstance(given, Path):
        try:
            content = given.read_bytes()
            lines = content.strip().splitlines()
            record = json.loads(lines[-1] if lines[-1:] and lines[-1].startswith(b"{") else content)
        except (OSError, ValueError, RecursionError) as error:
            raise CnnvizError(
                f"Cannot read --audit {given}: {brief(error)}. Give the .json file of an audit."
            ) from error
    if not isinstance(record, dict) or not isinstance(record.get("checks"), list):
        raise CnnvizError(
            "--audit is not the record of an audit. Give the .json file that it wrote."
        )
    return record


def _renamed(mark: Record, names: Sequence[str]) -> Record:
    """A mark's class under the training pictures' name for it."""
    if mark["label"] in names:
        return mark
    matches = [
        name
        for name in names
        if name.casefold() == mark["label"].casefold() or name == str(mark["class"])
    ]
    if len(matches) != 1:
        raise CnnvizError(
            f"The audit found a mark on {mark['label']}, and no training picture has that class."
        )
    return mark | {"label": matches[0]}


def _size(image: InputFile) -> int:
    return os.path.getsize(image.path) if os.path.isfile(image.path) else 0


def _tile(pixels: np.ndarray) -> Image.Image:
    return ImageOps.pad(Image.fromarray(pixels), (TILE, TILE), color="white")


def _sheet(shown: Mapping[str, list[list[Tile]]], count: int) -> Image.Image:
    """The classes take turns, and each original stands before its edits."""
    width = max(len(tiles) for own in shown.values() for tiles in own)
    blank = Tile(Image.new("RGB", (TILE, TILE), "white"), "")
    turns = sorted((at, label) for label, own in shown.items() for at in range(len(own)))
    sets = [shown[label][at] for at, label in turns[: MOST_TILES // width]]
    tiles = [tile for own in sets for tile in [*own, *[blank] * (width - len(own))]]
    detail = f"A sample of {counted(count, 'new picture')}, each after its original"
    return sheet("Counter-examples", detail, tiles, max(COLUMNS // width, 1) * width, 6)[0]
