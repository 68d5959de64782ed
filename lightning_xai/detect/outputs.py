"""Which of the model's outputs is audited, and what it and the labels mean."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core.task import Task
from lightning_xai.detect.adapter import Adapter, Output
from lightning_xai.detect.doubt import Doubt, Uncallable
from lightning_xai.detect.flow import MODULE
from lightning_xai.detect.labels import Fit, beats, clear_winner, fit_of
from lightning_xai.detect.parts import Place, leaves
from lightning_xai.tasks import TASKS, Classification, Regression
from lightning_xai.tasks.classification import SOFT_LABEL_SLACK, are_distributions

OUTPUT_KEYS = "logits logit out output outputs preds pred prediction y_hat probs scores".split()


AUXILIARY = re.compile(r"aux|deep_?sup|(^|_)(log_?)?(var|variance|std|sigma)($|_)")
MAIN = re.compile(r"main|final|primary")


def _fields(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return vars(output) if is_dataclass(output) else {None: output}


def pick(head: Any, output: Any) -> Tensor:
    if head is None:
        return output
    if isinstance(head, tuple):
        return reduce(lambda part, key: pick(key, part), head, output)
    if isinstance(output, Tensor):
        raise ValueError(f"The model gives one tensor, with no {head!r}. Leave the adapter's `head` unset.")
    with suppress(AttributeError, LookupError, TypeError):
        indexed = isinstance(output, Mapping) or isinstance(head, int)
        return output[head] if indexed else getattr(output, head)
    choices = ", ".join(repr(key) for key in _fields(output))
    raise ValueError(f"The model's output has no {head!r}. Give the adapter's `head` one of: {choices}.")


def candidates(output: Any, count: int, axes: int = 1, head: Any = None) -> dict[Any, Tensor]:
    """The parts of an output that hold floats for each sample, in at most `axes` axes."""
    fields = _fields(output) if head is None else {head: pick(head, output)}
    floats = {k: v for k, v in fields.items() if isinstance(v, Tensor) and v.is_floating_point()}
    rows = {k: v for k, v in floats.items() if v.shape[:1] == (count,) and v[0].squeeze().ndim <= axes}
    # `squeeze` takes away the batch axis of a single sample.
    rows = rows or {k: v for k, v in floats.items() if count == 1 and v.ndim <= 1}
    if not rows:
        shapes = [tuple(value.shape) for value in fields.values() if isinstance(value, Tensor)]
        raise Uncallable(
            f"The model must give one row of scores for each sample, but for {count} it gave "
            f"{shapes or type(output).__name__}. Reduce its output to the scores that you "
            "validate, in `adapter=Adapter(forward=lambda model, x: ...)`."
        )
    return rows


def by_name(keys: list[Any]) -> list[Any]:
    """The outputs that their names leave in the running."""
    keys = next(([key] for key in OUTPUT_KEYS if key in keys), keys)
    keys = [key for key in keys if not AUXILIARY.search(str(key).lower())] or keys
    return [key for key in keys if MAIN.search(str(key).lower())] or keys


def heads_among(rows: Mapping[Any, Tensor], count: int) -> list[Any]:
    """The `candidates` that may be the prediction, by their names and by which is computed from which."""
    keys = by_name(list(rows))
    # Skip one-column outputs that no linear layer made, such as a returned `softmax().max()`.
    heads = [key for key in keys if rows[key].numel() > count or ends_in_affine_layer(rows[key], "Sigmoid")]
    heads = heads or keys
    keys = [key for key in heads if not any(_feeds(rows[key], rows[head]) for head in heads)]
    return [key for at, key in enumerate(keys) if not any(_same(rows[key], rows[one]) for one in keys[:at])]


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether one only restates the other, as probabilities do logits."""
    links = (Tensor.clone, Tensor.sigmoid, Tensor.exp, lambda z: z.softmax(-1), lambda z: z.log_softmax(-1))
    pairs = ((a, b), (b, a)) if a.shape == b.shape and a.dtype == b.dtype else ()
    return any(torch.allclose(link(x), y, 1e-4, 1e-6) for x, y in pairs for link in links)


def fits_of(stated: Adapter, heads: Mapping[Any, Tensor], labels: Tensor) -> dict[Any, Fit]:
    """Of the heads that these can be the labels of."""
    # Signs are refused once chosen, but must first get their chance against a weight.
    fits, labels = {}, (labels > 0).long() if _are_signs(labels) and not stated_task(stated) else labels
    for key, seen in heads.items():
        with suppress(ValueError):
            task = task_of(stated, seen.shape[1], labels, None)
            bounded = bool(((seen >= 0) & (seen <= 1)).all())
            fits[key] = fit_of(task(seen.shape[1:], "probabilities" if bounded else "logits"), seen, labels)
    return fits


def likeliest_head(stated: Adapter, heads: Mapping[Any, Tensor], labels: Tensor | None) -> Any:
    """The one whose predictions match the labels, or else the only one of a width that suits them."""
    fits, widths = {} if labels is None else fits_of(stated, heads, labels), likely_widths(labels)
    keys = clear_winner(fits) or list(fits or heads)
    keys = [key for key in keys if heads[key].shape[1] in widths] or keys
    # Beside class scores, a lone number is a value, a weight or the like.
    keys = [key for key in keys if heads[key].shape[1] > 1 or widths] or keys
    if len(keys) > 1:
        lines = " or ".join(f"`adapter=Adapter(head={key!r})`" for key in keys)
        raise Doubt(f"The model has several outputs, and nothing shows which is to be audited. Add {lines}.")
    return keys[0]


