"""The contract that every audit keeps on every task and modality, as a test that you can run on your own."""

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
        lambda n: {"input_ids": torch.rand(n, 20).argsort(1)[:, :6], "attention_mask": torch.ones(n, 6).long()},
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
            adapter = Adapter(
                lambda model, x: model[1:](model[0](**x) if isinstance(x, dict) else model[0](x)),
                task=task,
                modality=modality,
            )
            reports[task, modality] = _check(make, adapter, *modalities[modality](), *tasks[task]())
    assert reports, "The audit raises `NotApplicable` on every task and modality."
    return reports


def _check(
    make: Callable[[], Audit], adapter: Adapter, body: nn.Module, inputs: Any, head: nn.Module, labels: Any
) -> Report:
    where = f"On {adapter.task} of {adapter.modality}, the audit"
    # In float64, so that rounding cannot pass for a dependence on batches.
    model = nn.Sequential(body, nn.Tanh(), head).double()
    clean, other = ([(inputs(count), labels(count))] for count in (SAMPLES, SAMPLES + 3))
    roll = Transform(
        lambda x: {k: v.roll(1, -1) for k, v in x.items()} if isinstance(x, dict) else x.roll(1, -1)
    )
    before, shifts = (
        nn.utils.parameters_to_vector(model.parameters()),
        {"rolled": roll, "other": Unpaired(other)},
    )
    report = evaluate(model, clean, [make()], shifts, adapter, progress=False)
    table, scalars = report.table(), report.scalars()
    assert scalars, f"{where} gives no stat."
    assert not ((table.low > table.value) | (table.high < table.value)).any(), (
        f"{where} has a stat outside its interval."
    )
    untouched = torch.equal(before, nn.utils.parameters_to_vector(model.parameters()))
    assert untouched and all(p.grad is None for p in model.parameters()), (
        f"{where} changes the weights or their gradients."
    )
    # The smallest `chunk_size` among the audits of a pass holds for all of them.
    company = [make(), *default_callbacks(name="beside", max_samples=3, chunk_size=5)]
    again = evaluate(model, clean, company, shifts, adapter, progress=False).scalars()
    moved = [
        key
        for key, value in scalars.items()
        if not abs(again.get(key, torch.nan) - value) <= 1e-5 * (1 + abs(value))
    ]
    assert not moved, (
        f"{where} gives other numbers in other batches, beside other audits, or when run again: {moved}."
    )
    with tempfile.TemporaryDirectory() as folder:
        report.save(folder)
        assert Report.load(folder).sections == report.sections, f"{where} gives results that saving changes."
    return report
