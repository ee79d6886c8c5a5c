"""The Python interface, on files and on live models."""

import dataclasses
import os
import pickle
import random
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from support import BOTH, HORIZONTAL, MODELS, STRIPES, VERTICAL, copy, pixels, stored, taped_gradcam

import cnnviz
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.scores import Store

NAMES = ["horizontal", "vertical", "plain"]
MODEL = ["-m", STRIPES, "--labels", MODELS / "labels.txt", "--runtime", "tensorflow"]
RGB = pixels(BOTH)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def lens():
    return cnnviz.load(STRIPES, labels=NAMES, runtime="tensorflow")


def small(*extra, library=keras):
    library.utils.set_random_seed(0)
    kinds = library.layers
    return library.Sequential(
        [
            library.Input((16, 16, 3)),
            kinds.Rescaling(1 / 255),
            *extra,
            kinds.Conv2D(4, 3, activation="relu", name="c2", activity_regularizer="l2"),
            kinds.GlobalAveragePooling2D(),
            kinds.Dense(2, "softmax"),
        ]
    )


@pytest.mark.slow
def test_only_notify_is_heard_in_a_new_process(own_cache):
    script = (
        "import sys, cnnviz_cli as c; say = lambda m: print(m.split()[0], file=sys.stderr)\n"
        f"c.load({str(STRIPES)!r}, notify=say).predict({str(BOTH)!r}); say('End')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr.split()) == ("", ["Reading", str(STRIPES), "Compiling", "End"])


def test_importing_is_light():
    script = "import sys, cnnviz as c; c.CnnvizError; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "PIL", "keras", "typer"} & set(modules)
    assert all(getattr(cnnviz, name).__name__ == name for name in cnnviz.__all__)


@pytest.mark.parametrize(
    ("call", "command"),
    [
        (lambda x: x.gradcam(BOTH, "vertical"), ["gradcam", BOTH, "--class", 1]),
        (
            lambda x: x.gradcam(BOTH, versus=2, style="clear"),
            ["gradcam", BOTH, "--versus", 2, "--style", "clear"],
        ),
        (
            lambda x: x.gradcam(BOTH, top=2, method=["gradcam", "layercam"], save="npy"),
            ["gradcam", BOTH, "--top=2", "--method=gradcam", "--method=layercam", "--save=npy"],
        ),
        (lambda x: x.activations(BOTH, top=2), ["activations", BOTH, "--top", 2]),
        (
            lambda x: x.filters(filters=range(2), steps=2),
            ["filters", "--filters", "0-1", "--steps", 2],
        ),
    ],
)
def test_results_save_the_command_line_s_own_files(lens, records, call, command):
    printed, found = records(*command, *MODEL, "-o", "theirs"), call(lens)
    files = ("outputs", "overview")
    assert found.records == [{k: v for k, v in one.items() if k not in files} for one in printed]
    main = found.save("ours")
    ours, theirs = ({x.name: x.read_bytes() for x in Path(f).iterdir()} for f in ("ours", "theirs"))
    assert ours == theirs
    if "--save=npy" in command:
        return
    assert np.array_equal(pixels(found.save("named.png")), found.picture)
    assert stored("named.png")["settings"] == stored(main)["settings"]
    assert found._repr_png_().startswith(b"\x89PNG")


def test_an_audit_writes_nothing_until_it_saves_the_command_line_s_page(lens, records):
    for name, source in (
        ("horizontal/a", HORIZONTAL),
        ("vertical/b", VERTICAL),
        ("plain/c", VERTICAL),
    ):
        copy(source, f"val/{name}.png")
    found = lens.audit("val")
    assert (found.accuracy, os.listdir()) == (pytest.approx(2 / 3, abs=1e-3), ["val"])
    (printed,) = records("audit", "val", *MODEL, "-o", "theirs")
    page = Path(printed.pop("outputs")[0])
    assert found.record == printed
    assert found.save("ours").read_bytes() == page.read_bytes()
    assert found.save("a.html") == found.save("a.html")
    assert "srcdoc" in found._repr_html_()
    assert lens.audit("val", against=lens).record["against"]["broken"] == 0


def test_check_figure_and_report_give_the_command_line_s_records(lens, cli, records):
    copy(HORIZONTAL, "val/horizontal/a.png")
    copy(HORIZONTAL, "val/vertical/b.png")
    found = lens.check("val", expect_folders=True)
    assert (found.passed, bool(found), os.listdir()) == (False, False, ["val"])
    assert [text.partition(":")[0] for text in found.failures] == ["val/vertical/b.png"]
    printed = cli("check", "val", "--expect-folders", *MODEL, "--json").records
    assert lens.check("val", expect_folders=True, out="cnnviz-out").records == printed
    assert lens.check(HORIZONTAL, expect=0, junit="junit.xml").passed
    assert 'failures="0"' in Path("junit.xml").read_text()

    figure = lens.figure([BOTH, VERTICAL], target=[0, 1], width="9cm")
    arguments = [BOTH, VERTICAL, "--class", 0, "--class", 1, "--width", "9cm", *MODEL]
    (printed,) = records("figure", *arguments, "-o", "theirs.pdf")
    assert {**figure.record, "outputs": ["theirs.pdf"]} == printed
    assert figure.save("ours.pdf").read_bytes() == Path("theirs.pdf").read_bytes()
    assert len(lens.figure([RGB, RGB[::-1]], model=[lens]).record["results"]) == 4

    records("report", "cnnviz-out", "-o", "theirs.html")
    assert cnnviz.report("cnnviz-out").read_bytes() == Path("theirs.html").read_bytes()
    assert cnnviz.list_models() == records("models")
    assert lens.classes("vert") == records("classes", "vert", *MODEL)


def test_several_maps_shards_and_skipping(lens):
    found = lens.gradcam(BOTH, [1, 0])
    assert [one.prediction.index for one in (found, *found.maps)] == [1, 1, 0]
    assert [len(one.maps) for one in lens.gradcam([BOTH, RGB], [[0, 1]])] == [2, 2]
    images = [BOTH, HORIZONTAL, VERTICAL]
    assert len(lens.gradcam(images, shard=(1, 2), out="out")) == 2
    (rest,) = lens.gradcam(images, out="out", skip_existing=True)
    assert (rest.record["image"], len(os.listdir("out"))) == (str(HORIZONTAL), 3)


def test_results_can_be_pickled_and_then_saved():
    copy(BOTH, "val/class 0/a.png")
    lens = cnnviz.load(small())
    assert pickle.loads(pickle.dumps(lens.predict(BOTH))) == lens.predict(BOTH)
    for number, (found, suffix) in enumerate(
        [
            (lens.gradcam(BOTH), "png"),
            (lens.activations(RGB), "png"),
            (lens.filters(filters=0, steps=2), "png"),
            (lens.figure(BOTH), "svg"),
            (lens.audit("val"), "html"),
        ]
    ):
        content = pickle.dumps(found)
        assert b"keras.src" not in content
        again, name = pickle.loads(content), f"{number}.{suffix}"
        assert again.records == found.records
        assert again.save(f"a/{name}").read_bytes() == found.save(f"b/{name}").read_bytes()


@pytest.mark.slow
def test_watch_serves_a_pytorch_loop_without_tensorflow():
    pytest.importorskip("torch")
    script = f"""
import sys, torch, cnnviz
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
watch = cnnviz.Watch(
    [{str(BOTH)!r}, torch.rand(3, 16, 16)], "run", truth=torch.tensor([1, 0]), labels=["a", "b"],
    input_size=16, preprocess="unit", output="logits",
)
for epoch in range(2):
    nn.init.constant_(model[3].bias, 100 * epoch)
    watch(model)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)
    sheet = stored("run/epochs.png")
    assert sheet["columns"] == ["Epoch 1", "Epoch 2"]
    assert sheet["rows"] == ["both.png\ntrue: b", "true: a"]
    first, second = (stored(f"run/epoch-00{n}/01-both.png")["class"]["logit"] for n in (1, 2))
    assert second - first == pytest.approx(100, abs=1e-3)


def test_a_live_pytorch_module():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    body = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    module = nn.Sequential(*body, nn.Linear(4, 2))
    lens = cnnviz.load(module, input_size=16, preprocess="unit", output="logits")
    batch = torch.tensor(NOISE[:2]).permute(0, 3, 1, 2) / 255
    for _ in range(2):
        found = lens.gradcam(batch, torch.tensor(1))
        assert module.training
        own = module.eval()(batch)[:, 1].tolist()
        assert [one.prediction.logit for one in found] == pytest.approx(own, abs=1e-5)
        nn.init.normal_(module.train()[-1].weight)


def test_model_options_take_python_values():
    forms = MODELS.parent / "model-forms"
    lens = cnnviz.load(
        forms / "image_and_facts.keras", input={"facts": [2, 0]}, runtime="tensorflow"
    )
    assert lens.predict(BOTH)[0].probability == pytest.approx(0.8808, abs=1e-3)
    with pytest.raises(TypeError, match="Did you mean labels"):
        cnnviz.load(STRIPES, label=NAMES)


def test_results_are_frozen_show_labels_as_text_and_replace_only_their_like():
    copy(BOTH, "in.png")
    lens = cnnviz.load(STRIPES, labels={"b": 1, "<i>": 0, "c": 2}, runtime="tensorflow")
    found = lens.gradcam("in.png", 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.peak = None
    with pytest.raises(ValueError, match="read-only"):
        found.heatmap[0] = 0
    found.record["class"].clear()
    assert found.record["class"]["label"] == "<i>"
    assert all("&lt;i&gt;" in one._repr_html_() for one in (found, lens.predict(RGB)))
    assert found.on_image()[found.peak[::-1]] > 0.95
    assert found.save("a.png") == found.save("a.png")
    for name in ("in.png", "a.jpg"):
        with pytest.raises(cnnviz.CnnvizError, match=r"another name|Give a \.png"):
            found.save(name)
    assert Path("in.png").read_bytes() == BOTH.read_bytes()
    assert lens.gradcam(RGB).save("out") != lens.gradcam(RGB[::-1]).save("out")


def test_every_form_of_an_image_gives_the_same_answer(lens):
    sideways = Image.fromarray(np.rot90(RGB))
    sideways.getexif()[0x112] = 6
    forms = [
        *(
            str(BOTH),
            Image.fromarray(RGB),
            sideways,
            RGB,
            RGB / 255,
            np.float32(RGB),
            RGB.astype(int),
        ),
        *(RGB.astype(np.uint16) * 257, tf.constant(RGB), np.moveaxis(RGB, 2, 0)),
        np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)]),
    ]
    assert lens.predict(forms) == [lens.predict(BOTH)] * len(forms)
    batch = np.stack([pixels(HORIZONTAL), pixels(VERTICAL)])
    for several in (batch, batch[..., 0], np.array([str(HORIZONTAL), str(VERTICAL)])):
        assert [one[0].label for one in lens.predict(several)] == NAMES[:2]
    assert len(lens.predict(batch[:1])) == 1
    assert [one.prediction.index for one in lens.gradcam(batch, np.array([1, 0]))] == [1, 0]
    x, y = lens.gradcam(RGB.repeat(3, 1), "vertical").peak
    assert (56 <= x / 3 <= 84, 58 <= y <= 86) == (True, True)


def test_an_unclear_range_says_what_to_pass(lens):
    for unclear in (RGB / 127.5 - 1, RGB / 100, RGB * 16.0):
        with pytest.raises(cnnviz.ImageError, match=r"uint8.*--range LOW,HIGH"):
            lens.predict(unclear)
    told = cnnviz.load(STRIPES, labels=NAMES, runtime="tensorflow", range=(-1, 1))
    assert told.predict(RGB / 127.5 - 1) == lens.predict(RGB)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x.predict("nope.png"), "nope.png: no such file"),
        (lambda x: x.predict(None), "no picture"),
        (lambda x: x.predict(RGB * np.nan), "NaN"),
        (lambda x: x.predict(np.zeros((32, 32, 2), np.uint8)), "2 channels"),
        (lambda x: x.gradcam(RGB, "vertcal"), r"(?s)Did you mean vertical.*lens\.labels"),
        (lambda x: x.gradcam(RGB, -1), "out of range"),
        (lambda x: x.gradcam([RGB], [0, 1]), "2 classes for 1 image"),
        (lambda x: x.gradcam(RGB, method="gradcan"), "method="),
        (lambda x: x.gradcam(RGB, layer=-1), "layer takes a name"),
        (lambda x: x.predict((RGB[None], np.arange(1))), "without their labels"),
        (lambda x: x.gradcam(RGB, alpha=2), "between"),
        (lambda x: cnnviz.load(STRIPES, preprocess="units"), "Did you mean unit"),
        (lambda x: cnnviz.load(small(), labels=NAMES), "2 classes"),
        (lambda x: cnnviz.load(keras.Sequential([layers.Dense(1)])), "no weights yet"),
        (lambda x: cnnviz.load(3), "no model"),
    ],
)
def test_errors(lens, call, words):
    with pytest.raises(cnnviz.CnnvizError, match=words):
        call(lens)


class Counting(layers.Layer):
    """Counts its traces in Python and its calls in a variable, and keeps its last output."""

    traces = 0

    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, images):
        Counting.traces += 1
        self.calls.assign_add(1)
        self.last = [images]
        return images


def state_of(model):
    attributes = [{k: id(v) for k, v in vars(one).items()} for one in (model, *model.layers)]
    values = [np.asarray(variable).tolist() for variable in model.variables]
    return (
        attributes,
        values,
        list(map(float, model.losses)),
        random.getstate(),
        np.random.get_state()[2],
    )


def test_a_live_model_is_seen_as_it_is_at_each_call_and_left_as_it_was(capfd):
    model = small(Counting(), normal := layers.Normalization())
    lens, image = cnnviz.load(model), NOISE[0]
    features = keras.Sequential(model.layers[:-2])

    def compare():
        own = model(np.float32(NOISE[:1]))[0]
        before = state_of(model)
        found = lens.gradcam(image, 1)
        assert state_of(model) == before
        assert found.prediction.probability == pytest.approx(float(own[1]), abs=1e-5)
        kernel = model.layers[-1].get_weights()[0]
        expected = taped_gradcam(
            features, lambda x: tf.reduce_mean(x, (1, 2)) @ kernel, np.float32(NOISE[:1]), 1
        )
        np.testing.assert_allclose(found.heatmap, expected, atol=1e-4)
        return found

    first = compare()
    model.layers[-1].set_weights(
        [w + 1 for w in model.layers[-1].get_weights()[:1]] + [np.float32([0, 1])]
    )
    second = compare()
    assert stored(first.save("out"))["model_digest"] != stored(second.save("out"))["model_digest"]
    assert len(list(Path("out").iterdir())) == 2
    Counting.traces = 0
    for bias in range(3):
        model.layers[-1].bias.assign([0, bias])
        assert lens.gradcam(NOISE[bias].repeat(bias + 1, 0)).record["model"] == model.name
    assert Counting.traces == 0
    normal.adapt(NOISE / 255)
    compare()
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("stopped_by", ["worker", "caller"])
def test_no_thread_goes_on_with_the_model_after_ctrl_c(monkeypatch, stopped_by):
    """In a notebook the next cell may train it, and the traceback stays alive."""
    monkeypatch.setattr("cnnviz_cli.support.machine.cores", lambda: 2)
    for number in range(8):
        copy(BOTH, f"val/{number}.png")
    read, under_way, workers, passes = Session.read, threading.Event(), [], []

    def interrupt(*_):
        raise KeyboardInterrupt

    def reading(session, path):
        photo = read(session, path)
        if path.stem == "0":
            assert under_way.wait(60)
            return interrupt() if stopped_by == "worker" else photo
        workers.append(threading.current_thread())
        under_way.set()
        for number in range(10_000):  # an audit would not run the same pixels twice
            passes.append(session.probe.logits([photo.pixels + number / 100]))
        return photo

    monkeypatch.setattr(Session, "read", reading)
    monkeypatch.setattr(Store, "add", interrupt)
    with pytest.raises(KeyboardInterrupt) as _kept:
        cnnviz.load(small()).audit("val")
    assert workers
    assert not any(worker.is_alive() for worker in workers)
    assert len(passes) < 10_000


def test_a_refused_model_is_left_as_it_was():
    class Noisy(layers.Dropout):
        def call(self, images):
            return super().call(images, training=True)

    model = small(Noisy(0.5))
    before = state_of(model)
    with pytest.raises(cnnviz.CnnvizError, match="not a pure function"):
        cnnviz.load(model)
    assert state_of(model) == before


@pytest.mark.parametrize("name", ["keras", "tf_keras"])
def test_mixed_precision_is_explained_in_float32_and_stays_mixed(name):
    library = pytest.importorskip(name)
    plain = small(library=library)
    library.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        mixed = small(library=library)
    finally:
        library.mixed_precision.set_global_policy("float32")
    mixed.set_weights(plain.get_weights())
    found = cnnviz.load(mixed).gradcam(NOISE[0], 1)
    assert found.prediction.probability == pytest.approx(float(plain(NOISE[:1])[0, 1]), abs=1e-5)
    assert mixed(NOISE[:1]).dtype == tf.bfloat16


def test_a_named_model_leaves_the_caller_s_keras_alone():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        number = int(layers.Dense(1).name.partition("_")[2] or 0)
        before = random.getstate(), np.random.get_state()[2]
        cnnviz.load("resnet18", weights="random", input_size=32, runtime="tensorflow")
        assert (random.getstate(), np.random.get_state()[2]) == before
        after = layers.Dense(1)
        assert (after.name, after.compute_dtype) == (f"dense_{number + 1}", "float16")
    finally:
        keras.mixed_precision.set_global_policy("float32")


def train(*callbacks):
    keras.utils.set_random_seed(0)  # random layers take their seeds as they are made
    model = small(layers.RandomFlip(), layers.BatchNormalization(), layers.Dropout(0.3))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    fitted = model.fit(NOISE, np.arange(16) % 2, 4, 3, verbose=0, callbacks=list(callbacks))
    return [weights.tolist() for weights in model.get_weights()], fitted.history


def test_watch_draws_each_epoch_and_changes_no_weight():
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    watch = cnnviz.Watch(
        [NOISE[0], BOTH], "run", labels=["a", "b"], target=[0, "b"], tensorboard=True
    )
    assert train(watch) == train()
    made = [stored(f"run/epoch-00{epoch}/02-both.png") for epoch in (1, 2, 3)]
    assert {one["class"]["label"] for one in made} == {"b"}
    assert len({one["class"]["logit"] for one in made}) == 3
    assert stored("run/epochs.png")["columns"] == ["Epoch 1", "Epoch 2", "Epoch 3"]
    events = [e for path in Path("run/cnnviz").iterdir() for e in EventFileLoader(str(path)).Load()]
    logged = sorted((value.tag, event.step) for event in events for value in event.summary.value)
    assert logged == [(tag, step) for tag in ("01-image", "02-both") for step in range(3)]


def test_watch_refuses_before_training_and_only_warns_during_it():
    with pytest.raises(TypeError, match="Did you mean input_size"):
        cnnviz.Watch(BOTH, inputsize=16)
    with pytest.raises(cnnviz.CnnvizError, match="no layer 'c3'"):
        train(cnnviz.Watch(BOTH, layer="c3"))
    copy(BOTH, "run/epoch-002/01-both.png")
    with pytest.warns(UserWarning, match="epoch 2.*did not write"):
        train(cnnviz.Watch(BOTH, "run"))
    assert stored("run/epochs.png")["columns"] == ["Epoch 1", "Epoch 3"]


def test_a_second_fit_adds_to_the_first_one_s_pictures():
    model, watch = small(), cnnviz.Watch(BOTH, "run")
    model.compile("adam", "sparse_categorical_crossentropy")
    for epochs in (2, 1):
        model.fit(NOISE, np.arange(16) % 2, epochs=epochs, verbose=0, callbacks=[watch])
    assert stored("run/epochs.png")["columns"] == ["Epoch 1", "Epoch 2", "Epoch 3"]


def test_another_run_in_the_same_folder_loses_and_mixes_nothing():
    def fit(**epochs):
        model = small()
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(NOISE, np.arange(16) % 2, callbacks=[cnnviz.Watch(BOTH, "run")], **epochs)

    def files(folder):
        return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).glob("**/*.png")}

    fit(epochs=3)
    first = files("run")
    copy(BOTH, "run/epoch-002/mine.png")
    fit(initial_epoch=1, epochs=2)
    kept = {"epoch-001/01-both.png": first.pop("epoch-001/01-both.png")}
    assert files("run/earlier-1") == first
    assert kept.items() <= files("run").items()
    assert sorted(os.listdir("run")) == ["earlier-1", "epoch-001", "epoch-002", "epochs.png"]
    assert sorted(os.listdir("run/epoch-002")) == ["01-both.png", "mine.png"]
    assert stored("run/epochs.png")["columns"] == ["Epoch 2"]


def test_a_subclass_is_seen_with_its_flags_as_they_are():
    class Flagged(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.flips = small(), False

        def call(self, images):
            return self.body(255 - images if self.flips else images)

    model = Flagged()
    model(batch := np.float32(NOISE[:1]))
    lens = cnnviz.load(model)
    for model.flips in (False, True):
        found = sorted(lens.predict(NOISE[0]), key=lambda one: one.index)
        assert [one.probability for one in found] == pytest.approx(
            model(batch).numpy()[0], abs=1e-5
        )


def test_arguments_as_a_training_script_has_them():
    lens = cnnviz.load(model := small())
    images = np.float32(NOISE[:2] / NOISE[:2].max() * 1.0000002)
    found = lens.gradcam(images, tf.constant([[1.0], [0.0]]), layer=model.get_layer("c2"))
    assert [(one.prediction.index, one.layer) for one in found] == [(1, "c2"), (0, "c2")]
