"""Each method against numbers worked out by hand, and one contract that all must keep."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image, ImageFilter
from support import BOTH, HORIZONTAL, PATCHES, STRIPES, inside, pixels

from cnnviz_cli.explain import cams, faithfulness, perturbation
from cnnviz_cli.explain.explain import Heatmap, explain
from cnnviz_cli.explain.gradients import attributions
from cnnviz_cli.explain.methods import METHODS
from cnnviz_cli.explain.question import Question, Subject, summed
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.normalization import NORMALIZATIONS
from cnnviz_cli.models.predictions import top_indices
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.runtime.probe import Pass
from cnnviz_cli.support.arrays import blurred

# One row of two cells, with two channels.
ACTIVATION = np.array([[[1.0, 4.0], [3.0, 0.0]]])
GRADIENT = np.array([[[2.0, -1.0], [1.0, 0.5]]])


def question(
    image=None, logit=None, activation=ACTIVATION, gradient=GRADIENT, kind="multilabel", **options
):
    """A made-up network with one output, `logit(image)`."""
    layer = LayerInfo(
        "layer", "Conv2D", activation.shape, "convolution", 3, Placement(), cuts=("head",)
    )
    probe = SimpleNamespace(
        forward=lambda pixels, layers: Pass(pixels, layers, [activation], np.zeros(1), np.zeros(1)),
        focus=None,
        task=SimpleNamespace(focus=lambda raw, target: None),
        layer_gradients=lambda *_: [gradient],
        logits=lambda batch, layers: np.array([[logit(one)] for one in batch]),
        model=SimpleNamespace(
            head=Head("head", kind, 1, bypassed=True),
            normalization=NORMALIZATIONS["raw"],
            takes_values=False,
        ),
    )
    probe.model.description = SimpleNamespace(
        layer=None, layers=[layer], calls=["layer gradient"], rank=2
    )
    subject = Subject(probe, np.zeros((1, 2, 1)) if image is None else image, [layer])
    return Question(subject, Target(0), **options)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (cams.gradcam, [1.5 - 4 * 0.25, 3 * 1.5]),
        (cams.hirescam, [2 - 4, 3]),
        (cams.layercam, [2, 3]),
        (cams.xgradcam, [5 / 4 - 4, 3 * 5 / 4]),
        # ΣA is 4 in both. In the first α = 4/(8+32) and 1/(2+4), or 3/8 and 5/8 of their sum, so
        # w = 3/8 × 2 + 5/8 × 1. In the second only the cell where G = 0.5 counts.
        (cams.gradcam_plus_plus, [11 / 8 + 4 * 0.5, 3 * 11 / 8]),
    ],
)
def test_gradient_cams_by_hand(method, expected):
    np.testing.assert_allclose(method(question()), [expected])


def test_gradcam_plus_plus_has_no_epsilon_to_swamp_small_gradients():
    small = cams.gradcam_plus_plus(question(gradient=GRADIENT * 1e-9))
    np.testing.assert_allclose(small, [[(1.5 + 4 * 0.5) * 1e-9, 3 * 1.5e-9]], rtol=1e-6)


def test_scorecam_by_hand():
    # Channel 0 uncovers the right pixel (logit ln 3) and channel 1 the left (ln 1): p = ¾ and ½.
    image = np.array([[[1.0], [3.0]]])
    arguments = (image, lambda one: np.log(one.sum()))
    np.testing.assert_allclose(perturbation.scorecam(question(*arguments)), [[0.75 + 2, 2.25]])
    stronger = question(*arguments, activation=ACTIVATION * [1, 2], scorecam_channels=1)
    np.testing.assert_allclose(perturbation.scorecam(stronger), [[4, 0]])
    values = question(image, lambda one: 10 + one.sum(), kind="values")  # rises of 3 and 1
    np.testing.assert_allclose(perturbation.scorecam(values), [[3 + 4, 9]])


def test_branches_add_up_by_area():
    # One cell of 8 over the whole input, and two of 1 and 3 over its left half, mirrored.
    maps = [np.array([[8.0]]), np.array([[1.0, 3.0]])]
    places = [Placement(), Placement((-0.5, 0, 0.5, 0, 1, 0), Box(0, 0, 0.5, 1))]
    layers = [SimpleNamespace(placement=place) for place in places]
    subject = SimpleNamespace(forward=SimpleNamespace(layers=layers), size=(8, 8))
    subject.over = lambda target: subject
    total, placement = summed(lambda asked: maps[asked.branch], Question(subject, Target(0)))
    np.testing.assert_allclose(total / 4, [[2 + 3, 2 + 1, 2, 2]], rtol=1e-6)
    assert placement == Placement()


def test_blurring_is_pillow_s():
    picture = np.array(pixels(BOTH))
    expected = np.asarray(Image.fromarray(picture).filter(ImageFilter.GaussianBlur(4)))
    assert np.abs(blurred(np.float32(picture), 4) - expected).mean() < 0.5


def test_occlusion_by_hand():
    # The logit is the pixel in the corner. One 3×3 window hides it, and it falls by 100.
    heat = perturbation.occlusion(question(np.full((12, 12, 1), 227.5), lambda one: one[0, 0, 0]))
    expected = np.zeros((12, 12))
    expected[:3, :3] = 100 / np.outer([1, 2, 3], [1, 2, 3])  # the windows over each cell
    np.testing.assert_allclose(heat, expected)


def test_faithfulness_by_hand():
    image = np.zeros((10, 10, 1), np.float32)
    image[:2] = 255
    # Certain while the second row is sharp, and certainly not once it is blurred.
    asked = question(image, lambda one: 50 if one[1].min() > 254.9 else -50)
    top_down = np.linspace(1, 0, 10, dtype=np.float32)[:, None].repeat(10, 1)
    assert faithfulness.map_curves(asked, Heatmap(top_down)).areas == (0.85, 0.15)
    assert faithfulness.map_curves(asked, Heatmap(top_down[::-1])).areas == (0.15, 0.85)
    centred = question(image, lambda one: 50 if one[1, 0, 0] > 254.9 else -50)
    assert faithfulness.centre_curves(centred).areas == (0.05, 0.85)  # tied for the last 4 to 12


def test_faithfulness_does_not_depend_on_the_order_of_tied_pixels():
    image = np.random.default_rng(0).uniform(0, 255, (20, 20, 1)).astype(np.float32)
    image[:5] = 255 * (np.arange(20) % 2)[:, None]
    heat = np.zeros((20, 20), np.float32)
    heat[8:12, 8:12] = 1

    def areas(turn):
        asked = question(turn(image), lambda one: (turn(one)[:5].std() - 90) / 10)
        return faithfulness.map_curves(asked, Heatmap(turn(heat))).areas

    assert areas(lambda x: x) == areas(lambda x: x[::-1])


def test_no_positive_evidence_is_empty():
    heatmap = explain(question(gradient=-np.abs(GRADIENT)))
    assert heatmap.empty
    assert heatmap.summary.tolist() == [[0, 0]]


@pytest.mark.parametrize("start", ["blur", "black"])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_integrated_gradients_sum_to_the_rise_in_the_logit(index, start):
    model = keras.models.load_model(STRIPES, compile=False)
    model.layers[-1].activation = keras.activations.linear
    image = np.float32(pixels(BOTH))
    soft = np.float32(Image.open(BOTH).filter(ImageFilter.GaussianBlur(96 / 14)))
    first, whole = model(np.stack([soft * (start == "blur"), image])).numpy()[:, index]
    subject = Subject(open_probe(STRIPES), image, [])
    total = attributions(Question(subject, Target(index), integrate_from=start)).sum()
    assert total == pytest.approx(whole - first, rel=0.06)


def test_refined_is_seeded(records):
    first, second = (records("gradcam", BOTH, "-m", STRIPES, "--method", "refined") for _ in "ab")
    assert first == second


def test_integrated_gradients_that_do_not_add_up_say_so(cli):
    # Rounding raises the logit in jumps that no gradient sees.
    image = keras.Input((4, 4, 3))
    maps = layers.Conv2D(1, 1, kernel_initializer="ones")(image / 255)
    pooled = layers.GlobalAveragePooling2D()(maps + keras.ops.round(maps))
    keras.Model(image, layers.Dense(2, kernel_initializer="ones")(pooled)).save("model.keras")
    Image.new("RGB", (4, 4), "white").save("white.png")
    result = cli(
        "gradcam",
        "white.png",
        "-m",
        "model.keras",
        "--method",
        "integrated-gradients",
        "--json",
        "--integrate-from",
        "black",
    )
    notice = result.records[0]["notices"][-1]
    assert "After 512 steps, the integrated gradients sum to 3, but the logit rises by 6" in notice
    assert notice in result.err


def test_guided_backpropagation_by_hand():
    # The logit is 2 relu(x) − 3 relu(x): the true gradient is −1, and only the 2 is guided back.
    model = keras.Sequential(
        [
            keras.Input((2, 2, 1)),
            layers.Conv2D(2, 1, activation="relu"),
            layers.Flatten(),
            layers.Dense(2),
        ]
    )
    model.set_weights(
        [np.ones((1, 1, 1, 2)), np.zeros(2), np.tile([[2.0, 0], [-3, 0]], (4, 1)), np.zeros(2)]
    )
    model.save("model.keras")
    probe = open_probe("model.keras", preprocess="raw")
    image = np.float32([1, 1, 1, 0]).reshape(1, 2, 2, 1)
    for gates, expected in (("true", [-1, -1, -1, 0]), ("guided", [2, 2, 2, 0])):
        assert (
            probe.pixel_gradient(image, [Target(0)], gates).at_pixels.ravel().tolist() == expected
        )


@pytest.fixture(scope="module")
def scrambled(tmp_path_factory):
    model = keras.models.load_model(STRIPES, compile=False)
    kernel, rng, folder = (
        model.layers[-1].kernel,
        np.random.default_rng(0),
        tmp_path_factory.mktemp("heads"),
    )
    for number in range(4):
        kernel.assign(rng.normal(0, kernel.numpy().std(), kernel.shape))
        model.save(folder / f"{number}.keras")
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=pytest.mark.slow if "pixel gradient" in method.needs else ())
        for name, method in METHODS.items()
        if {"attention", "boxes"}.isdisjoint(method.needs)
    ],
)
def test_heat_is_on_the_patch_and_depends_on_the_head(records, scrambled, method):
    picture = np.array(pixels(BOTH))
    picture[54:90, 52:88] = picture[54:90, 4:40]  # leaves only the horizontal patch
    Image.fromarray(picture).save("one.png")
    arguments = ["gradcam", "--class", 0, "--method", method]
    (record,) = records(*arguments, "one.png", "-m", STRIPES, "--save", "npy")
    assert inside(record["peak"], PATCHES[0])
    heat = np.asarray(Image.fromarray(np.load(record["outputs"][0])).resize((96, 96)))
    assert heat[6:42, 8:44].sum() > 0.6 * heat.sum()  # a seventh of the picture
    assert max(np.shape(record["heatmap"])) <= 32
    # Both patches and several heads, since a random head may by chance like the same patch.
    trained, *random = (
        records(*arguments, BOTH, "-m", model)[0]["heatmap"] for model in (STRIPES, *scrambled)
    )
    assert np.abs(np.subtract(trained, random)).max(axis=(1, 2)).mean() > 0.2


def test_guided_is_refused_without_a_relu(cli):
    body = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(2, 3, activation="tanh"),
        layers.Flatten(),
        layers.Dense(2),
    ]
    keras.Sequential([keras.Input((8, 8, 3)), *body]).save("model.keras")
    assert cli("gradcam", BOTH, "-m", "model.keras", "--method", "guided").refused("no ReLU")


def test_several_methods_make_a_panel_and_scores_a_verdict(cli):
    arguments = [
        "gradcam",
        HORIZONTAL,
        "-m",
        STRIPES,
        "--method",
        "gradcam",
        "--method",
        "occlusion",
        "--score",
    ]
    first, second = cli(*arguments, "--json").records
    assert first["outputs"][1] == second["outputs"][1]
    assert first["outputs"][0] != second["outputs"][0]
    scores = first["faithfulness"]
    assert list(scores) == ["insertion", "deletion", "centre_insertion", "centre_deletion"]
    assert scores["insertion"] > scores["deletion"]
    assert "the centre" in cli(*arguments).out


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30), st.integers(1, 40))
def test_the_top_classes_are_those_of_a_full_stable_sort(logits, count):
    ranked = sorted(range(len(logits)), key=lambda index: -logits[index])
    assert top_indices(np.float32(logits), count) == ranked[:count]
