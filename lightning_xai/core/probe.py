"""One batch of one split. It computes outputs and maps on demand, and never twice."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.explainer import Explainer
from lightning_xai.core.inputs import Inputs
from lightning_xai.core.seeding import derive, generator
from lightning_xai.core.shapes import CLEAN, Example
from lightning_xai.core.shift import Shift
from lightning_xai.core.subject import Subject
from lightning_xai.core.trace import OnePassExplainer, read_all, shares_pass

T = TypeVar("T")


class _Cache:
    """One result for each row and target. A row has a second only if it is asked about a second target."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Which rows are filled, their targets, and their results.
        self.slots: list[tuple[Tensor, Tensor, Tensor]] = []

    def _hits(self, target: Tensor) -> list[Tensor]:
        n = len(target)
        return [filled[:n] & (known[:n] == target).reshape(n, -1).all(1) for filled, known, _ in self.slots]

    def missing(self, target: Tensor) -> Tensor:
        return (sum(self._hits(target), torch.zeros(len(target))) == 0).nonzero()[:, 0]

    def select(self, rows: Tensor) -> "_Cache":
        part = _Cache(len(rows))
        part.slots = [(filled[rows], targets[rows], values[rows]) for filled, targets, values in self.slots]
        return part

    def put(self, rows: Tensor, target: Tensor, values: Tensor) -> None:
        slot = next((slot for slot in self.slots if not slot[0][rows].any()), None)
        if slot is None:
            targets, results = (like.new_empty(self.size, *like.shape[1:]) for like in (target, values))
            self.slots.append(slot := (torch.zeros(self.size, dtype=torch.bool), targets, results))
        slot[0][rows], slot[1][rows], slot[2][rows] = True, target, values

    def get(self, target: Tensor) -> Tensor:
        # A copy, so that an audit cannot change what another will read.
        found = self.slots[-1][2][: len(target)].clone()
        for hits, (_, _, values) in reversed([*zip(self._hits(target), self.slots, strict=True)][:-1]):
            rows = hits.nonzero()[:, 0]
            found[rows] = values[rows]
        return found


