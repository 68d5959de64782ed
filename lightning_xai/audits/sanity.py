from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, stat
from lightning_xai.audits.sanity_checks import CHECKS, Check, stock
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.saliency import Gradient, Saliency
from lightning_xai.metrics import intervals
from lightning_xai.reporting.shapes import CLEAN, Failed, Finding, Grid, Shape, Stat
from lightning_xai.shifts.kinds import Shift

# The highest chance with which an explainer that misses a check as often as is tolerated is failed.
FALSE_FAILURES = 0.01


def fails(missed: int, judged: int, tolerated: float) -> bool:
    """Whether most samples miss a check, and more than bad luck would explain."""
    return 2 * missed > judged and stats.binom.sf(missed - 1, judged, tolerated) < FALSE_FAILURES


class SanityChecks(ExplainerAudit):
    """Whether each explainer keeps its method's promises and depends on the model's weights, on clean data.

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
    """

    prefix = "sanity"
    title = "Sanity checks"
    guide = (
        "Does each explainer do what its method promises on this model? "
        "If not, its other numbers mean little."
    )
    default_samples = 32

    @property
    def headline(self) -> Mapping[str, str]:
        return {"passed": "1 if the explainer failed none of its checks, else 0."}

    def observes(self, run: Run, split: str, shift: Shift) -> bool:
        return False

    def fit(self, run: Run, count: int) -> None:
        if any(isinstance(explainer, Saliency) for explainer in self.active):
            # The signs come from the backward pass that saliency makes anyway.
            run.readers.append((Gradient(), count))

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        scores = {}
        for explainer in self.active:
            for check in _checks(explainer):
                column = f"{explainer.name}/{check.name}"
                scores[column] = met = _met(check, probe, explainer)
                reference = (
                    stock(probe, explainer) if check.needs_training and bool((met == 0).any()) else None
                )
                if reference is not None:
                    theirs = met if reference.key == explainer.key else _met(check, probe, reference)
                    scores[f"_{column}/excused"] = ((met == 0) & (theirs == 0)).float()
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        rows = summary.rows[CLEAN]
        untrained = _shows_no_skill(rows, summary.run.subject.reading.classifies)
        for explainer in self.active:
            name, faults, passed, unsettled = explainer.name, [], [], []
            for check in _checks(explainer):
                met = rows[column := f"{name}/{check.name}"]
                yield from stat(CLEAN, column, intervals.share(met))
                missed, judged = int((met == 0).sum()), int(np.isfinite(met).sum())
                excused = int(np.nansum(rows.get(f"_{column}/excused", 0) * (met == 0))) if untrained else 0
                if fails(missed - excused, judged - excused, check.tolerated):
                    faults.append(f"{check.fault} ({missed} of {judged} samples)")
                elif fails(judged, judged, check.tolerated) and 2 * missed <= judged:
                    passed.append(check.name)
                else:
                    unsettled.append(check.name)
            yield Stat(CLEAN, name, "passed", float(not faults), n=int(rows["_finite"].sum()))
            yield from _verdict(name, faults, passed, unsettled)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = [explainer.name for explainer in self.active]
        cells = {check.name: [summary.get(CLEAN, check.name, name) for name in names] for check in CHECKS}
        shown = {check: [s.value if s else None for s in row] for check, row in cells.items() if any(row)}
        if shown:
            caption = (
                "The share of samples that meet each check. "
                "An explainer fails where it is clearly under half."
            )
            yield Grid("checks", "Checks met", caption, list(shown.values()), rows=list(shown), columns=names)


def _checks(explainer: Explainer) -> list[Check]:
    return [check for check in CHECKS if check.applies(explainer)]


def _met(check: Check, probe: Probe, explainer: Explainer) -> Tensor:
    measured = check.measure(probe, explainer)
    return torch.where(measured.isnan(), torch.nan, (measured >= check.least).float())


def _shows_no_skill(rows: Rows, classifies: bool) -> bool:
    """Whether the labels give no sign that the model has learnt anything."""
    known = np.isfinite(rows["_label"]) & rows["_finite"]
    labels, predictions = rows["_label"][known], rows["_prediction"][known]
    if not known.any():
        return True
    if not classifies:
        return bool(np.square(predictions - labels).mean() >= labels.var())
    # How often predictions drawn without a look at the input would be right.
    chance = sum((labels == one).mean() * (predictions == one).mean() for one in np.unique(predictions))
    return bool(stats.binom.sf((labels == predictions).sum() - 1, len(labels), chance) > FALSE_FAILURES)


def _verdict(name: str, faults: list[str], passed: list[str], unsettled: list[str]) -> Iterable[Shape]:
    for fault in faults:
        yield Failed(name, fault)
    if faults:
        yield Finding(
            "warning", f"Do not rely on {name}, which failed its sanity checks: {'; '.join(faults)}."
        )
    elif unsettled:
        yield Finding(
            "note",
            f"No sanity check failed for {name}, but these could not be settled: {', '.join(unsettled)}. "
            "The usual cause is too few samples, or a model that shows no skill on the labels.",
        )
    else:
        yield Finding("ok", f"Every sanity check holds for {name}: {', '.join(passed)}.")
