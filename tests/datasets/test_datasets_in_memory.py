"""Arrays and the frameworks' data sets. 11 of the 12 pictures have their class's colour."""

import colours
import numpy as np
import pytest
from PIL import Image

import cnnviz_cli
from cnnviz_cli import CnnvizError

TRUTH = [0, 1, 2] * 3 + [0, 1, 0]
PICTURES = np.stack([colours.picture(colours.NAMES[n % 3], n) for n in range(12)])
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def lens(preprocess="unit", labels=colours.NAMES):
    colours.model("m.onnx")
    return cnnviz_cli.load("m.onnx", preprocess=preprocess, labels=labels)


def logits(result):
    return [record["class"]["logit"] for record in result.records if "class" in record]


def accuracy(lens, data, **options):
    return lens.check(data, min_accuracy=0.5, **options).records[-1]["accuracy"]


@pytest.mark.parametrize(
    ("data", "truth"),
    [
        (PICTURES, TRUTH),
        (PICTURES / 255, np.eye(3)[TRUTH]),
        (np.moveaxis(PICTURES, 3, 1).astype(np.float32), [colours.NAMES[n] for n in TRUTH]),
        (list(map(Image.fromarray, PICTURES)), np.float32(TRUTH)[:, None]),
        (list(zip(PICTURES, TRUTH, strict=True)), None),
        ([{"image": x, "label": y} for x, y in zip(PICTURES, TRUTH, strict=True)], None),
    ],
)
def test_arrays_with_their_truth(data, truth):
    assert accuracy(lens(), data, truth=truth) == 11 / 12


def test_an_audit_names_the_pictures_and_saves_after_they_have_gone():
    audit = lens().audit(PICTURES, truth=TRUTH)
    assert (audit.accuracy, audit.record["mistakes"][0]["image"]) == (11 / 12, "image 11")
    assert "image 11" in audit.save("out").read_text()


def test_files_with_a_list_of_truths():
    for number, pixels in enumerate(PICTURES):
        colours.save(f"{number}.png", pixels)
    failures = lens().check([f"{number}.png" for number in range(12)], truth=TRUTH).failures
    assert [failure.partition(":")[0] for failure in failures] == ["11.png"]


def test_normalised_pictures_give_the_same_logits_or_are_refused():
    model = lens("imagenet")
    expected = logits(model.check(PICTURES, truth=TRUTH))
    normalised = model.check((PICTURES / 255 - MEAN) / STD, truth=TRUTH)
    assert logits(normalised) == expected
    assert any("already normalised" in notice for notice in normalised.notices)
    with pytest.raises(CnnvizError, match="without its normalisation"):
        model.check(PICTURES / 127.5 - 1, truth=TRUTH)


def test_only_normalised_pictures_are_taken_to_be_transformed_already():
    swap = {"transform": lambda picture: Image.merge("RGB", picture.split()[::-1])}
    expected = logits(lens("imagenet").check(PICTURES, truth=TRUTH))
    model = cnnviz_cli.load("m.onnx", preprocess="imagenet", labels=colours.NAMES, **swap)
    assert logits(model.check((PICTURES / 255 - MEAN) / STD, truth=TRUTH)) == expected
    assert accuracy(model, PICTURES / 255, truth=TRUTH) == 5 / 12  # the dogs, and the last
    with pytest.raises(CnnvizError, match="not clear whether this data set has applied"):
        model.check(Pairs(PICTURES / 255, TRUTH))


class Pairs:
    """A data set as PyTorch has them."""

    def __init__(self, pictures, labels, **attributes):
        self.pairs = list(zip(pictures, labels, strict=True))
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.pairs)


def test_a_data_set_s_labels_are_followed_through_its_parts_and_its_target_transform():
    backwards = Pairs(PICTURES, [2 - n for n in TRUTH], classes=colours.NAMES[::-1])
    joined = Pairs(*zip(*backwards.pairs * 2, strict=True), datasets=[backwards] * 2)
    mended = Pairs(PICTURES, TRUTH, classes=backwards.classes, target_transform=lambda n: 2 - n)
    assert accuracy(lens(), joined) == accuracy(lens(), mended) == 11 / 12
    joined.datasets[1] = Pairs(PICTURES, TRUTH, classes=colours.NAMES)
    mended.classes = colours.NAMES
    for data, cause in ((joined, "number their classes differently"), (mended, "turns 'cat'")):
        with pytest.raises(CnnvizError, match=cause):
            lens().check(data)


def test_a_list_of_truths_needs_pictures_in_a_fixed_order():
    with pytest.raises(CnnvizError, match="no fixed order"):
        lens().check({"a.png", "b.png"}, truth=[0, 1])


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        (TRUTH[1:], "11 entries for 12"),
        ([n + 1 for n in TRUTH], "from 0 to 2"),
        (["cow"] * 12, "Unknown class 'cow'"),
        ([0.5] * 12, "is not a class"),
        ("truth.csv", "must be a list"),
    ],
)
def test_a_truth_that_does_not_fit_is_refused(truth, cause):
    with pytest.raises(CnnvizError, match=cause):
        lens().audit(PICTURES, truth=truth)


def test_a_shuffled_tf_data_set():
    from cnnviz_cli.runtime.keras.startup import import_keras

    import_keras()
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((np.float32(PICTURES), TRUTH)).shuffle(12, seed=0)
    assert accuracy(lens(), data) == accuracy(lens(), data.batch(5)) == 11 / 12
    with pytest.raises(CnnvizError, match="repeats for ever"):
        lens().audit(data.repeat())


@pytest.mark.slow
def test_a_torch_data_set_is_matched_by_its_own_class_names():
    torch = pytest.importorskip("torch")
    from torchvision import datasets, transforms

    for number, (pixels, index) in enumerate(zip(PICTURES, TRUTH, strict=True)):
        colours.save(f"val/{('zebra', 'dog', 'ant')[index]}/{number}.png", pixels)
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    data, model = datasets.ImageFolder("val", steps), lens("imagenet", ["zebra", "dog", "ant"])
    loader = torch.utils.data.DataLoader(data, 5, shuffle=True)
    assert accuracy(model, data) == accuracy(model, loader) == 11 / 12
