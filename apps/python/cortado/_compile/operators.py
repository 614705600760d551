"""Translates one of PyTorch's calls into ONNX's operators, which the importer makes layers of.

A translation has the signature of PyTorch's function, behind a Call that it adds operators to. Its
tensors are nodes. Arguments that it does not name, or a case that it refuses, leave the call to
PyTorch; so does any operator that the importer refuses.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.fx import Node
from torch.nn import functional

from .. import _torch_operator  # noqa: F401 (it defines torch.ops.cortado)
from .._torch_passes import allows_tf32
from .trace import Sizes, Unsupported, facts_of

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
Operand: TypeAlias = Node | str | float | Sequence[int] | None
Translate = Callable[..., str]

_TRANSLATIONS: dict[object, Translate] = {}
_PRODUCTS: set[object] = set()
_TOLERANT: set[object] = set()  # see may_stay_narrow()


def _require(condition: object, why: str) -> None:
    if not condition:
        raise Unsupported(why)


def _sizes(node: Node) -> Sizes:
    return facts_of(node).sizes


def stored_name(node: Node) -> str:
    return f"{node.name}.stored"


class Call:
    """A node's translation."""

    def __init__(self, node: Node, narrow: bool) -> None:
        self.operators: list[tuple[str, str, list[str], str, dict[str, object]]] = []
        self.blobs: list[Node] = []
        self.weights: list[Node] = []  # which must be made before the region starts
        self.statistics: list[Node] = []  # weights that it updates
        self.precision: str | None = None  # of its region, if it minds
        self.result = facts_of(node)
        self.narrow = narrow
        self._name = node.name

    def op(self, kind: str, *inputs: Operand, **attributes: object) -> str:
        """Adds an operator, and returns the name of its output."""
        names = [self._named(operand) for operand in inputs]
        output = self._name if kind == "cortado.Result" else f"{self._name}:{len(self.operators)}"
        self.operators.append((kind, self._name, names, output, attributes))
        return output

    def blob(self, x: Node) -> str:
        """A layer's top has the type of its bottom, so that is widened if the result is wider."""
        self.blobs.append(x)
        widens = self.result.dtype == torch.float32 and facts_of(x).dtype.itemsize == 2
        return self.op("cortado.Store", x.name, wide=1) if widens and not self.narrow else x.name

    def weight(self, x: Node | None, otherwise: Operand = None) -> Operand:
        if x is None:
            return otherwise
        _require(facts_of(x).dtype in TYPES, "its weights are booleans")
        self.weights.append(x)
        return stored_name(x)

    def term(self, x: Node | float) -> Operand:
        """An operand of arithmetic. Parameters that are broadcast become a Scale or a Bias."""
        if not isinstance(x, Node) or not x.meta["stored"] or facts_of(x).dtype not in TYPES:
            return x
        return self.weight(x) if math.prod(_sizes(x)) < math.prod(self.result.sizes) else x

    def product(self, factors: Sequence[Node], is_convolution: bool = False) -> None:
        casts = factors[0].meta["autocast"] or len({facts_of(x).dtype for x in factors}) == 1
        _require(casts or self.result.dtype != torch.float32, "its factors differ in type")
        tf32 = self.result.device.type == "cuda" and allows_tf32(is_convolution)
        precisions = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        self.precision = precisions.get(self.result.dtype, "tf32" if tf32 else "fp32")

    def reshaped(self, x: Operand) -> str:
        return self.op("Reshape", x, self.result.sizes)

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, Node):
            return self.blob(operand)
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, int | float):
            return self.op("Constant", value_float=float(operand))
        return self.op("Constant", value_ints=_integers(operand))


