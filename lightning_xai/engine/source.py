"""One model on one clean loader: it opens loaders, has the model detected, and makes probes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.core.inputs import Inputs
from lightning_xai.core.model.isolation import unless_it_fails
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import OwnGenerators
from lightning_xai.core.shapes import CLEAN
from lightning_xai.core.shift import Shift
from lightning_xai.core.trace import OnePassExplainer
from lightning_xai.detect import batches
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.model import Evidence, detect
from lightning_xai.engine.datasets import Indexed, is_indexable
from lightning_xai.engine.rows import Rows, joined, to_rows
from lightning_xai.engine.runtime import Runtime
from lightning_xai.engine.samples import Batch, Samples, shard
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.streams import STREAM_LIMIT, Streamed

# The clean samples from which labels, tokens and normalisation are detected.
FIRST = 64
# Clean batches that an audit reads ahead are kept for the pass, up to this many bytes of input.
HELD_BYTES = 2**26


class ProbeSource:
    """`given` holds the settings that the audits of this pass have in common."""

    def __init__(self, model: nn.Module, given: Settings, runtime: Runtime) -> None:
        self.model, self.loader, self.runtime = model, given.data, runtime
        self.stated, self.seed = given.adapter or Adapter(), given.seed or 0
        self.notes: list[str] = []
        self.shared: list[tuple[OnePassExplainer, int]] = []
        self._held: list[list[Probe]] = []
        self._known_outputs: dict[int, tuple[Tensor, Tensor]] = {}
        self.clean = clean = self._open(self.loader, CLEAN, max(given.max_samples or 0, FIRST), True)
        self.first = clean.first(FIRST)
        evidence = Evidence(
            self.first.inputs,
            batches.checked_labels(self.first.labels, len(self.first.inputs)),
            clean=lambda count: clean.first(count).inputs,
            loader=self.loader,
            datamodule=runtime.datamodule,
            around_hooks=self._around_hooks if runtime.transfer else None,
            training=runtime.training,
        )
        found = detect(model, self.stated, evidence, given.precision, given.chunk_size)
        self.adapter, self.subject, notes = found
        self.notes += notes
        # Labels that do not fit the model are refused here, before any audit starts.
        self.make_probe(self.first)
        clean.check(self._same_outputs)
        size = max(self.subject.chunk_size, self.subject.modality.chunk_size(runtime.device))
        self.batch_size = size + size % 2

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _read(self, batch: Any, loader: Iterable[Any]) -> tuple[Inputs, Any]:
        transfer, device = self.runtime.transfer, self.runtime.device
        inputs, labels = batches.split(transfer(batch, loader) if transfer else batch, self.stated.unpack)
        if isinstance(labels, Tensor) and labels.ndim and len(labels) != len(inputs):
            raise ValueError(
                f"A batch has {len(labels)} labels, but the first axis of its inputs has {len(inputs)} rows. "
                "Inputs need a row for each sample. If they are time-first or flat with offsets, make such "
                "rows in `Adapter(unpack=...)` and undo that in its `forward`."
            )
        # A subclass, such as MONAI's MetaTensor, keeps records that do not survive regrouping.
        plain = Inputs({name: own.as_subclass(Tensor) for name, own in inputs.tensors.items()}).to(device)
        if isinstance(labels, Tensor):
            labels = labels.as_subclass(Tensor).to(device, copy=True)
        return plain, labels

    def _same_outputs(self, batch: Inputs, singles: list[Inputs]) -> bool:
        subject, prepare = self.subject, self.subject.modality.prepare
        shortest = sorted(range(len(singles)), key=lambda row: singles[row].values.numel())[:4]

        def both_ways() -> tuple[Tensor, Tensor]:
            together = subject.outputs(prepare(batch[torch.tensor(shortest)]), exact=True)
            apart = torch.cat([subject.outputs(prepare(singles[row]), exact=True) for row in shortest])
            return together, apart

        if (found := unless_it_fails(both_ways)) is None:
            return False
        together, apart = found
        scale = float(subject.task.filled(apart).nan_to_num(0, 0, 0).abs().median())
        return together.shape == apart.shape and together.allclose(apart, 1e-4, 1e-4 * scale, equal_nan=True)

    def _around_hooks(self) -> tuple[Tensor, Tensor]:
        raw = self.clean.first_raw(FIRST)
        before = batches.split(raw, self.stated.unpack)[0].values.to(self.runtime.device)
        return before, self._read(raw, self.loader)[0].values

    def open(self, loader: Iterable[Any], split: str, count: int, like_clean: bool = False) -> Samples:
        (samples := self._open(loader, split, count, like_clean)).check(self._same_outputs)
        return samples

    def _open(self, loader: Iterable[Any], split: str, count: int, like_clean: bool) -> Samples:
        """Unrelated data gets another order than the clean data's, in case its rows are twins after all."""
        order = loader, partial(self._read, loader=loader), self.seed, "clean" if like_clean else "other"
        samples: Samples
        if is_indexable(loader):
            samples = Indexed(*order, self.model)  # type: ignore[arg-type]
        else:
            count, limit = (FIRST, FIRST) if self.runtime.rehearsal else (count, STREAM_LIMIT)
            most_batches = self.runtime.most_batches
            if split != CLEAN and like_clean:
                # Twins are read exactly as far as the clean samples.
                limit, most_batches = self.clean.total if self.clean.cut_short else limit, None
            with (generators := OwnGenerators(loader)).kept():
                generators.seed(self.seed, "stream")
                samples = Streamed(*order, count, limit, most_batches, self.runtime, self.model)
        if not len(samples):
            raise ValueError(
                f"The loader of {split!r} gave no samples. It is empty, or an iterator that is used up."
            )
        if samples.cut_short and not self.runtime.rehearsal:
            self.note(f"{split!r} is a stream, and its samples were drawn from its first {samples.total:,}.")
        return samples

    def release(self) -> None:
        """Drop tensors now. In a reference cycle they would wait many epochs for a full collection."""
        self._held.clear()
        del self.clean, self.first
        self.subject.release()

    def make_probe(
        self, batch: Batch, split: str = CLEAN, shift: Shift | None = None, clean: Probe | None = None
    ) -> Probe:
        subject, labels = self.subject, batch.labels if shift is None or shift.labelled else None
        if (labels := batches.checked_labels(labels, len(batch.inputs))) is not None:
            labels = subject.task.read_labels(labels, split)
        inputs, samples = subject.modality.prepare(batch.inputs), (self.seed, batch.index, batch.position)
        return Probe(subject, inputs, *samples, labels, split, shift, clean, self.shared)

    def positions(self, samples: Samples, count: int) -> list[np.ndarray]:
        return shard(min(count, len(samples)), self.batch_size, self.runtime.ranks)

    def clean_probes(self, count: int) -> Iterator[list[Probe]]:
        """This rank's clean batches, each as a probe for each shape, with what reading ahead has computed."""
        positions = self.positions(self.clean, count)
        yield from self._held[: len(positions)]
        for group in self.clean.batches(positions[len(self._held) :]):
            yield [self._with_known_outputs(self.make_probe(batch)) for batch in group]

    def _with_known_outputs(self, probe: Probe) -> Probe:
        if known := self._known_outputs.get(int(probe.position[0])):
            mark, outputs = known
            # A dataset with randomness that is out of our reach gives other inputs the second time.
            if torch.equal(_mark(probe.head(len(outputs))), mark):
                probe.record_outputs(torch.arange(len(outputs)), outputs)
        return probe

    def read_ahead(
        self, observe: Callable[[Probe], dict[str, Tensor]], count: int, loader: Iterable[Any] | None
    ) -> Rows:
        probes = self._clean_ahead(count) if loader is None else self._other_ahead(loader, count)
        return joined(self.runtime.ranks.gather([to_rows(probe, observe(probe)) for probe in probes]))

    def _other_ahead(self, loader: Iterable[Any], count: int) -> Iterator[Probe]:
        samples = self.open(loader, "fit_on", count, like_clean=True)
        for batch in chain.from_iterable(samples.batches(self.positions(samples, count))):
            probe = self.make_probe(batch)
            probe.shared = ()
            yield probe

    def _clean_ahead(self, count: int) -> Iterator[Probe]:
        # Whole batches are loaded, so that they line up with those of the pass.
        ranks, size = self.runtime.ranks.size, self.batch_size
        for number, group in enumerate(self.clean_probes(-(-count // (size * ranks)) * size * ranks)):
            nbytes = sum(probe.inputs.values.nbytes for probe in group)
            if held := number == len(self._held) and (number + 1) * nbytes <= HELD_BYTES:
                self._held.append(group)
            for probe in (probe for probe in group if probe.position[0] < count):
                for explainer, limit in sorted(self.shared, key=lambda entry: -entry[1]):
                    if held and probe.position[0] < limit:
                        probe.within(limit).attribution(explainer)
                yield (part := probe.within(count))
                self._known_outputs[int(part.position[0])] = _mark(part), part.outputs


def _mark(probe: Probe) -> Tensor:
    return probe.inputs.values.reshape(len(probe), -1).sum(1).nan_to_num()
