"""Whether the default filter pictures excite their filters more than photos do, and their cost."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import CNNVIZ, hardware, photos_in, run

LAYER = "layer3.3.conv2"


def mean_activations(pictures, side):
    """Pictures × filters, from the plain Keras model rather than cnnviz's runtime."""
    import keras
    from plain_keras import DEVIATION, MEAN, resnet50

    model = resnet50(side)
    features = keras.Model(model.input, model.get_layer(LAYER).output)
    batch = np.float32(
        [p.convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for p in pictures]
    )
    return features.predict((batch / 255 - MEAN) / DEVIATION, 8, verbose=0).mean(axis=(1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--keep", type=Path, help="where to keep a copy of the sheet")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        ours = run(*CNNVIZ, "filters", "--layer", LAYER, "--json", "-o", out)
        (record,) = ours.records
        sheet = Image.open(record["outputs"][0])
        tiles = [sheet.crop(tile["box"]) for tile in record["filters"]]
        if options.keep:
            shutil.copy(record["outputs"][0], options.keep)
    print(hardware())
    print(f"64 filters: {ours.seconds:.0f} s")
    best_photo = mean_activations(map(Image.open, photos_in(options.photos)), 224).max(axis=0)[:64]
    for side in (tiles[0].width, 224):
        wins = (mean_activations(tiles, side).diagonal() > best_photo).sum()
        print(f"Fed back at {side} pixels, {wins} of 64 tiles beat every photo")


if __name__ == "__main__":
    main()
