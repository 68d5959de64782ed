"""Statistics of attribution maps, and tests of whether they differ from those of clean data."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, need_two_features
from lightning_xai.audits.figures import by_split, column_shares, dots, observe_columns, predicted_classes
from lightning_xai.audits.sentences import listed, place, samples, which
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Finding, Grid, Shape, Stat
from lightning_xai.engine.ladder import FLOOR
from lightning_xai.engine.rows import Rows, beside, means
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import differences, intervals, maps, overlap
from lightning_xai.metrics.differences import ROUNDING

# Each statistic, with the range to which its interval keeps.
RANGES = {
    "mean": (0, np.inf),
    "variance": (0, np.inf),
    "sparsity": (0, 1),
    "centre_bias": (-1, 1),
    "border_share": (0, 1),
    "edge_overlap": (0, 1),
    "high_frequency": (0, 1),
}
MEAN_MAP_SIDE = 16
FALSE_ALARMS = 0.05
# A corner stands out where it holds this many times both an even map's share and that of any other corner.
HOT_CORNER = 2
MIN_CORNER_SAMPLES = 8


class AttributionStats(ExplainerAudit):
    """What the maps of each split look like, and whether that differs from clean data.

    Example:
        >>> import torch
        >>> import lightning_xai as xai
        >>> audit = xai.AttributionStats(["saliency"], shifts={"same": xai.Transform(torch.clone)})
        >>> report = xai.evaluate(torch.nn.Linear(10, 3), [torch.randn(8, 10)], [audit])
        >>> report.scalars()["stats/same/saliency/p_value"]
        1.0
    """

    prefix = "stats"
    title = "Map statistics"
    guide = (
        "Where do the maps put their weight, and does that change under shift? "
        "It needs no twins and no labels."
    )
    default_samples = 256
    headline = {
        "sparsity": "How few features hold the attribution; 0 is an even map and 1 a single feature.",
        "border_share": "The share of a map on the outer eighth of each side; an even map has about 0.44.",
        "p_value": "Small where any statistic of the maps differs from clean data.",
    }
    # A mean of p-values is not one. This asks whether any of the conditions differs.
    over_ladder = {"p_value": differences.any_p}

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        need_two_features(run.modality, "Map statistics need at least two features.")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        scores = {}
        for explainer in self.active:
            name, own = explainer.name, probe.magnitude(explainer)
            flat = own.flatten(1)
            valid = probe.counted(flat)
            usable = overlap.usable(flat, valid)
            columns = {f"{name}/{key}": value for key, value in maps.moments(flat, valid).items()}
            columns |= observe_columns(probe, name, flat)
            if own.ndim == 3:
                columns |= {f"{name}/{k}": v for k, v in maps.layout(own, probe.inputs.values).items()}
                columns[f"_{name}/corners"] = torch.stack([maps.share(own, c) for c in maps.corners(own)], 1)
                columns[f"_{name}/map"] = _thumbnail(own, probe.modality.grid)
            for column, value in columns.items():
                value[~usable] = torch.nan
                scores[column] = value
            scores[f"{name}/degenerate"] = ~usable
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            for name in self.explainer_names:
                columns = [f"{name}/{key}" for key in (*RANGES, "degenerate")]
                own = {column: rows[column] for column in columns if column in rows}
                yield from means(split, own, RANGES.get)
                if split != CLEAN:
                    paired = summary.shifts[split].paired
                    tests = [_p(summary.rows[CLEAN], rows, column, paired) for column in own]
                    if known := [p for p in tests if p is not None]:
                        finite = int(rows["_finite"].sum())
                        yield Stat(split, name, "p_value", differences.any_p(known), n=finite)

    def describe(self, summary: Summary) -> Iterable[Shape]:
        return _describe(summary, self.explainer_names, list(RANGES))


def _thumbnail(own: Tensor, clean_size: tuple[int, ...]) -> Tensor:
    """Small, and with a mean of 1, so that no sample outweighs the others in the mean map."""
    scale = min(1, MEAN_MAP_SIDE / max(clean_size))
    rows, columns = (max(1, round(side * scale)) for side in clean_size)
    small = F.adaptive_avg_pool2d(own, (rows, columns))
    return (small / small.mean((1, 2), keepdim=True)).float()


def _p(clean: Rows, rows: Rows, column: str, paired: bool) -> float | None:
    if not paired:
        return differences.unpaired_p(clean[column], rows[column])
    return differences.paired_p(clean[column], beside(clean, rows, rows[column]))


def _describe(summary: Summary, explainers: list[str], measures: list[str]) -> Iterable[Shape]:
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
        if all(differences.direction(margin, intervals.Z) > 0 for margin in margins):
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
