"""The `labels` check, on labels that are flipped here."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from support import EXAMPLE

from cnnviz_cli.audit.checks.labels import nearest_neighbours, share_found, suspect_labels


def clusters(count, classes, apart):
    """Features around a centre for each class, and the logits of the best possible model."""
    rng = np.random.default_rng(0)
    labels, centres = np.arange(count) % classes, apart * np.eye(classes, 16)
    features = centres[labels] + rng.standard_normal((count, 16))
    return features, features @ centres.T, labels


def named(features, logits, labels):
    near = nearest_neighbours(features, logits, len(labels))
    return suspect_labels(logits, labels, near, len(labels))


@pytest.mark.parametrize("classes", [2, 10])
def test_flipped_labels_are_named_with_their_true_class(classes):
    features, logits, truth = clusters(600, classes, 4)
    flipped = np.random.default_rng(1).permutation(600)[:30]
    labels = truth.copy()
    labels[flipped] = (truth[flipped] + 1) % classes
    found = named(features, logits, labels)
    right = [suspect for suspect in found if suspect.row in flipped]
    assert len(right) >= max(0.8 * 30, 0.8 * len(found))
    assert np.mean([suspect.suggested == truth[suspect.row] for suspect in right]) > 0.9
    assert len(named(features, logits, truth)) <= 2


def test_a_kind_of_picture_that_the_model_gets_wrong_is_not_blamed_on_its_labels():
    features, logits, labels = clusters(600, 2, 5)
    hard = np.flatnonzero(labels == 0)[:30]
    features[hard, 8:] += 3
    logits[hard] = logits[hard, ::-1]
    assert {suspect.row for suspect in named(features, logits, labels)}.isdisjoint(hard)


def test_the_control_tells_a_weak_model_from_a_strong_one():
    shares = []
    for apart in (0.5, 5):
        features, logits, labels = clusters(300, 2, apart)
        shares.append(share_found(logits, labels, nearest_neighbours(features, logits, 300)))
    assert shares[0] < 0.2 < 0.9 < shares[1]


def test_neighbours_are_scikit_learn_s():
    values = np.random.default_rng(0).standard_normal((700, 8))
    values = (values - values.mean(0)) / values.std(0)
    theirs = NearestNeighbors(n_neighbors=10, metric="cosine").fit(values[:600])
    expected = np.vstack([theirs.kneighbors()[1], theirs.kneighbors(values[600:])[1]])
    assert np.mean(nearest_neighbours(values, values, 600) == expected) > 0.999


def check_of(record):
    return next(check for check in record["checks"] if check["name"] == "labels")


@pytest.mark.slow
def test_the_audit_names_a_picture_in_the_wrong_folder(records):
    shutil.copytree(EXAMPLE / "val", "val")
    audit = ["audit", "val", "-m", EXAMPLE / "model.keras"]
    (clean,) = records(*audit)
    assert (check_of(clean)["status"], clean["suspect_labels"]) == ("clear", [])
    shutil.move("val/cat/00.jpg", "val/coffee/moved.jpg")
    (record,) = records(*audit)
    (suspect,) = record["suspect_labels"]
    assert suspect["image"] == "val/coffee/moved.jpg"
    assert (suspect["truth"]["label"], suspect["suggested"]["label"]) == ("coffee", "cat")
    assert check_of(record)["status"] == "caution"


@pytest.mark.slow
def test_one_label_of_several_can_be_missing_or_wrong(records):
    """The model says `red` and `green` of a picture where that channel is bright."""
    head = keras.layers.Dense(2, "sigmoid")
    parts = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D(), head]
    model = keras.Sequential([keras.Input((8, 8, 3)), *parts])
    head.set_weights([20 * np.eye(3, 2), np.float32([-10, -10])])
    model.save("model.keras")
    Path("labels.txt").write_text("red\ngreen")
    rng, lines = np.random.default_rng(0), ["path,red,green"]
    for row in range(80):
        truth = [row % 2, row // 2 % 2]
        colour = np.array([*truth, 0]) * 150 + rng.integers(0, 100, (8, 8, 3))
        Image.fromarray(np.uint8(colour)).save(f"{row}.png")
        lines.append(f"{row}.png,{truth[0] ^ (row == 1)},{truth[1] ^ (row == 4)}")
    Path("truth.csv").write_text("\n".join(lines))
    (record,) = records(
        "audit", ".", "-m", "model.keras", "--labels", "labels.txt", "--truth", "truth.csv"
    )
    found = {
        Path(row["image"]).stem: [row[key] and row[key]["label"] for key in ("truth", "suggested")]
        for row in record["suspect_labels"]
    }
    assert found == {"1": [None, "red"], "4": ["green", None]}
