"""The fidelity audit's figures and findings. Fidelity is never shown without the performance gap."""

from collections.abc import Iterable

from lightning_xai.audits.findings.figures import above, below, dots, listed, place, told, which
from lightning_xai.engine.summary import Summary
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Shape

# Linearity within this distance of the clean split's counts as about unchanged.
UNCHANGED = 0.1
MIN_CEILING = 0.3


def describe(summary: Summary) -> Iterable[Shape]:
    classifies = summary.run.subject.reading.classifies
    gap, label = ("accuracy_gap", "accuracy") if classifies else ("rmse_gap", "RMSE")
    yield from _findings(summary, gap, label)
    ceiling = summary.get(CLEAN, "ceiling")
    title = "Fidelity beside the performance gap"
    caption = "A surrogate can track the model's outputs and still perform unlike it, so read both."
    if series := dots("linearity", summary.across("linearity")):
        levels = {"an exactly linear model": ceiling.value} if ceiling else {}
        yield Curve(
            "fidelity",
            title,
            caption,
            x_label="",
            y_label="linearity (R²)",
            series=series,
            panel="fidelity",
            levels=levels,
        )
    if series := dots("gap", summary.across(gap)):
        y_label = f"{label}: surrogate minus model"
        yield Curve(
            "fidelity",
            title,
            caption,
            x_label="",
            y_label=y_label,
            series=series,
            panel="performance gap",
            levels={"no gap": 0.0},
        )
    names = {"model": "model", "surrogate": "surrogate", "baseline": "linear fit to the labels"}
    stem = gap.removesuffix("gap")
    if series := [
        s for key, name in names.items() for s in dots(name, summary.across(stem + key), key == "baseline")
    ]:
        caption = "The linear fit to the labels shows what is possible without the model."
        yield Curve(
            "performance",
            "Model, surrogate and linear baseline",
            caption,
            x_label="",
            y_label=label,
            series=series,
        )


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
    shifted = summary.across("linearity", clean=False)
    for here in shifted:
        here_gap = summary.get(here.split, gap)
        reversed_ = (above(clean_gap, 0) and below(here_gap, 0)) or (
            below(clean_gap, 0) and above(here_gap, 0)
        )
        if clean_gap and here_gap and reversed_ and abs(here.value - clean.value) <= UNCHANGED:
            yield Finding(
                "warning",
                f"On {place(here.split)}, fidelity is about unchanged ({here.value:.2f} against "
                f"{clean.value:.2f}) while the {label} gap changes sign, from {told(clean_gap, '+.2f')} to "
                f"{told(here_gap, '+.2f')}. Equal fidelity does not mean that the surrogate behaves like the "
                "model there.",
            )
    # A surrogate that never mimicked the model has nothing to lose.
    if above(clean, 0) and (fallen := [stat for stat in shifted if below(stat, clean)]):
        worst = min(fallen, key=lambda stat: stat.value)
        worst_gap, splits = summary.get(worst.split, gap), [stat.split for stat in fallen]
        yield Finding(
            "warning",
            f"The surrogate mimics the model less well on {listed(splits)}: linearity is "
            f"{told(worst)}{which(worst.split, splits)}"
            + (
                f". Its {label} gap is {worst_gap.value:+.2f} there, {clean_gap.value:+.2f} on clean data."
                if worst_gap and clean_gap
                else "."
            ),
        )
