"""The faithfulness audit's figures and findings."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.figures import by_split, dots
from lightning_xai.audits.sentences import above, below, fallen, samples, told, worst_of
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Series, Shape
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals

CURVES = {
    "deletion": ("removed", "A faithful order falls faster than the random one."),
    "insertion": ("put back", "A faithful order rises faster than the random one."),
}


def describe(summary: Summary, explainers: list[str], control: str) -> Iterable[Shape]:
    task, names = summary.run.task, [*explainers, control]
    for name in explainers:
        yield from _findings(summary, name)
    for kind, (verb, caption) in CURVES.items():
        for split, rows in summary.shown.items():
            lines = [
                one
                for n in names
                for one in _line(n, rows[f"_{n}/{kind}"], n == control, task.retained_range)
            ]
            if lines:
                x_label = f"share of features {verb}"
                yield Curve(kind, kind.capitalize(), caption, x_label, task.retained_name, lines, panel=split)
    series = [one for name in names for one in dots(name, summary.across("saco", name), name == control)]
    caption = "At 1, the more salient of two groups of features always matters more."
    yield from by_split("saco", "Salience against effect (SaCo)", caption, "SaCo", series, {"chance": 0})


def _line(name: str, curves: np.ndarray, control: bool, limits: tuple[float, float]) -> list[Series]:
    curves = curves[np.isfinite(curves).all(1)]
    if not len(curves):
        return []
    points = (intervals.around(step.mean(), step, *limits) for step in curves.T)
    y, low, high, _ = map(list, zip(*points, strict=True))
    return [Series(name, np.linspace(0, 1, len(y)).tolist(), y, low, high, control, name)]


def _findings(summary: Summary, name: str) -> Iterable[Finding]:
    if (clean := summary.get(CLEAN, "gain", name)) is None:
        yield Finding(
            "warning", f"Faithfulness was not measured for {name}: its maps are constant or not finite."
        )
        return
    opening = f"On clean data, {name} ranks features"
    if above(clean, 0):
        yield Finding("ok", f"{opening} better than a random order (gain {told(clean)}).")
    elif below(clean, 0):
        yield Finding("warning", f"{opening} worse than a random order (gain {told(clean)}).")
    else:
        yield Finding(
            "note",
            f"On clean data, the order in which {name} ranks features cannot be told from a random one "
            f"(gain {told(clean)}, from {samples(clean.n)}).",
        )
    if worst := worst_of(fallen(summary, "gain", name)):
        change = f"its gain over a random order falls from {told(clean)} to {worst.value}"
        yield Finding("warning", f"On {worst.splits}, {name} is less faithful: {change}.")
