"""`cnnviz figure`, and the clear style."""

import base64
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import colours
import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pypdf import PdfReader
from support import BOTH, HORIZONTAL, MODELS, PATCHES, STRIPES, VERTICAL, copy, pixels, stored

from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Placement, overlap
from cnnviz_cli.render.captions import length, wrapped
from cnnviz_cli.render.figure import Map, Row, lay_out
from cnnviz_cli.render.heatmaps import CLEAR
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_width

MODEL = ["-m", STRIPES, "--labels", MODELS / "labels.txt"]
FIGURE = ["figure", BOTH, VERTICAL, *MODEL, "--method", "gradcam", "--method", "gradcam++"]
LABELS = ["$5 to $9 a_b", "<fl> & é"]
LABELLED = [*FIGURE, *(word for label in LABELS for word in ("--row-label", label))]


def test_clear_leaves_cold_pixels_untouched_and_classic_keeps_its_settings(records):
    command = ["gradcam", BOTH, *MODEL, "--class", 0]
    (clear,) = records(*command, "--style", "clear")
    changed = (pixels(clear["outputs"][0]) != pixels(BOTH)).any(axis=2)
    assert changed[clear["peak"]["y"], clear["peak"]["x"]]
    assert not changed[PATCHES[1][1] :].any()
    assert stored(clear["outputs"][0])["settings"]["colormap"] == "plasma"
    (classic,) = records(*command, "--skip-existing")
    kept = stored(classic["outputs"][0])["settings"]
    assert (kept["alpha"], kept["colormap"], "style" in kept) == (0.4, "jet", False)


def test_a_pdf_has_its_width_real_text_and_truetype_fonts(records):
    records(*LABELLED, "--out", "f.pdf", "--width", "5in", "--dpi", 200)
    (page,) = PdfReader("f.pdf", strict=True).pages
    assert float(page.mediabox.width) == 360
    text = page.extract_text()
    assert [label in text for label in LABELS] == [True, True]
    assert re.findall(r"Grad-CAM\+*|Relative evidence", text) == [
        "Grad-CAM",
        "Grad-CAM++",
        "Relative evidence",
    ]
    for font in page["/Resources"]["/Font"].values():
        assert "/FontFile2" in font["/DescendantFonts"][0]["/FontDescriptor"]
    *cells, _ = sorted((one.image.size for one in page.images), reverse=True)
    assert len(cells) == 6
    assert 0.8 * 1000 < 3 * cells[0][0] < 1000


def test_a_large_pdf_holds_the_same_pictures_as_jpeg(records, monkeypatch):
    command = [*LABELLED, "--dpi", 150, "--out"]
    records(*command, "lossless.pdf")
    monkeypatch.setattr("cnnviz_cli.render.figure.MOST_LOSSLESS", 0)
    records(*command, "f.pdf")
    records(*command, "f.pdf")  # it is still known as a figure of ours
    ours, exact = (PdfReader(name, strict=True).pages[0] for name in ("f.pdf", "lossless.pdf"))
    assert ours.get_contents().get_data() == exact.get_contents().get_data()
    assert Path("f.pdf").read_bytes().count(b"/DCTDecode") == 6
    for name in exact["/Resources"]["/XObject"]:
        first, second = (np.float32(x.images[name].image.convert("RGB")) for x in (ours, exact))
        assert np.abs(first - second).mean() < 2


def test_an_svg_has_real_text_and_its_glyphs(records):
    records(*LABELLED, "--out", "f.svg")
    texts = [one.text for one in ElementTree.parse("f.svg").iterfind(".//{*}text")]
    assert {*LABELS, "Image", "Grad-CAM++"} <= set(texts)
    (woff,) = re.findall(r"font/woff;base64,([^)]*)", Path("f.svg").read_text())
    glyphs = TTFont(io.BytesIO(base64.b64decode(woff))).getBestCmap()
    assert set(map(ord, "".join(texts))) <= glyphs.keys()


@pytest.mark.parametrize("name", ["f.pdf", "f.svg", "F.PNG"])
def test_the_same_command_gives_the_same_bytes_and_replaces_only_a_figure(cli, records, name):
    command = [*LABELLED, "--dpi", 72, "--out", name]
    records(*command)
    first = Path(name).read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):
        records(*command)
    assert Path(name).read_bytes() == first
    assert str(MODELS).encode() not in first
    Path(name).write_bytes(b"my thesis" * 99 + first)
    assert cli(*command).refused("did not write")


def test_a_png_shows_each_class_in_its_own_column(records):
    classes = ["--class", "horizontal", "--class", 1]
    (record,) = records("figure", BOTH, *MODEL, *classes, "--out", "f.png", "--width", "4in")
    assert record["columns"] == stored("f.png")["columns"] == ["horizontal", "vertical"]
    with Image.open("f.png") as picture:
        assert (picture.width, round(picture.info["dpi"][0])) == (1200, 300)
    coloured = np.ptp(pixels("f.png"), axis=2) > 100  # the photo is grey
    rows = [np.nonzero(coloured[:, left : left + 320])[0] for left in (20, 360, 700)]
    assert len(rows[0]) == 0
    assert rows[1].mean() + 100 < rows[2].mean()


