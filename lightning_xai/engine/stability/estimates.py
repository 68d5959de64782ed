"""Stability rates, estimated side by side so that the model sees full batches."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from lightning_xai.engine.stability.classifiers import Classifier, Query, queries, unknown
from lightning_xai.metrics import subsets
from lightning_xai.metrics.plans import Guarantee

# Draws are made ready this many at a time. They cost no model pass until they are asked for.
BLOCK = 32


class Estimate:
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


def settle(classifier: Classifier, estimates: Sequence[Estimate]) -> None:
    """Run every estimate to its stop."""
    while estimates := [estimate for estimate in estimates if estimate.advance(classifier.known)]:
        needed = unknown(classifier, [query for e in estimates for query in (e.base, *e.upcoming())])
        if len(needed) >= classifier.chunk:
            # What would make a short batch waits for the next round.
            del needed[len(needed) - len(needed) % classifier.chunk :]
        elif len(needed) < classifier.least:
            # The last few estimates fill the batch with draws that they may come to need.
            spare = -(-classifier.least // len(estimates))
            ahead = chain.from_iterable(estimate.upcoming(spare) for estimate in estimates)
            needed = unknown(classifier, [*needed, *ahead])[: classifier.least]
        classifier.learn(needed)
