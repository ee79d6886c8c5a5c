"""Trains twin models on studio pictures, one with shuffled backgrounds, and audits both."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import cnnviz
from cnnviz_cli.audit.checks.background import opacity, subject_of, without_subject

SIDE, MOST_EACH, COPIES, EPOCHS = 64, 400, 4, 8


def network(classes):
    import keras
    from keras import layers

    body = [keras.Input((SIDE, SIDE, 3)), layers.Rescaling(1 / 127.5, -1)]
    for filters in (12, 24, 32):
        body += [layers.Conv2D(filters, 3, 2, "same", activation="relu")]
    model = keras.Sequential([*body, layers.GlobalMaxPooling2D(), layers.Dense(classes, "softmax")])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    return model


def shuffled(pictures, random):
    """Each subject on any picture's background or, a quarter of the time, on a plain grey."""
    cuts = [(x, subject) for x in pictures if (subject := subject_of(x)) is not None]
    backdrops = [without_subject(*cut) for cut in cuts]
    for x in pictures:
        if (subject := subject_of(x)) is not None:
            kept = opacity(x, subject)[..., None]
            plain = random.random() < 0.25
            behind = (
                random.choice([0, 128, 255]) if plain else backdrops[random.integers(len(cuts))]
            )
            x = kept * x + (1 - kept) * behind
        yield x


def main():
    import keras

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders, such as PlantVillage's potatoes")
    parser.add_argument("work", type=Path, help="where the models are kept between runs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folders = sorted(folder for folder in options.photos.iterdir() if folder.is_dir())
    files = [sorted(folder.iterdir())[:MOST_EACH] for folder in folders]
    train, held_out = (
        [(file, index) for index, own in enumerate(files) for file in own[half::2]]
        for half in (0, 1)
    )
    options.work.mkdir(parents=True, exist_ok=True)
    for name in ("plain", "shuffled"):
        if not (path := options.work / f"{name}-{options.seed}.keras").exists():
            keras.utils.set_random_seed(options.seed)
            random = np.random.default_rng(options.seed)
            pictures = [
                np.asarray(Image.open(f).convert("RGB").resize((SIDE, SIDE))) for f, _ in train
            ]
            copies = [
                np.rot90(x, turn)
                for turn in range(COPIES)
                for x in (pictures if name == "plain" else shuffled(pictures, random))
            ]
            labels = np.tile([index for _, index in train], COPIES)
            weights = dict(enumerate(len(labels) / len(folders) / np.bincount(labels)))
            model = network(len(folders))
            model.fit(np.float32(copies), labels, epochs=EPOCHS, class_weight=weights, verbose=0)
            model.save(path)
        pictures = [Image.open(file).resize((SIDE, SIDE)) for file, _ in held_out]
        record = cnnviz.load(path).audit(pictures, truth=[index for _, index in held_out]).record
        print(f"{name}: accuracy {record['accuracy']:.1%}")
        for check in record["checks"]:
            print(f"  {check['status']:8} {check['name']:11} {check['summary']}")


if __name__ == "__main__":
    main()
