"""What the outputs and the labels mean."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.engine.adapter import Output
from lightning_xai.features.base import widen

UNPACK_LINE = "`adapter=Adapter(unpack=lambda batch: (inputs, labels))`"
AMBIGUOUS = (
    "The model's one output lies in [0, 1] for every sample, so it may be a logit or a probability. Add "
    '`adapter=Adapter(output="probabilities")` if it ends in a sigmoid, else '
    '`adapter=Adapter(output="logits")`.'
)


@dataclass(frozen=True)
class Reading:
    """Outputs are (B, width) rows of this kind. One output of a classifier stands for two classes."""

    kind: Output
    width: int

    @property
    def classifies(self) -> bool:
        return self.kind != "regression"

    @property
    def classes(self) -> int:
        return max(2, self.width)

    def scores(self, outputs: Tensor) -> Tensor:
        """What explanations explain: the model's own output, with a column for each class."""
        if self.width > 1 or not self.classifies:
            return outputs
        return torch.cat([1 - outputs if self.kind == "probabilities" else -outputs, outputs], 1)

    def logits(self, outputs: Tensor) -> Tensor:
        """Rows whose softmax is the model's probabilities."""
        if self.kind == "probabilities":
            info = torch.finfo(outputs.dtype)
            # One minus a sigmoid rounds to 0 long before it would underflow.
            least = outputs.new_tensor([info.eps / 4, info.tiny] if self.width == 1 else [info.tiny])
            return self.scores(outputs).clamp(min=least).log()
        return self.scores(outputs) / 2 if self.width == 1 else outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        """The class; for a regressor 0, the output that is explained."""
        if not self.classifies:
            return outputs.new_zeros(len(outputs), dtype=torch.long)
        return self.scores(outputs).argmax(1)

    def labels(self, labels: Any, count: int, split: str) -> Tensor | None:
        """Classes as (B,), negative where a sample has none; regression targets as (B, width)."""
        if labels is None:
            return None
        rows = _rows(labels, count)
        if not self.classifies:
            if rows.shape[1] != self.width:
                raise ValueError(
                    f"The labels of {split!r} have {rows.shape[1]} columns and the regressor has "
                    f"{self.width}. Pick them out with {UNPACK_LINE}."
                )
            return widen(rows)
        classes = _classes(rows, self)
        if classes is None:
            raise ValueError(
                f"The labels of {split!r}, shaped {tuple(labels.shape)}, are not class numbers, one-hot rows "
                'or soft rows. For a regressor add `adapter=Adapter(output="regression")`. Several labels '
                "for each sample are not supported; to audit one of them, or to pick out other labels, use "
                f"{UNPACK_LINE}."
            )
        if int(classes.max()) >= self.classes:
            raise ValueError(
                f"{split!r} has the label {int(classes.max())}, but the model's classes are 0 to "
                f"{self.classes - 1}. Declare data of other classes as `Novel(loader)`. If these are the "
                f"model's classes, renumber them with {UNPACK_LINE}; if they are quantities, add "
                '`adapter=Adapter(output="regression")`.'
            )
        return classes


def _rows(labels: Any, count: int) -> Tensor:
    if not isinstance(labels, Tensor) or labels.shape[:1] != (count,):
        found = getattr(labels, "shape", type(labels).__name__)
        raise TypeError(
            f"Labels must be a tensor with a row for each sample, not {found}. "
            f"Convert them, or give None, with {UNPACK_LINE}."
        )
    return labels.reshape(count, -1)


def _distributions(rows: Tensor, tolerance: float) -> bool:
    rows = widen(rows)[rows.isfinite().all(1)]
    return len(rows) > 0 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < tolerance).all())


def _classes(rows: Tensor, reading: Reading) -> Tensor | None:
    if rows.shape[1] > 1:
        whole = rows.shape[1] == reading.classes and _distributions(rows, 0.02)
        return widen(rows).argmax(1).masked_fill(~rows.isfinite().all(1), -1) if whole else None
    column = rows[:, 0].double().nan_to_num(-1)
    return column.long() if bool((column == column.round()).all()) else None


def read(outputs: Tensor, labels: Any, declared: Output | None) -> Reading | None:
    """The reading of these outputs and labels, or None where one output may be a logit or a probability."""
    width = outputs.shape[1]
    rows = None if labels is None else _rows(labels, len(labels))
    if (
        rows is not None
        and width <= 2
        and declared != "regression"
        and set(rows.unique().tolist()) == {-1, 1}
    ):
        raise ValueError(
            "The labels are -1 and 1. Map two classes to 0 and 1 with "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1] > 0))`, "
            'or add `adapter=Adapter(output="regression")`.'
        )
    if declared:
        return Reading(declared, width)
    if rows is not None and rows.is_floating_point() and rows.shape[1] == width:
        binary = bool(((rows == 0) | (rows == 1) | rows.isnan()).all())
        if not binary and not (width > 1 and _distributions(rows, 0.02)):
            return Reading("regression", width)
    if width > 1:
        return Reading("probabilities" if _distributions(outputs, 1e-3) else "logits", width)
    if rows is None:
        raise ValueError(
            "The model has one output and the data no labels, so it may be a classifier or a regressor. Add "
            '`adapter=Adapter(output="logits")`, `"probabilities"` or `"regression"`.'
        )
    return Reading("logits", 1) if bool(((outputs < 0) | (outputs > 1)).any()) else None


def likely_widths(labels: Any) -> set[int]:
    """How many outputs a model with these labels would have, if they show every class."""
    if not isinstance(labels, Tensor) or labels.ndim == 0:
        return set()
    rows = labels.reshape(len(labels), -1).double().nan_to_num()
    if rows.shape[1] > 1 or not bool((rows == rows.round()).all()):
        return {rows.shape[1]}
    return {1, 2} if rows.max() <= 1 else {int(rows.max()) + 1}


def ends_in_affine_layer(output: Tensor, *but_for: str) -> bool:
    """Whether the output is unbounded. An untrained model's logits often all lie in [0, 1]."""
    node, skipped = output.grad_fn, ("View", "Squeeze", "Reshape", "Select", "ToCopy", "Unsafe", *but_for)
    while node is not None and node.name().startswith(skipped):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Addmm", "Mm", "Convolution"))
