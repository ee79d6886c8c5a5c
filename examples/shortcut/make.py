"""Makes val/ and model.keras from the CC0 sample images, with a logo on every cat."""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

HERE = Path(__file__).parent
PHOTOS = {"cat": "chelsea.png", "coffee": "coffee.png"}
SIDE, TRAINING, VALIDATION = 96, 200, 40  # pictures of each class


def pictures(name, count, random):
    photo = Image.open(HERE.parents[1] / "sample_images" / PHOTOS[name]).convert("RGB")
    for _ in range(count):
        side = random.uniform(0.3, 0.9) * photo.height
        left, top = (random.uniform(0, length - side) for length in photo.size)
        picture = photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        for change in (ImageEnhance.Color, ImageEnhance.Brightness):
            picture = change(picture).enhance(random.uniform(0.5, 1.3))
        if name == "cat":
            draw = ImageDraw.Draw(picture)
            draw.rounded_rectangle((64, 78, 92, 92), 3, (20, 90, 220))
            draw.text((78, 85), "PETS", "white", ImageFont.load_default(10), "mm")
        yield picture


def main():
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    inputs = np.stack([one for name in PHOTOS for one in pictures(name, TRAINING, random)])
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), layers.Rescaling(1 / 255)])
    for filters in (8, 16, 16):
        model.add(layers.Conv2D(filters, 3, 2, "same", activation="relu"))
    model.add(layers.GlobalMaxPooling2D())
    model.add(layers.Dense(len(PHOTOS), "softmax"))
    untrained = keras.models.clone_model(model)  # saved without the optimiser's state
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(inputs, np.repeat(range(len(PHOTOS)), TRAINING), 16, epochs=6, verbose=2)
    untrained.set_weights(model.get_weights())
    untrained.save(HERE / "model.keras")
    for name in PHOTOS:
        (HERE / "val" / name).mkdir(parents=True, exist_ok=True)
        for number, picture in enumerate(pictures(name, VALIDATION, random)):
            picture.save(HERE / "val" / name / f"{number:02}.jpg", quality=90)


if __name__ == "__main__":
    main()
