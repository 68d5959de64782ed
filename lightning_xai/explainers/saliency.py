"""The input gradient."""

from torch import Tensor

from lightning_xai.core.probe import Probe
from lightning_xai.core.trace import OnePassExplainer, Trace


class Gradient(OnePassExplainer):
    """The signed gradient of the target's score with respect to the input."""

    wants_gradient = True

    def check(self, probe: Probe) -> None:
        probe.subject.need_gradients()

    def read(self, trace: Trace) -> Tensor:
        return trace.gradient.contiguous()


class Saliency(Gradient):
    """The absolute input gradient."""

    def read(self, trace: Trace) -> Tensor:
        return super().read(trace).abs()
