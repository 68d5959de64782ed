"""Which of a model's detaches freeze a branch, as read from autograd's graph with all of them undone.

The others serve logging or make a gradient, as in `x + (x.round() - x).detach()`, and must stay.
"""

import re
from typing import Any

import networkx as nx
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from lightning_xai.engine.model.frozen import KeepGraph, Site, site

# By the names of their nodes. TorchScript joins many operations into one DifferentiableGraph.
LAYER = re.compile(r"(mm|mv|dist|linear)backward|conv|rnn|attention|differentiablegraph", re.IGNORECASE)
# The digit marks torch's own nodes: a user's Function named Round may well pass a gradient.
NO_GRADIENT = re.compile(r"(Round|Floor|Ceil|Trunc|Sign|Sgn)Backward\d")


def _inputs(node: Node) -> list[Node]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


class FindBranches(KeepGraph):
    """Watches one call, whose values are of no use."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, through=None)
        self._sites: dict[Node | None, Site] = {}

    def attached(self, func: Any, tensor: Tensor) -> Tensor:
        # A view's node would be replaced by the next operation in place.
        marked = tensor.add_(0) if func is Tensor.detach_ else tensor.clone()
        self._sites[marked.grad_fn] = site()
        return marked

    def _is_estimator(self, node: Node, term: Node) -> bool:
        """Whether `node` is `a + (b - a).detach()`, with `term` the detach."""
        if term not in self._sites or not node.name().startswith("AddBackward"):
            return False
        inner = _inputs(term)[0]
        return inner.name().startswith("SubBackward") and inner.next_functions[-1][0] in _inputs(node)

    def _graph(self, last: Node) -> nx.DiGraph:
        """The way that gradients flow. A step costs 1 if it crosses a detach."""
        graph, waiting = nx.DiGraph(), [last]
        while waiting:
            node = waiting.pop()
            for earlier in [] if NO_GRADIENT.match(node.name()) else _inputs(node):
                if not self._is_estimator(node, earlier):
                    waiting += [] if earlier in graph else [earlier]
                    graph.add_edge(node, earlier, weight=int(node in self._sites))
        return graph

    def between(self, leaf: Tensor, output: Tensor) -> frozenset[Site]:
        """The detaches on each layer's cheapest ways to the input and to the output."""
        first, last = get_gradient_edge(leaf).node, output.grad_fn
        if last is None or first not in (graph := self._graph(last)):
            return frozenset()
        layers = [node for node in nx.ancestors(graph, first) if LAYER.search(node.name())]
        crossed: set[Node] = set()
        for steps, end in ((graph, last), (graph.reverse(copy=False), first)):
            towards_end, _ = nx.dijkstra_predecessor_and_distance(steps, end)
            crossed.update(*nx.bfs_layers(nx.DiGraph(towards_end), layers))
        return frozenset(self._sites[node] for node in crossed & self._sites.keys())
