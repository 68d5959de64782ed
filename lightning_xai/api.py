"""Audit, explain or certify any module, with no Trainer."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai.audits.stability.certificates import Certificate, certify_rows, check_radii
from lightning_xai.audits.stability.classifiers import Plain
from lightning_xai.audits.stability.plans import Guarantee, Sampling
from lightning_xai.audits.stability.smoothing import MuS, check_mus
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.seeding import CPU
from lightning_xai.core.subject import device_of
from lightning_xai.core.trace import OnePassExplainer
from lightning_xai.detect.adapter import Adapter
from lightning_xai.engine.audit import BaseAudit
from lightning_xai.engine.batch import probe_of
from lightning_xai.engine.evaluate import audit_all, check_audits
from lightning_xai.engine.progress import hidden, plain
from lightning_xai.engine.runtime import Runtime, transfer_hooks
from lightning_xai.engine.settings import Settings
from lightning_xai.explainers.choice import named
from lightning_xai.reporting.report import Report
from lightning_xai.shifts.loaded import check_loader
from lightning_xai.tasks import Classification, Regression


def evaluate(
    model: nn.Module,
    data: Iterable[Any],
    audits: Sequence[BaseAudit],
    shifts: Mapping[str, Any] | None = None,
    adapter: Adapter | None = None,
    *,
    progress: bool = True,
) -> Report:
    """Audit any module, on the device where its weights are.

    Args:
        data: The clean loader.
        audits: What to measure. An audit's own `data`, `shifts` and `adapter` beat those given here.
        shifts: Named shifts. By default, for images, a few corruptions.
        progress: Whether a long pass shows a bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an `nn.Module`, not {type(model).__name__}.")
    audits, device = check_audits(audits), device_of(model, CPU)
    given = Settings(shifts=shifts, adapter=adapter)
    runtime = Runtime(device, transfer_hooks(model, None, device, []), progress=plain if progress else hidden)
    report = audit_all(model, check_loader("`data`", data), audits, given.shifts, adapter, runtime)
    for audit in audits:
        audit.report = report
    for note in report.notes:
        warnings.warn(note, stacklevel=2)
    return report


def explain(
    model: nn.Module,
    inputs: Any,
    explainer: Explainer | str,
    target: int | Sequence[int] | Tensor | None = None,
    *,
    adapter: Adapter | None = None,
    seed: int = 0,
    precision: str | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Attributions: the input's shape for gradient methods, and (B, 1, H, W) for spatial ones.

    Args:
        target: The class to explain, for all samples or for each. By default the predicted one. Of a model
            with one output, class 1 is that output and class 0 its negation; with no target, the output.
    """
    method, task = named(explainer), Regression if target is None else Classification
    given = Settings(adapter=adapter, seed=seed, precision=precision, chunk_size=chunk_size)
    with probe_of(model, inputs, given, task) as probe:
        if isinstance(method, OnePassExplainer):
            # One pass does not repay building the faster view.
            probe.subject.view = None
        method.check(probe)
        wanted = None if target is None else probe.task.read_target(target, probe.inputs)
        maps = probe.modality.per_input(probe.attribution(method, wanted))
        whole = maps.shape == probe.inputs.values.shape and not method.spatial
        return probe.modality.restore(maps) if whole else maps


def certify(
    model: nn.Module,
    inputs: Any,
    selected: Tensor,
    radii: Sequence[int],
    epsilon: float = 0.1,
    delta: float = 0.1,
    seed: int = 0,
    *,
    sampling: Sampling = "sequential",
    mus: float | None = None,
    adapter: Adapter | None = None,
    precision: str | None = None,
    chunk_size: int | None = None,
) -> Certificate:
    """How often the prediction on the selected features survives adding at most r more, for each radius r.

    Args:
        selected: A boolean mask over a patch grid (B, rows, columns), or over columns or tokens (B, n).
            Other features are masked with zero, and tokens lose their attention mask.
        epsilon: The most by which a rate may be off.
        delta: The chance that it is off by more.
        sampling: `sequential` stops once the guarantee is met. `fixed` makes the paper's number of draws.
        mus: Also give MuS hard certificates, of the model smoothed by keeping this share of the features.
    """
    radii, guarantee = check_radii("radii", radii), Guarantee(epsilon, delta, sampling)
    mus = None if mus is None else check_mus("mus", mus)
    if not isinstance(selected, Tensor) or selected.dtype != torch.bool:
        raise TypeError("`selected` must be a boolean tensor.")
    given = Settings(adapter=adapter, seed=seed, precision=precision, chunk_size=chunk_size)
    with probe_of(model, inputs, given) as probe:
        probe.task.need_classes("A certificate")
        modality = probe.modality.divided_like(selected)
        modality.check_masking(probe.subject)
        masked, rows = Plain(probe, modality), np.arange(len(probe))
        chosen = selected.flatten(1).cpu().numpy()
        certificate = certify_rows(masked, rows, chosen, radii, guarantee)
        if mus is None:
            return certificate
        prediction, radius = MuS(masked, mus).certify(rows, chosen)
        return replace(certificate, mus_radius=radius, mus_prediction=prediction)
