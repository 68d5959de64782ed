"""Find, by probing, which of a model's layers lie over the image and which of them the output reads.

Each half of one image is disturbed in turn. A layout is right if the layer responds in the matching half.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_xai.checks import NotApplicable
from lightning_xai.explainers.taps import Layer, Layout, Order, keep, watching

if TYPE_CHECKING:
    from lightning_xai.engine.subject import Subject

MAX_PREFIX = 16
# The correlation between a layer's response and the disturbed half that shows it to lie over the image.
MIN_LOCALITY = 0.3

Call = tuple[nn.Module, int]


class Layers:
    """Attributes:
    grids: Every call whose output lies over the image, in the order in which they end.
    live: Those of them whose grid has a gradient.
    """

    def __init__(self, subject: "Subject") -> None:
        if not subject.sample.is_image:
            raise NotApplicable(
                "Layer maps need images. For tables and text use `saliency` or `integrated_gradients`."
            )
        subject.need_gradients()
        self.names = {module: name for name, module in subject.model.named_modules()}
        self._size = subject.sample.values.shape[2:]
        activations, gradients, convolved = self._clean_pass(subject)
        responses = self._responses(subject, activations)
        # Outputs of one shape share a layout, and early ones, where little is mixed, show it best.
        scores: defaultdict[tuple[torch.Size, Layout], dict[Call, float]] = defaultdict(dict)
        for call, by_layout in responses.items():
            for layout, halves in by_layout.items():
                scores[activations[call].shape, layout][call] = _locality(halves) if len(halves) == 4 else -1
        self.grids: list[Layer] = []
        for call, by_layout in responses.items():
            shape = activations[call].shape
            layout = max(
                by_layout,
                key=lambda option: fmean(scores[shape, option].values()) + scores[shape, option][call],
            )
            usual = layout.order == "channels_first" and (call in convolved or len(by_layout) == 1)
            if max(scores[shape, layout].values()) >= MIN_LOCALITY or (
                usual and self._convolved_size(layout, convolved, activations)
            ):
                self.grids.append(Layer(self.names[call[0]], *call, layout, call in convolved))
        self.live = [
            layer
            for layer in self.grids
            if (gradient := gradients[layer.module, layer.call]) is not None
            and bool(layer.grid(gradient).any())
        ]
        # A head that starts at zero passes no gradient to any layer.
        self.silent = not any(gradient is not None and gradient.any() for gradient in gradients.values())

    @staticmethod
    def _convolved_size(layout: Layout, convolved: set[Call], activations: dict[Call, Tensor]) -> bool:
        """A deep layer may see the whole image from every cell. A convolution's grid is a grid all the same."""
        return any(activations[call].shape[2:] == (layout.rows, layout.columns) for call in convolved)

    def _clean_pass(
        self, subject: "Subject"
    ) -> tuple[dict[Call, Tensor], dict[Call, Tensor | None], set[Call]]:
        kept: dict[Call, Tensor] = {}
        convolved: set[Call] = set()
        copies: list[Tensor] = []

        def see(module: nn.Module, call: int, output: Tensor) -> Tensor | None:
            if not any(self._layouts(output)) or _is_attention(output):
                return None
            kept[module, call], copy = keep(output)
            if "Convolution" in getattr(output.grad_fn, "name", str)() or any(
                output is known for known in copies
            ):
                convolved.add((module, call))
                copies.append(copy)
            return copy

        one = subject.sample[:1]
        with torch.enable_grad():
            with watching(self.names, see):
                outputs = subject.call(
                    one.with_values(one.values.detach().requires_grad_()), exact=True, plain=True
                )
            found = torch.autograd.grad(outputs.max(), list(kept.values()), allow_unused=True) if kept else ()
        return {call: a.detach() for call, a in kept.items()}, dict(zip(kept, found, strict=True)), convolved

    def _responses(
        self, subject: "Subject", clean: dict[Call, Tensor]
    ) -> dict[Call, dict[Layout, list[Tensor]]]:
        """For each call and each layout that its shape allows: how much each cell moved, for each half."""
        responses = {call: {layout: [] for layout in self._layouts(a)} for call, a in clean.items()}  # type: ignore[var-annotated]

        def see(module: nn.Module, call: int, output: Tensor) -> None:
            if (module, call) in clean and output.shape == clean[module, call].shape:
                change = (output - clean[module, call]).abs_()
                for layout, halves in responses[module, call].items():
                    halves.append(layout.grid(change)[0].sum(0))

        one, (height, width) = subject.sample[:1], self._size
        noise = torch.randn(one.values.shape, generator=torch.Generator().manual_seed(0)).to(one.values)
        noise *= one.values.std().nan_to_num().clamp(min=0.1)
        top, left = torch.arange(height)[:, None] < height / 2, torch.arange(width) < width / 2
        for half in (top, ~top, left, ~left):
            with watching(self.names, see), torch.no_grad():
                subject.call(
                    one.with_values(one.values + noise * half.to(noise.device)), exact=True, plain=True
                )
        return responses

    def _layouts(self, output: Tensor) -> Iterator[Layout]:
        """The layouts that fit one sample's output and the image's proportions."""
        shape = output.shape
        if len(shape) == 4 and shape[0] == 1:
            if self._proportioned(shape[2], shape[3]):
                yield Layout("channels_first", shape[2], shape[3])
            if self._proportioned(shape[1], shape[2]):
                yield Layout("channels_last", shape[1], shape[2])
        if len(shape) != 3 or 1 not in shape[:2]:
            return
        orders: list[tuple[Order, int]] = [("tokens", shape[1]), ("channel_tokens", shape[2])]
        for order, count in orders if shape[0] == 1 else [("tokens_first", shape[0])]:
            for prefix in range(min(MAX_PREFIX, count - 1) + 1 if order != "channel_tokens" else 1):
                cells = count - prefix
                ideal = round((cells * self._size[0] / self._size[1]) ** 0.5)
                for rows in range(max(1, ideal - 1), ideal + 2):
                    if cells % rows == 0 and self._proportioned(rows, cells // rows):
                        yield Layout(order, rows, cells // rows, prefix)  # type: ignore[arg-type]

    def _proportioned(self, rows: int, columns: int) -> bool:
        height, width = self._size
        if rows * columns < 2 or rows > 2 * height or columns > 2 * width:
            return False
        # Padding trims both sides alike, and rounding moves each by up to a cell.
        trimmed = abs((height - rows) - (width - columns)) <= 1
        return (
            rows == columns
            if height == width
            else trimmed or abs(rows * width - columns * height) <= 1.5 * (height + width)
        )

    def last(self) -> Layer:
        """The last layer over the image that the output reads."""
        options = self.grids if self.silent else self.live
        # A projection to queries, keys or values carries only a part of what the patches hold.
        whole = [layer for layer in options if not isinstance(layer.module, nn.Linear)]
        if not options:
            raise NotApplicable(
                "No layer of this model keeps a spatial or token grid that its output reads, so Grad-CAM has nothing "
                "to show. Use `saliency` or `integrated_gradients`."
            )
        return (whole or options)[-1]

    def named(self, layer: str | nn.Module) -> Layer:
        module = find_module(self.names, layer)
        for options in (self.live, self.grids if self.silent else []):
            if calls := [option for option in options if option.module is module]:
                return calls[-1]
        if any(option.module is module for option in self.grids):
            why = (
                "is dead: the output reads none of its patches, so its gradient is zero and so would every map be. "
                "A class-token head reads no patch after the last attention"
            )
        else:
            why = "has no spatial or token grid on these images (it may be 1x1, or never called)"
        raise NotApplicable(
            f"The layer {self.names[module]!r} {why}. Leave `layer` unset to use {self.last().name!r}."
        )


def find_module(names: dict[nn.Module, str], layer: str | nn.Module) -> nn.Module:
    """A module given as itself, by its full name, or by an end of its name that no other shares."""
    if isinstance(layer, nn.Module):
        if layer not in names:
            raise ValueError("The `layer` is not a part of the audited model. Give it by name.")
        return layer
    matches = [module for module, name in names.items() if name == layer]
    matches = matches or [module for module, name in names.items() if name.endswith(f".{layer}")]
    if len(matches) != 1:
        choices = [names[module] for module in matches] or [
            name for name in names.values() if 0 < len(name.split(".")) < 3
        ]
        raise ValueError(
            f"{layer!r} does not name one layer of the model. Choose from: {', '.join(filter(None, choices[-40:]))}."
        )
    return matches[0]


def _is_attention(output: Tensor) -> bool:
    square = output.shape[-1] == output.shape[-2]
    return square and bool((output.detach().sum(-1) - 1).abs().max() < 1e-3)


def _locality(halves: list[Tensor]) -> float:
    """The weaker, over the two axes, of the correlations between a cell's response and its half."""
    scores = []
    for axis, (first, second) in enumerate((halves[:2], halves[2:])):
        if first.shape[axis] > 1:
            contrast = (first - second) / (first + second).clamp(min=1e-30)
            side = ((first.shape[axis] - 1) / 2 - torch.arange(first.shape[axis], device=first.device)).sign()
            side = side.unsqueeze(1 - axis).expand_as(contrast)
            scores.append(
                float(
                    torch.cosine_similarity(
                        (contrast - contrast.mean()).flatten(), side.flatten(), 0
                    ).nan_to_num()
                )
            )
    return min(scores)
