"""Holds the recurrent layers, norms, log-softmax and matmul of libcortado_c to PyTorch.

Usage: torch_primitives.py build/libcortado_c.so [cpu | cuda]
Exits with 77 if PyTorch is not installed. PyTorch computes in double precision on the CPU.
"""

import ctypes
import itertools
import sys

try:
    import torch
    from torch.nn import functional
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
except ImportError:
    sys.exit(77)

LIBRARY = ctypes.CDLL(sys.argv[1])
LIBRARY.cortado_last_error.restype = ctypes.c_char_p
DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cpu"
NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int32: "i32"}
NAMES[torch.uint8] = "u8"
# Shares of a result's largest value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
F32 = torch.float32


class Binding(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t)]


def call(function, *arguments):
    if getattr(LIBRARY, "cortado_" + function)(*arguments):
        raise RuntimeError(LIBRARY.cortado_last_error().decode())


def make(kind, *arguments):
    handle = ctypes.c_void_p()
    call(kind + "_create", *arguments, ctypes.byref(handle))
    return handle


def run(operation, **fields):
    """Runs one problem. A field is a tensor, a setting, or None to leave it out."""
    tensors = {name: value for name, value in fields.items() if torch.is_tensor(value)}
    for name, x in tensors.items():
        sizes, strides = "x".join(map(str, x.shape)), ",".join(map(str, x.stride()))
        fields[name] = f"{NAMES[x.dtype]}[{sizes}]:{strides}"
    words = [f"{name}={value}" for name, value in fields.items() if value is not None]
    index = 0 if DEVICE == "cuda" else -1
    plan = make("plan", make("problem", " ".join([operation, *words]).encode()), index, None)
    size, stream = ctypes.c_size_t(), make("stream", index)
    call("plan_workspace_bytes", plan, ctypes.byref(size))
    workspace = empty(torch.uint8, size.value)
    bindings = (Binding * len(tensors))(
        *((name.encode(), x.data_ptr(), x.nbytes) for name, x in tensors.items())
    )
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    address = ctypes.c_void_p(workspace.data_ptr())
    call("plan_run", plan, bindings, ctypes.c_size_t(len(tensors)), address, size, stream)
    call("stream_synchronize", stream)


def empty(dtype, *sizes):
    return torch.empty(sizes, dtype=dtype, device=DEVICE)


def ours(x, dtype):
    return x.detach().to(DEVICE, dtype)


def random(dtype, *sizes):
    """Doubles that the type holds exactly."""
    return torch.randn(sizes).to(dtype).double().requires_grad_()


def expect(case, dtype, **pairs):
    for name, (got, wanted) in pairs.items():
        error = ((got.cpu().double() - wanted).abs().max() / wanted.abs().max()).item()
        assert error <= TOLERANCES[dtype], f"{case} in {dtype}: {name} is off by {error:.2e}"


def check_rnn(dtype, cell, layers, directions, steps=9, batch=5, units=40):
    module = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(cell, torch.nn.RNN)
    options = {"nonlinearity": cell} if module is torch.nn.RNN else {}
    net = module(24, units, layers, bidirectional=directions == 2, **options).to(dtype).double()
    x, dy = random(dtype, steps, batch, 24), random(dtype, steps, batch, directions * units)
    names = "hc" if cell == "lstm" else "h"
    first, dlast = ([random(F32, layers * directions, batch, units) for _ in names] for _ in "fd")
    lengths = torch.randint(1, steps + 1, [batch], dtype=torch.int32)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, last = net(packed, tuple(first) if cell == "lstm" else first[0])
    y, last = pad_packed_sequence(y, total_length=steps)[0], last if cell == "lstm" else [last]
    torch.autograd.backward([y, *last], [dy, *dlast])

    def stacked(kind, which, gradient=False):
        parts = [
            getattr(net, f"{kind}_l{i}{d}") for i in which for d in ["", "_reverse"][:directions]
        ]
        whole = torch.stack([part.grad if gradient else part for part in parts])
        return whole.unflatten(0, (len(which), directions))

    def parameters(gradient):
        every = range(layers)
        return {
            "w": stacked("weight_ih", [0], gradient)[0],
            "u": stacked("weight_hh", every, gradient),
            "bias": stacked("bias_ih", every, gradient),
            "u_bias": stacked("bias_hh", every, gradient),
        } | ({"w_inner": stacked("weight_ih", every[1:], gradient)} if layers > 1 else {})

    def states(pattern, values):
        return {pattern % n: v.unflatten(0, (layers, directions)) for n, v in zip(names, values)}

    def in_f32(tensors):
        return {name: ours(value, F32) for name, value in tensors.items()}

    def blank(wanted):
        return {n: empty(dtype if n in ("y", "dx") else F32, *v.shape) for n, v in wanted.items()}

    weights = {name: ours(value, dtype) for name, value in parameters(False).items()}
    biases = in_f32({name: weights.pop(name) for name in ("bias", "u_bias")})
    sums, kept = {"lstm": (4, 6), "gru": (6, 7)}.get(cell, (1, 2))
    inner = empty(dtype, layers - 1, *y.shape) if layers > 1 else None
    saved = empty(dtype, layers, steps, batch, directions, kept * units)
    shared = dict(cell=cell, x=ours(x, dtype), lengths=lengths.to(DEVICE), inner=inner, **weights)
    outputs = {"y": y, **states("%sn", last)}
    gradients = {"dx": x.grad, **states("d%s0", [state.grad for state in first])}
    gradients |= {"d" + name: value for name, value in parameters(True).items()}
    got, dgot = blank(outputs), blank(gradients)
    run("rnn_fwd", saved=saved, **shared, **biases, **in_f32(states("%s0", first)), **got)
    run(
        "rnn_bwd",
        saved=saved,
        dy=ours(dy, dtype),
        dgates=empty(dtype, *saved.shape[:-1], sums * units),
        dinner=torch.empty_like(inner) if layers > 1 else None,
        **shared,
        **in_f32(states("d%sn", dlast)),
        **dgot,
    )
    pairs = {name: ((got | dgot)[name], value) for name, value in (outputs | gradients).items()}
    expect(f"{cell} of {layers} layers and {directions} directions", dtype, **pairs)


