"""The translations of PyTorch's calls into ONNX's operators, which the importer makes layers of.

A translation has the signature of PyTorch's function, behind a Call that it adds operators to. Its
tensors are nodes. Arguments that it does not name, or a case that it refuses, leave the call to
PyTorch; so does any operator that the importer refuses.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .. import _torch_operator  # noqa: F401 (it defines torch.ops.cortado)
from .calls import (
    PRODUCTS,
    TOLERANT,
    TYPES,
    Call,
    Operand,
    Translate,
    integers,
    number,
    require,
    sizes_of,
    spellings,
    translates,
)
from .trace import facts_of

# Products


def _convolve(c: Call, kind: str, x: Node, weight: Node, bias: Node | None, **settings: Any) -> str:
    c.product([x, weight], is_convolution=True)
    axes = len(sizes_of(weight)) - 2
    lists = {key: integers(value, axes) for key, value in settings.items() if key != "group"}
    return c.op(kind, x, c.weight(weight), c.weight(bias), group=settings["group"], **lists)


@translates(torch.conv1d, torch.conv2d, torch.conv3d, kind=PRODUCTS)
def _conv(
    c: Call,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str:
    kernel = sizes_of(weight)[2:]
    if padding == "same":
        steps = integers(dilation, len(kernel))
        totals = [step * (size - 1) for step, size in zip(steps, kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = 2 * integers(0 if padding == "valid" else padding, len(kernel))
    return _convolve(
        c, "Conv", input, weight, bias, strides=stride, pads=pads, dilations=dilation, group=groups
    )


@translates(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d, kind=PRODUCTS)
def _conv_transpose(
    c: Call,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> str:
    pads = 2 * integers(padding, len(sizes_of(weight)) - 2)
    settings = {"strides": stride, "dilations": dilation, "output_padding": output_padding}
    return _convolve(c, "ConvTranspose", input, weight, bias, pads=pads, group=groups, **settings)


@translates(torch.ops.cortado.convolution.default, kind=PRODUCTS)
def _converted(c: Call, x: Node, weight: Node, bias: Node | None, *geometry: Any) -> str:
    """Of a model that cortado.torch.convert() has been through."""
    stride, dilation, before, after, groups, extra = geometry
    settings = {"strides": stride, "dilations": dilation, "pads": [*before, *after]}
    if extra:
        settings["output_padding"] = extra
    kind = "ConvTranspose" if extra else "Conv"
    return _convolve(c, kind, x, weight, bias, group=groups, **settings)


@translates(functional.linear, kind=PRODUCTS)
def _linear(c: Call, input: Node, weight: Node, bias: Node | None = None) -> str:
    c.product([input, weight])
    return c.op("Gemm", input, c.weight(weight), c.weight(bias), transB=1)


@translates(operator.matmul, *spellings("matmul", "bmm", "mm"), kind=PRODUCTS)
def _matmul(c: Call, input: Node, other: Node) -> str:
    c.product([input, other])
    is_weight = other.meta["stored"] and len(sizes_of(other)) == 2
    return c.op("MatMul", input, c.weight(other) if is_weight else other)


@translates(functional.scaled_dot_product_attention, kind=PRODUCTS)
def _attention(
    c: Call,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    q, k, v = map(sizes_of, (query, key, value))
    require(len(q) == len(k) == 4 and q[0] == k[0] and k[:3] == v[:3], "it broadcasts")
    require(dropout_p == 0, "it has dropout, whose random numbers only PyTorch can draw")
    c.product([query, key, value])
    mask: Operand = attn_mask
    if attn_mask is not None:
        require(not facts_of(attn_mask).requires_grad, "its mask needs a gradient")
        if facts_of(attn_mask).dtype == torch.bool:
            mask = c.op("Where", attn_mask, 0, -math.inf)
    scale = q[3] ** -0.5 if scale is None else number(scale)
    return c.op("Attention", query, key, value, mask, is_causal=int(is_causal), scale=scale)


# Normalization


@translates(functional.batch_norm)
def _batch_norm(
    c: Call,
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> str:
    if training:
        c.statistics += [x for x in (running_mean, running_var) if x is not None]
    vectors = [c.weight(x) for x in (weight, bias, running_mean, running_var)]
    settings = {"epsilon": number(eps), "momentum": number(momentum), "training": int(training)}
    return c.op("cortado.BatchNorm", input, *vectors, **settings)


@translates(functional.layer_norm, kind=TOLERANT)
def _layer_norm(
    c: Call,
    input: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> str:
    settings = {"axis": -len(integers(normalized_shape)), "epsilon": number(eps)}
    return c.op("LayerNormalization", input, c.weight(weight, 1), c.weight(bias), **settings)


@translates(functional.rms_norm, torch.rms_norm, kind=TOLERANT)
def _rms_norm(
    c: Call, input: Node, normalized_shape: Any, weight: Node | None = None, eps: Any = None
) -> str:
    if eps is None:
        require(facts_of(input).dtype == torch.float32, "it has 16 bits, and no eps")
        eps = torch.finfo(torch.float32).eps
    settings = {"axis": -len(integers(normalized_shape)), "epsilon": number(eps)}
    return c.op("RMSNormalization", input, c.weight(weight, 1), **settings)


@translates(functional.group_norm, kind=TOLERANT)
def _group_norm(
    c: Call,
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> str:
    ones, zeros = (c.op("Expand", value, sizes_of(input)[1:2]) for value in (1, 0))
    vectors = c.weight(weight, ones), c.weight(bias, zeros)
    return c.op("GroupNormalization", input, *vectors, num_groups=num_groups, epsilon=number(eps))


@translates(functional.instance_norm)
def _instance_norm(
    c: Call,
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> str:
    require(running_mean is None and running_var is None, "it has running statistics")
    return _group_norm(c, input, sizes_of(input)[1], weight, bias, eps)


def _softmax(kind: str) -> Translate:
    def translation(c: Call, input: Node, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> str:
        require(dim is not None, "it names no axis")
        return c.op(kind, input, axis=dim)

    return translation


translates(functional.softmax, *spellings("softmax"), kind=TOLERANT)(_softmax("Softmax"))
translates(functional.log_softmax, *spellings("log_softmax"))(_softmax("LogSoftmax"))


# Windows and reductions


def _pool(c: Call, kind: str, axes: int, x: Node, *window: Any, **settings: int) -> str:
    kernel, stride, padding = window
    shape, pads = integers(kernel, axes), 2 * integers(padding, axes)
    strides = integers(stride or kernel, axes)
    return c.op(kind, x, kernel_shape=shape, strides=strides, pads=pads, **settings)


def _add_pools(axes: int) -> None:
    @translates(getattr(functional, f"max_pool{axes}d"))
    def largest(
        c: Call,
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> str:
        require(max(integers(dilation)) == 1, "it has a dilation")
        window = kernel_size, stride, padding
        return _pool(c, "MaxPool", axes, input, *window, ceil_mode=int(ceil_mode))

    @translates(getattr(functional, f"avg_pool{axes}d"), kind=TOLERANT)
    def average(
        c: Call,
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> str:
        require(divisor_override is None, "it has a divisor of its own")
        settings = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
        return _pool(c, "AveragePool", axes, input, kernel_size, stride, padding, **settings)

    @translates(getattr(functional, f"adaptive_avg_pool{axes}d"), kind=TOLERANT)
    def adaptive(c: Call, input: Node, output_size: Any) -> str:
        require(len(sizes_of(input)) == axes + 2, "it has no batch axis")
        pairs = list(zip(sizes_of(input)[2:], c.result.sizes[2:], strict=True))
        if all(new == 1 for _, new in pairs):
            return c.op("GlobalAveragePool", input)
        require(all(old % new == 0 for old, new in pairs), "its windows are uneven")
        return _pool(c, "AveragePool", axes, input, [old // new for old, new in pairs], None, 0)


for _axes in 1, 2, 3:
    _add_pools(_axes)


def _reduction(kind: str) -> Translate:
    def translation(
        c: Call, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> str:
        return c.op(kind, input, axes=integers(() if dim is None else dim), keepdims=int(keepdim))

    return translation


translates(*spellings("mean"), kind=TOLERANT)(_reduction("ReduceMean"))
translates(*spellings("sum"))(_reduction("ReduceSum"))
translates(*spellings("amax"))(_reduction("ReduceMax"))


@translates(functional.interpolate)
def _interpolate(
    c: Call,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> str:
    old, new = sizes_of(input), c.result.sizes
    require(mode in ("nearest", "bilinear"), f"it is {mode}")
    require(len(old) == 4, f"its input has {len(old)} axes")
    require(not antialias, "it is antialiased")
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
        whole = all(old[2 + i] * number(factors[i]) == new[2 + i] for i in range(2))
        require(whole, "its scale gives no whole number of pixels")
    rule = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    settings = {"coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    return c.op("Resize", input, None, None, new, mode=mode.removeprefix("bi"), **settings)


# Value by value. Each has PyTorch's slope at its kinks too.


def _unary(kind: str, **attributes: float) -> Translate:
    def translation(c: Call, input: Node, inplace: bool = False) -> str:
        return c.op(kind, input, **attributes)

    return translation


for _name in "Abs", "Cos", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sin", "Sqrt":
    translates(*spellings(_name.lower()))(_unary(_name))
translates(operator.neg)(_unary("Neg"))
translates(functional.tanh, *spellings("tanh"))(_unary("Tanh"))
translates(functional.sigmoid, *spellings("sigmoid"))(_unary("Sigmoid"))
translates(functional.relu, *spellings("relu"), kind=TOLERANT)(_unary("Relu"))
translates(functional.relu6)(_unary("Clip", min=0.0, max=6.0))
translates(functional.hardsigmoid)(_unary("HardSigmoid", alpha=1 / 6, beta=0.5))
translates(functional.hardswish)(_unary("HardSwish"))
translates(functional.mish)(_unary("Mish"))


@translates(functional.silu, kind=TOLERANT)
def _silu(c: Call, input: Node, inplace: bool = False) -> str:
    x = c.blob(input)
    return c.op("Mul", x, c.op("Sigmoid", x))


@translates(functional.gelu, kind=TOLERANT)
def _gelu(c: Call, input: Node, approximate: str = "none") -> str:
    return c.op("Gelu", input, approximate=approximate)


@translates(functional.leaky_relu)
def _leaky_relu(c: Call, input: Node, negative_slope: float = 0.01, inplace: bool = False) -> str:
    return c.op("LeakyRelu", input, alpha=number(negative_slope))


@translates(functional.elu)
def _elu(c: Call, input: Node, alpha: float = 1, inplace: bool = False) -> str:
    return c.op("Elu", input, alpha=number(alpha))


@translates(functional.softplus)
def _softplus(c: Call, input: Node, beta: float = 1, threshold: float = 20) -> str:
    require(beta == 1 and threshold >= 20, "it has a beta or a threshold of its own")
    return c.op("Softplus", input)


@translates(functional.prelu)
def _prelu(c: Call, input: Node, weight: Node) -> str:
    slopes = [math.prod(sizes_of(weight))] + [1] * (len(sizes_of(input)) - 2)
    return c.op("PRelu", input, c.op("Reshape", c.weight(weight), slopes))


@translates(functional.hardtanh)
def _hardtanh(c: Call, input: Node, min_val: Any = -1, max_val: Any = 1, inplace: Any = 0) -> str:
    """Its slope at a bound is 0, which Clip's is only as ReLU6."""
    if (min_val, max_val) == (0, 6):
        return c.op("Clip", input, 0, 6)
    x = c.blob(input)
    x = x if min_val is None else c.op("Max", x, number(min_val))
    return x if max_val is None else c.op("Min", x, number(max_val))


