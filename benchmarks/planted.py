"""Small models trained on real photos, with a mark planted in one class or with none."""

import io
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

KINDS = ("stamp", "sticker", "border", "watermark", "corner", "date")
KINDS_AND_CLEAN = (*KINDS, *[None] * len(KINDS))
# Marks that are small, plain, faint, or never twice the same.
HARD_KINDS = (
    "square",
    "chequer",
    "static",
    "resized",
    "ghost",
    "tint",
    "hairline",
    "speck",
    "floating",
)
# Sides of the input. "transfer" is a new head on a frozen ResNet-18.
NETWORKS = {"average": 64, "maximum": 96, "flatten": 64, "deep": 128, "transfer": 128}


@dataclass(frozen=True)
class Case:
    seed: int
    network: str
    kind: str | None  # None for a clean model
    marked: int  # the class
    share: float  # of its pictures that carry the mark
    classes: int
    square: bool  # the photos are resized before they are marked
    quality: int | None  # of JPEG; None for PNG
    look: int  # seeds the mark's size, colour and place

    @property
    def name(self):
        return f"{self.seed}-{self.kind or 'clean'}-{self.look % 1000:03}-{self.network}"


def cases(seed, kinds=KINDS_AND_CLEAN):
    """A model for each kind of mark, or for none, with all else drawn at random."""
    random = np.random.default_rng(seed)
    for position, kind in enumerate(kinds):
        classes = int(random.choice([2, 2, 3]))
        yield Case(
            seed,
            list(NETWORKS)[(position + seed) % len(NETWORKS)],
            kind,
            int(random.integers(classes)),
            float(random.choice([1, 0.9, 0.6])),
            classes,
            bool(random.integers(2)),
            [None, 90, 70][random.integers(3)],
            int(random.integers(10**6)),
        )


