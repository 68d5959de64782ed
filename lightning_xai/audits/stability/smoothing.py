"""Smoothed classifiers: they vote over noisy copies of a masked input."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lightning_xai.audits.stability.classifiers import MaskClassifier, Plain, Query, unpack
from lightning_xai.core import checks

MUS_MASKS = 64
VOTES = 32
MAX_VOTES = 4096


def check_mus(name: str, keep: float) -> float:
    if not (checks.between(name, keep, 1 / MUS_MASKS, 0.5) * MUS_MASKS).is_integer():
        raise ValueError(
            f"`{name}` must be a multiple of 1/{MUS_MASKS}, such as 0.125 or 0.25, not {keep!r}."
        )
    return float(keep)


def bernoulli_masks(count: int, keep: float, votes: int, rng: np.random.Generator) -> np.ndarray:
    """(votes, count) keep-masks. A feature's noise does not depend on how many features follow it."""
    return keep > rng.random((count, votes)).T


def mus_masks(count: int, keep: float, rng: np.random.Generator) -> np.ndarray:
    """(64, count): each feature is kept by exactly the share `keep` of the masks, and can sway no others."""
    places = (rng.integers(MUS_MASKS, size=count) + np.arange(MUS_MASKS)[:, None]) % MUS_MASKS
    return places / MUS_MASKS < keep


class Voting(MaskClassifier):
    """The class that most noisy copies of a masked input get, the lowest on a tie.

    Each sample's noise is drawn once. Were it drawn afresh, its chance flips would read as instability.
    """

    def __init__(self, plain: Plain, noise: Callable[[int, int], np.ndarray]) -> None:
        """`noise(row, count)` gives (votes, count) keep-masks over the row's valid features."""
        super().__init__(plain.valid, plain.generator)
        self.plain, self.classes = plain, plain.masked.probe.task.classes
        drawn = [noise(row, int(valid.sum())) for row, valid in enumerate(plain.valid)]
        self.votes = len(drawn[0])
        self.noise = np.zeros((len(drawn), self.votes, plain.valid.shape[1]), dtype=bool)
        for masks, valid, own in zip(self.noise, plain.valid, drawn, strict=True):
            masks[:, valid] = own

    def _tally(self, rows: np.ndarray, keep: np.ndarray, votes: slice) -> np.ndarray:
        """(len(rows), classes + 1). The last column counts outputs that are not finite."""
        noisy = keep[:, None] & self.noise[rows, votes]
        owner = np.arange(len(rows)).repeat(noisy.shape[1])
        tally = np.zeros((len(rows), self.classes + 1), dtype=np.int32)
        np.add.at(tally, (owner, self.plain.classify(rows[owner], noisy.reshape(len(owner), -1))), 1)
        return tally

    def learn(self, asked: list[Query]) -> None:
        waiting = iter(self.unknown(asked))
        while new := list(islice(waiting, max(1, 2**16 // self.votes))):
            rows, keep = unpack(new, self.noise.shape[2])
            cast = self.votes // 2 + 1
            tally = self._tally(rows, keep, slice(cast))
            # A count ends once the votes that are left cannot change its winner.
            while cast < self.votes and (close := _lead(tally) <= self.votes - cast).any():
                more = slice(cast, cast := min(self.votes, cast + max(1, self.votes // 8)))
                tally[close] += self._tally(rows[close], keep[close], more)
            self.known.update(zip(new, _winner(tally).tolist(), strict=True))


def _lead(tally: np.ndarray) -> np.ndarray:
    return np.diff(np.partition(tally[:, :-1], -2, axis=1)[:, -2:])[:, 0]


def _winner(tally: np.ndarray) -> np.ndarray:
    return np.where(tally[:, -1] > 0, -1, tally[:, :-1].argmax(1))


def mildly_smoothed(plain: Plain, keep: float, votes: int) -> Voting:
    return Voting(
        plain, lambda row, count: bernoulli_masks(count, keep, votes, plain.generator(row, "smoothing"))
    )


class MuS(Voting):
    """Multiplicative smoothing. One feature sways at most the share `keep` of the votes."""

    def __init__(self, plain: Plain, keep: float) -> None:
        super().__init__(plain, lambda row, count: mus_masks(count, keep, plain.generator(row, "mus")))
        self.keep = keep

    def certify(self, rows: np.ndarray, selected: np.ndarray) -> tuple[Tensor, Tensor]:
        """The prediction on each selection, and the radius strictly below which it cannot change."""
        tally = self._tally(rows, selected, slice(None))
        margin = np.where(tally[:, -1] > 0, np.nan, _lead(tally) / self.votes)
        return torch.from_numpy(_winner(tally)), torch.from_numpy(margin / (2 * self.keep)).float()
