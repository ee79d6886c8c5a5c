import shutil
from pathlib import Path

import keras
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import BOTH, DATA, HORIZONTAL, STRIPES, VERTICAL, stored

from cnnviz_cli.store.records import png_bytes

NAME = "<img src=x onerror=alert(1)> \"'&.png"
LABEL = "</script><b>down</b>"


def test_filtering_sorting_and_enlarging_by_keyboard(page, records):
    shutil.copy(VERTICAL, NAME)
    Path("labels.txt").write_text(f"across\n{LABEL}\nplain")
    model = keras.models.load_model(STRIPES, compile=False)
    model.layers[-1].kernel.assign(-abs(model.layers[-1].kernel) / 100)
    model.save("negative.keras")
    options = ["-m", STRIPES, "--labels", "labels.txt"]
    scored = records("gradcam", NAME, HORIZONTAL, *options, "--score")
    records("gradcam", BOTH, "-m", "negative.keras")
    records("activations", BOTH, *options, "--layer", "features")
    records("filters", *options, "--steps", 2)
    shutil.copy(BOTH, "cnnviz-out/not-a-result.png")
    (record,) = records("report", "cnnviz-out")
    page.goto(Path(shutil.move(record["outputs"][0], "mailed.html")).absolute().as_uri())
    cards = page.locator("article:visible")
    expect(cards).to_have_count(5)
    expect(page.locator("main b, main script, img[src=x]")).to_have_count(0)

    page.get_by_label("Class").select_option(label=LABEL)
    expect(cards.locator("h2")).to_have_text([NAME])
    page.get_by_label("Class").select_option(label="all")
    page.get_by_label("Search").fill("HORIZONTAL across")
    expect(cards.locator("h2")).to_have_text(["horizontal.png"])
    page.get_by_label("Search").fill("")
    page.get_by_label("Empty maps only").check()
    expect(cards.locator(".flag")).to_have_text(["empty map"])
    page.get_by_label("Empty maps only").uncheck()

    page.get_by_label("Sort").select_option(label="least confident first")
    expect(cards.first).to_contain_text("negative.keras")
    page.get_by_label("Sort").select_option(label="most faithful first")
    scored.sort(key=lambda r: r["faithfulness"]["deletion"] - r["faithfulness"]["insertion"])
    names = [Path(r["image"]).name for r in scored]
    page.get_by_label("Empty maps only").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("dialog h2")).to_have_text(names[0])
    assert page.locator("dialog img").bounding_box()["height"] > 400
    page.keyboard.press("ArrowRight")
    expect(page.locator("dialog h2")).to_have_text(names[1])
    page.keyboard.press("Escape")
    expect(cards.nth(1).locator("button")).to_be_focused()
    assert "gradient" in cards.first.locator(".key i").get_attribute("style")
    page.wait_for_function("() => !history.state")
    page.keyboard.press("Enter")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    page.goto("data:text/plain,elsewhere")
    page.go_back()
    expect(cards.first).to_contain_text(names[0])


def test_a_thousand_results(page, records):
    (path,) = records("gradcam", BOTH, "-m", STRIPES)[0]["outputs"]
    picture, record = Image.open(path), stored(path)
    for number in range(999):
        Path(f"cnnviz-out/{number}.png").write_bytes(
            png_bytes(picture, {**record, "image": f"photo-{number:03}"})
        )
    page.goto(Path(records("report", "cnnviz-out")[0]["outputs"][0]).absolute().as_uri())
    expect(page.locator("#count")).to_have_text("1000 of 1000")
    page.get_by_label("Search").fill("photo-99")
    expect(page.locator("article:visible")).to_have_count(9)


@pytest.mark.parametrize("name", ["x.pdf", "x.PNG", "x.md"])
def test_a_report_takes_no_other_formats_name(cli, name):
    assert cli("report", DATA / "schema-1", "--out", name).refused("HTML", "x.html")
    assert not Path(name).exists()


def test_a_report_shows_what_check_drew(page, cli, records):
    shutil.copy(HORIZONTAL, "a.png")
    records("gradcam", "a.png", "-m", STRIPES, "-o", "baseline")
    shutil.copy(VERTICAL, "a.png")
    assert cli("check", "a.png", "-m", STRIPES, "--baseline", "baseline").code == 1
    page.goto(Path(records("report", "cnnviz-out")[0]["outputs"][0]).absolute().as_uri())
    expect(page.locator("article .flag")).to_have_text(["failed"])
    expect(page.locator("article")).to_contain_text("The top class changed")


def test_a_report_replaces_only_a_report(cli, records):
    assert cli("report", ".").refused("holds no picture")
    records("gradcam", BOTH, "-m", STRIPES)
    assert records("report", "cnnviz-out") == records("report", "cnnviz-out")
    Path("mine.html").write_text("mine")
    assert cli("report", "cnnviz-out", "--out", "mine.html").refused("did not write it")
    assert Path("mine.html").read_text() == "mine"