def check_norm(dtype, kind, sizes, layout=torch.contiguous_format):
    x, dy = random(dtype, *sizes), random(dtype, *sizes)
    scale, shift = random(F32, sizes[1]), random(F32, sizes[1])
    groups, y = {
        "layer": lambda: (1, functional.layer_norm(x, sizes[1:], scale, shift)),
        "rms": lambda: (1, functional.rms_norm(x, sizes[1:], scale, eps=1e-5) + shift),
        "group": lambda: (4, functional.group_norm(x, 4, scale, shift)),
        "instance": lambda: (sizes[1], functional.instance_norm(x, weight=scale, bias=shift)),
    }[kind]()
    y.backward(dy)
    our_x, our_dy = (ours(t, dtype).contiguous(memory_format=layout) for t in (x, dy))
    our_y, dx = torch.empty_like(our_x), torch.empty_like(our_x)
    dscale, dshift = empty(F32, sizes[1]), empty(F32, sizes[1])
    shared = {
        "x": our_x,
        "scale": ours(scale, F32),
        "mean": None if kind == "rms" else empty(F32, sizes[0], groups),
        "inverse_deviation": empty(F32, sizes[0], groups),
    }
    centred = int(kind != "rms")
    run("group_norm_fwd", y=our_y, shift=ours(shift, F32), groups=groups, centred=centred, **shared)
    run("group_norm_bwd", dy=our_dy, dx=dx, dscale=dscale, dshift=dshift, **shared)
    expect(f"{kind} norm of {sizes}", dtype, y=(our_y, y), dx=(dx, x.grad))
    expect(f"{kind} norm of {sizes}", F32, dscale=(dscale, scale.grad), dshift=(dshift, shift.grad))


def check_log_softmax(dtype):
    x, dy = random(dtype, 3, 8801), random(dtype, 3, 8801)
    y = functional.log_softmax(x, 1)
    y.backward(dy)
    our_y, dx = empty(F32, *x.shape), empty(dtype, *x.shape)
    run("softmax_fwd", x=ours(x, dtype), y=our_y, log=1)
    run("softmax_bwd", y=our_y, dy=ours(dy, dtype), dx=dx, log=1)
    expect("log-softmax", dtype, y=(our_y, y), dx=(dx, x.grad))


def check_matmul(dtype):
    a, b, bias = random(dtype, 3, 20, 48), random(dtype, 3, 24, 48).mT, random(F32, 24)
    c = empty(dtype, 3, 20, 24)
    run("matmul", a=ours(a, dtype), b=ours(b, dtype), c=c, bias=ours(bias, F32), activation="relu")
    expect("matmul", dtype, c=(c, torch.relu(a @ b + bias)))


def main():
    torch.manual_seed(1)
    torch.set_num_threads(1)
    for dtype in TOLERANCES:
        # In 16 bits, rounding moves some of a ReLU's inputs across 0.
        cells = ["tanh", "lstm", "gru"] + (["relu"] if dtype == F32 else [])
        for cell, (layers, directions) in itertools.product(cells, [(1, 1), (3, 2)]):
            check_rnn(dtype, cell, layers, directions)
        for kind in ("layer", "rms"):
            check_norm(dtype, kind, [33, 768])
        for kind in ("group", "instance"):
            for layout in (torch.contiguous_format, torch.channels_last):
                check_norm(dtype, kind, [3, 48, 20, 20], layout)
        check_log_softmax(dtype)
        check_matmul(dtype)
    if DEVICE == "cuda":
        for units in (512, 1024):
            check_rnn(torch.float16, "lstm", 1, 1, steps=20, batch=64, units=units)
    print("all agree with PyTorch")


if __name__ == "__main__":
    main()
