import csv
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cnnviz_cli.datasets.paths import PictureIndex
from cnnviz_cli.datasets.reading import read_dataset
from cnnviz_cli.datasets.table import read_table
from cnnviz_cli.images.find import InputFile, find_images
from cnnviz_cli.models.description import Description, ModelConfig, Stem
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError

NAMES = ("cat", "dog", "sea lion")
FILES = ["val/x/a.jpg", "val/x/b.jpg", "val/y/é c.jpg"]
ABC = ["val/a.jpg", "val/b.jpg", "val/c.jpg"]


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def dataset_of(text=None, files=FILES, names=NAMES, kind="softmax", **options):
    """For a model with these names of its own, or with so many classes and no names."""
    touch(*files)
    own, count = ((), names) if isinstance(names, int) else (tuple(names), len(names))
    heads = (Head("out", kind, count),)
    description = Description(Size(8, 8), 3, 0, True, Stem(), (), heads, config=ModelConfig(own))
    model = Model(Source("model", None, Path("model")), "", description)
    if text is not None:
        Path("truth.csv").write_bytes(text.encode())
    table = None if text is None else Path("truth.csv")
    return read_dataset(find_images(["val"]), model, table, **options)


def truth_of(text=None, files=FILES, names=NAMES, kind="softmax", **options):
    dataset = dataset_of(text, files, names or 3, kind, **options)
    answers = [truth.values or truth.classes for truth in dataset.truths.values()]
    return dataset.labels.names if dataset.labels else names, answers, list(dataset.problems)


def answers_in(rows, names=NAMES, kind="multilabel", **options):
    return truth_of(rows, ABC, names, kind, **options)[1]


@pytest.mark.parametrize(
    "text",
    [
        "val/x/a.jpg,dog\nval/x/b.jpg,cat\nval/y/é c.jpg,sea lion",
        "\ufeffsep=;\r\nMy labels;\r\n;\r\nFile;Label\r\nx\\a.jpg;Dog\r\nx\\b.jpg; CAT \r\n"
        "y\\e\u0301 c.jpg;sea_lion\r\n;\r\n",
        "label\tpath\ndog\t./val/x/a.jpg\ncat\tb.JPG\nsea lion\té c.jpg\n",
        ",id,target,fold\n0,a,1.0,0\n1,b,0.0,2\n2,é c,2.0,1\n",
        "0,a.jpg,dog,blurred\n1,b.jpg,cat,\n2,é c.jpg,sea lion,\n",
        "path,label\nC:\\data\\x\\a.jpg,dog\n/old/x/b.jpg,cat\npath,label\n/old/y/é c.jpg,2\n",
        "image,sea lion,cat,dog\na.jpg,0,0,1\nb.jpg,0,1,0\né c.jpg,TRUE,,\n",
        'a.jpg 1\nb.jpg 0\n"é c.jpg" 2\n',
        "image,y_true,y_pred\na.jpg,1,cat\nb.jpg,0,cat\né c.jpg,2,cat\n",
        "image,diagnosis,predicted_label,fold\na.jpg,1,cat,0\nb.jpg,0,cat,1\né c.jpg,2,cat,0\n",
        "image,class_id,class_name\na.jpg,2,dog\nb.jpg,1,cat\né c.jpg,3,sea lion\n",
        "image,species,fold\n,,(n)\na.jpg,dog,0\nb.jpg,cat,1\né c.jpg,sea lion,0\n",
        "file\tpred\ttruth\n1\ta.jpg\tcat\tdog\n2\tb.jpg\tcat\tcat\n3\té c.jpg\tcat\t2\n",
        "pred,truth\na.jpg,cat,dog\nb.jpg,cat,cat\né c.jpg,cat,2\n",
        "file,kind,PredLabel\na.jpg,dog,cat\nb.jpg,cat,cat\né c.jpg,2,cat\n",
        "file,x,y,species\na.jpg,10,20,dog\nb.jpg,30,40,cat\né c.jpg,50,60,sea lion\n",
        "image,species,code\na.jpg,dog,1\nb.jpg,cat,0\né c.jpg,sea lion,2\n",
        "id,kind,x1,y1,gt_boxes\na,dog,0,0,1\nb,cat,0,0,1\né c,sea lion,0,0,1\n",
        'image,target\na.jpg,"[0, 1, 0]"\nb.jpg,[1. 0. 0.]\né c.jpg,"[0, 0, 1]"\n',
        'a.jpg 1.000000e+00\nb.jpg 0.000000e+00\n"é c.jpg" 2.000000e+00\n',
        # HAM10000, ISIC, Roboflow and ODIR
        "lesion_id,image_id,dx,age\nH_1,a,dog,80.0\nH_1,b,cat,5.0\nH_2,é c,sea lion,\n",
        "image,cat,dog,sea lion,UNK\na,0.0,1.0,0.0,0.0\nb,1.0,0.0,0.0,0.0\né c,0.0,0.0,1.0,0.0\n",
        "filename, Unlabeled, cat, dog, sea lion\na.jpg, 0, 0, 1, 0\nb.jpg, 0, 1, 0, 0\n"
        "é c.jpg, 0, 0, 0, 1\n",
        "ID,Left-Fundus,cat,dog,sea lion,labels,target,filename\n"
        "40,a.jpg,1,1,0,['dog'],\"[0, 1, 0]\",a.jpg\n40,a.jpg,1,1,0,['cat'],\"[1, 0, 0]\",b.jpg\n"
        "41,é c.jpg,0,0,1,['sea lion'],\"[0, 0, 1]\",é c.jpg\n",
        # Label Studio's CSV and JSON, and the hub's JSON Lines
        "annotator,choice,id,image\n1,dog,1,/data/upload/1/0a1b2c3d-a.jpg\n"
        "1,cat,2,/data/local-files/?d=pics/x/b.jpg\n1,sea lion,3,s3://pics/y/%C3%A9%20c.jpg\n",
        json.dumps(
            [
                {
                    "data": {"image": f"/data/upload/1/{name}.jpg"},
                    "annotations": [{"result": [{"value": {"choices": [label]}}]}],
                    "predictions": [{"result": [{"value": {"choices": ["cat"]}}]}],
                }
                for name, label in (("a", "dog"), ("b", "cat"), ("é c", "sea lion"))
            ],
            indent=1,
        ),
        '{"file_name": "x/a.jpg", "label": 1}\n{"file_name": "x/b.jpg", "label": 0}\n\n'
        '{"file_name": "y/é c.jpg", "label": 2, "note": null}\n',
    ],
)
def test_tables_as_people_save_them(text):
    assert truth_of(text) == (NAMES, [(1,), (0,), (2,)], [])


