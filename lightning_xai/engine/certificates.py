"""Soft-stability certificates: how often a prediction survives adding features to its explanation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_xai import checks
from lightning_xai.metrics import subsets
from lightning_xai.metrics.plans import Plan

# Rows of the batch and a keep-mask for each, to predicted classes; -1 where the output is not finite.
Predict = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Certificate:
    """With probability 1 - delta, each `rate` is within epsilon of the true stability rate.

    Attributes:
        rate: (B, len(radii)). NaN where the model's output was not finite.
        samples: (B, len(radii)): the draws that were made, or the sets that were listed.
        exact: (B, len(radii)): whether every set was listed, so that the rate has no error.
        prediction: (B,): the class predicted from the selected features alone.
    """

    radii: tuple[int, ...]
    epsilon: float
    delta: float
    rate: Tensor
    samples: Tensor
    exact: Tensor
    prediction: Tensor


def check_radii(radii: Sequence[int]) -> tuple[int, ...]:
    if (
        not isinstance(radii, Sequence | np.ndarray | Tensor)
        or isinstance(radii, str)
        or not 0 < len(radii) <= 256
    ):
        raise ValueError(f"`radii` must be a list of 1 to 256 whole numbers, such as [1, 4], not {radii!r}.")
    listed = radii if isinstance(radii, Sequence) else radii.tolist()
    return tuple(checks.whole("radii", radius, 0, 1_000_000) for radius in listed)


class _Estimate:
    """One sample at one radius. It asks for no draw beyond the next look at which it could stop."""

    def __init__(
        self,
        row: int,
        selected: np.ndarray,
        free: np.ndarray,
        radius: int,
        plan: Plan,
        rng: np.random.Generator,
    ) -> None:
        self.row, self.selected, self.free, self.radius, self.plan, self.rng = (
            row,
            selected,
            free,
            radius,
            plan,
            rng,
        )
        self.exact = subsets.count(len(free), radius) <= plan.most
        self.drawn = self.agreed = 0
        self.failed = False

    def request(self) -> list[bytes]:
        """The keep-masks to try next, packed."""
        if self.failed or (self.exact and self.drawn):
            return []
        if self.exact:
            added = subsets.every(len(self.free), self.radius)
        elif look := self.plan.next_look(self.drawn, self.agreed):
            added = subsets.draw(len(self.free), self.radius, look - self.drawn, self.rng)
        else:
            return []
        keep = np.tile(self.selected, (len(added), 1))
        keep[:, self.free] = added
        return [mask.tobytes() for mask in np.packbits(keep, axis=1)]


def certify_rows(
    predict: Predict,
    rows: Sequence[int],
    selected: Tensor,
    valid: Tensor,
    radii: Sequence[int],
    plan: Plan,
    generator: Callable[[int, int], np.random.Generator],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rate, draws, exactness and masked prediction for each selection. `rows` says whose each one is.

    All selections and radii advance together, so the model sees full batches and no mask twice.
    """
    chosen, free = (selected & valid).cpu().numpy(), (valid & ~selected).cpu().numpy()
    estimates = [
        [_Estimate(row, chosen[i], np.flatnonzero(free[i]), r, plan, generator(row, r)) for r in radii]
        for i, row in enumerate(rows)
    ]
    own = [(row, np.packbits(chosen[i]).tobytes()) for i, row in enumerate(rows)]
    known: dict[tuple[int, bytes], int] = {}
    waiting = [(estimate, own[i]) for i, each in enumerate(estimates) for estimate in each]
    while waiting:
        asked = [(estimate, base, masks) for estimate, base in waiting if (masks := estimate.request())]
        wanted = dict.fromkeys(
            key for e, base, masks in asked for key in (base, *((e.row, mask) for mask in masks))
        )
        if new := [key for key in wanted if key not in known]:
            packed = np.frombuffer(b"".join(mask for _, mask in new), np.uint8).reshape(len(new), -1)
            keep = torch.from_numpy(np.unpackbits(packed, axis=1, count=chosen.shape[1]).view(bool))
            known.update(zip(new, predict(torch.tensor([row for row, _ in new]), keep).tolist(), strict=True))
        for estimate, base, masks in asked:
            classes = [known[estimate.row, mask] for mask in masks]
            estimate.drawn += len(classes)
            estimate.agreed += classes.count(known[base])
            estimate.failed = known[base] < 0 or -1 in classes
        waiting = [(estimate, base) for estimate, base, _ in asked]
    return (
        torch.tensor(
            [[torch.nan if e.failed else e.agreed / e.drawn for e in each] for each in estimates],
            dtype=torch.float32,
        ),
        torch.tensor([[e.drawn for e in each] for each in estimates]),
        torch.tensor([[e.exact for e in each] for each in estimates]),
        torch.tensor([known[key] for key in own]),
    )
