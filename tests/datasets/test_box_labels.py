"""Finding a detector's labels. Most pictures are empty files, since they are not opened."""

import json
from pathlib import Path

import colours
import pytest

from cnnviz_cli.datasets.boxes import read_objects
from cnnviz_cli.images.find import find_images
from cnnviz_cli.models.description import Description, ModelConfig, Stem
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.source import Source
from cnnviz_cli.options.review import DataOptions
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError

BOX = "0 0.5 0.5 0.2 0.2"


def read(files, asked=("data",), truth=None, names=("bus", "train"), layout="scores", count=2):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    heads = (Head("out", "multilabel", count, detector=Detector(layout, ("out",))),)
    config = ModelConfig(names)
    description = Description(Size(8, 8), 3, 0, True, Stem(), (), heads, config=config)
    model = Model(Source("model", None, Path("model")), "", description)
    return read_objects(find_images(asked), model, DataOptions(truth=truth and Path(truth)))


def causes(dataset):
    return sorted((problem.image.path.name, problem.cause) for problem in dataset.problems)


def coco(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    return json.dumps(
        {"images": images, "annotations": [], "categories": [{"id": 1, "name": "bus"}]}
    )


def test_labels_without_a_picture_are_faults_unless_it_was_not_asked_for():
    files = {f"data/labels/{name}.txt": BOX for name in "abc"} | {
        "t.json": coco("a.png", "b.png", "c.png")
    }
    files |= {"data/images/a.png": "", "data/images/b.png": "", "data/labels/notes.txt": "By Ann"}
    assert causes(read(files)) == [("c.txt", "no file")]
    for truth, suffix in ((None, "txt"), ("t.json", "png")):
        found = causes(read({}, ["data/images/a.png"], truth))
        assert found == [(f"b.{suffix}", "not asked for"), (f"c.{suffix}", "no file")]


def test_a_coco_file_counts_even_if_all_of_its_pictures_have_gone():
    files = {f"data/{split}/_annotations.coco.json": coco("a.png") for split in ("valid", "test")}
    assert causes(read(files | {"data/valid/a.png": ""})) == [("a.png", "no file")]


def test_a_split_that_has_lost_its_labels_does_not_show_nothing():
    files = {
        "data/images/train/a.png": "",
        "data/labels/train/a.txt": BOX,
        "data/images/val/b.png": "",
    }
    assert causes(read(files)) == [("b.png", "no row")]


@pytest.mark.parametrize("labels", ["images/a.xml", "labels/other.txt", "_annotations.csv"])
def test_labels_that_cannot_be_read_are_not_taken_for_none(labels):
    with pytest.raises(CnnvizError, match="seems to hold labels"):
        read({"data/images/a.png": "", f"data/{labels}": BOX})


@pytest.mark.parametrize(("other", "training"), [("bus", 0), ("val", 1)])
def test_a_folder_called_train_is_a_class_beside_classes(other, training):
    files = {
        f"data/{folder}/a.{kind}": BOX for folder in ("train", other) for kind in ("png", "txt")
    }
    assert len(read(files).training()) == training


def coco_with(ids, **annotation):
    box = {"image_id": "0", "bbox": [1, 2, 3, 4], **annotation}
    content = json.loads(coco("a.png"))
    content["annotations"] = [{**box, "category_id": number} for number in ids]
    content["categories"] = [{"id": number, "name": f"n{number}"} for number in ids]
    return {"data/a.png": "", "data/_annotations.coco.json": json.dumps(content)}


def only(dataset):
    (objects,) = dataset.truths.values()
    return objects


@pytest.mark.parametrize(("text", "is_crowd"), [("0", False), ("false", False), ("1", True)])
def test_a_crowd_may_be_marked_in_text(text, is_crowd):
    assert only(read(coco_with([1, 2], iscrowd=text), names=())).crowds.tolist() == [is_crowd] * 2


@pytest.mark.parametrize(
    ("layout", "count", "classes"),
    [("scores", 2, [0, 1]), ("offsets", 4, [0, 2]), ("scores", 4, None), ("lists", 1000, None)],
)
def test_ids_with_gaps_are_matched_only_where_the_model_says_how(layout, count, classes):
    model = {"names": (), "layout": layout, "count": count}
    if classes:
        assert only(read(coco_with([1, 3]), **model)).classes.tolist() == classes
    else:
        with pytest.raises(CnnvizError, match=r"1 n1, 3 n3.*--labels"):
            read(coco_with([1, 3]), **model)


def test_voc_has_parts_difficult_objects_single_pixels_and_its_own_splits():
    def box(*edges):
        tags = zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
        return f"<bndbox>{''.join(f'<{tag}> {edge} </{tag}>' for tag, edge in tags)}</bndbox>"

    part = f"<part><name>door</name>{box(1, 1, 3, 3)}</part>"
    text = (
        f"\ufeff<annotation><object>{part}<name>train</name>{box(1, 2, 30.5, 40)}</object><object>"
        f"<name>bus</name><difficult>1</difficult>{box(5, 6, 5, 6)}</object></annotation>"
    )
    files = {f"data/JPEGImages/{name}.png": "" for name in "abc"}
    files |= {"data/Annotations/a.xml": text, "data/Annotations/b.xml": "<annotation><obj"}
    dataset = read(files | {"data/ImageSets/Main/train.txt": "c\n"})
    objects = only(dataset)
    assert objects.boxes.tolist() == [[1, 2, 30.5, 40], [5, 6, 6, 7]]
    assert (objects.classes.tolist(), objects.crowds.tolist()) == ([1, 0], [False, True])
    assert causes(dataset) == [("b.png", "unknown label"), ("c.png", "no row")]
    assert [image.path.name for image in dataset.training()] == ["c.png"]


def test_a_table_that_does_not_say_what_x_and_y_are_is_refused():
    with pytest.raises(CnnvizError, match="xmin, ymin"):
        read({"data/a.png": "", "t.csv": "file,x,y,w,h,class\na.png,5,5,4,4,bus"}, truth="t.csv")


def test_a_yaml_file_may_list_its_pictures_in_a_text_file():
    files = {"set/images/a.png": "", "set/images/b.png": "", "set/labels/a.txt": BOX}
    files |= {"set/val.txt": "./images/a.png\n", "set/d.yaml": "path: /gone\nval: val.txt"}
    assert only(read(files, ["set/d.yaml"])).file.name == "a.txt"


@pytest.mark.parametrize("suffix", ["xml", "txt"])
def test_split_takes_each_label_file_along(records, suffix):
    colours.folder("data/images", "cat", 6)
    box = "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>24</xmax><ymax>24</ymax></bndbox>"
    text = f"<annotation><object><name>bus</name>{box}</object></annotation>"
    text = text if suffix == "xml" else "0 0.5 0.5 0.5 0.5 0.1 0.1"
    files = {f"data/labels/{number}.{suffix}": text for number in range(6)}
    before = read(files | {"data/d.yaml": "names: [bus, train]\nkpt_shape: [1, 2]"})
    records("split", "data", "--shares", "34,33,33", "--copy", "-o", "parts")
    boxes = [
        [x.boxes.tolist() for x in one.truths.values()] for one in (before, read({}, ["parts"]))
    ]
    assert (
        boxes[0]
        == boxes[1]
        == [[[8, 8, 24, 24] if suffix == "xml" else [0.25, 0.25, 0.75, 0.75]]] * 6
    )


def test_keypoints_without_their_shape_are_not_taken_for_an_outline():
    pose = f"{BOX} 0.4 0.4 2 0.6 0.6 1"
    files = {f"data/images/{name}.png": "" for name in "ab"}
    dataset = read(files | {"data/labels/a.txt": BOX, "data/labels/b.txt": pose})
    assert ["kpt_shape" in problem.message for problem in dataset.problems] == [True]
