"""Follows a batch through the operations of a step or a call: which weights each tensor has met, and how."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.model.precision import Precision
from lightning_xai.core.private import eagerly, tree_leaves
from lightning_xai.core.seeding import CPU, random_state
from lightning_xai.core.subject import Subject
from lightning_xai.detect.parts import Place, leaves

# Each of these counts as one operation. A mode cannot see into a script, and switches off a fused path.
WHOLE = (torch.jit.ScriptModule, nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
MODULE, ROWS = "module", "rows"
LAYER = re.compile(rf"linear|conv\dd|embedding(_bag)?|{MODULE}")
SCORES = re.compile(r".*(loss|entropy).*|kl_div|eq|ne|isclose")
RESCALES = ("add", "radd", "sub", "mul", "rmul", "div", "truediv", "exp", "expm1", "log", "log1p")
LOSS_LINKS = {"binary_cross_entropy_with_logits": "sigmoid", "poisson_nll_loss": "exp"}
MOST_VALUES = 2**22


@dataclass(eq=False)
class Node:
    """One tensor's past.

    Attributes:
        weights: A bit for each weight that it depends on. `entries` has one for each `Entry`.
        parts: The places of the batch that it depends on.
        tail: The operations since the last weight.
        parent: The operation's first argument, unless it took a weight.
        constants: Its other arguments: numbers, and the ids of tensors.
        value: Kept only of small tensors, such as outputs and labels.
    """

    op: str = ""
    weights: int = 0
    entries: int = 0
    parts: frozenset[Place] = frozenset()
    tail: frozenset[str] = frozenset()
    parent: "Node | None" = None
    value: Tensor | None = field(default=None, repr=False)
    constants: tuple[Any, ...] = ()


class Entry(NamedTuple):
    """Data that meets the network."""

    where: tuple[str, int]  # The operation, and the weights that it meets.
    rows: int
    moments: Tensor  # Mean, spread, and a sum that changes when the numbers change places.
    ops: frozenset[str]  # What was done to it before.
    of_batch: bool
    after_draw: bool


class Scoring(NamedTuple):
    """An output that is compared with labels."""

    output: Node
    labels: Node
    by_hand: bool  # By arithmetic that could also be a part of the model.
    op: str
    rows: int  # The labels that count.
    ignores: int  # The loss's `ignore_index`.
    link: str  # What the loss itself applies to the output, if the result is in the labels' unit.


class Flow(TorchFunctionMode):
    """Only looks on: every operation gives what it would have given.

    Attributes:
        bits: Each weight's bit, by its id. Flows that are to be compared share them.
        kept: What outlived the step, or left it as an array or a list.
        regrouped: Whether rows of the inputs were chosen or reordered.
        masked: Whether a mask, a weight or a loss's `ignore_index` may have left rows out.
        weighted: For each loss that is multiplied by a part of the batch, how many terms are not zeroed.
        rounded: Whether anything was computed in 16 bits.
        lost: Whether a tensor could not be followed.
    """

    def __init__(self, bits: dict[int, tuple[int, Tensor]] | None = None, device: torch.device = CPU) -> None:
        super().__init__()
        self.bits, self.device = {} if bits is None else bits, device
        self.nodes: Any = WeakIdKeyDictionary()
        self.entries: list[Entry] = []
        self.scorings: list[Scoring] = []
        self.kept: list[Node] = []
        self.weighted = Counter[str]()
        self.weights = self._depth = 0
        self.random = self.regrouped = self.masked = self.lost = self.rounded = False

    @contextmanager
    def following(self, model: nn.Module, batch: Any) -> Iterator[None]:
        for place, leaf in leaves(batch).items():
            if isinstance(leaf, Tensor):
                self.nodes[leaf] = Node(parts=frozenset([place]), value=_small(leaf))
        self._state = random_state(self.device)
        with ExitStack() as stack:
            stack.enter_context(eagerly())
            if any(isinstance(part, WHOLE) for part in model.modules()):
                # Global hooks, since one on a layer would switch off its fused path too.
                stack.enter_context(register_module_forward_pre_hook(self._before))
                stack.enter_context(register_module_forward_hook(self._after, always_call=True))
            self.__enter__()
            try:
                yield
            finally:
                if not self._depth:
                    self.__exit__(None, None, None)
        self.random = self._state != random_state(self.device)
        self.kept += self.nodes.values()

    def _before(self, module: nn.Module, _: Any) -> None:
        if isinstance(module, WHOLE):
            self._depth += 1
            if self._depth == 1:
                self.__exit__(None, None, None)

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if isinstance(module, WHOLE):
            self._depth -= 1
            if not self._depth:
                self._note(MODULE, args, {"weights": list(module.parameters())}, result)
                self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        result = func(*args, **kwargs)
        self._note(op, args, kwargs, args[0] if op == "setitem" else result)
        return result

    def _note(self, op: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        # Sparse, quantised or wrapped tensors may refuse a look, which must not end the user's step.
        try:
            if op in ("numpy", "tolist", "array") and args[0] in self.nodes:
                self.kept.append(self.nodes[args[0]])
            made = [one for one in (result if isinstance(result, tuple | list) else [result]) if _is(one)]
            if made and not op.endswith("_like") and not op.startswith("new_"):
                with torch.no_grad():
                    self._link(op, args, kwargs, made)
        except Exception:
            self.lost = True

    def bit(self, weight: Tensor) -> int:
        return self.bits.setdefault(id(weight), (1 << len(self.bits), weight))[0]

    def _link(self, op: str, args: Any, kwargs: Mapping[str, Any], made: list[Tensor]) -> None:
        given = [one for one in tree_leaves((args, kwargs)) if _is(one)]
        first = self.nodes.get(given[0]) if given else None
        if op == "getitem" and first and first.parts and _picks_rows(*args):
            op = ROWS
            self.masked |= any(index.dtype == torch.bool for index in given[1:])
            self.regrouped |= not first.weights and given[0].ndim > 1 and len(given) > 1
        elif op in ("split", "chunk", "unbind") and given[0].ndim <= 2:
            axis = args[1:] if op == "unbind" else args[2:]
            op = op if kwargs.get("dim", axis[0] if axis else 0) else ROWS
        if op in (ROWS, "to") or op.endswith("_as"):
            given = given[:1]
        layer, sources, own = bool(LAYER.fullmatch(op)), [], 0
        for number, tensor in enumerate(given):
            node = None if isinstance(tensor, nn.Parameter) else self.nodes.get(tensor)
            if isinstance(tensor, nn.Parameter) or (layer and number == 1 and node is None):
                own |= self.bit(tensor)
            elif node or (layer and number == 0):
                sources.append((tensor, node or Node()))
        if not sources and not own:
            return
        weights, entries, parts, tail = own, 0, frozenset[Place](), frozenset([op])
        for _, node in sources:
            weights, entries, parts = weights | node.weights, entries | node.entries, parts | node.parts
            tail |= frozenset() if own or layer else node.tail
        self.weights |= weights
        data = [(tensor, node) for tensor, node in sources if weights and not node.weights]
        outputs = [(tensor, node) for tensor, node in sources if node.entries]
        if op == "mul" and data and outputs and data[0][0].numel() == outputs[0][0].numel():
            losses = {one.op for one in self.scorings if one.labels.parts <= outputs[0][1].parts}
            self.weighted.update(dict.fromkeys(losses & outputs[0][1].tail, int(data[0][0].count_nonzero())))
            self.masked |= bool(self.weighted)
        if not (data and outputs and self._scored(op, kwargs, *outputs[0], *data[0])):
            for tensor, node in data:
                entries |= 1 << len(self.entries)
                rows, drawn = len(tensor) if tensor.ndim else 0, self._state != random_state(self.device)
                self.entries.append(
                    Entry((op, weights), rows, moments_of(tensor), node.tail, bool(node.parts), drawn)
                )
        constants = tuple(id(one) if _is(one) else one for one in args[1:]) if op in RESCALES else ()
        for tensor in made:
            if not isinstance(tensor, nn.Parameter):
                self.rounded |= tensor.dtype in (torch.float16, torch.bfloat16)
                parent, value = None if own or layer else first, _small(tensor) if parts or entries else None
                self.nodes[tensor] = Node(op, weights, entries, parts, tail, parent, value, constants)

    def _scored(
        self, op: str, kwargs: Mapping[str, Any], output: Tensor, node: Node, labels: Tensor, label_node: Node
    ) -> bool:
        whole = not output.is_floating_point() and not labels.is_floating_point()
        if cell := op == "add" and whole and label_node.op == "mul":  # Of a confusion matrix.
            label_node = label_node.parent or label_node
        if by_hand := not (cell or SCORES.fullmatch(op)):
            usual = op in ("sub", "gather") or (op == "mul" and node.op == "log_softmax")
            if not usual or node.value is None or label_node.value is None:
                return False
        # What is made of the inputs is no label, as in a reconstruction.
        if not label_node.parts or (
            label_node.parts <= node.parts and (by_hand or labels.is_floating_point())
        ):
            return False
        # What is scored in turn was only a step on the way, such as an offset or a margin.
        self.scorings = [one for one in self.scorings if not (one.by_hand and one.labels.parts <= node.parts)]
        ignores = kwargs.get("ignore_index", -100)
        rows = int((labels != ignores).sum()) if "ignore_index" in kwargs else labels.numel()
        self.masked |= rows < labels.numel()
        link = LOSS_LINKS.get(op, "") if kwargs.get("log_input", True) else ""
        self.scorings.append(scoring := Scoring(node, label_node, by_hand, op, rows, ignores, link))
        # Quantities are often taken back to their own unit, on both sides alike.
        while node.op in RESCALES and (node.op, node.constants) == (label_node.op, label_node.constants):
            if node.parent is None or label_node.parent is None:
                break
            node, label_node = node.parent, label_node.parent
            self.scorings.append(scoring._replace(output=node, labels=label_node))
        return True

    def entries_of(self, node: Node) -> list[Entry]:
        """Those of the batch come first."""
        found = [entry for number, entry in enumerate(self.entries) if node.entries >> number & 1]
        return sorted(found, key=lambda entry: not entry.of_batch)


def followed(subject: Subject, inputs: Inputs, precision: Precision, flow: Flow) -> Any:
    """The model's whole output, with `flow` looking on."""
    forward = subject.forward

    def watched(model: nn.Module, native: Any) -> Any:
        with flow.following(model, native):
            return forward(model, native)

    subject.forward = watched
    try:
        return subject.run(inputs, precision)
    finally:
        subject.forward = forward


def _is(thing: Any) -> bool:
    return isinstance(thing, Tensor)


def _picks_rows(tensor: Tensor, index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else [index]
    plain = isinstance(first, int | slice) and tensor.ndim <= 2
    return (_is(first) or plain) and all(
        one is None or one is ... or (isinstance(one, slice) and one == slice(None)) for one in rest
    )


def _small(tensor: Tensor) -> Tensor | None:
    plain = not tensor.is_nested and tensor.layout == torch.strided
    if plain and tensor.numel() <= MOST_VALUES and sum(size > 1 for size in tensor.shape) <= 2:
        return tensor.detach().as_subclass(Tensor).clone()
    return None


def moments_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    values = dense.as_subclass(Tensor).flatten().float().nan_to_num(0, 0, 0)
    if not len(values):
        return values.new_zeros(3)
    centred = values - (mean := values.mean())
    wave = torch.arange(len(values), device=values.device).float().cos()
    return torch.stack([mean, centred.square().mean().sqrt(), (centred * wave).sum() / len(values) ** 0.5])
