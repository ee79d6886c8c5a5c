"""What users type and the text files that they write."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnviz_cli.models.labels import Labels, imagenet_labels, parse_labels, read_labels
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
        (b"a\n\nb", "line 2 is blank"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        ("café".encode("cp1252"), "UTF-8"),
        (b'{"a": 1, "b": 2}', "index 0"),
        (b'{"a": 0, "b": 0}', "index 1"),
        (b"{'a': 0}", "not valid JSON"),
        (b'{"a": [0]}', "JSON labels must be"),
    ],
)
def test_bad_label_files_name_the_cause(content, cause):
    Path("labels.txt").write_bytes(content)
    with pytest.raises(CnnvizError, match=cause):
        read_labels(Path("labels.txt"))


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
