"""convert() moves a PyTorch model's convolutions onto Cortado's kernels, and explain() tells what
`torch.compile(model, backend="cortado")` does with a model.

In eager mode the host must stay ahead of the GPU, so whatever depends only on shapes is cached.
"""

import functools
import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ._compile.explain import Explanation, explain
from ._torch_operator import convolution
from ._torch_passes import Passes, bias_gradient, cached_passes, channels_last

__all__ = ["Explanation", "convert", "explain"]

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Moves every convolution in the model onto Cortado, in place, and returns the model.

    Parameters, hooks and the state_dict stay as they are. The kernels are channels last: with
    `model.to(memory_format=torch.channels_last)` nothing is transposed on the way in or out.
    """
    for module in model.modules():
        kind = type(module)
        if any(getattr(kind, "_conv_forward", None) is base._conv_forward for base in _PLAIN):
            vars(module)["_conv_forward"] = functools.partial(_plain_forward, module)
        elif any(kind.forward is base.forward for base in _TRANSPOSED):
            _take_over_transposed(module)
    return model


def _take_over_transposed(module: Any) -> None:
    vars(module)["forward"] = functools.partial(_transposed_forward, module)
    vars(module)["_replicate_for_data_parallel"] = functools.partial(_replicate, module)


def _replicate(module: Any) -> Any:
    """nn.DataParallel copies a module's attributes, but each replica has a weight of its own."""
    replica = module.__class__._replicate_for_data_parallel(module)
    # Weakly, or a cycle would hold each step's copies of the weights until the next collection.
    _take_over_transposed(weakref.proxy(replica))
    return replica


def _plain_forward(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not _is_ours(x):
        return type(module)._conv_forward(module, x, weight, bias)
    # The padding before and after each axis, the last axis first.
    ends = module._reversed_padding_repeated_twice
    if module.padding_mode != "zeros":
        x, ends = nn.functional.pad(x, ends, mode=module.padding_mode), [0] * len(ends)
    return _convolve(module, x, weight, bias, tuple(ends[-2::-2]), tuple(ends[::-2]), ())


def _transposed_forward(module: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
    if not _is_ours(input) or module.padding_mode != "zeros":
        return module.__class__.forward(module, input, output_size)
    weight, pad, stride = module.weight, tuple(module.padding), module.stride
    extra = module._output_padding(
        input, output_size, stride, pad, module.kernel_size, len(pad), module.dilation
    )
    # PyTorch allows this under a larger dilation, but it is then no convolution's data gradient.
    if any(more >= step for more, step in zip(extra, stride, strict=True)):
        return module.__class__.forward(module, input, output_size)
    return _convolve(module, input, weight, module.bias, pad, pad, tuple(extra))


def _is_ours(x: Tensor) -> bool:
    return x.dtype in _TYPES and (x.is_cuda or x.is_cpu)


def _convolve(
    module: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    before: tuple[int, ...],
    after: tuple[int, ...],
    output_padding: tuple[int, ...],
) -> Tensor:
    if x.dim() == weight.dim() - 1:
        return _convolve(module, x[None], weight, bias, before, after, output_padding)[0]
    geometry = (tuple(module.stride), tuple(module.dilation), before, after, module.groups)
    shapes = (module.transposed, output_padding, x.shape, weight.shape)
    traced = torch.compiler.is_compiling()
    passes = None if traced or x.dim() != weight.dim() else cached_passes(geometry, *shapes)
    if not traced and (passes is None or min(passes.y_sizes[1:]) < 1):
        raise RuntimeError(f"{module} cannot take an input of shape {tuple(x.shape)}")
    # As in PyTorch, the result is channels last if either operand is.
    stays_channels_last = _looks_channels_last(x) or _looks_channels_last(weight)
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        x = x.to(torch.get_autocast_dtype(kind))
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"the input of {module} is {x.dtype}, but its weight is {weight.dtype}")
    y: Tensor = (
        convolution(x, weight, bias, *geometry, output_padding)
        if traced
        else _Convolution.apply(x, weight, bias, passes)
    )
    return y if stays_channels_last else y.contiguous()


def _looks_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1 and x.stride(-1) > 1)


class _Convolution(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """For eager mode. It asks less of the host than the operator, and converts operands once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        x, w = channels_last(x, x.dtype), channels_last(weight, x.dtype)
        ctx.save_for_backward(x, w)
        ctx.passes, ctx.weight_type = passes, weight.dtype
        return passes.forward(x, w, bias)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator, unused-ignore]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        passes, wants, dy = ctx.passes, ctx.needs_input_grad, channels_last(dy, x.dtype)
        return (
            passes.input_gradient(dy, x, w) if wants[0] else None,
            passes.weight_gradient(dy, x, w.shape, ctx.weight_type) if wants[1] else None,
            bias_gradient(dy) if wants[2] else None,
            None,
        )
