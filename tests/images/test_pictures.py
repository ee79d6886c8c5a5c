"""Pictures as people have them."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import BOTH, DATA, PATCHES, SAMPLES, STRIPES, inside, pixels

from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.fit import fit_photo
from cnnviz_cli.images.geometry import Box, Placement, enlarge, peak
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import ImageError

CLEAN = (
    Image.open(SAMPLES / "chelsea.png").convert("RGB").resize((160, 106), Image.Resampling.BICUBIC)
)
RGB, GREY = np.asarray(CLEAN), np.asarray(CLEAN.convert("L"))
sizes = st.builds(Size, st.integers(1, 70), st.integers(1, 70))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_png(path, rows, width, depth, colour, extra=b"", height=None):
    header = struct.pack(">IIBBBBB", width, height or len(rows), depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + extra
        + chunk(b"IDAT", data)
        + chunk(b"IEND", b"")
    )


def write_png16(path, samples, extra=b""):
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[samples.shape[2]]
    write_png(
        path, [row.astype(">u2").tobytes() for row in samples], samples.shape[1], 16, colour, extra
    )


def write_tiff16(path, samples):
    height, width, _ = samples.shape
    data = samples.astype("<u2").tobytes()
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 1,
        262: 2,
        273: 8,
        277: 3,
        278: height,
        279: len(data),
    }
    write_tiff(path, tags, data)


def write_tiff(path, tags, data, order="<"):
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    Path(path).write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def sideways(path, **options):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "SecretCameraMaker"
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, **options)


AWKWARD = {
    "upper.JPG": lambda p: CLEAN.save(p, quality=98),
    "really-png.jpg": lambda p: CLEAN.save(p, "PNG"),
    "sideways.jpg": lambda p: sideways(p, quality=98),
    "sideways.png": sideways,
    "sideways.tif": sideways,
    "sideways.webp": lambda p: sideways(p, lossless=True),
    "sideways.avif": lambda p: sideways(p, quality=95),
    "cmyk.jpg": lambda p: CLEAN.convert("CMYK").save(p, quality=98),
    "opaque.png": lambda p: CLEAN.convert("RGBA").save(p),
    "palette.png": lambda p: CLEAN.quantize(kmeans=1).save(p),
    "two-views.jpg": lambda p: CLEAN.save(
        p, "MPO", save_all=True, append_images=[CLEAN], quality=98
    ),
    "pyramid.tiff": lambda p: CLEAN.save(p, save_all=True, append_images=[CLEAN.reduce(2)]),
    "plain.bmp": CLEAN.save,
    "phone.HEIC": lambda p: Path(p).write_bytes((DATA / "photo.heic").read_bytes()),
    "deep.png": lambda p: write_png16(p, RGB.astype(int) * 257),
    "deep.tif": lambda p: write_tiff16(p, RGB.astype(int) * 257),
}


@pytest.mark.slow
def test_each_awkward_form_gives_the_clean_prediction(records):
    CLEAN.save("clean.png")
    for name, write in AWKWARD.items():
        write(name)
        assert np.abs(np.asarray(decode(Path(name))) - RGB.astype(int)).mean() < 4, name
    found = {
        Path(record["image"]).name: record["predictions"][0] for record in records("predict", ".")
    }
    clean = found.pop("clean.png")
    assert found.keys() == AWKWARD.keys()
    for name, top in found.items():
        assert top["index"] == clean["index"], name
        assert top["probability"] == pytest.approx(clean["probability"], abs=0.15), name


@pytest.mark.parametrize(
    "write",
    [
        lambda p: Image.fromarray(GREY).save(p, "PNG"),
        lambda p: Image.fromarray(GREY.astype(np.uint16) * 257).save(p, "PNG"),
        lambda p: Image.fromarray(GREY.astype(np.uint16) * 257).save(
            p, "TIFF", compression="tiff_lzw"
        ),
        lambda p: Image.fromarray(np.float32(GREY / 255)).save(p, "TIFF"),
        lambda p: write_png16(p, np.dstack([GREY.astype(int) * 257, np.full(GREY.shape, 65535)])),
    ],
)
def test_grey_at_any_depth(write):
    write("grey")
    np.testing.assert_array_equal(decode(Path("grey")), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("write", "cause", "high"),
    [
        (lambda p: write_png16(p, np.dstack([GREY]).astype(int) * 16), "12 bits", 4080),
        (lambda p: write_png16(p, np.dstack([GREY] * 3).astype(int)), "8 bits", 255),
        (lambda p: write_tiff16(p, np.dstack([GREY] * 3).astype(int) * 4), "10 bits", 1020),
        (lambda p: Image.fromarray(np.uint16(GREY) * 64).save(p, "TIFF"), "14 bits", 16320),
        (lambda p: Image.fromarray(np.uint16(GREY) * 16).save(p, "PPM"), "12 bits", 4080),
        (lambda p: Image.fromarray(np.float32(GREY)).save(p, "TIFF"), "outside 0-1", 255),
        (lambda p: Image.fromarray(np.int32(GREY) * 1000).save(p, "TIFF"), "32-bit", 255_000),
    ],
)
def test_an_unclear_range_is_asked_for(write, cause, high):
    write("deep")
    with pytest.raises(ImageError, match=f"{cause}.*--range"):
        decode(Path("deep"))
    np.testing.assert_array_equal(
        np.asarray(decode(Path("deep"), ValueRange(0, high)))[..., 1], GREY
    )


def sensor(bits):
    return np.uint16(np.rint(GREY / 255 * (2**bits - 1)))


@pytest.mark.parametrize("hot", [4096, 40000, 65535])
def test_a_hot_pixel_does_not_settle_the_range(hot):
    samples = sensor(12)
    samples[5, 5] = hot
    Image.fromarray(samples).save("hot.tif")
    with pytest.raises(ImageError, match="--range 0,4095"):
        decode(Path("hot.tif"))
    Image.fromarray(samples).save("declared.tif", tiffinfo={281: 4095})
    expected = np.where(samples == hot, 255, GREY)
    np.testing.assert_array_equal(np.asarray(decode(Path("declared.tif")))[..., 0], expected)


def write_packed_tiff(path, bits, order):
    height, width = GREY[:, :-1].shape  # rows that end within a byte
    planes = sensor(bits)[:, :-1, None] >> np.arange(bits)[::-1] & 1
    data = np.packbits(planes.reshape(height, -1), axis=1).tobytes()
    tags = {256: width, 257: height, 258: bits, 262: 1, 273: 8, 278: height, 279: len(data)}
    write_tiff(path, tags, data, order)


@pytest.mark.parametrize(("bits", "order"), [(10, "<"), (12, "<"), (12, ">"), (14, "<"), (14, ">")])
def test_packed_samples_have_the_depth_that_they_declare(bits, order):
    write_packed_tiff("packed", bits, order)
    np.testing.assert_array_equal(np.asarray(decode(Path("packed")))[..., 0], GREY[:, :-1])


OME = '<OME><Image><Pixels ID="p" SignificantBits="14" Type="uint16"/></Image></OME>'


@pytest.mark.parametrize(
    "write",
    [
        lambda p: Image.fromarray(sensor(14)).save(p, "TIFF", tiffinfo={281: 16383}),
        lambda p: Image.fromarray(sensor(14)).save(p, "TIFF", description=OME),
        lambda p: Image.fromarray(sensor(16)).save(p, "TIFF", description=OME),
        lambda p: Image.fromarray(sensor(16)).save(
            p, "TIFF", tiffinfo={281: int(sensor(16).max())}
        ),
        lambda p: write_png16(p, sensor(12)[..., None], chunk(b"sBIT", b"\x0c")),
        lambda p: write_png16(p, np.dstack([sensor(16)] * 3), chunk(b"sBIT", b"\x0c" * 3)),
        lambda p: Path(p).write_bytes(b"P5 160 106 4095 " + sensor(12).astype(">u2").tobytes()),
        lambda p: Image.fromarray(sensor(16)).save(p, "JPEG2000"),
        lambda p: write_tiff(
            p, {256: 160, 257: 106, 258: 16, 262: 0, 273: 8}, (~sensor(16)).astype("<u2").tobytes()
        ),
    ],
)
def test_what_the_file_declares_is_used(write):
    write("deep")
    np.testing.assert_array_equal(np.asarray(decode(Path("deep")))[..., 0], GREY)


def test_a_dark_picture_that_was_widened_from_8_bits_needs_no_range():
    Image.fromarray(np.uint16(GREY // 8) * 257).save("dark.png")
    np.testing.assert_array_equal(np.asarray(decode(Path("dark.png")))[..., 0], GREY // 8)


def test_only_heic_reaches_its_decoder_and_only_a_fixed_one(monkeypatch):
    monkeypatch.setattr("pillow_heif.libheif_version", lambda: "1.23.0")
    with pytest.raises(ImageError, match=r"libheif 1\.23\.0.*upgrade pillow-heif"):
        decode(DATA / "photo.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"not installed.*pip install"):
        decode(DATA / "photo.heic")
    CLEAN.save("photo.avif")
    assert decode(Path("photo.avif")).size == CLEAN.size
    Path("other.heic").write_bytes(b"\0\0\0\x14ftypmif1\0\0\0\0j2ki" + bytes(99))
    with pytest.raises(ImageError, match="not a picture"):
        decode(Path("other.heic"))


def test_black_needs_no_range():
    write_png16("black.png", np.zeros((2, 2, 3), int))
    assert not np.asarray(decode(Path("black.png"))).any()


@pytest.mark.parametrize(
    "write",
    [
        lambda p: Image.fromarray(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 255]]])).save(p),
        lambda p: write_png16(p, np.array([[[9000, 9000, 9000, 0], [0, 0, 0, 65535]]])),
        lambda p: write_png16(
            p, np.array([[[9000], [0]]]), chunk(b"tRNS", struct.pack(">H", 9000))
        ),
        lambda p: write_png(p, [b"\x50"], 2, 4, 0, chunk(b"tRNS", struct.pack(">H", 5))),
        lambda p: write_png(
            p, [b"\0\1"], 2, 8, 3, chunk(b"PLTE", b"\5\5\5\0\0\0") + chunk(b"tRNS", b"\0")
        ),
    ],
)
def test_transparency_is_laid_on_white(write):
    write("clear.png")
    assert np.asarray(decode(Path("clear.png"))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("side", [16001, 100_000])
def test_too_large_is_refused_from_the_header(side):
    write_png("huge.png", [b""], side, 8, 0, height=side)
    with pytest.raises(ImageError, match="256 megapixels"):
        decode(Path("huge.png"))


@pytest.mark.slow
def test_more_than_pillow_allows_by_default_is_read():
    write_png("large.png", [bytes(1700)] * 13600, 13600, 1, 0)
    assert decode(Path("large.png")).size == (13600, 13600)


def test_results_hold_no_exif_and_no_absolute_path(records, tmp_path):
    sideways("photo.png")
    (record,) = records(
        "gradcam",
        tmp_path / "photo.png",
        "-m",
        STRIPES,
        "-o",
        tmp_path / "out",
        "--save",
        "overlay",
        "--save",
        "panel",
        "--save",
        "npy",
    )
    assert pixels(record["outputs"][0]).shape == RGB.shape
    for output in record["outputs"]:
        content = Path(output).read_bytes()
        assert not any(
            secret in content
            for secret in (b"Secret", b"eXIf", tmp_path.name.encode(), b"user-models")
        )


def test_crop_puts_the_heat_on_what_the_model_saw(records):
    wide = Image.new("RGB", (296, 96), "grey")
    wide.paste(Image.open(BOTH), (100, 0))
    wide.save("wide.png")
    (record,) = records("gradcam", "wide.png", "-m", STRIPES, "--fit", "crop", "--class", 1)
    assert inside(record["peak"], np.add(PATCHES[1], (100, 0, 100, 0)))
    unseen = pixels(record["outputs"][0])[:, :100]
    assert np.ptp(unseen) == 0, "the unseen part has no colour"


def test_pad_puts_the_heat_on_what_the_model_saw(records):
    Image.open(BOTH).crop((0, 0, 96, 48)).save("top.png")
    (record,) = records(
        "gradcam",
        "top.png",
        "-m",
        STRIPES,
        "--fit",
        "pad",
        "--class",
        0,
        "--save",
        "heatmap",
        "--colormap",
        "gray",
    )
    assert inside(record["peak"], PATCHES[0])
    y, x = np.unravel_index(pixels(record["outputs"][0])[..., 0].argmax(), (48, 96))
    assert inside({"x": x, "y": y}, PATCHES[0])


@given(sizes, sizes)
def test_bilinear_is_what_keras_loaders_do(source, target):
    picture = np.random.default_rng(0).integers(0, 256, (source.height, source.width, 3), np.uint8)
    photo = fit_photo(Image.fromarray(picture), target, 3, "stretch", "bilinear")
    np.testing.assert_allclose(photo.pixels, tf.image.resize(picture, target[::-1]), atol=0.01)


@given(sizes, sizes)
def test_maps_are_enlarged_with_half_pixel_centres(cells, extra):
    size = Size(cells.width + extra.width, cells.height + extra.height)
    values = np.random.default_rng(0).random((cells.height, cells.width), np.float32)
    expected = tf.image.resize(values[..., None], size[::-1])[..., 0]
    np.testing.assert_allclose(
        enlarge(values, Placement.over(Box.around(size)), size), expected, atol=1e-4
    )


@given(sizes, sizes, st.sampled_from(["stretch", "crop", "pad"]), st.data())
def test_a_spot_maps_back_to_where_it_was(source, target, fit, data):
    source = Size(*(side + 8 for side in source))
    target = Size(*(side + 160 for side in target))  # so that no pixel is lost
    x, y = (data.draw(st.integers(0, side - 1)) for side in source)
    picture = Image.new("RGB", source)
    picture.putpixel((x, y), (255, 255, 255))
    photo = fit_photo(picture, target, 1, fit, "bilinear")
    assert photo.pixels.shape == (target.height, target.width, 1)
    left, top, right, bottom = photo.seen.view
    if left <= x < right and top <= y < bottom:
        assert peak(photo.pixels[..., 0], photo.seen, source) == (x, y)
    else:
        assert fit == "crop"
        assert not photo.pixels.any()


@pytest.mark.parametrize("big", [False, True])
def test_a_tiff_of_several_pages_is_refused(big):
    CLEAN.save("stack.tif", save_all=True, append_images=[CLEAN.reduce(4), CLEAN], big_tiff=big)
    CLEAN.reduce(4).save("preview.tif", save_all=True, append_images=[CLEAN], big_tiff=big)
    CLEAN.save("imagej.tif", description="ImageJ=1.54\nimages=30\nslices=30", big_tiff=big)
    for name in ("stack.tif", "preview.tif", "imagej.tif"):
        with pytest.raises(ImageError, match="several pages"):
            decode(Path(name))


@pytest.mark.parametrize("name", ["frames.gif", "frames.png", "frames.webp", "frames.avif"])
def test_an_animation_is_refused_unless_a_loader_says_which_frame(cli, records, name):
    CLEAN.save(name, save_all=True, append_images=[CLEAN.rotate(90)])
    assert cli("activations", name, "-m", STRIPES).refused(name, "animation", "--loader")
    Image.open(name).convert("RGB").save("first.png")
    found, first = records("predict", name, "first.png", "-m", STRIPES, "--loader", "torchvision")
    assert found["predictions"] == first["predictions"]
