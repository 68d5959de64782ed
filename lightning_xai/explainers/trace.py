"""One forward and one backward pass, which several explainers read."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from lightning_xai.explainers.attention import Attention
from lightning_xai.explainers.base import Explainer
from lightning_xai.explainers.taps import Layer, tapped
from lightning_xai.features.base import widen
from lightning_xai.features.inputs import Inputs

if TYPE_CHECKING:
    from lightning_xai.engine.model.subject import Subject
    from lightning_xai.engine.probe import Probe


@dataclass
class Trace:
    """What one pass over one chunk gave.

    Attributes:
        gradient: Of the target's score, with respect to the inputs or the tokens' embeddings.
        layers: Each tapped layer's activation and gradient, both as (B, C, rows, columns).
        attention: Each attention layer's weights, averaged over its heads.
    """

    subject: "Subject"
    inputs: Inputs
    gradient: Tensor
    layers: dict[Layer, tuple[Tensor, Tensor]]
    attention: list[Tensor]


class Reader(Explainer):
    """An explainer that needs no more than one pass. It says what it wants from it, and reads it."""

    wants_gradient = False
    wants_attention = False

    def layers(self, subject: "Subject") -> list[Layer]:
        return []

    def read(self, trace: Trace) -> Tensor:
        raise NotImplementedError

    def attribute(self, probe: "Probe", target: Tensor) -> Tensor:
        return read_all([self], probe.subject, probe.inputs, target)[1][0]


def shares_pass(explainer: Explainer) -> TypeGuard[Reader]:
    """A subclass that has an `attribute` of its own is called through it, like any other explainer."""
    return type(explainer).attribute is Reader.attribute


def read_all(
    readers: Sequence[Reader], subject: "Subject", inputs: Inputs, target: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The model's outputs and each reader's result. With no target, each sample's prediction is explained."""
    chunks = [
        _read_chunk(readers, subject, inputs[rows], None if target is None else target[rows])
        for rows in subject.chunks(len(inputs))
    ]
    outputs, *results = (
        parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*chunks, strict=True)
    )
    return outputs, results


def _read_chunk(
    readers: Sequence[Reader], subject: "Subject", inputs: Inputs, target: Tensor | None
) -> list[Tensor]:
    layers = list(dict.fromkeys(layer for reader in readers for layer in reader.layers(subject)))
    if any(layer.layout.tokens for layer in layers):
        subject.layers.check_size(inputs)
    to_inputs = any(reader.wants_gradient for reader in readers)
    backward = to_inputs or bool(layers)
    leaf = subject.leaf(inputs).detach().requires_grad_() if backward else inputs.values
    # Folding a BatchNorm changes what the convolution before it gives.
    plain = any(layer.ends_in_convolution for layer in layers) or subject.view is None
    attention = Attention()
    with torch.set_grad_enabled(backward), subject.without_tf32():
        with ExitStack() as stack:
            activations = stack.enter_context(tapped(layers))
            if any(reader.wants_attention for reader in readers):
                stack.enter_context(attention)
            outputs = subject.call(
                subject.with_leaf(inputs, leaf) if backward else inputs, exact=True, plain=plain
            )
        if not plain and subject.view is None:
            # The faster view gave up half way, so the hooks have counted two calls.
            return _read_chunk(readers, subject, inputs, target)
        for layer in layers:
            if layer not in activations or len(layer.grid(activations[layer])) != len(inputs):
                raise ValueError(
                    f"The layer {layer.name!r} did not see this whole batch in one call. If the model loops "
                    "over samples, set `chunk_size=1`; if it branches, choose a `layer` that all pass."
                )
        gradients: Sequence[Tensor] = []
        if backward:
            target = subject.reading.predictions(outputs) if target is None else target
            score = subject.reading.scores(outputs).gather(1, target[:, None]).sum()
            sources = [activations[layer] for layer in layers] + [leaf] * to_inputs
            gradients = torch.autograd.grad(score, sources, materialize_grads=True)
    grids = {
        layer: (layer.grid(widen(activations[layer].detach())), layer.grid(widen(gradient)))
        for layer, gradient in zip(layers, gradients, strict=False)
    }
    trace = Trace(subject, inputs, gradients[-1] if to_inputs else torch.empty(0), grids, attention.maps)
    return [outputs.detach(), *(reader.read(trace) for reader in readers)]
