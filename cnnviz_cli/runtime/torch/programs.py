"""Each job as a call of the live PyTorch model."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models.description import Description
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.runtime import scores
from cnnviz_cli.runtime.candidates import candidates
from cnnviz_cli.runtime.jobs import (
    AttentionGradient,
    Forward,
    Job,
    LayerGradient,
    OpenPass,
    OutOfMemoryError,
    PixelGradient,
    UnsupportedSizeError,
)
from cnnviz_cli.runtime.survey.tokens import is_attention
from cnnviz_cli.runtime.torch.devices import is_out_of_memory, precision
from cnnviz_cli.runtime.torch.functions import Held, Watched
from cnnviz_cli.runtime.torch.network import Hook, Reached, TorchNetwork, as_array
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, brief

Result = TypeVar("Result")


@dataclass(frozen=True)
class TorchProgram:
    run: Callable[[Sequence[Floats]], list[Floats]]
    batches: bool


@dataclass(frozen=True)
class TorchPass:
    """The `OpenPass` of a PyTorch model."""

    logits: Floats
    _logits: Tensor
    _maps: list[Tensor]

    def maps_and_gradients(self, weights: Floats) -> list[tuple[Tensor, Tensor]]:
        gradients = _gradients(self._logits, self._maps, torch.from_numpy(weights))
        return list(zip(map(_doubles, self._maps), map(_doubles, gradients), strict=True))

    def fetch(self, values: Any) -> Floats:
        return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _doubles(tensor: Tensor) -> Tensor:
    """Returns float64, as small gradients' products underflow. Apple's GPUs lack it, so use CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).detach().double()


