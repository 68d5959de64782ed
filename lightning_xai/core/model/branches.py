"""Which of a model's cuts freeze a branch, as read from the graph of a call in which all were open.

A cut stays open only if it would cut a layer off from the output or from the input. The others make a
gradient on purpose, as in `x + (x.round() - x).detach()` or `logits - logits.max().detach()`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

# By the names of their nodes. TorchScript joins many operations into one DifferentiableGraph.
LAYER = re.compile(r"(mm|mv|dist|linear)backward|conv|rnn|attention|differentiablegraph", re.IGNORECASE)
# The digit marks torch's own nodes: a user's Function named Round may well pass a gradient.
NO_GRADIENT = re.compile(r"(Round|Floor|Ceil|Trunc|Sign|Sgn)Backward\d")
# From a node to one that it passes its gradient to.
Edge = tuple[Node, Node]
Graph = Mapping[Node, list[tuple[Node, Edge]]]


def close_others(last: Node, detaches: Collection[Node], frozen: Collection[Node]) -> None:
    """Stop the gradient of `last` at each cut that freezes no branch.

    Args:
        detaches: The nodes that stand for a detach.
        frozen: The nodes that were made under `no_grad` or `inference_mode`.
    """
    down: Any = defaultdict(list)
    up: Any = defaultdict(list)
    cuts, estimators, waiting = set[Edge](), set[Edge](), [last]
    for node in waiting:
        for earlier in [] if NO_GRADIENT.match(node.name()) else _inputs(node):
            edge, cut = (node, earlier), earlier in detaches or (earlier in frozen and node not in frozen)
            if cut and _is_estimator(node, _inputs(earlier)[0] if earlier in detaches else earlier):
                estimators.add(edge)
                continue
            cuts |= {edge} if cut else set()
            waiting += [] if earlier in up else [earlier]
            down[node].append((earlier, edge))
            up[earlier].append((node, edge))
    leaves = [n for n in waiting if hasattr(n, "variable") and not isinstance(n.variable, nn.Parameter)]
    layers = {node for node in _reached(up, leaves) if LAYER.search(node.name())}
    closed = _kept_closed(down, [last], layers, cuts) & _kept_closed(up, leaves, layers, cuts)
    # A model with no layers may still be frozen as a whole.
    for node, earlier in estimators | (closed if last in _reached(up, leaves, closed) else set()):
        node.register_hook(partial(_without, [one is earlier for one, _ in node.next_functions]))


def _inputs(node: Node) -> list[Node]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _is_estimator(node: Node, term: Node) -> bool:
    """Whether `node` is `a + term`, and `term` is `b - a`."""
    subtracts = node.name().startswith("AddBackward") and term.name().startswith("SubBackward")
    return subtracts and term.next_functions[-1][0] in _inputs(node)


def _reached(
    graph: Graph, starts: Iterable[Node], closed: Collection[Edge] = (), known: Collection[Node] = ()
) -> set[Node]:
    found = set(waiting := list(starts))
    for node in waiting:
        for other, edge in graph[node]:
            if other not in found and other not in known and edge not in closed:
                found.add(other)
                waiting.append(other)
    return found


def _kept_closed(graph: Graph, starts: list[Node], layers: set[Node], cuts: set[Edge]) -> set[Edge]:
    """The cuts that are left once every layer can be reached, opening the nearest first."""
    while layers - (known := _reached(graph, starts, cuts)):
        border = [(other, edge) for node in known for other, edge in graph[node] if other not in known]
        cuts = cuts - {edge for other, edge in border if layers & _reached(graph, [other], known=known)}
    return cuts


def _without(dropped: list[bool], gradients: Any, _: Any) -> Any:
    pairs = zip(gradients, dropped, strict=True)
    return tuple(torch.zeros_like(one) if drop and one is not None else one for one, drop in pairs)
