"""The 15 corruptions on one batch, against ``imagecorruptions-imaug``."""

from collections.abc import Callable
from typing import Any

import imagecorruptions
from torch import Tensor

from lightning_xai.shifts.corruptions import NAMES, corrupt

SEVERITY = 3


def pair(images: Tensor) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The baseline and ours, each running all 15 on an RGB batch in [0, 1] of at least 32 px.

    The baseline is handed the 8-bit arrays it wants, untimed. Call both once before timing them: the
    baseline compiles its glass blur on first use.
    """
    photos = images.mul(255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def baseline():
        return [[imagecorruptions.corrupt(photo, SEVERITY, name) for photo in photos] for name in NAMES]

    def ours():
        return [corrupt(images, name, SEVERITY) for name in NAMES]

    return baseline, ours