class Programs:
    """Runs the jobs of one network. `threads` gives PyTorch's thread count, if it is to be set."""

    def __init__(
        self,
        network: TorchNetwork,
        description: Description,
        threads: Callable[[], int | None],
        fast: bool,
    ) -> None:
        self._network, self._description = network, description
        network.input_axis = description.input_axis
        self._threads, self._fast = threads, fast
        self._last = threading.local()

    def run(self, job: Job, inputs: Sequence[Floats]) -> list[Floats]:
        """The outputs that runtime/jobs.py gives for the job."""

        def compute(device: Any) -> list[Floats]:
            tensors = [torch.from_numpy(values).to(device) for values in inputs]
            if isinstance(job, Forward):
                results = self._kept_forward(job, *tensors)
            else:
                results = self._from_kept(job, *tensors) or self.outputs(job, *tensors)
            return list(map(as_array, results))

        return self._computed(compute)

    def outputs(self, job: Job, images: Tensor, *others: Tensor) -> list[Tensor]:
        """As `run`, but with tensors, in the caller's modes, and keeping nothing between calls."""
        if isinstance(job, Forward):
            maps, logits = self._through(job, images, {})
            return [*maps, *logits]
        if isinstance(job, LayerGradient):
            weights, *given = others
            maps, logits = self._through(job, images, dict(zip(job.layers, given, strict=True)))
            return _gradients(logits[0], maps, weights)
        if isinstance(job, AttentionGradient):
            return self._attention_gradient(job, images, *others)
        return self._pixel_gradient(job, images, *others)

    def open_pass(
        self,
        job: Forward,
        pixels: Sequence[Levels],
        normalization: Normalization,
        use: Callable[[OpenPass], Result],
    ) -> Result:
        """Runs a batch. It is scaled on the device, as bytes get there four times as quickly."""

        def compute(device: Any) -> Result:
            levels = torch.from_numpy(np.stack(pixels)).to(device)
            scaling = np.array(np.broadcast_arrays(normalization.mean, normalization.std), "f4")
            mean, std = torch.from_numpy(scaling).to(device)
            images = (levels - mean) / std
            with torch.set_grad_enabled(bool(job.layers)):
                maps, (logits,) = self._through(
                    job, images.flip(-1) if normalization.bgr else images, {}
                )
            return use(TorchPass(as_array(logits), logits, maps))

        return self._computed(compute)

    def _computed(self, compute: Callable[[Any], Result]) -> Result:
        """Call `compute` with the device, whatever modes the caller has set."""
        if (threads := self._threads()) and torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        device = self._network.device
        try:
            with torch.inference_mode(False), torch.enable_grad(), precision(device, self._fast):
                return compute(device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Raised out here, where no traceback holds on to the tensors that filled the memory.
        way_out = "" if device.type == "cpu" else " Free some, or pass --device cpu."
        raise OutOfMemoryError(f"{device} has too little free memory for this model.{way_out}")

    def _kept_forward(self, job: Forward, images: Tensor) -> list[Tensor]:
        """Runs a forward job, and keeps autograd's graph, since a gradient usually follows."""
        self._last.call = None
        keep = bool(job.head) and len(images) == 1 and images.is_cpu and not self._network.borrowed
        keep |= bool(job.head and job.head.detector and job.layers)  # for each of its boxes
        with torch.set_grad_enabled(keep):
            maps, logits = self._through(job, images, {})
        if keep:
            self._last.call = (job.head, job.layers), images, maps, logits
        return [*maps, *logits]

    def _from_kept(self, job: Job, images: Tensor, weights: Tensor, *given: Tensor) -> list[Tensor]:
        """The gradient at the layers if this thread's last pass can give it, or else nothing."""
        asked, seen, maps, logits = getattr(self._last, "call", None) or (None, None, [], [])
        is_asked = isinstance(job, LayerGradient) and asked == (job.head, job.layers)
        if is_asked and all(map(torch.equal, [images, *given], [seen, *maps])):
            return _gradients(logits[0], maps, weights)
        return []

    def _through(
        self, job: Forward | LayerGradient, images: Tensor, held: dict[str, Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The layers' maps, each cut off from what came before it, and the logits if any."""
        maps, differentiable = {}, torch.is_grad_enabled()

        def hold(name: str, output: Tensor) -> Tensor | None:
            torch.set_grad_enabled(differentiable)  # a model may freeze its backbone with no_grad
            layer = self._description.layer(name)
            old, new = self._description.input_size, Size(*images.shape[-2:0:-1])
            if layer.set_aside and new != old:
                grid = layer.token_grid(old, new, output.numel() // layer.channels)
                layer = layer.resized(old, new, grid or layer.shape[:2])
            values = held[name].to(output) if name in held else layer.maps(output, torch)
            maps[name] = values.detach().clone().requires_grad_(differentiable)
            if not job.head and len(maps) == len(job.layers):
                raise Reached
            if not differentiable:
                return None
            # A copy, laid out as the model laid out its own, for layers that work in place.
            return torch.empty_like(output).copy_(layer.holding(maps[name], output, torch))

        logits = self._logits(job.head, images, hold, job.layers)
        return [maps[name] for name in job.layers], logits

    def _logits(
        self,
        head: Head | None,
        images: Tensor,
        hook: Hook = lambda name, output: None,
        layers: Sequence[str] = (),
        watched: Watched | None = None,
    ) -> list[Tensor]:
        squashed = bool(head and head.has_logits and head.final_activation != "bare")
        watched = watched or (Watched() if squashed else None)
        with watched or nullcontext():
            outputs = self._network(images, hook, layers)
        if head is None:
            return []
        if head.detector:
            return [candidates(head, [outputs[x].float() for x in head.detector.outputs], torch)]
        values = outputs[head.name]
        if squashed and watched and (given := watched.before_activation(values)) is not None:
            values, squashed = given, False
        is_probability = head.has_probabilities and not head.has_logits
        is_probability |= squashed and head.final_activation != "log-softmax"
        return [scores.class_scores(head, values.float(), is_probability, torch)]

    def _attention_gradient(
        self, job: AttentionGradient, images: Tensor, weights: Tensor
    ) -> list[Tensor]:
        held = Held()
        watched = held if job.held else Watched(spell_attention=True)
        (logits,) = self._logits(job.head, images.requires_grad_(), watched=watched)
        softmaxes = _attentions(logits)
        count = self._description.layer(job.head.attending or "").token_count
        shapes = [(len(images), count), (count, len(images))]
        tokens = [x for x in held.normed if x.shape[:-1] in shapes and x.requires_grad]
        edges = [GradientEdge(node, 0) for node in softmaxes]
        gradients = _gradients(logits, [*edges, *tokens], weights, job.held)
        weighted = (
            (node._saved_result.detach() * gradient).view(len(images), -1, *gradient.shape[-2:])
            for node, gradient in zip(softmaxes, gradients, strict=False)
        )
        blocks = torch.stack([heads.mean(1) for heads in weighted], 1)
        if not job.held:
            return [blocks]
        # They start with a row that changes nothing, for a model that has no such norm.
        products, lengths = [0 * blocks[:, 0, 0]], [0 * blocks[:, 0, 0]]
        for given, gradient in zip(tokens, gradients[len(edges) :], strict=True):
            if gradient is not None:
                values, axis = given.detach(), shapes.index(given.shape[:-1])
                products.append((values * gradient).sum(2).transpose(0, axis))
                lengths.append(values.square().sum(2).sqrt().transpose(0, axis))
        return [blocks, torch.stack(products).sum(0), torch.stack(lengths, 1)]

    def _pixel_gradient(self, job: PixelGradient, images: Tensor, weights: Tensor) -> list[Tensor]:
        images, watched = images.requires_grad_(), Watched(job.gates)
        try:
            if isinstance(job.of, str):
                objective, spread, *means = self._channel_scores(job, job.of, images, watched)
                weights = scores.on_cells(weights.to(spread), spread)
            else:
                (objective,) = self._logits(job.of, images, watched=watched)
                means = [objective, objective]
            if len(objective) != len(images):
                raise ValueError("its layers need the size that it was built for")
        except Exception as error:  # a module raises every kind
            if job.size == self._description.input_size:
                raise
            raise UnsupportedSizeError(job.size, brief(error)) from error
        return [*_gradients(objective, [images], weights), *means]

    def _channel_scores(
        self, job: PixelGradient, layer: str, images: Tensor, watched: Watched
    ) -> list[Tensor]:
        """The maps to differentiate, the weight of each cell, and the two kinds of mean."""
        found: list[Tensor] = []

        def stop(name: str, output: Tensor) -> None:
            found.append(output)
            raise Reached

        self._logits(None, images, stop, [layer], watched)
        info, (output,) = self._description.layer(layer), found
        count, *sides = output.swapaxes(0, info.batch_axis).shape
        if not info.fits((count // len(images), *sides)):
            raise ValueError("its layers need the size that it was built for")
        maps = objective = info.maps(output, torch)
        spread = shares = torch.from_numpy(scores.cell_shares(job, maps.shape)).to(maps)
        axes = scores.cell_axes(maps)
        if job.gates == "soft":
            given = watched.before_activation(output)
            objective = maps if given is None else info.maps(given, torch)
            fires = objective > scores.MARGIN * objective.mean(axes, keepdim=True).clamp(max=0)
            spread = shares * (scores.LEAK + (1 - scores.LEAK) * fires)
        return [objective, spread, *((cells * shares).sum(axes) for cells in (maps, objective))]


def _gradients(
    output: Tensor, at: Sequence[Any], weights: Tensor, allow_unused: bool = False
) -> list[Tensor]:
    """Returns the gradients of Σ weights × output, without touching any parameter's `grad`."""
    try:
        # Handing over to autograd's own GPU thread costs time, and it warns of a missing context.
        with torch.autograd.set_multithreading_enabled(False):
            return list(
                torch.autograd.grad(
                    output, at, weights.to(output), retain_graph=True, allow_unused=allow_unused
                )
            )
    except RuntimeError as error:
        is_cut = "allow_unused" in str(error) or "does not require grad" in str(error)
        cause = "it detaches or quantises a value on the way" if is_cut else brief(error)
        raise CnnvizError(
            f"The model cannot be differentiated: {cause}. "
            "--method occlusion and scorecam need no gradient."
        ) from error


def _attentions(logits: Tensor) -> list[Any]:
    """Autograd's record of each attention's softmax, in order. It sees inside every function."""
    seen: set[Any] = set()
    waiting: list[Any] = [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    softmaxes = (node for node in seen if node.name().startswith("SoftmaxBackward"))
    found = (node for node in softmaxes if is_attention(node._saved_result.shape))
    return sorted(found, key=lambda node: node._sequence_nr())
