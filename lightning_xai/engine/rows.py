"""Per-sample scores, which are all that a pass keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_xai.core.inputs import widen
from lightning_xai.core.probe import Probe
from lightning_xai.core.shapes import Stat
from lightning_xai.metrics import intervals
from lightning_xai.metrics.intervals import Estimate, Range
from lightning_xai.reporting.report import SAMPLE_COLUMNS

# Columns are `stat` or `explainer/stat`. Those that start with "_" are working data: they may have any shape
# and are not reported. Every table has `_position`, `_index`, `_finite`, `_prediction`, `_label` and
# `_correct`.
Rows = dict[str, np.ndarray]


def to_rows(probe: Probe, scores: Mapping[str, Tensor]) -> Rows:
    columns = {
        "_finite": probe.finite,
        "_prediction": probe.predictions,
        "_label": probe.truth,
        "_correct": probe.correct,
    }
    for name, score in scores.items():
        score = torch.as_tensor(score)
        if score.shape[:1] != (len(probe),) or (score.ndim > 1 and not name.startswith("_")):
            raise ValueError(
                f"An audit must give one number for each sample, but {name!r} has shape "
                f"{tuple(score.shape)} for {len(probe)} samples."
            )
        columns[name] = score
    rows = {name: column.detach().cpu() for name, column in columns.items()}
    for name in [*public(rows), "_correct"]:
        rows[name] = widen(rows[name]).masked_fill(~rows["_finite"], torch.nan)
    arrays = {name: column.numpy().copy() for name, column in rows.items()}
    return {"_position": probe.position, "_index": probe.index, **arrays}


def public(rows: Iterable[str]) -> list[str]:
    return [name for name in rows if not name.startswith("_")]


def joined(ranks: Iterable[list[Rows]]) -> Rows:
    """The batches of all ranks as one table, in the seeded order. A column is NaN where a batch lacks it."""
    parts = list(chain(*ranks))
    if not parts:
        return {}
    order = np.concatenate([part["_position"] for part in parts]).argsort()
    shapes = {name: column.shape[1:] for part in parts for name, column in part.items()}
    return {
        name: np.concatenate(
            [part[name] if name in part else np.full((len(part["_index"]), *shape), np.nan) for part in parts]
        )[order]
        for name, shape in shapes.items()
    }


def beside(clean: Rows, twins: Rows, values: np.ndarray) -> np.ndarray:
    """The twins' values, each in the row of its clean sample. NaN where that has no twin."""
    _, here, there = np.intersect1d(clean["_position"], twins["_position"], return_indices=True)
    placed = np.full(len(clean["_position"]), np.nan)
    placed[here] = values[there]
    return placed


def stat(split: str, column: str, estimate: Estimate | None) -> Iterator[Stat]:
    """The stat under `stat` or `explainer/stat`; nothing where no sample was valid."""
    if estimate is not None:
        explainer, _, name = column.rpartition("/")
        yield Stat(split, explainer, name, *estimate)


def means(split: str, rows: Rows, range_of: Callable[[str], Range | None] | None = None) -> Iterator[Stat]:
    """The mean of each score. With `range_of`, only of those with a range, and `degenerate` as a count.

    For a score with no upper limit, `_plausible/<score>` may hold a high value that a sample could have had.
    """
    for column in public(rows):
        name, values = column.rpartition("/")[2], rows[column]
        if np.isinf(values).any():
            continue  # The mean is not finite, and that of the other samples is not the split's.
        if range_of is None:
            binary = np.isin(values[np.isfinite(values)], (0, 1)).all()
            yield from stat(split, column, intervals.share(values) if binary else intervals.mean(values))
        elif name == "degenerate":
            yield from stat(split, column, Estimate(float((values != 0).sum()), None, None, len(values)))
        elif limits := range_of(name):
            plausible = intervals.mean(rows.get(f"_plausible/{column}", np.empty(0)))
            limit = plausible.value if plausible else -np.inf
            yield from stat(split, column, intervals.mean(values, *limits, limit))


def long_form(audit: str, splits: Mapping[str, Rows]) -> list[pd.DataFrame]:
    frames = []
    for split, rows in splits.items():
        names, count = public(rows), len(rows["_index"])
        if not names:
            continue
        explainers, _, stats = zip(*(name.rpartition("/") for name in names), strict=True)
        columns = {
            "audit": audit,
            "split": split,
            "index": np.tile(rows["_index"], len(names)),
            "label": np.tile(rows["_label"].astype(float), len(names)),
            "prediction": np.tile(np.where(rows["_finite"], rows["_prediction"], np.nan), len(names)),
            "explainer": pd.array(explainers, dtype="str").repeat(count),
            "stat": pd.array(stats, dtype="str").repeat(count),
            "value": np.concatenate([rows[name] for name in names]).astype(float),
        }
        frames.append(pd.DataFrame(columns)[SAMPLE_COLUMNS])
    return frames
