"""The early-warning audit's figures and findings. Its score is never shown without its cheaper rivals."""

from collections.abc import Iterable

from lightning_xai.audits.figures import above, below, dots, listed, told
from lightning_xai.engine.summary import Summary
from lightning_xai.reporting.shapes import CLEAN, Curve, Finding, Shape

LABELS = {
    "": "early warning",
    "_activations": "the same without gradients",
    "_input": "input statistics alone",
    "_msp": "maximum softmax",
}


def describe(summary: Summary, rate: float) -> Iterable[Shape]:
    yield from _findings(summary, rate)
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
            yield Curve(name, title, caption, "", y_label, series, levels=levels)


def _findings(summary: Summary, rate: float) -> Iterable[Finding]:
    clean = summary.get(CLEAN, "flagged")
    if clean is None:
        return
    yield Finding(
        "note",
        f"Of {clean.n:,} clean samples that the detector never saw it flags {told(clean, '.1%')}, "
        f"for a target of {rate:.1%}.",
    )
    tests = {split: test for split in summary.shifts if (test := summary.get(split, "alarm"))}
    alarms = [split for split, test in tests.items() if test.value]
    if alarms:
        yield Finding(
            "note",
            f"With no labels, {len(alarms)} of {len(tests)} shifted splits raise an alarm as a whole: "
            f"{listed(alarms)}.",
        )
    if quiet := [split for split in tests if split not in alarms]:
        yield Finding("note", f"No alarm is raised on {listed(quiet)}: these samples show no clear shift.")
    # Only where the model fails more than on clean data does a missed failure say anything about the shift.
    missed = [
        caught
        for split in tests
        if below(caught := summary.get(split, "caught"), 0.5) and caught and _fails_more(summary, split)
    ]
    if missed:
        worst = min(missed, key=lambda caught: caught.value)
        yield Finding(
            "warning",
            f"Most failures on {listed(caught.split for caught in missed)} go unflagged: the detector "
            f"catches as few as {told(worst, '.0%')}. Do not rely on single flags there.",
        )
    if beaten := [s for s in tests if above(summary.get(s, "auroc_msp"), summary.get(s, "auroc"))]:
        yield Finding("warning", f"The model's own confidence is the better detector on {listed(beaten)}.")


def _fails_more(summary: Summary, split: str) -> bool:
    def error_rate(name: str) -> float:
        wrong, right = (getattr(summary.get(name, stat), "n", 0) for stat in ("caught", "flagged_correct"))
        return wrong / max(wrong + right, 1)

    return error_rate(split) > error_rate(CLEAN) + 0.05
