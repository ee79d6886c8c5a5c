"""Each --loader against the pipeline that it stands for."""

import shutil
from pathlib import Path

import cv2
import h5py
import keras
import numpy as np
import pytest
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from support import BOTH, MODELS, PATCHES, SAMPLES, STRIPES, imported_by, inside, pixels, stored

from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.fit import fit_photo
from cnnviz_cli.images.geometry import peak
from cnnviz_cli.images.loaders import PIPELINES, load_photo
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.arrays import Size

PHOTO = Image.open(SAMPLES / "coffee.png").convert("RGB").resize((151, 98))
SIZE = Size(48, 40)
sizes = st.builds(Size, st.integers(1, 70), st.integers(1, 70))


def loaded(path, size, channels, fit, loader, value_range):
    def fitted(picture):
        return fit_photo(picture, size, channels, fit, PIPELINES[loader].resampling)

    return load_photo(path, channels, loader, value_range, fitted)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def half_clear(path):
    picture = PHOTO.copy()
    picture.putalpha(Image.linear_gradient("L").resize(PHOTO.size))
    picture.save(path)


def in_srgb(path):
    chunks = PngInfo()
    chunks.add(b"sRGB", b"\0")
    PHOTO.save(path, pnginfo=chunks)


def deep(scale):
    return Image.fromarray(np.uint16(PHOTO.convert("L")) * scale)


PICTURES = {
    "plain.jpg": PHOTO.save,
    "full-chroma.jpg": lambda p: PHOTO.save(p, subsampling=0, progressive=True),
    "sideways.jpg": lambda p: PHOTO.save(p, exif=exif(6)),
    "grey.jpg": PHOTO.convert("L").save,
    "plain.png": PHOTO.save,
    "sideways.png": lambda p: PHOTO.save(p, exif=exif(8)),
    "srgb.png": in_srgb,
    "clear.png": half_clear,
    "palette.png": lambda p: PHOTO.quantize().save(p, transparency=3),
    "deep.png": deep(257).save,
    "twelve-bits.png": deep(16).save,
}


def from_directory(path, grey, **options):
    Path("data").mkdir()
    shutil.copy(path, "data")
    mode = "grayscale" if grey else "rgb"
    batches = keras.utils.image_dataset_from_directory(
        "data", None, color_mode=mode, image_size=SIZE[::-1], verbose=False, **options
    )
    return next(iter(batches))[0]


def load_img(path, grey, **options):
    mode = "grayscale" if grey else "rgb"
    picture = keras.utils.load_img(path, color_mode=mode, target_size=SIZE[::-1], **options)
    return keras.utils.img_to_array(picture)


def opencv(path, grey):
    read = cv2.imread(path, cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR)
    return np.atleast_3d(cv2.resize(read, SIZE))[..., ::-1]  # the recipe makes it BGR again


def teachable_machine(path, grey=False, size=SIZE):
    picture = Image.open(path).convert("L" if grey else "RGB")
    return np.asarray(ImageOps.fit(picture, size, Image.Resampling.LANCZOS))


def torchvision(path, grey):
    vision = pytest.importorskip("torchvision")
    picture = Image.open(path).convert("L") if grey else vision.datasets.folder.pil_loader(path)
    return np.asarray(vision.transforms.Resize(SIZE[::-1])(picture))


REAL = {
    "torchvision": torchvision,
    "keras": from_directory,
    "load_img": load_img,
    "opencv": opencv,
    "teachable-machine": teachable_machine,
}


@pytest.mark.parametrize("grey", [False, True], ids=["colour", "grey"])
@pytest.mark.parametrize(
    ("loader", "name"),
    [
        (loader, name)
        for loader in REAL
        for name in PICTURES
        if loader != "teachable-machine" or name not in ("deep.png", "twelve-bits.png")
    ],
)
def test_a_loader_gives_the_pixels_of_its_pipeline(loader, name, grey):
    PICTURES[name](name)
    fit = "crop" if loader == "teachable-machine" else "stretch"
    photo = loaded(Path(name), SIZE, 1 if grey else 3, fit, loader, None)
    np.testing.assert_allclose(photo.pixels, np.atleast_3d(REAL[loader](name, grey)), atol=0.01)
    assert photo.size == ImageOps.exif_transpose(Image.open(name)).size


@pytest.mark.parametrize(
    ("loader", "fit", "option"),
    [
        ("keras", "crop", "crop_to_aspect_ratio"),
        ("keras", "pad", "pad_to_aspect_ratio"),
        ("load_img", "crop", "keep_aspect_ratio"),
    ],
)
def test_fit_is_the_pipeline_s_own_option(loader, fit, option):
    PICTURES["sideways.jpg"]("a.jpg")
    photo = loaded(Path("a.jpg"), SIZE, 3, fit, loader, None)
    np.testing.assert_allclose(
        photo.pixels, REAL[loader]("a.jpg", False, **{option: True}), atol=0.01
    )


@given(sizes, sizes)
def test_resizing_matches_at_any_size(source, target):
    rows = np.random.default_rng(0).integers(0, 256, (source.height, source.width, 3), np.uint8)
    picture = Image.fromarray(rows)
    found = fit_photo(picture, target, 3, "stretch", "opencv").pixels
    # OpenCV's own code for some processors rounds the other way.
    np.testing.assert_allclose(found, cv2.resize(rows, target), atol=1)
    found = fit_photo(picture, target, 3, "crop", "lanczos").pixels
    np.testing.assert_array_equal(found, ImageOps.fit(picture, target, Image.Resampling.LANCZOS))


