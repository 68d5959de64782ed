"""LIME and KernelSHAP: a weighted linear fit to the model's scores on randomly masked copies of a sample.

The fits, the distributions of masks and the weights are the same as Captum's. Captum's own loop builds one
masked input at a time, from the global generator. Here masks are drawn at once and packed into full batches.
"""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from lightning_xai.core import checks
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.inputs import Inputs
from lightning_xai.core.masking import Masked
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe
from lightning_xai.metrics import subsets

MAX_FEATURES = 4096
MAX_SAMPLES = 32_768
# Samples are explained in groups whose masks hold about this many entries.
GROUP_ENTRIES = 2**24
# KernelSHAP's weight on the full and the empty mask, so that the values sum to the gap between their scores.
ANCHOR = 1e6


class Perturbation(Explainer):
    """A subclass says how masks are drawn and how the scores on them are fitted."""

    spatial = True

    def __init__(
        self, samples: int | None = None, patch_size: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.samples = None if samples is None else checks.whole("samples", samples, 4, MAX_SAMPLES)
        self.patch_size = checks.patch_size("patch_size", patch_size)

    def draw(self, count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
        """(draws, count) keep-masks."""
        raise NotImplementedError

    def fit(self, masks: np.ndarray, scores: np.ndarray, products: np.ndarray, listed: bool) -> Tensor:
        """A coefficient for each feature. `listed` says that the masks are all there are, each once."""
        raise NotImplementedError

    def check(self, probe: Probe) -> None:
        features = probe.modality.with_patch_size(self.patch_size)
        if (count := features.valid(probe.inputs[:1]).shape[1]) > MAX_FEATURES:
            raise checks.NotApplicable(
                f"{type(self).__name__} fits at most {MAX_FEATURES:,} features, and these inputs have "
                f"{count:,}. For images, raise `patch_size`; otherwise use a gradient method."
            )
        probe.subject.need_response()
        features.check_masking(probe.subject)

    def budget(self, count: int) -> int:
        return self.samples or max(128, 4 * count)

    def masks(self, count: int, rng: np.random.Generator) -> np.ndarray:
        draws = self.budget(count)
        return subsets.every(count, count) if 2**count <= draws else self.draw(count, draws, rng)

    def attribute(self, probe: Probe, target: Tensor) -> Tensor:
        features = probe.modality.with_patch_size(self.patch_size)
        masked = Masked(probe, features, target)
        valid, products = features.valid(probe.inputs).cpu().numpy(), _products(features, probe.inputs)
        width, values = valid.shape[1], torch.zeros(valid.shape)
        rows = np.flatnonzero(valid.any(1))
        step = max(1, GROUP_ENTRIES // (width * self.budget(width)))
        for group in (rows[start : start + step] for start in range(0, len(rows), step)):
            # Not keyed by the split: a twin gets its sample's masks, or sampling noise would read as drift.
            masks = [self.masks(int(valid[row].sum()), probe.generator(row, "perturb")) for row in group]
            owner = np.repeat(group, [len(own) for own in masks])
            keep = valid[owner]
            keep[valid[owner]] = np.concatenate([own.ravel() for own in masks])
            scores = masked.scores(torch.from_numpy(owner), torch.from_numpy(keep)).cpu().double().numpy()
            for row, own in zip(group, masks, strict=True):
                seen, at = scores[owner == row], valid[row]
                if np.isfinite(seen).all() and np.isfinite(products[row]).all():
                    values[row, at] = self.fit(own, seen, products[row, at], len(own) == 2 ** own.shape[1])
                else:
                    values[row] = torch.nan
        return features.spread(values.to(target.device), probe.inputs)


class Lime(Perturbation):
    """A lasso on masks that keep each feature with chance 1/2, weighted by cosine similarity to the input.

    Args:
        samples: Model passes for each sample. By default 4 for each feature, and at least 128.
        patch_size: The side of an image's patches. By default 4 at 32 px and 16 at 224 px.
        alpha: The lasso's penalty. By default Captum's 0.01, times the scores' deviation where that is
            below 1, since a fixed penalty erases the whole map of a model with small outputs.
    """

    def __init__(
        self,
        samples: int | None = None,
        patch_size: int | None = None,
        alpha: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(samples, patch_size, name)
        self.alpha = None if alpha is None else checks.between("alpha", alpha, 1e-9, 1e9)

    def draw(self, count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((draws, count)) < 0.5

    def fit(self, masks: np.ndarray, scores: np.ndarray, products: np.ndarray, listed: bool) -> Tensor:
        own, cross, absent = products.T
        dot, square = masks @ (own - cross) + cross.sum(), masks @ (own - absent) + absent.sum()
        cosine = dot / np.sqrt(square * own.sum()).clip(min=1e-30)
        spread = _spread(scores)
        alpha = self.alpha or 0.01 * min(1, spread)
        weights = np.exp(-((1 - cosine) ** 2) / 2)
        return _coefficients(masks, scores, weights, penalty=alpha / (spread or 1))


class KernelShap(Perturbation):
    """Shapley values by weighted least squares; exact where the budget covers every mask.

    Args:
        samples: Model passes for each sample. By default 4 for each feature, and at least 128.
        patch_size: The side of an image's patches. By default 4 at 32 px and 16 at 224 px.
    """

    def draw(self, count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
        inner = np.arange(1, count)
        kernel = 1 / (inner * (count - inner))
        sizes = np.concatenate([[count, 0], rng.choice(inner, draws - 2, p=kernel / kernel.sum())])
        return rng.random((draws, count)).argsort(1) < sizes[:, None]

    def fit(self, masks: np.ndarray, scores: np.ndarray, products: np.ndarray, listed: bool) -> Tensor:
        count, sizes = masks.shape[1], masks.sum(1)
        inner = sizes * (count - sizes)
        # Drawn masks already follow the Shapley kernel.
        kernel = 1 / (special.comb(count, sizes) * inner.clip(min=1)) if listed else 1
        weights = np.where(inner > 0, kernel, ANCHOR)
        return _coefficients(masks, scores, weights)


def _products(features: Modality, inputs: Inputs) -> np.ndarray:
    """(B, n, 3): each feature's x.x, x.b and b.b with baseline b, from which any mask's cosine follows."""
    values = inputs.values
    # An id is no quantity, so each counts as 1.
    if values.is_floating_point():
        baseline = features.baseline(values)
    else:
        values = torch.ones_like(values, dtype=torch.float32)
        baseline = torch.zeros_like(values)
    parts = [features.pool(a * b) for a, b in ((values, values), (values, baseline), (baseline, baseline))]
    return torch.stack(parts, 2).cpu().double().numpy()


def _spread(scores: np.ndarray) -> float:
    """The deviation, or 0 where it is only rounding, which must not be fitted as if it were a map."""
    return float(scores.std()) if np.ptp(scores) > 1e-6 * np.abs(scores).max() else 0.0


def _coefficients(masks: np.ndarray, scores: np.ndarray, weights: np.ndarray, penalty: float = 0) -> Tensor:
    # Imported on first use: it is slow to load, and most audits do without it.
    from sklearn.linear_model import Lasso, LinearRegression

    if not (spread := _spread(scores)):
        return torch.zeros(masks.shape[1])
    model = Lasso(penalty) if penalty else LinearRegression()
    return torch.from_numpy(model.fit(masks.astype(float), scores / spread, weights).coef_).float() * spread