def translate(node: Node, narrow: bool) -> Call:
    """Throws Unsupported. With `narrow`, a result that is FP32 in PyTorch may be bf16."""
    _require(not node.meta["stored"], "it works on parameters, buffers and constants alone")
    translation = _TRANSLATIONS.get(node.target)
    on_tensors = all("facts" in x.meta for x in (node, *node.all_input_nodes))
    _require(translation and on_tensors, "Cortado has no layer for it")
    assert translation is not None
    result = facts_of(node)
    _require(result.device.type in ("cpu", "cuda"), f"it runs on {result.device.type}")
    _require(result.dtype in TYPES, f"it gives {result.dtype}")
    for facts in map(facts_of, [node, *node.all_input_nodes]):
        _require(facts.dtype in (*TYPES, torch.bool), f"it takes {facts.dtype}")
        _require(facts.device == result.device, "its tensors are on several devices")
        _require(0 not in facts.sizes, "it has a tensor with no elements")
        _require(len(facts.sizes) <= 8, "it has a tensor of more than 8 axes")
    call = Call(node, narrow)
    try:
        inspect.signature(translation).bind(call, *node.args, **node.kwargs)
    except TypeError:
        raise Unsupported("Cortado does not know all of its arguments") from None
    call.op("cortado.Result", translation(call, *node.args, **node.kwargs), sizes=result.sizes)
    unread = set(node.all_input_nodes) - {*call.blobs, *call.weights}
    _require(not unread, "one of its settings is a tensor")
    return call


def may_stay_narrow(graph: fx.Graph) -> set[Node]:
    """Autocast makes sums with parameters and norms FP32, and with them a whole residual stream.

    bf16 has FP32's range, so such a value may stay bf16 if products round it to that anyway, with
    nothing on the way that would magnify the rounding.
    """
    narrow: set[Node] = set()

    def rounds(user: Node) -> bool:
        is_product = user.target in _PRODUCTS and facts_of(user).dtype == torch.bfloat16
        return is_product or user in narrow

    for node in reversed(graph.nodes):
        if node.target in _TOLERANT and all(map(rounds, node.users)):
            narrow.add(node)
    return narrow


def _spellings(*names: str) -> list[object]:
    """The methods and functions of torch that have these names, in place or not."""
    names += tuple(name + "_" for name in names)
    return [*names, *(getattr(torch, name) for name in names if hasattr(torch, name))]


def _translates(
    *targets: object, kind: set[object] | None = None
) -> Callable[[Translate], Translate]:
    def register(translation: Translate) -> Translate:
        _TRANSLATIONS.update(dict.fromkeys(targets, translation))
        if kind is not None:
            kind.update(targets)
        return translation

    return register


def _integers(values: Any, count: int = 1) -> list[int]:
    """One number stands for `count` of it."""
    values = list(values) if isinstance(values, tuple | list) else [values]
    _require(all(isinstance(value, int) for value in values), "one of its settings is a tensor")
    return [int(value) for value in (values * count if len(values) == 1 else values)]


def _number(value: Any) -> float:
    _require(isinstance(value, int | float), "one of its settings is a tensor")
    return float(value)


# Products


def _convolve(c: Call, kind: str, x: Node, weight: Node, bias: Node | None, **settings: Any) -> str:
    c.product([x, weight], is_convolution=True)
    axes = len(_sizes(weight)) - 2
    lists = {key: _integers(value, axes) for key, value in settings.items() if key != "group"}
    return c.op(kind, x, c.weight(weight), c.weight(bias), group=settings["group"], **lists)


