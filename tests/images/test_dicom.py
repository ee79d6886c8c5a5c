"""DICOM pictures, against levels worked out by hand from the standard."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_windowing
from support import BOTH, FORMS, pixels

from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.find import find_images
from cnnviz_cli.images.masks import Masks
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import ImageError

MODEL = ["-m", FORMS / "stripes.onnx", "--preprocess", "unit"]
PATIENT = {"PatientName": "Zzyzx^Qq", "PatientID": "ZZYZX-77", "InstitutionName": "Zzyzx Clinic"}
STORED = np.uint16([[0, 1000, 1024, 1064, 1264, 4095]])
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024}
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def saved(samples, path="scan.dcm", kind="MONOCHROME2", bits=12, **fields):
    dataset = item(SOPClassUID=uid.CTImageStorage, **PATIENT)
    dataset.set_pixel_data(samples, kind, bits)
    dataset.update(fields)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def levels(value_range=None):
    return np.asarray(decode(Path("scan.dcm"), value_range))[0, :, 0].tolist()


WINDOWED = [0, 87, 102, 128, 255, 255]  # 255 × (HU + 160) / 399
SIXTEENTHS = (np.arange(4096) // 16).astype("<u2")
CASES = {
    "rescale and window": (CT | SOFT_TISSUE, WINDOWED),
    "MONOCHROME1": (CT | SOFT_TISSUE | {"kind": "MONOCHROME1"}, [255 - n for n in WINDOWED]),
    "the first of two windows": (CT | {"WindowCenter": [40, 9], "WindowWidth": [400, 9]}, WINDOWED),
    "a slope": (
        {"RescaleSlope": 0.5, "RescaleIntercept": -500, "WindowCenter": 0, "WindowWidth": 256},
        [0, 128, 140, 160, 255, 255],
    ),
    "a sigmoid": (CT | SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"}, [0, 88, 102, 128, 225, 255]),
    "a table": (
        CT | {"VOILUTSequence": [item(LUTDescriptor=[2, 0, 16], LUTData=b"\x33\x33\xcc\xcc")]},
        [51, 51, 51, 204, 204, 204],
    ),
    "functional groups": (
        {
            "SharedFunctionalGroupsSequence": [item(PixelValueTransformationSequence=[item(**CT)])],
            "PerFrameFunctionalGroupsSequence": [item(FrameVOILUTSequence=[item(**SOFT_TISSUE)])],
        },
        WINDOWED,
    ),
    "a long table of 8-bit levels": (
        {"VOILUTSequence": [item(LUTDescriptor=[4096, 0, 8], LUTData=SIXTEENTHS.tobytes())]},
        [0, 62, 64, 66, 79, 255],
    ),
    "padding": (CT | {"PixelPaddingValue": 0}, [0, 0, 2, 5, 22, 255]),
    "an empty rescale": (dict.fromkeys(CT), [0, 62, 64, 66, 79, 255]),
    "no window": (CT, [0, 62, 64, 66, 79, 255]),
}


@pytest.mark.parametrize("case", CASES)
def test_grey_levels_are_those_that_the_file_asks_for(case):
    fields, expected = CASES[case]
    saved(STORED, **fields)
    assert levels() == expected


@given(centre=st.integers(-2000, 2000), width=st.integers(1, 4000))
def test_any_window_on_signed_values_is_pydicom_s(centre, width):
    samples = np.int16([np.linspace(-2048, 2047, 50)])
    own = apply_windowing(samples, saved(samples, WindowCenter=centre, WindowWidth=width))
    np.testing.assert_allclose(levels(), (own[0] + 2048) * 255 / 4095, atol=0.51)


def test_a_range_replaces_the_window_in_rescaled_units():
    saved(STORED, **CT, **SOFT_TISSUE)
    assert levels(ValueRange(0, 255)) == [0, 0, 0, 40, 240, 255]


def test_colour_compressed_and_without_a_preamble():
    dataset = saved(pixels(BOTH), kind="RGB", bits=8)
    bare = item()
    bare.update(dataset)
    bare.save_as("bare.dcm", implicit_vr=True)
    dataset.compress(uid.RLELossless)
    dataset.save_as("packed.dcm", enforce_file_format=True)
    for name in ("scan.dcm", "bare.dcm", "packed.dcm"):
        np.testing.assert_array_equal(decode(Path(name)), pixels(BOTH))


def test_a_folder_of_scans_is_explained_and_no_patient_field_gets_out(cli, records):
    Path("study").mkdir()
    grey = pixels(BOTH)[..., 0]
    Image.fromarray(grey).save("grey.png")
    window = {"WindowCenter": 128, "WindowWidth": 256, "RescaleSlope": 0.1, "RescaleIntercept": 0}
    saved(np.uint16(grey) * 10, "study/IM0001", **window)
    Path("study/DICOMDIR").write_bytes(bytes(128) + b"DICM")
    Path("study/cut.dcm").write_bytes(Path("study/IM0001").read_bytes()[:-99])
    for loader in ([], ["--loader", "keras"]):
        result = cli("gradcam", "study", *MODEL, *loader, "--json", "--debug", "--save", "panel")
        scan, cut = result.records
        assert scan["heatmap"] == records("gradcam", "grey.png", *MODEL, *loader)[0]["heatmap"]
        assert "truncated" in cut["error"]
    assert cli("report", "cnnviz-out").code == 0
    written = b"".join(path.read_bytes() for path in Path("cnnviz-out").rglob("*.*"))
    assert b"zzyzx" not in (written + (result.out + result.err).encode()).lower()


def test_volumes_video_and_other_objects_are_refused_by_name(cli):
    saved(np.zeros((3, 8, 8), np.uint16), "volume.dcm")
    Path("brain.nii.gz").write_bytes(b"\x1f\x8b")
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    Path("text.dcm").write_text("not a scan")
    item(SOPClassUID=uid.BasicTextSRStorage).save_as("report.dcm", implicit_vr=True)
    saved(STORED, "huge.dcm", Rows=60000, Columns=60000)
    causes = {
        "volume.dcm": "volume or video of 3 frames",
        "brain.nii.gz": "it is a volume",
        "clip.mp4": "cannot read the video",
        "text.dcm": "damaged",
        "report.dcm": "no picture",
        "huge.dcm": "megapixels",
    }
    for name, cause in causes.items():
        assert cli("predict", name, *MODEL).refused(name, cause)


@pytest.mark.parametrize(
    ("depth", "kind", "factor"),
    [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 1), (8, "<u2", 257), (16, "<u2", 257)],
)
def test_a_palette_s_levels_may_lie_in_bytes_or_words(depth, kind, factor):
    ramp, fields = np.arange(512) // 2, {}
    for colour, table in {"Red": ramp, "Green": 255 - ramp, "Blue": ramp // 8}.items():
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [512, 10, depth]
        fields[f"{colour}PaletteColorLookupTableData"] = (table * factor).astype(kind).tobytes()
    saved(np.uint16([[0, 30, 410, 999]]), kind="PALETTE COLOR", **fields)
    expected = [[0, 255, 0], [10, 245, 1], [200, 55, 25], [255, 0, 31]]
    assert np.asarray(decode(Path("scan.dcm")))[0].tolist() == expected


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_a_table_may_start_below_zero_for_unsigned_pixels(syntax):
    table = item(LUTData=(257 * np.arange(256)).astype("<u2").tobytes())
    table.add_new("LUTDescriptor", "SS", [256, -100, 16])
    dataset = saved(STORED, **CT, VOILUTSequence=[table])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as("scan.dcm", enforce_file_format=True)
    assert levels() == [0, 76, 100, 140, 255, 255]  # HU + 100


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"PixelAspectRatio": [2, 1]}, (30, 40)),
        ({"PixelAspectRatio": [2, 3]}, (45, 20)),
        ({"PixelSpacing": [0.5, 0.25]}, (30, 40)),
        ({"PixelSpacing": [0.5, 0.501]}, (30, 20)),
        ({"PixelAspectRatio": [0, 0]}, (30, 20)),
        ({"PixelAspectRatio": None}, (30, 20)),
    ],
)
def test_oblong_pixels_are_made_square_and_a_mask_may_have_either_shape(fields, size):
    saved(np.zeros((20, 30), np.uint16), **fields)
    assert decode(Path("scan.dcm")).size == size
    Path("masks").mkdir()
    for width, height in (size, (30, 20)):
        Image.fromarray(np.eye(height, width, dtype=bool)).save("masks/scan.png")
        (scan,) = find_images(["scan.dcm"])
        assert Masks(Path("masks")).of(scan, Size(*size)).shape == (height, width)


@pytest.mark.parametrize(
    ("syntax", "advice"),
    [
        (uid.JPEGExtended12Bit, "install pylibjpeg pylibjpeg-libjpeg`"),
        (uid.HTJ2KLossless, "install pylibjpeg pylibjpeg-openjpeg`"),
        (uid.JPEGLosslessSV1, "install python-gdcm`"),
        (uid.JPEG2000, "decoder. Save it uncompressed"),
    ],
)
def test_the_decoder_named_is_one_that_reads_the_file(syntax, advice):
    dataset = saved(STORED)
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate([b"junk"])
    dataset.save_as("scan.dcm", enforce_file_format=True)
    with pytest.raises(ImageError, match=advice):
        decode(Path("scan.dcm"))
