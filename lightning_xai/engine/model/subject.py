"""The model under audit, as the engine uses it: its outputs, its gradients and its faster view."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.checks import NotApplicable
from lightning_xai.engine.model import modes
from lightning_xai.engine.model.frozen import KeepGraph, Site
from lightning_xai.engine.model.graphs import dropping_graphs
from lightning_xai.engine.model.invoker import Invoker
from lightning_xai.engine.model.reading import Reading
from lightning_xai.engine.model.view import OtherPath, Survey, View
from lightning_xai.explainers.layers import Layers
from lightning_xai.features.inputs import Inputs

# Below this many weights, building the faster view costs more than it saves.
VIEW_WEIGHTS = 100_000
# The most by which one 16-bit gradient may be off. Along a path, about half of that averages out.
REDUCED_ERROR = 0.12


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


def weights_of(model: nn.Module) -> list[nn.Parameter]:
    """A lazy layer that is never called has none yet."""
    return [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]


class Subject(Invoker):
    """Calls the model in chunks, at the chosen precision, through a faster view where one is verified.

    Outputs are always (B, width) and at least float32. Use it only inside `isolated`.
    """

    reading: Reading

    def call(self, inputs: Inputs, *, exact: bool = False, plain: bool = False) -> Tensor:
        """One model call. `exact` is at least float32; `plain` runs the model's own operations."""
        precision = self.precision.exact if exact else self.precision
        if plain or self.view is None:
            return self._outputs(inputs, precision, None)
        with suppress(OtherPath):
            outputs = self._outputs(inputs, precision, self.view.at(precision.compute))
            self.view.check_settled()
            return outputs
        self.view = None
        return self._outputs(inputs, precision, None)

    @torch.no_grad()
    def outputs(self, inputs: Inputs, *, exact: bool = False) -> Tensor:
        return torch.cat([self.call(inputs[rows], exact=exact) for rows in self.chunks(len(inputs))])

    def need_gradients(self) -> None:
        """Refuse a model that has none, rather than report zeros."""
        if not self._differentiable:
            raise NotApplicable(
                "The model's output has no gradient with respect to its input. Use `lime` or `kernel_shap`."
            )

    @cached_property
    def _differentiable(self) -> bool:
        # With one branch cut off there would still be a gradient, but not the model's.
        branches = self._detached_branches() if self._cuts.detaches else ()
        if self._cuts.no_grad or branches:
            self._keep_graph = KeepGraph(self.model, through=branches)
            vars(self).pop("_probed", None)
        if self._probed[1] is None:
            self._keep_graph = KeepGraph(self.model, through=None)
            del self._probed
        return self._probed[1] is not None

    @torch.enable_grad()
    def _detached_branches(self) -> frozenset[Site]:
        # Few models detach, and networkx is slow to import.
        from lightning_xai.engine.model.branches import FindBranches

        try:
            leaf = self.leaf(self.sample).detach().requires_grad_()
        except NotApplicable:
            return frozenset()
        finder = FindBranches(self.model)
        with dropping_graphs(self.model):
            outputs = self._outputs(self.with_leaf(self.sample, leaf), self.precision.exact, finder)
            return finder.between(leaf, outputs)

    def _differentiate(self, mode: TorchFunctionMode) -> tuple[Tensor, Tensor | None]:
        one = self.sample[:1]
        try:
            leaf = self.leaf(one).detach().requires_grad_()
        except NotApplicable:
            return self._outputs(one, self.precision.exact, mode).detach(), None
        with torch.enable_grad(), self.without_tf32():
            try:
                outputs = self._outputs(self.with_leaf(one, leaf), self.precision.exact, mode)
            except RuntimeError as error:
                if "numpy()" not in str(error):
                    raise
                return self.sample_outputs[:1].detach(), None
            if not outputs.requires_grad:
                return outputs, None
            return outputs.detach(), torch.autograd.grad(outputs[0, 0], leaf, allow_unused=True)[0]

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor | None, Survey]:
        try:
            return *self._differentiate(survey := Survey()), survey
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
        self._mends.append(modes.save_copies())
        return *self._differentiate(survey := Survey()), survey

    @property
    def kinked(self) -> bool:
        """Whether the gradient jumps, as it does under ReLU and max-pooling."""
        return self._probed[2].kinked

    @cached_property
    def bears_reduced_gradients(self) -> bool:
        """Whether gradients in 16 bits stay near the exact ones. Some pretrained networks' are 50% off."""
        if self.precision == self.precision.exact:
            return True

        def gradient(exact: bool) -> Tensor:
            leaf = (self.leaf(self.sample).detach() / 2).requires_grad_()
            with torch.enable_grad():
                outputs = self.call(self.with_leaf(self.sample, leaf), exact=exact)
                return torch.autograd.grad(outputs[:, 0].sum(), leaf)[0]

        return _close(gradient(False), gradient(True), REDUCED_ERROR)

    @cached_property
    def view(self) -> View | None:
        """The fastest view that gives the model's own outputs and gradients, if any does."""
        weights = [p for p in weights_of(self.model) if p.ndim == 4 or self.precision.mixed]
        if sum(p.numel() for p in weights) < VIEW_WEIGHTS:
            return None
        outputs, gradient, survey = self._probed
        for channels_last in (True, False):
            view = View(survey.folds(), channels_last)
            # A model that calls `.view`, or recomputes in its backward pass, may refuse it.
            with suppress(RuntimeError, OtherPath):
                seen, seen_gradient = self._differentiate(view.at(self.precision.exact.compute))
                view.check_settled()
                # Rounding tips a few ReLUs, so gradients agree less closely than outputs.
                if _close(seen, outputs, 1e-4) and _close(seen_gradient, gradient, 0.02):
                    return view
        return None

    @cached_property
    def layers(self) -> Layers:
        return Layers(self)

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        """cuDNN rounds float32 convolutions to 10 bits by default, which single gradients cannot bear."""
        backend: Any = torch.backends.cudnn
        before, backend.conv.fp32_precision = backend.conv.fp32_precision, "ieee"
        try:
            yield
        finally:
            backend.conv.fp32_precision = before

    def release(self) -> None:
        """Drop the copies of weights, and the survey of layers, which refers back to this."""
        vars(self).pop("layers", None)
        self.view = None
        self._casts.clear()

    def with_weights(self, convert: Callable[[Tensor], Tensor]) -> "Subject":
        """The same model with each tensor that it uses passed through `convert`."""
        other = copy.copy(self)
        other._mends, other.view = [*self._mends, modes.Swap(convert)], None
        return other


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    return bool((a - b).norm() <= tolerance * b.norm())