@_translates(torch.conv1d, torch.conv2d, torch.conv3d, kind=_PRODUCTS)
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
    kernel = _sizes(weight)[2:]
    if padding == "same":
        steps = _integers(dilation, len(kernel))
        totals = [step * (size - 1) for step, size in zip(steps, kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = 2 * _integers(0 if padding == "valid" else padding, len(kernel))
    return _convolve(
        c, "Conv", input, weight, bias, strides=stride, pads=pads, dilations=dilation, group=groups
    )


@_translates(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d, kind=_PRODUCTS)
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
    pads = 2 * _integers(padding, len(_sizes(weight)) - 2)
    settings = {"strides": stride, "dilations": dilation, "output_padding": output_padding}
    return _convolve(c, "ConvTranspose", input, weight, bias, pads=pads, group=groups, **settings)


@_translates(torch.ops.cortado.convolution.default, kind=_PRODUCTS)
def _converted(c: Call, x: Node, weight: Node, bias: Node | None, *geometry: Any) -> str:
    """Of a model that cortado.torch.convert() has been through."""
    stride, dilation, before, after, groups, extra = geometry
    settings = {"strides": stride, "dilations": dilation, "pads": [*before, *after]}
    if extra:
        settings["output_padding"] = extra
    kind = "ConvTranspose" if extra else "Conv"
    return _convolve(c, kind, x, weight, bias, group=groups, **settings)


@_translates(functional.linear, kind=_PRODUCTS)
def _linear(c: Call, input: Node, weight: Node, bias: Node | None = None) -> str:
    c.product([input, weight])
    return c.op("Gemm", input, c.weight(weight), c.weight(bias), transB=1)


@_translates(operator.matmul, *_spellings("matmul", "bmm", "mm"), kind=_PRODUCTS)
def _matmul(c: Call, input: Node, other: Node) -> str:
    c.product([input, other])
    is_weight = other.meta["stored"] and len(_sizes(other)) == 2
    return c.op("MatMul", input, c.weight(other) if is_weight else other)


@_translates(functional.scaled_dot_product_attention, kind=_PRODUCTS)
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
    q, k, v = map(_sizes, (query, key, value))
    _require(len(q) == len(k) == 4 and q[0] == k[0] and k[:3] == v[:3], "it broadcasts")
    _require(dropout_p == 0, "it has dropout, whose random numbers only PyTorch can draw")
    c.product([query, key, value])
    mask: Operand = attn_mask
    if attn_mask is not None:
        _require(not facts_of(attn_mask).requires_grad, "its mask needs a gradient")
        if facts_of(attn_mask).dtype == torch.bool:
            mask = c.op("Where", attn_mask, 0, -math.inf)
    scale = q[3] ** -0.5 if scale is None else _number(scale)
    return c.op("Attention", query, key, value, mask, is_causal=int(is_causal), scale=scale)


# Normalization


@_translates(functional.batch_norm)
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
    settings = {"epsilon": _number(eps), "momentum": _number(momentum), "training": int(training)}
    return c.op("cortado.BatchNorm", input, *vectors, **settings)


@_translates(functional.layer_norm, kind=_TOLERANT)
def _layer_norm(
    c: Call,
    input: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> str:
    settings = {"axis": -len(_integers(normalized_shape)), "epsilon": _number(eps)}
    return c.op("LayerNormalization", input, c.weight(weight, 1), c.weight(bias), **settings)


@_translates(functional.rms_norm, torch.rms_norm, kind=_TOLERANT)
def _rms_norm(
    c: Call, input: Node, normalized_shape: Any, weight: Node | None = None, eps: Any = None
) -> str:
    if eps is None:
        _require(facts_of(input).dtype == torch.float32, "it has 16 bits, and no eps")
        eps = torch.finfo(torch.float32).eps
    settings = {"axis": -len(_integers(normalized_shape)), "epsilon": _number(eps)}
    return c.op("RMSNormalization", input, c.weight(weight, 1), **settings)


@_translates(functional.group_norm, kind=_TOLERANT)
def _group_norm(
    c: Call,
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> str:
    ones, zeros = (c.op("Expand", value, _sizes(input)[1:2]) for value in (1, 0))
    vectors = c.weight(weight, ones), c.weight(bias, zeros)
    return c.op("GroupNormalization", input, *vectors, num_groups=num_groups, epsilon=_number(eps))


@_translates(functional.instance_norm)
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
    _require(running_mean is None and running_var is None, "it has running statistics")
    return _group_norm(c, input, _sizes(input)[1], weight, bias, eps)


def _softmax(kind: str) -> Translate:
    def translation(c: Call, input: Node, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> str:
        _require(dim is not None, "it names no axis")
        return c.op(kind, input, axis=dim)

    return translation


_translates(functional.softmax, *_spellings("softmax"), kind=_TOLERANT)(_softmax("Softmax"))
_translates(functional.log_softmax, *_spellings("log_softmax"))(_softmax("LogSoftmax"))


# Windows and reductions


def _pool(c: Call, kind: str, axes: int, x: Node, *window: Any, **settings: int) -> str:
    kernel, stride, padding = window
    shape, pads = _integers(kernel, axes), 2 * _integers(padding, axes)
    strides = _integers(stride or kernel, axes)
    return c.op(kind, x, kernel_shape=shape, strides=strides, pads=pads, **settings)


def _add_pools(axes: int) -> None:
    @_translates(getattr(functional, f"max_pool{axes}d"))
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
        _require(max(_integers(dilation)) == 1, "it has a dilation")
        window = kernel_size, stride, padding
        return _pool(c, "MaxPool", axes, input, *window, ceil_mode=int(ceil_mode))

    @_translates(getattr(functional, f"avg_pool{axes}d"), kind=_TOLERANT)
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
        _require(divisor_override is None, "it has a divisor of its own")
        settings = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
        return _pool(c, "AveragePool", axes, input, kernel_size, stride, padding, **settings)

    @_translates(getattr(functional, f"adaptive_avg_pool{axes}d"), kind=_TOLERANT)
    def adaptive(c: Call, input: Node, output_size: Any) -> str:
        _require(len(_sizes(input)) == axes + 2, "it has no batch axis")
        pairs = list(zip(_sizes(input)[2:], c.result.sizes[2:], strict=True))
        if all(new == 1 for _, new in pairs):
            return c.op("GlobalAveragePool", input)
        _require(all(old % new == 0 for old, new in pairs), "its windows are uneven")
        return _pool(c, "AveragePool", axes, input, [old // new for old, new in pairs], None, 0)


for _axes in 1, 2, 3:
    _add_pools(_axes)


def _reduction(kind: str) -> Translate:
    def translation(
        c: Call, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> str:
        return c.op(kind, input, axes=_integers(() if dim is None else dim), keepdims=int(keepdim))

    return translation


_translates(*_spellings("mean"), kind=_TOLERANT)(_reduction("ReduceMean"))
_translates(*_spellings("sum"))(_reduction("ReduceSum"))
_translates(*_spellings("amax"))(_reduction("ReduceMax"))


@_translates(functional.interpolate)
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
    old, new = _sizes(input), c.result.sizes
    _require(len(old) == 4 and mode in ("nearest", "bilinear") and not antialias, f"it is {mode}")
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
        whole = all(old[2 + i] * _number(factors[i]) == new[2 + i] for i in range(2))
        _require(whole, "its scale gives no whole number of pixels")
    rule = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    settings = {"coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    return c.op("Resize", input, None, None, new, mode=mode.removeprefix("bi"), **settings)


# Value by value. Each has PyTorch's slope at its kinks too.


def _unary(kind: str, **attributes: float) -> Translate:
    def translation(c: Call, input: Node, inplace: bool = False) -> str:
        return c.op(kind, input, **attributes)

    return translation


for _name in "Abs", "Cos", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sin", "Sqrt":
    _translates(*_spellings(_name.lower()))(_unary(_name))
_translates(operator.neg)(_unary("Neg"))
_translates(functional.tanh, *_spellings("tanh"))(_unary("Tanh"))
_translates(functional.sigmoid, *_spellings("sigmoid"))(_unary("Sigmoid"))
_translates(functional.relu, *_spellings("relu"), kind=_TOLERANT)(_unary("Relu"))
_translates(functional.relu6)(_unary("Clip", min=0.0, max=6.0))
_translates(functional.hardsigmoid)(_unary("HardSigmoid", alpha=1 / 6, beta=0.5))
_translates(functional.hardswish)(_unary("HardSwish"))
_translates(functional.mish)(_unary("Mish"))


@_translates(functional.silu, kind=_TOLERANT)
def _silu(c: Call, input: Node, inplace: bool = False) -> str:
    x = c.blob(input)
    return c.op("Mul", x, c.op("Sigmoid", x))


@_translates(functional.gelu, kind=_TOLERANT)
def _gelu(c: Call, input: Node, approximate: str = "none") -> str:
    return c.op("Gelu", input, approximate=approximate)


@_translates(functional.leaky_relu)
def _leaky_relu(c: Call, input: Node, negative_slope: float = 0.01, inplace: bool = False) -> str:
    return c.op("LeakyRelu", input, alpha=_number(negative_slope))


@_translates(functional.elu)
def _elu(c: Call, input: Node, alpha: float = 1, inplace: bool = False) -> str:
    return c.op("Elu", input, alpha=_number(alpha))


@_translates(functional.softplus)
def _softplus(c: Call, input: Node, beta: float = 1, threshold: float = 20) -> str:
    _require(beta == 1 and threshold >= 20, "it has a beta or a threshold of its own")
    return c.op("Softplus", input)


@_translates(functional.prelu)
def _prelu(c: Call, input: Node, weight: Node) -> str:
    slopes = [math.prod(_sizes(weight))] + [1] * (len(_sizes(input)) - 2)
    return c.op("PRelu", input, c.op("Reshape", c.weight(weight), slopes))


@_translates(functional.hardtanh)
def _hardtanh(c: Call, input: Node, min_val: Any = -1, max_val: Any = 1, inplace: Any = 0) -> str:
    """Its slope at a bound is 0, which Clip's is only as ReLU6."""
    if (min_val, max_val) == (0, 6):
        return c.op("Clip", input, 0, 6)
    x = c.blob(input)
    x = x if min_val is None else c.op("Max", x, _number(min_val))
    return x if max_val is None else c.op("Min", x, _number(max_val))


@functools.cache
def _clamp_is_flat_at_bounds() -> bool:
    """Older releases of PyTorch pass the gradient there."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0] == 0)


@_translates(*_spellings("clamp", "clip"))
def _clamp(c: Call, input: Node, min: Any = None, max: Any = None) -> str:
    _require(_clamp_is_flat_at_bounds(), "its slope at the bounds would differ")
    return _hardtanh(c, input, min, max)


@_translates(operator.add, operator.iadd, *_spellings("add"), kind=_TOLERANT)
def _add(c: Call, input: Any, other: Any, *, alpha: float = 1) -> str:
    term = c.term(other) if alpha == 1 else c.op("Mul", other, _number(alpha))
    return c.op("Add", c.term(input), term)


@_translates(operator.sub, operator.isub, *_spellings("sub"))
def _sub(c: Call, input: Any, other: Any) -> str:
    return c.op("Sub", c.term(input), c.term(other))


@_translates(operator.mul, operator.imul, *_spellings("mul"), kind=_TOLERANT)
def _mul(c: Call, input: Any, other: Any) -> str:
    return c.op("Mul", c.term(input), c.term(other))


@_translates(operator.truediv, operator.itruediv, *_spellings("div"))
def _div(c: Call, input: Any, other: Any) -> str:
    return c.op("Div", c.term(input), c.term(other))


@_translates(operator.pow, *_spellings("pow"))
def _pow(c: Call, input: Any, exponent: float) -> str:
    return c.op("Pow", input, _number(exponent))


@_translates(*_spellings("square"))
def _square(c: Call, input: Node) -> str:
    return c.op("Pow", input, 2)


@_translates(*_spellings("rsqrt"))
def _rsqrt(c: Call, input: Node) -> str:
    return c.op("Reciprocal", c.op("Sqrt", input))


@_translates(torch.where)
def _where(c: Call, condition: Node, input: Any, other: Any) -> str:
    return c.op("Where", condition, input, other)


@_translates(*_spellings("masked_fill"))
def _masked_fill(c: Call, input: Node, mask: Node, value: Any) -> str:
    return c.op("Where", mask, value, input)


# Moving values


@_translates(
    *_spellings("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *_spellings("contiguous", "clone", "to", "float"),
    kind=_TOLERANT,
)
def _reshape(c: Call, input: Node, /, *settings: Any, **named: Any) -> str:
    """Whatever the settings are, the values stay in their order."""
    old, new = facts_of(input), c.result
    widens = new.dtype == torch.float32 and old.dtype in TYPES and old.storage != new.storage
    _require(old.dtype == new.dtype or widens, "it rounds or reinterprets its values")
    return c.reshaped(input)


@_translates(functional.dropout, functional.dropout2d, kind=_TOLERANT)
def _no_dropout(c: Call, input: Node, p: Any = 0.5, training: Any = True, inplace: Any = 0) -> str:
    _require(not training or p == 0, "its mask cannot be drawn beforehand")
    return c.blob(input)


@_translates(*_spellings("permute"), kind=_TOLERANT)
def _permute(c: Call, input: Node, *order: Any, dims: Any = None) -> str:
    axes = _integers(dims or (order[0] if len(order) == 1 else order))
    return c.op("Transpose", input, perm=[axis % len(axes) for axis in axes])


@_translates("transpose", torch.transpose, kind=_TOLERANT)
def _transpose(c: Call, input: Node, dim0: int, dim1: int) -> str:
    order = list(range(len(_sizes(input))))
    _require(order, "it has no axes")
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return c.op("Transpose", input, perm=order)


@_translates("t", torch.t, torch.ops.aten.numpy_T)
def _reverse_axes(c: Call, input: Node) -> str:
    return c.op("Transpose", input)


@_translates("expand")
def _expand(c: Call, input: Node, /, *sizes: Any, **named: Any) -> str:
    return c.op("Expand", input, c.result.sizes)


@_translates(operator.getitem, kind=_TOLERANT)
def _index(c: Call, x: Node, index: Any) -> str:
    sizes = _sizes(x)
    entries = [e for e in (index if isinstance(index, tuple) else [index]) if e is not None]
    if ... in entries:
        at = entries.index(...)
        entries[at : at + 1] = [slice(None)] * (len(sizes) - len(entries) + 1)
    ranges = []
    for entry, size in zip(entries, sizes, strict=False):
        if type(entry) is int:
            entry = slice(entry % size, entry % size + 1)
        _require(isinstance(entry, slice), "its index is no number or slice")
        _integers([end or 0 for end in (entry.start, entry.stop, entry.step)])
        ranges.append(entry.indices(size))
    starts, ends, steps = ([bounds[i] for bounds in ranges] for i in range(3))
    return c.reshaped(c.op("Slice", x, starts, ends, None, steps))


@_translates(torch.cat, torch.concat, kind=_TOLERANT)
def _cat(c: Call, tensors: Sequence[Node], dim: int = 0) -> str:
    parts = [c.blob(x) for x in tensors]
    # Concat makes parts of several types FP32, as PyTorch does.
    if c.narrow and {facts_of(x).dtype for x in tensors} == {torch.float32, torch.bfloat16}:
        c.precision = "bf16"
        parts = [c.op("cortado.Store", part, wide=0) for part in parts]
    return c.op("Concat", *parts, axis=dim)


@_translates(torch.stack)
def _stack(c: Call, tensors: Sequence[Node], dim: int = 0) -> str:
    return c.op("Concat", *(c.op("Unsqueeze", x, [dim]) for x in tensors), axis=dim)


@_translates(*_spellings("roll"), kind=_TOLERANT)
def _roll(c: Call, input: Node, shifts: Any, dims: Any) -> str:
    _require(dims not in (None, (), []), "it names no axis")
    x = c.blob(input)
    for shift, axis in zip(_integers(shifts), _integers(dims), strict=True):
        size = _sizes(input)[axis]
        if cut := -shift % size:
            ends = c.op("Slice", x, [cut], [size], [axis]), c.op("Slice", x, [0], [cut], [axis])
            x = c.op("Concat", *ends, axis=axis)
    return x


@_translates(functional.pad, torch._C._nn.pad, kind=_TOLERANT)
def _pad(c: Call, input: Node, pad: Any, mode: str = "constant", value: Any = None) -> str:
    ends = _integers(pad)
    _require(mode == "constant" or min(ends) >= 0, "it both pads and cuts")
    axes = [-1 - i for i in range(len(ends) // 2)]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return c.op("Pad", input, ends[::2] + ends[1::2], _number(value or 0), axes, mode=mode)


@_translates(functional.pixel_shuffle)
def _pixel_shuffle(c: Call, input: Node, upscale_factor: int) -> str:
    return c.op("DepthToSpace", input, blocksize=upscale_factor, mode="CRD")
