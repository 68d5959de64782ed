"""One forward and one backward pass, which several explainers read."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core.explainer import Explainer
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.layers import Layer, check_size, tapped
from lightning_xai.core.subject import Subject

if TYPE_CHECKING:
    from lightning_xai.core.probe import Probe


@dataclass
class Trace:
    """What one pass over one chunk gave.

    Attributes:
        gradient: Of the target's score, with respect to the inputs or the tokens' embeddings.
        layers: Each tapped layer's activation and gradient, both as (B, C, rows, columns).
        recorders: Each explainer's `recorder` that watched the pass, by its class.
    """

    subject: Subject
    inputs: Inputs
    gradient: Tensor
    layers: dict[Layer, tuple[Tensor, Tensor]]
    recorders: dict[type, Any]


class OnePassExplainer(Explainer):
    """An explainer that needs no more than one pass. It says what it wants from it, and reads it."""

    wants_gradient = False
    recorder: type[TorchFunctionMode] | None = None

    def layers(self, subject: Subject) -> list[Layer]:
        return []

    def read(self, trace: Trace) -> Tensor:
        raise NotImplementedError

    def attribute(self, probe: "Probe", target: Tensor) -> Tensor:
        return read_all([self], probe.subject, probe.inputs, target)[1]


def shares_pass(explainer: Explainer) -> TypeGuard[OnePassExplainer]:
    """A subclass that has an `attribute` of its own is called through it, like any other explainer."""
    return type(explainer).attribute is OnePassExplainer.attribute


def read_all(
    explainers: Sequence[OnePassExplainer], subject: Subject, inputs: Inputs, target: Tensor | None
) -> list[Tensor]:
    """The model's outputs, then each explainer's result. With no target, the task's default is explained."""
    chunks = [
        _read_chunk(explainers, subject, inputs[rows], None if target is None else target[rows])
        for rows in subject.chunks(len(inputs))
    ]
    return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*chunks, strict=True)]


def _read_chunk(
    explainers: Sequence[OnePassExplainer], subject: Subject, inputs: Inputs, target: Tensor | None
) -> list[Tensor]:
    layers = list(dict.fromkeys(layer for one in explainers for layer in one.layers(subject)))
    if any(layer.layout.tokens for layer in layers):
        check_size(inputs.values, subject.modality.grid)
    to_inputs = any(one.wants_gradient for one in explainers)
    backward = to_inputs or bool(layers)
    leaf = subject.leaf(inputs).detach().requires_grad_() if backward else inputs.values
    # Folding a BatchNorm changes what the convolution before it gives.
    plain = any(layer.ends_in_convolution for layer in layers) or subject.view is None
    recorders: dict[type, Any] = {one.recorder: one.recorder() for one in explainers if one.recorder}
    with torch.set_grad_enabled(backward), subject.without_tf32():
        with tapped(layers) as activations, ExitStack() as stack:
            for recorder in recorders.values():
                stack.enter_context(recorder)
            given = subject.modality.with_leaf(inputs, leaf) if backward else inputs
            outputs = subject.call(given, exact=True, plain=plain)
        if not plain and subject.view is None:
            # The faster view gave up half way, so the hooks have counted two calls.
            return _read_chunk(explainers, subject, inputs, target)
        for layer in layers:
            if layer not in activations or len(layer.grid(activations[layer])) != len(inputs):
                raise ValueError(
                    f"The layer {layer.name!r} did not see this whole batch in one call. If the model loops "
                    "over samples, set `chunk_size=1`; if it branches, choose a `layer` that all pass."
                )
        gradients: Sequence[Tensor] = []
        if backward:
            score = subject.task.score(outputs, subject.task.target(outputs) if target is None else target)
            sources = [activations[layer] for layer in layers] + [leaf] * to_inputs
            gradients = torch.autograd.grad(score.sum(), sources, materialize_grads=True)
    grids = {
        layer: (layer.grid(widen(activations[layer].detach())), layer.grid(widen(gradient)))
        for layer, gradient in zip(layers, gradients, strict=False)
    }
    trace = Trace(subject, inputs, gradients[-1] if to_inputs else torch.empty(0), grids, recorders)
    return [outputs.detach(), *(one.read(trace) for one in explainers)]
