"""Audit a model: group the audits that can share a pass, run the passes, and make one report."""

import sys
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import nn

from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.host import Host, transfer_hooks
from lightning_xai.engine.model.isolation import isolated
from lightning_xai.engine.model.subject import device_of, weights_of
from lightning_xai.engine.passes import Job, Pass
from lightning_xai.engine.progress import hidden, plain
from lightning_xai.engine.run import Run
from lightning_xai.engine.sampling.splits import check_shifts
from lightning_xai.reporting.report import Report
from lightning_xai.seeding import CPU
from lightning_xai.shifts.kinds import Shift, check_loader

if TYPE_CHECKING:
    from lightning_xai.audits.base import Audit


def evaluate(
    model: nn.Module,
    data: Iterable[Any],
    audits: "Sequence[Audit]",
    shifts: Mapping[str, Any] | None = None,
    adapter: Adapter | None = None,
    *,
    progress: bool = True,
) -> Report:
    """Audit any module, with no Trainer, on the device where its weights are.

    Args:
        data: The clean loader.
        audits: What to measure. An audit's own `data`, `shifts` and `adapter` beat those given here.
        shifts: Named shifts. By default, for images, a few corruptions.
        progress: Whether a long pass shows a bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an `nn.Module`, not {type(model).__name__}.")
    audits = check_audits(audits)
    device = device_of(model, CPU)
    host = Host(device, transfer_hooks(model, None, device, []), progress=plain if progress else hidden)
    named = None if shifts is None else check_shifts(shifts)
    report = audit_all(model, check_loader("`data`", data), audits, named, adapter, host)
    for audit in audits:
        audit.report = report
    for note in report.notes:
        warnings.warn(note, stacklevel=2)
    return report


def check_audits(audits: Any) -> "list[Audit]":
    audits = list(audits) if isinstance(audits, Iterable) else [audits]
    if not audits or not all(hasattr(audit, "observe") and not isinstance(audit, type) for audit in audits):
        raise TypeError("`audits` must be a list of audits, such as `[AttributionDrift(), Calibration()]`.")
    names = [audit.name for audit in audits]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(
            f'Two audits would log under {repeated!r}. Give one another prefix with `name="..."`.'
        )
    return audits


def audit_all(
    model: nn.Module,
    data: Iterable[Any] | None,
    audits: "Sequence[Audit]",
    shifts: Mapping[str, Shift] | None,
    adapter: Adapter | None,
    host: Host,
    rehearsal: bool = False,
) -> Report:
    """A rehearsal checks every setting on a few samples, and its report holds only the notes."""
    report, frames, start = Report(), [], time.perf_counter()

    def work() -> None:
        host.ranks.share_buffers(model)
        for key, jobs in _groups(data, audits, shifts, adapter, host).items():
            loader = data if jobs[0].audit.data is None else jobs[0].audit.data
            assert loader is not None
            run = Run(
                model,
                loader,
                key.adapter,
                host,
                seed=key.seed,
                precision=key.precision,
                chunk_size=min((job.audit.chunk_size for job in jobs if job.audit.chunk_size), default=None),
                count=max(job.count for job in jobs),
                rehearsal=rehearsal,
            )
            one = Pass(run, jobs)
            if rehearsal:
                one.rehearse()
            else:
                sections, samples = one.complete()
                report.sections += sections
                frames.extend(samples)
                report.about = report.about or _about(run)
            report.notes += [note for note in run.notes if note not in report.notes]
            run.release()

    with isolated(model, host.device):
        host.ranks.together(work)
    order = [audit.name for audit in audits]
    report.sections.sort(key=lambda section: order.index(section.name))
    report.about["seconds"] = time.perf_counter() - start
    if frames:
        report.samples = pd.concat(frames, ignore_index=True)
    return report


class _Shared(NamedTuple):
    """What audits must have in common to share a pass."""

    loader_id: int
    adapter: Adapter
    seed: int
    precision: str | None


def _groups(
    data: Iterable[Any] | None,
    audits: "Sequence[Audit]",
    shifts: Mapping[str, Shift] | None,
    adapter: Adapter | None,
    host: Host,
) -> dict[_Shared, list[Job]]:
    groups: dict[_Shared, list[Job]] = {}
    for audit in audits:
        count = min(audit.max_samples or audit.default_samples, host.most_samples or sys.maxsize)
        key = _Shared(
            loader_id=id(data if audit.data is None else audit.data),
            adapter=audit.adapter or adapter or Adapter(),
            seed=audit.seed or 0,
            precision=audit.precision or host.precision,
        )
        groups.setdefault(key, []).append(Job(audit, shifts if audit.shifts is None else audit.shifts, count))
    return groups


@cache
def _versions() -> dict[str, str]:
    packages = ("lightning-xai", "torch", "lightning", "torchvision", "timm", "captum", "numpy")
    return {name: metadata.version(name) for name in packages}


def _about(run: Run) -> dict[str, Any]:
    model = getattr(run.model, "_orig_mod", run.model)
    plain = str | int | float | bool | None
    return {
        "model": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in weights_of(model)),
        "hyperparameters": {
            str(name): value
            for name, value in dict(getattr(model, "hparams", {})).items()
            if isinstance(value, plain) and not str(name).startswith("_")
        },
        "task": "classification" if run.subject.reading.classifies else "regression",
        "input": run.features.kind,
        "classes": run.classes,
        "device": run.host.device.type,
        "versions": dict(_versions()),
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **run.host.about,
    }
