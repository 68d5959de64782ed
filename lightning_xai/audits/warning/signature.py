"""What the early-warning detector sees of a sample: a few views, each of bounded width."""

from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.layers import Layer, Layout, Order, watching
from lightning_xai.core.private import plain_name
from lightning_xai.core.probe import Probe
from lightning_xai.core.subject import Subject
from lightning_xai.core.trace import OnePassExplainer, Trace
from lightning_xai.explainers.layer_search import layers_of

DEPTHS = (0.25, 0.5, 0.75)
MAX_CHANNELS = 128
MAX_WIDTH = 512


class _Loose(Layer):
    """A layer that does not lie over an image. Its positions, if it has any, make one row."""

    def grid(self, activation: Tensor) -> Tensor:
        if self.layout.order == "channels_last":
            activation = activation.transpose(1, 2)
        return activation.reshape(*activation.shape[:2], 1, -1)


@dataclass(frozen=True)
class SavedLayer:
    """A layer by name, so that it can be saved. Its layout has no rows unless it lies over the image."""

    name: str
    call: int
    layout: Layout
    convolved: bool

    @classmethod
    def of(cls, layer: Layer) -> "SavedLayer":
        return cls(plain_name(layer.name), layer.call, layer.layout, layer.ends_in_convolution)

    def layer(self, model: nn.Module) -> Layer:
        name, module = next(entry for entry in model.named_modules() if plain_name(entry[0]) == self.name)
        return (Layer if self.layout.rows else _Loose)(name, module, self.call, self.layout, self.convolved)


class Readout(OnePassExplainer):
    """(B, 2, channels): each channel's activation, and its attribution, activation times gradient.

    Inner layers give the log of the mean magnitude over positions. The final layer keeps its signs.
    """

    def __init__(self, taps: tuple[SavedLayer, ...], final: bool) -> None:
        super().__init__()
        self.taps, self.final = taps, final

    def layers(self, subject: Subject) -> list[Layer]:
        return [tap.layer(subject.model) for tap in self.taps]

    def read(self, trace: Trace) -> Tensor:
        parts = []
        for layer in self.layers(trace.subject):
            most = MAX_WIDTH if self.final else MAX_CHANNELS
            activation, gradient = (_thinned(tensor, most) for tensor in trace.layers[layer])
            both = activation, activation * gradient
            if self.final:
                parts.append(torch.stack([tensor.flatten(1) for tensor in both], 1))
                continue
            size = torch.stack([_mean(tensor.abs(), layer, trace) for tensor in both], 1)
            # The floor keeps a channel that is nearly silent from dominating.
            parts.append((size + 0.01 * size.mean(2, keepdim=True) + 1e-20).log())
        return torch.cat(parts, 2)


def _mean(grid: Tensor, layer: Layer, trace: Trace) -> Tensor:
    present = trace.subject.modality.present(trace.inputs)
    if present is None or layer.layout.order != "channels_last":
        return grid.mean((2, 3))
    # Padding depends on the rest of the batch.
    kept = present[:, None]
    return (grid[:, :, 0] * kept).sum(2) / kept.sum(2).clamp(min=1)


def _thinned(columns: Tensor, most: int) -> Tensor:
    return columns[:, :: -(-columns.shape[1] // most)]


def choose_readers(subject: Subject) -> dict[str, Readout]:
    """Readers of the `inner` layers and of the `final` one, as far as the model has any with a gradient."""
    try:
        subject.need_gradients()
    except NotApplicable:
        return {}
    loose = _loose_layers(subject)
    flat = [layer for layer, shape in loose.items() if shape.numel() == shape[1] != subject.task.width]
    inner = [layer for layer, shape in loose.items() if shape.numel() != subject.task.width]
    with suppress(NotApplicable):
        inner = layers_of(subject).live or inner
    chosen = {"inner": _spread(inner), "final": flat[-1:]}
    saved = {role: tuple(map(SavedLayer.of, layers)) for role, layers in chosen.items() if layers}
    return {role: Readout(layers, role == "final") for role, layers in saved.items()}


def _spread(layers: list[Layer]) -> list[Layer]:
    """Near each depth, the outermost module: a whole block's output carries more than one of its branches."""

    def near(depth: float) -> Layer:
        def preference(at: int) -> tuple[bool, bool, int, float]:
            away = abs((at + 1) / len(layers) - depth)
            return away > 0.125, layers[at].ends_in_convolution, layers[at].name.count("."), away

        return layers[min(range(len(layers)), key=preference)]

    return list(dict.fromkeys(map(near, DEPTHS))) if layers else []


def _loose_layers(subject: Subject) -> dict[Layer, torch.Size]:
    """The calls that give a vector or a sequence for each sample, and whose output moves with the input."""
    one = subject.sample[:1]
    names = {module: name for name, module in subject.model.named_modules() if plain_name(name)}

    def outputs(leaf: Tensor) -> dict[Layer, Tensor]:
        seen: dict[Layer, Tensor] = {}

        def see(module: nn.Module, call: int, output: Tensor) -> None:
            if order := _order(output.shape, subject):
                # The faster view may fold a later normalisation into this output.
                folded = not subject.modality.grid or isinstance(module, nn.Conv2d)
                layer = _Loose(names[module], module, call, Layout(order, 0, 0), folded)
                seen[layer] = output.detach().clone()

        with watching(names, see), torch.enable_grad():
            subject.call(subject.modality.with_leaf(one, leaf.requires_grad_()), exact=True, plain=True)
        return seen

    leaf = subject.leaf(one).detach()
    noise = torch.randn(leaf.shape, generator=torch.Generator().manual_seed(0)).to(leaf)
    before, after = outputs(leaf.clone()), outputs(leaf + noise * (1 + leaf.abs()))
    return {layer: a.shape for layer, a in before.items() if not torch.equal(a, after.get(layer, a))}


def _order(shape: torch.Size, subject: Subject) -> Order | None:
    """Where the channels are in an output for one sample, or None if it is no vector or sequence."""
    grid, present = subject.modality.grid, subject.modality.present(subject.sample)
    if len(shape) < 2 or shape[0] != 1:
        return None
    if len(shape) == 2 or (grid and shape[2:] == (1,) * len(grid)):
        return "channels_first"
    if len(shape) > 3 or min(shape[1:]) == 1 or len(grid) > 1:
        return None
    if present is not None:
        return "channels_last" if shape[1] == present.shape[1] else None
    return "channels_first"


def views(probe: Probe, readers: dict[str, Readout]) -> dict[str, Tensor]:
    """Each view as (B, width) on the CPU. None of them needs a label or a clean twin."""
    read = {role: probe.attribution(reader) for role, reader in readers.items()}
    subject = probe.subject
    # In at least float32, so that a saved detector means the same at any precision.
    outputs = probe.outputs if subject.precision.is_exact else subject.outputs(probe.inputs, exact=True)
    found = {name: _thinned(own, MAX_WIDTH) for name, own in probe.modality.statistics(probe.inputs).items()}
    if "inner" in read:
        found["inner_activations"], found["inner_attributions"] = read["inner"].unbind(1)
    if "final" in read:
        found["final_activations"], found["final_attributions"] = F.normalize(read["final"], dim=2).unbind(1)
    else:
        found["outputs"] = _thinned(probe.task.filled(outputs).flatten(1), MAX_WIDTH)
    found |= probe.task.uncertainty(outputs)
    return {name: view.cpu().float().nan_to_num(0, 0, 0) for name, view in found.items()}
