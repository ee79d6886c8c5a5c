"""Generated worlds, written in every form that cnnviz reads, and judged by a plain oracle.

A world is a few pictures with their truth and splits, and a model whose answers are known. It may
be damaged as people damage data. cnnviz must agree with the oracle or refuse, and must not refuse a
world that is whole. A new task is one more row of TASKS, and a new form one more row of FORMS.

    WORLDS_MINUTES=30 pytest tests/test_worlds.py -k fresh -s
"""

import csv
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import colours
import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import cnnviz_cli
from cnnviz_cli import CnnvizError

MINUTES = float(os.environ.get("WORLDS_MINUTES", 0))
CLASS_NAMES = [("cat", "dog"), ("train", "bus", "car"), ("sea lion", "Zèbre", "猫"), ("b", "a.1")]
FILE_NAMES = ["{}", "img_{:03}", "é {}", "a,{}", "v1.{}", "<b>&'{}", "train_{}"]
SPLIT_NAMES = [
    ("train", "val"),
    ("Training", "Testing"),
    ("train_aug", "test"),
    ("train2017", "valid"),
]
CELL, CELLS = 16, 6  # the detector's grid


@dataclass(frozen=True)
class Picture:
    number: int
    truth: int
    answer: int  # the model's; a detector finds nothing where this is not the truth
    is_training: bool
    damage: str | None = None


@dataclass(frozen=True)
class World:
    names: tuple[str, ...]
    pictures: tuple[Picture, ...]
    file_name: str
    splits: tuple[str, str] | None  # the names of the training split and the held-out one
    damage: str | None
    limit: float  # the gate's
    style: int  # picks among a form's ways to write the same thing

    @property
    def is_whole(self):
        return not (self.damage or any(picture.damage for picture in self.pictures))

    def split(self, picture):
        return self.splits[not picture.is_training] if self.splits else ""

    def file(self, picture):
        suffix = ".dng" if picture.damage == "raw file" else ".png"
        return self.file_name.format(picture.number) + suffix

    def label(self, picture):
        return "wolf" if picture.damage == "unknown label" else self.names[picture.truth]

    def pick(self, *ways):
        return ways[self.style % len(ways)]


# The oracle

FAULTS = {"missing file", "broken file", "no label", "unknown label", "rows disagree"}
LEFT_OUT = FAULTS | {"raw file", "set aside"}


def oracle(world, task):
    """The ledger, the figure, and whether the gate passes. None means that either will do."""
    is_held_out = {p: not p.is_training or p.damage == "both splits" for p in world.pictures}
    training = [p for p in world.pictures if not is_held_out[p] and p.damage != "set aside"]
    others = [p for p in world.pictures if p not in training]
    judged = [p for p in others if p.damage not in LEFT_OUT]
    ledger = {
        "found": len(world.pictures),
        "judged": len(judged),
        "training": len(training),
        "left_out": len(others) - len(judged),
    }
    figure = task.figure(judged)
    if any(p.damage in FAULTS for p in others):
        return ledger, figure, False
    passes = task.passes(judged, sum(p.damage == "raw file" for p in others), world.limit)
    return (
        ledger,
        figure,
        None if passes and any(p.damage in LEFT_OUT for p in training) else passes,
    )


def accuracy(judged):
    return np.mean([p.answer == p.truth for p in judged])


def is_accurate(judged, passed_over, limit):
    right, commonest = (
        sum(p.answer == p.truth for p in judged),
        max(Counter(p.truth for p in judged).values()),
    )
    return right / (len(judged) + passed_over) >= limit and not right <= commonest < len(judged)


def mean_average_precision(judged):
    """No box is false, so precision is 1 at each of COCO's 101 recalls that is reached."""
    recalls = [accuracy([p for p in judged if p.truth == t]) for t in {p.truth for p in judged}]
    return np.mean([np.mean(np.linspace(0, 1, 101) <= r) if r else 0 for r in recalls])


def mean_iou(judged):
    """Every mask has one class, and so has every answer."""
    classes = {index for p in judged for index in (p.truth, p.answer)}
    pairs = [[(p.truth == index, p.answer == index) for p in judged] for index in classes]
    return np.mean([sum(map(all, own)) / sum(map(any, own)) for own in pairs])


def overlaps_enough(judged, passed_over, limit):
    always = max(mean_iou([replace(p, answer=q.truth) for p in judged]) for q in judged)
    return not passed_over and mean_iou(judged) >= limit and mean_iou(judged) > always + 1e-9


