"""What a step's losses and metrics say about its output, and about which samples count."""

from collections import Counter
from typing import Any

from torch import Tensor

from lightning_xai.detect import lineage, outputs
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.flow import Flow, Node, Scoring
from lightning_xai.tasks import Regression

DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
BINARY = {"binary_cross_entropy": "probabilities", "binary_cross_entropy_with_logits": "logits"}
AUDIT_ALL = "To audit them all, give the adapter `follow_step=False`."


def meaning(stated: Adapter, ours: Node, scorings: list[Scoring], count: int) -> dict[str, Any]:
    """The adapter's `task` or `output`, where the losses that take our output as it is settle it."""
    direct = [one for one in scorings if _is_unchanged(ours, one.output)]
    if ours.value is None or not direct:
        return {}
    width = ours.value.numel() // count
    for one in direct:
        if one.link == "exp" or (one.link and _are_quantities(stated, width, one.labels)):
            raise ValueError(
                f"Your step's `{one.op}` applies `{one.link}` to the model's output, so that output is not "
                f"in the labels' unit. Add `adapter=Adapter(forward=lambda model, x: model(x).{one.link}())`."
                + " If the labels are smoothed classes, round them in `unpack` instead."
                * (one.link != "exp")
            )
        if stated.unpack is None and 0 <= one.ignores < width:
            raise ValueError(
                f"Your step's loss ignores the class {one.ignores}. Give those samples the label -1, as in "
                "`adapter=Adapter(unpack=lambda batch: "
                f"(batch[0], batch[1].masked_fill(batch[1] == {one.ignores}, -1)))`. {AUDIT_ALL}"
            )
    if outputs.stated_task(stated) or width > 1:
        return {}
    for one in direct:
        if one.op in BINARY and _are_binary(one.labels):
            return {"output": BINARY[one.op]}
    distances = [one for one in direct if one.op in DISTANCES]
    beyond = any(one.labels.value is not None and bool((one.labels.value > 1).any()) for one in direct)
    if beyond or (len(distances) == len(scorings) and not ours.tail & lineage.LINKS):
        return {"task": "regression"}
    return {}


def _is_unchanged(ours: Node, scored: Node) -> bool:
    """Whether the step scores our output, or some of its rows."""
    only_picked = (ours.tail ^ scored.tail) <= lineage.FORMS | {"getitem"}
    return lineage.near(ours.value, scored.value, 0.03) or (only_picked and not lineage.is_prediction(scored))


def _are_binary(labels: Node) -> bool:
    """Missing ones may be -1."""
    value = labels.value
    return value is not None and bool(((value == 0) | (value.float().abs() == 1)).all())


def _are_quantities(stated: Adapter, width: int, labels: Node) -> bool:
    if labels.value is None or labels.value.numel() % width or _are_binary(labels):
        return False
    return outputs.task_of(stated, width, labels.value.reshape(-1, width), None) is Regression


def check_all_count(labels: Any, step: Flow) -> None:
    """Audits leave out only negative and NaN labels."""
    if not step.masked or not isinstance(labels, Tensor) or not labels.ndim:
        return
    # A step may score its batch in several parts, such as one for each group.
    scored = Counter[str]()
    for one in step.scorings:
        scored[one.op] += one.rows
    rows = max(step.weighted.get(op, count) for op, count in scored.items())
    if rows < (usable := int((labels.reshape(len(labels), -1) >= 0).all(1).sum())):
        raise ValueError(
            f"Your validation or test step scores {rows} of a batch's {usable} samples. Give the others the "
            "label -1, or NaN for a regressor, as in "
            "`adapter=Adapter(unpack=lambda batch: (batch[0], batch[1].masked_fill(~batch[2], -1)))`. "
            + AUDIT_ALL
        )
