"""Certificates: how often, and how far, a prediction survives adding features to its explanation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.engine.stability.classifiers import Classifier, Plain, Voting, queries
from lightning_xai.engine.stability.estimates import Estimate, settle
from lightning_xai.metrics import noise
from lightning_xai.metrics.plans import Guarantee

# A row of the batch and a purpose, to random numbers that depend only on them and the seed.
Generators = Callable[[int, str], np.random.Generator]


@dataclass(frozen=True)
class Certificate:
    """With probability 1 - delta, each `rate` is within epsilon of the true stability rate.

    Attributes:
        rate: (B, len(radii)). NaN where the model's output was not finite.
        samples: (B, len(radii)): the draws that were made, or the sets that were listed.
        exact: (B, len(radii)): whether every set was listed, so that the rate has no error.
        prediction: (B,): the class predicted from the selected features alone.
        mus_radius: (B,), if asked for: adding fewer features than this cannot change `mus_prediction`.
        mus_prediction: (B,): the class that the MuS-smoothed model predicts from the selected features.
    """

    radii: tuple[int, ...]
    epsilon: float
    delta: float
    rate: Tensor
    samples: Tensor
    exact: Tensor
    prediction: Tensor
    mus_radius: Tensor | None = None
    mus_prediction: Tensor | None = None

    @property
    def hard(self) -> Tensor:
        """SCA-hard: no draw changed the class, so with confidence 1 - delta at most a share epsilon does."""
        return self.rate == 1


def check_radii(radii: Sequence[int]) -> tuple[int, ...]:
    if (
        not isinstance(radii, Sequence | np.ndarray | Tensor)
        or isinstance(radii, str)
        or not 0 < len(radii) <= 256
    ):
        raise ValueError(f"`radii` must be a list of 1 to 256 whole numbers, such as [1, 4], not {radii!r}.")
    listed = radii if isinstance(radii, Sequence) else radii.tolist()
    return tuple(checks.whole("radii", radius, 0, 1_000_000) for radius in listed)


def certify_rows(
    classifier: Classifier,
    rows: np.ndarray,
    selected: np.ndarray,
    valid: np.ndarray,
    radii: tuple[int, ...],
    guarantee: Guarantee,
    generators: Generators,
) -> Certificate:
    """A certificate for each selection. `rows` says whose each one is."""
    chosen, free = selected & valid, valid & ~selected
    bases = queries(rows, chosen)
    # The guarantee is per radius, so radii may share random numbers. Large ones then share their draws.
    table = [
        [Estimate(base, own, rest, radius, guarantee, generators(base[0], "certify")) for radius in radii]
        for base, own, rest in zip(bases, chosen, free, strict=True)
    ]
    settle(classifier, [estimate for each in table for estimate in each])
    return Certificate(
        radii,
        guarantee.epsilon,
        guarantee.delta,
        rate=torch.tensor([[e.rate for e in each] for each in table], dtype=torch.float32),
        samples=torch.tensor([[e.drawn for e in each] for each in table]),
        exact=torch.tensor([[e.exact for e in each] for each in table]),
        prediction=torch.tensor([classifier.known[base] for base in bases]),
    )


def mildly_smoothed(plain: Plain, keep: float, votes: int, generators: Generators) -> Voting:
    return Voting(plain, lambda row, count: noise.bernoulli(count, keep, votes, generators(row, "smoothing")))


class MuS(Voting):
    """Multiplicative smoothing. One feature sways at most the share `keep` of the votes."""

    def __init__(self, plain: Plain, keep: float, generators: Generators) -> None:
        super().__init__(plain, lambda row, count: noise.mus(count, keep, generators(row, "mus")))
        self.keep = keep

    def certify(self, rows: np.ndarray, selected: np.ndarray) -> tuple[Tensor, Tensor]:
        """The prediction on each selection, and the radius strictly below which it cannot change."""
        winner, margin = self.margin(rows, selected)
        return torch.from_numpy(winner), torch.from_numpy(margin / (2 * self.keep)).float()
