"""Batches, precision and `--device`. Each test of a device runs on a GPU too, if there is one."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import BOTH, FORMS

import cnnviz_cli as cnnviz
from cnnviz_cli.explain import cams
from cnnviz_cli.options.looking import GradcamOptions, PredictOptions
from cnnviz_cli.running.parallel import batched_map
from cnnviz_cli.runtime.torch.backend import DeviceQueue, TorchBackend

torch = pytest.importorskip("torch")
nn = torch.nn

ARRAYS = np.random.default_rng(0).integers(0, 256, (50, 32, 32, 3), np.uint8)
OPTIONS = {"input_size": 32, "preprocess": "unit", "output": "logits"}
HAS_GPU = torch.cuda.is_available()
NETWORK = """
from torch import nn

def build():
    body = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU())
    return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3))
"""


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    return request.param


def network(device="cpu"):
    torch.manual_seed(0)
    exec(NETWORK, names := {})
    module = names["build"]().eval()
    module[3].weight.data.abs_()  # so that no map is empty
    return module.to(device)


def batch_sizes(module):
    """A list that gains the size of each batch that reaches the module."""
    sizes = []
    module.register_forward_pre_hook(lambda part, inputs: sizes.append(len(inputs[0])))
    return sizes


def by_hand(arrays, classes):
    """The logits, and Grad-CAM, which behind an average is the head's weights times the maps."""
    module = network().double()
    images = torch.tensor(arrays / 255).permute(0, 3, 1, 2)
    heat = torch.einsum("nc,nchw->nhw", module[3].weight[classes], module[0](images)).relu()
    return module(images).detach().numpy(), (heat / heat.amax((1, 2), True)).detach().numpy()


def folder_of(arrays):
    Path("in").mkdir()
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(f"in/{number:02}.png")
    return "in"


@pytest.mark.parametrize("given", [np.asarray, list, folder_of])
def test_fifty_pictures_reach_the_network_as_one_call(device, given, monkeypatch):
    monkeypatch.setattr("cnnviz_cli.support.machine.available_memory", lambda: 64 << 30)
    lens = cnnviz.load(module := network(device), **OPTIONS)
    sizes, images, classes = batch_sizes(module), given(ARRAYS), np.arange(50) % 3
    logits, maps = by_hand(ARRAYS, classes)
    found = lens.gradcam(images, classes, out="out")
    np.testing.assert_allclose([result.heatmap for result in found], maps, atol=1e-5)
    assert len(list(Path("out").glob("*.png"))) == 50
    best = [result[0].logit for result in lens.predict(images)]
    np.testing.assert_allclose(best, logits.max(1), atol=1e-5)
    assert sizes == [50, 50]


def test_a_batch_gives_each_methods_own_maps(device):
    """Asking for a score takes each picture through the network alone."""
    lens = cnnviz.load(network(device), **OPTIONS | {"preprocess": "caffe"})
    options = {"method": list(cams.WEIGHTS), "layer": ["0.0", "0.3"], "target": [[0, 2], [1]]}
    together, alone = (lens.gradcam(ARRAYS[:2], score=flag, **options) for flag in (False, True))
    assert [len(result.maps) for result in together] == [20, 10]
    for ours, theirs in zip(together, alone, strict=True):
        maps = [[found.heatmap for found in result.maps] for result in (ours, theirs)]
        np.testing.assert_allclose(*maps, atol=1e-4)


def test_a_bad_picture_costs_only_its_own_record():
    module = network()

    def fail_on_black(part, inputs, output):
        return output / inputs[0].amax((1, 2, 3))[:, None]

    lens = cnnviz.load(module, **OPTIONS)
    module.register_forward_hook(fail_on_black)
    folder_of([ARRAYS[0], 0 * ARRAYS[0], ARRAYS[2], ARRAYS[3]])
    Path("in/02.png").write_bytes(b"no picture")

    for options in (GradcamOptions(), PredictOptions()):
        records = list(lens.run(options, ["in"]))
        assert ["error" in record for record in records] == [False, True, True, False]
        assert "NaN" in records[1]["error"]