@pytest.mark.parametrize(
    ("header", "cells", "names"),
    [
        ("label,old_model", ["1,cat", "0,cat", "2,cat"], NAMES),
        ("label,Ground truth", ["cat,dog", "cat,cat", "cat,sea lion"], NAMES),
        ("label_id,top1", ["1,cat", "0,dog", "2,sea lion"], NAMES),
        ("diagnosis,top1", ["1,cat", "0,cat", "2,cat"], NAMES),
        ("diagnosis,top1", ["2,cat", "1,cat", "3,cat"], NAMES),
        ("label,top1", ["hound,cat", "hound,dog", "seal,cat"], NAMES),
        ("species,site", ["hound,0", "kitten,1", "seal,0"], NAMES),
        ("grade,site", ["1,0", "0,1", "2,0"], NAMES),
        ("label,class", ["dog,cat", "cat,cat", "dog,dog"], NAMES),
        ("eyes,diagnosis", ["blue,1", "brown,0", "green,2"], None),
    ],
)
def test_columns_that_could_each_be_the_truth_are_refused(header, cells, names):
    text = "\n".join(map(",".join, zip(["image", *FILES], [header, *cells], strict=True)))
    with pytest.raises(CnnvizError, match=r"not clear.*--truth-column") as refusal:
        truth_of(text, names=names)
    assert all(f"'{heading}'" in str(refusal.value) for heading in header.split(","))


def test_the_user_settles_what_is_unclear():
    text, files = "no,id,grade,site\n0,2,1,0\n1,0,0,0\n2,1,0,1", [f"val/{n}.jpg" for n in range(3)]
    with pytest.raises(CnnvizError, match=r"'no' or 'id'\. Say which with --path-column"):
        truth_of(text, files)
    chosen = truth_of(text, files, path_column="ID", truth_columns=["grade"])
    assert chosen[1:] == ([(0,), (0,), (1,)], [])
    with pytest.raises(CnnvizError, match="Did you mean grade"):
        truth_of(text, files, path_column="2", truth_columns=["grades"])


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ("image,fold,prediction\na.jpg,0,dog\nb.jpg,1,cat", "softmax"),
        ("image,label\na.jpg,1\nb.jpg,2\nc.jpg,3", "softmax"),
        ("image,age,width,height\na.jpg,31.5,640,480", "values"),
    ],
)
def test_a_table_without_the_classes_is_refused(rows, kind):
    with pytest.raises(CnnvizError, match=r"classes \(cat, dog, sea lion\) are not in truth.csv"):
        answers_in(rows, kind=kind)


