"""Ridge regression whose every prediction is held out, and the linearity score."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.metrics.intervals import Estimate, around

# Relative to the design's mean squared singular value.
PENALTIES = tuple(10.0 ** (power / 2) for power in range(-12, 9))


def _trimmed_error(residuals: Tensor) -> Tensor:
    """Summed over rows, with the worst hundredth capped: one outlier must not choose the penalty."""
    rows = residuals.square().sum(-1)
    return rows.minimum(rows.kthvalue(math.ceil(0.99 * len(rows)), 0).values).sum(0)


class Factored:
    """A centred design's left singular vectors: the costly part, and the same whatever is fitted."""

    def __init__(self, design: Tensor) -> None:
        self.mean = design.double().mean(0)
        self.centred = design.double() - self.mean
        wide = design.shape[1] > design.shape[0]
        x = self.centred
        squares, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
        keep = squares > 1e-12 * squares[-1].clamp(min=1e-300)
        self.squares, vectors = squares[keep], vectors[:, keep]
        self.left = vectors if wide else x @ vectors / self.squares.sqrt()

    def held_out(self, targets: Tensor) -> tuple[float, Tensor]:
        """The penalty with the least leave-one-out error, and the residuals under it."""
        centred = targets - targets.mean(0)
        projected = self.left.T @ centred
        penalties = self.squares.mean().nan_to_num(1.0) * centred.new_tensor(PENALTIES)
        shrink = self.squares[:, None] / (self.squares[:, None] + penalties)
        slack = 1 - 1 / len(targets) - self.left.square() @ shrink
        # A few penalties at a time: one product for all of them would be large with many classes.
        best: tuple[float, float, Tensor] | None = None
        for group in torch.arange(len(PENALTIES)).split(max(1, 256 // targets.shape[1])):
            fitted = torch.einsum("nk,kpc->npc", self.left, shrink[:, group, None] * projected[:, None])
            residuals = (centred[:, None] - fitted) / slack[:, group, None]
            error, at = _trimmed_error(residuals).min(0)
            if best is None or float(error) < best[0]:
                best = float(error), float(penalties[group][at]), residuals[:, at]
        assert best is not None
        return best[1], best[2]


@dataclass
class Ridge:
    """A ridge fit that can predict as if any one of its rows had been left out."""

    level: int
    mean: Tensor
    intercept: Tensor
    influence: Tensor  # (n, d): how each row's target moves the weights.
    weights: Tensor
    residuals: Tensor  # Leave-one-out.

    @classmethod
    def fit(cls, levels: list[Factored], targets: Tensor) -> "Ridge":
        """Choose the pooling level and the penalty by leave-one-out error."""
        targets = targets.double()
        level, penalty, residuals = select(levels, targets)
        chosen = levels[level]
        influence = (chosen.left / (chosen.squares + penalty)) @ (chosen.left.T @ chosen.centred)
        intercept = targets.mean(0)
        return cls(level, chosen.mean, intercept, influence, influence.T @ (targets - intercept), residuals)

    def predict(self, design: Tensor, without: Tensor) -> Tensor:
        """Row i is predicted by the fit without row `without[i]`, or by the whole fit where that is -1."""
        centred = design.double() - self.mean
        leverage = (centred * self.influence[without]).sum(1) + 1 / len(self.residuals)
        correction = (leverage * (without >= 0))[:, None] * self.residuals[without]
        return centred @ self.weights + self.intercept - correction


def select(levels: list[Factored], targets: Tensor) -> tuple[int, float, Tensor]:
    fits = [(level, *factored.held_out(targets.double())) for level, factored in enumerate(levels)]
    return min(fits, key=lambda fit: float(_trimmed_error(fit[2])))


def linearity(truth: np.ndarray, squared_error: np.ndarray) -> Estimate | None:
    """R2 pooled over outputs, around the truth's own mean. None where the truth is constant."""
    spread = np.square(truth - truth.mean(0, dtype=float)).sum(1)
    if spread.mean() <= 1e-12 * np.square(truth).sum(1).mean():
        return None
    ratio = squared_error.mean() / spread.mean()
    found = around(1 - ratio, (squared_error - ratio * spread) / spread.mean(), high=1)
    if found.low is None or found.high is None:
        return found
    # The means are estimated too. Without this, a surrogate that is only a mean has an interval of no width.
    slack = 2 * float(ratio) / found.n
    return found._replace(low=found.low - slack, high=min(1.0, found.high + slack))
