from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from squares import NAMES, SIDE, SQUARES, WIDE, assert_boxes, scene
from support import inside

import cnnviz
from cnnviz_cli.images.geometry import overlap
from cnnviz_cli.models.detectors import ANY_CLASS, Detector
from cnnviz_cli.runtime.exported.gradient import RULES
from cnnviz_cli.tasks.boxes.candidates import picked

pytest.importorskip("torchvision")

import detectors
import torch
from torchvision.ops import batched_nms, box_convert, box_iou

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's exporter has a lot to say
UNIT = ("--preprocess", "unit")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detectors")

    def file(layout="scores"):
        path = folder / f"{layout}.onnx"
        return path if path.exists() else detectors.exported(path, layout)

    return file


@pytest.fixture
def wide():
    return scene("wide.png")


def letterboxed(path):
    """The wide picture is halved, and gets 16 grey rows above and below."""
    small = cv2.resize(np.asarray(Image.open(path)), (SIDE, 64))
    padded = np.pad(small, ((16, 16), (0, 0), (0, 0)), constant_values=114)
    return torch.tensor(padded).permute(2, 0, 1)[None] / 255


def reference(path, min_score=0.25, iou=0.45):
    """Each box's row, class, score and edges, by torchvision's suppression."""
    table = detectors.Export("scores")(letterboxed(path))[0].T
    corners, (scores, labels) = box_convert(table[:, :4], "cxcywh", "xyxy"), table[:, 4:].max(1)
    kept = [row for row in batched_nms(corners, scores, labels, iou) if scores[row] >= min_score]
    edges = (2 * (corners - torch.tensor([0, 16, 0, 16]))).numpy().clip(0, [*WIDE, *WIDE])
    return [(int(row), int(labels[row]), float(scores[row]), edges[row]) for row in kept]


def test_the_tiny_detector_has_learnt_its_squares(wide):
    found = torch.tensor(np.array([edges for *_, edges in reference(wide)]))
    overlaps = box_iou(torch.tensor(SQUARES)[:, 1:], found)
    assert overlaps.shape == (3, 3)
    assert overlaps.max(1).values.min() > 0.6


@pytest.mark.parametrize(
    "layout", ["scores", "fractions", "objectness", "list", "two", "keypoints"]
)
def test_each_layout_gives_the_boxes_of_a_letterboxed_picture(records, files, wide, layout):
    (record,) = records("predict", wide, "-m", files(layout), *UNIT)
    assert_boxes(record["detections"], reference(wide))


def test_four_outputs_are_read_as_litert_gives_them(records, files):
    path = scene("square.png", [(1, 10, 50, 40, 80)], (SIDE, SIDE))
    (record,) = records("predict", path, "-m", files("lists"), *UNIT, "--labels", labels("???"))
    (found,) = record["detections"]
    assert (found["index"], found["label"]) == (1, "green")
    assert found["box"] == pytest.approx([10, 50, 40, 80], abs=4)


@pytest.fixture
def square():
    return scene("square.png", [(1, 10, 50, 40, 80)], (SIDE, SIDE))


def boxes_in(square, model):
    lens = cnnviz.load(model, preprocess="unit", input_size=SIDE)
    return lens.predict(square).record["detections"]


@pytest.mark.parametrize("layout", ["grid", "queries", "integers", "five and classes"])
def test_other_exports_give_the_same_box(files, square, layout):
    (wanted,) = boxes_in(square, files())
    assert_boxes(boxes_in(square, files(layout)), [(0, 1, wanted["probability"], wanted["box"])])


def test_a_softmax_has_a_background_and_its_axes_are_tried(files, square):
    (found,) = boxes_in(square, files("softmax, y first"))
    assert found["index"] == 2
    assert found["box"] == pytest.approx([10, 50, 40, 80], abs=4)


@pytest.mark.parametrize("layout", ["grid", "two"])
@pytest.mark.parametrize("is_live", [False, True])
def test_other_exports_give_the_same_map(files, square, layout, is_live):
    model = detectors.Export(layout) if is_live else files(layout)
    ours, theirs = (
        cnnviz.load(x, preprocess="unit", input_size=SIDE).gradcam(square).heatmap
        for x in (model, files())
    )
    is_nudged = layout == "grid" and not is_live  # this export has a logarithm, with no rule
    assert np.abs(ours - theirs).max() < (0.12 if is_nudged else 2e-3)


def test_a_list_ends_at_its_count(records, files, square):
    (record,) = records("predict", square, "-m", files("integers"), *UNIT, "--min-score", 1e-9)
    assert len(record["detections"]) == 1


