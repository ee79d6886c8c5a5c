import contextlib
import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from squares import NAMES, SIDE, random_squares, scene

from cnnviz_cli.datasets.objects import Objects
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.tasks.boxes.precision import (
    AREAS,
    Ranking,
    box_mistakes,
    match,
    mean_precision,
    why_missed,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's exporter has a lot to say

SIZE = (2 * SIDE, 2 * SIDE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("torch")
    import detectors

    path = detectors.exported(tmp_path_factory.mktemp("detector") / "tiny.onnx", "scores")
    return "-m", path, "--preprocess", "unit"


def write_set(count, root="data", seed=0):
    """Writes pictures with YOLO's labels, and returns the same labels as COCO's."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    for folder in ("images", "labels"):
        Path(root, folder).mkdir(parents=True)
    for number in range(count):
        squares = random_squares(rng, SIZE[0])
        scene(f"{root}/images/{number:02}.png", squares, SIZE, seed + number)
        images.append(
            {"id": number, "file_name": f"{number:02}.png", "width": SIZE[0], "height": SIZE[1]}
        )
        lines = []
        for label, left, top, right, bottom in squares:
            box = [left, top, right - left, bottom - top]
            shares = np.divide([(left + right) / 2, (top + bottom) / 2, *box[2:]], SIZE[0])
            lines.append(" ".join(map(str, [label, *shares])))
            annotations.append(
                {"image_id": number, "category_id": label + 1, "bbox": box, "area": box[2] * box[3]}
            )
        Path(root, "labels", f"{number:02}.txt").write_text("\n".join(lines))
    return as_coco(images, annotations, NAMES)


def as_coco(images, annotations, names):
    numbered = [{"iscrowd": 0, **entry, "id": n} for n, entry in enumerate(annotations, 1)]
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    return {"info": {}, "images": images, "annotations": numbered, "categories": categories}


def cocotools(truth, detections):
    """AP, AP at 0.5 and at 0.75, and for small, medium and large. Each row is a picture's boxes."""
    results = [
        {
            "image_id": number,
            "category_id": int(label) + 1,
            "score": score,
            "bbox": [left, top, right - left, bottom - top],
        }
        for number, boxes in enumerate(detections)
        for left, top, right, bottom, score, label in boxes
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = json.loads(json.dumps(truth))
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [None if value < 0 else value for value in evaluation.stats[:6]]


BOX = st.tuples(
    *[st.integers(0, 3).map(lambda n: 8 * n)] * 2, *[st.sampled_from([24, 32, 40, 96, 104])] * 2
)
OBJECT = st.tuples(BOX, st.integers(0, 1), st.sampled_from([False, False, True]))
FOUND = st.tuples(BOX, st.integers(0, 1), st.sampled_from([0.3, 0.6, 0.9]))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.lists(OBJECT, max_size=5), st.lists(FOUND, min_size=1, max_size=7)),
        min_size=1,
        max_size=3,
    )
)
def test_average_precision_is_that_of_pycocotools(pictures):
    truths, detections, annotations = [], [], []
    for number, (objects, found) in enumerate(pictures):
        rows = [[x, y, x + w, y + h, label, crowd, w * h] for (x, y, w, h), label, crowd in objects]
        truths.append(Objects.of(rows, None))
        annotations += [
            {
                "image_id": number,
                "category_id": label + 1,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": int(crowd),
            }
            for box, label, crowd in objects
        ]
        boxes = [[x, y, x + w, y + h, score, label] for (x, y, w, h), label, score in found]
        detections.append(np.array(sorted(boxes, key=lambda box: -box[4]), float))
    ranking = Ranking(detections, truths, list(map(match, detections, truths)))
    whole, *sizes = (ranking.precisions(0, area) for area in AREAS)
    ours = list(map(mean_precision, [whole, whole[:, 0], whole[:, 5], *sizes]))
    images = [{"id": number} for number in range(len(pictures))]
    assert ours == pytest.approx(
        cocotools(as_coco(images, annotations, "ab"), detections), abs=1e-6
    )