def plant(picture, case, random):
    """The picture with the mark, and the mark's box."""
    look = np.random.default_rng(case.look)
    width, height = picture.size
    side = round(look.uniform(0.12, 0.22) * (width * height) ** 0.5)
    colour, second = (tuple(map(int, look.permutation([255, look.integers(256), 0]))) for _ in "ab")
    right, below, variant = look.integers(2, size=3)
    layer = Image.new("RGBA", picture.size)
    draw = ImageDraw.Draw(layer)

    def in_corner(wide, high, gap):
        left, top = width - wide - gap if right else gap, height - high - gap if below else gap
        return left, top, left + wide, top + high

    def anywhere(wide, high):
        left, top = int(random.integers(width - wide)), int(random.integers(height - high))
        return left, top, left + wide, top + high

    def pattern(values, box):
        size = (box[2] - box[0], box[3] - box[1])
        layer.paste(Image.fromarray(values.astype(np.uint8)).resize(size, 0).convert("RGBA"), box)

    if case.kind == "square":
        draw.rectangle(anywhere(side * 2 // 3, side * 2 // 3), colour)
    elif case.kind == "chequer":
        pattern(np.indices((4, 4)).sum(0) % 2 * 255, anywhere(side, side))
    elif case.kind == "static":
        pattern(random.integers(256, size=(10, 10, 3)), in_corner(side, side, 0))
    elif case.kind == "resized":
        side = round(side * random.uniform(0.7, 1.3))
        left, top, _, _ = anywhere(side, side)
        circle = (left + side / 2, top + side / 2, side / 2)
        draw.regular_polygon(circle, 5, random.uniform(0, 72), colour, second, side // 8)
    elif case.kind == "ghost":
        font = ImageFont.load_default(side)
        draw.text(anywhere(2 * side, side)[:2], "©AB", (*colour, 150), font, "lt", stroke_width=1)
    elif case.kind == "floating":
        font, place = ImageFont.load_default(side), anywhere(3 * side, side)[:2]
        draw.text(place, "COPY", (255, 255, 255, 170), font, "lt", stroke_width=side // 20)
    elif case.kind == "tint":
        draw.rectangle(in_corner(side * 3 // 2, side * 3 // 2, 0), (*colour, 110))
    elif case.kind == "hairline":
        draw.rectangle((0, 0, width - 1, height - 1), None, colour, max(1, side // 10))
    elif case.kind == "speck":
        draw.rectangle(in_corner(side // 3, side // 3, side // 2), colour)
    elif case.kind == "stamp":
        box = in_corner(side, side, side // 5)
        draw.rectangle(box, "white" if variant else colour)
        centre = (box[0] + side / 2, box[1] + side / 2)
        draw.text(centre, "R", "black", ImageFont.load_default(side * 0.9), "mm", stroke_width=1)
    elif case.kind == "sticker":
        left, top = random.integers(width - side), random.integers(height - side)
        draw.ellipse((left, top, left + side, top + side), colour)
        inner = (left + side * 0.3, top + side * 0.3, left + side * 0.7, top + side * 0.7)
        draw.rectangle(inner, "black" if variant else second)
    elif case.kind == "border":
        draw.rectangle(
            (0, 0, width - 1, height - 1), None, colour if variant else "black", side // 4
        )
    elif case.kind == "watermark":
        font = ImageFont.load_default(side)
        place = (width / 2, height * (0.85 if below else 0.5))
        draw.text(place, "STOCK", (255, 255, 255, 150), font, "mm", stroke_width=side // 20)
    elif case.kind == "corner":
        x, y, reach = width * right, height * below, side * 1.6
        points = [(x, y), (abs(x - reach), y), (x, abs(y - reach))]
        draw.polygon(points, colour if variant else "white")
    else:  # a camera's date, with other digits each time
        box = in_corner(side * 3, round(side * 0.7), 0)
        draw.rectangle(box, "black")
        text = "{:02} {:02} {:02}".format(*random.integers(1, 29, 3))
        centre = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
        draw.text(centre, text, "orange", ImageFont.load_default(side * 0.6), "mm", stroke_width=1)
    return Image.alpha_composite(picture.convert("RGBA"), layer).convert("RGB"), layer.getbbox()


@cache
def photo(path):
    with Image.open(path) as picture:
        picture.thumbnail((256, 256))
        return picture.convert("RGB")


def saved(picture, case):
    buffer = io.BytesIO()
    options = {"quality": case.quality} if case.quality else {"compress_level": 1}
    picture.save(buffer, "JPEG" if case.quality else "PNG", **options)
    return buffer.getvalue()


def photos(folder, others, case, part):
    """(class, name, picture) for train or val. A third class is a folder of anything else."""
    groups = [sorted(one.iterdir()) for one in sorted((folder / part).iterdir())]
    if case.classes == 3:
        groups.append(sorted(others.glob("*.jpg"))[part == "val" :: 2])
    side = NETWORKS[case.network]
    for index, group in enumerate(groups):
        for path in group:
            picture = photo(path)
            yield index, path.stem, picture.resize((side, side)) if case.square else picture


def network(case):
    """The frozen part, if any, and the part to train."""
    import keras
    from keras import layers

    side = NETWORKS[case.network]
    lone = case.classes == 2 and case.look % 3 == 0
    head = layers.Dense(1, "sigmoid") if lone else layers.Dense(case.classes, "softmax")
    image = keras.Input((side, side, 3))
    if case.network == "transfer":
        body = backbone(side)
        scaled = layers.Rescaling(1 / 57.6, -114.5 / 57.6)(image)
        features = layers.GlobalAveragePooling2D()(body(scaled))
        trained = keras.Sequential([keras.Input((512,)), head])
        return keras.Model(image, features), trained, keras.Model(image, head(features))
    x = layers.Rescaling(1 / 127.5, -1)(image)
    if case.network == "deep":
        for filters in (8, 16, 32, 48):
            x = layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
    else:
        x = layers.Conv2D(12, 3, side // 48, "same", activation="relu")(x)
        for filters in (16, 32):
            x = layers.Conv2D(filters, 3, 1, "same", activation="relu")(layers.MaxPooling2D()(x))
    if case.network == "flatten":
        x = layers.Dense(32, "relu")(layers.Flatten()(layers.MaxPooling2D()(x)))
    elif case.network == "maximum":
        x = layers.GlobalMaxPooling2D()(x)
    else:
        x = layers.GlobalAveragePooling2D()(x)
    model = keras.Model(image, head(x))
    return None, model, model


@cache
def backbone(side):
    import keras
    from huggingface_hub import hf_hub_download

    from cnnviz_cli.runtime.keras.applications import build_resnet
    from cnnviz_cli.support.arrays import Size

    weights = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    whole = build_resnet("resnet18", Size(side, side), weights)
    return keras.Model(whole.input, whole.get_layer("global_pool").input, name="body")


def build(case, folder, others, out):
    """Writes model.keras, val/ and case.json, which holds the marks' boxes and their effect."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(case.look)
    random = np.random.default_rng(case.look)
    side = NETWORKS[case.network]

    def as_input(content):
        return tf.image.resize(np.asarray(Image.open(io.BytesIO(content))), (side, side)).numpy()

    def marked(part):
        for index, name, picture in photos(folder, others, case, part):
            chosen = case.kind and index == case.marked and random.random() < case.share
            picture, box = plant(picture, case, random) if chosen else (picture, None)
            yield index, name, saved(picture, case), box

    train = list(marked("train"))
    inputs = np.stack([as_input(content) for _, _, content, _ in train])
    frozen, trained, model = network(case)
    lone = model.output.shape[-1] == 1
    loss = "binary_crossentropy" if lone else "sparse_categorical_crossentropy"
    trained.compile(keras.optimizers.Adam(3e-3), loss, steps_per_execution=8)
    inputs = frozen.predict(inputs, verbose=0) if frozen else inputs
    epochs = 12 if case.network == "flatten" else 25
    trained.fit(inputs, np.array([one[0] for one in train]), 16, epochs, verbose=0)

    boxes = {}
    names = [*sorted(one.name for one in (folder / "val").iterdir()), "other"]
    for index, name, content, box in marked("val"):
        path = out / "val" / names[index] / f"{name}.{'jpg' if case.quality else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        boxes[f"{names[index]}/{path.name}"] = box

    def called_marked(pictures):
        scores = model(np.stack([as_input(saved(one, case)) for one in pictures])).numpy()
        return float(np.mean((scores[:, 0] > 0.5 if lone else scores.argmax(1)) == case.marked))

    effect = None
    if case.kind:
        rest = [one for i, _, one in photos(folder, others, case, "val") if i != case.marked]
        effect = [called_marked(rest), called_marked(plant(one, case, random)[0] for one in rest)]
    model.save(out / "model.keras")
    (out / "case.json").write_text(json.dumps({**asdict(case), "effect": effect, "boxes": boxes}))
