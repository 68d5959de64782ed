"""The contract that every audit keeps on every task and modality, as a test that you can run on your own."""

import math
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.api import evaluate
from lightning_xai.audits.defaults import default_callbacks
from lightning_xai.core.checks import NotApplicable
from lightning_xai.detect.adapter import Adapter
from lightning_xai.reporting.report import Report
from lightning_xai.shifts.loaded import Unpaired
from lightning_xai.shifts.transform import Transform
from lightning_xai.trainer.callback import Audit

SAMPLES = 12


class _Words(nn.ModuleList):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return (self[0](input_ids).tanh() * attention_mask[..., None]).mean(1)


# For each modality: a network that gives 8 numbers for each sample, and a function that draws n inputs.
MODALITY_ROWS: Mapping[Any, Callable[[], tuple[nn.Module, Callable[[int], Any]]]] = {
    "image": lambda: (nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Flatten()), lambda n: torch.rand(n, 3, 8, 8)),
    "table": lambda: (nn.Linear(6, 8), lambda n: torch.randn(n, 6)),
    "text": lambda: (
        _Words([nn.Embedding(20, 8)]),
        lambda n: {
            "input_ids": torch.rand(n, 20).argsort(1)[:, :6],
            "attention_mask": torch.ones(n, 6).long(),
        },
    ),
}
# For each task: a head on those 8 numbers, and a function that draws n labels.
TASK_ROWS: Mapping[Any, Callable[[], tuple[nn.Module, Callable[[int], Tensor]]]] = {
    "classification": lambda: (nn.Linear(8, 3), lambda n: torch.randint(3, (n,))),
    "regression": lambda: (nn.Linear(8, 2), lambda n: torch.randn(n, 2)),
}


def check_audit(
    make: Callable[[], Audit],
    tasks: Mapping[Any, Any] = TASK_ROWS,
    modalities: Mapping[Any, Any] = MODALITY_ROWS,
) -> dict[tuple[Any, Any], Report]:
    """Raise an `AssertionError` unless the audit that `make` gives keeps the contract.

    On each task and modality it must raise `NotApplicable`, or else give stats that lie in their intervals,
    depend on neither `chunk_size` nor other audits, and survive saving. It must leave the model as it was.
    Returns the report of each task and modality to which the audit applies.
    """
    reports = {}
    for task, modality in product(tasks, modalities):
        with torch.random.fork_rng([]), warnings.catch_warnings(), suppress(NotApplicable):
            warnings.simplefilter("ignore", UserWarning)
            torch.manual_seed(0)
            adapter = Adapter(_call, task=task, modality=modality)
            reports[task, modality] = _check(make, adapter, *modalities[modality](), *tasks[task]())
    assert reports, "The audit raises `NotApplicable` on every task and modality."
    return reports


def _call(model: nn.Sequential, inputs: Any) -> Tensor:
    return model[1:](model[0](**inputs) if isinstance(inputs, dict) else model[0](inputs))


def _roll(inputs: Any) -> Any:
    return {k: v.roll(1, -1) for k, v in inputs.items()} if isinstance(inputs, dict) else inputs.roll(1, -1)


def _check(make: Callable[[], Audit], adapter: Adapter, *row: Any) -> Report:
    (body, inputs, head, labels), where = row, f"On {adapter.task} of {adapter.modality}, the audit"
    # In float64, so that rounding cannot pass for a dependence on batches.
    model = nn.Sequential(body, nn.Tanh(), head).double()
    clean, other = ([(inputs(count), labels(count))] for count in (SAMPLES, SAMPLES + 3))
    shifts = {"rolled": Transform(_roll), "other": Unpaired(other)}
    before = [weight.clone() for weight in model.parameters()]
    report = evaluate(model, clean, [make()], shifts, adapter, progress=False)
    assert report.scalars(), f"{where} gives no stat."
    assert report.table().query("low > value or high < value").empty, f"{where} gives a wrong interval."
    for weight, old in zip(model.parameters(), before, strict=True):
        assert weight.equal(old) and weight.grad is None, f"{where} changes the weights or their gradients."
    # The smallest `chunk_size` among the audits of a pass holds for all of them.
    company = [make(), *default_callbacks(name="beside", max_samples=3, chunk_size=5)]
    again = evaluate(model, clean, company, shifts, adapter, progress=False).scalars()
    for key, value in report.scalars().items():
        same = math.isclose(again.get(key, math.nan), value, rel_tol=1e-5, abs_tol=1e-5)
        assert same, f"{where} gives other numbers for {key} in other chunks, in company, or when run again."
    with tempfile.TemporaryDirectory() as folder:
        report.save(folder)
        assert Report.load(folder).sections == report.sections, f"{where} gives results that saving changes."
    return report
