"""Copies of a sample are one sample. Taken for many, they make chance differences look certain."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.audits.warning.novelty import MAX_WINDOW
from lightning_xai.core.probe import Probe
from lightning_xai.core.seeding import generator

WIDTH = 64
# Copies are this many times nearer to each other than to any other sample.
GAP = 5
# A group of more samples than this, and than this share of all, is a common value such as a blank row.
FEW, COMMON = 8, 0.02


def points(probe: Probe) -> Tensor:
    """(B, WIDTH or fewer): the inputs, with their columns summed in turn so that every one counts."""
    design = probe.modality.design(probe.inputs).float()
    width = min(WIDTH, design.shape[1])
    return F.pad(design, (0, -design.shape[1] % width)).view(len(design), -1, width).sum(1).cpu()


def originals(rows: np.ndarray) -> np.ndarray:
    """Which of these finite `points` to keep: of each group of copies or near-copies, one at random."""
    n, rng = len(rows), generator("copies", len(rows))
    # With few columns or few values, rows also meet when each column is shuffled. Those are no copies.
    shuffled, every = rng.permuted(rows, axis=0), np.ones(n, bool)
    if n < 3 or 10 * _repeats(shuffled) > _repeats(rows):
        return every
    kept = _thinned(rows, rng)
    return kept if kept.all() or (~kept).sum() > 3 * (~_thinned(shuffled, rng)).sum() else every


def _thinned(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n, turn = len(rows), rng.permutation(len(rows))
    every, few = torch.from_numpy(rows[turn]).double(), max(FEW, COMMON * n)
    size, first = np.hstack([_groups(part, every, few) for part in every.split(512)])
    if not (leads := first == np.arange(n)).any():
        return ~leads
    # A whole set that was repeated has large groups too, but all alike.
    common = size > max(few, 2 * np.median(size[leads]))
    # A common value keeps its share of the samples.
    return np.where(common, rng.random(n) < leads[~common].mean(), leads)[turn.argsort()]


def window(sketch: Tensor, rows: np.ndarray) -> Tensor:
    """The sketches that the test of a whole split takes, given their samples' `points`."""
    return sketch[:MAX_WINDOW][originals(rows[:MAX_WINDOW])]


def _repeats(rows: np.ndarray) -> int:
    return len(rows) - len({row.tobytes() for row in rows})


def _groups(rows: Tensor, every: Tensor, few: float) -> np.ndarray:
    """(2, len(rows)): the size of each row's group, and its first member."""
    most = min(len(every), max(FEW, len(every) // 10) + 1)
    distances, members = torch.cdist(rows, every).topk(most, largest=False)
    # Rounding leaves equal rows a little apart.
    rounding = 1e-6 * rows.norm(dim=1, keepdim=True) + 1e-30
    within, beyond = distances[:, :-1].maximum(rounding), distances[:, 1:]
    # Many samples that are close but not equal are a class of their own.
    gaps = (beyond > GAP * within) & ((torch.arange(1, most) <= few) | (within == rounding))
    size = (gaps * torch.arange(1, most)).amax(1)
    first = members.masked_fill(torch.arange(most) >= size[:, None], len(every)).amin(1)
    # With no gap at all, the row is in a group too large to see the end of.
    return torch.stack([size.where(size > 0, len(every)), first]).numpy()