def test_each_kind_of_mistake_is_told_apart():
    places = [[100 * n, 0, 100 * n + 50, 50] for n in range(5)]
    truth = Objects.of([[*box, 0, False, 2500] for box in places[:4]], None)
    found = np.array(
        [
            [*places[0], 0.9, 0],
            [*places[0], 0.8, 0],
            [*places[1], 0.7, 1],
            [230, 0, 280, 50, 0.6, 0],
            [*places[4], 0.5, 0],
        ]
    )
    assert box_mistakes(found, truth, match(found, truth)) == [
        ("doubled", 1, 0),
        ("wrong_class", 2, 1),
        ("badly_placed", 3, 2),
        ("background", 4, None),
        ("missed", None, 3),
    ]


@pytest.mark.parametrize(
    ("boxes", "reason"),
    [
        ([[0, 0, 10, 10, 0.1, 0]], "low_score"),
        ([[0, 0, 10, 10, 0.1, 1]], "other_class"),
        ([[0, 0, 10, 21, 0.9, 0]], "suppressed"),
        ([[50, 50, 60, 60, 0.9, 0]] * 2, "too_many"),
        ([[50, 50, 60, 60, 0.9, 0], [50, 50, 60, 60, 0.1, 1]], "low_score"),
        ([[50, 50, 60, 60, 0.9, 0]], "no_candidate"),
    ],
)
def test_each_miss_has_a_reason(boxes, reason):
    detector = Detector("scores", (), most=2)
    assert why_missed(np.array([0, 0, 10, 10]), 0, np.array(boxes), 0.25, detector) == reason


def test_the_misses_that_a_limit_on_boxes_forces_are_counted(records, model):
    import detectors

    squares = [(0, x, y, x + 16, y + 16) for x in (8, 40, 72) for y in (4, 28, 52, 76)]
    scene("a.png", squares, (SIDE, SIDE))
    rows = (",".join(map(str, ["a.png", *square])) for square in squares)
    Path("boxes.csv").write_text("\n".join(["file,class,xmin,ymin,xmax,ymax", *rows]))
    model = ["-m", detectors.exported("list.onnx", "list"), *model[2:], "--min-score", 0]
    (record,) = records("audit", "a.png", "--truth", "boxes.csv", *model, "--mistakes", 0)
    assert record["miss_reasons"]["too_many"] == record["mistake_kinds"]["missed"] >= 4
    assert any("at most 8 boxes" in text and "4 of them" in text for text in record["findings"])


@pytest.mark.parametrize(
    ("order", "options", "words"),
    [
        ([0, 2, 1, 4, 3], [], "x and y swapped"),
        ([0, 1, 2, 3, 4], ["--labels", "green,red"], "numbered otherwise"),
        ([0, 1, 2, 3, 4], ["--mean", 0, "--std", 8], "--preprocess unit"),
    ],
)
def test_a_detector_that_is_misread_or_misfed_is_told_so(records, model, order, options, words):
    write_set(16)
    Path("data/classes.txt").write_text("red\ngreen")
    for file in Path("data/labels").iterdir():
        np.savetxt(file, np.loadtxt(file, ndmin=2)[:, order])
    model = model[:2] if "--std" in options else model
    (record,) = records("audit", "data", *model, *options, "--only", "input", "--mistakes", 0)
    (check,) = (check for check in record["checks"] if check["name"] == "input")
    assert (check["status"], words in check["summary"]) == ("problem", True), check


def test_an_audit_measures_yolo_and_coco_labels_alike(records, model):
    truth = write_set(30)
    Path("data/data.yaml").write_text("names:\n  0: red\n  1: green\n")
    Path("coco.json").write_text(json.dumps(truth))
    found = [
        [[*box["box"], box["probability"], box["index"]] for box in record["detections"]]
        for record in records("predict", "data/images", *model)
    ]
    for options in ([], ["--truth", "coco.json"]):
        (record,) = records("audit", "data", *model, *options)
        ours = [record["map"], record["map_50"], record["map_75"], *record["map_by_size"].values()]
        assert ours == pytest.approx(cocotools(truth, found), abs=1e-4)
        assert [row["label"] for row in record["classes"]] == list(NAMES)
    assert record["map_50"] > 0.9
    statuses = {check["name"]: check["status"] for check in record["checks"]}
    assert (statuses["robustness"], statuses["marks"], len(statuses)) == ("clear", "not_run", 10)
    assert len(list(csv.DictReader(Path(record["outputs"][2]).read_text().splitlines()))) == 30


