"""The model as Captum is shown it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.layers import Layer, watching
from lightning_xai.core.private import hook_tables
from lightning_xai.core.probe import Probe


class LayerProxy(nn.Module):
    """Stands for a layer. Captum hooks it, and so sees one call's output, as (B, C, rows, columns)."""

    def forward(self, grid: Tensor) -> Tensor:
        return grid.clone()


class CaptumModel(nn.Module):
    """Maps a batch to each sample's score for its target. The user's modules are its descendants.

    Args:
        at_leaf: Whether Captum is given the tensor that gradients are taken at, rather than the inputs.
        hooked: Whether Captum hooks modules. It then expects one call of each, so batches cannot be split.
    """

    def __init__(
        self, probe: Probe, target: Tensor, layer: Layer | None, at_leaf: bool, hooked: bool
    ) -> None:
        super().__init__()
        self.model, self.proxy = probe.subject.model, None if layer is None else LayerProxy()
        self.probe, self.target, self.layer, self.at_leaf, self.hooked = probe, target, layer, at_leaf, hooked
        self.widest = 1

    def forward(self, values: Tensor, rows: Tensor) -> Tensor:
        """Captum repeats `rows` as it repeats samples, which keeps each with its attention mask."""
        subject, modality, inputs = self.probe.subject, self.probe.modality, self.probe.inputs[rows]
        values = modality.arrange(values)
        inputs = modality.with_leaf(inputs, values) if self.at_leaf else inputs.with_values(values)
        self.widest = max(self.widest, len(inputs))
        filled = len(inputs) < subject.least and (self.layer is None or subject.least > 2)
        split = len(inputs) > subject.chunk_size and (subject.random or subject.least > 2)
        if self.hooked and (filled or split):
            raise NotApplicable(
                f"This Captum method hooks the model and needs a call on {len(inputs)} inputs, which this "
                "model cannot be given. Use `saliency` or `integrated_gradients`."
            )
        if self.hooked and len(inputs) > subject.chunk_size:
            raise ValueError(
                f"This Captum method needs {len(inputs)} inputs in one model call, and `chunk_size` is "
                f"{subject.chunk_size}. Raise `chunk_size`, or ask for fewer samples or baselines."
            )
        with watching([self.layer.module] if self.layer else [], self._through_proxy):
            outputs = [
                subject.call(inputs[part], exact=True, plain=True) for part in subject.chunks(len(rows))
            ]
        return subject.task.score(torch.cat(outputs), self.target[rows])[:, None]

    def _through_proxy(self, module: nn.Module, call: int, output: Tensor) -> Tensor | None:
        if self.layer is None or self.proxy is None or call != self.layer.call:
            return None
        result = output.clone()
        self.layer.grid(result).copy_(self.proxy(self.layer.grid(output).contiguous()))
        return result


@contextmanager
def unmarked(model: nn.Module) -> Iterator[None]:
    """Captum sets and deletes attributes, swaps weights, and leaves its hooks behind when it fails."""
    tables = [(table, dict(table)) for part in model.modules() for table in (vars(part), *hook_tables(part))]
    weights = [(weight, weight.data) for weight in model.parameters()]
    try:
        yield
    finally:
        for table, saved in tables:
            for name in table.keys() - saved.keys():
                del table[name]
            table.update(saved)
        for weight, data in weights:
            weight.data = data
