"""The faithfulness audit's figures and findings."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.figures import above, below, dots, listed, place, told
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Series, Shape

CURVES = {
    "deletion": ("removed", "A faithful order falls faster than the random one."),
    "insertion": ("put back", "A faithful order rises faster than the random one."),
}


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
                for line in _line(name, rows[f"_{name}/{kind}"], name == control)
            ]
            if lines:
                yield Curve(
                    kind, kind.capitalize(), caption, f"share of features {verb}", y_label, lines, split
                )
    scores = [
        line
        for name in [*explainers, control]
        for line in dots(name, summary.across("saco", name), name == control)
    ]
    if scores:
        caption = "At 1, the more salient of two groups of features always matters more."
        yield Curve(
            "saco", "Salience against effect (SaCo)", caption, "", "SaCo", scores, levels={"chance": 0}
        )


def _line(name: str, curves: np.ndarray, control: bool) -> list[Series]:
    curves = curves[np.isfinite(curves).all(1)]
    if not len(curves):
        return []
    y, low, high, _ = map(list, zip(*(intervals.around(step.mean(), step) for step in curves.T), strict=True))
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
            f"{opening} no better than a random order, "
            f"as far as {clean.n} samples show (gain {told(clean)}).",
        )
    if fallen := [stat for stat in shifted if below(stat, clean)]:
        worst = min(fallen, key=lambda stat: stat.value)
        yield Finding(
            "warning",
            f"On {listed(stat.split for stat in fallen)}, {name} is less faithful: "
            "its gain over a random order "
            f"falls from {told(clean)} to {told(worst)} on {worst.split}.",
        )
