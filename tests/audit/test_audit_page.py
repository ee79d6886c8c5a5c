"""The audit's page in Chromium: by mouse and keyboard, on a phone, and in print."""

import shutil
from pathlib import Path

import colours
import numpy as np
import pytest
from playwright.sync_api import expect
from support import EXAMPLE

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)> \"'&.jpg"
LABEL = "<!--<script><b>cat"
A4 = 718  # pixels between its margins
STICKING_OUT = """[...document.querySelectorAll("main, main *")].filter((e) =>
    !e.closest("svg") && e.offsetParent && (e.getBoundingClientRect().right > innerWidth + 1
    || (e.matches(".scroll, td, th, button") && e.scrollWidth > e.clientWidth + 2))
).map((e) => e.outerHTML.slice(0, 80))"""


def assert_fits(page):
    for width, media in ((A4, "print"), (390, "screen"), (1280, "screen")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(media=media)
        assert page.evaluate(STICKING_OUT) == [], (width, media)


def opened(page, record):
    page.goto(Path(shutil.move(record["outputs"][0], "mailed.html")).absolute().as_uri())


def test_the_verdict_comes_first_and_every_picture_opens(page, records):
    shutil.copytree(EXAMPLE / "val", "val")
    shutil.move("val/cat", f"val/{LABEL}")
    shutil.move("val/coffee/00.jpg", f"val/{LABEL}/{NAME}")
    model = EXAMPLE / "model.keras"
    opened(page, records("audit", "val", "-m", model, "--against", model)[0])
    expect(page.locator(".verdict")).to_contain_text("Do not ship")
    expect(page.locator(".checks li.problem", has_text="marks")).to_contain_text(f"{LABEL} relies")
    statuses = page.locator(".checks li").evaluate_all("(all) => all.map((li) => li.className)")
    assert statuses == sorted(statuses, key=["problem", "caution", "not_run", "clear"].index)
    assert page.locator("section").nth(1).get_attribute("id") == "against"
    expect(page.locator("#mistakes figcaption").first).to_contain_text(NAME)
    assert page.evaluate("[...document.links].every((a) => document.querySelector(a.hash))")
    assert page.evaluate(
        "Promise.all([...document.querySelectorAll('main img')].map((i) => i.decode()))"
    )
    assert_fits(page)
    bar = page.locator(".bar i").first
    assert bar.evaluate("(bar) => getComputedStyle(bar).printColorAdjust") == "exact"

    group, large, cells = (
        page.locator("#group"),
        page.locator("#large"),
        page.locator(".matrix button"),
    )
    expect(cells).to_have_text(["40", "1", "39"])
    cells.nth(1).click()
    expect(group.locator("h2")).to_have_text(f"{LABEL} called coffee: 1 picture")
    page.mouse.click(2, 2)
    expect(group).to_be_hidden()
    cells.first.focus()
    place = page.evaluate("scrollY")
    for key in ("ArrowRight", "ArrowDown", "Enter", "Tab", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    assert large.locator("img").bounding_box()["height"] > 400
    page.keyboard.press("Escape")
    expect(group.locator(".zoom").nth(1)).to_be_focused()
    page.wait_for_function("() => history.state?.dialogs === 1")
    page.go_back()
    expect(group).to_be_hidden()
    expect(cells.nth(2)).to_be_focused()
    assert abs(page.evaluate("scrollY") - place) < 100


def test_many_classes_with_long_names_stay_readable(page, records):
    random, names = np.random.default_rng(0), [f"Solanum_tuberosum_var_{n:03}" for n in range(140)]
    directions = random.normal(size=(3, 140))
    options = colours.model("m.onnx", 50 * directions / np.linalg.norm(directions, axis=0), side=8)
    Path("labels.txt").write_text("\n".join(names))
    for name in names:
        colours.save(
            f"val/{name}/a.png", colours.picture(tuple(random.integers(256, size=3)), 0, 8)
        )
    (record,) = records("audit", "val", *options)
    assert not any("weakest class" in finding for finding in record["findings"])
    opened(page, record)
    expect(page.locator("#concepts .lead")).to_contain_text("48 of the 140 classes")
    assert page.locator(".matrix thead th").count() <= 17
    assert_fits(page)

    cells, reached = page.locator(".matrix button"), set()
    cells.first.focus()
    for _ in range(16):
        page.keyboard.press("ArrowDown")
        reached.add(page.evaluate("document.activeElement.closest('tr').rowIndex"))
    assert max(reached) == cells.last.evaluate("(cell) => cell.closest('tr').rowIndex")

    page.get_by_label("Find a class").fill("VAR_087")
    page.locator("#class-table tbody tr:visible button").click()
    expect(page.locator("#group")).to_contain_text("var_087/a.png")
    page.go_back()
    expect(page.locator("#group")).to_be_hidden()
    page.goto("data:text/plain,elsewhere")
    page.go_back()
    expect(page.get_by_label("Find a class")).to_have_value("VAR_087")
    expect(page.locator("#class-table tbody tr:visible")).to_have_count(1)


def test_closing_a_picture_keeps_the_place_and_pairs_stay_together(page, records):
    colours.folders("data/train", 4)
    shutil.copytree("data/train", "data/val")
    colours.folder("data/val/cat", "dog", 2, start=10)
    shutil.copy("data/val/cat/10.png", "data/val/cat/copy.png")
    opened(page, records("audit", "data", *colours.model("m.onnx"))[0])
    expect(page.locator("#mistakes .card")).to_have_count(2)
    for width in (390, 600, 768, 900, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        tops = page.locator(".pairs figure").evaluate_all("(all) => all.map((x) => x.offsetTop)")
        assert (len(tops), tops[::2]) == (24, tops[1::2])
        assert page.evaluate("(nav = document.querySelector('nav')).scrollWidth <= nav.clientWidth")
    page.locator("nav a", has_text="Evidence").click()
    zoom = page.locator("#mistakes .zoom").nth(1)
    zoom.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    zoom.click()
    expect(page.locator("#large .name")).to_contain_text("val/cat/")
    expect(page.locator("#large .key")).to_be_visible()
    page.keyboard.press("Escape")
    page.wait_for_function("!history.state")
    page.wait_for_timeout(100)
    expect(zoom).to_be_focused()
    assert page.evaluate("scrollY") == place
