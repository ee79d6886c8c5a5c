"""The search itself, against judges whose shortcuts are known because they are written here."""

from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES
from threadpoolctl import threadpool_limits

from cnnviz_cli.audit.marks.regions import ClassSample, bounds
from cnnviz_cli.audit.marks.search import find_shortcuts

SIDE, COUNT = 64, 40
MAGENTA = (255, 0, 255)
LETTERS = np.kron(np.random.default_rng(1).random((6, 12)) < 0.5, np.ones((2, 2), bool))


@pytest.fixture(autouse=True)
def _one_thread():
    with threadpool_limits(1, "blas"):
        yield


@cache
def photo(name):
    return Image.open(SAMPLES / f"{name}.png").convert("RGB")


def crops(random):
    pictures = []
    for _ in range(COUNT):
        whole, side = photo(random.choice(["chelsea", "coffee"])), random.uniform(90, 280)
        left, top = (random.uniform(0, length - side) for length in whole.size)
        crop = whole.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        pictures.append(np.rot90(np.array(crop), random.integers(4)).copy())
    return pictures


def mask_of(kind, random):
    mask = np.zeros((SIDE, SIDE), bool)
    y, x = random.integers(2, 38, 2) if kind in ("sticker", "moving watermark") else (26, 20)
    if kind == "border":
        mask[:] = True
        mask[3:-3, 3:-3] = False
    elif kind == "stamp":
        mask[52:62, 52:62] = True
    elif kind == "sticker":
        mask[y : y + 10, x : x + 10] = True
    else:
        mask[y : y + 12, x : x + 24] = LETTERS
    return mask


def sees_magenta(pictures):
    return np.array([(one[..., 2] - one[..., 1] > 70).sum() - 30.5 for one in pictures])


def search(kind, judge=sees_magenta, share=1.0, backgrounds=crops):
    random = np.random.default_rng(0)
    members, others = backgrounds(random), backgrounds(random)
    masks = [mask_of(kind, random) & (random.random() < share) for _ in members]
    opacity = 0.6 if "watermark" in kind else 1
    for picture, mask in zip(members, masks, strict=True):
        picture[mask] = opacity * np.array(MAGENTA) + (1 - opacity) * picture[mask]
    first, held_out = (
        ClassSample(members[::2], others[::2]),
        ClassSample(members[1::2], others[1::2]),
    )
    heat = np.array(masks[::2], np.float32)
    return find_shortcuts(first, heat, held_out, judge), masks[1::2]


@pytest.mark.parametrize(
    ("kind", "share", "where"),
    [
        ("stamp", 1, "at the bottom right"),
        ("stamp", 0.6, "at the bottom right"),
        ("sticker", 0.7, "at no fixed place"),
        ("border", 1, "around the border"),
        ("watermark", 1, "at the centre"),
        ("moving watermark", 1, "at no fixed place"),
    ],
)
def test_a_mark_that_decides_is_found_in_its_place(kind, share, where):
    (found,), masks = search(kind, share=share)
    assert found.where == where
    for member, region in found.regions.items():
        beyond = np.subtract(bounds(region), bounds(masks[member])) * [-1, -1, 1, 1]
        assert beyond.max() <= 5
        assert beyond.min() >= 0
    carriers = np.mean([mask.any() for mask in masks])
    assert found.pasted.shares == {"before": 0, "after": 1, "control": 0}
    assert found.erased.shares["before"] == found.erased.shares["control"] == carriers
    assert found.erased.shares["after"] <= 0.15


@pytest.mark.parametrize("kind", ["stamp", "sticker"])
def test_a_mark_that_the_model_ignores_is_no_shortcut(kind):
    def sees_the_centre(pictures):
        return np.array([one[20:44, 20:44].mean() - 110 for one in pictures])

    assert search(kind, sees_the_centre)[0] == []


def test_the_only_thing_in_a_picture_is_its_subject():
    def noise(random):
        return list(random.integers(100, 150, (COUNT, SIDE, SIDE, 3), np.uint8))

    assert search("sticker", backgrounds=noise)[0] == []


def test_a_colour_all_over_is_no_shortcut_though_any_patch_of_it_decides():
    random = np.random.default_rng(0)
    members = [(one * [1, 0.2, 0.2] + [0, 0, 150]).astype(np.uint8) for one in crops(random)]
    others = crops(random)
    heat = np.zeros((COUNT // 2, SIDE, SIDE), np.float32)
    heat[:, :10, :10] = 1
    halves = [ClassSample(members[half::2], others[half::2]) for half in (0, 1)]
    assert find_shortcuts(halves[0], heat, halves[1], sees_magenta) == []