def test_mistakes_are_drawn_and_leaks_are_found(records, model):
    write_set(4)
    Path("data/labels/00.txt").write_text("")
    Path("train").mkdir()
    Image.open("data/images/01.png").save("train/copy.png", compress_level=1)
    (record,) = records("audit", "data/images", *model, "--train", "train")
    assert {(m["image"], m["kind"]) for m in record["mistakes"]} == {
        ("data/images/00.png", "background")
    }
    assert {"image": "data/images/01.png", "copy_of": "train/copy.png"} in record["leaks"]
    page = Path(record["outputs"][0]).read_text()
    assert "on the background" in page
    assert "and its evidence" in page


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0 50 50 20 20", "has pixels"),
        ("0 0.9 0.5 0.5 0.2", "outside the picture"),
        ("0 0.5 0.5 0 0.2", "no width"),
        ("7 0.5 0.5 0.2 0.2", "no class 7"),
        ("red 0.5 0.5 0.2 0.2", "more than numbers"),
        ("0 0.5 0.5 0.2 0.2 0.9", "6 numbers"),
    ],
)
def test_bad_labels_are_named(cli, model, line, words):
    write_set(2)
    Path("data/labels/01.txt").write_text(line)
    result = cli("check", "data", *model, "--min-map", 0, "--allow-absent-classes", "--json")
    assert result.code != 0
    assert result.records[0]["image"] == "data/images/01.png"
    assert words in result.records[0]["error"]


def test_numbers_without_names_are_matched_with_a_notice(cli, model):
    write_set(1)
    Path("data/labels/00.txt").write_text("1 0.5 0.5 0.2 0.2")
    command = ["check", "data", *model, "--labels", "a,b", "--min-map", 0]
    assert "1 is b" in cli(*command).err
    Path("data/classes.txt").write_text("a\nb\n")
    assert "no class names" not in cli(*command).err


def test_labels_follow_exif_rotation(records, model):
    """COCO's file gives the size that it was labelled at, which tells whether that was upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("val").mkdir()
    upright = Image.open(scene("upright.png", [(0, 20, 24, 60, 64)]))
    upright.transpose(Image.Transpose.ROTATE_90).save("val/a.png", exif=exif)
    for size, box in (((192, 128), [20, 24, 40, 40]), ((128, 192), [24, 132, 40, 40])):
        image = {"id": 1, "file_name": "a.png", "width": size[0], "height": size[1]}
        truth = as_coco([image], [{"image_id": 1, "category_id": 1, "bbox": box}], NAMES)
        Path("val/_annotations.coco.json").write_text(json.dumps(truth))
        assert records("audit", "val", *model)[0]["map_50"] == 1


def test_the_gates_pass_a_good_detector_and_fail_a_worse_one(cli, records, model):
    write_set(16)
    assert records("check", "data", *model, "--min-map", 0.5, "--against", model[1])[0]["passed"]
    low = cli("check", "data", *model, "--min-map", 0.999, "--json")
    assert (low.code, low.records[0]["check"]) == (1, "map")
    misfed = (
        *model[:2],
        "--preprocess",
        "signed",
        "--against",
        model[1],
        "--against-preprocess",
        "unit",
    )
    worse = cli("check", "data", *misfed, "--json")
    assert worse.code == 1
    assert "worse beyond chance" in worse.records[0]["failures"][0]
    assert all(map(Path.is_file, map(Path, worse.records[0]["outputs"])))
    assert cli("check", "data", *model, "--min-accuracy", 0.5).refused("--min-map")
