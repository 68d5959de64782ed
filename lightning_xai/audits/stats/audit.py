from collections.abc import Iterable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.audits.base import ExplainerAudit, need_two_features
from lightning_xai.audits.figures import observe_columns
from lightning_xai.audits.stats import findings
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import CLEAN, Shape, Stat
from lightning_xai.engine.rows import Rows, means
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import differences, maps, overlap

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
            for name in self.names:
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
        return findings.describe(summary, self.names, list(RANGES))


def _thumbnail(own: Tensor, clean_size: tuple[int, ...]) -> Tensor:
    """Small, and with a mean of 1, so that no sample outweighs the others in the mean map."""
    scale = min(1, MEAN_MAP_SIDE / max(clean_size))
    rows, columns = (max(1, round(side * scale)) for side in clean_size)
    small = F.adaptive_avg_pool2d(own, (rows, columns))
    return (small / small.mean((1, 2), keepdim=True)).float()


def _p(clean: Rows, rows: Rows, column: str, paired: bool) -> float | None:
    if not paired:
        return differences.unpaired_p(clean[column], rows[column])
    _, here, there = np.intersect1d(clean["_position"], rows["_position"], return_indices=True)
    return differences.paired_p(clean[column][here], rows[column][there])
