"""The input gradient."""

from typing import TYPE_CHECKING

from torch import Tensor

from lightning_xai.explainers.trace import Reader, Trace

if TYPE_CHECKING:
    from lightning_xai.engine.setting import Setting


class Gradient(Reader):
    """The signed gradient of the target's score with respect to the input."""

    wants_gradient = True

    def check(self, setting: "Setting") -> None:
        setting.subject.need_gradients()

    def read(self, trace: Trace) -> Tensor:
        return trace.gradient.contiguous()


class Saliency(Gradient):
    """The absolute input gradient."""

    def read(self, trace: Trace) -> Tensor:
        return super().read(trace).abs()
