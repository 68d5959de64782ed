"""What a step's losses and metrics say about its output, and about which samples count."""

from collections import Counter
from typing import Any

from torch import Tensor

from lightning_xai.detect import lineage, outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.flow import Node, Scoring
from lightning_xai.tasks import Regression

DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


def meaning(stated: Adapter, ours: Node, scorings: list[Scoring], count: int) -> dict[str, Any]:
    """The adapter's `task` or `output`, where the losses that take our output as it is settle it."""
    direct = [one for one in scorings if lineage.near(ours.value, one.output.value, 0.03)]
    if ours.value is None or not direct:
        return {}
    width = ours.value.numel() // count
    for one in direct:
        if one.link == "exp" or (one.link and _are_quantities(stated, width, one.labels.value)):
            raise ValueError(
                f"Your step's `{one.op}` applies `{one.link}` to the model's output, so that output is not "
                f"in the labels' unit. Add `adapter=Adapter(forward=lambda model, x: model(x).{one.link}())`."
                + " If the labels are smoothed classes, round them in `unpack` instead."
                * (one.link != "exp")
            )
    if outputs.stated_task(stated) or width > 1:
        return {}
    classes = all(lineage.has_classes(one.labels) for one in direct)
    if classes and any(one.op == "binary_cross_entropy" for one in direct):
        return {"output": "probabilities"}
    distances = [one for one in direct if one.op in DISTANCES]
    if distances and (len(distances) == len(scorings) or not classes) and not ours.tail & lineage.LINKS:
        return {"task": "regression"}
    return {}


def _are_quantities(stated: Adapter, width: int, labels: Tensor | None) -> bool:
    rows = None if labels is None or labels.numel() % width else labels.reshape(-1, width)
    return rows is not None and outputs.task_of(stated, width, rows, None) is Regression


def check_all_count(labels: Any, scorings: list[Scoring]) -> None:
    """For a step that masks rows. Audits leave out only negative and NaN labels."""
    if not isinstance(labels, Tensor) or not labels.ndim:
        return
    # A step may score its batch in several parts, such as one for each group.
    scored = Counter[str]()
    for one in scorings:
        scored[one.op] += one.rows
    rows, usable = max(scored.values()), int((labels.reshape(len(labels), -1) >= 0).all(1).sum())
    if rows < usable:
        raise ValueError(
            f"Your validation or test step scores {rows} of a batch's {usable} samples. Give the others the "
            "label -1, or NaN for a regressor, as in "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1].masked_fill(~batch[2], -1)))`. "
            "To audit them all, give the adapter `follow_step=False`."
        )
