"""The drift audit's figures and findings."""

from collections.abc import Iterable
from math import prod

from lightning_xai.audits.figures import by_split, column_shares, dots
from lightning_xai.audits.sentences import above, below, listed, place, told, which, worst_of
from lightning_xai.core.shapes import CLEAN, Finding, Shape
from lightning_xai.engine.ladder import FLOOR
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics.overlap import chance_iou


def describe(summary: Summary, explainers: list[str], fraction: float) -> Iterable[Shape]:
    modality = summary.run.modality
    entries = prod(modality.grid or modality.shape)
    levels = {"chance": chance_iou(entries, fraction)} if modality.shares_positions else {}
    for name in explainers:
        yield from _findings(summary, name, fraction)
        control = summary.get(CLEAN, "unpaired_iou", name)
        outcomes = {"all twins": "iou", "prediction held": "iou_held", "prediction flipped": "iou_flipped"}
        series = [one for label, stat in outcomes.items() for one in dots(label, summary.across(stat, name))]
        caption = "Higher is steadier." + " At the level of unrelated samples, nothing is left." * bool(
            control
        )
        marks = levels | ({"unrelated clean samples": control.value} if control else {})
        yield from by_split(
            "paired", "Overlap with the clean twin's map", caption, "IoU", series, marks, name, name
        )
        if series := dots("shifted", summary.across("unpaired_iou", name, clean=False)):
            series = dots("control", [control] if control else [], control=True) + series
            caption = "These samples have no twins, so only a gap from the control says anything about shift."
            title = "Overlap with unrelated clean maps"
            yield from by_split("unpaired", title, caption, "IoU", series, levels, name, name)
        yield from column_shares(summary, name)


def _findings(summary: Summary, name: str, fraction: float) -> Iterable[Finding]:
    control = summary.get(CLEAN, "unpaired_iou", name)
    counts = (summary.get(split, "degenerate", name) for split in summary.rows)
    lost = [stat for stat in counts if stat and stat.value > 0.05 * stat.n]
    # A map that the shift wipes out has not survived, though it is in no mean.
    wiped = any(stat.split != CLEAN and summary.shifts[stat.split].paired for stat in lost)
    if paired := [stat for stat in summary.across("iou", name) if stat.split != FLOOR]:
        conditions = (summary.get(split, "iou", name) for split in summary.ladder)
        worst = min([*paired, *filter(None, conditions)], key=lambda stat: stat.value)
        # An IoU of a third means that half of the top features are the same.
        moved = [stat.split for stat in dict.fromkeys([*paired, worst]) if below(stat, 1 / 3)]
        numbers = f"IoU {told(worst)}{which(worst.split, moved)}"
        if control:
            numbers += f"; unrelated samples give {control.value:.2f}"
        top = f"top {fraction:.0%} of {summary.run.modality.unit}"
        if moved:
            yield Finding(
                "warning", f"On {listed(moved)}, most of the {top} in {name} maps change ({numbers})."
            )
        elif control and above(control, 1 / 3) and not above(worst, control):
            yield Finding(
                "note",
                f"The {name} maps of twins are no more alike than those of unrelated samples ({numbers}).",
            )
        elif not wiped and all(above(stat, 1 / 3) for stat in (*paired, worst)):
            yield Finding(
                "ok", f"Most of the {top} in {name} maps survive every paired shift (lowest {numbers})."
            )
        else:
            yield Finding(
                "note",
                f"It is unclear whether most of the {top} in {name} maps survive the hardest shift "
                f"({numbers}).",
            )
    unpaired = summary.across("unpaired_iou", name, clean=False)
    differing = [stat for stat in unpaired if above(stat, control) or below(stat, control)]
    if control and (furthest := worst_of(differing, badness=lambda value: abs(value - control.value))):
        yield Finding(
            "note",
            f"On {furthest.splits}, {name} maps overlap with clean ones differently than clean ones do with "
            f"each other: IoU {furthest.value} against {told(control)}.",
        )
    if lost:
        worst = max(lost, key=lambda stat: stat.value / stat.n)
        yield Finding(
            "warning",
            f"On {place(worst.split)}, {worst.value:.0f} of {worst.n} samples were left out because their "
            f"{name} maps were constant or not finite.",
        )
