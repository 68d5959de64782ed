"""The faithfulness audit's figures and findings."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.findings.figures import above, below, dots, listed, place, samples, told, which
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Series, Shape

CURVES = {
    "deletion": ("removed", "A faithful order falls faster than the random one."),
    "insertion": ("put back", "A faithful order rises faster than the random one."),
}


def bounds(summary: Summary) -> tuple[float, float]:
    """The range of a curve, and so of the area under it."""
    return (0.0, 1.0) if summary.run.subject.reading.classifies else (-np.inf, 0.0)


def describe(summary: Summary, explainers: list[str], control: str) -> Iterable[Shape]:
    for name in explainers:
        yield from _findings(summary, name)
    classifies = summary.run.subject.reading.classifies
    y_label = "probability of the prediction" if classifies else "minus the change in output"
    for kind, (verb, caption) in CURVES.items():
        for split, rows in summary.shown.items():
            lines = [
                line
                for name in [*explainers, control]
                for line in _line(name, rows[f"_{name}/{kind}"], name == control, bounds(summary))
            ]
            if lines:
                yield Curve(
                    kind,
                    kind.capitalize(),
                    caption,
                    x_label=f"share of features {verb}",
                    y_label=y_label,
                    series=lines,
                    panel=split,
                )
    scores = [
        line
        for name in [*explainers, control]
        for line in dots(name, summary.across("saco", name), name == control)
    ]
    if scores:
        caption = "At 1, the more salient of two groups of features always matters more."
        yield Curve(
            "saco",
            "Salience against effect (SaCo)",
            caption,
            x_label="",
            y_label="SaCo",
            series=scores,
            levels={"chance": 0},
        )


def _line(name: str, curves: np.ndarray, control: bool, limits: tuple[float, float]) -> list[Series]:
    curves = curves[np.isfinite(curves).all(1)]
    if not len(curves):
        return []
    points = (intervals.around(step.mean(), step, *limits) for step in curves.T)
    y, low, high, _ = map(list, zip(*points, strict=True))
    return [Series(name, np.linspace(0, 1, len(y)).tolist(), y, low, high, control, name)]


def _findings(summary: Summary, name: str) -> Iterable[Finding]:
    clean, shifted = summary.get(CLEAN, "gain", name), summary.across("gain", name, clean=False)
    if clean is None:
        yield Finding(
            "warning", f"Faithfulness was not measured for {name}: its maps are constant or not finite."
        )
        return
    opening = f"On {place(CLEAN)}, {name} ranks features"
    if above(clean, 0):
        yield Finding("ok", f"{opening} better than a random order (gain {told(clean)}).")
    elif below(clean, 0):
        yield Finding("warning", f"{opening} worse than a random order (gain {told(clean)}).")
    else:
        yield Finding(
            "note",
            f"On {place(CLEAN)}, the order in which {name} ranks features cannot be told from a random one "
            f"(gain {told(clean)}, from {samples(clean.n)}).",
        )
    if fallen := [stat for stat in shifted if below(stat, clean)]:
        worst, splits = min(fallen, key=lambda stat: stat.value), [stat.split for stat in fallen]
        yield Finding(
            "warning",
            f"On {listed(splits)}, {name} is less faithful: its gain over a random order falls from "
            f"{told(clean)} to {told(worst)}{which(worst.split, splits)}.",
        )
