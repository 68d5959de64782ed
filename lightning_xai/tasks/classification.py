"""One class for each sample."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.checks import UNPACK_LINE
from lightning_xai.core.inputs import widen
from lightning_xai.core.task import Task

# How far from 1 a row of soft labels may sum.
SOFT_LABEL_SLACK = 0.02


def are_distributions(rows: Tensor, tolerance: float) -> bool:
    rows = widen(rows)[rows.isfinite().all(1)]
    return len(rows) > 0 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < tolerance).all())


class Classification(Task):
    """Labels, targets and predictions are class numbers. A single output stands for two classes."""

    name = "classification"
    ranges = {"accuracy": (0, 1), "nll": (0, np.inf), "brier": (0, 2)}
    retained_name = "probability of the prediction"
    retained_range = (0.0, 1.0)

    def read_labels(self, labels: Tensor, split: str) -> Tensor:
        """(B,), negative where a sample has no label."""
        rows = labels.reshape(len(labels), -1)
        column = rows[:, 0].double().nan_to_num(-1)
        if rows.shape[1] == 1 and bool((column == column.round()).all()):
            classes = column.long()
        elif rows.shape[1] == self.classes and are_distributions(rows, SOFT_LABEL_SLACK):
            classes = widen(rows).argmax(1).masked_fill(~rows.isfinite().all(1), -1)
        else:
            raise ValueError(
                f"The labels of {split!r}, shaped {tuple(labels.shape)}, are not class numbers, one-hot rows "
                'or soft rows. For a regressor add `adapter=Adapter(task="regression")`. Several labels '
                "for each sample are not supported; to audit one of them, or to pick out other labels, use "
                f"{UNPACK_LINE}."
            )
        if int(classes.max()) >= self.classes:
            raise ValueError(
                f"{split!r} has the label {int(classes.max())}, but the model's classes are 0 to "
                f"{self.classes - 1}. Declare data of other classes as `Novel(loader)`. If these are the "
                f"model's classes, renumber them with {UNPACK_LINE}; if they are quantities, add "
                '`adapter=Adapter(task="regression")`.'
            )
        return classes

    def _columns(self, outputs: Tensor) -> Tensor:
        """The model's own output, with a column for each class."""
        if self.width > 1:
            return outputs
        return torch.cat([1 - outputs if self.output == "probabilities" else -outputs, outputs], 1)

    def logits(self, outputs: Tensor) -> Tensor:
        """Rows whose softmax is the model's probabilities."""
        if self.output == "probabilities":
            info = torch.finfo(outputs.dtype)
            # One minus a sigmoid rounds to 0 long before it would underflow.
            least = outputs.new_tensor([info.eps / 4, info.tiny] if self.width == 1 else [info.tiny])
            return self._columns(outputs).clamp(min=least).log()
        return self._columns(outputs) / 2 if self.width == 1 else outputs

    def _probabilities(self, outputs: Tensor) -> Tensor:
        # Given ones stay as they are: through a logarithm and back, one on a bin's edge could cross it.
        given = self.output == "probabilities"
        return self._columns(outputs) if given else self.logits(outputs).log_softmax(1).exp()

    def target(self, outputs: Tensor) -> Tensor:
        return self._columns(outputs).argmax(1)

    def score(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self._columns(outputs).gather(1, target[:, None])[:, 0]

    def predict(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.target(outputs)

    def truth(self, labels: Tensor, target: Tensor) -> Tensor:
        return torch.where(labels >= 0, labels, torch.nan)

    def confidence(self, outputs: Tensor) -> Tensor:
        return self._probabilities(outputs).amax(1)

    def quality(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logs = self.logits(outputs).log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return {
            **super().quality(outputs, labels),
            "nll": -logs.masked_fill(labels < 0, torch.nan),
            "brier": (self._probabilities(outputs) - self.linear_labels(labels)).square().sum(1),
        }

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        logits = self.logits(outputs).cpu().double()
        first = logits.topk(1).indices
        # The log odds against the prediction order samples as 1 - MSP does, and do not round to 0.
        others = logits.scatter(1, first, -torch.inf).logsumexp(1, keepdim=True)
        found = {"msp": others - logits.gather(1, first)}
        # Probabilities have lost the logits' common level, which is all that energy measures.
        if self.output == "logits" and self.width > 1:
            found["energy"] = -logits.logsumexp(1, keepdim=True)
        return found

    def retained(self, outputs: Tensor, whole: Tensor, target: Tensor) -> Tensor:
        return self.logits(outputs).softmax(1).gather(1, target[:, None])[:, 0]

    def importance(self, attribution: Tensor) -> Tensor:
        return attribution

    def linear(self, outputs: Tensor) -> Tensor:
        """Logits are centred over the classes, since a shift that they share changes no prediction."""
        logits = self.logits(outputs)
        return logits - logits.mean(1, keepdim=True)

    def linear_labels(self, labels: Tensor) -> Tensor:
        return torch.where(labels[:, None] < 0, torch.nan, F.one_hot(labels.clamp(min=0), self.classes))

    def linear_predict(self, linear: Tensor, target: Tensor) -> Tensor:
        return linear.argmax(1)
