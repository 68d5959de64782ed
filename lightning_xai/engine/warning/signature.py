"""What the early-warning detector sees of a sample: a few views, each of bounded width."""

from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.checks import NotApplicable
from lightning_xai.engine.model.subject import Subject
from lightning_xai.engine.probe import Probe
from lightning_xai.explainers.layouts import Layout, Order
from lightning_xai.explainers.taps import Layer, plain_name, watching
from lightning_xai.explainers.trace import Reader, Trace
from lightning_xai.features.base import widen
from lightning_xai.features.inputs import Inputs
from lightning_xai.features.tokens import attended
from lightning_xai.metrics import spectrum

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
class Tap:
    """A layer by name, so that it can be saved. Its layout has no rows unless it lies over the image."""

    name: str
    call: int
    layout: Layout
    convolved: bool

    @classmethod
    def of(cls, layer: Layer) -> "Tap":
        return cls(plain_name(layer.name), layer.call, layer.layout, layer.ends_in_convolution)

    def layer(self, model: nn.Module) -> Layer:
        name, module = next(entry for entry in model.named_modules() if plain_name(entry[0]) == self.name)
        return (Layer if self.layout.rows else _Loose)(name, module, self.call, self.layout, self.convolved)


class Channels(Reader):
    """(B, 2, channels): each channel's activation, and its attribution, activation times gradient.

    Inner layers give the log of the mean magnitude over positions. The final layer keeps its signs.
    """

    def __init__(self, taps: tuple[Tap, ...], final: bool) -> None:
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
            size = torch.stack([_mean(tensor.abs(), layer, trace.inputs) for tensor in both], 1)
            # The floor keeps a channel that is nearly silent from dominating.
            parts.append((size + 0.01 * size.mean(2, keepdim=True) + 1e-20).log())
        return torch.cat(parts, 2)


def _mean(grid: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
    if not inputs.is_text or layer.layout.order != "channels_last":
        return grid.mean((2, 3))
    # Padding depends on the rest of the batch.
    kept = attended(inputs)[:, None]
    return (grid[:, :, 0] * kept).sum(2) / kept.sum(2).clamp(min=1)


def _thinned(columns: Tensor, most: int) -> Tensor:
    return columns[:, :: -(-columns.shape[1] // most)]


def choose_readers(subject: Subject) -> dict[str, Channels]:
    """Readers of the `inner` layers and of the `final` one, as far as the model has any with a gradient."""
    try:
        subject.need_gradients()
    except NotApplicable:
        return {}
    loose = _loose_layers(subject)
    flat = [layer for layer, shape in loose.items() if shape.numel() == shape[1] != subject.reading.width]
    inner = [layer for layer, shape in loose.items() if shape.numel() != subject.reading.width]
    if subject.sample.is_image:
        with suppress(NotApplicable):
            inner = subject.layers.live or inner
    chosen = {"inner": _spread(inner), "final": flat[-1:]}
    return {
        role: Channels(tuple(map(Tap.of, layers)), role == "final")
        for role, layers in chosen.items()
        if layers
    }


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
    names = {module: name for name, module in subject.model.named_modules() if name not in ("", "_orig_mod")}

    def outputs(leaf: Tensor) -> dict[Layer, Tensor]:
        seen: dict[Layer, Tensor] = {}

        def see(module: nn.Module, call: int, output: Tensor) -> None:
            if order := _order(output.shape, one):
                # The faster view may fold a later normalisation into this output.
                folded = not one.is_image or isinstance(module, nn.Conv2d)
                layer = _Loose(names[module], module, call, Layout(order, 0, 0), folded)
                seen[layer] = output.detach().clone()

        with watching(names, see), torch.enable_grad():
            subject.call(subject.with_leaf(one, leaf.requires_grad_()), exact=True, plain=True)
        return seen

    leaf = subject.leaf(one).detach()
    noise = torch.randn(leaf.shape, generator=torch.Generator().manual_seed(0)).to(leaf)
    before, after = outputs(leaf.clone()), outputs(leaf + noise * (1 + leaf.abs()))
    return {layer: a.shape for layer, a in before.items() if not torch.equal(a, after.get(layer, a))}


def _order(shape: torch.Size, one: Inputs) -> Order | None:
    if len(shape) < 2 or shape[0] != 1:
        return None
    if len(shape) == 2 or (one.is_image and shape[2:] == (1, 1)):
        return "channels_first"
    if len(shape) > 3 or min(shape[1:]) == 1 or one.is_image:
        return None
    if one.is_text:
        return "channels_last" if shape[1] == one.values.shape[1] else None
    return "channels_first"


def _input_views(inputs: Inputs) -> dict[str, Tensor]:
    if inputs.is_text:
        return {"input": attended(inputs).sum(1, keepdim=True).float().log1p()}
    values = widen(inputs.values)
    if not inputs.is_image:
        return {"input": _thinned(values.reshape(len(values), -1), MAX_WIDTH)}
    # Apart, since clean images vary far more in tone, and would hide a change of texture.
    return {"input": spectrum.texture(values), "tone": _thinned(spectrum.tone(values), MAX_WIDTH)}


def views(probe: Probe, readers: dict[str, Channels]) -> dict[str, Tensor]:
    """Each view as (B, width) on the CPU. None of them needs a label or a clean twin."""
    read = {role: probe.attribution(reader) for role, reader in readers.items()}
    subject = probe.subject
    # In at least float32, so that a saved detector means the same at any precision.
    outputs = probe.outputs if subject.precision.is_exact else subject.outputs(probe.inputs, exact=True)
    found = _input_views(probe.inputs)
    if "inner" in read:
        found["inner_activations"], found["inner_attributions"] = read["inner"].unbind(1)
    if "final" in read:
        found["final_activations"], found["final_attributions"] = F.normalize(read["final"], dim=2).unbind(1)
    else:
        found["outputs"] = _thinned(outputs, MAX_WIDTH)
    if subject.reading.classifies:
        logits = subject.reading.logits(outputs).cpu().double()
        first = logits.topk(1).indices
        # The log odds against the prediction order samples as 1 - MSP does, and do not round to 0.
        others = logits.scatter(1, first, -torch.inf).logsumexp(1, keepdim=True)
        found["msp"] = others - logits.gather(1, first)
        # Probabilities have lost the logits' common level, which is all that energy measures.
        if subject.reading.kind == "logits" and subject.reading.width > 1:
            found["energy"] = -logits.logsumexp(1, keepdim=True)
    return {name: view.cpu().float().nan_to_num(0, 0, 0) for name, view in found.items()}