def test_columns_of_models_keep_their_own_scaling(records):
    other = ["-m", MODELS / "unscaled.keras", "--preprocess", "unit"]
    (record,) = records("figure", HORIZONTAL, *MODEL, *other, "--out", "f.png", "--dpi", 72)
    assert record["columns"] == ["sequential", "unscaled"]
    for result, options in zip(record["results"], (MODEL, other), strict=True):
        (alone,) = records("gradcam", HORIZONTAL, *options)
        assert (result["heatmap"], result["peak"]) == (alone["heatmap"], alone["peak"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--out", "f.jpg"], [".pdf, .svg or .png"]),
        (["in.png", "--out", "in.png"], ["one of the images"]),
        (["--out", "f.pdf", "--row-label", "a"], ["1 --row-label for 2 images"]),
        (["--out", "f.pdf", "--column-label", "a"], ["2 columns"]),
        (["--out", "f.pdf", "--width", "17"], ["17cm"]),
        (["--out", "f.pdf", "--width", "2cm"], ["do not fit"]),
        (["--out", "f.pdf", "--width", "200cm", "--dpi", 2400], ["megapixels"]),
        (["missing.png", "--out", "f.pdf"], ["missing.png", "not written"]),
    ],
)
def test_refusals(cli, arguments, words):
    copy(BOTH, "in.png")
    assert cli(*FIGURE, *arguments).refused(*words)
    assert [path.name for path in Path().iterdir()] == ["in.png"]


def test_widths():
    assert [parse_width(x) for x in ("2.54cm", "25.4 MM", "1in", "72pt")] == pytest.approx([72] * 4)


@given(st.text("0123456789.e-٣ ", max_size=6).map("{}cm".format))
def test_any_width_is_read_or_refused(text):
    try:
        width = parse_width(text)
    except CnnvizError:
        return
    assert 0 < width < 5700


def test_a_long_name_breaks_at_its_joints_and_only_where_it_must():
    name = "timm/efficientnet_b0.ra_in1k"
    assert wrapped(name, 8, length("efficientnet_", 8)) == ["timm/", "efficientnet_", "b0.ra_in1k"]
    assert wrapped("my fine_model", 8, length("fine_model", 8)) == ["my", "fine_model"]


WORDS = st.text("aW_ ", max_size=40)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60), WORDS), min_size=1, max_size=3),
    WORDS,
)
def test_any_shapes_line_up_and_no_text_is_lost_or_leaves_the_page(photos, heading):
    hot = Map(Heatmap(np.ones((2, 2), np.float32)), Placement())
    rows = [Row(Image.new("RGB", (w, h)), [hot], ["", ""], label) for w, h, label in photos]
    page = lay_out(rows, ["Image", heading], CLEAR, 240, 36, "")
    cells = page.insets[:-1]
    assert len({round(cell.left + cell.width / 2, 6) for cell in cells}) == 2
    for (width, height, _), cell in zip(photos, cells[::2], strict=True):
        assert cell.height / cell.width == pytest.approx(height / width)
    edges = [edge for cell in cells[::2] for edge in (cell.top, cell.top + cell.height)]
    assert [0, *edges, page.height + 1e-6] == sorted([0, *edges, page.height + 1e-6])
    typed = heading + "".join(label for *_, label in photos)
    assert sum(line.text.count("W") for line in page.texts) == typed.count("W")
    for line in page.texts:
        middle, room = (line.x, page.width) if line.upright else (line.y, page.height)
        half = length(line.text, line.size) / 2
        assert -1e-6 <= middle - half <= middle + half <= room + 1e-6


@pytest.mark.parametrize(("count", "maps"), [(6, 1), (7, 2), (30, 1), (10, 5)])
def test_many_photos_fit_the_page_without_overlapping(count, maps):
    hot = Map(Heatmap(np.ones((2, 2), np.float32)), Placement())
    rows = [Row(Image.new("RGB", (9, 9)), [hot] * maps, ["cat"] * (maps + 1), "a")] * count
    page = lay_out(rows, ["Image"] * (maps + 1), CLEAR, 480, 36, "", 680)
    boxes = np.array([(x.left, x.top, x.left + x.width, x.top + x.height) for x in page.insets])
    assert (len(boxes), page.width) == (count * (maps + 1) + 1, 480)
    assert 0 <= boxes.min() <= boxes[:, 3].max() <= page.height <= 680
    assert boxes[:, 2].max() <= 480
    assert (overlap(boxes[:, None], boxes) > 0).sum() == len(boxes)


def test_a_wrong_answer_is_marked_where_a_folder_or_a_table_gives_the_truth(records):
    for path, colour in {"cat/a": "cat", "fox/b": "dog", "other/c": "dog"}.items():
        colours.save(f"{path}.png", colours.picture(colour, 0))
    command = ["figure", "cat", "fox/b.png", "other", *colours.model("m.onnx"), "-o", "f.svg"]
    records(*command)
    assert re.findall("Wrong[^<]*", Path("f.svg").read_text()) == ["Wrong: it is fox"]
    Path("t.csv").write_text("path,label\nfox/b.png,dog\nother/c.png,cat\n")
    records(*command, "--truth", "t.csv")
    assert re.findall("Wrong[^<]*", Path("f.svg").read_text()) == ["Wrong: it is cat"]
