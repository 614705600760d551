"""Runs Dynamo's graph on fake tensors, and writes it down again with all sizes known.

The new graph has the same calls, less the arithmetic on sizes. Each node that gives a tensor has
Facts about it. A call that works in place stands for its tensor from then on, so the edges show
which value each call reads.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.node import map_aggregate, map_arg

from .rewrites import REWRITES

Sizes = tuple[int, ...]
Target = Callable[..., Any] | str  # a string names a method

_MODES = (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)
_NUMBERS = (bool, int, float, torch.dtype, torch.device)
_ASK_FOR_SIZES = {"size", "dim", "numel", "stride", "is_contiguous", "len", "getattr", "sym_size"}
_PRODUCTS = (torch.conv1d, torch.conv2d, torch.conv3d, torch.nn.functional.linear)


class Unsupported(Exception):
    """Why PyTorch must run a call, or a whole graph."""


@dataclass(frozen=True)
class Facts:
    """A tensor, as a node gives it."""

    sizes: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    storage: int  # the same for all views of one memory


def facts_of(node: fx.Node) -> Facts:
    facts: Facts = node.meta["facts"]
    return facts


def storages_of(nodes: Collection[fx.Node]) -> set[int]:
    return {facts_of(node).storage for node in nodes if "facts" in node.meta}


def holders_in(graph: fx.Graph) -> dict[int, list[fx.Node]]:
    """For each storage, the nodes that give it, in order."""
    holders: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        for storage in storages_of([node]):
            holders.setdefault(storage, []).append(node)
    return holders


def is_view(node: fx.Node) -> bool:
    """Whether it only shows its input's memory again."""
    own = storages_of([node])
    return bool(own & storages_of(node.all_input_nodes)) and not node.meta.get("writes")


