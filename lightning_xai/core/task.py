"""The base of every task."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.metrics.intervals import Range
from lightning_xai.metrics.quality import ACCURACY, Metric


class Task:
    """What a model's outputs and labels mean. A new task writes the first six methods.

    A *target* says what is explained of each sample. It is a tensor with a row for each sample, of whatever
    shape `score` takes. A *prediction* is one number for each sample: the model's answer about its target.

    Args:
        shape: Of one sample's output.
        output: `logits`, `probabilities` or `regression`.
        class_names: By default the classes' numbers.
    """

    name: ClassVar[str]
    # The most axes that one sample's output has. With 1, outputs are always (B, width).
    axes: ClassVar[int] = 1
    # What a surrogate and the model are compared by.
    metric: ClassVar[Metric] = ACCURACY
    # The range of each score that `quality` gives.
    ranges: ClassVar[Mapping[str, Range]] = {"accuracy": (0, 1)}
    retained_name: ClassVar[str] = "minus the change in output"
    retained_range: ClassVar[Range] = (-np.inf, 0.0)
    # A note for the report, where the default target leaves a part of the output unexplained.
    caveat = ""

    def __init__(self, shape: Sequence[int], output: str = "logits", class_names: Sequence[str] = ()) -> None:
        self.shape, self.width, self.output = tuple(shape), shape[0], output
        self.class_names = list(class_names or map(str, range(self.classes)))

    def read_labels(self, labels: Tensor, split: str) -> Tensor:
        """A batch's labels in one standard form. Raise, with the fix, where they do not fit the model."""
        raise NotImplementedError

    def target(self, outputs: Tensor) -> Tensor:
        """What is explained by default."""
        raise NotImplementedError

    def score(self, outputs: Tensor, target: Tensor) -> Tensor:
        """(B,): the number whose gradient explains the target."""
        raise NotImplementedError

    def predict(self, outputs: Tensor, target: Tensor) -> Tensor:
        """(B,): the answer about the target. A discrete one is a whole number below `classes`."""
        raise NotImplementedError

    def truth(self, labels: Tensor, target: Tensor) -> Tensor:
        """(B,): the prediction that would be right, or NaN where there is no label."""
        raise NotImplementedError

    def confidence(self, outputs: Tensor) -> Tensor:
        """(B,): the probability that the model gives its own prediction."""
        raise NotImplementedError

    @property
    def classes(self) -> int:
        return max(2, self.width)

    def need_classes(self, measure: str) -> None:
        """Raise `NotApplicable` where predictions are not discrete."""

    def read_target(self, target: Any, inputs: Inputs) -> Tensor:
        """The target that a user asked `explain` for, for each sample."""
        target = torch.as_tensor(target, device=inputs.values.device).flatten()
        count, limit = len(inputs), self.classes or self.width
        if len(target) not in (1, count) or ((target < 0) | (target >= limit) | (target % 1 != 0)).any():
            raise ValueError(
                f"`target` must be a class from 0 to {limit - 1}, or one for each of the {count} samples."
            )
        return target.long().expand(count).clone()

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def finite(self, outputs: Tensor) -> Tensor:
        """(B,): whether a sample's output can be used. The others are counted and left out."""
        return outputs.flatten(1).isfinite().all(1)

    def filled(self, outputs: Tensor) -> Tensor:
        """The outputs with a moderate stand-in for each that the model masks, for measuring distances."""
        return outputs

    def agree(self, a: Tensor, b: Tensor) -> Tensor:
        """1 where two predictions are the same and 0 where not. NaN where either is NaN or negative."""
        return torch.where((a >= 0) & (b >= 0), a == b, torch.nan)

    def correct(self, outputs: Tensor, labels: Tensor) -> Tensor:
        target = self.target(outputs)
        return self.agree(self.predict(outputs, target), self.truth(labels, target))

    def quality(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each sample's scores against its labels, which `Calibration` reports."""
        return {"accuracy": self.correct(outputs, labels)}

    def mistake(self, outputs: Tensor, labels: Tensor | None) -> Tensor:
        """(B,): how much each sample deserves a look, or -inf for not at all."""
        sure = self.confidence(outputs)
        return sure if labels is None else sure.masked_fill(self.correct(outputs, labels) == 1, -torch.inf)

    def shows_skill(self, predictions: np.ndarray, truth: np.ndarray) -> bool:
        """Whether the predictions clearly beat ones made without a look at the input."""
        chance = sum((truth == one).mean() * (predictions == one).mean() for one in np.unique(predictions))
        return bool(stats.binom.sf((truth == predictions).sum() - 1, len(truth), chance) <= 0.01)

    def name_of(self, prediction: float) -> str | float:
        """A prediction as a report shows it."""
        return self.class_names[int(prediction)] if self.classes and prediction >= 0 else prediction

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        """Scores for the detector, each (B, 1) and higher where the model is less sure: `msp`, `energy`."""
        return {}

    def retained(self, outputs: Tensor, whole: Tensor, target: Tensor) -> Tensor:
        """(B,): how much of the answer on the `whole` input is left in the outputs on a masked one."""
        return -(self.score(outputs, target) - self.score(whole, target)).abs()

    def importance(self, attribution: Tensor) -> Tensor:
        """What features are ranked by, so that removing the first lowers `retained` most."""
        return attribution.abs()

    def linear(self, outputs: Tensor) -> Tensor:
        """(B, d): what a linear surrogate is fitted to. NaN for an output that the model masks."""
        return self.logits(outputs).flatten(1)

    def linear_like(self, values: Tensor, linear: Tensor) -> Tensor:
        """A surrogate's values in the form of the model's `linear`, so with the same outputs masked."""
        return values

    def linear_labels(self, labels: Tensor) -> Tensor:
        """(B, d): what a linear baseline is fitted to. NaN where there is no label."""
        return widen(labels).flatten(1)

    def linear_predict(self, linear: Tensor, target: Tensor) -> Tensor:
        """`predict`, from values of the form that `linear` gives."""
        return self.predict(linear.view(-1, *self.shape), target)

    def linear_quality(self, linear: Tensor, labels: Tensor, target: Tensor) -> Tensor:
        """(B,): each sample's term of `metric`."""
        return self.agree(self.linear_predict(linear, target), self.truth(labels, target))
