"""Ridge regression whose every prediction is held out, and the linearity score."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai.metrics.intervals import Estimate, around, mapped

# Relative to the design's mean squared singular value.
PENALTIES = tuple(10.0 ** (power / 2) for power in range(-12, 9))
FOLDS = 5
MAX_ROUNDS = 50
# A task's `linear_like`.
Like = Callable[[Tensor, Tensor], Tensor]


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

    def predict(self, design_at: Callable[[int], Tensor], without: Tensor) -> Tensor:
        """Row i is predicted by the fit without row `without[i]`, or by the whole fit where that is -1.

        `design_at(level)` gives the rows, pooled that often.
        """
        centred = design_at(self.level).double() - self.mean
        leverage = (centred * self.influence[without]).sum(1) + 1 / len(self.residuals)
        correction = (leverage * (without >= 0))[:, None] * self.residuals[without]
        return centred @ self.weights + self.intercept - correction


def _settled(known: Tensor, like: Like, filled: Tensor, guess: Callable[[Tensor], Tensor]) -> Tensor:
    """Targets whose masked entries are what `guess` makes of those same targets."""
    for _ in range(MAX_ROUNDS):
        guessed = guess(filled)
        before, filled = filled, guessed + (known - like(guessed, known)).nan_to_num(0)
        if (filled - before).norm() <= 2e-3 * (filled - filled.mean(0)).norm():
            break
    return filled


def mean_filled(targets: Tensor, like: Like) -> Tensor:
    """With masked entries at their mean, so that masks add no variance to credit a surrogate with."""
    if not targets.isnan().any():
        return targets
    return _settled(targets, like, targets.nan_to_num(0), lambda filled: filled.mean(0).expand_as(filled))


@dataclass
class Folds:
    """Ridge fits to targets of which some are masked, and so NaN.

    Each fit fills those in with its own predictions, until they settle. That spreads a row's target over the
    other rows, so leaving out the row alone would not hold it out: each fit leaves out a whole fold.
    """

    fits: list[Ridge]

    @classmethod
    def fit(cls, factor: Callable[[Tensor], list[Factored]], targets: Tensor, like: Like) -> "Folds":
        """`factor(rows)` gives those rows' levels."""

        def fit(rows: Tensor) -> Ridge:
            levels, known = factor(rows), targets[rows].double()
            start = mean_filled(known, like)
            return Ridge.fit(
                levels, _settled(known, like, start, lambda filled: filled - select(levels, filled)[2])
            )

        fits = [fit(torch.arange(len(targets)) % FOLDS != fold) for fold in range(FOLDS)]
        return cls(fits)

    def predict(self, design_at: Callable[[int], Tensor], without: Tensor) -> Tensor:
        """As `Ridge.predict`. The whole fit is the mean of the folds'."""
        each = torch.stack([fit.predict(design_at, torch.full_like(without, -1)) for fit in self.fits])
        own = each[without % FOLDS, torch.arange(len(without))]
        return torch.where(without[:, None] < 0, each.mean(0), own)


def select(levels: list[Factored], targets: Tensor) -> tuple[int, float, Tensor]:
    fits = [(level, *factored.held_out(targets.double())) for level, factored in enumerate(levels)]
    return min(fits, key=lambda fit: float(_trimmed_error(fit[2])))


def _spread(truth: np.ndarray) -> np.ndarray:
    return np.square(truth - truth.mean(0, dtype=float)).sum(1)


def linearity_terms(truth: np.ndarray, squared_error: np.ndarray) -> np.ndarray:
    """The linearity plus each sample's influence on it."""
    spread = _spread(truth)
    ratio = squared_error.mean() / spread.mean()
    return 1 - ratio - (squared_error - ratio * spread) / spread.mean()


def linearity(truth: np.ndarray, squared_error: np.ndarray) -> Estimate | None:
    """R2 pooled over outputs, around the truth's own mean. None where the truth is constant."""
    spread = _spread(truth)
    if spread.mean() <= 1e-12 * np.square(truth).sum(1).mean():
        return None
    if not (ratio := squared_error.mean() / spread.mean()):
        return Estimate(1.0, None, None, len(spread))
    errors = squared_error / squared_error.mean()
    # A surrogate misses most in the tails, where few samples lie.
    found = around(math.log(ratio), errors - spread / spread.mean(), plausible=errors.max())
    if found.low is not None and found.high is not None:
        # The means are estimated too. Without this, a surrogate that is only a mean has no width.
        found = found._replace(low=found.low - 2 / found.n, high=found.high + 2 / found.n)
    return mapped(found, lambda log: 1 - math.exp(log))
