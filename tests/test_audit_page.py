import shutil
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from playwright.sync_api import expect
from support import EXAMPLE

NAME = "<img src=x onerror=alert(1)> \"'&.jpg"
LABEL = "<!--<script><b>cat"


def fits(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_page_by_mouse_and_keyboard_wide_and_narrow(page, records):
    shutil.copytree(EXAMPLE / "val", "val")
    shutil.move("val/cat", f"val/{LABEL}")
    shutil.move("val/coffee/00.jpg", f"val/{LABEL}/{NAME}")
    (record,) = records("audit", "val", "-m", EXAMPLE / "model.keras")
    page.goto(Path(shutil.move(record["outputs"][0], "mailed.html")).absolute().as_uri())
    expect(page.locator(".checks li").first).to_contain_text(f"{LABEL} relies on a mark")
    expect(page.locator("#mistakes figcaption").first).to_contain_text(NAME)
    assert page.evaluate("[...document.links].every((a) => document.querySelector(a.hash))")
    assert page.evaluate(
        "Promise.all([...document.querySelectorAll('main img')].map((i) => i.decode()))"
    )
    dialog, cells = page.locator("#group"), page.locator(".matrix button")
    expect(cells).to_have_text(["40", "1", "39"])
    for width in (1280, 360):
        assert fits(page, width)
        cells.nth(1).click()
        expect(dialog.locator("h2")).to_have_text(f"{LABEL} called coffee: 1 picture")
        expect(dialog.locator("figure")).to_contain_text([NAME])
        page.mouse.click(2, 2)
        expect(dialog).to_be_hidden()
    cells.first.focus()
    for key in ("ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(dialog.locator("img")).to_have_count(39)
    page.keyboard.press("Escape")
    expect(cells.nth(2)).to_be_focused()


def test_a_thousand_classes_stay_readable(page, records):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 127.5, -1), keras.layers.Conv2D(4, 3)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(1000, "softmax")]
    keras.Sequential([keras.Input((8, 8, 3)), *layers]).save("many.keras")
    for number, values in enumerate(np.random.default_rng(0).integers(256, size=(1000, 8, 8, 3))):
        Path(f"val/c{number:03}").mkdir(parents=True)
        Image.fromarray(values.astype(np.uint8)).save(f"val/c{number:03}/a.png")
    (record,) = records("audit", "val", "-m", "many.keras")
    assert any("not ruled out" in finding for finding in record["findings"])
    page.goto(Path(record["outputs"][0]).absolute().as_uri())
    assert page.locator(".matrix thead th").count() <= 17
    assert fits(page, 1280)
    assert fits(page, 360)
    page.get_by_label("Find a class").fill("C987")
    page.locator("#class-table tbody tr:visible button").click()
    expect(page.locator("#group")).to_contain_text("c987/a.png")