def test_running_out_of_memory_halves_the_batch(device):
    lens, room = cnnviz.load(module := network(device), **OPTIONS), 13

    def allocate(part, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    module.register_forward_pre_hook(allocate)
    sizes = batch_sizes(module)
    found = [result.heatmap for result in lens.gradcam(ARRAYS, 1)]
    np.testing.assert_allclose(found, by_hand(ARRAYS, [1] * 50)[1], atol=1e-5)
    assert (max(sizes), sum(sizes)) == (12, 50)
    room = 3
    assert lens.gradcam(ARRAYS[0], method="occlusion").heatmap.shape == (12, 12)
    room = 0
    with pytest.raises(cnnviz.CnnvizError, match="too little free memory"):
        lens.predict(ARRAYS[0])


@pytest.mark.filterwarnings("ignore:.*TF32")
def test_numbers_are_true_float32_and_the_callers_settings_come_back(device):
    seen, module = [], network(device)
    on_gpu = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    settings = on_gpu if device == "cuda" else (torch.backends.mkldnn.matmul,)
    module.register_forward_pre_hook(lambda *_: seen.extend(s.fp32_precision for s in settings))
    torch.set_float32_matmul_precision("medium")
    try:
        before = [part.fp32_precision for part in settings]
        with torch.autocast(device, torch.bfloat16):
            found = cnnviz.load(module, **OPTIONS).predict(ARRAYS)
        assert [part.fp32_precision for part in settings] == before
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {"ieee"}
    assert all(weight.requires_grad for weight in module.parameters())
    best = by_hand(ARRAYS, [0] * 50)[0].max(1)
    np.testing.assert_allclose([result[0].logit for result in found], best, atol=1e-5)


def test_a_module_may_use_cudnns_flags(device):
    class Flagged(nn.Sequential):
        def forward(self, images):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(images)

    found = cnnviz.load(Flagged(*network(device)), **OPTIONS).predict(ARRAYS[0])
    assert found[0].logit == pytest.approx(by_hand(ARRAYS[:1], [0])[0].max(), abs=1e-5)


INHERITING = """
import torch
from torch import backends
from cnnviz_cli.runtime.torch.devices import precision

PARTS = {
    "cpu": [backends.mkldnn.conv, backends.mkldnn.matmul],
    "cuda": [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul],
}

def under_each_parent():
    own, seen = backends.fp32_precision, []
    for backends.fp32_precision in ("none", "ieee", "tf32", own):
        seen += [part.fp32_precision for part in [backends.cudnn, *PARTS["cpu"], *PARTS["cuda"]]]
    return seen

for backends.fp32_precision in ("none", "tf32"):
    for device, parts in PARTS.items():
        before = under_each_parent()
        with precision(torch.device(device)):
            assert {part.fp32_precision for part in parts} <= {"ieee", "none"}
        assert under_each_parent() == before
backends.fp32_precision = "none"
with backends.cudnn.flags():
    pass
with precision(torch.device("cuda")):
    with backends.cudnn.flags():
        pass
    assert backends.cudnn.conv.fp32_precision == "ieee"
assert backends.cudnn.allow_tf32
"""


@pytest.mark.slow
def test_settings_that_were_inherited_still_are():
    """In a new process, since PyTorch's first state cannot be set again. It needs no GPU."""
    done = subprocess.run([sys.executable, "-c", INHERITING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "scaled",
    [lambda x: x / x.max(), lambda x: x - x.min(), lambda x: (x - x.mean()) / x.std()],
    ids=["max", "min", "standardised"],
)
@pytest.mark.parametrize("saturates", [False, True])
def test_a_module_that_looks_at_its_whole_batch_gets_one_picture_at_a_time(scaled, saturates):
    class Whole(nn.Sequential):
        def forward(self, images):
            logits = super().forward(scaled(images))
            return (logits + torch.tensor([20, 0, 0])).softmax(1) if saturates else logits

    module, arrays = Whole(*network()), np.stack([ARRAYS[0], ARRAYS[1] // 4 + 60])
    lens = cnnviz.load(module, **OPTIONS | {"output": None if saturates else "logits"})
    for array, found in zip(arrays, lens.predict(arrays), strict=True):
        image = torch.tensor(array / 255, dtype=torch.float32).permute(2, 0, 1)[None]
        alone = network()(scaled(image)).detach()[0] + torch.tensor([20 * saturates, 0, 0])
        logits = [one.logit for one in sorted(found, key=lambda one: one.index)]
        np.testing.assert_allclose(logits, alone, atol=1e-4)


@pytest.mark.parametrize("change", ["negate", "swap"])
def test_a_change_that_keeps_the_norm_of_the_weights_is_seen(device, change):
    from cnnviz_cli.runtime.torch.live import _sums

    lens = cnnviz.load(module := network(device), **OPTIONS)
    before, weight = lens.session.model.digest, module[3].weight.data
    assert before == cnnviz.load(network(), **OPTIONS).session.model.digest
    sums = _sums(list(module.parameters()))  # what decides on a GPU
    weight.copy_(-weight if change == "negate" else weight.flip(0))
    assert lens.session.model.digest != before
    assert _sums(list(module.parameters())) != sums


@pytest.fixture
def checkpoint():
    Path("net.py").write_text(NETWORK)
    torch.save(network().state_dict(), "best.pth")
    flags = [(f"--{name.replace('_', '-')}", value) for name, value in OPTIONS.items()]
    return ["-m", "best.pth", "--arch", "net.py:build", *(word for pair in flags for word in pair)]


def test_a_baseline_from_the_cpu_passes_on_a_gpu(records, checkpoint, gpu):
    folder = folder_of(ARRAYS[:9])
    methods = ["--method", "gradcam", "--method", "guided", "--method", "scorecam"]
    records("gradcam", folder, *checkpoint, *methods, "--device", "cpu", "-o", "base")
    found = records("check", folder, *checkpoint, "--baseline", "base", "--device", "cuda")
    assert found
    assert all(record["passed"] for record in found)


def test_workers_leave_the_callers_thread_count(checkpoint):

    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cnnviz_cli.support.machine.is_own_process", False)
        before = torch.get_num_threads()
        patch.setattr("cnnviz_cli.support.machine.cores", lambda: 2 * before + 2)
        lens = cnnviz.load("best.pth", arch="net.py:build", **OPTIONS)
        lens.predict(ARRAYS[0])
        assert len(list(lens.run(PredictOptions(), [folder_of(ARRAYS[:2])]))) == 2
    assert torch.get_num_threads() == in_a_new_thread() == before


def test_a_device_that_cannot_be_used_is_refused(cli, checkpoint):
    assert cli("predict", BOTH, *checkpoint, "--device", "tpu").refused("auto, cpu, cuda")
    assert cli("predict", BOTH, *checkpoint, "--device", "cuda:99").refused("cuda:99", "sees")
    with pytest.raises(cnnviz.CnnvizError, match=r"does not move|sees no CUDA"):
        cnnviz.load(network(), device="cuda", **OPTIONS)


@pytest.fixture
def gpu(monkeypatch):
    """Without a GPU, a model takes a GPU's path through cnnviz with its weights on the CPU."""
    if not HAS_GPU:
        monkeypatch.setattr("cnnviz_cli.support.machine.may_have_gpu", lambda: True)
        monkeypatch.setattr(TorchBackend, "_sees_gpu", lambda self: True)
        monkeypatch.setattr(TorchBackend, "_move_to", lambda self, device: device)


def test_every_kind_of_job_gives_on_a_gpu_what_it_gives_on_the_cpu(checkpoint, gpu):
    folder, found = folder_of(ARRAYS[:6]), []
    for device in ("cpu", "cuda"):
        lens = cnnviz.load("best.pth", arch="net.py:build", device=device, **OPTIONS)
        maps = lens.gradcam(folder, 1, method=["gradcam", "occlusion", "guided"])
        layers = lens.activations(folder, "0.3")
        found.append(
            [
                *(result.heatmap for picture in maps for result in picture.maps),
                *(result.maps["0.3"] for result in layers),
                lens.filters("0.0", range(3), method="pixel", steps=2, size=16).patterns / 2550,
            ]
        )
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)


def test_fast_on_a_gpu_is_recorded(records, checkpoint, gpu):
    (record,) = records("predict", BOTH, *checkpoint, "--fast")
    assert record["fast"]
    assert any("TF32" in notice for notice in record["notices"])
    assert "fast" not in records("predict", BOTH, *checkpoint, "--fast", "--device", "cpu")[0]


def test_auto_takes_a_gpu_only_for_a_job_that_repays_it(checkpoint, gpu):
    said = []
    lens = cnnviz.load("best.pth", arch="net.py:build", notify=said.append, **OPTIONS)
    backend = lens.session.probe.backend
    lens.predict(ARRAYS)
    assert backend.device == "cpu"
    backend.expect(10**7)
    assert backend.device == "cuda"
    assert said[-1].startswith("Running on cuda")
    found = [result.heatmap for result in lens.gradcam(ARRAYS, 1)]
    np.testing.assert_allclose(found, by_hand(ARRAYS, [1] * 50)[1], atol=1e-5)


@pytest.mark.parametrize("starts", [True, False])
def test_onnx_asks_for_the_gpu_without_tf32_and_notices_a_fallback(cli, monkeypatch, starts):
    onnxruntime, asked = pytest.importorskip("onnxruntime"), []
    gpu = "CUDAExecutionProvider"

    class Session(onnxruntime.InferenceSession):
        def __init__(self, file, options, providers, **others):
            asked.append(providers[0])
            super().__init__(file, options, providers[-1:], **others)

        def get_providers(self):
            return [gpu] if starts else super().get_providers()

    command = ["predict", BOTH, "-m", FORMS / "stripes.onnx", "--preprocess", "unit"]
    command += ["--device", "cuda:1"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [])
    assert cli(*command).refused("onnxruntime-gpu")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [gpu])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    result = cli(*command)
    assert result.code == 0 if starts else result.refused("did not load")
    assert asked[-1] == (gpu, {"device_id": 1, "use_tf32": 0})


def test_calls_that_wait_for_the_device_are_joined():
    queue, busy, free, sizes = DeviceQueue(), threading.Event(), threading.Event(), []

    def doubled(inputs):
        sizes.append(len(inputs[0]))
        return [2 * inputs[0]]

    with ThreadPoolExecutor(8) as pool:
        pool.submit(queue.call, lambda: (busy.set(), free.wait()))
        busy.wait()
        rows = [np.full((1, 2), number, np.float32) for number in range(6)]
        jobs = ["a"] * 5 + ["b"]
        found = [
            pool.submit(queue.joined, job, doubled, [row], 64)
            for job, row in zip(jobs, rows, strict=True)
        ]
        while len(queue._waiting) < 6:
            free.wait(0.001)
        free.set()
    assert [future.result()[0].tolist() for future in found] == [[[2 * n] * 2] for n in range(6)]
    assert sorted(sizes) == [1, 8]  # five, padded to a power of two


@pytest.mark.parametrize("workers", [0, 3])
def test_a_batched_map_keeps_the_order(workers):
    batches = []

    def run(numbers):
        batches.append(numbers)
        return [-number for number in numbers]

    assert list(batched_map(int, run, str, "12345", workers, 3)) == ["-1", "-2", "-3", "-4", "-5"]
    assert batches == [[1, 2, 3], [4, 5]]