@pytest.mark.parametrize(
    "text",
    [
        ",id,label\n0,2,dog\n1,0,cat\n2,1,cat",
        "index,id,label\n1,2,dog\n2,0,cat\n0,1,cat",
        "S.No,image_id,label\n0,2.jpg,dog\n1,0.jpg,cat\n2,1.jpg,cat",
        "label,id\n1,2\n0,0\n0,1",
        ",label\n2,1\n0,0\n1,0",
    ],
)
def test_numbered_pictures_are_not_confused_with_rows_or_labels(text):
    assert truth_of(text, [f"val/{n}.jpg" for n in range(3)])[1:] == ([(0,), (0,), (1,)], [])


@pytest.mark.parametrize(
    ("files", "answers", "unknown"),
    [
        (["cat/1/a.jpg", "dog/0/a.jpg"], [0, 1], []),
        (["0/dog/a.jpg", "1/cat/a.jpg"], [1, 0], []),
        (["cat/a.jpg", "wolf/0/a.jpg", "1/a.jpg"], [0], ["1", "wolf"]),
        (["0/x/a.jpg", "2/a.jpg"], [0, 2], []),
        (["cat/x/a.jpg", "train/x/a.jpg"], [0, 2], []),
        (["test/dog/a.jpg", "train/cat/a.jpg", "train/wolf/a.jpg"], [1, 0], ["wolf"]),
    ],
)
def test_a_folder_with_a_class_s_name_wins_over_numbers_and_splits(files, answers, unknown):
    _, found, problems = truth_of(None, [f"val/{one}" for one in files], ("cat", "dog", "train"))
    assert found == [(one,) for one in answers]
    assert [one.message.split("'")[1] for one in problems] == unknown


def test_every_doubtful_row_and_file_is_named():
    files = [*FILES, "val/y/a.jpg", "val/d.jpg", "val/e.jpg", "train/x/b.jpg"]
    text = (
        "gone.jpg,cat\na.jpg,cat\nx/a.jpg,cat\nx/b.jpg,cow\ntrain/x/b.jpg,dog\n"
        "d.jpg,cat\nd.jpg,dog\ne.jpg,\né c.jpg,dog\n"
    )
    _, answers, problems = truth_of(text, files)
    assert answers == [(0,), (1,)]
    assert [(one.cause, one.image.given) for one in problems] == [
        ("no file", "gone.jpg"),
        ("no file", "a.jpg"),
        ("not asked for", "train/x/b.jpg"),
        ("unknown label", "val/d.jpg"),
        ("unknown label", "val/e.jpg"),
        ("unknown label", "val/x/b.jpg"),
        ("no row", "val/y/a.jpg"),
    ]
    assert "line 4 of truth.csv: Unknown class 'cow'" in problems[5].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a.jpg,cat".encode("utf-16"), "UTF-8"), (b"", "No column"), (b"cat,dog\n", "No column")],
)
def test_a_table_that_cannot_be_read_is_refused(content, cause):
    Path("truth.csv").write_bytes(content)
    with pytest.raises(CnnvizError, match=cause):
        read_table(Path("truth.csv"), PictureIndex([InputFile("a.jpg", "a.jpg")], Path()))


def test_names_come_in_keras_order_when_their_number_fits():
    files = ["val/ant/deep/1.jpg", "val/Zebra/1.jpg", "val/10/1.jpg"]
    assert truth_of(None, files, None) == (("10", "Zebra", "ant"), [(0,), (1,), (2,)], [])
    shutil.rmtree("val/10")
    _, answers, problems = truth_of(None, [], None)
    assert (answers, ["--labels" in one.message for one in problems]) == ([], [True])
    Path("val/empty").mkdir()
    assert truth_of(None, [], None)[:2] == (("Zebra", "ant", "empty"), [(0,), (1,)])


