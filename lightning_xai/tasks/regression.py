"""One or more quantities for each sample."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import UNPACK_LINE, NotApplicable
from lightning_xai.core.inputs import widen
from lightning_xai.core.task import Task
from lightning_xai.metrics.quality import RMSE


class Regression(Task):
    """Labels are (B, width). A target is the number of an output, by default the first."""

    name = "regression"
    metric = RMSE
    classes = 0

    def __init__(
        self, shape: Sequence[int], output: str = "regression", class_names: Sequence[str] = ()
    ) -> None:
        super().__init__(shape, output)
        if self.width > 1:
            self.caveat = "The regressor has several outputs, and explanations are of its first."

    def read_labels(self, labels: Tensor, split: str) -> Tensor:
        rows = labels.reshape(len(labels), -1)
        if rows.shape[1] != self.width:
            fix = f"Pick them out with {UNPACK_LINE}."
            if rows.shape[1] < self.width:
                fix = (
                    "Pick the outputs that predict them, as in "
                    f"`adapter=Adapter(forward=lambda model, x: model(x)[:, :{rows.shape[1]}])`."
                )
            raise ValueError(
                f"The labels of {split!r} have {rows.shape[1]} columns and the regressor has "
                f"{self.width}. {fix}"
            )
        return widen(rows)

    def target(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(len(outputs), dtype=torch.long)

    def score(self, outputs: Tensor, target: Tensor) -> Tensor:
        return outputs.gather(1, target[:, None])[:, 0]

    def predict(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.score(outputs, target)

    def truth(self, labels: Tensor, target: Tensor) -> Tensor:
        return self.score(labels, target)

    def confidence(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs[:, 0], torch.nan)

    def need_classes(self, measure: str) -> None:
        raise NotApplicable(f"{measure} is about predicted classes, and this model is a regressor.")

    def agree(self, a: Tensor, b: Tensor) -> Tensor:
        """Quantities are near or far, never the same or different."""
        return torch.full((len(a),), torch.nan, device=a.device)

    def mistake(self, outputs: Tensor, labels: Tensor | None) -> Tensor:
        unknown = torch.full_like(outputs[:, 0], -torch.inf)
        return unknown if labels is None else (outputs - labels).norm(dim=1)

    def shows_skill(self, predictions: np.ndarray, truth: np.ndarray) -> bool:
        return bool(np.square(predictions - truth).mean() < truth.var())

    def linear_quality(self, linear: Tensor, labels: Tensor, target: Tensor) -> Tensor:
        return (linear - labels).square().mean(1)
