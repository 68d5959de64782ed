"""One batch of one split. It computes outputs and maps on demand, and never twice."""

import copy
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.trace import Reader, read_all, shares_pass
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.pixels import UNKNOWN
from lightning_xai.reporting.shapes import CLEAN
from lightning_xai.seeding import generator
from lightning_xai.shifts.kinds import Shift

if TYPE_CHECKING:
    from lightning_xai.engine.setting import Setting

T = TypeVar("T")


class Shelf:
    """One result for each row and target class. A row holds a second only where its targets differ."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.slots: list[tuple[Tensor, Tensor]] = []

    def missing(self, target: Tensor) -> Tensor:
        absent = torch.ones(len(target), dtype=torch.bool)
        for targets, _ in self.slots:
            absent &= targets[: len(target)] != target
        return absent.nonzero()[:, 0]

    def put(self, rows: Tensor, target: Tensor, values: Tensor) -> None:
        slot = next((slot for slot in self.slots if bool((slot[0][rows] < 0).all())), None)
        if slot is None:
            slot = torch.full((self.size,), -1), values.new_empty(self.size, *values.shape[1:])
            self.slots.append(slot)
        slot[0][rows], slot[1][rows] = target, values

    def get(self, target: Tensor) -> Tensor:
        # A copy, so that an audit cannot change what another will read.
        found = self.slots[-1][1][: len(target)].clone()
        for targets, values in reversed(self.slots[:-1]):
            rows = (targets[: len(target)] == target).nonzero()[:, 0]
            found[rows] = values[rows]
        return found


class Probe:
    """What audits observe and explainers explain.

    Attributes:
        inputs: The batch; `inputs.values` is the tensor that is explained.
        labels: Classes (negative where missing) or regression targets; None where they are not usable.
        index: Each sample's index in its dataset.
        position: Each sample's place in the seeded order.
        shift: None on the clean split.
        clean: On a paired split, the twins. On another shifted split, unrelated clean samples, which may be
            fewer, or None.
    """

    def __init__(
        self,
        run: "Setting",
        inputs: Inputs,
        index: np.ndarray,
        position: np.ndarray,
        labels: Tensor | None = None,
        split: str = CLEAN,
        shift: Shift | None = None,
        clean: "Probe | None" = None,
    ) -> None:
        self.run, self.inputs, self.index, self.position = run, inputs, index, position
        self.labels, self.split, self.shift, self.clean = labels, split, shift, clean
        self.subject, self.features, self.seed = run.subject, run.features, run.seed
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

    def _shelf(self, key: Hashable) -> Shelf:
        return self._memo.setdefault(key, Shelf(self._size))

    def _unseen(self) -> Tensor:
        return self._shelf("outputs").missing(torch.zeros(len(self), dtype=torch.long))

    def record_outputs(self, rows: Tensor, outputs: Tensor) -> None:
        new = torch.isin(rows, self._unseen())
        if new.any():
            self._shelf("outputs").put(rows[new], torch.zeros_like(rows[new]), outputs[new])

    @property
    def outputs(self) -> Tensor:
        """(B, width), as the model gives them."""
        if len(rows := self._unseen()):
            self.record_outputs(rows, self.subject.outputs(self.inputs[rows]))
        return self._shelf("outputs").get(torch.zeros(len(self), dtype=torch.long))

    @property
    def logits(self) -> Tensor:
        """(B, classes), whose softmax is the model's probabilities."""
        return self.subject.reading.logits(self.outputs)

    @property
    def predictions(self) -> Tensor:
        return self.remember("predictions", lambda: self.subject.reading.predictions(self.outputs))

    @property
    def finite(self) -> Tensor:
        """Whether a sample's input and output are both finite. The others are counted and left out."""

        def compute() -> Tensor:
            # A sum is finite only if every term is, and is several times quicker to test.
            inputs = self.inputs.values.reshape(len(self), -1).sum(1).isfinite()
            return inputs & self.outputs.isfinite().all(1)

        return self.remember("finite", compute)

    @property
    def correct(self) -> Tensor:
        """1 or 0 for each prediction, and NaN where that is not known."""
        unknown = torch.full((len(self),), torch.nan, device=self.inputs.values.device)
        if self.subject.reading.classifies and self.shift is not None and self.shift.novel:
            return torch.zeros_like(unknown)
        if not self.subject.reading.classifies or self.labels is None:
            return unknown
        return torch.where(self.labels >= 0, self.predictions == self.labels, unknown)

    def pixels(self) -> Tensor:
        """The images in [0, 1]."""

        def compute() -> Tensor:
            normalisation = self.run.normalisation
            if not normalisation.explains(self.inputs.values):
                raise ValueError(UNKNOWN)
            pixels = normalisation.undo(self.inputs.values)
            return torch.where(pixels.isfinite(), pixels.clamp(0, 1), torch.nan)

        return self.remember("pixels", compute).clone()

    def attribution(self, explainer: Explainer, target: Tensor | None = None) -> Tensor:
        """The explainer's attribution for the target classes, by default the predicted ones."""
        if target is None:
            if shares_pass(explainer) and self.subject.precision.is_exact and len(rows := self._unseen()):
                self._trace(explainer, rows, None)
            target = self.predictions
        wanted, shelf = target.cpu(), self._shelf(explainer.key)
        if len(rows := shelf.missing(wanted)):
            if shares_pass(explainer):
                self._trace(explainer, rows, target[rows])
            else:
                part = self.take(rows)
                if not len(self._unseen()):
                    part.record_outputs(torch.arange(len(rows)), self.outputs[rows])
                shelf.put(rows, wanted[rows], explainer.checked(part, target[rows]))
        return shelf.get(wanted)

    def magnitude(self, explainer: Explainer, target: Tensor | None = None) -> Tensor:
        """The map by which explanations are compared: (B, H, W) or (B, n), NaN for a non-finite sample."""
        maps = self.features.magnitude(self.attribution(explainer, target))
        maps[~self.finite] = torch.nan
        return maps

    def counted(self, maps: Tensor) -> Tensor:
        """Which entries of flat maps count: all but a text's padding and special tokens."""
        if self.inputs.is_text:
            return self.features.valid(self.inputs)
        return torch.ones_like(maps, dtype=torch.bool)

    def _trace(self, reader: Reader, rows: Tensor, target: Tensor | None) -> None:
        """One forward and one backward pass, read by every explainer that will want these samples."""
        first = self.position[int(rows[0])]
        readers = {other.key: other for other, limit in self.run.readers if first < limit}
        readers[reader.key] = reader
        outputs, results = read_all(list(readers.values()), self.subject, self.inputs[rows], target)
        if self.subject.precision.is_exact:
            self.record_outputs(rows, outputs)
        explained = (self.subject.reading.predictions(outputs) if target is None else target).cpu()
        for key, values in zip(readers, results, strict=True):
            self._shelf(key).put(rows, explained, values)
