"""Audit a model: group the audits that can share a pass, run the passes, and make one report."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from typing import Any

import pandas as pd
from torch import nn

from lightning_xai.core.model.isolation import isolated
from lightning_xai.core.private import uncompiled
from lightning_xai.core.shift import Shift
from lightning_xai.detect.adapter import Adapter
from lightning_xai.detect.doubt import Doubt
from lightning_xai.detect.line import line_of
from lightning_xai.detect.reader import Reader, Reread
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.engine.passes import Pass
from lightning_xai.engine.runtime import Runtime
from lightning_xai.engine.settings import Settings
from lightning_xai.engine.source import ProbeSource
from lightning_xai.reporting.report import Report


def check_audits(audits: Any) -> list[Any]:
    audits = list(audits) if isinstance(audits, Iterable) else [audits]
    if not audits or not all(isinstance(audit, BaseAudit) for audit in audits):
        raise TypeError("`audits` must be a list of audits, such as `default_callbacks()`.")
    names = [audit.name for audit in audits]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(
            f'Two audits would log under {repeated!r}. Give one another prefix with `name="..."`.'
        )
    return audits


def audit_all(
    model: nn.Module,
    data: Any,
    audits: Sequence[BaseAudit],
    shifts: Mapping[str, Shift] | None,
    adapter: Adapter | None,
    runtime: Runtime,
) -> Report:
    """`data`, `shifts` and `adapter` serve the audits that have none of their own."""
    report, frames, start = Report(), [], time.perf_counter()
    # Audits share a pass when they have the same loader, adapter, seed and precision.
    groups: dict[tuple[int, Adapter, int, Any], list[BaseAudit]] = {}
    for audit in audits:
        same = (audit.adapter or adapter or Adapter(), audit.seed or 0, audit.precision or runtime.precision)
        groups.setdefault((id(data if audit.data is None else audit.data), *same), []).append(audit)

    def work() -> None:
        runtime.ranks.share_buffers(model)
        for (_, given, seed, precision), group in groups.items():
            most = runtime.most_samples or sys.maxsize
            counts = [min(audit.max_samples or audit.default_samples, most) for audit in group]
            loader = data if group[0].data is None else group[0].data
            stated = runtime.settle(given, group[0].data)
            common = Settings(data=loader, adapter=stated, seed=seed, precision=precision)
            smallest = min((audit.chunk_size for audit in group if audit.chunk_size), default=None)
            common.adopt(chunk_size=smallest, max_samples=max(counts))
            one = Pass(source := _open(model, common, stated, runtime))
            for audit, count in zip(group, counts, strict=True):
                one.admit(audit, shifts if audit.shifts is None else audit.shifts, count)
            one.open()
            if runtime.rehearsal:
                one.rehearse()
            else:
                sections, samples = one.complete()
                report.sections += sections
                frames.extend(samples)
                line = line_of(model, source.adapter, stated)
                report.about = report.about or _about(source) | {"adapter": line}
                if line != report.about["adapter"]:
                    report.about.setdefault("adapters", {}).update({audit.name: line for audit in group})
            report.notes += [note for note in source.notes if note not in report.notes]
            source.release()

    with isolated(model, runtime.device):
        runtime.ranks.together(work)
    order = [audit.name for audit in audits]
    report.sections.sort(key=lambda section: order.index(section.name))
    report.about["seconds"] = time.perf_counter() - start
    if frames:
        report.samples = pd.concat(frames, ignore_index=True)
    return report


def _open(model: nn.Module, common: Settings, stated: Adapter, runtime: Runtime) -> ProbeSource:
    """Reads the first samples in the likeliest way, and again if the model shows that way to be wrong."""
    reader = Reader(model, stated, lambda choice: runtime.ranks.gather(choice)[0])
    common = replace(common, adapter=replace(stated, unpack=reader))
    try:
        return ProbeSource(model, common, runtime)
    except Reread:
        if isinstance(common.data, Iterator):
            raise Doubt(
                "The batches have to be read in another way than the usual one, and an iterator cannot be "
                f"read again. Add `adapter=Adapter(unpack={reader.choices[0]!r})`."
            ) from None
    return ProbeSource(model, common, runtime)


@cache
def _versions() -> dict[str, str]:
    packages = ("lightning-xai", "torch", "lightning", "torchvision", "timm", "captum", "numpy")
    return {name: metadata.version(name) for name in packages}


def _about(source: ProbeSource) -> dict[str, Any]:
    model, subject = uncompiled(source.model), source.subject
    return {
        "model": type(model).__name__,
        "parameters": sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p)),
        "hyperparameters": {
            str(name): value
            for name, value in dict(getattr(model, "hparams", {})).items()
            if isinstance(value, str | int | float | None) and not str(name).startswith("_")
        },
        "task": subject.task.name,
        "input": subject.modality.name,
        "classes": subject.task.class_names,
        "device": source.runtime.device.type,
        "versions": dict(_versions()),
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **source.runtime.about,
    }