def is_precise(judged, passed_over, limit):
    return not passed_over and mean_average_precision(judged) >= limit


# The tasks


def classifier(path, count):
    colours.model(path, 20 * np.eye(3)[:, :count])


def detector(path, count):
    """Each cell of a grid is a box, whose class is the colour that fills it."""
    kernel = (3 * np.eye(3)[:count] - 1)[..., None, None] * np.full((CELL, CELL), 12 / CELL**2)
    rows, columns = (np.indices((CELLS, CELLS)).reshape(2, -1) + 0.5) * CELL
    boxes = np.stack([columns, rows, *np.full((2, CELLS**2), CELL)])[None]
    floats = {"kernel": kernel, "bias": np.full(count, -9), "boxes": boxes}
    constants = [numpy_helper.from_array(np.float32(v), name) for name, v in floats.items()]
    constants.append(numpy_helper.from_array(np.int64([1, count, -1]), "shape"))
    nodes = [
        helper.make_node("Conv", ["image", "kernel", "bias"], ["cells"], strides=[CELL, CELL]),
        helper.make_node("Reshape", ["cells", "shape"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["out"], axis=1),
    ]
    image, out = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (
            ("image", [1, 3, *[CELL * CELLS] * 2]),
            ("out", [1, 4 + count, CELLS**2]),
        )
    )
    graph = helper.make_graph(nodes, "squares", [image], [out], constants)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )


def segmenter(path, count):
    colours.segmenter(path, 20 * np.eye(3)[:, :count])


def plain(picture):
    return colours.picture(colours.NAMES[picture.answer], picture.number)


