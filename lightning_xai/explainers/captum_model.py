"""The model as Captum is shown it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_xai.explainers.taps import Layer, watching
from lightning_xai.features.inputs import Inputs

if TYPE_CHECKING:
    from lightning_xai.engine.model.subject import Subject


class Tap(nn.Module):
    """Stands for a layer. Captum hooks it, and so sees one call's output, as (B, C, rows, columns)."""

    def forward(self, grid: Tensor) -> Tensor:
        return grid.clone()


class Shown(nn.Module):
    """Maps a batch to the scores that explanations explain. The user's modules are its descendants.

    Args:
        embedded: Whether Captum is given a text's embeddings, rather than its token ids.
        hooked: Whether Captum hooks modules. It then expects one call of each, so batches cannot be split.
    """

    def __init__(
        self, subject: "Subject", inputs: Inputs, layer: Layer | None, embedded: bool, hooked: bool
    ) -> None:
        super().__init__()
        self.model, self.tap = subject.model, None if layer is None else Tap()
        self.subject, self.inputs, self.layer = subject, inputs, layer
        self.embedded, self.hooked = embedded, hooked
        self.widest = 1

    def forward(self, values: Tensor, rows: Tensor) -> Tensor:
        """Captum repeats `rows` as it repeats samples, which keeps each with its attention mask."""
        subject, inputs = self.subject, self.inputs[rows]
        values = inputs.arrange(values)
        inputs = subject.with_leaf(inputs, values) if self.embedded else inputs.with_values(values)
        self.widest = max(self.widest, len(inputs))
        if self.hooked and len(inputs) > subject.chunk_size:
            raise ValueError(
                f"This Captum method needs {len(inputs)} inputs in one model call, and `chunk_size` is "
                f"{subject.chunk_size}. Raise `chunk_size`, or ask for fewer samples or baselines."
            )
        with watching([self.layer.module] if self.layer else [], self._through_tap):
            outputs = [
                subject.call(inputs[part], exact=True, plain=True) for part in subject.chunks(len(rows))
            ]
        return subject.reading.scores(torch.cat(outputs))

    def _through_tap(self, module: nn.Module, call: int, output: Tensor) -> Tensor | None:
        if self.layer is None or self.tap is None or call != self.layer.call:
            return None
        result = output.clone()
        self.layer.grid(result).copy_(self.tap(self.layer.grid(output).contiguous()))
        return result


@contextmanager
def unmarked(model: nn.Module) -> Iterator[None]:
    """Captum sets and deletes attributes, swaps weights, and leaves its hooks behind when it fails."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    hooks = [
        (table, dict(table))
        for _, saved in attributes
        for name, table in saved.items()
        if "_hooks" in name and isinstance(table, dict)
    ]
    weights = [(weight, weight.data) for weight in model.parameters()]
    try:
        yield
    finally:
        for table, saved in attributes + hooks:
            for name in table.keys() - saved.keys():
                del table[name]
            table.update(saved)
        for weight, data in weights:
            weight.data = data
