"""The three passes of one convolution, on channels-last PyTorch tensors."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from ._native import Plan
from ._operations import prepare

Sizes = tuple[int, ...]


def channels_last_strides(sizes: Sizes) -> Sizes:
    strides, step = [1] * len(sizes), sizes[1]
    for axis in [*range(len(sizes) - 1, 1, -1), 0]:
        strides[axis], step = step, step * sizes[axis]
    return tuple(strides)


_strides = functools.lru_cache(maxsize=4096)(channels_last_strides)


def empty(beside: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """An uninitialised channels-last tensor of any rank, on the device of `beside`."""
    return beside.new_empty_strided(sizes, _strides(sizes), dtype=dtype)


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype and (x.stride() == _strides(x.shape) or x.movedim(1, -1).is_contiguous()):
        return x
    return empty(x, x.shape, dtype).copy_(x)


def allows_tf32(in_convolutions: bool) -> bool:
    """Or else in matrix products."""
    settings: Any = torch.backends.cudnn if in_convolutions else torch.backends.cuda.matmul
    try:
        return bool(settings.allow_tf32)
    except RuntimeError:  # the program has used the newer setting, and made the two disagree
        return bool((settings.conv if in_convolutions else settings).fp32_precision == "tf32")


def is_deterministic() -> bool:
    return bool(torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled())


class Passes:
    """For one geometry and one shape of each operand. It keeps the plans that it has made.

    A transposed convolution is a plain one with x and y, and so two of its passes, swapped.
    """

    def __init__(
        self,
        geometry: tuple[Sizes, Sizes, Sizes, Sizes, int],
        transposed: bool,
        output_padding: Sizes,
        x: Sizes,
        w: Sizes,
    ) -> None:
        stride, dilation, before, after, groups = geometry
        self.transposed = transposed
        self._fields: dict[str, object] = dict(
            zip(("stride", "dilation", "pad", "pad_after", "groups"), geometry, strict=True)
        )
        self._plans: dict[object, Plan] = {}
        sizes = []
        for axis, size in enumerate(x[-len(stride) :]):
            shrinks = dilation[axis] * (w[2 + axis] - 1) - before[axis] - after[axis]
            if transposed:
                sizes.append((size - 1) * stride[axis] + 1 + shrinks + output_padding[axis])
            else:
                sizes.append((size - 1 - shrinks) // stride[axis] + 1)
        self.y_sizes = (x[0], w[1] * groups if transposed else w[0], *sizes)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """In all three passes the operands are channels last, and of one type."""
        y = empty(x, self.y_sizes, x.dtype)
        added = {} if bias is None else {"bias": bias.float().contiguous()}
        if self.transposed:
            self.run("conv_dgrad", dy=x, w=w, dx=y, **added)
        else:
            self.run("conv_fprop", x=x, w=w, y=y, **added)
        return y

    def input_gradient(self, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
        dx = empty(x, x.shape, x.dtype)
        if self.transposed:
            self.run("conv_fprop", x=dy, w=w, y=dx)
        else:
            self.run("conv_dgrad", dy=dy, w=w, dx=dx)
        return dx

    def weight_gradient(self, dy: Tensor, x: Tensor, sizes: Sizes, dtype: torch.dtype) -> Tensor:
        """Under autocast the FP32 sums go straight to the FP32 parameter, whose type is given."""
        dw = empty(x, sizes, x.dtype if dtype == x.dtype else torch.float32)
        wide, narrow = (dy, x) if self.transposed else (x, dy)
        self.run("conv_wgrad", x=wide, dy=narrow, dw=dw)
        return dw

    def run(self, operation: str, **tensors: Tensor) -> None:
        """Runs on the current stream, with PyTorch's allocator and its settings for cuDNN."""
        first = next(iter(tensors.values()))
        on_gpu, deterministic = first.is_cuda, is_deterministic()
        tune = on_gpu and torch.backends.cudnn.benchmark
        tf32 = on_gpu and first.dtype == torch.float32 and allows_tf32(in_convolutions=True)
        addresses = [tensor.data_ptr() for tensor in tensors.values()]
        # The layouts follow from the shapes. A plan also depends on types, devices and alignments.
        kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors.values()]
        key = (operation, deterministic, tune, tf32, *kinds, *[at % 16 for at in addresses])
        plan = self._plans.get(key)
        if plan is None:
            fields = {name: to_dlpack(tensor.detach()) for name, tensor in tensors.items()}
            plan = self._plans[key] = prepare(
                operation,
                {"deterministic": deterministic, "tune": tune},
                {**self._fields, "math": "tf32" if tf32 else "exact", **fields},
            )
        if not on_gpu:
            return plan.run(addresses, 0, 0)
        size = plan.workspace_bytes
        workspace = first.new_empty(size, dtype=torch.uint8) if size else None
        stream = torch.cuda.current_stream(first.get_device()).cuda_stream
        plan.run(addresses, 0 if workspace is None else workspace.data_ptr(), stream)


cached_passes = functools.lru_cache(maxsize=2048)(Passes)


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.dim())], dtype=torch.float32)
