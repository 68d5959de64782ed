"""Find, by probing, which of a model's layers lie over the image and which of them the output reads.

The answer follows from the model's structure wherever that can give it, so that training does not change it.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.layers import WHOLE, Frame, Layer, Layout, Order, Size, find_module, keep, watching
from lightning_xai.core.subject import Subject
from lightning_xai.explainers.frames import Frames
from lightning_xai.explainers.layouts import evidence, halves, layouts, proportioned

# The locality that shows a layout to be right. By chance it stays well below.
LOCAL = 0.1
# Cells that follow single halves this sharply, but not their own, have been shuffled.
SHARP = 0.6
# The draws of a random model on which its views of the image must be the same.
DRAWS = 12
ELSE = "Use `saliency` or `integrated_gradients`."


@dataclass(eq=False)
class Seen:
    """One call of one module on one image."""

    module: nn.Module
    call: int
    output: Tensor
    options: list[Layout]
    ends_in_convolution: bool
    # The (C, rows, columns) of the latest convolution over the image.
    convolved: Size
    gradient: Tensor | None = None
    frame: Frame | None = WHOLE
    certain: Layout | None = None
    # How far the output moved for each disturbed half, summed over the channels of each possible order.
    moved: defaultdict[Order, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def layers_of(subject: Subject) -> "Layers":
    if Layers not in subject.memo:
        subject.memo[Layers] = Layers(subject)
    return subject.memo[Layers]


class Layers:
    """The grids of a model.

    Attributes:
        grids: Every call whose output lies over the image, in the order in which they end.
        live: Those of them whose grid the output reads.
        frames: How the image lies in each of the model's views of it, or None where that cannot be undone.
    """

    def __init__(self, subject: Subject) -> None:
        if len(subject.modality.grid) != 2:
            raise NotApplicable(
                "Layer maps need images. For tables and text use `saliency` or `integrated_gradients`."
            )
        subject.need_gradients()
        self._model = subject.model
        self._names = {module: name for name, module in subject.model.named_modules()}
        self._image: Size = subject.modality.grid
        calls, self.frames = self._clean_pass(subject, 0)
        if subject.random and any(self._clean_pass(subject, n)[1] != self.frames for n in range(1, DRAWS)):
            raise NotApplicable(f"The model flips or crops its images at random. {ELSE}")
        self._unplaced = {seen.module for seen in calls if seen.frame is None}
        calls = [seen for seen in calls if seen.frame is not None]
        self._settle_convolutions(calls)
        for frame in dict.fromkeys(seen.frame for seen in calls if seen.certain is None):
            doubtful = [seen for seen in calls if seen.certain is None and seen.frame == frame]
            self._disturb(subject, doubtful, frame or WHOLE)
        self.grids: list[Layer] = []
        self.live: list[Layer] = []
        self._read: dict[Layout, Tensor] = {}
        by_shape: dict[Size, Layout] = {}
        for seen in calls:
            if not (layout := seen.certain or _likeliest(seen, by_shape)):
                continue
            by_shape[seen.output.shape] = layout
            place = layout, seen.ends_in_convolution, seen.frame or WHOLE
            layer = Layer(self._names[seen.module], seen.module, seen.call, *place)
            self.grids.append(layer)
            if seen.gradient is not None and layout.grid(seen.gradient).any():
                self.live.append(layer)
            if seen.gradient is not None and layout.tokens:
                self._read[layout] = layout.sequence(seen.gradient)[0].ne(0).any(0)

    def _clean_pass(self, subject: Subject, draw: int) -> tuple[list[Seen], set[Frame | None]]:
        calls: list[Seen] = []
        options_of = cache(layouts)
        convolved: Size = ()
        fresh: Tensor | None = None

        def see(module: nn.Module, call: int, output: Tensor) -> Tensor | None:
            nonlocal convolved, fresh
            if not (options := options_of(output.shape, self._image)):
                return None
            convolution = output is fresh or "Convolution" in type(output.grad_fn).__name__
            if convolution and output.ndim == 4 and proportioned(output.shape[2:], self._image):
                convolved = output.shape[1:]
            kept, copy = keep(output)
            fresh = copy if convolution else None
            calls.append(Seen(module, call, kept, options, convolution, convolved))
            return copy

        one = replace(subject.sample[:1], draws=torch.tensor([draw], device=subject.device))
        one = one.with_values(one.values.detach().requires_grad_())
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            with watching(self._names, see), Frames(one.values) as frames:
                outputs = subject.call(one, exact=True, plain=True)
            # NaN survives a product with zero, so a head or a branch that starts at zero hides nothing.
            poison, kept = torch.full_like(outputs, torch.nan), [seen.output for seen in calls]
            gradients = torch.autograd.grad(outputs, kept, poison, allow_unused=True) if kept else ()
        for seen, gradient in zip(calls, gradients, strict=True):
            seen.frame = frames.of(seen.output)
            seen.output, seen.gradient = seen.output.detach(), gradient
        return calls, frames.found

    def _settle_convolutions(self, calls: list[Seen]) -> None:
        """A convolution's axes are known, and so are those of an output that can only be read like it."""
        shapes = {seen.convolved for seen in calls}
        for seen in calls:
            shape, usual = seen.output.shape, seen.options[0]
            if usual.order != "channels_first" or not proportioned(usual.size, self._image):
                continue
            pooled = shape[1:2] == seen.convolved[:1] and shape[2:] < seen.convolved[1:]
            like_one = shape[2:] == seen.convolved[1:] or shape[1:] in shapes or pooled
            transposable = proportioned(shape[1:3], self._image) and any(
                shape[1:3] == other[1:] for other in shapes
            )
            if like_one and (seen.ends_in_convolution or not transposable):
                seen.certain = usual

    def _disturb(self, subject: Subject, calls: list[Seen], frame: Frame) -> None:
        """Add noise to each half of the frame, and note how far each cell of each layout moves."""
        by_call = {(seen.module, seen.call): seen for seen in calls}
        four = subject.sample[torch.zeros(4, dtype=torch.long)]
        noise = torch.randn(four.values.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
        parts = frame.enlarged(halves(self._image)[:, None].float(), self._image, self._image)
        noise = (noise * parts).to(four.values)
        four = four.with_values(four.values + noise * four.values.std().nan_to_num().clamp(min=0.1))

        def see(module: nn.Module, call: int, output: Tensor) -> None:
            if (seen := by_call.get((module, call))) is None:
                return
            for order, layout in {option.order: option for option in seen.options}.items():
                # What does not grow with the batch, such as a table of positions, is not about the image.
                shape = list(seen.output.shape)
                shape[order == "tokens_first"] = len(part)
                if list(output.shape) == shape:
                    change = (output - seen.output).abs_().sum(layout.channel_axis, keepdim=True)
                    seen.moved[order] += change.cpu().split(1, int(order == "tokens_first"))

        for rows in subject.chunks(4):
            part = four[rows]
            with watching({seen.module for seen in calls}, see), torch.no_grad():
                subject.call(part, exact=True, plain=True)

    def chosen(self, layer: str | nn.Module | None) -> Layer:
        return self.last() if layer is None else self.named(layer)

    def views(self, layer: Layer) -> list[Layer]:
        """That layer's last live call in each frame: a model may average over flips or crops."""
        return list({call.frame: call for call in self.live if call.module is layer.module}.values())

    def last(self) -> Layer:
        """The last layer over the image that the output reads, short of the head's pooling."""
        if not self.live and self._unplaced:
            raise NotApplicable(
                f"The model rearranges its images in a way that no layer map can undo. {ELSE}"
            )
        if not self.live:
            raise NotApplicable(
                "No layer of this model keeps a spatial or token grid that its output reads, so there is no "
                f"layer map to show. {ELSE}"
            )
        # A projection to queries, keys or values carries only a part of what the patches hold.
        projections = {part for module in self._names if _is_linear(module) for part in module.modules()}
        options = [layer for layer in self.live if layer.module not in projections] or self.live
        learned = [layer for layer in self.live if list(layer.module.parameters(recurse=False))]
        start = self.live.index((learned or options)[-1])
        unpooled = takewhile(
            lambda layer: layer.layout.size == self.live[start].layout.size, self.live[start:]
        )
        reach = {*self.live[:start], *unpooled}
        return ([layer for layer in options if layer in reach] or options)[-1]

    def named(self, layer: str | nn.Module) -> Layer:
        """The last live call of a module."""
        module = find_module(self._model, layer)
        if calls := [option for option in self.live if option.module is module]:
            return calls[-1]
        if any(option.module is module for option in self.grids):
            why = (
                "is dead: the output reads none of its patches, so its gradient is zero and so would every "
                "map be. A class-token head reads no patch after the last attention"
            )
        elif module in self._unplaced:
            why = "sees the image flipped or rearranged in a way that its map cannot undo"
        else:
            why = "has no spatial or token grid on these images (it may be 1x1, or never called)"
        raise NotApplicable(
            f"The layer {self._names[module]!r} {why}. Leave `layer` unset to use {self.last().name!r}."
        )

    def read_by_head(self, layout: Layout) -> Tensor:
        """Which tokens of the last sequence with this layout the output reads."""
        return self._read[layout]


def _likeliest(seen: Seen, by_shape: dict[Size, Layout]) -> Layout | None:
    """The layout that the structure suggests, unless the cells show another or show that it is wrong."""

    @cache
    def found(layout: Layout) -> tuple[float, float]:
        return evidence(torch.cat([layout.grid(part)[:, 0] for part in seen.moved[layout.order]]))

    options = [option for option in seen.options if len(seen.moved[option.order]) == 4]
    if chosen := _expected(seen, options, by_shape):
        # Once a sequence's grid has been seen, the open question is which axis holds it.
        settled = chosen in by_shape.values()
        options = [option for option in options if option.order != chosen.order or not settled]
    bar = LOCAL + (max(found(chosen)[0], 0) if chosen else 0)
    rivals = [option for option in options if found(option)[0] >= bar] if bar < 1 else []
    chosen = max(rivals, key=found, default=chosen)
    if chosen is None:
        return None
    locality, sharpness = found(chosen)
    return None if sharpness > SHARP and locality < sharpness / 2 else chosen


def _expected(seen: Seen, options: list[Layout], by_shape: dict[Size, Layout]) -> Layout | None:
    """Deep in a model every cell may see the whole image, and then only an output's origin tells its grid."""
    if (same := by_shape.get(seen.output.shape)) in options:
        return same
    # A pooled vector may have as many channels as the grid had cells.
    options = [option for option in options if seen.output.shape[option.channel_axis] > 1]
    latest = [layout for layout in reversed(by_shape.values()) if layout.order != "channel_tokens"]
    made = [option for option in options if option.grid(seen.output).shape[1:] == seen.convolved]
    widened = [layout for layout in latest if layout in options]
    strided = [half for layout in latest for half in layout.halved() if half in options]
    return next(iter(widened + made + strided), None)


def _is_linear(module: nn.Module) -> bool:
    """Low-rank adapters and quantised layers stand in for `nn.Linear` without deriving from it."""
    return hasattr(module, "in_features") and hasattr(module, "weight")
