"""The model under audit, as audits call it."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import NotApplicable
from lightning_xai.core.inputs import Inputs, widen
from lightning_xai.core.modality import Modality
from lightning_xai.core.model import frozen, modes, view
from lightning_xai.core.model.precision import Precision
from lightning_xai.core.model.view import FasterView, OtherPath, Survey
from lightning_xai.core.task import Task

Mode = AbstractContextManager[Any]


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


class Subject:
    """Calls the model in chunks and at the chosen precision. Use it only inside `isolated`.

    `detect` makes it, and sets `forward`, `head` and `task` as it settles them.

    Attributes:
        sample: A few finite clean samples, on which all trials are made.
        forward: `forward(model, inputs)` is the model's whole output.
        head: Picks the audited tensor from that output.
        memo: What explainers have found out about the model.
    """

    forward: Callable[[nn.Module, Any], Any]
    head: Callable[[Any], Tensor]
    task: Task

    def __init__(
        self, model: nn.Module, modality: Modality, precision: Any, chunk_size: int | None, fast: bool
    ) -> None:
        sample = modality.sample
        self.model, self.modality, self.device, self._fast = model, modality, sample.values.device, fast
        floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self._stored = next(floats, widen(sample.values).dtype)
        self.precision = Precision(precision) if precision else Precision.of(self._stored)
        self.chunk_size = chunk_size or modality.chunk_size(self.device)
        finite = sample.values.reshape(len(sample), -1).isfinite().all(1)
        self.sample = (sample[finite] if finite.any() else sample)[: min(4, self.chunk_size)]
        self.memo: dict[Hashable, Any] = {}
        self._casts: dict[torch.dtype, modes.Swap] = {}
        # The modes that this model has been found to need in every call, by name.
        self._needed: dict[str, Mode] = {}
        # Whether the model freezes a part of itself, so that plain autograd would miss it.
        self._frozen = False

    def chunks(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_size) for start in range(0, count, self.chunk_size))

    def call(self, inputs: Inputs, *, exact: bool = False, plain: bool = False) -> Tensor:
        """One call's outputs, in at least float32.

        Args:
            exact: Compute in at least float32 too, whatever the audit's precision.
            plain: Run the model's own operations, and not the faster view.
        """
        precision = self.precision.exact if exact else self.precision
        if not plain and self.view is not None:
            with suppress(OtherPath):
                return self._outputs(inputs, precision, self.view.at(precision.compute))
            self.view = None
        return self._outputs(inputs, precision)

    @torch.no_grad()
    def outputs(self, inputs: Inputs, *, exact: bool = False) -> Tensor:
        return torch.cat([self.call(inputs[rows], exact=exact) for rows in self.chunks(len(inputs))])

    def leaf(self, inputs: Inputs) -> Tensor:
        """What gradients are taken at: the inputs, or the tokens' embeddings."""
        return self.modality.leaf(self, inputs)

    def _outputs(self, inputs: Inputs, precision: Precision, *more: Mode) -> Tensor:
        if self._frozen and torch.is_grad_enabled():
            cuts = frozen.OpenCuts(self.model)
            outputs = cuts.reattached(self.head(self.run(inputs, precision, *more, cuts)))
            # A copy, so that a cut at the very end has an edge that can be closed.
            cuts.keep_branches_only(outputs := widen(outputs).clone())
        else:
            outputs = widen(self.head(self.run(inputs, precision, *more)))
        return outputs.reshape(len(inputs), -1) if self.task.axes == 1 else outputs

    def run(self, inputs: Inputs, precision: Precision, *more: Mode) -> Any:
        """The model's whole output, as it gives it."""
        dtype = precision.storage
        # The explained tensor is copied, since a model may work in place on it.
        floats = {name: tensor for name, tensor in inputs.tensors.items() if tensor.is_floating_point()}
        floats = {name: tensor.to(dtype, copy=name == inputs.key) for name, tensor in floats.items()}
        native, active = self.modality.native(inputs.with_tensors(floats)), [*self._needed.values(), *more]
        if dtype != self._stored:
            active.insert(0, self._casts.setdefault(dtype, modes.cast(self._stored, dtype)))
        try:
            with ExitStack() as stack:
                stack.enter_context(precision.active(self.device))
                for mode in active:
                    stack.enter_context(mode)
                for layer, vectors in inputs.embedded.items():
                    hook = layer.register_forward_hook(lambda *_, v=vectors: v.to(dtype, copy=True))
                    stack.enter_context(hook)
                return self.forward(self.model, native)
        except RuntimeError as error:
            if "inference tensor" not in str(error).lower() or "thaw" in self._needed:
                raise
        self._needed["thaw"] = modes.thaw()
        return self.run(inputs, precision, *more)

    def need_gradients(self) -> None:
        """Refuse a model that has none, rather than report zeros."""
        if self._trial[1] is None:
            raise NotApplicable(
                "The model's output has no gradient with respect to its input. Use `lime` or `kernel_shap`."
            )

    def _differentiate(self, *more: Mode) -> tuple[Tensor, Tensor | None]:
        """One sample's outputs, and the gradient of a mixture of them if there is one."""
        one, exact = self.sample[:1], self.precision.exact
        try:
            leaf = self.leaf(one).detach().requires_grad_()
            with torch.enable_grad(), self.without_tf32():
                outputs = self._outputs(self.modality.with_leaf(one, leaf), exact, *more)
                if outputs.requires_grad:
                    # Unequal weights, since probabilities have a constant sum.
                    weights = torch.arange(outputs.numel()).cos().to(outputs).view_as(outputs)
                    return outputs.detach(), torch.autograd.grad(outputs, leaf, weights, allow_unused=True)[0]
                return outputs, None
        except (NotApplicable, RuntimeError) as error:
            if "modified by an inplace operation" in str(error) and "copies" not in self._needed:
                self._needed["copies"] = modes.save_copies()
                return self._differentiate(*more)
            if isinstance(error, RuntimeError) and not frozen.blocks_gradients(error):
                raise
        with torch.no_grad():
            return self._outputs(one, exact, *more), None

    @cached_property
    def _trial(self) -> tuple[Tensor, Tensor | None, Survey]:
        """`_differentiate`, through the model's frozen branches if it has any."""
        found = self._differentiate(survey := Survey(), notice := frozen.NoticeCuts())
        if notice.found:
            self._frozen = True
            opened = self._differentiate(opened_survey := Survey())
            # Many cuts only serve logging, and plain autograd is faster.
            self._frozen = not _close(opened[1], found[1], 0)
            found, survey = (opened, opened_survey) if self._frozen else (found, survey)
        return *found, survey

    @property
    def kinked(self) -> bool:
        """Whether the gradient jumps, as it does under ReLU and max-pooling."""
        return self._trial[2].kinked

    @cached_property
    def view(self) -> FasterView | None:
        """The fastest view that gives the model's own outputs and gradients, if one pays."""
        if not self._fast or not view.pays(self.model):
            return None
        outputs, gradient, survey = self._trial
        for channels_last in (True, False):
            faster = FasterView(survey.folds(), channels_last)
            # A model that calls `.view`, or recomputes in its backward pass, may refuse it.
            with suppress(RuntimeError, OtherPath):
                seen, seen_gradient = self._differentiate(faster.at(self.precision.exact.compute))
                # Rounding tips a few ReLUs, so gradients agree less closely than outputs.
                if _close(seen, outputs, 1e-4) and _close(seen_gradient, gradient, 0.02):
                    return faster
        return None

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
        """Drop the copies of weights now. In a reference cycle they would wait for a full collection."""
        self.view = self.modality.clean = None
        self.memo.clear()
        self._casts.clear()

    def with_weights(self, convert: Callable[[Tensor], Tensor]) -> "Subject":
        """The same model with each tensor that it uses passed through `convert`."""
        other = copy.copy(self)
        other._needed, other.view = {**self._needed, "weights": modes.Swap(convert)}, None
        return other


def _close(a: Tensor | None, b: Tensor | None, tolerance: float) -> bool:
    if a is None or b is None:
        return a is b
    return bool((a - b).norm() <= tolerance * b.norm())
