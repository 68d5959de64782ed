"""The early-warning audit's figures and findings. Its score is never shown without its cheaper rivals."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.figures import by_split, dots
from lightning_xai.audits.sentences import above, below, listed, told, worst_of
from lightning_xai.audits.warning.scorer import SCORE
from lightning_xai.core.shapes import CLEAN, Curve, Finding, Series, Shape
from lightning_xai.engine.summary import Summary

LABELS = {
    "": "early warning",
    "_activations": "the same without gradients",
    "_input": "input statistics alone",
    "_msp": "maximum softmax",
}
# Denser near zero, where a detector is used.
FALSE_ALARM_RATES = (np.linspace(0, 1, 41) ** 2).round(6)


def describe(summary: Summary, rate: float, can_flag: bool) -> Iterable[Shape]:
    yield from _findings(summary, rate, can_flag)

    def series(name: str) -> list[Series]:
        stats = {label: summary.across(name + suffix) for suffix, label in LABELS.items()}
        return [one for label, own in stats.items() for one in dots(label, own, label == LABELS["_msp"])]

    title = "Telling shifted samples from clean ones"
    caption = "Explanations add only what lies between the warning and the same detector without gradients."
    yield from by_split("auroc", title, caption, "AUROC", series("auroc"), {"chance": 0.5})
    caption = "The share of wrong predictions that each score flags, all at one false-alarm rate."
    y_label, levels = "share of failures flagged", {"false-alarm rate": rate}
    yield from by_split("caught", "Failures caught", caption, y_label, series("caught"), levels)
    for split in summary.shown:
        if summary.get(split, "auroc"):
            yield _roc(summary, split)


def _roc(summary: Summary, split: str) -> Curve:
    series = []
    for suffix, label in LABELS.items():
        if summary.get(split, f"auroc{suffix}"):
            clean, shifted = (summary.rows[one][suffix or SCORE] for one in (CLEAN, split))
            clean, shifted = np.sort(clean[np.isfinite(clean)]), shifted[np.isfinite(shifted)]
            # A sample is flagged once the threshold lets through the clean ones that score as high.
            cost = (len(clean) - np.searchsorted(clean, shifted)) / len(clean)
            flagged = (cost <= FALSE_ALARM_RATES[:, None]).mean(1)
            series.append(
                Series(label, FALSE_ALARM_RATES.tolist(), flagged.tolist(), control=suffix == "_msp")
            )
    return Curve(
        key="roc",
        title="Shifted samples flagged at each false-alarm rate (ROC)",
        caption="The nearer to the top left corner, the better.",
        x_label="share of clean samples flagged",
        y_label="share of shifted samples flagged",
        series=[*series, Series("chance", [0.0, 1.0], [0.0, 1.0], control=True)],
        panel=split,
    )


def _findings(summary: Summary, rate: float, can_flag: bool) -> Iterable[Finding]:
    clean = summary.get(CLEAN, "flagged")
    if clean is None:
        return
    yield Finding(
        "note",
        f"Of {clean.n:,} clean samples that the detector never saw it flags {told(clean, '.1%')}, "
        f"for a target of {rate:.1%}."
        if can_flag
        else f"The clean samples are too few to flag any single sample at a false-alarm rate of {rate:.1%}.",
    )
    tests = {split: test for split in summary.shifts if (test := summary.get(split, "alarm"))}
    alarms = [split for split, test in tests.items() if test.value]
    if alarms:
        yield Finding(
            "note",
            f"With no labels, an alarm is raised on {listed(alarms)}"
            + (f" ({len(alarms)} of {len(tests)})." if len(tests) > 1 else "."),
        )
    if quiet := [split for split in tests if split not in alarms]:
        yield Finding("note", f"No alarm is raised on {listed(quiet)}: these samples show no clear shift.")
    # A missed failure says something about the shift only where the model fails more than on clean data.
    shares = (summary.get(split, "caught") for split in tests if _fails_more(summary, split))
    missed = [caught for caught in shares if caught and below(caught, 0.5)]
    if can_flag and (worst := worst_of(missed, ".0%")):
        yield Finding(
            "warning",
            f"Most failures on {worst.splits} go unflagged: the detector catches only {worst.value}. "
            "Do not rely on single flags there.",
        )
    if beaten := [s for s in tests if above(summary.get(s, "auroc_msp"), summary.get(s, "auroc"))]:
        yield Finding("warning", f"The model's own confidence is the better detector on {listed(beaten)}.")


def _fails_more(summary: Summary, split: str) -> bool:
    def error_rate(name: str) -> float:
        wrong, right = (getattr(summary.get(name, stat), "n", 0) for stat in ("caught", "flagged_correct"))
        return wrong / max(wrong + right, 1)

    return error_rate(split) > error_rate(CLEAN) + 0.05
