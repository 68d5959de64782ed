"""The early-warning audit's figures and findings. Its score is never shown without its cheaper rivals."""

from collections.abc import Iterable

import numpy as np

from lightning_xai.audits.findings.figures import above, below, dots, listed, told, which
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics.scorer import SCORE
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Series, Shape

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
    figures = (
        (
            "auroc",
            "Telling shifted samples from clean ones",
            "Explanations add only what lies between the warning and the same detector without gradients.",
            "AUROC",
            {"chance": 0.5},
        ),
        (
            "caught",
            "Failures caught",
            "The share of wrong predictions that each score flags, all at one false-alarm rate.",
            "share of failures flagged",
            {"false-alarm rate": rate},
        ),
    )
    for name, title, caption, y_label, levels in figures:
        series = [
            line
            for suffix, label in LABELS.items()
            for line in dots(label, summary.across(name + suffix), suffix == "_msp")
        ]
        if series:
            yield Curve(name, title, caption, x_label="", y_label=y_label, series=series, levels=levels)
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
    # Only where the model fails more than on clean data does a missed failure say anything about the shift.
    missed = [
        caught
        for split in tests
        if below(caught := summary.get(split, "caught"), 0.5) and caught and _fails_more(summary, split)
    ]
    if missed and can_flag:
        worst, splits = min(missed, key=lambda caught: caught.value), [caught.split for caught in missed]
        yield Finding(
            "warning",
            f"Most failures on {listed(splits)} go unflagged: the detector catches only "
            f"{told(worst, '.0%')}{which(worst.split, splits)}. Do not rely on single flags there.",
        )
    if beaten := [s for s in tests if above(summary.get(s, "auroc_msp"), summary.get(s, "auroc"))]:
        yield Finding("warning", f"The model's own confidence is the better detector on {listed(beaten)}.")


def _fails_more(summary: Summary, split: str) -> bool:
    def error_rate(name: str) -> float:
        wrong, right = (getattr(summary.get(name, stat), "n", 0) for stat in ("caught", "flagged_correct"))
        return wrong / max(wrong + right, 1)

    return error_rate(split) > error_rate(CLEAN) + 0.05
