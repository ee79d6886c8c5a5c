import csv
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import STRIPES

from cnnviz_cli.images.find import Found, find_images
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.workflows.audit import readers
from cnnviz_cli.workflows.audit.columns import Columns
from cnnviz_cli.workflows.audit.table import read_table
from cnnviz_cli.workflows.audit.truth import read_truth
from cnnviz_cli.workflows.audit.viewer import with_names
from cnnviz_cli.workflows.session import Session

NAMES = ("cat", "dog", "sea lion")
FILES = ["val/x/a.jpg", "val/x/b.jpg", "val/y/é c.jpg"]


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def truth_of(text=None, files=FILES, names=NAMES):
    touch(*files)
    session = Session(open_probe(STRIPES))
    if text is not None:
        Path("truth.csv").write_bytes(text.encode())
    session, truth = read_truth(
        with_names(session, names) if names else session,
        find_images(["val"]),
        None if text is None else Path("truth.csv"),
    )
    return session.model.labels.names, list(truth.answers.values()), truth.problems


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
        "image,label,Ground truth\na.jpg,cat,dog\nb.jpg,cat,cat\né c.jpg,cat,sea lion\n",
        "image,label,cat,dog\na.jpg,dog,1.0,0.0\nb.jpg,cat,1.0,0.0\né c.jpg,2,1.0,0.0\n",
        "image,class_id,class_name\na.jpg,2,dog\nb.jpg,1,cat\né c.jpg,3,sea lion\n",
        "image,species,fold\n,,(n)\na.jpg,dog,0\nb.jpg,cat,1\né c.jpg,sea lion,0\n",
        "file\tpred\ttruth\n1\ta.jpg\tcat\tdog\n2\tb.jpg\tcat\tcat\n3\té c.jpg\tcat\t2\n",
        "pred,truth\na.jpg,cat,dog\nb.jpg,cat,cat\né c.jpg,cat,2\n",
        "file,true.label,label\na.jpg,dog,cat\nb.jpg,cat,cat\né c.jpg,2,cat\n",
        "file,kind,PredLabel\na.jpg,dog,cat\nb.jpg,cat,cat\né c.jpg,2,cat\n",
        "file,x,y,species\na.jpg,10,20,dog\nb.jpg,30,40,cat\né c.jpg,50,60,sea lion\n",
        "image,species,code\na.jpg,dog,1\nb.jpg,cat,0\né c.jpg,sea lion,2\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert truth_of(text) == (NAMES, [(1,), (0,), (2,)], [])


@pytest.mark.parametrize(
    ("header", "cells", "names"),
    [
        ("diagnosis,old_model", ["1,cat", "0,cat", "2,cat"], NAMES),
        ("species,site", ["hound,0", "kitten,1", "seal,0"], NAMES),
        ("grade,site", ["1,0", "0,1", "2,0"], NAMES),
        ("label,class", ["dog,cat", "cat,cat", "dog,dog"], NAMES),
        ("fold,prediction", ["0,dog", "1,cat", "0,dog"], NAMES),
        ("eyes,diagnosis", ["blue,1", "brown,0", "green,2"], None),
    ],
)
def test_columns_that_could_each_be_the_truth_are_refused(header, cells, names):
    text = "\n".join(map(",".join, zip(["image", *FILES], [header, *cells], strict=True)))
    with pytest.raises(CnnvizError, match="'{}' or '{}'".format(*header.split(","))):
        truth_of(text, names=names)


