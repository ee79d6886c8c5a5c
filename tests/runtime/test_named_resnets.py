"""The named ResNets' ready-made descriptions and programs, against the live Keras model."""

import numpy as np
import pytest
from support import SAMPLES, imported_by, pixels

from cnnviz_cli.models.catalogue import ARCHITECTURES
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.opening import open_probe

PHOTO = SAMPLES / "chelsea.png"


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_layer_and_the_gradient_are_the_live_model_s(name):
    ready, live = open_probe(name), open_probe(name, runtime="tensorflow")
    assert ready.model.description == live.model.description, "run scripts/describe-resnets"
    image = np.float32(pixels(PHOTO)[:224, :224])
    maps = [layer for layer in live.model.description.layers if layer.is_map]
    # A norm is folded into its convolution unless that is asked for, so ask with and without.
    for layers in (maps, [layer for layer in maps if layer.role != "convolution"][:9]):
        for ours, theirs in zip(
            *(p.activations(image, layers) for p in (ready, live)), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    ours, theirs = (p.forward(image, cam_layers(p.model, None)) for p in (ready, live))
    np.testing.assert_allclose(ours.logits, theirs.logits, atol=1e-3)
    target = Target(285, versus=281)
    np.testing.assert_allclose(
        ready.layer_gradients(ours, target), live.layer_gradients(theirs, target), atol=1e-7
    )


@pytest.mark.parametrize("command", ["gradcam", "predict", "activations"])
def test_the_first_call_imports_no_tensorflow(own_cache, command):
    modules, code = imported_by(command, PHOTO, "-m", "resnet18")
    assert (code, modules & {"tensorflow", "keras"}) == (0, set())


def test_a_cache_that_cannot_be_written_changes_nothing(own_cache, records):
    own_cache.write_text("a file in the way")
    (record,) = records("predict", PHOTO, "-m", "resnet18")
    assert record["predictions"][0]["index"] == 285