def test_axes_that_no_trial_shows_are_asked_for(cli, records, files, square):
    run = ("predict", square, "-m", files("still"), *UNIT)
    assert cli(*run).refused("xy-boxes", "yx-boxes")
    for output, box in (("xy-boxes", [4, 4, 13, 34]), ("yx-boxes", [4, 4, 34, 13])):
        assert records(*run, "--output", output)[0]["detections"][0]["box"] == box


def test_a_file_states_its_size_its_keypoints_and_its_rotation(cli, records, files, square):
    def stating(layout, **props):
        model = onnx.load(files(layout))
        for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            side.dim_param = "any"
        onnx.helper.set_model_props(model, {"imgsz": str([SIDE, SIDE]), **props})
        onnx.save(model, "stating.onnx")
        return "predict", square, "-m", "stating.onnx"

    (record,) = records(*stating("scores", task="pose", kpt_shape="[1, 1]"))
    assert len(record["predictions"]) == 1  # what could be a second class is that keypoint
    assert cli(*stating("scores", task="obb")).refused("rotated")


def labels(*before):
    Path("labels.txt").write_text("\n".join([*before, *NAMES]))
    return "labels.txt"


def test_min_score_and_iou_choose_the_boxes(records, files, wide):
    (record,) = records("predict", wide, "-m", files(), *UNIT, "--min-score", 0.1, "--iou", 0.95)
    assert len(record["detections"]) > 3
    assert_boxes(record["detections"], reference(wide, 0.1, 0.95))


def test_two_layouts_that_fit_are_settled_by_the_labels_or_by_asking(cli, records, files, wide):
    run = ("predict", wide, "-m", files("ambiguous"), *UNIT, "--min-score", 0.01)
    result = cli(*run)
    assert result.code == 2
    assert "--output objectness-boxes" in result.err
    for told, score in ((["--labels", labels()], 0.2), (["--output", "objectness-boxes"], 0.04)):
        assert records(*run, *told)[0]["detections"][0]["probability"] == pytest.approx(score, 1e-4)


@pytest.mark.parametrize(
    ("layout", "words"),
    [("undecoded", "decoded"), ("varying", "fixed number"), ("logits", "not probabilities")],
)
def test_boxes_that_cannot_be_followed_are_refused(cli, files, wide, layout, words):
    result = cli("predict", wide, "-m", files(layout), *UNIT)
    assert (result.code, words in result.err) == (2, True), result


def taped_odam(path, row, label):
    """Σ relu(G·A) at both scales, each held apart from the other."""
    tiny = detectors.trained()
    fine = tiny.fine(4 * letterboxed(path) - 1.8).requires_grad_()
    maps = fine, tiny.coarse(fine).detach().requires_grad_()
    fields = torch.cat([head(x).flatten(2) for head, x in zip(tiny.heads, maps, strict=True)], 2)
    chance = fields[0, 4, row].sigmoid() * fields[0, 5 + label, row].sigmoid()
    gradients = torch.autograd.grad(chance.logit(), maps)
    return [(g * a).relu().sum(1)[0].detach().numpy() for g, a in zip(gradients, maps, strict=True)]


def smoothed(cells, sides):
    """SciPy's Gaussian of the roots, on a grid of quarter cells, read at every half cell."""
    roots = np.zeros(np.multiply(cells.shape, 4))
    roots[2::4, 2::4] = np.sqrt(cells)
    sigmas = 4 * np.maximum(sides[::-1] / 8, 0.75)
    return ndimage.gaussian_filter(roots, sigmas, mode="constant")[1::2, 1::2] ** 2


@pytest.mark.parametrize("form", ["live", "onnx", "no rule for the stem"])
def test_odam_is_that_of_autograd(files, wide, form, own_cache, monkeypatch):
    if form == "no rule for the stem":
        monkeypatch.delitem(RULES, "Sub")
    model = detectors.Export("scores") if form == "live" else files()
    lens = cnnviz.load(model, preprocess="unit", input_size=SIDE)
    scales = lens.gradcam(wide).layer.split("+")
    used = set()
    for number, (row, label, _, edges) in enumerate(reference(wide), 1):
        for scale, cells in zip(scales, taped_odam(wide, row, label), strict=True):
            if cells.any():
                expected = smoothed(cells, (edges[2:] - edges[:2]) / WIDE[0] * len(cells))
                found = lens.gradcam(wide, box=number, layer=scale).heatmap
                assert np.abs(found - expected / expected.max()).max() < 2e-3
                used.add(scale)
    assert len(used) == 2


