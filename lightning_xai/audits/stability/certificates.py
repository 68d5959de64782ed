"""Certificates: how often, and how far, a prediction survives adding features to its explanation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.stability.classifiers import MaskClassifier, Query, queries
from lightning_xai.audits.stability.plans import Guarantee
from lightning_xai.core import checks
from lightning_xai.metrics import subsets

# Draws are made ready this many at a time. They cost no model pass until they are asked for.
BLOCK = 32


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


def check_radii(name: str, radii: Sequence[int]) -> tuple[int, ...]:
    listing = isinstance(radii, Sequence | np.ndarray | Tensor) and not isinstance(radii, str)
    if not listing or not 0 < len(radii) <= 256:
        raise ValueError(f"`{name}` must be a list of 1 to 256 whole numbers, such as [1, 4], not {radii!r}.")
    listed = radii if isinstance(radii, Sequence) else radii.tolist()
    return tuple(checks.whole(name, radius, 0, 1_000_000) for radius in listed)


def certify_rows(
    classifier: MaskClassifier,
    rows: np.ndarray,
    selected: np.ndarray,
    radii: Sequence[int],
    guarantee: Guarantee,
) -> Certificate:
    """A certificate for each selection. `rows` says whose each one is."""
    chosen, free = selected & classifier.valid[rows], classifier.valid[rows] & ~selected
    bases = queries(rows, chosen)
    # The guarantee is per radius, so radii may share random numbers. Large ones then share their draws.
    rng = classifier.generator
    table = [
        [_Rate(base, own, rest, radius, guarantee, rng(base[0], "certify")) for radius in radii]
        for base, own, rest in zip(bases, chosen, free, strict=True)
    ]
    _settle(classifier, list(chain(*table)))
    return Certificate(
        tuple(radii),
        guarantee.epsilon,
        guarantee.delta,
        rate=torch.tensor([[e.rate for e in each] for each in table], dtype=torch.float32),
        samples=torch.tensor([[e.drawn for e in each] for each in table]),
        exact=torch.tensor([[e.exact for e in each] for each in table]),
        prediction=torch.tensor([classifier.known[base] for base in bases]),
    )


class _Rate:
    """One selection at one radius. Its draws are one fixed sequence, however they are batched."""

    def __init__(
        self,
        base: Query,
        chosen: np.ndarray,
        free: np.ndarray,
        radius: int,
        guarantee: Guarantee,
        rng: np.random.Generator,
    ) -> None:
        self.base, self.chosen, self.free, self.rng = base, chosen, np.flatnonzero(free), rng
        self.radius = min(radius, len(self.free))
        self.plan = guarantee.plan(subsets.count(len(self.free), self.radius))
        self.drawn = self.agreed = 0
        self.look, self.failed = self.plan.next_look(0, 0), False
        self._draws: list[Query] = []
        if self.plan.population:
            self._add(rng.permutation(subsets.every(len(self.free), self.radius)))

    def _add(self, sets: np.ndarray) -> None:
        keep = np.tile(self.chosen, (len(sets), 1))
        keep[:, self.free] = sets
        self._draws += queries(self.base[0], keep)

    def upcoming(self, spare: int = 0) -> list[Query]:
        """The draws up to the next look at which it could stop, and `spare` more."""
        end = min(self.look + spare, self.plan.looks[-1])
        if end > len(self._draws):
            self._add(subsets.draw(len(self.free), self.radius, max(BLOCK, end - len(self._draws)), self.rng))
        return self._draws[self.drawn : end]

    def advance(self, known: dict[Query, int]) -> bool:
        """Count what the model has answered, look by look. Say whether more is needed."""
        while self.drawn < self.look:
            classes = [known.get(query) for query in (self.base, *self.upcoming())]
            if None in classes:
                return True
            if -1 in classes:
                self.failed = True
                break
            self.drawn, self.agreed = self.look, self.agreed + classes.count(classes[0]) - 1
            self.look = self.plan.next_look(self.drawn, self.agreed)
        return False

    @property
    def rate(self) -> float:
        return np.nan if self.failed else self.agreed / self.drawn

    @property
    def exact(self) -> bool:
        return self.drawn == self.plan.population


def _settle(classifier: MaskClassifier, rates: Sequence[_Rate]) -> None:
    """Draw until every rate is settled, side by side so that the model sees full batches."""
    while rates := [rate for rate in rates if rate.advance(classifier.known)]:
        needed = classifier.unknown([query for e in rates for query in (e.base, *e.upcoming())])
        if len(needed) >= classifier.chunk:
            # What would make a short batch waits for the next round.
            del needed[len(needed) - len(needed) % classifier.chunk :]
        elif len(needed) < classifier.least:
            # The last few rates fill the batch with draws that they may come to need.
            spare = -(-classifier.least // len(rates))
            ahead = chain.from_iterable(rate.upcoming(spare) for rate in rates)
            needed = classifier.unknown([*needed, *ahead])[: classifier.least]
        classifier.learn(needed)
