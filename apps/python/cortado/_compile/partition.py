"""Gathers the calls that can be translated into regions.

It goes through the graph in order, with one region open. A call of PyTorch's that shares no memory
with that region runs before it, as the drawing of a mask does; any other ends it. So PyTorch's
calls keep their order, and every call sees the memory that it would see in eager mode.
"""

from dataclasses import dataclass, field

import torch
from torch import fx
from torch.fx import Node

from .calls import Call
from .trace import facts_of, holders_in, is_view, name_of, storages_of


@dataclass
class Piece:
    """The calls of one region."""

    calls: dict[Node, Call] = field(default_factory=dict)
    precision: str | None = None
    made: set[int] = field(default_factory=set)  # the storages that begin in it
    touched: set[int] = field(default_factory=set)
    updated: set[int] = field(default_factory=set)  # its running statistics

    def add(self, node: Node, call: Call) -> None:
        self.calls[node] = call
        self.precision = self.precision or call.precision
        self.made |= storages_of([node]) - storages_of(node.all_input_nodes)
        self.touched |= storages_of([node, *node.all_input_nodes])
        self.updated |= storages_of(call.statistics)

    def ends(self) -> tuple[list[Node], list[Node]]:
        """Its outputs, and the views that PyTorch takes again after it.

        An output has memory of its own. So where a view leaves the region, the tensor behind it
        does, and the view stays an alias of that.
        """
        outputs, views = [], []
        leaving = {node for node in self.calls if any(x not in self.calls for x in node.users)}
        needed = set(leaving)
        for node, call in reversed(self.calls.items()):
            if node in leaving and is_view(node):
                views.append(node)
                leaving.update(node.all_input_nodes)
            elif node in leaving or (call.statistics and node not in needed):
                outputs.append(node)
            elif node not in needed:
                continue
            needed.update(node.all_input_nodes)
        return outputs[::-1], views[::-1]


class _Partition:
    def __init__(self, graph: fx.Graph, reasons: dict[Node, str]) -> None:
        self.parts: list[Node | Piece] = []
        self.reasons = reasons
        self.open = Piece()
        self.place = {node: i for i, node in enumerate(graph.nodes)}
        self.holders = holders_in(graph)
        # The caller may ask for these tensors' gradients, which must then hold all their uses.
        self.watched: set[int] = set()
        for node in graph.nodes:
            if node.op == "output" or name_of(node.target) in ("register_hook", "retain_grad"):
                self.watched |= storages_of(node.all_input_nodes)

    def close(self) -> None:
        piece, self.open = self.open, Piece()
        if piece.ends()[0]:
            return self.parts.append(piece)
        self.parts += piece.calls
        self.reasons.update(dict.fromkeys(piece.calls, "no layer is next to it"))

    def leave_to_pytorch(self, node: Node) -> None:
        changes_a_mode = "facts" not in node.meta and not storages_of(node.all_input_nodes)
        # The graph's inputs may overlap in another call, if they did not in this one.
        first_holders = [self.holders[storage][0] for storage in node.meta.get("writes", ())]
        writes_an_input = any(
            x.op == "placeholder" and facts_of(x).dtype != torch.int64 for x in first_holders
        )
        if is_view(node):
            shares = any(x in self.open.calls for x in node.all_input_nodes)
        else:
            shares = bool(storages_of([node, *node.all_input_nodes]) & self.open.touched)
        if changes_a_mode or writes_an_input or shares or node.op == "output":
            self.close()
        self.parts.append(node)

    def take(self, node: Node, call: Call) -> None:
        if not self.fits(node, call):
            self.close()
        if why := self.obstacle_in_place(node):
            self.reasons[node] = why
            self.leave_to_pytorch(node)
        else:
            self.open.add(node, call)

    def fits(self, node: Node, call: Call) -> bool:
        piece = self.open
        first = next(iter(piece.calls), node)
        read = storages_of(node.all_input_nodes)
        differentiated = storages_of([x for x in call.blobs if facts_of(x).requires_grad])
        return not (
            facts_of(first).device != facts_of(node).device
            or (piece.precision and call.precision not in (None, piece.precision))
            or any(weight in piece.calls for weight in call.weights)
            or read & piece.updated
            or storages_of(call.statistics) & piece.touched
            or (differentiated - storages_of([node])) & self.watched & piece.made
        )

    def obstacle_in_place(self, node: Node) -> str:
        """A region writes each value anew, which will do if nothing else can see the old memory."""
        for storage in node.meta["writes"]:
            if storage not in self.open.made:
                return "it writes to a tensor from outside the region"
            earlier = [x for x in self.holders[storage] if self.place[x] < self.place[node]]
            if any(self.place[user] > self.place[node] for x in earlier for user in x.users):
                return "it writes to memory that another tensor shares"
        return ""


def partition(
    graph: fx.Graph, calls: dict[Node, Call], reasons: dict[Node, str]
) -> list[Node | Piece]:
    """In the order to run them. It adds to `reasons` for the `calls` that it leaves to PyTorch."""
    state = _Partition(graph, reasons)
    for node in graph.nodes:
        if node in calls:
            state.take(node, calls[node])
        elif node.op in ("placeholder", "get_attr"):
            state.parts.append(node)
        else:
            state.leave_to_pytorch(node)
    return state.parts