def box_of(picture):
    """Left, top, width and height."""
    return [CELL * (picture.number % CELLS), CELL * (picture.number // CELLS), CELL, CELL]


def square(picture):
    pixels = colours.picture((114, 114, 114), picture.number, CELL * CELLS)
    left, top, width, height = box_of(picture)
    if picture.answer == picture.truth:
        pixels[top : top + height, left : left + width] = colours.COLOURS[
            colours.NAMES[picture.truth]
        ]
    return pixels


class Task(NamedTuple):
    model: Callable
    field: str  # of the audit's record
    figure: Callable
    gate: str
    passes: Callable


TASKS = {
    "classes": Task(classifier, "accuracy", accuracy, "min_accuracy", is_accurate),
    "boxes": Task(detector, "map", mean_average_precision, "min_map", is_precise),
    "masks": Task(segmenter, "mean_iou", mean_iou, "min_iou", overlaps_enough),
}


# The forms. Each writes a world, and returns the arguments of `audit` and `check`.


def save(path, picture, draw=plain):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if picture.damage in ("broken file", "raw file"):
        Path(path).write_bytes(b"not a picture")
    elif picture.damage != "missing file":
        colours.save(path, draw(picture))
    return Path(path).as_posix()


def folders(world):
    for p in world.pictures:
        parts = [world.split(p), world.label(p)]
        save(Path("data", *world.pick(parts, parts[::-1], [*parts, "day 1"]), world.file(p)), p)
    return "data", {}


def rows_of(world, path_of, label_of):
    """A table's rows of path, label and split, with the damage that is done to rows."""
    for p in world.pictures:
        split = "set-aside" if p.damage == "set aside" else world.split(p)
        row = {"path": path_of(p), **label_of(p), "split": split}
        if world.damage == "second column":
            row["top1"] = world.names[p.answer]
        if p.damage == "both splits":
            yield from ({**row, "split": split} for split in world.splits)
        elif p.damage == "rows disagree":
            yield from (row, {**row, **label_of(replace(p, truth=not p.truth))})
        elif p.damage != "no label":
            yield from [row] * (2 if p.damage == "repeated row" else 1)


def write_csv(world, rows):
    rows = [{key: cell for key, cell in row.items() if cell != ""} for row in rows]
    encoding, delimiter = world.pick(("utf-8", ","), ("utf-8-sig", ";"), ("utf-8", "\t"))
    with open("truth.csv", "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(
            file, list({key: 0 for row in rows for key in row}), delimiter=delimiter
        )
        writer.writeheader()
        writer.writerows(rows)
    return "data", {"truth": "truth.csv"}


def flat(world):
    return lambda p: save(Path("data", world.file(p)), p)


def table_of_names(world):
    def path_of(p):
        path = flat(world)(p)
        return world.pick(path, world.file(p), f"C:\\old\\{world.file(p)}", f"./{path}")

    return write_csv(world, rows_of(world, path_of, lambda p: {"label": world.label(p)}))


def table_of_indices(world):
    """The splits are folders, and the root has been renamed since the table was written."""

    def path_of(p):
        path = save(
            Path("data", world.split(p), f"patient{p.number}", "view" + world.file(p)[-4:]), p
        )
        return path.replace("data", world.pick("data", "Set-v1.0"), 1)

    heading = world.pick("label_id", "diagnosis", "y")
    rows = rows_of(world, path_of, lambda p: {heading: int(p.truth)})
    return write_csv(world, ({**row, "split": ""} for row in rows))


def table_of_ticks(world):
    def ticks(p):
        every = {name: int(index == p.truth) for index, name in enumerate(world.names)}
        flags = {
            f"is_{name}": tick for name, tick in list(every.items())[: 3 if len(every) > 2 else 1]
        }
        return world.pick(every, flags, dict(reversed(every.items())))

    return write_csv(world, rows_of(world, flat(world), ticks))


def json_lines(world):
    rows = rows_of(world, flat(world), lambda p: {"label": world.label(p)})
    Path("truth.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data", {"truth": "truth.jsonl"}


def in_memory(world, data_of):
    """Gives the training pictures as `train`."""
    held_out, training = ([p for p in world.pictures if p.is_training == side] for side in (0, 1))
    data, options = data_of(held_out)
    return data, options | ({"train": data_of(training)[0]} if training else {})


def arrays(world):
    def data_of(pictures):
        pixels = np.stack(list(map(plain, pictures)))
        indices = [p.truth for p in pictures]
        truth = world.pick(
            indices, list(map(world.label, pictures)), np.eye(len(world.names))[indices]
        )
        return world.pick(pixels, pixels / 255, list(pixels), np.moveaxis(pixels, 3, 1)), {
            "truth": truth
        }

    return in_memory(world, data_of)


def paths(world):
    def data_of(pictures):
        files = list(map(flat(world), pictures))
        return set(files) if world.damage == "no order" else files, {
            "truth": [p.truth for p in pictures]
        }

    return in_memory(world, data_of)


class Loader:
    """Batches as PyTorch's DataLoader gives them of an ImageFolder, which sorts its classes."""

    def __init__(self, world, pictures):
        self.classes = sorted(world.names)
        self.target_transform = world.pick(None, lambda i: world.names.index(self.classes[i]))
        labels = [self.classes.index(world.label(p)) for p in pictures]
        self.labels = np.array(list(map(self.target_transform or int, labels)))
        self.pixels = np.moveaxis(np.stack(list(map(plain, pictures))), 3, 1) / np.float32(255)

    def __iter__(self):
        return (
            (self.pixels[i : i + 3], self.labels[i : i + 3]) for i in range(0, len(self.labels), 3)
        )


def loader(world):
    return in_memory(world, lambda pictures: (Loader(world, pictures), {}))


def yolo(world):
    for p in world.pictures:
        folder = world.pick(Path("data", "{}", world.split(p)), Path("data", world.split(p), "{}"))
        save(Path(str(folder).format("images"), world.file(p)), p, square)
        left, top, width, height = np.divide(box_of(p), CELL * CELLS)
        label = 7 if p.damage == "unknown label" else p.truth
        line = f"{label} {left + width / 2} {top + height / 2} {width} {height}\n"
        file = Path(str(folder).format("labels"), world.file(p)).with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(line, "utf-16" if p.damage == "no label" else "utf-8")
    Path("data/data.yaml").write_text(f"names: {json.dumps(world.names)}")
    return "data", {}


def coco(world):
    """One file for the whole set, or one in each split's folder, as Roboflow writes them."""
    names, files = [*reversed(world.names), "wolf"], {}
    for p in world.pictures:
        path = Path(save(Path("data", world.split(p), world.file(p)), p, square))
        file = world.pick(Path("truth.json"), path.with_name("_annotations.coco.json"))
        categories = [{"id": 10 + number, "name": name} for number, name in enumerate(names)]
        own = files.setdefault(file, {"images": [], "annotations": [], "categories": categories})
        if p.damage != "no label":
            name = world.pick(path.relative_to("data").as_posix(), path.name)
            own["images"].append({"id": p.number, "file_name": name})
            category = 10 + names.index(world.label(p))
            own["annotations"].append(
                {"image_id": p.number, "category_id": category, "bbox": box_of(p)}
            )
    for file, content in files.items():
        file.write_text(json.dumps(content))
    return "data", world.pick({"truth": "truth.json"}, {})


def data_yaml(world):
    """The set's own file is the argument, and each box has a keypoint."""
    yolo(world)
    for file in Path("data").rglob("*.txt"):
        file.write_bytes(file.read_bytes().replace(b"\n", b" 0.1 0.9\n"))
    keys = zip(("train", "val"), world.splits, strict=True) if world.splits else [("val", "")]
    lines = [f"{key}: {world.pick(f'images/{name}', f'../{name}/images')}" for key, name in keys]
    text = "\n".join([*lines, f"names: {json.dumps(world.names, ensure_ascii=False)}"])
    Path("data/data.yaml").write_text(f"{text.replace('..//', '../')}\nkpt_shape: [1, 2]")
    return "data/data.yaml", {}


def corners_of(picture):
    left, top, width, height = box_of(picture)
    return {"xmin": left, "ymin": top, "xmax": left + width, "ymax": top + height}


def voc(world):
    """Beside the pictures, in VOC's own folders, or in a folder that is given as --truth."""
    for p in world.pictures:
        name = Path(world.split(p), world.file(p))
        save(Path("data", world.pick("", "JPEGImages", ""), name), p, square)
        file = Path(world.pick("data", "data/Annotations", "truth"), name).with_suffix(".xml")
        file.parent.mkdir(parents=True, exist_ok=True)
        box = "".join(f"<{key}>{edge}</{key}>" for key, edge in corners_of(p).items())
        text = f"<object><name>{world.label(p)}</name><bndbox>{box}</bndbox></object>"
        if p.damage != "no label":
            file.write_text(f"<annotation>{text}</annotation>")
    return "data", world.pick({}, {}, {"truth": "truth"})


def table_of_boxes(world):
    def path_of(p):
        return save(Path("data", world.split(p), world.file(p)), p, square)

    def cells(p):
        sides = dict(zip(("left", "top", "width", "height"), box_of(p), strict=True))
        return {"class": world.label(p), **world.pick(corners_of(p), sides)}

    rows = rows_of(world, path_of, cells)
    return write_csv(world, ({**row, "split": ""} for row in rows))


def masks(world):
    """In a tree of their own, in a folder within each split, or beside the pictures."""
    for p in world.pictures:
        split, stem = world.split(p), Path(world.file(p)).stem
        save(Path("data", split, world.pick("", "images", ""), world.file(p)), p)
        file = world.pick(
            Path("truth", split, f"{stem}.png"),
            Path("data", split, "masks", f"{stem}.png"),
            Path("data", split, f"{stem}_mask.png"),
        )
        if p.damage != "no label":
            colours.save(file, np.full((48, 48), 7 if p.damage == "unknown label" else p.truth))
    Path("data/classes.csv").write_text("".join(f"{n},{i}\n" for i, n in enumerate(world.names)))
    return "data", {"truth": world.pick("truth", "data", "data")}


class Form(NamedTuple):
    task: str
    write: Callable
    to_pictures: tuple[str, ...] = ()  # the damage that can be done to one picture
    to_world: tuple[str, ...] = ()


TO_FILES = ("missing file", "broken file", "raw file")
TO_ROWS = (*TO_FILES, "repeated row", "rows disagree")
TO_SPLITS = (*TO_ROWS, "both splits", "set aside")
TO_TABLES = ("renamed split", "second column")
TO_BOXES = (*TO_FILES, "unknown label", "no label")
FORMS = {
    "folders": Form(
        "classes",
        folders,
        ("broken file", "raw file", "unknown label"),
        ("renamed split", "renamed class"),
    ),
    "names": Form("classes", table_of_names, (*TO_SPLITS, "unknown label"), TO_TABLES),
    "indices": Form("classes", table_of_indices, (*TO_ROWS, "no label"), TO_TABLES),
    "ticks": Form("classes", table_of_ticks, TO_SPLITS, TO_TABLES),
    "json": Form("classes", json_lines, (*TO_SPLITS, "unknown label"), TO_TABLES),
    "arrays": Form("classes", arrays),
    "paths": Form("classes", paths, ("missing file", "broken file"), ("no order",)),
    "loader": Form("classes", loader),
    "yolo": Form("boxes", yolo, TO_BOXES, ("renamed split",)),
    "coco": Form("boxes", coco, TO_BOXES, ("renamed split",)),
    "yaml": Form("boxes", data_yaml, TO_BOXES),
    "voc": Form("boxes", voc, TO_BOXES, ("renamed split",)),
    "table": Form("boxes", table_of_boxes, TO_BOXES, ("renamed split",)),
    "masks": Form("masks", masks, TO_BOXES, ("renamed split",)),
}


@st.composite
def worlds(draw, form):
    random = draw(st.randoms(use_true_random=True))  # even draws, since few worlds are tried
    names, splits = random.choice(CLASS_NAMES), random.choice([None, *SPLIT_NAMES])
    is_whole = not form.to_pictures or random.random() < 0.35
    damage = None if is_whole else random.choice([None, None, None, *form.to_world])
    to_pictures = [x for x in form.to_pictures if splits or x != "both splits"]
    pictures = []
    for number in range(len(names) + draw(st.integers(3, 8))):
        # One whole picture of each class is held out, and one more may be for training.
        is_first = number < len(names)
        truth = number if is_first else random.randrange(len(names))
        answer = truth if random.random() < 0.8 else random.randrange(len(names))
        is_training = (
            bool(splits) and not is_first and (number == len(names) or random.random() < 0.3)
        )
        is_damaged = not is_whole and number > len(names) and random.random() < 0.3
        own = random.choice(to_pictures) if is_damaged else None
        if own == "set aside" and not splits:
            own = None
        if damage == "renamed class" and truth == 0:
            own = "unknown label"
        pictures.append(Picture(number, truth, answer, is_training, own))
    if damage == "renamed split" and splits:
        splits = (random.choice(["extra", "learn", "fold_1", "aug"]), splits[1])
    random.shuffle(pictures)
    limit, style = random.choice([0.31, 0.61, 0.79, 0.99]), random.randrange(12)
    return World(names, tuple(pictures), random.choice(FILE_NAMES), splits, damage, limit, style)


@pytest.fixture(scope="module")
def lenses(tmp_path_factory):
    @cache
    def lens(task, names):
        with chdir(tmp_path_factory.mktemp(task)):
            TASKS[task].model("model.onnx", len(names))
            return cnnviz_cli.load(Path("model.onnx").absolute(), preprocess="unit", labels=names)

    return lens


def try_world(world, form, lenses):
    """Returns whether cnnviz agreed or refused, and fails if it did anything else."""
    task, lens = TASKS[form.task], lenses(form.task, world.names)
    ledger, figure, passes = oracle(world, task)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        data, options = form.write(world)
        gate = {task.gate: world.limit, "allow_absent_classes": True}
        try:
            checked = lens.check(data, **options, **gate)
            record = lens.audit(data, **options).record
            leaks = any(picture.damage == "both splits" for picture in world.pictures)
            assert not (leaks and lens.check(data, **options, no_leaks=True).passed)
        except CnnvizError:
            if world.is_whole:
                raise
            return "refused"
    assert record[task.field] == pytest.approx(figure, abs=1e-4)
    assert passes in (None, checked.passed)
    assert record["images"] == ledger["judged"]
    assert record["ledger"] == checked.records[-1]["ledger"] == ledger
    return "agreed"


def try_worlds(name, lenses, **options):
    outcomes = Counter()

    @settings(suppress_health_check=list(HealthCheck), phases=[Phase.generate], **options)
    @given(worlds(FORMS[name]))
    def attempt(world):
        outcomes[try_world(world, FORMS[name], lenses)] += 1

    attempt()
    return outcomes


@pytest.mark.parametrize("name", FORMS)
def test_cnnviz_agrees_with_the_oracle_or_refuses(name, lenses):
    assert try_worlds(name, lenses, max_examples=6)["agreed"]


def test_fresh_worlds(lenses):
    end, outcomes = time.monotonic() + 60 * MINUTES, Counter()
    while time.monotonic() < end:
        for name in FORMS:
            outcomes += try_worlds(name, lenses, max_examples=10, derandomize=False)
        print(dict(outcomes), flush=True)
    assert outcomes["agreed"] > outcomes["refused"]


test_fresh_worlds.__test__ = bool(MINUTES)  # it is not seeded, so it runs only when asked for


@pytest.mark.parametrize("style", [5, 7])
@pytest.mark.parametrize("damage", ["missing file", "raw file"])
def test_a_yaml_file_s_lost_training_picture_is_for_training(lenses, damage, style):
    pictures = [Picture(n, n % 2, n % 2, n < 3, None if n else damage) for n in range(7)]
    world = World(("cat", "dog"), tuple(pictures), "a{}", ("train", "val"), None, 0.79, style)
    assert try_world(world, FORMS["yaml"], lenses) == "agreed"
