"""Which of a batch's tensors holds the labels, judged by the model's predictions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

from lightning_xai.core.task import Task
from lightning_xai.detect.parts import leaves

# How unlikely by chance a match must be to settle a doubt.
LEVEL = 1e-3
COLUMN_LINE = "`adapter=Adapter(forward=lambda model, x: model(x)[:, {}])`"


class Fit(NamedTuple):
    """How well one output predicts one candidate for the labels."""

    skilled: bool
    merit: Tensor  # For each sample, higher where the prediction is better.
    task: Task


def fit_of(task: Task, outputs: Tensor, labels: Tensor) -> Fit:
    """Raises `ValueError` where these cannot be labels of such outputs."""
    read, target = task.read_labels(labels, "id"), task.target(outputs)
    guess, truth = (one.cpu().double() for one in (task.predict(outputs, target), task.truth(read, target)))
    known = guess.isfinite() & truth.isfinite()
    guess, truth = guess[known], truth[known]
    if len(truth) < 3:
        return Fit(False, torch.zeros(len(known)), task)
    if task.classes:
        merit, rate = (guess == truth).double(), (guess[:, None] == truth).double().mean().item()
        chance = stats.binom.sf(int(merit.sum()) - 1, len(merit), rate)
    else:
        merit, blind = -(guess - truth).abs(), -(truth - truth.median()).abs()
        chance = _luck(merit, blind)
    return Fit(bool(chance < LEVEL), torch.zeros(len(known)).double().masked_scatter(known, merit), task)


def _luck(a: Tensor, b: Tensor) -> float:
    """The sign test's chance that `a` wins so often over `b`."""
    return float(stats.binom.sf(int((a > b).sum()) - 1, int((a != b).sum()), 0.5))


def beats(a: Fit, b: Fit) -> bool:
    return a is b or (type(a.task) is type(b.task) and _luck(a.merit, b.merit) < LEVEL)


def clear_winner(fits: Mapping[Any, Fit]) -> list[Any]:
    """The one key whose predictions match, or match clearly better than all others'. Otherwise none."""
    skilled = {key: fit for key, fit in fits.items() if fit.skilled}
    return [key for key, fit in skilled.items() if all(beats(fit, other) for other in skilled.values())]


def is_bookkeeping(values: Tensor, others: list[Tensor], classes: int) -> bool:
    """Whether a tensor looks like a mask, a weight or an index, beside others that may be labels."""
    flat, rest = values.flatten(), [other for other in others if other is not values and other.ndim]
    whole = [other for other in rest if not other.is_floating_point() and other.dtype != torch.bool]
    if len(flat) != len(values):
        return False
    if len(flat) >= 8 and bool((flat == 1).all()):
        return True
    if flat.dtype == torch.bool or flat.is_floating_point():
        return classes > 2 and any(int(other.max()) > 1 for other in whole)
    # So many labels would show some class twice.
    return len(flat.unique()) == len(flat) >= 8 and (
        int(flat.max()) >= classes or len(flat) ** 2 > 14 * classes
    )


def _binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def check_not_a_column(batch: Any, labels: Any, width: int) -> None:
    """One label of several, read as a class number, would be scored against a softmax over all outputs."""
    if width < 2 or not isinstance(labels, Tensor) or labels.numel() != len(labels) or not _binary(labels):
        return
    for table in leaves(batch).values():
        if isinstance(table, Tensor) and table.shape == (len(labels), width) and _binary(table):
            same = (table == labels.reshape(-1, 1).to(table.device)).all(0).nonzero().flatten().tolist()
            one_hot_pair = width == 2 and 1 in same and bool((table.sum(1) == 1).all())
            if same and not one_hot_pair:
                line = COLUMN_LINE.format(same[0] if len(same) == 1 else "k")
                raise ValueError(
                    f"The labels are one column of {width}, and the model has an output for each. Keep your "
                    f"`unpack`, and pick the same column of the output with {line}."
                )


def check_not_one_output(more: Callable[[], Tensor], labels: Tensor, threshold: float) -> None:
    """The same mistake, where the dataset picked the label: only the predictions show it."""
    if labels.numel() != len(labels) or len(labels.unique()) != 2 or not _binary(labels):
        return
    outputs = more()
    truth, first = labels.flatten().bool().cpu(), outputs.argmax(1).cpu()
    scores = outputs.detach().cpu().double().nan_to_num()
    luck = stats.mannwhitneyu(scores[truth], scores[~truth], alternative="greater").pvalue
    column = int(luck.argmin())
    right, as_class = ((scores[:, column] > threshold) == truth).double(), (first == truth).double()
    if max(luck[column], _luck(right, as_class)) < LEVEL and (first > 1).double().mean() > 0.25:
        raise ValueError(
            f"The labels are 0 and 1, and follow output {column} of {outputs.shape[1]} better than the "
            f"predicted class. If each output is a label of its own, add {COLUMN_LINE.format(column)}. If "
            'they are classes, add `adapter=Adapter(task="classification")`.'
        )