def test_splits_are_not_taken_for_the_classes():
    files = [
        f"val/{split}/{name}/1.jpg" for split in ("Training", "dev", "test_2") for name in "abc"
    ]
    assert truth_of(None, files, None)[:2] == (("a", "b", "c"), [(0,), (1,), (2,)] * 3)


@pytest.mark.parametrize(
    ("labels", "names", "answers"),
    [("z y x", ("x", "y", "z"), [2, 1, 0]), ("3 1 2", ("1", "2", "3"), [2, 0, 1])],
)
def test_a_table_names_the_classes_too(labels, names, answers):
    text = "".join(f"{file},{label}\n" for file, label in zip(FILES, labels.split(), strict=True))
    assert truth_of(text, names=None) == (names, [(one,) for one in answers], [])


@pytest.mark.parametrize(
    "rows",
    [
        'a.jpg,"cat, dog"\nb.jpg,\nc.jpg,sea lion',
        "a.jpg,cat dog\nb.jpg,\nc.jpg,sea lion",
        "a.jpg,dog,cat\nb.jpg\nc.jpg,sea lion",
        "a.jpg,\"['cat', 'dog']\"\nb.jpg,[]\nc.jpg,['sea lion']",
        "a.jpg,1,1,0\nb.jpg,0,0,0\nc.jpg,0,0,1",
        "path,tags,predicted\na.jpg,cat dog,cat\nb.jpg,,cat\nc.jpg,sea lion,cat",
        "Image Index,Finding Labels\na.jpg,cat|dog\nb.jpg,No Finding\nc.jpg,sea lion",
        "path;tags\na.jpg;0|1\nb.jpg;\nc.jpg;2",
        "id,label_0,label_1,label_2\na,1,1,0\nb,0,0,0\nc,0,0,1",
        'id,labels\na,"[1, 1, 0]"\nb,"[0, 0, 0]"\nc,"[0, 0, 1]"',
        'image,choice\na.jpg,"{""choices"": [""cat"", ""dog""]}"\nb.jpg,\nc.jpg,sea lion',
        "path,dog,cat,sea lion\na.jpg,1,1,0\nb.jpg,0,0,0\nc.jpg,0,0,1",
    ],
)
def test_several_labels(rows):
    assert answers_in(rows) == [(0, 1), (), (2,)]


def test_minus_one_is_a_doubt_in_chexpert_and_a_no_in_celeba():
    chexpert = "Path,cat,dog,sea lion\na.jpg,1.0,-1.0,\nb.jpg,,0.0,\nc.jpg,,,1.0"
    truths = dataset_of(chexpert, ABC, kind="multilabel").truths.values()
    assert [truth[:2] for truth in truths] == [((0,), (1,)), ((), ()), ((2,), ())]
    celeba = "3\ncat dog sea_lion Young \na.jpg  1 -1 -1  1\nb.jpg -1 -1 -1  1\nc.jpg -1  1  1 -1\n"
    truths = dataset_of(celeba, ABC, kind="multilabel").truths.values()
    assert [truth[:2] for truth in truths] == [((0,), ()), ((), ()), ((1, 2), ())]
    assert answers_in(celeba, ("old", "young"), "softmax") == [(1,), (1,), (0,)]


def test_rows_of_different_splits_are_never_united():
    rows = "id,label,split\na,cat,val\na,dog,train\nb,dog,val\nb,cat,val\nc,2,val\nd,cat,train"
    touch("train/a.jpg", "train/d.jpg")
    _, answers, problems = truth_of(rows, ABC, kind="multilabel")
    assert answers == [(0,), (0, 1), (2,)]
    assert [one.cause for one in problems] == ["not asked for"] * 2


def test_splits_come_from_folders_or_a_column():
    files = ["val/test/cat/a.jpg", "val/train/cat/b.jpg", "val/train/dog/c.jpg"]
    assert {image.path.name for image in dataset_of(None, files).training()} == {"b.jpg", "c.jpg"}
    shutil.rmtree("val")
    dataset = dataset_of("id,label,set\na,cat,train\nb,dog,test\nc,dog,test", ABC)
    assert [image.path.name for image in dataset.training()] == ["a.jpg"]


def test_a_models_own_labels_are_never_renamed():
    files = ["val/cat/a.jpg", "val/dog/a.jpg"]
    assert truth_of(None, files, ("dog", "cat")) == (("dog", "cat"), [(1,), (0,)], [])


