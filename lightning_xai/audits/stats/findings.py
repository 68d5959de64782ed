"""The map statistics' figures and findings."""

from collections.abc import Iterable

import numpy as np
import torch

from lightning_xai.audits.figures import by_split, column_shares, dots, predicted_classes
from lightning_xai.audits.sentences import listed, place, samples, which
from lightning_xai.core.shapes import CLEAN, Finding, Grid, Shape
from lightning_xai.engine.ladder import FLOOR
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import intervals, maps
from lightning_xai.metrics.differences import ROUNDING

FALSE_ALARMS = 0.05
# A corner stands out where it holds this many times both an even map's share and that of any other corner.
HOT_CORNER = 2
MIN_CORNER_SAMPLES = 8


def describe(summary: Summary, explainers: list[str], measures: list[str]) -> Iterable[Shape]:
    for name in explainers:
        if f"_{name}/map" in summary.rows[CLEAN]:
            yield from _hot_corner(summary, name)
            yield from _mean_maps(summary, name)
        yield from _differences(summary, name, measures)
        yield from column_shares(summary, name)
    caption = "Statistics that do not depend on a map's scale. Read each split against the clean one."
    for measure in (measure for measure in measures if measure not in ("mean", "variance")):
        series = [line for name in explainers for line in dots(name, summary.across(measure, name))]
        yield from by_split(
            "shape", "The shape of the maps", caption, "", series, panel=measure.replace("_", " ")
        )
    yield from predicted_classes(summary)


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values).reshape(len(values), -1).all(1)]


def _mean_maps(summary: Summary, name: str) -> Iterable[Grid]:
    caption = (
        "An even map is 1. Objects move between samples, so a bright spot off the centre may be a shortcut."
    )
    for split, rows in summary.shown.items():
        if len(small := _finite(rows[f"_{name}/map"])):
            values = small.mean(0, dtype=float).round(3).tolist()
            yield Grid(f"mean_map_{name}", f"Mean {name} map", caption, values, panel=split, explainer=name)


def _hot_corner(summary: Summary, name: str) -> Iterable[Finding]:
    """The first split on which one corner stands out. Padding lights up all four, and so does not count."""
    even = float(maps.corners(torch.empty(1, *summary.run.modality.grid))[0].float().mean())
    for split, rows in summary.shown.items():
        if len(shares := _finite(rows[f"_{name}/corners"])) < MIN_CORNER_SAMPLES:
            continue
        *_, second, first = shares.mean(0).argsort()
        margins = (shares[:, first] - HOT_CORNER * other for other in (even, shares[:, second]))
        if all((intervals.around(margin.mean(), margin).low or 0) > 0 for margin in margins):
            yield Finding(
                "warning",
                f"On {place(split)}, {name} maps put {shares[:, first].mean():.0%} of their weight in the "
                f"{maps.CORNERS[first]} corner, which is {even:.0%} of the image; no other corner has over "
                f"{shares[:, second].mean():.0%}. Look there for a mark that gives the class away.",
            )
            return


def _differences(summary: Summary, name: str, measures: list[str]) -> Iterable[Finding]:
    tests = [s for s in summary.stats.values() if s.stat == "p_value" and s.split in summary.rows]
    own = [test for test in tests if test.explainer == name and test.split != FLOOR]
    # Every split and explainer is another chance of a false alarm.
    differing = [test.split for test in own if test.value * len(tests) < FALSE_ALARMS]
    if not differing:
        if own:
            most = min(max(test.n for test in own), int(summary.rows[CLEAN]["_finite"].sum()))
            yield Finding(
                "note",
                f"No statistic of {name} maps differs from clean data, as far as {samples(most)} can show.",
            )
        return
    changes = []
    for split in differing:
        for measure in [*measures, "degenerate"]:
            before, after = (
                summary.rows[one].get(f"{name}/{measure}", np.empty(0)) for one in (CLEAN, split)
            )
            before, after = before[np.isfinite(before)], after[np.isfinite(after)]
            if len(before) and len(after):
                # The spread of a statistic that is the same for every clean sample is only rounding.
                spread = before.std() * (before.std() > ROUNDING * abs(before.mean()))
                size = abs(after.mean() - before.mean()) / (spread or abs(before.mean()) or 1)
                changes.append((size, split, measure, before.mean(), after.mean(), spread))
    size, split, measure, old, new, spread = max(changes)
    what = "share of degenerate maps" if measure == "degenerate" else measure.replace("_", " ")
    # With twins, the test also finds changes that are far too small to matter.
    yield Finding(
        "warning" if size >= 0.5 else "note",
        f"On {listed(differing)}, {name} maps differ from clean ones. The largest change is in their "
        f"{what}{which(split, differing)}: from {old:.3g} to {new:.3g}"
        + (f", or {size:.1f} clean standard deviations." if spread else "."),
    )
