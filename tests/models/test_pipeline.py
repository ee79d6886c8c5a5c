"""`--mean`, `--std`, `--crop` and `--transform`, against torchvision and plain NumPy."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import BOTH, FORMS, PATCHES, SAMPLES, by_index, inside, pixels, stored

import cnnviz_cli as cnnviz
from cnnviz_cli.images.fit import RESIZERS, Framing
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.support.arrays import Size

onnxruntime = pytest.importorskip("onnxruntime")
torch = pytest.importorskip("torch")
steps = pytest.importorskip("torchvision.transforms")

ONNX = FORMS / "stripes.onnx"
UNIT = ["-m", ONNX, "--preprocess", "unit"]
CAT = Image.open(SAMPLES / "chelsea.png").convert("RGB")
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.7, 0.9]
TRIM = """
def trim(picture):
    return picture.crop((50, 0, 146, 96))
"""


def fed(lens, picture):
    """The network's input, with channels first."""
    session = lens.session
    return np.moveaxis(session.model.normalization.apply(session.fitted(picture).pixels), -1, 0)


@given(st.integers(1, 451), st.integers(1, 300), st.integers(8, 40), st.integers(0, 20))
def test_crop_is_torchvisions_resize_and_centre_crop(width, height, side, margin):
    picture, size = CAT.crop((0, 0, width, height)), Size(side, side)
    photo = Framing.of_crop(side / (side + margin), size, "antialiased").apply(picture, size, 3)
    expected = steps.CenterCrop(side)(steps.Resize(side + margin)(picture))
    np.testing.assert_array_equal(photo.pixels, expected)


@given(*[st.integers(1, 300)] * 4, st.sampled_from(["bilinear", "bicubic"]))
def test_pytorchs_resizing_of_bytes_is_repeated_exactly(width, height, across, down, mode):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    batch = torch.from_numpy(noise)[None].permute(0, 3, 1, 2)
    expected = torch.nn.functional.interpolate(batch, (down, across), mode=mode, antialias=True)
    resize = RESIZERS[f"torch-{mode}"]
    found = resize(Image.fromarray(noise), Box(0, 0, width, height), Size(across, down))
    np.testing.assert_array_equal(found, expected[0].permute(1, 2, 0))


def test_crop_knows_which_part_is_seen():
    size = Size(224, 224)
    photo = Framing.of_crop(0.875, size, "antialiased").apply(
        Image.new("RGB", (1024, 512)), size, 3
    )
    assert photo.seen.view == (288, 32, 736, 480)


@pytest.mark.parametrize("model", [ONNX, FORMS / "quantised.tflite"])
def test_crop_and_scaling_feed_any_model_what_torchvision_does(model):
    lens = cnnviz.load(model, mean=MEAN, std=STD, crop=96 / 110)
    theirs = [steps.Resize(110), steps.CenterCrop(96), steps.ToTensor(), steps.Normalize(MEAN, STD)]
    np.testing.assert_allclose(fed(lens, CAT), steps.Compose(theirs)(CAT), atol=1e-5)


def test_mean_and_std_reach_the_network(records):
    (record,) = records("predict", BOTH, "-m", ONNX, "--mean", "[0.1, 0.2, 0.3]", "--std", 2)
    inputs = ((pixels(BOTH) / 255 - MEAN) / 2).astype(np.float32).transpose(2, 0, 1)[None]
    session = onnxruntime.InferenceSession(ONNX)
    ((expected,),) = session.run(None, {session.get_inputs()[0].name: inputs})
    np.testing.assert_allclose(by_index(record), expected, atol=1e-4)


@pytest.mark.parametrize("ending", ["picture", "tensor", "normalised", "preset"])
def test_a_torchvision_pipeline_is_followed_to_its_end(ending):
    from torchvision.models import ResNet18_Weights

    chain = [steps.Resize(110), steps.CenterCrop(96), steps.ToTensor(), steps.Normalize(MEAN, STD)]
    whole = steps.Compose(chain[:3] if ending == "tensor" else chain)
    if ending == "preset":
        whole = ResNet18_Weights.DEFAULT.transforms(crop_size=96, resize_size=110)
    options = {"transform": whole}
    if ending == "picture":
        options = {"transform": steps.Compose(chain[:2]), "mean": MEAN, "std": STD}
    np.testing.assert_allclose(fed(cnnviz.load(ONNX, **options), CAT), whole(CAT), atol=1e-5)