@pytest.mark.parametrize(("folders", "count"), [([1, 2], 3), ([0, 1, 2, 10, 11], 12)])
def test_a_missing_numbered_folder_shifts_no_other(folders, count):
    with pytest.raises(CnnvizError, match="Add the missing folders"):
        dataset_of(None, [f"val/{folder}/a.jpg" for folder in folders], count)


def test_only_files_that_may_be_pictures_count_as_passed_over():
    others = ["a.dng", "a.xml", "b.dng", "Thumbs.db"]
    files = ["val/cat/a.jpg", "val/notes.pdf", *(f"val/cat/{name}" for name in others)]
    problems = dataset_of(None, files).problems
    assert [(one.cause, one.image.given) for one in problems] == [("passed over", "val/cat/b.dng")]


def test_a_row_for_a_file_that_was_passed_over_is_not_lost():
    problems = truth_of("a.jpg,cat\nb.dng,dog", ["val/a.jpg", "val/b.dng", "val/c.dng"])[2]
    assert [(one.cause, one.image.given) for one in problems] == [("passed over", "val/b.dng")]


@pytest.mark.parametrize("splits", [("train_images", "test_images"), ("aug_train", "Val")])
def test_a_training_split_is_known_by_its_words(splits):
    files = [f"val/{split}/{name}/a.jpg" for split in splits for name in NAMES]
    assert {image.relative.split("/")[0] for image in dataset_of(None, files).training()} == {
        splits[0]
    }


@pytest.mark.parametrize(
    "splits",
    [("train", "march"), ("train", "val", "extra"), ("val", "fold_1"), ("train", "not_train")],
)
def test_a_split_whose_side_is_unclear_is_refused(splits):
    with pytest.raises(CnnvizError, match=f"trained on the folder '{splits[-1]}'"):
        dataset_of(None, [f"val/{split}/{name}/a.jpg" for split in splits for name in NAMES])
    shutil.rmtree("val")
    rows = "".join(f"{name},cat,{split}\n" for name, split in zip("abc", splits, strict=False))
    with pytest.raises(CnnvizError, match=f"trained on the split '{splits[-1]}'"):
        dataset_of(f"id,label,split\n{rows}", ABC)


@pytest.mark.parametrize("table", [None, "bus/a.jpg,bus\ntrain/b.jpg,train"])
@pytest.mark.parametrize("names", [("bus", "train"), 2])
def test_a_class_called_train_is_no_split(table, names):
    dataset = dataset_of(table, ["val/bus/a.jpg", "val/train/b.jpg"], names)
    assert (len(dataset.truths), dataset.training()) == (2, set())


def test_a_file_in_both_splits_is_held_out_and_a_picture_may_be_set_aside():
    rows = "a.jpg,cat,train,1\na.jpg,cat,val,1\nb.jpg,dog,set-aside,2\nval/c.jpg,dog,train,0"
    dataset = dataset_of(f"path,label,split,group\n{rows}", ABC)
    a, b, c = dataset.images
    assert (dataset.also_trained, dataset.training(), set(dataset.truths)) == ({a}, {c}, {a, c})
    assert [(one.cause, one.image, one.is_fault) for one in dataset.problems] == [
        ("set aside", b, False)
    ]
    assert dataset.columns == {"group": {a: "1", b: "2", c: "0"}}


def test_a_column_of_flags_may_be_the_split():
    dataset = dataset_of("id,label,is_valid\na,cat,False\nb,dog,True\nc,dog,True", ABC)
    assert [image.path.name for image in dataset.training()] == ["a.jpg"]


@pytest.mark.parametrize(
    ("heading", "answers"),
    [
        ("is_cat", [0, 1, 0]),
        ("hasDog", [1, 0, 1]),
        ("target", [1, 0, 1]),
        ("not_dog", None),
        ("is_feline", None),
    ],
)
def test_a_column_of_yes_and_no_is_read_by_its_heading(heading, answers):
    rows = f"id,{heading}\na,1\nb,0\nc,1"
    if answers:
        assert answers_in(rows, ("cat", "dog"), "softmax") == [(one,) for one in answers]
    else:
        with pytest.raises(CnnvizError, match="which class a yes or 1"):
            answers_in(rows, ("cat", "dog"), "softmax")


