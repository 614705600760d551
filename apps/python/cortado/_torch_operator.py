"""A convolution as `torch.ops.cortado.convolution`, which PyTorch's compilers can trace.

The geometry is the stride, the dilation, the padding before and after, the number of groups, and
the output padding, which is empty unless the convolution is transposed. Results are channels last,
and the weight is rounded to the input's type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._torch_passes import (
    Passes,
    bias_gradient,
    cached_passes,
    channels_last,
    channels_last_strides,
)

_GEOMETRY = "int[] stride, int[] dilation, int[] before, int[] after, int groups, int[] extra"


def _passes(
    x: Tensor, weight: Tensor, geometry: Sequence[Any], make: Any = cached_passes
) -> Passes:
    *window, groups, extra = geometry
    passes: Passes = make(
        (*map(tuple, window), groups), len(extra) > 0, tuple(extra), x.shape, weight.shape
    )
    return passes


def _fake(x: Tensor, sizes: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty_strided(sizes, channels_last_strides(sizes), dtype=dtype)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    operands = channels_last(x, x.dtype), channels_last(weight, x.dtype)
    return _passes(x, weight, geometry).forward(*operands, bias)


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    sizes = _passes(x, weight, geometry, make=Passes).y_sizes  # symbols cannot be cached
    fits = x.dim() == weight.dim() and all(size > 0 for size in sizes[1:])
    torch._check(fits, lambda: f"filters of {weight.shape} cannot take an input of {x.shape}")
    return _fake(x, sizes, x.dtype)


def _input_gradient(dy: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    dy, w = channels_last(dy, x.dtype), channels_last(weight, x.dtype)
    return _passes(x, weight, geometry).input_gradient(dy, x, w)


def _fake_input_gradient(dy: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return _fake(x, x.shape, x.dtype)


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    operands = channels_last(dy, x.dtype), channels_last(x, x.dtype)
    dw = _passes(x, weight, geometry).weight_gradient(*operands, weight.shape, weight.dtype)
    return dw.to(weight.dtype)


def _fake_weight_gradient(dy: Tensor, x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return _fake(x, weight.shape, weight.dtype)


def _define(name: str, tensors: str, real: Any, fake: Any) -> Any:
    schema = f"({tensors}, {_GEOMETRY}) -> Tensor"
    defined = torch.library.custom_op(f"cortado::{name}", real, mutates_args=(), schema=schema)
    defined.register_fake(fake)
    return defined


_OF_GRADIENTS = "Tensor dy, Tensor x, Tensor weight"
convolution = _define(
    "convolution", "Tensor x, Tensor weight, Tensor? bias", _forward, _fake_forward
)
_dgrad = _define("convolution_dgrad", _OF_GRADIENTS, _input_gradient, _fake_input_gradient)
_wgrad = _define("convolution_wgrad", _OF_GRADIENTS, _weight_gradient, _fake_weight_gradient)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[3:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    wants = ctx.needs_input_grad
    return (
        _dgrad(dy, *ctx.saved_tensors, *ctx.geometry) if wants[0] else None,
        _wgrad(dy, *ctx.saved_tensors, *ctx.geometry) if wants[1] else None,
        bias_gradient(dy) if wants[2] else None,
        *[None] * len(ctx.geometry),
    )


convolution.register_autograd(_backward, setup_context=_save)
