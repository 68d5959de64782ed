from collections.abc import Iterable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai import checks
from lightning_xai.audits.base import ExplainerAudit, means
from lightning_xai.audits.findings import stats as findings
from lightning_xai.audits.findings.drift import MAX_NAMED_COLUMNS
from lightning_xai.engine.probe import Probe
from lightning_xai.engine.rows import Rows
from lightning_xai.engine.run import Run
from lightning_xai.engine.summary import Summary
from lightning_xai.metrics import differences, maps, overlap
from lightning_xai.reporting.shapes import CLEAN, Shape, Stat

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

    Args:
        explainers: Explainers or their names. By default saliency, and what suits the architecture.
    """

    prefix = "stats"
    title = "Map statistics"
    guide = (
        "Where do the maps put their weight, and does that change under shift? "
        "It needs no twins and no labels."
    )
    default_samples = 256

    @property
    def headline(self) -> Mapping[str, str]:
        return {
            "sparsity": "How few features hold the attribution; 0 is an even map and 1 a single feature.",
            "border_share": (
                "The share of a map on the outer eighth of each side; an even map has about 0.44."
            ),
            "p_value": "Small where any statistic of the maps differs from clean data.",
        }

    def prepare(self, run: Run) -> None:
        super().prepare(run)
        if not run.sample.is_text and run.sample.values[0].numel() < 2:
            raise checks.NotApplicable("Map statistics need at least two features.")

    def observe(self, probe: Probe) -> Mapping[str, Tensor]:
        scores = {}
        for explainer in self.active:
            name, own = explainer.name, probe.magnitude(explainer)
            flat = own.flatten(1)
            valid = probe.counted(flat)
            usable = overlap.usable(flat, valid)
            columns = {f"{name}/{key}": value for key, value in maps.moments(flat, valid).items()}
            if probe.inputs.is_image:
                columns |= {f"{name}/{k}": v for k, v in maps.layout(own, probe.inputs.values).items()}
                columns[f"_{name}/corners"] = torch.stack([maps.share(own, c) for c in maps.corners(own)], 1)
                columns[f"_{name}/map"] = _thumbnail(own, probe.run.sample.values.shape[2:])
            elif not probe.inputs.is_text and flat.shape[1] <= MAX_NAMED_COLUMNS:
                columns[f"_{name}/shares"] = flat / flat.sum(1, keepdim=True)
            for column, value in columns.items():
                value[~usable] = torch.nan
                scores[column] = value
            scores[f"{name}/degenerate"] = ~usable
        return scores

    def summarise(self, summary: Summary) -> Iterable[Shape]:
        for split, rows in summary.rows.items():
            for name in (explainer.name for explainer in self.active):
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
        return findings.describe(summary, [explainer.name for explainer in self.active], list(RANGES))


def _thumbnail(own: Tensor, clean_size: torch.Size) -> Tensor:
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