@pytest.mark.parametrize("loader", REAL)
def test_a_range_is_obeyed_by_any_loader(loader):
    deep(16).save("a.png")
    photo = loaded(Path("a.png"), Size(*PHOTO.size), 1, "stretch", loader, ValueRange(0, 4080))
    np.testing.assert_array_equal(photo.pixels[..., 0], PHOTO.convert("L"))


@pytest.mark.parametrize("loader", ["keras", "opencv"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_spot_maps_back_to_the_upright_picture(orientation, fit, loader):
    picture = Image.new("RGB", (31, 20))
    picture.putpixel((8, 3), (255, 255, 255))
    for name in ("a.png", "a.tif"):
        picture.save(name, exif=exif(orientation))
        upright = np.asarray(ImageOps.exif_transpose(Image.open(name)))
        y, x, _ = np.argwhere(upright)[0]
        photo = loaded(Path(name), Size(200, 190), 3, fit, loader, None)
        np.testing.assert_array_equal(photo.picture, upright)
        assert peak(photo.pixels[..., 0], photo.seen, photo.size) == (x, y)


def test_heat_lands_upright_where_the_model_saw_the_picture_sideways(records):
    Image.open(BOTH).transpose(Image.Transpose.ROTATE_90).save("a.png", exif=exif(6))
    options = ["-m", STRIPES, "--loader", "keras", "--save", "heatmap", "--colormap", "gray"]
    # On their side, the horizontal stripes are what the model calls vertical.
    (record,) = records("gradcam", "a.png", "--class", 1, *options)
    assert inside(record["peak"], PATCHES[0])
    y, x = np.unravel_index(pixels(record["outputs"][0])[..., 0].argmax(), (96, 96))
    assert inside({"x": x, "y": y}, PATCHES[0])


def test_opencv_s_order_of_channels_comes_before_the_scaling():
    PHOTO.save("a.png")
    probe = open_probe(STRIPES, loader="opencv", preprocess="imagenet", runtime="tensorflow")
    fed = probe.model.normalization.apply(Session(probe).read(Path("a.png")).pixels)
    read = cv2.resize(cv2.imread("a.png"), (96, 96)) / 255
    np.testing.assert_allclose(
        fed, (read - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), atol=0.02
    )


def test_a_baseline_needs_its_own_loader(cli, records):
    records("gradcam", BOTH, "-m", STRIPES, "--loader", "load_img", "-o", "baseline")
    arguments = ["check", BOTH, "-m", STRIPES, "--baseline", "baseline"]
    assert cli(*arguments, "--loader", "load_img").code == 0
    assert cli(*arguments).refused("made with --loader load_img")


def test_the_loader_is_a_stored_setting(records):
    arguments = ["gradcam", BOTH, "-m", STRIPES, "--skip-existing"]
    records(*arguments)
    (record,) = records(*arguments, "--loader", "opencv")
    assert not record.get("skipped")
    assert stored(record["outputs"][0])["settings"]["loader"] == "opencv"


def test_a_repeat_call_reads_as_keras_does_without_importing_it(records):
    PHOTO.save("a.jpg")
    arguments = ["predict", "a.jpg", "-m", STRIPES, "--loader", "keras"]
    records(*arguments)
    modules, code = imported_by(*arguments)
    assert code == 0
    assert not modules & {"tensorflow", "keras", "cv2"}


def test_a_teachable_machine_export_gets_its_own_recipe(cli, records):
    shutil.copy(MODELS / "keras2_twice_nested.h5", "keras_model.h5")
    with h5py.File("keras_model.h5", "r+") as file:
        config = file.attrs["model_config"].replace('"backbone"', '"model1"')
        file.attrs["model_config"] = config.replace('"dense_1"', '"dense_Dense1"')
    wide = Image.new("RGB", (291, 97), "grey")
    wide.paste(Image.open(BOTH), (60, 0))
    wide.save("wide.png")
    model = tf_keras.models.load_model("keras_model.h5", compile=False)

    def found(*options):
        (record,) = records("predict", "wide.png", "-m", "keras_model.h5", *options)
        return [
            one["probability"] for one in sorted(record["predictions"], key=lambda p: p["index"])
        ]

    expected = model(teachable_machine("wide.png", size=(96, 96))[None] / 127.5 - 1)[0]
    for options in ([], ["--preprocess", "signed"], ["--fit", "crop"]):
        np.testing.assert_allclose(found(*options), expected, atol=1e-4)
    stretched = model(keras.ops.image.resize(np.float32(wide), (96, 96))[None] / 127.5 - 1)[0]
    np.testing.assert_allclose(found("--fit", "stretch"), stretched, atol=1e-4)
    assert np.abs(stretched - expected).max() > 0.01
    assert "Teachable Machine export" in cli("predict", BOTH, "-m", "keras_model.h5").err
    assert cli("predict", BOTH, "-m", MODELS / "keras2_twice_nested.h5").refused("--preprocess")