def test_a_detector_with_no_backward_pass_gets_drise(cli, files, wide, own_cache, monkeypatch):
    monkeypatch.delitem(RULES, "Conv")
    result = cli("gradcam", wide, "-m", files(), *UNIT, "--method", "odam")
    assert result.refused("no gradient for Conv", "These work: scorecam, occlusion, drise")


@pytest.mark.parametrize(
    ("layout", "method"), [("objectness", "odam"), ("saturated", "odam"), ("list", "drise")]
)
def test_two_objects_of_one_class_get_their_own_maps(records, files, wide, layout, method):
    found = records("gradcam", wide, "-m", files(layout), *UNIT, "--class", 0)
    assert [(record["method"], record["detection"]["index"]) for record in found] == [
        (method, 0)
    ] * 2
    homes = [[inside(record["peak"], square[1:]) for square in SQUARES] for record in found]
    assert sorted(homes) == [[False, True, False], [True, False, False]]
    for record in found:
        left, top, _, bottom = record["detection"]["box"]
        picture = Image.open(record["outputs"][0])
        assert picture.getpixel((round(left), round((top + bottom) / 2))) == (255, 255, 255)


def test_keras_and_tflite_give_the_same_boxes_and_maps(records, files, wide):
    import tensorflow as tf

    model = detectors.in_keras()
    model.save("tiny.keras")
    Path("tiny.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    expected = records("gradcam", wide, "-m", files(), *UNIT)
    for name in ("tiny.keras", "tiny.tflite"):
        found = records("gradcam", wide, "-m", name)
        assert_boxes([record["detection"] for record in found], reference(wide))
        for ours, theirs in zip(found, expected, strict=True):
            assert np.abs(np.subtract(ours["heatmap"], theirs["heatmap"])).max() < 2e-3


@pytest.mark.parametrize(("version", "code"), [("0.4.0", 0), ("0.5.0", 1)])
def test_an_estimated_map_does_not_fail_its_own_model(cli, wide, monkeypatch, version, code):
    import tensorflow as tf

    file = tf.lite.TFLiteConverter.from_keras_model(detectors.in_keras()).convert()
    Path("tiny.tflite").write_bytes(file)
    with monkeypatch.context() as earlier:
        earlier.setattr("cnnviz_cli.running.session.__version__", version)
        earlier.setattr("cnnviz_cli.explain.boxes.SMOOTHING", 1)
        assert cli("gradcam", wide, "-m", "tiny.tflite", "-o", "before").code == 0
    result = cli("check", wide, "-m", "tiny.tflite", "--baseline", "before")
    assert (result.code, "earlier cnnviz" in result.out + result.err) == (code, code == 0)


@pytest.mark.parametrize("top", [0, 7])
def test_a_baseline_finds_boxes_that_lie_in_the_padding(wide, top):
    """The letterbox has 16 rows above the picture. One box is wholly in them, or mostly."""

    class Haunted(detectors.Export):
        def forward(self, images):
            table = super().forward(images)
            ghost = table.amax(2, keepdim=True) * 0.9
            ghost[:, :4, 0], ghost[:, 5:] = torch.tensor([48, top + 5, 20, 10]), 0
            return torch.cat([table, ghost], 2)

    lens = cnnviz.load(Haunted("scores"), preprocess="unit", input_size=SIDE)
    box = lens.gradcam(wide, box=len(SQUARES) + 1, out="maps").record["detection"]["box"]
    assert box[1::2] == pytest.approx([0, 2 * bool(top)], abs=0.1)
    assert lens.check(wide, baseline="maps").failures == ()


def test_a_box_is_chosen_by_its_rank(cli, records, files, wide):
    run = ("gradcam", wide, "-m", files(), *UNIT)
    (record,) = records(*run, "--box", 2)
    assert_boxes([record["detection"]], reference(wide)[1:2])
    assert "has 3 boxes" in cli(*run, "--box", 4).err
    assert "counts from 1" in cli(*run, "--box", 0).err


def test_a_picture_with_no_box_is_an_ordinary_result(records, files):
    run = (scene("none.png", []), "-m", files(), *UNIT)
    assert records("predict", *run)[0]["detections"] == []
    (record,) = records("gradcam", *run, "--score")
    assert (record["detection"], record["empty"]) == (None, True)


def test_skip_existing_finds_as_many_maps_as_there_were_boxes(records, files, wide):
    run = ("gradcam", wide, "-m", files(), *UNIT, "--skip-existing")
    first, second = records(*run), records(*run)
    assert [{**record, "skipped": True} for record in first] == second
    assert len(second) == 3
    assert "skipped" not in records(*run, "--min-score", 0.5)[0]


@pytest.mark.parametrize(
    ("options", "reason", "words"),
    [
        (["--class", 1], "found", "not missed"),
        (["--class", 0], "other_class", "took another class"),
        (["--class", 1, "--min-score", 0.99999], "low_score", "too low"),
    ],
)
def test_a_region_says_why_a_box_was_missed(records, files, wide, options, reason, words):
    region = ",".join(map(str, SQUARES[2][1:]))
    (record,) = records("gradcam", wide, "-m", files(), *UNIT, "--region", region, *options)
    assert record["reason"] == reason
    assert words in record["notices"][-1]
    assert overlap(np.array(record["detection"]["box"]), np.array(SQUARES[2][1:])) > 0.5


def test_a_region_says_which_box_suppressed_its_own():
    class Twins(torch.nn.Module):
        """Sixteen candidates on a grid, of which two neighbours score 0.9 and 0.8."""

        def __init__(self):
            super().__init__()
            self.look = torch.nn.Conv2d(3, 1, 24, 24)

        def forward(self, images):
            centres = torch.cartesian_prod(*[torch.arange(12.0, SIDE, 24)] * 2).flip(1)
            scores = (
                torch.tensor([0] * 5 + [0.9, 0.8] + [0] * 9)
                + 1e-4 * self.look(images).sigmoid().flatten()
            )
            return torch.cat([centres, torch.full((16, 2), 72), scores[:, None]], 1)[None]

    lens = cnnviz.load(Twins(), preprocess="unit", input_size=SIDE)
    picture = np.zeros((SIDE, SIDE, 3), np.uint8)
    assert [box.box for box in lens.predict(picture)] == [(0, 0, 72, 72)]
    record = lens.gradcam(picture, target=0, region=(24, 0, 96, 72)).record
    assert (record["reason"], record["detection"]["box"]) == ("suppressed", [24, 0, 96, 72])
    assert "by box 1" in record["notices"][-1]
    assert "overlap by 0.50" in record["notices"][-1]


def test_score_sets_each_map_against_its_own_boxs_middle(records, files, wide):
    found = records("gradcam", wide, "-m", files(), *UNIT, "--score")
    scores = [record["faithfulness"] for record in found]
    assert all(own["centre_insertion"] > own["centre_deletion"] + 0.2 for own in scores)
    assert all(own["insertion"] > own["deletion"] + 0.2 for own in scores)


def test_boxes_follow_exif_rotation(records, files, wide):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(wide).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    assert_boxes(
        records("predict", "turned.png", "-m", files(), *UNIT)[0]["detections"], reference(wide)
    )


def test_the_other_commands_work(cli, records, files, wide):
    model = ("-m", files(), *UNIT)
    (figure,) = records(
        "figure", wide, scene("none.png", []), *model, "--box", 1, "--box", 2, "-o", "f.png"
    )
    assert figure["columns"] == ["Box 1", "Box 2"]
    assert [result["empty"] for result in figure["results"]] == [False, False, True, True]
    assert records("activations", wide, *model)
    records("gradcam", wide, *model, "-o", "maps")
    assert records("report", "maps")[0]["results"] == 3
    assert records("check", wide, *model, "--expect", 1, "--baseline", "maps")[0]["passed"]
    lens = cnnviz.load(detectors.Export("scores"), preprocess="unit", input_size=SIDE)
    assert lens.filters(filters="0-1", steps=2).patterns.shape[0] == 2
    with pytest.raises(cnnviz.CnnvizError, match="only in a box"):
        lens.filters(target=0, steps=2)


EDGES = st.lists(
    st.tuples(*[st.integers(0, 9)] * 2, *[st.integers(1, 9)] * 2), min_size=1, max_size=12
)


@given(EDGES, st.sampled_from([0.13, 0.47, 0.83]), st.integers(0, 9))
def test_suppression_is_torchvisions(boxes, iou, seed):
    corners = box_convert(torch.tensor(boxes, dtype=torch.float32), "xywh", "xyxy")
    scores = np.random.default_rng(seed).normal(size=(len(boxes), 2))
    raw = np.c_[corners, np.full(len(boxes), ANY_CLASS), scores]
    pairs = [pair for pair in np.ndindex(scores.shape) if scores[pair] >= 0]
    rows, labels = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
    kept = batched_nms(corners[rows], torch.tensor(scores).float()[rows, labels], labels, iou)
    assert picked(raw, Detector("table", (), iou), 0.5) == [pairs[n] for n in kept]
    assert np.allclose(overlap(raw[:, None, :4], raw[:, :4]), box_iou(corners, corners))
