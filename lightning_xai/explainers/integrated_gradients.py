from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.polynomial import legendre
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core import checks
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.model.modes import Swap
from lightning_xai.core.model.rows import MASKED
from lightning_xai.core.probe import Probe
from lightning_xai.core.subject import Subject

KINKED_STEPS = 32
SMOOTH_STEPS = 16
FALLBACK_STEPS = 50
# The size of the path's highest Legendre terms, relative to its mean, above which 16 steps are too few:
# their error is about a quarter of its square.
ROUGH = 0.2
# The most by which one 16-bit gradient may be off. Along a path, about half of that averages out.
REDUCED_ERROR = 0.12


def gauss_legendre(steps: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2


def warped_midpoints(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Dense near the baseline, where a ReLU network's gradient changes fastest."""
    return ((np.arange(steps) + 0.5) / steps) ** 1.5, np.diff(np.linspace(0, 1, steps + 1) ** 1.5)


class IntegratedGradients(Explainer):
    """The input's distance from a baseline, times the mean gradient on the straight path between them.

    Args:
        steps: Gauss-Legendre steps, as in Captum. By default the model sets them: 32 on a warped grid if it
            has kinks; if it is smooth 16, and 50 for the samples whose path turns out rough.
        baseline: A number, or a tensor shaped like one input. By default zero; in audits of tables, the
            clean split's column means.
    """

    def __init__(
        self, steps: int | None = None, baseline: float | Tensor | None = None, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.steps = None if steps is None else checks.whole("steps", steps, 1, 4096)
        if not isinstance(baseline, int | float | Tensor | None):
            raise TypeError(f"`baseline` must be a number or a tensor, not {baseline!r}.")
        self.baseline = baseline

    def check(self, probe: Probe) -> None:
        probe.subject.need_gradients()

    def start(self, probe: Probe) -> Tensor:
        """The baseline of each sample. Padding and special tokens stay as they are."""
        modality, end = probe.modality, probe.subject.leaf(probe.inputs)
        given = None if self.baseline is None else torch.as_tensor(self.baseline)
        try:
            start = modality.leaf_baseline(probe.subject, end, given).expand_as(modality.restore(end))
        except RuntimeError as error:
            if given is None:
                raise
            shapes = tuple(given.shape), tuple(modality.restore(end).shape[1:])
            raise ValueError("A `baseline` of shape {} does not fit inputs of {}.".format(*shapes)) from error
        start = modality.arrange(start)
        return modality.only_features(probe.inputs, start, end)

    def attribute(self, probe: Probe, target: Tensor) -> Tensor:
        start, rows = self.start(probe), torch.arange(len(probe), device=target.device)
        span = probe.subject.leaf(probe.inputs) - start

        def integrate(rows: Tensor, nodes: np.ndarray, weights: np.ndarray, exact: bool = False) -> Tensor:
            exact = exact or not _bears_16_bits(probe.subject)
            sums = _path_sums(probe, target, start, span, rows, nodes, np.atleast_2d(weights), exact)
            return sums * span[rows]

        if self.steps:
            return integrate(rows, *gauss_legendre(self.steps), exact=True)[0]
        if probe.subject.kinked:
            return integrate(rows, *warped_midpoints(KINKED_STEPS))[0]
        nodes, weights = gauss_legendre(SMOOTH_STEPS)
        # The same gradients give the path's two highest Legendre terms, and so say how rough it is.
        degrees = np.array([0, SMOOTH_STEPS - 2, SMOOTH_STEPS - 1])
        terms = (
            legendre.legvander(2 * nodes - 1, SMOOTH_STEPS - 1).T[degrees] * np.sqrt(2 * degrees + 1)[:, None]
        )
        sums = integrate(rows, nodes, weights * terms)
        sizes = sums.reshape(3, len(rows), -1).norm(dim=2)
        if len(rough := rows[sizes[1:].norm(dim=0) > ROUGH * sizes[0]]):
            # A rough path also magnifies rounding.
            sums[0, rough] = integrate(rough, *gauss_legendre(FALLBACK_STEPS), exact=True)[0]
        return sums[0].clone()


class _WideAttention(TorchFunctionMode):
    """On a CPU, fused attention's backward pass is several times slower in 16 bits than in 32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention or not args or not args[0].is_cpu:
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", enabled=False), Swap(lambda x: widen(x) if x.is_floating_point() else x):
            return func(*args, **(kwargs or {})).to(args[0].dtype)


def _call(subject: Subject, inputs: Inputs, leaf: Tensor, exact: bool) -> Tensor:
    with nullcontext() if exact else _WideAttention():
        return subject.call(subject.modality.with_leaf(inputs, leaf), exact=exact)


def _bears_16_bits(subject: Subject) -> bool:
    """Whether the audit has 16 bits, and gradients in them are near enough. Some networks' are 50% off."""
    if _bears_16_bits not in subject.memo and not subject.precision.is_exact:
        leaf = (subject.leaf(subject.sample).detach() / 2).requires_grad_()
        both = (_call(subject, subject.sample, leaf, exact).flatten(1) for exact in (False, True))
        # An output that no sample masks, since a masked class has no gradient.
        column = subject.answers(subject.sample).flatten(1).gt(MASKED).all(0).int().argmax()
        reduced, full = (torch.autograd.grad(outputs[:, column].sum(), leaf)[0] for outputs in both)
        subject.memo[_bears_16_bits] = bool((reduced - full).norm() <= REDUCED_ERROR * full.norm())
    return subject.memo.get(_bears_16_bits, False)


def _path_sums(
    probe: Probe,
    target: Tensor,
    start: Tensor,
    span: Tensor,
    rows: Tensor,
    nodes: np.ndarray,
    weights: np.ndarray,
    exact: bool,
) -> Tensor:
    """For each row of `weights`, the weighted sum of the gradients at the nodes, a chunk at a time."""
    subject, steps = probe.subject, len(nodes)
    along, shares = span.new_tensor(nodes), span.new_tensor(weights)
    sums = span.new_zeros(len(weights), len(rows), *span.shape[1:])
    points = torch.arange(len(rows) * steps, device=span.device)
    shape = (-1, *[1] * (span.ndim - 1))
    for chunk in subject.chunks(len(points)):
        sample, step = rows[points[chunk] // steps], points[chunk] % steps
        leaf = torch.addcmul(start[sample], along[step].view(shape), span[sample]).requires_grad_()
        outputs = _call(subject, probe.inputs[sample], leaf, exact)
        (gradient,) = torch.autograd.grad(probe.task.score(outputs, target[sample]).sum(), leaf)
        for total, share in zip(sums, shares, strict=True):
            total.index_add_(0, points[chunk] // steps, gradient * share[step].view(shape))
    return sums
