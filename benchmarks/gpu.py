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
    out.mkdir(exist_ok=True)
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

    one = seconds(lambda: lens.gradcam(arrays[0]).heatmap, 50)
    batch = seconds(lambda: ours(arrays), 20)
    bare = seconds(lambda: ours(folder), 3)
    written = seconds(lambda: lens.gradcam(folder, out=tempfile.mkdtemp(dir=work)), 3)
    refined = seconds(lambda: lens.gradcam(arrays[0], method="refined"), 3)
    filters = seconds(lambda: lens.filters(filters=range(8)), 3)
    enlarged = np.array([result.on_image() for result in lens.gradcam(arrays)])

    with GradCAM(model, [model.layer4[-1]]) as peer:  # with PyTorch's defaults, so with TF32
        peer_one = seconds(lambda: peer(scaled(arrays[:1], device), None), 50)
        peer_batch = seconds(lambda: peer(scaled(arrays, device), None), 20)
        start = time.perf_counter()
        peer_folder(peer, paths, work / "peer", device)
        peer_written = time.perf_counter() - start

    print("| | cnnviz | pytorch-grad-cam |\n|---|---|---|")
    row("One array", f"{1000 * one:.1f} ms", f"{1000 * peer_one:.1f} ms")
    row(f"Batches of {BATCH} arrays", *(f"{BATCH / s:.0f} a second" for s in (batch, peer_batch)))
    row(f"{count} JPEGs, writing nothing", f"{count / bare:.0f} a second")
    row(f"{count} JPEGs to PNGs", *(f"{count / s:.0f} a second" for s in (written, peer_written)))
    row("`refined`; eight filters", f"{refined:.1f} s; {filters:.1f} s")

    # A second copy of the folder costs what the work itself costs, with no start-up in it.
    again = shutil.copytree(folder, work / "again")
    command_line(work, device, paths[0])
    once, twice = (
        statistics.median(command_line(work, device, *images) for _ in range(3))
        for images in ([folder], [folder, again])
    )
    after = f"{count / (twice - once):.0f} a second after start-up; {once:.1f} s in all"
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
