"""What users type and the text files that they write."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import STRIPES, VERTICAL

from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.models.labels import Labels, imagenet_labels, read_labels
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import (
    indices_below,
    parse_indices,
    parse_range,
    parse_shard,
    parse_size,
)
from cnnviz_cli.support.text import file_name_part, printable

NAMES = ("[bold]a b", "고양이/猫", "$x$")
names = st.lists(
    st.from_regex(r"[a-z가-힣][a-z0-9 /.$]{0,8}[a-z]", fullmatch=True),
    min_size=1,
    max_size=12,
    unique=True,
)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(NAMES),
        "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n\r\n",
        "".join(f"{i} {name} \n" for i, name in enumerate(NAMES)),
        json.dumps(NAMES),
        json.dumps({i: [f"n{i:08}", name] for i, name in enumerate(NAMES)}),
        str(np.array(NAMES)),
        json.dumps(dict(zip(NAMES, ["0", 1.0, 2], strict=True))),
        "\ufeff" + json.dumps({name: i for i, name in reversed(list(enumerate(NAMES)))}),
        json.dumps(dict(enumerate(NAMES)), ensure_ascii=False, indent=2),
    ],
)
def test_label_files(text):
    Path("labels.txt").write_bytes(text.encode())
    assert read_labels(Path("labels.txt")).names == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        ("café".encode("cp1252"), "UTF-8"),
        (b'{"a": 1, "b": 2}', "index 0"),
        (b'{"a": 0, "b": 0}', "index 1"),
        (b'{"a": 0', "not valid"),
        (b'{"a": [0]}', "labels must be"),
        (b'{"0": "a", "1": "b", "1": "c"}', "'1' twice"),
        (b"names:\n  0: a\n  0: b", "'0' twice"),
        (b"nc: 3\ntrain: images", "labels must be"),
        (b"names: [a, b", "not valid YAML"),
        (b"- a\n- b: c", "labels must be"),
        (b'["a", ' + b"[" * 5000, "nested too deeply"),
        (b"1,a\n2,b", "index 0"),
        (b"a,120\nb,340", "index 0"),
        (b"class,count\na,2\nb,0\nc,1", "`count` holds counts"),
        (b"class;n_images\na;120\nb;340", "`n_images` holds counts"),
        (b"index,count\n0,120\n1,340", "which column holds the names"),
        (b"0,a\n1,b\nx,c", "'c' has 'x'"),
        (b"0,a\n1,b\nc", "where its index should be"),
        (b"0,a\n1,b\n2,", "index 2 has no label"),
        (b"0,a,x\n1,b,y", "which column"),
        (b"0,a,1\n1,b,0", "two columns"),
        (b"0 a\n1 b\n3 c", "index 2"),
        (b"2 a\n1 b\n3 c", "index 0"),
    ],
)
def test_bad_label_files_name_the_cause(content, cause):
    Path("labels.txt").write_bytes(content)
    with pytest.raises(CnnvizError, match=cause):
        read_labels(Path("labels.txt"))


def test_a_table_s_headings_alone_are_no_labels():
    with pytest.raises(ValueError, match="headings and no rows"):
        parse_labels("index,name,count", ".csv")


LAYOUTS = {
    "name-first.txt": "horizontal,0\nplain,2\nvertical,1",
    "index-first.txt": "2,plain\n0,horizontal\n\n1,vertical\n",
    "header.csv": "Label,Index\nplain,2\nhorizontal,0\nvertical,1",
    "any-header.txt": "Nummer;Klasse\n2;plain\n0;horizontal\n1;vertical\n;\n",
    "excel.csv": 'sep=;\nMy classes;;\n;;\nid;name;\n"2";"plain";\n0.0;horizontal;\n1; vertical;',
    "tabs.tsv": "class\tid\nplain\t2\nhorizontal\t0\nvertical\t1",
    "pandas.csv": ",label,code\n0,plain,2\n1,horizontal,0\n2,vertical,1",
    "series.csv": ",0\n0,horizontal\n1,vertical\n2,plain",
    "counter.csv": ",0\nplain,2\nhorizontal,0\nvertical,1",
    "wide.csv": "index,mid,display_name,n\n1,b,vertical,9\n0,a,horizontal,9\n2,c,plain,7",
    "counts.csv": "code,name,count\n2,plain,0\n0,horizontal,2\n1,vertical,1",
    "column.csv": "label\nhorizontal\nvertical\nplain",
    "row.csv": "horizontal,vertical,plain",
    "blanks.txt": "\nhorizontal\n\n \nvertical\n\nplain\n",
    "prefix.txt": "2 plain\n\n0 horizontal\n1 vertical",
    "prefix.csv": "2 plain\n0 horizontal\n1 vertical",
    "suffix.txt": "horizontal 0\nplain 2\nvertical 1",
    "equals.txt": "2=plain\n0=horizontal\n1=vertical",
    "colons.txt": "2: plain\n0: 'horizontal'\n1: vertical",
    "list.txt": "# classes\n- horizontal\n- vertical\n- plain",
    "mapping.yml": "plain: 2\nhorizontal: 0\nvertical: 1",
    "data.yaml": "train: ../train\nnc: 3\nnames: ['horizontal', 'vertical', 'plain']",
    "data.txt": "path: x\nnames:\n  2: plain  # rare\n  0: horizontal\n  1: vertical",
    "printed.txt": "{'horizontal': 0, 'plain': 2, 'vertical': 1}",
    "flow.txt": "[horizontal, vertical, plain]",
    "config.json": '{"size": 1, "id2label": {"2": "plain", "0": "horizontal", "1": "vertical"}}',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_index_wins_over_line_order_in_each_layout(name):
    Path(name).write_text(LAYOUTS[name])
    assert read_labels(Path(name)).names == ("horizontal", "vertical", "plain")


def test_a_table_names_the_prediction(records):
    Path("labels.txt").write_text(LAYOUTS["name-first.txt"])
    (record,) = records("predict", VERTICAL, "-m", STRIPES, "--labels", "labels.txt")
    assert record["predictions"][0]["label"] == "vertical"


@pytest.mark.parametrize(
    "lines",
    [
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("stage 1", "stage 0"),
        ("1 euro", "2 euro"),
        ("0 km", "10 km", "20 km"),
        ("1", "0", "2"),
        ("16:9", "4:3"),
        ("[other]", "cat", '5" nail'),
        ("Airbus", "Cessna", "Boeing 747,400"),
        ("bird: small", "bird: large"),
    ],
)
def test_plain_lines_stay_whole(lines):
    assert parse_labels("\n".join(lines)) == lines


def test_yaml_leaves_labels_as_written():
    assert parse_labels("- no\n- 007\n- null\n- 1.10") == ("no", "007", "null", "1.10")


@given(names, st.sampled_from(",;\t"), st.booleans(), st.booleans(), st.randoms())
def test_any_labels_survive_a_shuffled_table(labels, delimiter, header, name_first, random):
    labels = [f"{name}, {name}" if i % 2 else name for i, name in enumerate(labels)]
    rows = random.sample(list(enumerate(labels)), len(labels))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        row[::-1] if name_first else row for row in [("index", "name")] * header + rows
    )
    assert parse_labels(text.getvalue()) == tuple(labels)
    assert parse_labels(yaml.dump({"names": dict(rows)}, sort_keys=False)) == tuple(labels)


@given(st.text("012ab,;:-[]{}&*!\"' \t\n#", max_size=14), st.sampled_from([".txt", ".csv", ".yml"]))
def test_any_text_gives_labels_or_a_reason(text, suffix):
    with suppress(ValueError):
        labels = parse_labels(text, suffix)
        assert labels
        assert all(isinstance(name, str) and name for name in labels)


def test_a_folder_gives_its_subfolders_in_the_order_of_keras():
    import keras

    for name in ("ant", "Zebra", "10", "2", "é", "a b", ".ipynb_checkpoints"):
        Path("train", name).mkdir(parents=True)
        Path("train", name, "x.png").write_bytes(VERTICAL.read_bytes())
    Path("train/notes.txt").touch()
    expected = keras.utils.image_dataset_from_directory("train").class_names
    assert list(read_labels(Path("train")).names) == expected
    Path("val").mkdir()
    for folder, cause in (("val", "no subfolders"), (".", "splits")):
        with pytest.raises(CnnvizError, match=cause):
            read_labels(Path(folder))


def test_numbers_that_are_not_a_numbering_stay_in_the_label():
    assert parse_labels("10 km\n20 km") == ("10 km", "20 km")
    assert parse_labels('{"1": 0, "10": 1, "2": 2}') == ("1", "10", "2")


@given(names, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_any_labels_survive_any_layout(labels, newline, numbered):
    lines = [f"{i} {name}" if numbered else name for i, name in enumerate(labels)]
    assert parse_labels(newline.join(lines) + newline) == tuple(labels)


def test_a_number_that_is_another_class_s_label_is_not_guessed():
    labels = Labels(("1", "10", "2"))
    with pytest.raises(CnnvizError, match="index:1 or label:1"):
        labels.resolve("1")
    assert [labels.resolve(text) for text in ("index:1", "label:1", "10", "2", "0")] == [
        1,
        0,
        1,
        2,
        0,
    ]


def test_imagenet_classes():
    labels = imagenet_labels()
    assert len(labels.names) == len(set(labels.wordnet_ids)) == 1000
    typed = ("260", "CHOW", "n02112137", "chow chow", "African_elephant", "banana")
    assert list(map(labels.resolve, typed)) == [260, 260, 260, 260, 386, 954]


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 9)), min_size=1), st.integers(1, 60))
def test_index_lists(spans, count):
    text = ", ".join(f"{start}-{start + more}" if more else str(start) for start, more in spans)
    expected = {i for start, more in spans for i in range(start, start + more + 1) if i < count}
    assert sorted(indices_below(parse_indices("--x", text), count)) == sorted(expected)


@given(st.integers(1, 4096), st.integers(1, 4096))
def test_pairs_of_numbers(a, b):
    assert parse_size(f"{a}x{b}") == (a, b)
    assert parse_size(str(a)) == (a, a)
    assert parse_size(f"{a}x2x{b % 1000 + 1}") == (a, 2, b % 1000 + 1)
    assert parse_shard(f"{a}/{a + b}") == (a, a + b)
    assert parse_range(f"-{a},{b}.5") == (-a, b + 0.5)


@given(st.text("0123456789-,/x. einfa²", max_size=9))
def test_nonsense_is_refused_or_sound(text):
    with suppress(CnnvizError):
        assert min(parse_size(text)) >= 1
    with suppress(CnnvizError):
        assert 1 <= parse_shard(text)[0] <= parse_shard(text)[1]
    with suppress(CnnvizError):
        assert parse_range(text)[0] < parse_range(text)[1] < float("inf")
    with suppress(CnnvizError):
        assert all(parse_indices("--x", text))


@given(st.text(st.characters() | st.sampled_from("./\\:\0\x1b\n")))
def test_any_text_makes_one_safe_name_and_one_safe_line(text):
    name = file_name_part(text, 32)
    assert PurePosixPath(name).parts == PureWindowsPath(name).parts == (name,)
    assert len(name.encode()) <= 32
    assert not name.startswith(".")
    assert "\x1b" not in printable(text)
    assert len(printable(text).encode().decode().splitlines()) <= 1
