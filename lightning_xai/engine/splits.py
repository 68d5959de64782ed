"""The shifted splits of a pass, and their batches beside the clean ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lightning_xai.core.probe import Probe
from lightning_xai.core.shift import Computed, Shift
from lightning_xai.engine.datasets import check_numbering
from lightning_xai.engine.samples import Batch, Samples
from lightning_xai.engine.source import FIRST, ProbeSource
from lightning_xai.shifts.loaded import Loaded


@dataclass(eq=False)
class Split:
    name: str
    shift: Shift
    samples: Samples | None = None
    count: int = 0

    def open(self, source: ProbeSource, count: int) -> None:
        """A rehearsal also tries the first samples, so that a mistake does not wait for an epoch's end."""
        self.count = count
        if type(self.shift) is Loaded:
            source.note(
                f"The labels of {self.name!r} are not used. Declare its kind as `Paired(loader)`, "
                "`Unpaired(loader)` or `Novel(loader)` in `shifts` to get accuracy and ECE."
            )
        if isinstance(self.shift, Loaded):
            if self.shift.labelled:
                check_numbering(self.name, self.shift.loader, source.loader)
            self.samples = source.open(self.shift.loader, self.name, max(count, FIRST), self.shift.paired)
            if source.runtime.rehearsal and (self.samples.cut_short or source.clean.cut_short):
                return
            if self.shift.paired and self.samples.total != source.clean.total:
                raise self._misaligned(
                    f"it has {self.samples.total:,} samples and the clean one {source.clean.total:,}"
                )
        if source.runtime.rehearsal:
            clean = source.make_probe(source.first)
            places = clean.position if self.shift.paired else np.arange(min(len(self.samples or ()), FIRST))
            loaded = next(self.samples.batches([places])) if self.samples else []
            tried = list(self.probes(source, [clean if loaded else clean.head(2)], loaded))
            source.subject.outputs(tried[0].inputs[:2])

    def _misaligned(self, reason: str) -> ValueError:
        return ValueError(
            f"The paired loader {self.name!r} and the clean loader do not line up: {reason}. Give a twin of "
            "each clean sample in the same order, or declare it as `Unpaired(loader)`."
        )

    def probes(self, source: ProbeSource, clean: list[Probe], loaded: list[Batch]) -> Iterator[Probe]:
        """The shifted samples at the places of these clean ones, as a probe for each pair of shapes."""
        if isinstance(self.shift, Computed):
            yield from (own.twin(self.shift.twin(own), self.name, self.shift) for own in clean)
        for batch in loaded:
            for own in clean:
                if len(rows := np.flatnonzero(np.isin(batch.position, own.position))):
                    part = batch if len(rows) == len(batch.position) else batch[rows]
                    yield self._beside(source, own.at(part.position), part)
            # An unpaired split may have samples with no clean one at their place.
            taken = [place for own in clean for place in own.position]
            if len(rest := np.flatnonzero(~np.isin(batch.position, taken))):
                yield source.make_probe(batch[rest], self.name, self.shift)

    def _beside(self, source: ProbeSource, clean: Probe, batch: Batch) -> Probe:
        loaded = source.make_probe(batch, self.name, self.shift, clean)
        if not self.shift.paired:
            return loaded
        labels = [one.labels.double() for one in (loaded, clean) if one.labels is not None]
        if len(labels) == 2 and not torch.allclose(labels[0], labels[1], equal_nan=True):
            raise self._misaligned("their labels differ")
        return clean.twin(loaded.inputs, self.name, self.shift)


def probes(source: ProbeSource, splits: list[Split], count: int) -> Iterator[tuple[Split | None, Probe]]:
    """Batches are the outer loop and shifts the inner: one clean map serves every twin and is dropped."""
    loaded = {split: split.samples for split in splits if split.samples is not None}
    feeds = {s: own.batches(source.positions(own, s.count), len(loaded)) for s, own in loaded.items()}
    cleans = source.clean_probes(count)
    while True:
        clean = _within(next(cleans, []), count)
        yield from ((None, probe) for probe in clean)
        busy = bool(clean)
        for split in splits:
            batches = next(feeds[split], []) if split in feeds else []
            busy |= bool(batches)
            yield from ((split, own) for own in split.probes(source, _within(clean, split.count), batches))
        if not busy:
            return


def _within(probes: list[Probe], count: int) -> list[Probe]:
    return [probe.within(count) for probe in probes if probe.position[0] < count]