def name_of(target: Target) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def perform(target: Target, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def holds_a_number(placeholder: fx.Node) -> bool:
    """Dynamo hands over a Python float that may change as a tensor, and takes it out again."""
    example = placeholder.meta.get("example_value")
    if not isinstance(example, Tensor) or example.dtype != torch.float64 or example.dim() > 0:
        return False
    return example.is_cpu and all(user.target == "item" for user in placeholder.users)


def _tensors_in(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _look_at(tensor: Tensor) -> Facts:
    return Facts(
        tuple(tensor.shape),
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.untyped_storage()._cdata,
    )


def _is_number(value: object) -> bool:
    return all(map(_is_number, value)) if isinstance(value, tuple) else isinstance(value, _NUMBERS)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _require_no_other_effect(node: fx.Node, arguments: Any) -> None:
    """A call that neither takes nor makes a tensor or a number can only be changing some mode."""
    example = node.meta.get("example_value")
    computes = (
        _tensors_in((arguments, example))
        or isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
        or getattr(node.target, "__module__", "") in ("_operator", "builtins", "math")
        or name_of(node.target).startswith(("sym_", "_check", "_assert"))
    )
    if node.target is torch.autograd.grad or not (computes or node.target in _MODES):
        raise Unsupported(f"it calls {name_of(node.target)}")


class Tracer:
    """Besides `facts`, a node's meta has:

    writes    the storages that it changes
    stored    whether it stems from parameters, buffers and constants alone
    autocast  the type that autocast gives products on its device, or None
    origin    Dynamo's node
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self._module = module
        self._latest: dict[int, tuple[fx.Node, object]] = {}  # by id(), which the object keeps
        self._origin: fx.Node | None = None
        self._autocasts: list[Any] = []

    def run(self, inputs: Sequence[Any]) -> None:
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        grad = torch.is_grad_enabled()
        # Tensors count their versions only outside inference mode.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            try:
                self._walk(iter(inputs), mode)
            finally:
                for left_open in reversed(self._autocasts):
                    _exit_autocast(left_open)
        self._join_counters()

    def call(self, target: Target, *args: Any, **kwargs: Any) -> Any:
        """Makes the call on fake tensors, adds its node, and returns its result."""
        if target in (operator.getitem, getattr) and isinstance(args[0], tuple | list):
            return perform(target, *args)
        tensors = _tensors_in((args, kwargs))
        before = [(x._version, _look_at(x)) for x in tensors]
        node_args, node_kwargs = self._nodes_for((args, kwargs))
        result = perform(target, *args, **kwargs)
        after = [(x._version, _look_at(x)) for x in tensors]
        changed = {old[1].storage for old, new in zip(before, after, strict=True) if old != new}
        if _is_number(result):
            if tensors and name_of(target).split(".")[0] not in _ASK_FOR_SIZES:
                raise Unsupported(f"it takes a number from a tensor, with {name_of(target)}")
            return result

        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, node_args, node_kwargs)
        stored = target not in _PRODUCTS and all(x.meta["stored"] for x in node.all_input_nodes)
        self._note(result, node, stored)
        node.meta["writes"] = changed
        if target is _enter_autocast:
            self._autocasts.append(result)
        elif target is _exit_autocast:
            self._autocasts.remove(args[0])
        return result

    def _walk(self, inputs: Any, mode: FakeTensorMode) -> None:
        values: dict[fx.Node, Any] = {}
        numbers: dict[fx.Node, float] = {}
        for node in self._module.graph.nodes:
            self._origin = node
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            if node.op == "placeholder":
                given, new = next(inputs), self.graph.placeholder(node.name)
                if holds_a_number(node):
                    numbers[node] = given.item()
                else:
                    values[node] = self._stand_in(given, new, mode)
            elif node.op == "get_attr":
                given = self.attributes[node.name] = operator.attrgetter(node.target)(self._module)
                values[node] = self._stand_in(given, self.graph.get_attr(node.name), mode)
            elif node.op == "output":
                self.graph.output(self._nodes_for(args[0]))
            elif node.op == "call_module":
                raise Unsupported(f"Dynamo did not look into the module {node.target}")
            elif node.target == "item" and node.args[0] in numbers:
                values[node] = numbers[node.args[0]]
            elif node.target is not torch._C._log_api_usage_once:
                _require_no_other_effect(node, (args, kwargs))
                with mode:
                    values[node] = self._rewritten(node.target, args, kwargs)

    def _rewritten(self, target: Target, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        if target in REWRITES:
            result = REWRITES[target](self.call, target, *args, **kwargs)
        return self.call(target, *args, **kwargs) if result is NotImplemented else result

    def _stand_in(self, given: Any, node: fx.Node, mode: FakeTensorMode) -> Any:
        assert self._origin is not None
        if not isinstance(given, Tensor):
            self._note(given, node, stored=True)
            return given
        if type(given) not in (Tensor, torch.nn.Parameter) or given.layout != torch.strided:
            raise Unsupported(f"it takes a {type(given).__name__} of the layout {given.layout}")
        # Dynamo marks a module's buffers as static.
        static = "_dynamo_static_input_type" in self._origin.meta.get("tensor_dict", ())
        fake = mode.from_tensor(given, static_shapes=True)
        if fake.is_inference():
            with mode:
                fake = fake.new_empty_strided(fake.shape, fake.stride())
        self._note(fake, node, static or isinstance(given, torch.nn.Parameter))
        return fake

    def _note(self, value: Any, node: fx.Node, stored: bool) -> None:
        node.meta.update(stored=stored, origin=self._origin)
        if isinstance(value, tuple | list):
            for i, part in enumerate(value):
                if _tensors_in(part):
                    self._note(part, self.graph.call_function(operator.getitem, (node, i)), stored)
        elif value is not None and not _is_number(value):
            self._latest[id(value)] = node, value
        if isinstance(value, Tensor):
            kind = value.device.type
            casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            node.meta["autocast"] = torch.get_autocast_dtype(kind) if casts else None
            node.meta["facts"] = _look_at(value)

    def _nodes_for(self, values: Any) -> Any:
        def node_for(value: Any) -> Any:
            if id(value) not in self._latest:
                if isinstance(value, Tensor):
                    raise Unsupported("one of its calls gives tensors in an unknown container")
                return value
            node = self._latest[id(value)][0]
            # Such as x after `x[0] = y`, which may have come to need a gradient.
            if isinstance(value, Tensor) and _look_at(value) != facts_of(node):
                node = self.graph.call_function(_same, (node,))
                self._note(value, node, stored=False)
            return node

        return map_aggregate(values, node_for)

    def _join_counters(self) -> None:
        """Each batch norm adds 1 to its count of batches. One call at the end does it for all."""
        steps = [
            nodes[1]
            for nodes in holders_in(self.graph).values()
            if len(nodes) == 2
            and (nodes[0].op, facts_of(nodes[0]).dtype) == ("placeholder", torch.int64)
            and (nodes[1].target, nodes[1].args, nodes[1].kwargs) == ("add_", (nodes[0], 1), {})
            and len(nodes[0].users) == 1
            and not nodes[1].users
        ]
        if len(steps) < 2:
            return
        with self.graph.inserting_before(self.graph.output_node()):
            joined = self.graph.call_function(torch._foreach_add_, ([x.args[0] for x in steps], 1))
        joined.meta.update(stored=True, origin=steps[0].meta["origin"], writes=storages_of(steps))
        for step in steps:
            self.graph.erase_node(step)
