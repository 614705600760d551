"""Runs a PyTorch model's convolutions on Cortado's kernels."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from ._operations import run

__all__ = ["convert"]

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_Model = TypeVar("_Model", bound=nn.Module)
_Geometry = dict[str, Any]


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
            vars(module)["forward"] = functools.partial(_transposed_forward, module)
    return model


def _plain_forward(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not _is_ours(x):
        return type(module)._conv_forward(module, x, weight, bias)
    # The padding before and after each axis, the last axis first.
    ends = module._reversed_padding_repeated_twice
    if module.padding_mode != "zeros":
        x, ends = nn.functional.pad(x, ends, mode=module.padding_mode), [0] * len(ends)
    before, after = ends[-2::-2], ends[::-2]
    sizes = [
        (size + before[axis] + after[axis] - _reach(module, weight, axis)) // module.stride[axis]
        + 1
        for axis, size in enumerate(x.shape[-len(before) :])
    ]
    return _convolve(module, x, weight, bias, before, after, [weight.shape[0], *sizes])


def _transposed_forward(module: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
    if not _is_ours(input) or module.padding_mode != "zeros":
        return type(module).forward(module, input, output_size)
    weight, pad, stride = module.weight, module.padding, module.stride
    extra = module._output_padding(
        input, output_size, stride, pad, module.kernel_size, len(pad), module.dilation
    )
    sizes = [
        (size - 1) * stride[axis] - 2 * pad[axis] + _reach(module, weight, axis) + extra[axis]
        for axis, size in enumerate(input.shape[-len(pad) :])
    ]
    channels = weight.shape[1] * module.groups
    return _convolve(module, input, weight, module.bias, pad, pad, [channels, *sizes])


def _is_ours(x: Tensor) -> bool:
    return x.dtype in _TYPES and x.device.type in ("cpu", "cuda")


def _reach(module: Any, weight: Tensor, axis: int) -> int:
    return int(module.dilation[axis] * (weight.shape[2 + axis] - 1) + 1)


def _convolve(
    module: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    before: list[int],
    after: list[int],
    sample_sizes: list[int],
) -> Tensor:
    if x.dim() == weight.dim() - 1:
        return _convolve(module, x[None], weight, bias, before, after, sample_sizes)[0]
    if x.dim() != weight.dim() or min(sample_sizes) < 1:
        raise RuntimeError(f"{module} cannot take an input of shape {tuple(x.shape)}")
    # As in PyTorch, the result is channels last if either operand is.
    stays_channels_last = _looks_channels_last(x) or _looks_channels_last(weight)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype != weight.dtype:
        raise RuntimeError(f"the input of {module} is {x.dtype}, but its weight is {weight.dtype}")
    geometry = {
        "stride": module.stride,
        "dilation": module.dilation,
        "pad": before,
        "pad_after": after,
        "groups": module.groups,
    }
    sizes = [x.shape[0], *sample_sizes]
    y: Tensor = _Convolution.apply(x, weight, bias, sizes, geometry, module.transposed)
    return y if stays_channels_last else y.contiguous()


def _looks_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1 and x.stride(-1) > 1)


def _empty(sizes: list[int] | torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised channels-last tensor of any rank."""
    strides, step = [1] * len(sizes), sizes[1]
    for axis in [*range(len(sizes) - 1, 1, -1), 0]:
        strides[axis], step = step, step * sizes[axis]
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype and x.movedim(1, -1).is_contiguous():
        return x
    return _empty(x.shape, dtype, x.device).copy_(x)


def _allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:  # the program has used the newer setting, and made the two disagree
        return bool(cudnn.conv.fp32_precision == "tf32")


def _run(operation: str, geometry: _Geometry, **tensors: Tensor) -> None:
    """Runs on the current stream, with PyTorch's allocator and its settings for cuDNN."""
    device = next(iter(tensors.values())).device
    cudnn = torch.backends.cudnn
    on_gpu = device.type == "cuda"
    run(
        operation,
        stream=torch.cuda.current_stream(device).cuda_stream if on_gpu else 0,
        allocate=lambda size: to_dlpack(torch.empty(size, dtype=torch.uint8, device=device)),
        deterministic=cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        tune=on_gpu and cudnn.benchmark,
        math="tf32" if on_gpu and _allows_tf32() else "exact",
        **geometry,
        **{name: to_dlpack(tensor.detach()) for name, tensor in tensors.items()},
    )


class _Convolution(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """A transposed convolution is a plain one with x and y, and so two of its passes, swapped."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sizes: list[int],
        geometry: _Geometry,
        transposed: bool,
    ) -> Tensor:
        x, w = _channels_last(x, x.dtype), _channels_last(weight, x.dtype)
        y = _empty(sizes, x.dtype, x.device)
        added = {} if bias is None else {"bias": bias.float()}
        if transposed:
            _run("conv_dgrad", geometry, dy=x, w=w, dx=y, **added)
        else:
            _run("conv_fprop", geometry, x=x, w=w, y=y, **added)
        ctx.save_for_backward(x, w)
        ctx.geometry, ctx.transposed, ctx.weight_type = geometry, transposed, weight.dtype
        return y

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator, unused-ignore]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        dy = _channels_last(dy, x.dtype)
        dx = dw = dbias = None
        if ctx.needs_input_grad[0]:
            dx = _empty(x.shape, x.dtype, x.device)
            if ctx.transposed:
                _run("conv_fprop", ctx.geometry, x=dy, w=w, y=dx)
            else:
                _run("conv_dgrad", ctx.geometry, dy=dy, w=w, dx=dx)
        if ctx.needs_input_grad[1]:
            # Under autocast the FP32 sums go straight to the FP32 parameter.
            dw = _empty(w.shape, x.dtype if ctx.weight_type == x.dtype else torch.float32, x.device)
            wide, narrow = (dy, x) if ctx.transposed else (x, dy)
            _run("conv_wgrad", ctx.geometry, x=wide, dy=narrow, dw=dw)
        if ctx.needs_input_grad[2]:
            dbias = dy.sum([0, *range(2, dy.dim())], dtype=torch.float32)
        return dx, dw, dbias, None, None, None
