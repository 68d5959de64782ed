"""The shifted splits of a pass, and their batches beside the clean ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from lightning_xai import checks
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.run import FIRST, Run, within
from lightning_xai.engine.sampling.samples import Batch, Samples
from lightning_xai.engine.setting import standardise
from lightning_xai.features.pixels import UNKNOWN
from lightning_xai.reporting.shapes import CLEAN
from lightning_xai.shifts import kinds
from lightning_xai.shifts.kinds import Computed, Loaded, PixelShift, Shift

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit

MAX_SHIFTS = 500


def check_shifts(shifts: Mapping[str, Any]) -> dict[str, Shift]:
    """Named shifts, with a bare loader as one of unknown kind."""
    if not isinstance(shifts, Mapping):
        raise TypeError(
            '`shifts` must map names to shifts, such as `{"noise": Corruption("gaussian_noise", 3)}`.'
        )
    if len(shifts) > MAX_SHIFTS:
        raise ValueError(f"There are {len(shifts):,} shifts, and the limit is {MAX_SHIFTS}.")
    if CLEAN in shifts:
        raise ValueError(f"{CLEAN!r} is the name of the clean split. Give the shift another.")
    for name, shift in shifts.items():
        checks.key_part("a shift", name)
        if callable(shift) and not isinstance(shift, Shift):
            raise TypeError(f"The shift {name!r} is a function. Wrap it: `Transform(fn)`.")
        if isinstance(shift, Shift) and not isinstance(shift, Computed | Loaded):
            raise TypeError(f"The shift {name!r} must derive from `PixelShift`, or be one of the five kinds.")
        if not isinstance(shift, Shift):
            kinds.check_loader(f"The shift {name!r} is not one of the kinds of shift, so it", shift)
    return {name: shift if isinstance(shift, Shift) else Loaded(shift) for name, shift in shifts.items()}


def default_shifts(run: Run) -> dict[str, Shift]:
    if not run.sample.is_image:
        run.note("No shifts were given, so only the clean data is audited. Add `shifts={...}`.")
    elif run.known_normalisation is None:
        run.note(f"The default corruptions were left out. {UNKNOWN}")
    else:
        return kinds.default_corruptions()
    return {}


@dataclass
class Split:
    """One shift, and the audits that observe it."""

    name: str
    shift: Shift
    audits: list["Audit"] = field(default_factory=list)
    samples: Samples | None = None
    count: int = 0

    def open(self, run: Run, count: int) -> None:
        """Check the first samples now, so that a mistake does not wait for the end of an epoch."""
        self.count = count
        if isinstance(self.shift, PixelShift) and not run.sample.is_image:
            raise ValueError(f"The shift {self.name!r} needs images. For other inputs use `Transform(fn)`.")
        if type(self.shift) is Loaded:
            run.note(
                f"The labels of {self.name!r} are not used. Declare its kind as `Paired(loader)`, "
                "`Unpaired(loader)` or `Novel(loader)` in `shifts` to get accuracy and ECE."
            )
        if isinstance(self.shift, Loaded):
            self.samples = run.open(
                self.shift.loader, self.name, max(count, FIRST), like_clean=self.shift.paired
            )
            counted = not (run.rehearsal and (self.samples.cut_short or run.clean.cut_short))
            if self.shift.paired and counted and self.samples.total != run.clean.total:
                raise self._misaligned(
                    f"it has {self.samples.total:,} samples and the clean one {run.clean.total:,}"
                )
            if run.rehearsal and not counted:
                return
        if run.rehearsal:
            clean = run.make_probe(run.first)
            batch = None if self.samples is None else self.samples.first(FIRST)
            probe = self.probe(run, clean if batch else clean.head(2), batch)
            run.subject.outputs(probe.inputs[:1])

    def _misaligned(self, reason: str) -> ValueError:
        return ValueError(
            f"The paired loader {self.name!r} and the clean loader do not line up: {reason}. Give a twin of "
            "each clean sample in the same order, or declare it as `Unpaired(loader)`."
        )

    def probe(self, run: Run, clean: Probe | None, batch: Batch | None) -> Probe:
        if not self.shift.paired:
            assert batch is not None
            return run.make_probe(batch, self.name, self.shift, clean)
        assert clean is not None
        if batch is None:
            assert isinstance(self.shift, Computed)
            inputs = standardise(self.shift.twin(clean), run.model, run.host.device)
        else:
            inputs = batch.inputs
            labels = run.make_probe(batch, self.name, self.shift).labels
            same = (
                labels is None
                or clean.labels is None
                or torch.allclose(labels.double(), clean.labels.double(), equal_nan=True)
            )
            if not same:
                raise self._misaligned("their labels differ")
        return Probe(run, inputs, clean.index, clean.position, clean.labels, self.name, self.shift, clean)


def probes(run: Run, splits: list[Split], count: int) -> Iterator[tuple[Split | None, Probe]]:
    """Batches are the outer loop and shifts the inner: one clean map serves every twin and is dropped."""
    loaded = [split for split in splits if split.samples is not None]
    feeds = {
        id(split): split.samples.batches(run.positions(split.samples, split.count), len(loaded))
        for split in splits
        if split.samples is not None
    }
    cleans = run.clean_probes(count)
    while True:
        clean, busy = next(cleans, None), False
        if clean is not None:
            yield None, (clean := within(clean, count))
        for split in splits:
            twin = (
                within(clean, split.count) if clean is not None and clean.position[0] < split.count else None
            )
            batch = next(feeds[id(split)], None) if split.samples is not None else None
            if batch is not None or (split.samples is None and twin is not None):
                busy = True
                yield split, split.probe(run, twin, batch)
        if clean is None and not busy:
            return