@pytest.mark.parametrize(
    "text",
    [
        ",id,label\n0,2,dog\n1,0,cat\n2,1,cat",
        "index,id,label\n1,2,dog\n2,0,cat\n0,1,cat",
        "S.No,image_id,label\n0,2,dog\n1,0,cat\n2,1,cat",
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
        ("unknown label", "val/d.jpg"),
        ("unknown label", "val/e.jpg"),
        ("unknown label", "val/x/b.jpg"),
        ("no row", "val/y/a.jpg"),
    ]
    assert "line 4 of truth.csv: Unknown class 'cow'" in problems[4].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a.jpg,cat".encode("utf-16"), "UTF-8"), (b"", "No column"), (b"cat,dog\n", "No column")],
)
def test_a_table_that_cannot_be_read_is_refused(content, cause):
    Path("truth.csv").write_bytes(content)
    with pytest.raises(CnnvizError, match=cause):
        read_table(Path("truth.csv"), [Found("a.jpg", "a.jpg")])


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
        f"val/{split}/{name}/1.jpg" for split in ("Training", "dev", "fold_1") for name in "abc"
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
        "path,dog,cat,sea lion\na.jpg,1,1,0\nb.jpg,0,0,0\nc.jpg,0,0,1",
    ],
)
def test_several_labels(rows):
    assert answers_in(rows) == [(0, 1), (), (2,)]


def columns_of(rows):
    Path("truth.csv").write_text(rows)
    return Columns(read_table(Path("truth.csv"), [Found(f"{x}.jpg", f"{x}.jpg") for x in "abc"]))


def answers_in(rows, names=NAMES, several=True):
    columns = columns_of(rows)
    return list(map(readers.label_reader(columns, Labels(names), several), columns.table.rows))


def test_rows_that_may_deny_their_label_are_refused():
    with pytest.raises(CnnvizError, match="'seen' may say that a row's label is absent"):
        answers_in("image,label,seen\na.jpg,cat,1\na.jpg,dog,0")


@pytest.mark.parametrize(
    ("rows", "names", "values"),
    [
        ("id,file,truth\n7,a.jpg,2.5", ["size"], (2.5,)),
        ("file,Height,X,y_pred\na.jpg,3,4,5", ["x", "height"], (4, 3)),
        ("file,label,x,y\na.jpg,cat,3,4", ["left", "top"], (3, 4)),
        ('id,file,truth\n7,a.jpg,"1,250"', ["size"], "'1,250' is not a plain number"),
        ("file,age,sex\na.jpg,NA,0\nb.jpg,NA,1\nc.jpg,30,1", ["years"], "2 columns of numbers"),
        ("file,height,w\na.jpg,3,4", ["width", "height"], "in order"),
    ],
)
def test_no_other_column_stands_in_for_a_regression_s(rows, names, values):
    def first_answer():
        columns = columns_of(rows)
        return readers.value_reader(columns, Labels(tuple(names)))(columns.table.rows[0])

    if isinstance(values, tuple):
        assert first_answer() == values
    else:
        with pytest.raises(CnnvizError, match=values):
            first_answer()


def test_a_label_beside_other_numbers_is_no_measurement():
    columns = columns_of("file,patient,label\na.jpg,104,1\nb.jpg,105,0")
    assert not readers.holds_values(columns, Labels(("cat", "dog")))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("path,cat,dogs,sea lion", "class dog, and 'dogs' is no"),
        ("path,cat,dog,fold", "class sea lion"),
        ("path,x,w,z", "class cat, and 'x' or"),
    ],
)
def test_no_class_s_ticks_are_dropped(header, cause):
    with pytest.raises(CnnvizError, match=cause):
        answers_in(f"{header}\na.jpg,1,1,0\nb.jpg,0,0,1")


def test_a_lone_column_of_ticks_under_one_of_two_classes():
    assert answers_in("image,cat\na.jpg,1\nb.jpg,0", ("cat", "dog"), False) == [(0,), (1,)]


WORDS = st.text("abé漢 ,;\"'<&", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(WORDS, WORDS, min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans()
)
def test_whatever_csv_writes_is_read_back(labels, delimiter, header):
    with open("truth.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[f"{name}.png", label] for name, label in labels.items()]
        csv.writer(file, delimiter=delimiter).writerows([["path", "label"]] * header + rows)
    table = read_table(Path("truth.csv"), [Found(name, name) for name, _ in rows])
    assert [[row.pictures[0].given, *row.cells] for row in table.rows] == rows
