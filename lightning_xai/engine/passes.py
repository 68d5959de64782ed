"""One pass over the data that serves several audits."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pandas as pd

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Section, Stat
from lightning_xai.core.shift import Shift
from lightning_xai.core.trace import shares_pass
from lightning_xai.engine import ladder
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.engine.examples import Examples, merged
from lightning_xai.engine.rows import Rows, joined, long_form, to_rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.source import ProbeSource
from lightning_xai.engine.splits import Split, probes
from lightning_xai.engine.summary import Summary
from lightning_xai.shifts.pixel import Corruption


@dataclass(eq=False)
class Job:
    """An audit in a pass, with what it has observed on this rank."""

    audit: BaseAudit
    run: Run
    examples: Examples
    rows: defaultdict[str, list[Rows]] = field(default_factory=lambda: defaultdict(list))


class Pass:
    def __init__(self, source: ProbeSource) -> None:
        self.source = source
        # How many samples each job takes of each split. The clean split is under None.
        self.limits: dict[Split | None, dict[Job, int]] = {None: {}}
        # For each paired split, whether any twin has differed from its clean sample.
        self._changed: dict[str, bool] = {}

    def admit(self, audit: BaseAudit, shifts: Mapping[str, Shift] | None, count: int) -> None:
        source, modality = self.source, self.source.subject.modality
        if shifts is None:
            defaults = modality.default_shifts(source.note).items()
            shifts = {name: Corruption(one) if isinstance(one, str) else one for name, one in defaults}
        run = Run(source, count, ladder.with_floor(shifts, modality.normalisation is not None))
        try:
            audit.prepare(run)
        except NotApplicable as error:
            if not audit.optional:
                raise
            source.note(f"{type(audit).__name__} was left out. {error}")
            return
        source.shared += [(explainer, count) for explainer in audit.active if shares_pass(explainer)]
        # One example of each corruption is enough.
        quota = {name: int(severity == 3) for name, (_, severity) in ladder.rungs(shifts).items()}
        self.limits[None][job := Job(audit, run, Examples(quota))] = count
        for name, shift in run.shifts.items():
            same = (split for split in self.limits if split and (split.name, split.shift) == (name, shift))
            known = (split for split in same if split.shift.describe() == shift.describe())
            self.limits.setdefault(next(known, Split(name, shift)), {})[job] = (
                run.twins if shift.paired else count
            )

    def open(self) -> None:
        if not self.limits[None]:
            raise NotApplicable(" ".join(self.source.notes))
        for split in filter(None, self.limits):
            split.open(self.source, max(self.limits[split].values()))

    def rehearse(self) -> None:
        """Try every audit on a sample or two, so that what cannot work fails before any training."""
        probe = self.source.make_probe(self.source.first).head(2)
        for job in self.limits[None]:
            # Of an audit with explainers, only those are tried: its `observe` is too slow for a trial.
            for explainer in job.audit.active:
                probe.head(1).attribution(explainer)
            if not job.audit.active:
                job.audit.observe(probe)

    def complete(self) -> tuple[list[Section], list[pd.DataFrame]]:
        jobs = list(self.limits[None])
        for job in jobs:
            job.audit.fit(job.run)
        self._observe()
        own = [(job.rows, job.examples) for job in jobs]
        changes, ranks = zip(*self.source.runtime.ranks.gather((self._changed, own)), strict=True)
        for name in dict.fromkeys(chain(*changes)):
            if not any(changed.get(name) for changed in changes):
                self.source.note(f"The shift {name!r} changed no sample, so its results are the clean ones.")
        for note in self.source.subject.notes:
            self.source.note(note)
        sections, frames, shown = [], {}, list[Any]()
        # The largest audit first, so that a figure which several can draw comes from the most samples.
        for job, *parts in sorted(zip(jobs, *ranks, strict=True), key=lambda entry: -entry[0].run.count):
            rows = {name: joined(own[name] for own, _ in parts) for name in (CLEAN, *job.run.shifts)}
            sections.append(section := _section(job.audit, Summary(job.run, rows, shown)))
            section.examples[:0] = merged([examples for _, examples in parts])
            frames[job] = long_form(job.audit.name, rows)
        return sections, [frame for job in jobs for frame in frames[job]]

    def _observe(self) -> None:
        source, splits = self.source, list(filter(None, self.limits))
        # Each audit of each split counts alike in the bar, since those with few samples are the slow ones.
        work = sum(
            sum(map(len, source.positions((split and split.samples) or source.clean, limit))) / limit
            for split, limits in self.limits.items()
            for limit in limits.values()
        )
        with source.runtime.progress() as advance:
            for split, probe in probes(source, splits, max(self.limits[None].values())):
                limits = self.limits[split]
                due = {job: probe.within(limit) for job, limit in limits.items() if probe.position[0] < limit}
                if probe.paired and probe.clean and not self._changed.get(probe.split):
                    self._changed[probe.split] = not probe.inputs.equals(probe.clean.inputs)
                _trace(due)
                for job, part in due.items():
                    job.rows[probe.split].append(to_rows(part, job.audit.observe(part)))
                    job.examples.collect(part)
                    advance(len(part) / limits[job] / work)


def _trace(due: Mapping[Job, Probe]) -> None:
    """Take the gradients first, for the most samples first: their forward pass also gives the outputs."""
    for job, probe in sorted(due.items(), key=lambda item: (not item[0].audit.follows_twin, -len(item[1]))):
        for explainer in filter(shares_pass, job.audit.active):
            probe.attribution(explainer, probe.clean_target if job.audit.follows_twin else None)


def _section(audit: BaseAudit, summary: Summary) -> Section:
    run, shapes = summary.run, list(audit.summarise(summary))
    stats = [shape for shape in shapes if isinstance(shape, Stat) and math.isfinite(shape.value)]
    headline = dict(audit.headline or {stat.stat: "" for stat in stats})
    settings = {
        **audit.settings(),
        "max_samples": run.count,
        "seed": run.seed,
        "precision": run.subject.precision.name,
        "shifts": {name: shift.describe() for name, shift in run.shifts.items()},
    }
    section = Section(audit.name, audit.title or type(audit).__name__, audit.guide, headline, settings)
    laddered = ladder.summarise(stats, summary.ladder, section.title, headline, audit.over_ladder)
    others = [shape for shape in shapes if not isinstance(shape, Stat)]
    for shape in [*laddered, *others, *summary.non_finite()]:
        section.add(shape)
    summary.stats = {(stat.split, stat.explainer, stat.stat): stat for stat in section.stats}
    for shape in audit.describe(summary):
        section.add(shape)
    return section
