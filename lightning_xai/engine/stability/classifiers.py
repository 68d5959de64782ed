"""Classifiers of keep-masks, which certificates question: the model itself, and smoothed versions of it."""

from collections.abc import Callable
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from lightning_xai.features.masking import Masked

# A row of the batch, and which of its features are kept, packed into bits.
Query = tuple[int, bytes]
# A call on fewer inputs than this costs a CPU about as much. On an accelerator a whole chunk does.
CPU_BATCH = 4


def queries(rows: np.ndarray | int, keep: np.ndarray) -> list[Query]:
    owners = np.broadcast_to(rows, len(keep)).tolist()
    return list(zip(owners, map(np.ndarray.tobytes, np.packbits(keep, axis=1)), strict=True))


def unpack(asked: list[Query], width: int) -> tuple[np.ndarray, np.ndarray]:
    packed = np.frombuffer(b"".join(mask for _, mask in asked), np.uint8).reshape(len(asked), -1)
    return np.array([row for row, _ in asked]), np.unpackbits(packed, axis=1, count=width).view(bool)


class Classifier(Protocol):
    """Gives a class for each keep-mask, and remembers it.

    Attributes:
        known: The class of each query so far; -1 where the output was not finite.
        chunk: How many queries fill a model call.
        least: How many cost no more than one does.
    """

    known: dict[Query, int]
    chunk: int
    least: int

    def learn(self, asked: list[Query]) -> None:
        """Add these to `known`."""


def unknown(classifier: Classifier, asked: list[Query]) -> list[Query]:
    return [query for query in dict.fromkeys(asked) if query not in classifier.known]


def classify(classifier: Classifier, rows: np.ndarray, keep: np.ndarray) -> np.ndarray:
    classifier.learn(asked := queries(rows, keep))
    return np.array([classifier.known[query] for query in asked])


class Plain:
    """The model on masked inputs. It sees no mask of a sample twice."""

    def __init__(self, masked: Masked) -> None:
        self.masked, self.valid = masked, masked.features.valid(masked.inputs).cpu().numpy()
        self.known: dict[Query, int] = {}
        self.chunk = masked.subject.chunk_size
        self.least = min(CPU_BATCH, self.chunk) if masked.subject.device.type == "cpu" else self.chunk

    def learn(self, asked: list[Query]) -> None:
        if new := unknown(self, asked):
            rows, keep = map(torch.from_numpy, unpack(new, self.valid.shape[1]))
            self.known.update(zip(new, self.masked.predictions(rows, keep).tolist(), strict=True))


class Voting:
    """The class that most noisy copies of a masked input get, the lowest on a tie.

    Each sample's noise is drawn once. Were it drawn afresh, its chance flips would read as instability.
    """

    chunk = least = 1

    def __init__(self, plain: Plain, noise: Callable[[int, int], np.ndarray]) -> None:
        """`noise(row, count)` gives (votes, count) keep-masks over the row's valid features."""
        self.plain, self.classes = plain, plain.masked.subject.reading.classes
        self.known: dict[Query, int] = {}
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
        np.add.at(tally, (owner, classify(self.plain, rows[owner], noisy.reshape(len(owner), -1))), 1)
        return tally

    def learn(self, asked: list[Query]) -> None:
        waiting = iter(unknown(self, asked))
        while new := list(islice(waiting, max(1, 2**16 // self.votes))):
            rows, keep = unpack(new, self.noise.shape[2])
            cast = self.votes // 2 + 1
            tally = self._tally(rows, keep, slice(cast))
            # A count ends once the votes that are left cannot change its winner.
            while cast < self.votes and (close := _lead(tally) <= self.votes - cast).any():
                more = slice(cast, cast := min(self.votes, cast + max(1, self.votes // 8)))
                tally[close] += self._tally(rows[close], keep[close], more)
            self.known.update(zip(new, _winner(tally).tolist(), strict=True))

    def margin(self, rows: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The winner, and its share of the votes less the runner-up's; NaN where an output is not finite."""
        tally = self._tally(rows, keep, slice(None))
        return _winner(tally), np.where(tally[:, -1] > 0, np.nan, _lead(tally) / self.votes)


def _lead(tally: np.ndarray) -> np.ndarray:
    return np.diff(np.partition(tally[:, :-1], -2, axis=1)[:, -2:])[:, 0]


def _winner(tally: np.ndarray) -> np.ndarray:
    return np.where(tally[:, -1] > 0, -1, tally[:, :-1].argmax(1))
