"""One model on one clean loader: what audits are told when they prepare and when they summarise."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.gallery import Gallery
from lightning_xai.engine.host import Host
from lightning_xai.engine.model import guesses
from lightning_xai.engine.model.invoker import default_chunk
from lightning_xai.engine.model.reading import (
    AMBIGUOUS,
    Reading,
    ends_in_affine_layer,
    likely_widths,
    read,
)
from lightning_xai.engine.model.subject import Subject
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows, joined, to_rows
from lightning_xai.engine.sampling import discovery
from lightning_xai.engine.sampling.samples import Batch, Indexed, Samples, is_indexable, shard
from lightning_xai.engine.sampling.streams import STREAM_LIMIT, Streamed
from lightning_xai.engine.setting import Setting, standardise
from lightning_xai.features.columns import Columns
from lightning_xai.features.inputs import Inputs, padding_id
from lightning_xai.features.pixels import Normalisation
from lightning_xai.reporting.shapes import CLEAN
from lightning_xai.shifts.kinds import Shift

# The clean samples from which labels, tokens and normalisation are read.
FIRST = 64
# Column means come from as many clean rows as make this many numbers.
COLUMN_NUMBERS = 2**20
# Clean batches that an audit reads ahead are kept for the pass, up to this many bytes of input.
HELD_BYTES = 2**26


class Run(Setting):
    """A setting with its clean data, from which it opens splits and makes probes.

    Attributes:
        notes: What was left out, and why. They reach the report and the user's terminal.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        adapter: Adapter,
        host: Host,
        *,
        seed: int,
        precision: str | None,
        chunk_size: int | None,
        count: int,
        rehearsal: bool = False,
    ) -> None:
        self.model, self.loader, self.adapter, self.host, self.seed = model, loader, adapter, host, seed
        self.rehearsal = rehearsal
        self.notes: list[str] = []
        self.gallery = Gallery()
        self.clean = self.open(loader, CLEAN, max(count, FIRST), like_clean=True)
        self.first = self.clean.first(FIRST)
        widths = likely_widths(self.first.labels)
        subject = Subject(model, adapter, self.first.inputs, precision or host.precision, chunk_size, widths)
        super().__init__(subject, self.first.inputs, seed)
        subject.reading = self._read()
        labelled = subject.reading.labels(self.first.labels, len(self.sample), CLEAN) is not None
        self.notes += guesses.notes(subject, labelled or adapter.unpack is not None)
        if self._given_as == torch.uint8 and adapter.forward is None:
            guesses.check_bytes_as_floats(subject)
        self.batch_size = 2 * -(-max(subject.chunk_size, default_chunk(self.sample, host.device)) // 2)
        self._held: list[Probe] = []
        self._known_outputs: dict[int, tuple[Tensor, Tensor]] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def open(self, loader: Iterable[Any], split: str, count: int, like_clean: bool = False) -> Samples:
        """Unrelated data gets another order than the clean data's, in case its rows are twins after all."""
        salt = "clean" if like_clean else "other"

        def read_batch(batch: Any) -> tuple[Inputs, Any]:
            inputs, labels = self.adapter.split(
                self.host.transfer(batch, loader) if self.host.transfer else batch
            )
            self._given_as = inputs.values.dtype
            labels = labels.to(self.host.device, copy=True) if isinstance(labels, Tensor) else labels
            return standardise(inputs, self.model, self.host.device), labels

        samples: Samples
        if is_indexable(loader):
            samples = Indexed(loader, read_batch, self.seed, salt)  # type: ignore[arg-type]
        else:
            count, limit = (FIRST, FIRST) if self.rehearsal else (count, STREAM_LIMIT)
            most_batches = self.host.most_batches
            if split != CLEAN and like_clean:
                # Twins are read exactly as far as the clean samples.
                limit, most_batches = self.clean.total if self.clean.cut_short else limit, None
            samples = Streamed(
                loader,
                read_batch,
                seed=self.seed,
                salt=salt,
                count=count,
                ranks=self.host.ranks,
                device=self.host.device,
                pad_id=padding_id(self.model),
                limit=limit,
                most_batches=most_batches,
            )
        if not len(samples):
            raise ValueError(
                f"The loader of {split!r} gave no samples. It is empty, or an iterator that is used up."
            )
        if samples.cut_short and not self.rehearsal:
            self.note(f"{split!r} is a stream, and its samples were drawn from its first {samples.total:,}.")
        return samples

    def _read(self) -> Reading:
        outputs, labels = self.subject.sample_outputs, self.first.labels
        reading = read(outputs.detach(), labels, self.adapter.output)
        reading = reading or read(self.subject.outputs(self.sample, exact=True), labels, None)
        if reading is None and not (self.host.training and ends_in_affine_layer(outputs)):
            raise ValueError(AMBIGUOUS)
        return reading or Reading("logits", 1)

    def release(self) -> None:
        """Break the reference cycles. Their tensors would wait many epochs for a full collection."""
        self._held.clear()
        del self.clean
        self.subject.release()

    @cached_property
    def classes(self) -> list[str]:
        reading = self.subject.reading
        if not reading.classifies:
            return []
        names = discovery.find_names(
            ("classes", "class_names"), reading.classes, self.loader, self.host.datamodule
        )
        for module in self.model.modules():
            known = getattr(getattr(module, "config", None), "id2label", None)
            if not names and isinstance(known, dict) and set(known) == set(range(reading.classes)):
                names = [str(known[number]) for number in range(reading.classes)]
        return names or [str(number) for number in range(reading.classes)]

    def _columns(self) -> Columns:
        width = self.sample.values[0].numel()
        values = self.clean.first(max(FIRST, min(20_000, COLUMN_NUMBERS // width))).inputs.values
        names = discovery.find_names(("feature_names", "columns"), width, self.loader, self.host.datamodule)
        return Columns(torch.where(values.isfinite(), values, torch.nan), names)

    def _tokenizer_owners(self) -> tuple[object, ...]:
        collate, dataset = (getattr(self.loader, name, None) for name in ("collate_fn", "dataset"))
        return *super()._tokenizer_owners(), collate, dataset, self.host.datamodule

    @cached_property
    def known_normalisation(self) -> Normalisation | None:
        if not self.sample.is_image or self.adapter.normalisation:
            return self.adapter.normalisation
        if self.host.transfer:
            raw = (
                next(self.clean.raw([np.arange(len(self.sample))]))
                if isinstance(self.clean, Indexed)
                else None
            )
            raw = self.clean.first_raw[0] if isinstance(self.clean, Streamed) else raw
            before = self.adapter.split(raw)[0].values.to(self.host.device).float()
            after = self.adapter.split(self.host.transfer(raw, self.loader))[0].values
            known = before.ndim == 4 and discovery.find_normalisation(
                self.loader, self.host.datamodule, before
            )
            if known and (fitted := discovery.fit_normalisation(known.undo(before), after)):
                return fitted
        return discovery.find_normalisation(self.loader, self.host.datamodule, self.sample.values)

    def make_probe(
        self, batch: Batch, split: str = CLEAN, shift: Shift | None = None, clean: Probe | None = None
    ) -> Probe:
        usable = batch.labels if shift is None or shift.labelled else None
        labels = self.subject.reading.labels(usable, len(batch.inputs), split)
        return Probe(self, batch.inputs, batch.index, batch.position, labels, split, shift, clean)

    def positions(self, samples: Samples, count: int) -> list[np.ndarray]:
        return shard(min(count, len(samples)), self.batch_size, self.host.ranks)

    def clean_probes(self, count: int) -> Iterator[Probe]:
        """This rank's clean batches, with whatever was computed on them when an audit read ahead."""
        positions = self.positions(self.clean, count)
        yield from self._held[: len(positions)]
        for batch in self.clean.batches(positions[len(self._held) :]):
            probe = self.make_probe(batch)
            if known := self._known_outputs.get(int(batch.position[0])):
                mark, outputs = known
                # A dataset that draws from a generator of its own gives other inputs the second time.
                if torch.equal(_mark(probe.head(len(outputs))), mark):
                    probe.record_outputs(torch.arange(len(outputs)), outputs)
            yield probe

    def read_ahead(
        self, observe: Callable[[Probe], dict[str, Tensor]], count: int, loader: Iterable[Any] | None = None
    ) -> Rows:
        """For fitting before the pass: `observe` of the first clean samples, or a loader's, on all ranks."""
        parts = []
        if loader is not None:
            samples = self.open(loader, "fit_on", count, like_clean=True)
            readers, self.readers = self.readers, []
            for batch in samples.batches(self.positions(samples, count)):
                probe = self.make_probe(batch)
                parts.append(to_rows(probe, observe(probe)))
            self.readers = readers
            return joined(self.host.ranks.gather(parts))
        # Whole batches are loaded, so that they line up with those of the pass.
        for number, probe in enumerate(self.clean_probes(len(self.clean))):
            if probe.position[0] >= count:
                break
            if number == len(self._held) and (number + 1) * probe.inputs.values.nbytes <= HELD_BYTES:
                self._held.append(probe)
                for reader, limit in sorted(self.readers, key=lambda entry: -entry[1]):
                    if probe.position[0] < limit:
                        within(probe, limit).attribution(reader)
            probe = within(probe, count)
            parts.append(to_rows(probe, observe(probe)))
            self._known_outputs[int(probe.position[0])] = _mark(probe), probe.outputs
        return joined(self.host.ranks.gather(parts))


def within(probe: Probe, count: int) -> Probe:
    """The probe's samples that are among the first `count` of the seeded order."""
    return probe.head(int((probe.position < count).sum()))


def _mark(probe: Probe) -> Tensor:
    return probe.inputs.values.reshape(len(probe), -1).sum(1).nan_to_num()
