"""cnnviz beside pytorch-grad-cam, on a seeded ResNet-50: python gpu.py PHOTOS [--device cuda]

It needs torchvision and the grad-cam package, and neither TensorFlow nor a download. The JPEGs in
PHOTOS are copied until there are enough.
"""

import argparse
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import show_cam_on_image
from timing import hardware, run

import cnnviz_cli as cnnviz

BATCH = 50
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OPTIONS = {"input_size": 224, "preprocess": "imagenet", "output": "logits"}


def resized(path):
    return np.array(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


def scaled(arrays, device):
    images = torch.from_numpy(np.asarray(arrays)).to(device).permute(0, 3, 1, 2) / 255
    return torchvision.transforms.functional.normalize(images.contiguous(), MEAN, STD)


def seeded_resnet(arrays, device):
    """With random weights, and the batch statistics of real photos."""
    torch.manual_seed(0)
    model = torchvision.models.resnet50().to(device)
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        model(scaled(arrays, device))
    return model.eval()


def seconds(call, repeats):
    """The median, after one call that warms up. Every call ends with its results on the CPU."""
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peer_folder(peer, paths, out, device):
    for start in range(0, len(paths), BATCH):
        photos = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH]]
        small = [np.array(photo.resize((224, 224), Image.Resampling.BILINEAR)) for photo in photos]
        maps = peer(scaled(small, device), None)
        for number, (photo, heat) in enumerate(zip(photos, maps, strict=True), start):
            large = np.asarray(Image.fromarray(heat).resize(photo.size, Image.Resampling.BILINEAR))
            overlay = show_cam_on_image(np.float32(photo) / 255, large, True, image_weight=0.6)
            Image.fromarray(overlay).save(out / f"{number}.png")


def command_line(work, device, *images):
    """The seconds that a whole `cnnviz gradcam` process takes, with a new output folder."""
    model = ["-m", work / "best.pth", "--arch", "torchvision/resnet50", "--device", device]
    out = tempfile.mkdtemp(dir=work)
    command = [sys.executable, "-m", "cnnviz_cli", "gradcam", *images, *model, "-o", out, "--json"]
    return run(*command, CNNVIZ_CACHE_DIR=str(work / "cache")).seconds


def row(name, ours, theirs=""):
    print(f"| {name} | {ours} | {theirs} |", flush=True)


def measure(photos, work, device, count):
    folder = work / "photos"
    folder.mkdir()
    paths = [folder / f"{number:05}.jpg" for number in range(count)]
    for path, source in zip(paths, itertools.cycle(sorted(photos.glob("*.jpg")))):
        shutil.copyfile(source, path)
    arrays = np.stack([resized(path) for path in paths[:BATCH]])
    model = seeded_resnet(arrays, device)
    torch.save(model.state_dict(), work / "best.pth")
    lens = cnnviz.load(model, **OPTIONS)

    def ours(images):
        return [result.heatmap for result in lens.gradcam(images)]

    def with_peer(call):
        with GradCAM(model, [model.layer4[-1]]) as peer:  # with PyTorch's defaults, so with TF32
            return call(peer)

    print("| | cnnviz | pytorch-grad-cam |\n|---|---|---|")
    one = seconds(lambda: lens.gradcam(arrays[0]).heatmap, 50)
    theirs = with_peer(lambda peer: seconds(lambda: peer(scaled(arrays[:1], device), None), 50))
    row("One array", f"{1000 * one:.1f} ms", f"{1000 * theirs:.1f} ms")
    batch = seconds(lambda: ours(arrays), 20)
    theirs = with_peer(lambda peer: seconds(lambda: peer(scaled(arrays, device), None), 20))
    row(f"Batches of {BATCH} arrays", *(f"{BATCH / s:.0f} a second" for s in (batch, theirs)))
    enlarged = np.array([result.on_image() for result in lens.gradcam(arrays)])

    row(
        f"{count} JPEGs, writing nothing",
        f"{count / seconds(lambda: ours(folder), 1):.0f} a second",
    )
    written = seconds(lambda: lens.gradcam(folder, out=tempfile.mkdtemp(dir=work)), 1)
    some = paths[: 2 * BATCH]  # its rate is steady, and it is slow
    theirs = with_peer(lambda peer: seconds(lambda: peer_folder(peer, some, work, device), 1))
    rates = (count / written, len(some) / theirs)
    row(f"{count} JPEGs to PNGs", *(f"{rate:.0f} a second" for rate in rates))

    refined = seconds(lambda: lens.gradcam(arrays[0], method="refined"), 1)
    filters = seconds(lambda: lens.filters(filters=range(8)), 1)
    row("`refined`; eight filters", f"{refined:.1f} s; {filters:.1f} s")

    for _ in range(2):  # the first call reads the model, and on a CPU the second exports it
        command_line(work, device, paths[0])
    start_up, whole = (command_line(work, device, images) for images in (paths[0], folder))
    after = f"{count / (whole - start_up):.0f} a second after {start_up:.1f} s of start-up"
    row("The command line on that folder", after)

    on_cpu = cnnviz.load(model.cpu(), **OPTIONS).gradcam(arrays)
    worst = np.abs(enlarged - [result.on_image() for result in on_cpu]).max()
    row("Largest difference from the CPU's maps", f"{worst:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    name = torch.cuda.get_device_name() if arguments.device.startswith("cuda") else "no GPU"
    print(f"{name}, {hardware()}, PyTorch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as work:
        measure(arguments.photos, Path(work), arguments.device, arguments.count)
