"""Grad-CAM (Selvaraju et al., 2017)."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from lightning_xai.explainers.taps import Layer
from lightning_xai.explainers.trace import Reader, Trace
from lightning_xai.features.patches import resize

if TYPE_CHECKING:
    from lightning_xai.engine.model.subject import Subject
    from lightning_xai.engine.setting import Setting


def grad_cam(activation: Tensor, gradient: Tensor) -> Tensor:
    return (activation * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()


class GradCAM(Reader):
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

    def check(self, setting: "Setting") -> None:
        self.layers(setting.subject)

    def layers(self, subject: "Subject") -> list[Layer]:
        return [subject.layers.chosen(self.layer)]

    def read(self, trace: Trace) -> Tensor:
        (layer,) = self.layers(trace.subject)
        return resize(grad_cam(*trace.layers[layer]), trace.inputs.values.shape[2:])