def test_paths_are_found_under_a_renamed_root_but_not_in_another_split():
    files = ["val/p1/view.jpg", "val/p2/view.jpg"]
    assert truth_of("Set-v1/p1/view.jpg,dog\nSet-v1/p2/view.jpg,cat", files)[1:] == (
        [(1,), (0,)],
        [],
    )
    assert truth_of("train/p1/view.jpg,dog\ntrain/p2/view.jpg,cat", files)[1] == []


def test_each_row_without_a_file_is_its_own_problem():
    problems = truth_of("a.jpg,cat\ngone.jpg,cat\ngone.jpg,cat", ABC[:1])[2]
    assert len({one.image for one in problems}) == 2


def test_coco_s_json_is_refused_for_a_classifier():
    with pytest.raises(CnnvizError, match="COCO's format"):
        dataset_of('{"images": [{"file_name": "a.jpg"}], "annotations": []}', ABC)


def test_a_class_may_be_called_like_a_column_that_is_never_the_truth():
    rows = "id,pear,banana split,\na,1,-1,\nb,-1,1,\nc,1,1,"
    truths = dataset_of(rows, ABC, ("pear", "banana split"), "multilabel").truths.values()
    assert [truth[:2] for truth in truths] == [((0,), ()), ((1,), ()), ((0, 1), ())]


def test_no_path_of_another_machine_is_kept():
    rows = "a.jpg,cat\nb.jpg,cat\nc.jpg,dog\n/home/ann/gone.jpg,cat\nC:\\Users\\ann\\lost.jpg,cat"
    assert [one.image.given for one in truth_of(rows, ABC)[2]] == ["gone.jpg", "lost.jpg"]


def test_a_label_file_of_indices_and_names_with_commas():
    assert parse_labels("0,tench, Tinca tinca\n1,hen\n") == ("tench, Tinca tinca", "hen")


def test_rows_that_may_deny_their_label_are_refused():
    with pytest.raises(CnnvizError, match="'seen' may say that a row's label is absent"):
        answers_in("image,label,seen\na.jpg,cat,1\na.jpg,dog,0")


@pytest.mark.parametrize(
    ("rows", "names", "values"),
    [
        ("id,file,truth\n7,a.jpg,2.5", ["size"], (2.5,)),
        ("file,Height,X,y_pred\na.jpg,3,4,5", ["x", "height"], (4, 3)),
        ("file,label,x,y\na.jpg,cat,3,4", ["left", "top"], (3, 4)),
        ("file;w\na.jpg;3,5", ["size"], (3.5,)),
        ("file,age,sex\na.jpg,NA,0\nb.jpg,NA,1\nc.jpg,30,1", ["years"], "2 columns of numbers"),
        ("file,height,w\na.jpg,3,4", ["width", "height"], "in order"),
    ],
)
def test_no_other_column_stands_in_for_a_regression_s(rows, names, values):
    if isinstance(values, tuple):
        assert answers_in(rows, names, "regression") == [values]
    else:
        with pytest.raises(CnnvizError, match=values):
            answers_in(rows, names, "regression")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("path,cat,dogs,sea lion", "no column for the class dog"),
        ("path,cat,dog,fold", "class sea lion"),
        ("path,x,w,z", "are not in truth.csv"),
    ],
)
def test_no_class_s_ticks_are_dropped(header, cause):
    with pytest.raises(CnnvizError, match=cause):
        answers_in(f"{header}\na.jpg,1,1,0\nb.jpg,0,0,1")


def test_a_lone_column_of_ticks_under_one_of_two_classes_leaves_blanks_unlabelled():
    _, answers, problems = truth_of("image,cat\na.jpg,1\nb.jpg,0\nc.jpg,", ABC, ("cat", "dog"))
    assert (answers, [one.image.given for one in problems]) == ([(0,), (1,)], ["val/c.jpg"])


WORDS = st.text("abé漢 ,;\"'<&", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(WORDS, WORDS, min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans()
)
def test_whatever_csv_writes_is_read_back(labels, delimiter, header):
    with open("truth.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[f"{name}.png", label] for name, label in labels.items()]
        csv.writer(file, delimiter=delimiter).writerows([["path", "label"]] * header + rows)
    index = PictureIndex([InputFile(name, name) for name, _ in rows], Path())
    table = read_table(Path("truth.csv"), index)
    assert list(map(list, zip(table.paths.cells, table.columns[0].cells, strict=True))) == rows