@pytest.mark.parametrize("loader", [[], ["--loader", "keras"]])
def test_maps_are_drawn_on_what_the_transform_returns(records, loader):
    Path("steps.py").write_text(TRIM)
    ImageOps.expand(Image.open(BOTH), (50, 0, 30, 0)).save("framed.png")
    options = [*UNIT, *loader, "--transform", "steps.py:trim", "--class", 1, "--alpha", 0]
    (record,) = records("gradcam", "framed.png", *options)
    assert inside(record["peak"], PATCHES[1])
    np.testing.assert_array_equal(pixels(record["outputs"][0]), pixels(BOTH))


def test_all_four_are_recorded_and_a_change_is_not_skipped(records):
    Path("steps.py").write_text(TRIM)
    options = {"--mean": 0, "--std": 1, "--crop": 0.9, "--transform": "steps.py:trim"}

    def run(changes):
        flags = [word for pair in (options | changes).items() for word in pair]
        return records("gradcam", BOTH, "-m", ONNX, "--skip-existing", *flags)[0]

    settings = stored(run({})["outputs"][0])["settings"]
    assert (settings["mean"], settings["std"], settings["crop"]) == ([0], [1], 0.9)
    assert settings["transform"]["name"] == "steps.py:trim"
    for change in ({"--mean": 0.1}, {"--std": 0.9}, {"--crop": 0.8}):
        assert "skipped" not in run(change)
        run({})
    assert run({})["skipped"]
    Path("steps.py").write_text(TRIM.replace("50", "40"))
    assert "skipped" not in run({})


def test_functions_that_differ_have_different_records_and_can_be_pickled():
    def digest(angle):
        lens = cnnviz.load(ONNX, preprocess="unit", transform=lambda image: image.rotate(angle))
        result = pickle.loads(pickle.dumps(lens.gradcam(BOTH)))
        return stored(result.save("out"))["settings"]["transform"]["digest"]

    assert digest(90) == digest(90) != digest(180)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mean", 0.5], "go together"),
        (["--mean", "123,116,103", "--std", 1], "255"),
        (["--mean", 0, "--std", 0], "above 0"),
        (["--mean", "0.1,0.2", "--std", 1], "one number each, or 3"),
        (["--mean", 0, "--std", 1, "--preprocess", "unit"], "Give one"),
        (["--crop", 224], "between"),
        (["--crop", 0.9, "--fit", "pad"], "disagree"),
        (["--transform", "steps.py"], "steps.py:NAME"),
        (["--transform", "steps.py:trimm"], "Did you mean trim"),
        (["--transform", "steps.py:fails", "--preprocess", "unit"], "ZeroDivisionError"),
        (["--transform", "steps.py:forgets", "--preprocess", "unit"], "returned NoneType"),
        (["--transform", "steps.py:scales", "--preprocess", "unit"], "--mean and --std"),
    ],
)
def test_a_mistake_gets_the_way_out(cli, options, cause):
    faults = "fails = lambda p: 1 / 0\nforgets = lambda p: None\n"
    faults += "import numpy\nscales = lambda p: numpy.asarray(p) / 127.5 - 1\n"
    Path("steps.py").write_text(TRIM + faults)
    assert cli("predict", BOTH, "-m", ONNX, *options).refused(cause)


def test_a_loaders_batch_is_fed_as_it_is_and_the_transform_gives_the_size():
    torch = pytest.importorskip("torch")
    chain = [steps.Resize(40), steps.CenterCrop(32), steps.ToTensor(), steps.Normalize(MEAN, STD)]
    whole = steps.Compose(chain)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 32), torch.nn.Flatten())
    batch = torch.stack([whole(CAT), whole(ImageOps.mirror(CAT))])
    lens = cnnviz.load(module, transform=whole, output="logits")
    found = [result[0].logit for result in (*lens.predict(batch), lens.predict(CAT))]
    np.testing.assert_allclose(found, module(batch[[0, 1, 0]]).amax(1).detach(), atol=1e-4)
    with pytest.raises(cnnviz.ImageError, match="mean= and std="):
        lens.predict(batch * 0.7)