@functools.cache
def _clamp_is_flat_at_bounds() -> bool:
    """Older releases of PyTorch pass the gradient there."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0] == 0)


@translates(*spellings("clamp", "clip"))
def _clamp(c: Call, input: Node, min: Any = None, max: Any = None) -> str:
    if _clamp_is_flat_at_bounds():
        return _hardtanh(c, input, min, max)
    x = c.blob(input)
    for beyond, bound in (("Less", min), ("Greater", max)):
        if bound is not None:
            x = c.op("Where", c.op(beyond, x, number(bound)), number(bound), x)
    return x


@translates(operator.add, operator.iadd, *spellings("add"), kind=TOLERANT)
def _add(c: Call, input: Any, other: Any, *, alpha: float = 1) -> str:
    term = c.term(other) if alpha == 1 else c.op("Mul", other, number(alpha))
    return c.op("Add", c.term(input), term)


@translates(operator.sub, operator.isub, *spellings("sub"))
def _sub(c: Call, input: Any, other: Any) -> str:
    return c.op("Sub", c.term(input), c.term(other))


@translates(operator.mul, operator.imul, *spellings("mul"), kind=TOLERANT)
def _mul(c: Call, input: Any, other: Any) -> str:
    return c.op("Mul", c.term(input), c.term(other))


@translates(operator.truediv, operator.itruediv, *spellings("div"))
def _div(c: Call, input: Any, other: Any) -> str:
    return c.op("Div", c.term(input), c.term(other))


@translates(operator.pow, *spellings("pow"))
def _pow(c: Call, input: Any, exponent: float) -> str:
    return c.op("Pow", input, number(exponent))


@translates(*spellings("square"))
def _square(c: Call, input: Node) -> str:
    return c.op("Pow", input, 2)


@translates(*spellings("rsqrt"))
def _rsqrt(c: Call, input: Node) -> str:
    return c.op("Reciprocal", c.op("Sqrt", input))


@translates(torch.where)
def _where(c: Call, condition: Node, input: Any, other: Any) -> str:
    return c.op("Where", condition, input, other)


@translates(*spellings("masked_fill"))
def _masked_fill(c: Call, input: Node, mask: Node, value: Any) -> str:
    return c.op("Where", mask, value, input)


# Moving values


@translates(
    *spellings("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *spellings("contiguous", "clone", "to", "float"),
    kind=TOLERANT,
)
def _reshape(c: Call, input: Node, /, *settings: Any, **named: Any) -> str:
    """Whatever the settings are, the values stay in their order."""
    old, new = facts_of(input), c.result
    widens = new.dtype == torch.float32 and old.dtype in TYPES and old.storage != new.storage
    require(old.dtype == new.dtype or widens, "it rounds or reinterprets its values")
    return c.reshaped(input)


@translates(functional.dropout, functional.dropout2d, kind=TOLERANT)
def _no_dropout(c: Call, input: Node, p: Any = 0.5, training: Any = True, inplace: Any = 0) -> str:
    require(not training or p == 0, "its mask cannot be drawn beforehand")
    return c.blob(input)


@translates(*spellings("permute"), kind=TOLERANT)
def _permute(c: Call, input: Node, *order: Any, dims: Any = None) -> str:
    axes = integers(dims or (order[0] if len(order) == 1 else order))
    return c.op("Transpose", input, perm=[axis % len(axes) for axis in axes])


@translates("transpose", torch.transpose, kind=TOLERANT)
def _transpose(c: Call, input: Node, dim0: int, dim1: int) -> str:
    order = list(range(len(sizes_of(input))))
    require(order, "it has no axes")
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return c.op("Transpose", input, perm=order)


@translates("t", torch.t, torch.ops.aten.numpy_T)
def _reverse_axes(c: Call, input: Node) -> str:
    return c.op("Transpose", input)


@translates("expand")
def _expand(c: Call, input: Node, /, *sizes: Any, **named: Any) -> str:
    return c.op("Expand", input, c.result.sizes)


@translates(operator.getitem, kind=TOLERANT)
def _index(c: Call, x: Node, index: Any) -> str:
    sizes = sizes_of(x)
    entries = [e for e in (index if isinstance(index, tuple) else [index]) if e is not None]
    if ... in entries:
        at = entries.index(...)
        entries[at : at + 1] = [slice(None)] * (len(sizes) - len(entries) + 1)
    ranges = []
    for entry, size in zip(entries, sizes, strict=False):
        if type(entry) is int:
            entry = slice(entry % size, entry % size + 1)
        require(isinstance(entry, slice), "its index is no number or slice")
        integers([end or 0 for end in (entry.start, entry.stop, entry.step)])
        ranges.append(entry.indices(size))
    starts, ends, steps = ([bounds[i] for bounds in ranges] for i in range(3))
    return c.reshaped(c.op("Slice", x, starts, ends, None, steps))


@translates(torch.cat, torch.concat, kind=TOLERANT)
def _cat(c: Call, tensors: Sequence[Node], dim: int = 0) -> str:
    parts = [c.blob(x) for x in tensors]
    # Concat makes parts of several types FP32, as PyTorch does.
    if c.narrow and {facts_of(x).dtype for x in tensors} == {torch.float32, torch.bfloat16}:
        c.precision = "bf16"
        parts = [c.op("cortado.Store", part, wide=0) for part in parts]
    return c.op("Concat", *parts, axis=dim)


@translates(torch.stack)
def _stack(c: Call, tensors: Sequence[Node], dim: int = 0) -> str:
    return c.op("Concat", *(c.op("Unsqueeze", x, [dim]) for x in tensors), axis=dim)


@translates(*spellings("roll"), kind=TOLERANT)
def _roll(c: Call, input: Node, shifts: Any, dims: Any) -> str:
    require(dims not in (None, (), []), "it names no axis")
    x = c.blob(input)
    for shift, axis in zip(integers(shifts), integers(dims), strict=True):
        size = sizes_of(input)[axis]
        if cut := -shift % size:
            ends = c.op("Slice", x, [cut], [size], [axis]), c.op("Slice", x, [0], [cut], [axis])
            x = c.op("Concat", *ends, axis=axis)
    return x


@translates(functional.pad, torch._C._nn.pad, kind=TOLERANT)
def _pad(c: Call, input: Node, pad: Any, mode: str = "constant", value: Any = None) -> str:
    ends = integers(pad)
    require(mode == "constant" or min(ends) >= 0, "it both pads and cuts")
    axes = [-1 - i for i in range(len(ends) // 2)]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return c.op("Pad", input, ends[::2] + ends[1::2], number(value or 0), axes, mode=mode)


@translates(functional.pixel_shuffle)
def _pixel_shuffle(c: Call, input: Node, upscale_factor: int) -> str:
    return c.op("DepthToSpace", input, blocksize=upscale_factor, mode="CRD")
