"""Which of the model's outputs is audited, and what it and the labels mean."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core.checks import FORWARD_LINE
from lightning_xai.core.task import Task
from lightning_xai.detect.adapter import Adapter, Output
from lightning_xai.tasks import TASKS, Classification, Regression
from lightning_xai.tasks.classification import SOFT_LABEL_SLACK, are_distributions

OUTPUT_KEYS = "logits logit out output outputs preds pred prediction y_hat probs scores".split()


def _fields(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return vars(output) if is_dataclass(output) else {None: output}


def pick(head: Any, output: Any) -> Tensor:
    if head is None:
        return output
    if not isinstance(output, Tensor):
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
        raise TypeError(
            f"The model must give one row of scores for each sample, but for {count} it gave "
            f"{shapes or type(output).__name__}. Pick them out with {FORWARD_LINE}."
        )
    # A usual name settles it.
    return next(({key: rows[key]} for key in OUTPUT_KEYS if key in rows), rows)


def likeliest_head(rows: Mapping[Any, Tensor], count: int, widths: Collection[int]) -> tuple[Any, list[str]]:
    """The key of the prediction among the `candidates`, and a note if another would fit too."""
    width = {key: value.numel() // count for key, value in rows.items()}
    # A confidence is also computed from the logits, but has one column and is no layer's output.
    heads = [key for key in rows if width[key] > 1 or ends_in_affine_layer(rows[key], "Sigmoid")]
    heads = heads or list(rows)
    keys = [key for key in heads if not any(_feeds(rows[key], rows[head]) for head in heads)]
    keys = [key for key in keys if width[key] in widths] or keys
    note = (
        f"Of several outputs, `output[{keys[0]!r}]` is audited. For another, add `adapter=Adapter(head=...)`."
    )
    return keys[0], [note] if len({width[key] for key in keys} - {1}) > 1 else []


def _feeds(features: Tensor, head: Tensor) -> bool:
    """Whether `head` is computed from `features`, as in a returned `(embedding, logits)`."""
    if features.shape == head.shape or not (features.requires_grad and head.requires_grad):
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


def task_of(
    stated: Adapter, width: int, labels: Tensor | None, if_one_output: type[Task] | None
) -> type[Task]:
    task, rows = stated_task(stated), None if labels is None else labels.reshape(len(labels), -1)
    signs = rows is not None and width <= 2 and set(rows.unique().tolist()) == {-1, 1}
    if signs and task in (None, Classification):
        raise ValueError(
            "The labels are -1 and 1. Map two classes to 0 and 1 with "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1] > 0))`, "
            'or add `adapter=Adapter(task="regression")`.'
        )
    if task is None and rows is not None and rows.is_floating_point() and rows.shape[1] == width:
        binary = bool(((rows == 0) | (rows == 1) | rows.isnan()).all())
        if not binary and not (width > 1 and are_distributions(rows, SOFT_LABEL_SLACK)):
            return Regression
    if task := task or (Classification if width > 1 or rows is not None else if_one_output):
        return task
    raise ValueError(
        "The model has one output and the data no labels, so it may be a classifier or a regressor. Add "
        '`adapter=Adapter(output="logits")`, `"probabilities"` or `"regression"`.'
    )


def output_of(task: type[Task], outputs: Tensor, more: Callable[[], Tensor], training: bool) -> Output:
    """What the outputs are. `more` gives those of further samples, in case these leave a doubt."""
    if issubclass(task, Regression):
        return "regression"
    if issubclass(task, Classification) and outputs.shape[1] > 1:
        return "probabilities" if are_distributions(outputs.detach(), 1e-3) else "logits"
    if any(bool(((seen := get()) < 0).any() or (seen > 1).any()) for get in (outputs.detach, more)):
        return "logits"
    # An untrained model's logits often all lie in [0, 1].
    if training and ends_in_affine_layer(outputs):
        return "logits"
    raise ValueError(
        "The model's output lies in [0, 1] for every sample, so it may be a logit or a probability. Add "
        '`adapter=Adapter(output="probabilities")` if it ends in a sigmoid, else '
        '`adapter=Adapter(output="logits")`.'
    )


def ends_in_affine_layer(output: Tensor, *but_for: str) -> bool:
    node, skipped = output.grad_fn, ("View", "Squeeze", "Reshape", "Select", "ToCopy", "Unsafe", *but_for)
    while node is not None and node.name().startswith(skipped):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Addmm", "Mm", "Convolution"))
