"""Intercepts PyTorch's functions during one call, to watch activations and unfuse attention.

An activation that is called as a function is a layer too: `conv:relu` is the first after `conv`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cnnviz_cli.runtime.jobs import Gates
from cnnviz_cli.runtime.scores import SOFTNESS

FINAL_ACTIVATIONS = ("sigmoid", "softmax", "log_softmax")
RELUS = ("relu", "relu6", "hardtanh")
ACTIVATIONS = (*RELUS, "leaky_relu", "elu", "selu", "gelu", "silu", "hardswish", "mish", "tanh")


class Watched(TorchFunctionMode):  # type: ignore[misc]
    """Records what goes into each activation, and changes its gradient, in this thread only."""

    def __init__(self, gates: Gates = "true", spell_attention: bool = False) -> None:
        self._gates, self._spell_attention = gates, spell_attention
        self._activations: dict[int, tuple[Tensor, int, Tensor]] = {}

    def before_activation(self, output: Tensor) -> Tensor | None:
        """The input of the activation, sigmoid or softmax that made `output`, if there was one."""
        result, version, given = self._activations.get(output.data_ptr(), (output, -1, output))
        if version != output._version or result.numel() != output.numel():
            return None
        return given if result.shape == output.shape else given.reshape(output.shape)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix("_")
        if self._spell_attention and func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if self._spell_attention and func is functional.multi_head_attention_forward:
            kwargs["need_weights"] = True  # which turns its fused kernel off
        # Watch the final sigmoid or softmax, and any activation whose gradient is changed.
        watched = (
            *FINAL_ACTIVATIONS,
            *{"true": (), "guided": RELUS, "soft": ACTIVATIONS}[self._gates],
        )
        if name not in watched or not args:
            return func(*args, **kwargs)
        in_place = func.__name__.endswith("_") or kwargs.get("inplace")
        given = args[0].clone() if in_place else args[0]
        limits = (*args[1:3], kwargs.get("min_val"), kwargs.get("max_val"))
        capped = name == "relu6" or (name == "hardtanh" and 0 in limits and 6 in limits)
        gated = given.requires_grad and (name == "relu" or capped)
        if gated and self._gates == "soft" and given.ndim > 3 and max(given.shape[2:]) > 1:
            values = given.detach()
            result = values.clamp(0, 6 if capped else None) + (given - values) * _gate(
                values, capped
            )
            result = args[0].copy_(result) if in_place else result
        else:
            result = func(*args, **kwargs)
        if gated and self._gates == "guided" and result.requires_grad:
            result.register_hook(torch.relu)  # Springenberg et al., 2015
        self._activations[result.data_ptr()] = result, result._version, given
        return result


class Held(Watched):
    """Makes a transformer linear in the backward pass, as in Mehri et al., 2025, "LibraGrad".

    Attention's weights, each norm's divisor and each activation's gate count as constants. The
    forward pass is as it was.
    """

    def __init__(self) -> None:
        super().__init__(spell_attention=True)
        self.normed: list[Tensor] = []  # the input of each norm

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        values = args[0] if args else kwargs.get("query")
        if name in ("layer_norm", "rms_norm") and args:
            self.normed.append(values)
            return _held_norm(name == "layer_norm", *args, **kwargs)
        if getattr(values, "ndim", 0) > 2:  # so not the classes' scores
            if name in ("gelu", "silu") and not kwargs.get("inplace"):
                fixed = values.detach()
                gate = func(fixed, *args[1:], **kwargs) / torch.where(fixed == 0, 1, fixed)
                return values * gate
            if name in ("sigmoid", "tanh", "erf", "rsqrt"):  # in those that are written by hand
                return func(values.detach())
            # Autograd still records the softmax, so that the gradient at it can be asked for.
            cut = {
                "softmax": 1,
                "scaled_dot_product_attention": 2,
                "multi_head_attention_forward": 2,
            }
            count = cut.get(name, 0)
            args = (*(x.detach().requires_grad_() for x in args[:count]), *args[count:])
        return super().__torch_function__(func, types, args, kwargs)


def _held_norm(
    centres: bool, values: Tensor, shape: Any, weight: Any = None, *more: Any, **named: Any
) -> Tensor:
    """LayerNorm or, if it does not centre, RMSNorm."""
    named |= zip(("bias", "eps") if centres else ("eps",), more, strict=False)
    axes = tuple(range(-len(shape), 0))
    values = values - values.mean(axes, keepdim=True) if centres else values
    eps = named.get("eps") or (1e-5 if centres else torch.finfo(values.dtype).eps)
    values = values * (values.detach().square().mean(axes, keepdim=True) + eps).rsqrt()
    values = values if weight is None else values * weight
    return values if named.get("bias") is None else values + named["bias"]


def _gate(values: Tensor, capped: bool) -> Tensor:
    """Return the soft ReLU gate: a sigmoid of the input, scaled by each channel's deviation."""
    axes = tuple(range(2, values.ndim))
    centred = values - values.mean(axes, keepdim=True)
    sharpness = 1 / (SOFTNESS * centred.abs().mean(axes, keepdim=True) + 1e-20)
    gate = torch.sigmoid(values * sharpness)
    return gate - torch.sigmoid((values - 6) * sharpness) if capped else gate


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Unfused attention. The fused kernel does not keep the weights that rollout needs."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        is_bias = attn_mask.is_floating_point()
        scores = scores + attn_mask if is_bias else scores.masked_fill(~attn_mask, -math.inf)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value


# Given a layer's name, its output and whether that was made in place, returns the output to use.
Offer = Callable[[str, Tensor, bool], Tensor]


def function_in(layer: str) -> str | None:
    _, colon, name = layer.rpartition(":")
    return name if colon and name in ACTIVATIONS else None


class FunctionalActivations(TorchFunctionMode):  # type: ignore[misc]
    """Offers the result of each activation function to a hook, in this thread only."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self.since: list[str] = []  # the layers that have run since the last activation

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").removesuffix("_")
        if name in ACTIVATIONS and args:
            layers, self.since = self.since, []
            for layer in layers:
                result = self._offer(f"{layer}:{name}", result, result is args[0])
        return result
