"""Tells which calls of a model ran where, and why."""

import collections
import contextlib
import itertools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from .program import Program, backend, observed
from .region import Region
from .trace import facts_of, is_view, name_of, perform


@dataclass
class Explanation:
    """Views count as no operations. The arithmetic is that of the forward pass's products."""

    regions: int = 0
    our_operations: int = 0
    operations: int = 0
    our_flops: int = 0
    flops: int = 0
    reasons: dict[str, list[str]] = field(default_factory=dict)  # the calls' names, by reason
    text: str = field(default="", repr=False)

    @property
    def share(self) -> float:
        """Of the arithmetic, or of the operations if there are no products."""
        if self.flops > 0:
            return self.our_flops / self.flops
        return self.our_operations / max(self.operations, 1)


def _flops_of(node: Node) -> int:
    def stand_in(x: Node) -> Any:
        facts = facts_of(x)
        dtype = torch.float32 if facts.dtype.is_floating_point else facts.dtype
        return torch.empty_strided(facts.sizes, facts.strides, dtype=dtype, device="meta")

    counter = FlopCounterMode(display=False)
    with contextlib.suppress(Exception), FakeTensorMode(), torch.no_grad():  # it counts as none
        if "facts" in node.meta or node.users:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), stand_in)
            with counter:
                perform(node.target, *args, **kwargs)
    return int(counter.get_total_flops())


def _operations(nodes: Iterable[Node]) -> list[Node]:
    def works(node: Node) -> bool:
        on_tensors = [x for x in (node, *node.all_input_nodes) if "facts" in x.meta]
        takes_a_result = node.target is operator.getitem and on_tensors == [node]
        return bool(on_tensors) and not takes_a_result and not is_view(node)

    return [node for node in nodes if node.op.startswith("call") and works(node)]


def _place_of(node: Node) -> str:
    """The module that makes the call, or else its line."""
    origin = node.meta["origin"]
    if modules := origin.meta.get("nn_module_stack"):
        path = next(reversed(modules.values()))[0]
        return ".".join(re.findall(r"\w+", re.sub(r"^\w+\['\w+'\]|\._modules", "", path)))
    lines = re.findall(r'File ".*?([^/"]+)", line (\d+)', origin.stack_trace or "")
    return ":".join(lines[-1]) if lines else ""


def _called(node: Node) -> str:
    place = _place_of(node)
    return name_of(node.target) + (f" in {place}" if place else "")


def _describe_region(region: Region, found: Explanation) -> str:
    nodes = _operations(region.piece.calls)
    found.regions += 1
    found.our_operations += len(nodes)
    found.our_flops += sum(map(_flops_of, nodes))
    launches = collections.Counter(part for part, _ in region.net.launches())
    span = f"{len(nodes)} operations, from {_called(nodes[0])} to {_called(nodes[-1])}"
    return (
        f"  Cortado  {span if len(nodes) > 1 else _called(nodes[0])}\n"
        f"           {region.piece.precision or 'fp32'}; {launches[0]} launches forward and "
        f"{launches[1]} backward; an arena of {region.net.arena_bytes / 2**20:.1f} MiB"
    )


def _describe_calls(program: Program, nodes: list[Node], found: Explanation) -> list[str]:
    by_reason = collections.defaultdict(list)
    for node in _operations(nodes):
        by_reason[program.reasons[node]].append(node)
        found.reasons.setdefault(program.reasons[node], []).append(name_of(node.target))
        found.operations += 1
        found.flops += _flops_of(node)
    lines = []
    for reason, group in by_reason.items():
        counts = collections.Counter(name_of(node.target) for node in group)
        names = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in counts.items())
        lines.append(f"  PyTorch  {_called(group[0]) if len(group) == 1 else names}: {reason}")
    return lines


def _summarize(programs: list[Program]) -> Explanation:
    found, lines = Explanation(), []
    for number, program in enumerate(programs, 1):
        lines.append(f"Graph {number}")
        if program.refusal:
            lines.append(f"  PyTorch  all of it, which the figures leave out: {program.refusal}")
            found.reasons.setdefault(program.refusal, []).append(f"graph {number}")
        for ours, group in itertools.groupby(program.parts, lambda x: isinstance(x, Region)):
            parts: list[Any] = list(group)
            if ours:
                lines += [_describe_region(region, found) for region in parts]
            else:
                lines += _describe_calls(program, parts, found)
    found.operations += found.our_operations
    found.flops += found.our_flops
    total = f"Cortado ran {found.our_operations} of {found.operations} operations"
    if found.flops > 0:
        total += f", with {found.share:.1%} of the products' arithmetic"
    if len(programs) != 1:
        total += f". Dynamo made {len(programs)} graphs, and PyTorch ran all that lies outside them"
    found.text = "\n".join([*lines, total + "."])
    return found


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles and calls `model` once, and prints what ran in Cortado, what in PyTorch, and why.

    It follows the present modes: train() or eval(), autocast and no_grad. A module's buffers and
    the random generators are left as they were.
    """
    buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
    values = [buffer.clone() for buffer in buffers]
    programs: list[Program] = []
    token = observed.set(programs)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            torch.compile(getattr(model, "_orig_mod", model), backend=backend)(*args, **kwargs)
    finally:
        observed.reset(token)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data.copy_(value)
    found = _summarize(programs)
    print(found.text)
    return found
