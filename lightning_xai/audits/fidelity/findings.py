"""The fidelity audit's figures and findings. Fidelity is never shown without the performance gap."""

from collections.abc import Iterable
from itertools import permutations

import numpy as np

from lightning_xai.audits.fidelity.ridge import linearity_terms
from lightning_xai.audits.figures import by_split, dots
from lightning_xai.audits.sentences import above, below, fallen, place, told, worst_of
from lightning_xai.core.shapes import CLEAN, Finding, Shape
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.summary import Summary

# Linearity within this distance of the clean split's counts as about unchanged.
UNCHANGED = 0.1
MIN_CEILING = 0.3


def describe(summary: Summary) -> Iterable[Shape]:
    metric, ceiling = summary.run.task.metric, summary.get(CLEAN, "ceiling")
    gap, title = f"{metric.name}_gap", "Fidelity beside the performance gap"
    yield from _findings(summary, gap, metric.label)
    caption = "A surrogate can track the model's outputs and still perform unlike it, so read both."
    series = dots("linearity", summary.across("linearity"))
    levels = {"an exactly linear model": ceiling.value} if ceiling else {}
    yield from by_split("fidelity", title, caption, "linearity (R²)", series, levels, "fidelity")
    series, y_label = dots("gap", summary.across(gap)), f"{metric.label}: surrogate minus model"
    yield from by_split("fidelity", title, caption, y_label, series, {"no gap": 0.0}, "performance gap")
    series = []
    for key, name in {
        "model": "model",
        "surrogate": "surrogate",
        "baseline": "linear fit to the labels",
    }.items():
        series += dots(name, summary.across(f"{metric.name}_{key}"), control=key == "baseline")
    caption = "The linear fit to the labels shows what is possible without the model."
    yield from by_split("performance", "Model, surrogate and linear baseline", caption, metric.label, series)


def _terms(rows: Rows) -> np.ndarray:
    terms, finite = np.full(len(rows["_finite"]), np.nan), rows["_finite"]
    terms[finite] = linearity_terms(rows["_truth"][finite], rows["squared_error"][finite])
    return terms


def _findings(summary: Summary, gap: str, label: str) -> Iterable[Finding]:
    clean, clean_gap, ceiling = (summary.get(CLEAN, name) for name in ("linearity", gap, "ceiling"))
    if clean is None:
        return
    if below(ceiling, MIN_CEILING):
        yield Finding(
            "note",
            f"{clean.n} samples are too few to judge linearity on these inputs: even an exactly linear model "
            f"would read under {MIN_CEILING}. Raise `max_samples`, or give more data as `fit_on`.",
        )
        return
    yield Finding(
        "note",
        f"On clean data a linear surrogate reaches a linearity of {told(clean)}"
        + (f", where an exactly linear model would read {told(ceiling)}" if ceiling else "")
        + (f"; its {label} differs from the model's by {told(clean_gap, '+.2f')}." if clean_gap else "."),
    )
    for here in summary.across("linearity", clean=False):
        here_gap = summary.get(here.split, gap)
        reversed_ = any(above(a, 0) and below(b, 0) for a, b in permutations((clean_gap, here_gap)))
        if clean_gap and here_gap and reversed_ and abs(here.value - clean.value) <= UNCHANGED:
            yield Finding(
                "warning",
                f"On {place(here.split)}, fidelity is about unchanged ({here.value:.2f} against "
                f"{clean.value:.2f}) while the {label} gap changes sign, from {told(clean_gap, '+.2f')} to "
                f"{told(here_gap, '+.2f')}. Equal fidelity does not mean that the surrogate behaves like the "
                "model there.",
            )
    # A surrogate that never mimicked the model has nothing to lose.
    if above(clean, 0) and (worst := worst_of(fallen(summary, "linearity", terms=_terms))):
        text = f"The surrogate mimics the model less well on {worst.splits}: linearity is {worst.value}."
        if clean_gap and (there := summary.get(worst.stat.split, gap)):
            text += f" Its {label} gap is {there.value:+.2f} there, {clean_gap.value:+.2f} on clean data."
        yield Finding("warning", text)
