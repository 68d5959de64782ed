"""Attention roll-out (Abnar and Zuidema, 2020)."""

import torch
from torch import Tensor

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.layers import Layer, Layout, check_size
from lightning_xai.core.probe import Probe
from lightning_xai.core.subject import Subject
from lightning_xai.core.trace import OnePassExplainer, Trace
from lightning_xai.explainers.attention import Attention
from lightning_xai.explainers.layer_search import layers_of

ELSE = "Use `saliency`, or on images `grad_cam`."


def roll_out(row: Tensor, layers: list[Tensor]) -> Tensor:
    """A (B, N) row times each layer's row-normalised mean of attention and identity, the last layer first."""
    for attention in reversed(layers):
        row = row / (attention.sum(2) + 1)
        row = row + (row[:, None] @ attention)[:, 0]
    return row


def _parts(maps: list[Tensor], count: int) -> tuple[list[Tensor], Tensor | None]:
    """The self-attention layers, and the weights with which a head pools their tokens, if one does."""
    if not maps:
        raise NotApplicable("Attention roll-out needs softmax attention, and this model has none. " + ELSE)
    tokens = maps[0].shape[-1]
    layers = [weights for weights in maps if weights.shape == (count, tokens, tokens)]
    pooling = [
        w for w in maps[len(layers) :] if w.shape[:2] == (count, 1) and w.shape[2] in (tokens, tokens + 1)
    ]
    if not layers or len(layers) + len(pooling) != len(maps):
        shapes = ", ".join(dict.fromkeys(f"{len(w) / count:g} x {w.shape[1]} x {w.shape[2]}" for w in maps))
        raise NotApplicable(
            "Attention roll-out needs global attention over one set of tokens, but this model attends "
            "within windows, across channels, or over tokens that change between stages "
            f"(windows x queries x keys: {shapes}). {ELSE}"
        )
    return layers, torch.stack([w[:, 0, -tokens:] for w in pooling]).mean(0) if pooling else None


def _layer(subject: Subject, tokens: int) -> Layer:
    if len(layers_of(subject).frames) > 1:
        raise NotApplicable(
            "Attention roll-out follows one pass, and this model has several flips or crops. Use `grad_cam`."
        )
    for layer in layers_of(subject).grids:
        if layer.layout.tokens == tokens and layer.layout.order != "channel_tokens":
            return layer
    raise NotApplicable(
        f"Attention roll-out needs attention between image patches, and this model's {tokens} positions "
        "are not a grid of patch tokens. Use `grad_cam`."
    )


def _start(subject: Subject, layout: Layout, like: Tensor) -> Tensor:
    """The class token where the head reads one, and otherwise the mean over the patches."""
    extras = layers_of(subject).read_by_head(layout).clone()
    extras[layout.patches] = False
    row = like.new_zeros(len(extras))
    row[extras.nonzero()[0] if extras.any() else layout.patches] = 1
    return (row / row.sum()).expand(len(like), -1)


class AttentionRollout(OnePassExplainer):
    """The class token's attention to each patch or token, multiplied through the layers.

    Where the head reads no class token, it follows the head: its attention pooling, or the mean over patches.
    """

    spatial = True
    recorder = Attention

    def check(self, probe: Probe) -> None:
        subject, one = probe.subject, probe.subject.sample[:1]
        with Attention() as attention, torch.no_grad():
            subject.call(one, exact=True, plain=True)
        tokens = _parts(attention.maps, 1)[0][0].shape[-1]
        if probe.modality.grid:
            _layer(subject, tokens)
        elif (present := probe.modality.present(one)) is None or tokens != present.shape[1]:
            raise NotApplicable(
                "Attention roll-out needs attention between the input's own patches or tokens."
            )
        elif not attention.maps[0][0, 0, 1:].any():
            raise NotApplicable(
                "Attention roll-out reads the first token, which attends to no other in this model."
            )

    def read(self, trace: Trace) -> Tensor:
        layers, row = _parts(trace.recorders[Attention].maps, len(trace.inputs))
        if not (grid := trace.subject.modality.grid):
            first = torch.eye(1, layers[0].shape[-1]).to(layers[0]).expand(len(trace.inputs), -1)
            return roll_out(first if row is None else row, layers)
        check_size(trace.inputs.values, grid)
        layout = (layer := _layer(trace.subject, layers[0].shape[-1])).layout
        row = roll_out(_start(trace.subject, layout, layers[0]) if row is None else row, layers)
        return layer.frame.enlarged(row[:, None, layout.patches].unflatten(2, layout.size), grid, grid)
