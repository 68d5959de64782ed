"""Grad-CAM (Selvaraju et al., 2017)."""

from torch import Tensor, nn

from lightning_xai.core.layers import Layer
from lightning_xai.core.probe import Probe
from lightning_xai.core.subject import Subject
from lightning_xai.core.trace import OnePassExplainer, Trace
from lightning_xai.explainers.layer_search import layers_of


def grad_cam(activation: Tensor, gradient: Tensor) -> Tensor:
    return (activation * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()


class GradCAM(OnePassExplainer):
    """A layer's channels, weighted by their mean gradient and enlarged to the image.

    Args:
        layer: A submodule or its name. By default the last one whose grid the output reads.
    """

    spatial = True

    def __init__(self, layer: str | nn.Module | None = None, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(layer, str | nn.Module | None):
            raise TypeError(f"`layer` must be one submodule or its name, not {type(layer).__name__}.")
        self.layer = layer

    def check(self, probe: Probe) -> None:
        self.layers(probe.subject)

    def layers(self, subject: Subject) -> list[Layer]:
        found = layers_of(subject)
        return found.views(found.chosen(self.layer))

    def read(self, trace: Trace) -> Tensor:
        sizes = trace.inputs.values.shape[2:], trace.subject.modality.grid
        layers = self.layers(trace.subject)
        first, *others = (layer.frame.enlarged(grad_cam(*trace.layers[layer]), *sizes) for layer in layers)
        return sum(others, first)
