"""Whether an output of ours, or labels of ours, are those that a step scored."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from lightning_xai.core.model.rows import MASKED
from lightning_xai.detect.flow import ROWS, Entry, Flow, Node, moments_of
from lightning_xai.detect.parts import Place

# What differs, the most telling last.
Fault = Literal["network", "inputs", "output", "labels"]

# Operations that keep the meaning of outputs and of labels.
FORMS = {ROWS, "get", "t", "to", "cpu", "cuda", "type", "type_as", "detach", "clone", "contiguous", "argmax"}
FORMS |= {"float", "double", "half", "bfloat16", "long", "int", "bool", "byte", "as_tensor", "tensor", "max"}
FORMS |= {"view", "view_as", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "expand", "expand_as"}
FORMS |= {"movedim", "transpose", "permute", "one_hot", "reshape_as", "unflatten", "swapaxes", "asarray"}
READOUTS = {"softmax", "log_softmax", "topk", "sort", "argsort", "amax", "gt", "ge", "round"}
# These only rescale a classifier's output, but change a regressor's.
LINKS = {"sigmoid", "log_sigmoid", "exp", "log"}
# These make other views of the same inputs.
VIEWS = {
    "flip",
    "fliplr",
    "flipud",
    "rot90",
    "roll",
    "getitem",
    "pad",
    "interpolate",
    "grid_sample",
    "unfold",
}
VIEWS |= {"cat", "stack", "split", "chunk", "unbind", "repeat", "repeat_interleave"}
# These only choose or repeat samples, where each has one label.
PICKS = {"split", "chunk", "unbind", "narrow", "index_select", "masked_select", "repeat", "repeat_interleave"}
PICKS |= {"tile", "cat", "stack"}
# These mark labels as ignored.
EDITS = {"setitem", "clamp", "clamp_min", "masked_fill", "getitem", "select", "where", "nan_to_num", "round"}


def near(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None or a.numel() != b.numel():
        return False
    # Masked logits would drown every difference.
    a, b = (one.flatten().float().nan_to_num(0, 0, 0) for one in (a, b))
    a, b = (one.masked_fill((a < MASKED) & (b < MASKED), 0) for one in (a, b))
    return bool((a - b).norm() <= tolerance * b.norm())


def _readings(node: Node, links: bool) -> Iterator[Node]:
    """The node, and those that it was read from with no change of meaning."""
    yield node
    if (parent := node.parent) is not None:
        second = node.op in ("getitem", "select") and parent.op == "softmax" and parent.value is not None
        if (
            node.op in FORMS | READOUTS
            or (links and node.op in LINKS)
            or (second and parent.value is not None and parent.value.shape[-1] == 2)
            or near(node.value, parent.value, 1e-4)
        ):
            yield from _readings(parent, links)


def _scores(node: Node, links: bool = True) -> list[Tensor]:
    values = (one.value for one in _readings(node, links))
    return [value for value in values if value is not None and value.is_floating_point()]


def has_shape_of(theirs: Node, ours: Node) -> bool:
    return ours.value is not None and any(one.numel() == ours.value.numel() for one in _scores(theirs))


def has_classes(labels: Node) -> bool:
    value = labels.value
    if value is None or not value.is_floating_point():
        return True
    return bool(((value == 0) | (value == 1)).all()) or (len(labels.parts) == 1 and _recoded(labels))


def _alike(ours: Entry, theirs: Entry, loosely: bool) -> bool:
    loosely |= ours.rows != theirs.rows
    if loosely or ours.after_draw or theirs.after_draw:
        # Other views, and inputs with noise, keep about their mean and spread.
        same_ops = theirs.of_batch and (ours.ops ^ theirs.ops) <= FORMS | (VIEWS if loosely else set())
        return same_ops or near(ours.moments[:2], theirs.moments[:2], 0.15)
    return near(ours.moments, theirs.moments, 0.02)


def same_inputs(ours: list[Entry], theirs: list[Entry], step: Flow) -> bool:
    """Whether the first layer gets what the step's does, on one of the step's views."""
    views = [entry for entry in theirs if entry.where == ours[0].where]
    views = views or [entry for entry in theirs if entry.where == theirs[0].where]
    return any(_alike(ours[0], view, len(views) > 1 or step.regrouped) for view in views)


def is_unchanged(inputs: Iterable[Tensor], entries: list[Entry]) -> bool:
    """Whether the first layer gets one of these inputs as they are, or another view of it."""
    firsts = [entry for entry in entries if entry.where == entries[0].where]
    return any(near(moments_of(one)[:2], entry.moments[:2], 0.02) for one in inputs for entry in firsts)


def is_prediction(node: Node) -> bool:
    return node.value is not None and not node.value.is_floating_point()


def fault_of(flow: Flow, ours: Node, step: Flow, theirs: Node, links: bool) -> Fault | None:
    """Weights are told apart by identity, since an averaged copy starts with the same numbers."""
    mine, others = flow.entries_of(ours), step.entries_of(theirs)
    if not ours.weights & theirs.weights or not mine:
        return "network"
    if not same_inputs(mine, others, step):
        return "inputs"
    tolerance = 0.03 if flow.rounded or step.rounded else 1e-3
    pairs = [(a, b) for a in _scores(ours, links) for b in _scores(theirs, links)]
    agrees = any(near(a, b, tolerance) for a, b in pairs)
    # A head that starts at zero agrees with any other.
    varies = ours.value is not None and bool((ours.value != ours.value.flatten()[0]).any())
    if varies and any(near(a, b, 1e-6) for a, b in pairs):
        return None
    if ours.weights != theirs.weights:
        return "network"
    counts, their_counts = (Counter(entry.where for entry in side) for side in (mine, others))
    several = their_counts[mine[0].where] > counts[mine[0].where] or others[0].rows != mine[0].rows
    loosely = several or step.regrouped
    if counts.keys() != their_counts.keys() or not all(
        any(_alike(entry, other, loosely) for other in others if other.where == entry.where) for entry in mine
    ):
        return "inputs"
    if not (loosely or step.random or flow.rounded != step.rounded):
        return None if agrees or not pairs else "output"
    # No number can be expected to agree, so only the last operations and the widths are compared.
    *_, last = _readings(theirs, links)
    if not (loosely or agrees) and last.tail - ours.tail - FORMS:
        return "output"
    widths = [(a.shape[1], b.shape[-1]) for a, b in pairs if a.ndim == 2 and b.ndim]
    return None if not widths or any(a in (1, b) for a, b in widths) else "output"


def _recoded(node: Node) -> bool:
    """Whether these are labels of 0 and 1 that were smoothed, or turned into signs."""
    source, value = _before_arithmetic(node), node.value
    if source is node or source.value is None or value is None or source.value.shape != value.shape:
        return False
    value = value.float()
    recoded = ((value > 0) & (value < 1)).all() or ((value.abs() == 1).all() and node.tail & {"mul", "rmul"})
    return bool(recoded and ((value > 0.5) == source.value).all())


def _before_arithmetic(node: Node) -> Node:
    while node.op in ("mul", "add", "sub", "div", "rmul", "radd") and node.parent:
        node = node.parent
    return node


def label_sources(node: Node) -> Iterator[Node]:
    """The labels as they were scored, and the earlier forms of them that mean the same."""
    yield node
    if _recoded(node):
        yield from label_sources(_before_arithmetic(node))
    elif (parent := node.parent) is not None:
        a, b = node.value, parent.value
        edited = node.op in EDITS and a is not None and b is not None and a.numel() == b.numel()
        if edited and a is not None and b is not None:
            a, b = a.flatten(), b.flatten()
            edited = bool(((a == b) | (a < 0) | (b < 0)).all())
        picked = node.op in PICKS and b is not None and b.squeeze().ndim <= 1 and node.parts == parent.parts
        if node.op in FORMS or edited or picked:
            yield from label_sources(parent)


def is_kept_changed(place: Place, kept: list[Node]) -> bool:
    """Whether a step keeps this part of its batch only in a changed form."""
    own = [node for node in kept if node.parts == {place} and not node.weights]
    size = next((node.value.numel() for node in own if node.value is not None and place_of(node)), None)
    forms = [
        node for node in own if node.op and node.value is not None and size in (None, node.value.numel())
    ]
    return bool(forms) and not any(map(place_of, forms))


def place_of(labels: Node) -> Place | None:
    """Where the batch has these labels, unless they were changed on the way."""
    *_, source = label_sources(labels)
    return None if source.op else next(iter(source.parts))


def same_labels(ours: Tensor, theirs: Node) -> bool:
    forms = [ours, ours.float().argmax(1)] if ours.ndim == 2 and ours.shape[1] > 1 else [ours]
    sources = [source.value for source in label_sources(theirs)]
    sources += [one > 0 for one in sources if one is not None and bool((one.float().abs() == 1).all())]

    def same(a: Tensor, b: Tensor | None) -> bool:
        if b is None or a.numel() != b.numel():
            return b is None
        a, b = a.flatten(), b.flatten().float().to(a.device)
        # Ours may mark those that the step leaves out.
        counts = a.isfinite() if a.is_floating_point() else a != -1
        return bool(counts.any()) and torch.allclose(a[counts].float(), b[counts], 0.01, 1e-3)

    return any(same(form, source) for form in forms for source in sources)
