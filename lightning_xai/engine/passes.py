"""One pass over the data that serves several audits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from lightning_xai.checks import NotApplicable
from lightning_xai.engine import ladder
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows, joined, long_form, to_rows
from lightning_xai.engine.run import Run, within
from lightning_xai.engine.sampling.splits import Split, default_shifts, probes
from lightning_xai.engine.summary import section
from lightning_xai.explainers.trace import shares_pass
from lightning_xai.reporting.shapes import CLEAN, Section
from lightning_xai.shifts.kinds import Shift

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit


@dataclass
class Job:
    """An audit with the shifts and the sample count that it has in this pass."""

    audit: "Audit"
    shifts: Mapping[str, Shift] | None
    count: int


class Pass:
    def __init__(self, run: Run, jobs: Sequence[Job]) -> None:
        self.run = run
        self.counts: dict[Audit, int] = {}
        self.shifts: dict[Audit, dict[str, Shift]] = {}
        self.splits: list[Split] = []
        for job in jobs:
            self._admit(job)
        if not self.counts:
            raise NotApplicable(" ".join(run.notes))
        for split in self.splits:
            split.open(run, max(self._limits(split).values()))

    def _admit(self, job: Job) -> None:
        audit, run = job.audit, self.run
        try:
            audit.prepare(run)
        except NotApplicable as error:
            if not audit.optional:
                raise
            run.note(f"{type(audit).__name__} was left out. {error}")
            return
        shifts = default_shifts(run) if job.shifts is None else job.shifts
        shifts = ladder.with_floor(shifts, bool(ladder.rungs(shifts)) and run.known_normalisation is not None)
        self.counts[audit] = job.count
        self.shifts[audit] = {
            name: shift for name, shift in shifts.items() if audit.observes(run, name, shift)
        }
        run.readers += [(reader, job.count) for reader in audit.active if shares_pass(reader)]
        # One example of each corruption is enough.
        run.gallery.quota |= {name: int(level == 3) for name, (_, level) in ladder.rungs(shifts).items()}
        for name, shift in self.shifts[audit].items():
            split = next((s for s in self.splits if s.name == name and s.shift == shift), None)
            if split is None:
                self.splits.append(split := Split(name, shift))
            split.audits.append(audit)

    def _limits(self, split: Split | None) -> dict["Audit", int]:
        """The audits that observe a split, or the clean one, and how many of its samples each takes."""
        if split is None:
            return self.counts
        counts = {audit: self.counts[audit] for audit in split.audits}
        return {a: a.twin_count(self.run, n) for a, n in counts.items()} if split.shift.paired else counts

    def rehearse(self) -> None:
        """Try every audit on two samples, so that what cannot work fails before any training."""
        probe = self.run.make_probe(self.run.first).head(2)
        for audit in self.counts:
            audit.rehearse(probe)

    def complete(self) -> tuple[list[Section], list[pd.DataFrame]]:
        run = self.run
        for audit, count in self.counts.items():
            audit.fit(run, count)
        gathered = run.host.ranks.gather((self._observe(), dict(run.gallery.kept)))
        sections, frames = {}, {}
        # A figure that several audits can draw goes to the first, so to the one with most samples.
        for audit, count in sorted(self.counts.items(), key=lambda item: -item[1]):
            names = [CLEAN, *self.shifts[audit]]
            rows = {
                name: joined(parts.get((audit.name, name), []) for parts, _ in gathered) for name in names
            }
            examples = run.gallery.merged(audit.name, [kept for _, kept in gathered])
            sections[audit] = section(audit, run, rows, self.shifts[audit], count, examples)
            frames[audit] = long_form(audit.name, rows)
        return [sections[a] for a in self.counts], [frame for a in self.counts for frame in frames[a]]

    def _observe(self) -> dict[tuple[str, str], list[Rows]]:
        run, count = self.run, max(self.counts.values())
        parts: defaultdict[tuple[str, str], list[Rows]] = defaultdict(list)
        work = self._work()
        with run.host.progress() as advance:
            for split, probe in probes(run, self.splits, count):
                limits = self._limits(split)
                due = {a: within(probe, limit) for a, limit in limits.items() if probe.position[0] < limit}
                self._trace(due)
                for audit, part in due.items():
                    parts[audit.name, probe.split].append(to_rows(part, audit.observe(part)))
                    advance(len(part) / limits[audit] / work)
        return dict(parts)

    @staticmethod
    def _trace(due: Mapping["Audit", Probe]) -> None:
        """Gradients first, the widest first: their forward pass gives the outputs for nothing."""
        for audit, probe in sorted(due.items(), key=lambda item: (not item[0].follows_twin, -len(item[1]))):
            for explainer in audit.active:
                if shares_pass(explainer):
                    probe.attribution(explainer, audit.target(probe))

    def _work(self) -> float:
        """Each audit of each split counts alike, since those with few samples are the slow ones."""
        total = 0.0
        for split in (None, *self.splits):
            for limit in self._limits(split).values():
                mine = self.run.positions((split and split.samples) or self.run.clean, limit)
                total += sum(map(len, mine)) / limit
        return total
