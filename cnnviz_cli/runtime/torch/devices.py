"""Where a PyTorch network runs, and in what precision."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from cnnviz_cli.support import machine
from cnnviz_cli.support.errors import CnnvizError

# Each can round float32 products to fewer bits. Convolutions on a recent GPU do so by default.
PRECISION_SETTINGS = {
    "cpu": (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn),
    "cuda": (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn),
}


def named_device(name: str) -> Any:
    """The device that `--device` names, if PyTorch can use it here."""
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            seen = f"only {count}, counted from cuda:0" if count else "no CUDA GPU"
            raise CnnvizError(f"--device {name}: PyTorch {torch.__version__} sees {seen}.")
        return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CnnvizError(f"--device mps: PyTorch {torch.__version__} sees no Apple GPU.")
    return device


def device_text(device: Any) -> str:
    """Such as `cuda:0 (NVIDIA H100)`."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def free_memory(device: Any) -> int:
    """The bytes that a batch may take there."""
    if device.type != "cuda":
        return machine.available_memory()
    free, _ = torch.cuda.mem_get_info(device)
    kept_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(free + kept_for_reuse)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is PyTorch's for a failed allocation."""
    while error:
        words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
        if isinstance(error, RuntimeError) and any(word in str(error) for word in words):
            return True
        error = error.__cause__
    return False


class _Precision:
    """PyTorch's settings are the whole process's, so the last thread to leave puts them back."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self, device: Any, fast: bool = False) -> Iterator[None]:
        """Compute in true float32 inside or, if `fast`, with TF32 on a GPU."""
        with self._lock:
            self._users += 1
            # While models that disagree run at once, the exact one gets its way.
            wants_tf32 = fast and device.type == "cuda"
            if not wants_tf32 or self._users == 1:
                self._apply(device.type, "tf32" if wants_tf32 else "ieee")
        try:
            with torch.autocast(device.type, enabled=False):
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _apply(self, device: str, wanted: str) -> None:
        """Changes as little as will do, and only for this kind of device."""

        def differs(part: Any) -> bool:
            return bool(part.fp32_precision.replace("none", "ieee") != wanted)

        parts, cudnn = PRECISION_SETTINGS.get(device, ()), torch.backends.cudnn
        if device == "cuda" and any(map(differs, parts)):
            allowed_tf32 = False
            with suppress(RuntimeError):  # the older switch cannot be read if the newer disagree
                allowed_tf32 = cudnn.allow_tf32
            # The parts inherit this, and their first state could not be put back once they are set.
            self._set(cudnn, wanted)
            if allowed_tf32 and differs(cudnn.conv):  # `cudnn.flags` has set them, and reads this
                cudnn.allow_tf32 = False
                self._undo.callback(setattr, cudnn, "allow_tf32", True)
        for part in filter(differs, parts):
            self._set(part, wanted)

    def _set(self, part: Any, value: str) -> None:
        before = part.fp32_precision

        @self._undo.callback
        def put_back() -> None:
            part.fp32_precision = "none"  # which inherits
            if part.fp32_precision != before:
                part.fp32_precision = before

        part.fp32_precision = value


precision = _Precision()
