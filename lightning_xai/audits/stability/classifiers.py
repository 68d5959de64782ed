"""Classifiers of keep-masks: what a certificate puts its questions to."""

from collections.abc import Callable

import numpy as np
import torch

from lightning_xai.core.masking import Masked
from lightning_xai.core.modality import Modality
from lightning_xai.core.probe import Probe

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


class MaskClassifier:
    """Gives a class for each keep-mask of a probe's samples, and remembers it.

    Attributes:
        valid: (B, n): the features of each sample.
        generator: The probe's random numbers for a row and a purpose.
        known: The class of each query so far; -1 where the output was not finite.
        chunk: How many queries fill a model call.
        least: How many cost no more than one does.
    """

    chunk = least = 1

    def __init__(self, valid: np.ndarray, generator: Callable[[int, str], np.random.Generator]) -> None:
        self.valid, self.generator = valid, generator
        self.known: dict[Query, int] = {}

    def learn(self, asked: list[Query]) -> None:
        """Add these to `known`."""
        raise NotImplementedError

    def unknown(self, asked: list[Query]) -> list[Query]:
        return [query for query in dict.fromkeys(asked) if query not in self.known]

    def classify(self, rows: np.ndarray, keep: np.ndarray) -> np.ndarray:
        self.learn(asked := queries(rows, keep))
        return np.array([self.known[query] for query in asked])


class Plain(MaskClassifier):
    """The model on masked inputs. It sees no mask of a sample twice."""

    def __init__(self, probe: Probe, modality: Modality) -> None:
        super().__init__(modality.valid(probe.inputs).cpu().numpy(), probe.generator)
        self.masked, self.chunk = Masked(probe, modality, probe.target), probe.subject.chunk_size
        self.least = min(CPU_BATCH, self.chunk) if probe.subject.device.type == "cpu" else self.chunk

    def learn(self, asked: list[Query]) -> None:
        if new := self.unknown(asked):
            rows, keep = map(torch.from_numpy, unpack(new, self.valid.shape[1]))
            self.known.update(zip(new, self.masked.predictions(rows, keep).tolist(), strict=True))
