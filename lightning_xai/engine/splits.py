"""The shifted splits of a pass, and their batches beside the clean ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lightning_xai.core.probe import Probe
from lightning_xai.core.shift import Computed, Shift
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
            self.samples = source.open(self.shift.loader, self.name, max(count, FIRST), self.shift.paired)
            if source.runtime.rehearsal and (self.samples.cut_short or source.clean.cut_short):
                return
            if self.shift.paired and self.samples.total != source.clean.total:
                raise self._misaligned(
                    f"it has {self.samples.total:,} samples and the clean one {source.clean.total:,}"
                )
        if source.runtime.rehearsal:
            clean = source.make_probe(source.first)
            batch = None if self.samples is None else self.samples.first(FIRST)
            source.subject.outputs(self.probe(source, clean if batch else clean.head(2), batch).inputs[:1])

    def _misaligned(self, reason: str) -> ValueError:
        return ValueError(
            f"The paired loader {self.name!r} and the clean loader do not line up: {reason}. Give a twin of "
            "each clean sample in the same order, or declare it as `Unpaired(loader)`."
        )

    def probe(self, source: ProbeSource, clean: Probe | None, batch: Batch | None) -> Probe:
        if batch is None:
            assert isinstance(self.shift, Computed) and clean is not None
            return clean.twin(self.shift.twin(clean), self.name, self.shift)
        loaded = source.make_probe(batch, self.name, self.shift, clean)
        if not self.shift.paired or clean is None:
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
        clean, busy = next(cleans, None), False
        if clean is not None:
            yield None, (clean := clean.within(count))
        for split in splits:
            twin = clean.within(split.count) if clean and clean.position[0] < split.count else None
            batch = next(feeds[split], None) if split in feeds else None
            if batch is not None or (split not in feeds and twin is not None):
                busy = True
                yield split, split.probe(source, twin, batch)
        if clean is None and not busy:
            return
