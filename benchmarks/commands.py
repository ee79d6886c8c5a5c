"""Every command, method and runtime, from the command line and from Python, beside its bare passes.

Bare passes are the part of the Python call that is spent inside the network's programs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from PIL import Image
from timing import CNNVIZ, hardware, photos_in, run

import cnnviz_cli as cnnviz
from cnnviz_cli.explain.methods import METHODS

DATA = Path(__file__).parents[1] / "tests" / "data"
SMALL = {"model": DATA / "user-models" / "sequential.keras"}
RUNTIMES = {
    "ResNet-50, live": {"model": "resnet50", "runtime": "tensorflow"},
    "ResNet-50, PyTorch": {"model": "timm/resnet50.a1_in1k"},
    "small ViT, PyTorch": {"model": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"},
    "small, Keras": SMALL,
    "small, ONNX": {"model": DATA / "model-forms" / "stripes.onnx", "preprocess": "unit"},
    "small, .tflite": {"model": DATA / "model-forms" / "quantised.tflite", "preprocess": "raw"},
}


def explaining(method, image):
    def call(lens, out):
        return lens.gradcam(image, method=method).save(out)

    return ["gradcam", image, *(["--method", method] if method else [])], call


def jobs(photo, large, folder):
    """Each job's name, model, arguments and Python call."""
    predict = ["predict", photo], lambda lens, out: lens.predict(photo)
    own = {
        "predict": predict,
        **{
            name: explaining(name, photo)
            for name, method in METHODS.items()
            if not {"attention", "boxes"} & set(method.needs)
        },
        "gradcam, 12 megapixels": explaining(None, large),
        "activations": (
            ["activations", photo],
            lambda lens, out: lens.activations(photo).save(out),
        ),
        "activations --layer all": (
            ["activations", photo, "--layer", "all"],
            lambda lens, out: lens.activations(photo, "all").save(out),
        ),
        "filters --filters 0": (
            ["filters", "--filters", 0],
            lambda lens, out: lens.filters(filters=[0]).save(out),
        ),
        "check": (["check", photo], None),
        "figure": (["figure", photo, large], None),
    }
    for name, job in own.items():
        yield name, "ResNet-50", {"model": "resnet50"}, *job
    yield "audit, 102 photos", "small, Keras", SMALL, ["audit", folder], None
    for runtime, options in RUNTIMES.items():
        yield "predict", runtime, options, *predict
        yield "its default map", runtime, options, *explaining(None, photo)


def from_python(options, call, out):
    """The seconds of a repeat call, and of the passes in it."""
    lens, spent = cnnviz.load(**options), []
    backend = lens.session.probe.backend

    def timed(choose):
        def program(*arguments):
            chosen = choose(*arguments)

            def timed_run(inputs):
                start = time.perf_counter()
                outputs = chosen.run(inputs)
                spent.append(time.perf_counter() - start)
                return outputs

            return SimpleNamespace(batches=chosen.batches, run=timed_run)

        return program

    call(lens, out)
    backend.program, backend.low_precision_program = map(
        timed, (backend.program, backend.low_precision_program)
    )
    start = time.perf_counter()
    call(lens, out)
    return f"{time.perf_counter() - start:.3f} | {sum(spent):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--only", default="", help="just the jobs with this in their name")
    arguments = parser.parse_args()
    photo = photos_in(arguments.photos)[-1]
    print(f"{hardware()}\n\n| Job | Model | Command line, s | Python, s | Bare passes, s |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as out:
        large = Path(out, "large.jpg")
        Image.open(photo).convert("RGB").resize((4000, 3000)).save(large)
        for name, model, options, words, call in jobs(photo, large, arguments.photos):
            if arguments.only not in f"{name} {model}":
                continue
            target = os.path.join(out, "figure.pdf") if name == "figure" else out
            command = [*CNNVIZ, *words, *(f"--{key}={value}" for key, value in options.items())]
            if words[0] != "predict":
                command += ["-o", target]
            # A job is compiled by its second run.
            *_, last = (run(*command) for _ in range(1 if "runtime" in options else 3))
            inside = from_python(options, call, out) if call else " | "
            print(f"| {name} | {model} | {last.seconds:.2f} | {inside} |")
        print(f"| report | | {run(*CNNVIZ, 'report', out).seconds:.2f} | | |")


if __name__ == "__main__":
    main()
