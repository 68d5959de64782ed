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
# A logit below this is a mask, if it also dwarfs the largest one. Half precision masks with -1e4.
MASK = -9e3
# A masked class's stand-in lies this far below the other logits, where its probability is as good as 0.
BELOW = 30


def are_distributions(rows: Tensor, tolerance: float) -> bool:
    rows = widen(rows)[rows.isfinite().all(1)]
    return len(rows) > 0 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < tolerance).all())


def _centred(rows: Tensor, masked: Tensor) -> Tensor:
    rows = rows.masked_fill(masked, torch.nan)
    return rows - rows.nanmean(1, keepdim=True)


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
                "for each sample are not supported. To audit label k, pick it from both sides: "
                "`adapter=Adapter(forward=lambda model, x: model(x)[:, k], "
                "unpack=lambda batch: (batch[0], batch[1][:, k]))`."
            )
        if int(classes.max()) >= self.classes:
            raise ValueError(
                f"{split!r} has the label {int(classes.max())}, but the model's classes are 0 to "
                f"{self.classes - 1}. Declare data of other classes as `Novel(loader)`. If these are the "
                f"model's classes, renumber them with {UNPACK_LINE}, giving -1 to a sample with no label; "
                'if they are quantities, add `adapter=Adapter(task="regression")`.'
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

    def finite(self, outputs: Tensor) -> Tensor:
        # A NaN or +inf becomes the largest, and -inf only masks a class.
        return self._columns(outputs).amax(1).isfinite()

    def _masked(self, outputs: Tensor) -> Tensor:
        """(B, classes): the classes that the model rules out."""
        if self.width == 1:
            return outputs.new_zeros(len(outputs), 2, dtype=torch.bool)
        if self.output == "probabilities":
            return (outputs == 0) & (outputs.amax(1, keepdim=True) > 0)
        return outputs < (-100 * outputs.amax(1, keepdim=True).abs()).clamp(max=MASK)

    def filled(self, outputs: Tensor) -> Tensor:
        if self.width == 1 or self.output == "probabilities":
            return outputs
        masked = self._masked(outputs.detach())
        least = outputs.detach().masked_fill(masked, torch.inf).amin(1, keepdim=True)
        return torch.where(masked, least - BELOW, outputs)

    def _probabilities(self, outputs: Tensor) -> Tensor:
        # Given ones stay as they are: through a logarithm and back, one on a bin's edge could cross it.
        given = self.output == "probabilities"
        return self._columns(outputs) if given else self.logits(outputs).log_softmax(1).exp()

    def target(self, outputs: Tensor) -> Tensor:
        return self._columns(outputs).argmax(1)

    def score(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self._columns(self.filled(outputs)).gather(1, target[:, None])[:, 0]

    def predict(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.target(outputs)

    def truth(self, labels: Tensor, target: Tensor) -> Tensor:
        return torch.where(labels >= 0, labels, torch.nan)

    def confidence(self, outputs: Tensor) -> Tensor:
        return self._probabilities(outputs).amax(1)

    def quality(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logs = self.logits(outputs).log_softmax(1)
        spared = self._masked(outputs).scatter(1, self.target(outputs)[:, None], True)
        return {
            **super().quality(outputs, labels),
            "nll": -logs.gather(1, labels.clamp(min=0)[:, None])[:, 0].masked_fill(labels < 0, torch.nan),
            # What a mistake would cost. A few samples of a good model may show none.
            "_plausible/nll": -logs.masked_fill(spared, torch.nan).nanmean(1),
            "brier": (self._probabilities(outputs) - self.linear_labels(labels)).square().sum(1),
        }

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        logits = self.logits(self.filled(outputs)).cpu().double()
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
        return _centred(self.logits(outputs), self._masked(outputs))

    def linear_like(self, values: Tensor, linear: Tensor) -> Tensor:
        return _centred(values, linear.isnan())

    def linear_labels(self, labels: Tensor) -> Tensor:
        return torch.where(labels[:, None] < 0, torch.nan, F.one_hot(labels.clamp(min=0), self.classes))

    def linear_predict(self, linear: Tensor, target: Tensor) -> Tensor:
        return linear.nan_to_num(-torch.inf).argmax(1)
