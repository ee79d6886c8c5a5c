"""Finding a detector's labels. The pictures are empty files, since none is opened."""

import json
from pathlib import Path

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


def read(files, asked=("data",), truth=None):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    heads = (Head("out", "multilabel", 2, detector=Detector("scores", ("out",))),)
    config = ModelConfig(("bus", "train"))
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