def rivals_of(head: Any, output: Any) -> dict[Place, Tensor]:
    """The chosen output and, at any depth, the others of its shape that say something else."""
    chosen = pick(head, output)
    parts = {at: one for at, one in leaves(_fields(output)).items() if isinstance(one, Tensor)}
    alike = {at: one for at, one in parts.items() if one.shape == chosen.shape and one.dtype == chosen.dtype}
    return {(head,): chosen} | {at: one for at, one in alike.items() if not _same(one, chosen)}


def check_not_outdone(stated: Adapter, heads: Mapping[Place, Tensor], labels: Tensor) -> None:
    """A name is no proof. The first of these is chosen, and must not fail where another clearly succeeds."""
    chosen, fits = next(iter(heads)), fits_of(stated, heads, labels)
    for winner in clear_winner(fits) if chosen in fits and not fits[chosen].skilled else ():
        if beats(fits[winner], fits[chosen]):
            other = winner if winner[1:] else winner[0]
            raise Doubt(
                f"The output {chosen[0]!r} looks like the prediction, but another matches the labels. Add "
                f"`adapter=Adapter(head={other!r})` or `adapter=Adapter(head={chosen[0]!r})`."
            )


def _feeds(features: Tensor, head: Tensor) -> bool:
    """Whether `head` is computed from `features`, as in a returned `(embedding, logits)`."""
    restated = features.shape == head.shape and not ends_in_affine_layer(head)
    if features is head or restated or not (features.requires_grad and head.requires_grad):
        return False
    with torch.enable_grad():
        return torch.autograd.grad(head.sum(), features, retain_graph=True, allow_unused=True)[0] is not None


def likely_widths(labels: Tensor | None) -> set[int]:
    """How many outputs a model with these labels would have, if they show every class."""
    if labels is None:
        return set()
    rows = labels.reshape(len(labels), -1).double().nan_to_num()
    if rows.shape[1] > 1 or not bool((rows == rows.round()).all()):
        return {rows.shape[1]}
    return {1, 2} if rows.max() <= 1 else {int(rows.max()) + 1}


def stated_task(stated: Adapter) -> type[Task] | None:
    implied = "regression" if stated.output == "regression" else "classification"
    task = stated.task or (implied if stated.output else None)
    return TASKS[task] if isinstance(task, str) else task


def axes_of(stated: Adapter) -> int:
    return (stated_task(stated) or Task).axes


def _are_signs(labels: Tensor) -> bool:
    return set(labels.unique().tolist()) == {-1, 1}


def task_of(
    stated: Adapter, width: int, labels: Tensor | None, if_one_output: type[Task] | None
) -> type[Task]:
    task, rows = stated_task(stated), None if labels is None else labels.reshape(len(labels), -1)
    if rows is not None and width <= 2 and _are_signs(rows) and task in (None, Classification):
        raise ValueError(
            "The labels are -1 and 1. Map two classes to 0 and 1 with "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1] > 0))`, using your batch's own "
            'places, or add `adapter=Adapter(task="regression")`.'
        )
    if task is None and rows is not None and rows.is_floating_point() and rows.shape[1] == width:
        if width == 1 and set(rows.unique().tolist()) == {-1, 0, 1}:
            raise ValueError(
                'The labels are -1, 0 and 1. Add `adapter=Adapter(task="classification")` if -1 means no '
                'label, or `adapter=Adapter(task="regression")` if they are quantities.'
            )
        binary = bool(((rows == 0) | (rows == 1) | rows.isnan()).all())
        if not binary and not (width > 1 and are_distributions(rows, SOFT_LABEL_SLACK)):
            return Regression
    if task := task or (Classification if width > 1 or rows is not None else if_one_output):
        return task
    raise ValueError(
        "The model has one output and the data no labels, so it may be a classifier or a regressor. Add "
        '`adapter=Adapter(output="logits")`, `"probabilities"` or `"regression"`.'
    )


def output_of(
    task: type[Task],
    outputs: Tensor,
    more: Callable[[], Tensor],
    tail: Callable[[], Collection[str]],
    training: bool,
) -> Output:
    """What the outputs are.

    Args:
        more: Gives those of further samples, in case these leave a doubt.
        tail: Gives the model's operations after its last weights.
    """
    if issubclass(task, Regression):
        return "regression"
    wide = issubclass(task, Classification) and outputs.shape[1] > 1
    if wide and are_distributions(outputs.detach(), 1e-3):
        return "probabilities"
    if any(bool(((seen := get()) < 0).any() or (seen > 1).any()) for get in (outputs.detach, more)):
        return "logits"
    if {"sigmoid", "hardsigmoid", "expit", "softmax"} & set(last := tail()):
        return "probabilities"
    if wide and (
        ends_in_affine_layer(outputs)
        or not {MODULE, "clamp", "clip", "hardtanh", "reciprocal", "exp"} & set(last)
    ):
        return "logits"
    # An untrained model's logits often all lie in [0, 1].
    if training and ends_in_affine_layer(outputs):
        return "logits"
    raise ValueError(
        "The model's output lies in [0, 1] for every sample, so it may be a logit or a probability. Add "
        '`adapter=Adapter(output="probabilities")` if it is a probability, as after a sigmoid, a softmax or '
        'a clamp, or `adapter=Adapter(output="logits")` if your loss applies the sigmoid or softmax.'
    )


def ends_in_affine_layer(output: Tensor, *but_for: str) -> bool:
    node, skipped = output.grad_fn, ("View", "Squeeze", "Reshape", "Select", "ToCopy", "Unsafe", *but_for)
    while node is not None and node.name().startswith(skipped):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Addmm", "Mm", "Convolution"))
