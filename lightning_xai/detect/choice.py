"""Which of several readings of a batch the model bears out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.detect.doubt import Doubt
from lightning_xai.detect.labels import Fit, clear_winner, is_bookkeeping
from lightning_xai.detect.parts import Parts


@dataclass(eq=False)
class Trial:
    """A reading on which the model ran. `fits` has the heads that its labels can belong to."""

    parts: Parts
    labels: Tensor
    heads: Mapping[Any, Tensor]
    fits: Mapping[Any, Fit]

    @property
    def head(self) -> Any:
        return max(self.fits, key=lambda key: self.fits[key].skilled, default=next(iter(self.heads)))

    @property
    def classes(self) -> int:
        return max(2, self.heads[self.head].shape[1])

    @property
    def shown(self) -> int:
        return len(self.labels.unique())

    def repeats(self, other: "Trial") -> bool:
        pairs = (self.labels, other.labels), (self.heads[self.head], other.heads[other.head])
        return all(a.shape == b.shape and torch.equal(a.double(), b.double()) for a, b in pairs)


def choose(trials: list[Trial]) -> Parts:
    """`trials` has the likeliest first."""
    trials = [one for at, one in enumerate(trials) if not any(map(one.repeats, trials[:at]))]
    skilled = [one for one in trials if one.fits and one.fits[one.head].skilled]
    left = _by_predictions(skilled) if skilled else _by_looks(trials)
    if len(left) > 1:
        raise unsettled([one.parts for one in left])
    return left[0].parts


def unsettled(readings: list[Parts]) -> Doubt:
    lines = " or ".join(f"`adapter=Adapter(unpack={parts!r})`" for parts in readings)
    return Doubt(
        "The batch can be read in several ways, and the model's predictions do not show which is right. "
        f"Give the places of its inputs and its labels: {lines}."
        + " If the batch has labels, put their key in place of None."
        * (readings[0].labels is None)
    )


def _by_predictions(skilled: list[Trial]) -> list[Trial]:
    # Where each head has labels of its own, the first are audited.
    first, *_ = rivals = [one for one in skilled if one.head == skilled[0].head]
    best = clear_winner({one: one.fits[one.head] for one in rivals})
    # A model may follow a spurious group better than its labels, so that alone does not unseat the first.
    return [
        one for one in best if one.parts.labels == first.parts.labels or one.shown > first.shown
    ] or rivals


def _by_looks(trials: list[Trial]) -> list[Trial]:
    """For a model that has learnt nothing yet."""
    labels = [one.labels for one in trials]
    left = [one for one in trials if not is_bookkeeping(one.labels, labels, one.classes)] or trials
    if (first := next((at for at, one in enumerate(left) if one.fits), None)) is None:
        return left[:1]
    # Class numbers that come first but do not fit may be the labels all the same, numbered in another way.
    left = [
        one for at, one in enumerate(left) if one.fits or (at < first and not one.labels.is_floating_point())
    ]
    complete = [one for one in left if one.shown == one.classes > 2]
    return complete if complete == left[:1] else left
