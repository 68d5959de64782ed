from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit
from lightning_xai.audits.sanity.checks import CHECKS, Check, stock
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Failed, Finding, Grid, Shape, Stat
from lightning_xai.engine.rows import stat
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.explainers.saliency import Gradient, Saliency
from lightning_xai.metrics import intervals

# The highest chance with which an explainer that misses a check as often as is tolerated is failed.
FALSE_FAILURES = 0.01


def fails(missed: int, judged: int, tolerated: float) -> bool:
    """Whether most samples miss a check, and more than bad luck would explain."""
    return 2 * missed > judged and stats.binom.sf(missed - 1, judged, tolerated) < FALSE_FAILURES


class SanityChecks(ExplainerAudit):
    """Whether each explainer keeps its method's promises and depends on the model's weights, on clean data.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> audit = xai.SanityChecks(["saliency", "random"], shifts={})
        >>> list(xai.evaluate(torch.nn.Linear(10, 3), [torch.randn(16, 10)], [audit]).failed())
        ['random']
    """

    prefix = "sanity"
    title = "Sanity checks"
    guide = (
        "Does each explainer do what its method promises on this model? "
        "If not, its other numbers mean little."
    )
    default_samples = 32
    headline = {"passed": "1 if the explainer failed none of its checks, else 0."}

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        run.shifts.clear()
        if any(isinstance(explainer, Saliency) for explainer in self.active):
            # The signs come from the backward pass that saliency makes anyway.
            run.share(Gradient())

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        scores = {}
        for explainer in self.active:
            for check in _checks(explainer):
                column = f"{explainer.name}/{check.name}"
                scores[column] = met = _met(check, probe, explainer)
                if check.needs_training and bool((met == 0).any()) and (reference := stock(probe, explainer)):
                    theirs = met if reference.key == explainer.key else _met(check, probe, reference)
                    scores[f"_{column}/excused"] = ((met == 0) & (theirs == 0)).float()
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        rows = summary.rows[CLEAN]
        known = np.isfinite(rows["_label"]) & rows["_finite"]
        answers = rows["_prediction"][known], rows["_label"][known]
        skilled = known.any() and summary.run.task.shows_skill(*answers)
        for explainer in self.active:
            name, faults, passed, unsettled = explainer.name, [], [], []
            for check in _checks(explainer):
                met = rows[column := f"{name}/{check.name}"]
                yield from stat(CLEAN, column, intervals.share(met))
                missed, judged = int((met == 0).sum()), int(np.isfinite(met).sum())
                excused = 0 if skilled else int(np.nansum(rows.get(f"_{column}/excused", 0) * (met == 0)))
                if fails(missed - excused, judged - excused, check.tolerated):
                    faults.append(f"{check.fault} ({missed} of {judged} samples)")
                elif fails(judged, judged, check.tolerated) and 2 * missed <= judged:
                    passed.append(check.name)
                else:
                    unsettled.append(check.name)
            yield Stat(CLEAN, name, "passed", float(not faults), n=int(rows["_finite"].sum()))
            yield from _verdict(name, faults, passed, unsettled)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        names = self.explainer_names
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
