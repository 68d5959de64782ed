"""The drift audit's examples, figures and findings."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lightning_xai.audits.findings import causes
from lightning_xai.audits.findings.figures import above, below, dots, listed, place, told, which
from lightning_xai.audits.findings.views import sample_facts, sample_views
from lightning_xai.engine.ladder import FLOOR
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.summary import Summary
from lightning_xai.features.columns import Columns
from lightning_xai.metrics.overlap import chance_iou
from lightning_xai.reporting.shapes import CLEAN, Curve, Example, Finding, Grid, Shape

MAX_NAMED_COLUMNS = 256
COLUMNS_SHOWN = 15
# Fewer samples than this give no standard error to speak of.
MIN_COLUMN_SAMPLES = 8


def offer_examples(
    audit: str,
    probe: Probe,
    maps: dict[str, Tensor],
    clean_maps: dict[str, Tensor],
    scores: Mapping[str, Tensor],
) -> None:
    """The first samples of each split, and its worst: those that drift most, or else its surest mistakes."""
    run: Any = probe.run
    ious = {name: scores[f"{name}/iou"].cpu().numpy() for name in clean_maps}

    def build(group: Literal["gallery", "worst"], ranks: np.ndarray, row: int) -> Example:
        views = sample_views(probe.clean, row, clean_maps, "clean") if probe.clean and clean_maps else []
        views += sample_views(probe, row, maps, "clean" if probe.shift is None else "shifted")
        facts = sample_facts(probe, row, run.classes)
        facts |= {f"{name} IoU": float(iou[row]) for name, iou in ious.items()}
        facts = {name: value for name, value in facts.items() if value == value}
        tags = ["degenerate map"] if any(scores[f"{name}/degenerate"][row] for name in maps) else []
        if group == "worst" and probe.inputs.is_image:
            for name, own in maps.items():
                tags += causes.tags(name, own[row], probe.inputs.values[row])
        if "_held" in scores and not scores["_held"][row]:
            tags.append("prediction flipped")
        return Example(group, probe.split, int(probe.index[row]), float(ranks[row]), views, facts, tags)

    if ious:
        badness = np.nan_to_num(list(ious.values())).mean(0)
    elif probe.subject.reading.classifies:
        confidence = probe.logits.softmax(1).amax(1).cpu().numpy()
        badness = np.where(probe.correct.cpu().numpy() == 1, np.inf, -confidence)
    elif probe.labels is not None:
        badness = -(probe.outputs - probe.labels).norm(dim=1).cpu().numpy()
    else:
        badness = np.full(len(probe), np.inf)
    first = probe.position.astype(float)
    run.gallery.offer(audit, "gallery", probe, first, partial(build, "gallery", first))
    run.gallery.offer(audit, "worst", probe, badness, partial(build, "worst", badness))


def describe(summary: Summary, explainers: list[str], fraction: float) -> Iterable[Shape]:
    sample = summary.run.sample
    levels = {}
    if not sample.is_text:
        features = sample.values[0, 0].numel() if sample.is_image else sample.values[0].numel()
        levels["chance"] = chance_iou(features, fraction)
    for name in explainers:
        yield from _findings(summary, name, fraction)
        control = summary.get(CLEAN, "unpaired_iou", name)
        unrelated = {"unrelated clean samples": control.value} if control else {}
        if paired := dots("all twins", summary.across("iou", name)):
            paired += dots("prediction held", summary.across("iou_held", name))
            paired += dots("prediction flipped", summary.across("iou_flipped", name))
            caption = "Higher is steadier."
            if control:
                caption += " At the level of unrelated samples, nothing is left."
            yield Curve(
                key="paired",
                title="Overlap with the clean twin's map",
                caption=caption,
                x_label="",
                y_label="IoU",
                series=paired,
                panel=name,
                explainer=name,
                levels=levels | unrelated,
            )
        if unpaired := dots("shifted", summary.across("unpaired_iou", name, clean=False)):
            unpaired = dots("control", [control] if control else [], control=True) + unpaired
            caption = "These samples have no twins, so only a gap from the control says anything about shift."
            yield Curve(
                key="unpaired",
                title="Overlap with unrelated clean maps",
                caption=caption,
                x_label="",
                y_label="IoU",
                series=unpaired,
                panel=name,
                explainer=name,
                levels=levels,
            )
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
        top = f"top {fraction:.0%} of {summary.run.features.unit}"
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
    if control and (differing := [s for s in unpaired if above(s, control) or below(s, control)]):
        furthest = max(differing, key=lambda stat: abs(stat.value - control.value))
        splits = [stat.split for stat in differing]
        yield Finding(
            "note",
            f"On {listed(splits)}, {name} maps overlap with clean ones differently than clean ones do with "
            f"each other: IoU {told(furthest)}{which(furthest.split, splits)} against {told(control)}.",
        )
    if lost:
        worst = max(lost, key=lambda stat: stat.value / stat.n)
        yield Finding(
            "warning",
            f"On {place(worst.split)}, {worst.value:.0f} of {worst.n} samples were left out because their "
            f"{name} maps were constant or not finite.",
        )


def column_shares(summary: Summary, name: str) -> Iterable[Shape]:
    features, key = summary.run.features, f"_{name}/shares"
    if not isinstance(features, Columns) or not summary.first_to_show(key):
        return
    usable = {
        split: rows[key][np.isfinite(rows[key]).all(1)]
        for split, rows in summary.shown.items()
        if key in rows
    }
    shares = {split: values.mean(0) for split, values in usable.items() if len(values)}
    if CLEAN not in shares:
        return
    shown = np.argsort(-np.max(list(shares.values()), 0), kind="stable")[:COLUMNS_SHOWN]
    values: list[list[float | None]] = [
        [float(share[column]) for share in shares.values()] for column in shown
    ]
    caption = (
        "Each column's mean share of the attribution. "
        "A row that changes is a column on which the model leans differently."
    )
    names = [features.names[column] for column in shown]
    yield Grid(
        "columns",
        "Attribution by column",
        caption,
        values,
        rows=names,
        columns=list(shares),
        panel=name,
        explainer=name,
    )
    changes = [(abs(s[c] - shares[CLEAN][c]), split, c) for split, s in shares.items() for c in range(len(s))]
    change, split, column = max(changes)
    here, there = usable[CLEAN][:, column], usable[split][:, column]
    if min(len(here), len(there)) < MIN_COLUMN_SAMPLES:
        return
    # Four standard errors, since this is the largest of many changes.
    if change > max(0.05, 4 * np.sqrt(here.var() / len(here) + there.var() / len(there))):
        yield Finding(
            "note",
            f'On {place(split)}, "{features.names[column]}" carries {there.mean():.0%} of the {name} '
            f"attribution, against {here.mean():.0%} on clean data.",
        )
