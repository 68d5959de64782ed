"""Explain or certify one batch, with no audit around it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_xai import checks
from lightning_xai.engine.adapter import Adapter
from lightning_xai.engine.model.isolation import isolated
from lightning_xai.engine.model.precision import full_name
from lightning_xai.engine.model.reading import AMBIGUOUS, Reading, read
from lightning_xai.engine.model.subject import Subject, device_of
from lightning_xai.engine.setting import Setting, standardise
from lightning_xai.engine.stability.certificates import Certificate, MuS, certify_rows, check_radii
from lightning_xai.engine.stability.classifiers import Plain
from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.named import named
from lightning_xai.explainers.trace import Reader
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.masking import Masked, check_maskable
from lightning_xai.features.patches import Patches
from lightning_xai.metrics import noise
from lightning_xai.metrics.plans import Guarantee, Sampling
from lightning_xai.seeding import generator


@contextmanager
def alone(
    model: nn.Module,
    native: Any,
    *,
    classifies: bool,
    adapter: Adapter | None = None,
    seed: int = 0,
    precision: str | None = None,
    chunk_size: int | None = None,
) -> Iterator[Setting]:
    """The model and a batch in isolation. With no labels to go by, `classifies` says what one output is."""
    inputs, adapter = Inputs.of(native), adapter or Adapter()
    if not len(inputs):
        raise ValueError("`inputs` is an empty batch.")
    device = device_of(model, inputs.values.device)
    chunk_size = None if chunk_size is None else checks.whole("chunk_size", chunk_size, 1, 1_000_000)
    with isolated(model, device):
        inputs = standardise(inputs, model, device)
        subject = Subject(
            model, adapter, inputs, None if precision is None else full_name(precision), chunk_size
        )
        outputs = subject.sample_outputs.detach()
        if outputs.shape[1] == 1 and not adapter.output and not classifies:
            subject.reading = Reading("regression", 1)
        else:
            classes = torch.zeros(1, dtype=torch.long)
            reading = read(outputs, classes, adapter.output) or read(subject.outputs(inputs), classes, None)
            if reading is None:
                raise ValueError(AMBIGUOUS)
            subject.reading = reading
        yield Setting(subject, inputs, seed)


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
    method = named(explainer)
    with alone(
        model,
        inputs,
        classifies=target is not None,
        adapter=adapter,
        seed=seed,
        precision=precision,
        chunk_size=chunk_size,
    ) as setting:
        subject, batch = setting.subject, setting.sample
        if isinstance(method, Reader):
            # One pass does not repay building the faster view.
            subject.view = None
        method.check(setting)
        maps = setting.probe(batch).attribution(
            method, None if target is None else _target(target, subject, len(batch))
        )
        return batch.restore(maps) if maps.shape == batch.values.shape and not method.spatial else maps


def _target(target: Any, subject: Subject, count: int) -> Tensor:
    classes = torch.as_tensor(target, device=subject.device).flatten()
    limit = subject.reading.classes if subject.reading.classifies else subject.reading.width
    invalid = (classes < 0) | (classes >= limit) | (classes != classes.long())
    if len(classes) not in (1, count) or bool(invalid.any()):
        raise ValueError(
            f"`target` must be a class from 0 to {limit - 1}, or one for each of the {count} samples."
        )
    return classes.long().expand(count).clone()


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
    radii = check_radii(radii)
    guarantee = Guarantee(epsilon, delta, sampling)
    mus = None if mus is None else noise.check_mus(mus)

    def generators(row: int, purpose: str) -> np.random.Generator:
        return generator(seed, row, purpose)

    with alone(
        model, inputs, classifies=True, adapter=adapter, seed=seed, precision=precision, chunk_size=chunk_size
    ) as setting:
        plain = Plain(_masked(setting, selected))
        rows, chosen = np.arange(len(selected)), selected.flatten(1).cpu().numpy()
        certificate = certify_rows(plain, rows, chosen, plain.valid, radii, guarantee, generators)
        if mus is None:
            return certificate
        prediction, radius = MuS(plain, mus, generators).certify(rows, chosen)
        return replace(certificate, mus_radius=radius, mus_prediction=prediction)


def _masked(setting: Setting, selected: Tensor) -> Masked:
    """The masked model over the features that `selected` divides the inputs into."""
    batch, features = setting.sample, setting.features
    if not setting.subject.reading.classifies:
        raise checks.NotApplicable("Certificates are about a predicted class, and this model is a regressor.")
    if not isinstance(selected, Tensor) or selected.dtype != torch.bool:
        raise TypeError("`selected` must be a boolean tensor.")
    fits = not batch.is_image
    if batch.is_image and selected.ndim == 3:
        features = Patches(tuple(batch.values.shape[1:]), grid=(selected.shape[1], selected.shape[2]))
        fits = all(
            0 < cells <= side for cells, side in zip(selected.shape[1:], batch.values.shape[2:], strict=True)
        )
    if not fits or selected.ndim < 2 or selected.flatten(1).shape != features.valid(batch).shape:
        wanted = (
            f"({len(batch)}, rows, columns)" if batch.is_image else tuple(setting.features.valid(batch).shape)
        )
        raise ValueError(
            f"For inputs of shape {tuple(batch.values.shape)}, `selected` must have shape {wanted}, "
            f"not {tuple(selected.shape)}."
        )
    check_maskable(setting.subject, features)
    return Masked(setting.subject, features, batch)