class Probe:
    """What audits observe and explainers explain.

    Attributes:
        inputs: The batch; `inputs.values` is the tensor that is explained.
        labels: As the task reads them; None where they are not usable.
        index: Each sample's index in its dataset.
        position: Each sample's place in the seeded order.
        shift: None on the clean split.
        clean: On a paired split, the twins. On another shifted split, unrelated clean samples, which may be
            fewer, or None.
        shared: The explainers that share one backward pass, each with how many samples it will be asked for.
    """

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        seed: int = 0,
        index: np.ndarray | None = None,
        position: np.ndarray | None = None,
        labels: Tensor | None = None,
        split: str = CLEAN,
        shift: Shift | None = None,
        clean: "Probe | None" = None,
        shared: Sequence[tuple[OnePassExplainer, int]] = (),
    ) -> None:
        self.subject, self.task, self.modality = subject, subject.task, subject.modality
        self.index = np.arange(len(inputs)) if index is None else index
        self.position = self.index if position is None else position
        if subject.random:
            draws = [derive(seed, int(sample)) for sample in self.index]
            inputs = replace(inputs, draws=torch.tensor(draws, device=subject.device))
        self.inputs, self.seed, self.labels = inputs, seed, labels
        self.split, self.shift, self.clean, self.shared = split, shift, clean, shared
        self.offers: list[tuple[str, np.ndarray, Callable[[int], Example]]] = []
        self._size = len(inputs)
        self._memo: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def paired(self) -> bool:
        return self.shift is not None and self.shift.paired

    def head(self, count: int) -> "Probe":
        """The first samples, sharing all that is or will be computed."""
        if count >= len(self):
            return self
        part = self._select(slice(count))
        part.clean = None if self.clean is None else self.clean.head(count)
        return part

    def twin(self, inputs: Inputs, split: str, shift: Shift) -> "Probe":
        """The same samples, shifted to these inputs."""
        same = (self.seed, self.index, self.position, self.labels)
        return Probe(self.subject, inputs, *same, split, shift, self, self.shared)

    def within(self, count: int) -> "Probe":
        """The samples that are among the first `count` of the seeded order."""
        return self.head(int((self.position < count).sum()))

    def at(self, position: np.ndarray) -> "Probe":
        """The samples at these places of the seeded order, with the outputs and maps that they have."""
        rows = torch.from_numpy(np.flatnonzero(np.isin(self.position, position)))
        if int(rows[-1]) == len(rows) - 1:
            return self.head(len(rows))
        part = self.take(rows)
        part._memo = {key: own.select(rows) for key, own in self._memo.items() if isinstance(own, _Cache)}
        return part

    def take(self, rows: Tensor) -> "Probe":
        """Some of the samples, with a memory of their own."""
        part = self._select(rows.cpu())
        part.clean, part._size, part._memo = None, len(rows), {}
        return part

    def _select(self, rows: slice | Tensor) -> "Probe":
        part, at = copy.copy(self), rows if isinstance(rows, slice) else rows.numpy()
        part.inputs, part.index, part.position = self.inputs[rows], self.index[at], self.position[at]
        part.labels = None if self.labels is None else self.labels[rows]
        return part

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, kept for other audits and for this batch's twins."""
        if (key, len(self)) not in self._memo:
            self._memo[key, len(self)] = compute()
        return self._memo[key, len(self)]

    def generator(self, row: int, *purpose: int | str) -> np.random.Generator:
        """Random numbers that depend only on the seed, the sample and the purpose."""
        return generator(self.seed, int(self.index[row]), *purpose)

    def offer(self, group: str, ranks: np.ndarray, build: Callable[[int], Example]) -> None:
        """Offer examples to the report. It keeps the few of lowest rank, and calls `build(row)` for those."""
        self.offers.append((group, ranks, build))

    def _cache(self, key: Hashable) -> _Cache:
        return self._memo.setdefault(key, _Cache(self._size))

    def _unseen(self) -> Tensor:
        return self._cache("outputs").missing(torch.zeros(len(self), dtype=torch.long))

    def record_outputs(self, rows: Tensor, outputs: Tensor) -> None:
        new = torch.isin(rows, self._unseen())
        if new.any():
            self._cache("outputs").put(rows[new], torch.zeros_like(rows[new]), outputs[new])

    @property
    def outputs(self) -> Tensor:
        if len(rows := self._unseen()):
            self.record_outputs(rows, self.subject.outputs(self.inputs[rows]))
        return self._cache("outputs").get(torch.zeros(len(self), dtype=torch.long))

    @property
    def logits(self) -> Tensor:
        """Of a classifier, (B, classes) rows whose softmax is its probabilities."""
        return self.task.logits(self.outputs)

    @property
    def target(self) -> Tensor:
        """What is explained by default: of a classifier, the predicted class."""
        return self.remember("target", lambda: self.task.target(self.outputs))

    @property
    def clean_target(self) -> Tensor | None:
        """On a paired split, what is explained of the clean twins."""
        return self.clean.target if self.paired and self.clean else None

    @property
    def predictions(self) -> Tensor:
        return self.remember("predictions", lambda: self.task.predict(self.outputs, self.target))

    @property
    def truth(self) -> Tensor:
        """The predictions that would be right, and NaN where that is not known."""
        if self.labels is None:
            return torch.full((len(self),), torch.nan, device=self.subject.device)
        return self.task.truth(self.labels, self.target)

    @property
    def correct(self) -> Tensor:
        """1 or 0 for each prediction, and NaN where that is not known."""
        if self.shift is not None and self.shift.novel:
            return 1 - self.task.agree(self.predictions, self.predictions)
        return self.task.agree(self.predictions, self.truth)

    @property
    def finite(self) -> Tensor:
        """Whether a sample's input and output are both finite. The others are counted and left out."""

        def compute() -> Tensor:
            # A sum is finite only if every term is, and is several times quicker to test.
            inputs = self.inputs.values.reshape(len(self), -1).sum(1).isfinite()
            return inputs & self.task.finite(self.outputs)

        return self.remember("finite", compute)

    def pixels(self) -> Tensor:
        """The images in [0, 1]."""
        return self.remember("pixels", lambda: self.modality.pixels(self.inputs)).clone()

    def attribution(self, explainer: Explainer, target: Tensor | None = None) -> Tensor:
        """The explainer's attribution for each sample's target, by default `self.target`."""
        if target is None:
            if shares_pass(explainer) and self.subject.precision.is_exact and len(rows := self._unseen()):
                self._trace(explainer, rows, None)
            target = self.target
        wanted, cache = target.cpu(), self._cache(explainer.key)
        if len(rows := cache.missing(wanted)):
            if shares_pass(explainer):
                self._trace(explainer, rows, target[rows])
            else:
                part = self.take(rows)
                if not len(self._unseen()):
                    part.record_outputs(torch.arange(len(rows)), self.outputs[rows])
                cache.put(rows, wanted[rows], explainer.checked(part, target[rows]))
        return cache.get(wanted)

    def magnitude(self, explainer: Explainer, target: Tensor | None = None) -> Tensor:
        """The map by which explanations are compared: (B, H, W) or (B, n), NaN for a non-finite sample."""
        maps = self.modality.magnitude(self.attribution(explainer, target))
        maps[~self.finite] = torch.nan
        return maps

    def counted(self, maps: Tensor) -> Tensor:
        """Which entries of the flattened magnitudes count: all but padding and special tokens."""
        return self.modality.counted(self.inputs, maps)

    def _trace(self, explainer: OnePassExplainer, rows: Tensor, target: Tensor | None) -> None:
        """One forward and one backward pass, read by every explainer that will want these samples."""
        first = self.position[int(rows[0])]
        due = {other.key: other for other, limit in self.shared if first < limit} | {explainer.key: explainer}
        outputs, *results = read_all(list(due.values()), self.subject, self.inputs[rows], target)
        if self.subject.precision.is_exact:
            self.record_outputs(rows, outputs)
        explained = (self.task.target(outputs) if target is None else target).cpu()
        for key, values in zip(due, results, strict=True):
            self._cache(key).put(rows, explained, values)
